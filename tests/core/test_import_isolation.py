"""A classifier audit imports no module of another model family or threat."""

import json
import re
import subprocess
import sys

# The command line calls `leakmeter.audit`, so its imports include those of the Python API.
SCRIPT = """
import atexit, json, sys
from leakmeter.cli import main

atexit.register(lambda: print(json.dumps(sorted(sys.modules))))
main()
"""
ARGUMENTS = (
    "audit model.joblib --trust-pickle --members train.csv --non-members test.csv "
    "--references 2 --jobs 1"
)
UNRELATED_MODULE_PATTERN = re.compile(
    r"leakmeter\.("
    r"membership\.(language|rag|multimodal)"
    r"|attacks\.(language|rag|multimodal|extraction|inversion)"
    r"|models\.(language|chat|vision|surrogate|networks)"
    r"|data\.(texts|images)"
    r"|data_extraction|model_extraction|model_inversion|defense_search|defenses|demos"
    r")\b|(torch|transformers|dask|distributed)$"
)


def test_classifier_audit_imports_no_other_family_or_threat(working_directory):
    command = [sys.executable, "-c", SCRIPT, *ARGUMENTS.split()]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stdout[:4]) == (0, "LEAK"), process.stderr
    modules = json.loads(process.stdout.splitlines()[-1])
    assert "leakmeter.membership.classifier.family" in modules
    assert [name for name in modules if UNRELATED_MODULE_PATTERN.match(name)] == []
