"""Cached reference models are reused only for the same model, records and trainer."""

import os
import shutil
import stat
import subprocess
import sys
import threading
from pathlib import Path

import joblib
import numpy as np
import pytest
from sample_tables import make_forest, make_noisy_splits

import leakmeter
from leakmeter.runtime.cache import CACHE_DIRECTORY_NAME
from leakmeter.runtime.executors import Executor, ParallelBackend

pytestmark = pytest.mark.usefixtures("stub_html")
MEMBERS, NON_MEMBERS = make_noisy_splits(150)
MODEL = make_forest().fit(*MEMBERS)
CRASHING_COMMAND = (
    "audit m.joblib --trust-pickle --members a.npz --non-members b.npz --jobs 1 "
    "--train crashing_trainer:fit"
)
CRASHING_TRAINER_SOURCE = """
import os
from pathlib import Path
from sklearn.ensemble import RandomForestClassifier

def fit(X, y, seed):
    with open("calls", "a") as calls:
        calls.write("x")
    if Path("calls").read_text() == "xxxx":
        os._exit(9)
    return RandomForestClassifier(3, random_state=seed).fit(X, y)
"""


def run_audit(model, out, non_members=NON_MEMBERS, **options):
    options = {"attacks": "lira", "references": 4, "jobs": 1} | options
    return leakmeter.audit(model, MEMBERS, non_members, out=out, **options)


@pytest.fixture(scope="module")
def killed_run_directory(tmp_path_factory):
    """The working directory of a process that died while training its fourth reference model."""
    directory = tmp_path_factory.mktemp("killed-run")
    (directory / "crashing_trainer.py").write_text(CRASHING_TRAINER_SOURCE)
    joblib.dump(MODEL, directory / "m.joblib")
    for name, (X, y) in zip("ab", (MEMBERS, NON_MEMBERS), strict=True):
        np.savez(directory / name, X=X, y=y)
    command = [sys.executable, "-m", "leakmeter", *CRASHING_COMMAND.split()]
    assert subprocess.run(command, cwd=directory, check=False).returncode == 9
    return directory


@pytest.mark.parametrize(
    ("source_suffix", "expected_call_count"),
    [("", 4 + 5), ("# edited", 4 + 8)],
    ids=["unchanged", "edited"],
)
def test_killed_run_resumes_unless_the_trainer_source_changed(
    source_suffix, expected_call_count, killed_run_directory, working_directory, run_cli
):
    shutil.copytree(killed_run_directory, working_directory, dirs_exist_ok=True)
    Path("crashing_trainer.py").write_text(CRASHING_TRAINER_SOURCE + source_suffix)
    sys.modules.pop("crashing_trainer", None)
    assert run_cli(CRASHING_COMMAND)[0] == 0
    assert len(Path("calls").read_text()) == expected_call_count

    def train_model(X, y, seed):
        return make_forest(3).set_params(random_state=seed).fit(X, y)

    expected = leakmeter.audit(MODEL, MEMBERS, NON_MEMBERS, train=train_model, jobs=1).scores
    np.testing.assert_array_equal(leakmeter.Report.load("leakmeter-report").scores, expected)
    assert not Path("leakmeter-report", CACHE_DIRECTORY_NAME).exists()


def test_second_run_reuses_intact_entries(tmp_path, capsys):
    expected = run_audit(MODEL, tmp_path).scores
    entry_paths = sorted((tmp_path / CACHE_DIRECTORY_NAME).iterdir())
    assert {stat.S_IMODE(path.stat().st_mode) for path in entry_paths} == {0o600}
    entry_paths[0].write_bytes(entry_paths[0].read_bytes()[:200])
    assert run_audit(MODEL, tmp_path).scores.equals(expected)
    assert "3 of 4" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (make_forest(max_depth=3).fit(*MEMBERS), {}),
        (MODEL, {"seed": 1}),
        (MODEL, {"non_members": (NON_MEMBERS[0], NON_MEMBERS[1][::-1])}),
    ],
    ids=["model", "seed", "labels"],
)
def test_audit_with_other_inputs_does_not_reuse_the_cache(model, options, tmp_path):
    run_audit(MODEL, tmp_path)
    run_audit(model, tmp_path, **options)
    actual = leakmeter.Report.load(tmp_path)
    expected = run_audit(model, None, **options)
    np.testing.assert_array_equal(actual.scores, expected.scores)
    assert actual.to_dict() == expected.to_dict()


def test_installed_train_function_leaves_no_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("leakmeter.runtime.fingerprint.is_installed_module", lambda name: True)
    run_audit(MODEL, tmp_path, train=lambda X, y, seed: make_forest().fit(X, y))
    assert not (tmp_path / CACHE_DIRECTORY_NAME).exists()


def test_unpicklable_train_function_runs_in_the_main_process(tmp_path):
    lock = threading.Lock()

    def train_model(X, y, seed):
        with lock:
            return make_forest().fit(X, y)

    report = run_audit(MODEL, tmp_path, train=train_model, jobs=2)
    assert report.result.references.count == 4
    assert not (tmp_path / CACHE_DIRECTORY_NAME).exists()


def test_long_run_logs_its_estimated_duration(monkeypatch, capsys):
    monkeypatch.setattr("leakmeter.runtime.context.MIN_ANNOUNCED_DURATION_SECONDS", 0)
    run_audit(MODEL, None)
    assert "Training reference models: about " in capsys.readouterr().err


def test_jobs_run_in_the_main_process_if_a_worker_dies():
    main_pid = os.getpid()

    def negate_or_exit(number):
        if os.getpid() != main_pid:
            os._exit(1)
        return -number

    results = Executor(2).map(negate_or_exit, {"a": 1, "b": 2, "c": 3}, ParallelBackend.PROCESSES)
    assert sorted(results) == [("a", -1), ("b", -2), ("c", -3)]
