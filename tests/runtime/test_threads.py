"""The limit on native threads, which makes results independent of the number of workers."""

import os
import subprocess
import sys

LATE_IMPORT_SCRIPT = """
import sys
from threadpoolctl import threadpool_info
from leakmeter.runtime.executors import limit_native_threads

with limit_native_threads(1):
    assert "sklearn" not in sys.modules
import sklearn.ensemble

def get_openmp_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "openmp"}

with limit_native_threads(1):
    print(get_openmp_thread_counts())
print(get_openmp_thread_counts())
"""


def test_thread_limit_applies_to_a_library_imported_after_the_first_call():
    environment = os.environ | {"OMP_NUM_THREADS": "3"}
    stdout = subprocess.check_output([sys.executable, "-c", LATE_IMPORT_SCRIPT], env=environment)
    assert stdout.split() == [b"{1}", b"{3}"]
