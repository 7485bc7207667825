"""Fingerprints depend only on content, so that a new process can resume an interrupted run."""

import importlib
import os
import subprocess
import sys
import threading

import torch

from leakmeter.runtime.fingerprint import compute_object_fingerprint, find_user_modules

FINGERPRINT_SCRIPT = """
import app
from sklearn.feature_extraction.text import TfidfVectorizer
from leakmeter.runtime.fingerprint import compute_object_fingerprint

class System:
    vectorizer = TfidfVectorizer().fit(["some stored text"])

    def get_response(self, question):
        is_known = question in {"a", "b", "c", "d"}
        return is_known or app.get_response(self.vectorizer.transform([question]))

print(compute_object_fingerprint(System().get_response).digest)
"""


def test_digest_is_equal_across_processes_and_hash_seeds(tmp_path):
    (tmp_path / "app.py").write_text(
        "SETTINGS = {'names': set('abcdef')}\ndef get_response(features): ..."
    )
    digests = {
        subprocess.check_output(
            [sys.executable, "-c", FINGERPRINT_SCRIPT],
            cwd=tmp_path,
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
        for seed in "12"
    }
    assert len(digests) == 1


def test_sets_and_tensors_are_fingerprinted_by_content():
    values = [torch.ones(3), torch.zeros(3), torch.ones(3, 1), {1}, {2}]
    fingerprints = list(map(compute_object_fingerprint, values))
    assert len(set(fingerprints) - {None}) == len(values)
    assert compute_object_fingerprint(torch.ones(3)) == fingerprints[0]


def test_fingerprint_covers_closures_and_is_none_for_unpicklable_values():
    def fingerprint_closure(value):
        return compute_object_fingerprint(lambda X, y, seed: value)

    assert fingerprint_closure(1) == fingerprint_closure(1) != fingerprint_closure(2)
    assert fingerprint_closure(threading.Lock()) is None


def test_package_installed_with_pip_target_is_not_a_user_module(tmp_path, monkeypatch):
    """User modules are pickled by value, which fails for libraries such as Dask."""
    file_lists = {"vendored": "dist-info/RECORD", "project": "egg-info/SOURCES.txt"}
    for name, file_list in file_lists.items():
        (tmp_path / f"{name}.py").touch()
        (list_path := tmp_path / f"{name}-1.{file_list}").parent.mkdir()
        list_path.write_text(f"{name}.py\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in file_lists:
        importlib.import_module(name)
    assert file_lists.keys() & find_user_modules().keys() == {"project"}
