"""Killed and interrupted runs, and concurrent runs into one output directory."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny_vision
from error_codes import raises_code
from output_directories import (
    SPLITS,
    get_distinct_reports,
    read_files,
    read_visible_files,
    run_audit,
    run_extraction,
)
from rag_systems import HELD_OUT_DOCUMENTS, STORED_DOCUMENTS, RetrievalSystem, generate_questions
from sample_tables import make_forest
from sklearn.neural_network import MLPClassifier

import leakmeter
from leakmeter.membership.multimodal.extractors import VisionLanguageSignalExtractor
from leakmeter.membership.validity import REPEAT_QUERY_COUNT
from leakmeter.models.vision import fine_tuning
from leakmeter.runtime.storage import lock_directory

pytestmark = pytest.mark.usefixtures("stub_html")
BENCHMARK_DIRECTORY = Path(__file__).parents[2] / "benchmarks"
AUDIT_COMMAND = (
    "audit model.joblib --trust-pickle --members train.csv --non-members test.csv --out out"
)
SIGNALING_TRAINER_SOURCE = """
import os
from pathlib import Path
from sample_tables import make_forest, make_people_pipeline

def fit(X, y, seed):
    with open("calls", "a") as calls:
        calls.write("x")
    if Path("calls").read_text() == "xx":
        os.kill(os.getpid(), int(os.environ["SIGNAL"]))
    return make_people_pipeline(make_forest(2)).fit(X, y)
"""
# The benchmark forks its runs, so they inherit these imports, the smaller store and the stub page.
KILL_BENCHMARK_SCRIPT = """
import gc
gc.disable()
import kills, leakmeter.membership.pipeline, leakmeter.membership.rag.family
import leakmeter.model_extraction.pipeline, rag_systems
rag_systems.STORED_DOCUMENTS = rag_systems.STORED_DOCUMENTS[:15]
rag_systems.HELD_OUT_DOCUMENTS = rag_systems.HELD_OUT_DOCUMENTS[:15]
signature = "<!doctype html>\\n<!-- leakmeter report -->"
leakmeter.Report.to_html = lambda report: signature + report.result.model_dump_json()
gc.freeze()
gc.enable()
kills.main()
"""
LOCK_SCRIPT = """
import pathlib, sys
from leakmeter.errors import InputError
from leakmeter.runtime.storage import lock_directory

try:
    with lock_directory(pathlib.Path(sys.argv[1])):
        pass
except InputError as error:
    print(error.code)
"""


@pytest.fixture(autouse=True)
def default_sigint_handler():
    """Install Python's SIGINT handler, since a shell starts background jobs with it ignored."""
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, original_handler)


def record_calls(monkeypatch, owner, name, interrupted_call_number=None):
    """Return a list of the arguments of each call. One call may raise KeyboardInterrupt."""
    function, calls = getattr(owner, name), []

    def record_call(*arguments, **keywords):
        calls.append(arguments)
        if len(calls) == interrupted_call_number:
            raise KeyboardInterrupt
        return function(*arguments, **keywords)

    monkeypatch.setattr(owner, name, record_call)
    return calls


def test_sigkill_leaves_a_complete_report_and_the_rerun_is_identical():
    command = [sys.executable, "-c", KILL_BENCHMARK_SCRIPT, "--kills", "2", "--jobs", "rag,extract"]
    process = subprocess.run(command, cwd=BENCHMARK_DIRECTORY, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("| 2 of 2 | 2 of 2 |") == 2


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_keeps_the_old_report_and_completed_models(
    signal_number, working_directory, run_cli, monkeypatch
):
    monkeypatch.setenv("SIGNAL", str(int(signal_number)))
    module_name = f"raises_signal_{signal_number}"
    Path(f"{module_name}.py").write_text(SIGNALING_TRAINER_SOURCE)
    get_distinct_reports()[0].save(output_directory := working_directory / "out")
    old_files = read_visible_files(output_directory)
    command = f"{AUDIT_COMMAND} --train {module_name}:fit --attacks lira --references 2 --jobs 1"
    status, _, stderr = run_cli(command)
    assert (status, len(stderr.splitlines())) == (128 + signal_number, 1)
    assert read_visible_files(output_directory) == old_files
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert (run_cli(command)[0], Path("calls").read_text()) == (0, "xxx")


@pytest.mark.parametrize("exit_code", [0, 1])
def test_system_exit_in_user_code_exits_with_status_2(exit_code, working_directory, run_cli):
    """Status 0 would mean success, and status 1 an exceeded gate."""
    source = f"def fit(X, y, seed):\n    raise SystemExit({exit_code})"
    Path(f"exits_{exit_code}.py").write_text(source)
    assert run_cli(f"{AUDIT_COMMAND} --train exits_{exit_code}:fit --jobs 1")[0] == 2


def test_trainer_that_catches_keyboard_interrupt_yields_no_partial_model(tmp_path):
    class InterruptedClassifier(MLPClassifier):
        def _backprop(self, *arguments):
            signal.raise_signal(signal.SIGINT)
            return super()._backprop(*arguments)

    with pytest.raises(KeyboardInterrupt):
        run_audit(tmp_path, train=lambda X, y, seed: InterruptedClassifier().fit(X, y))
    assert read_files(tmp_path) == {}


@pytest.mark.parametrize(
    "run_command",
    [
        run_audit,
        run_extraction,
        lambda out: leakmeter.invert(None, budget=1, out=out),
        lambda out: leakmeter.memorization(None, None, out=out),
        lambda out: leakmeter.defend(None, out=out),
        lambda out: leakmeter.canaries(out / "texts.txt", out=out),
        lambda out: get_distinct_reports()[0].save(out),
    ],
    ids=["audit", "extract", "invert", "memorization", "defend", "canaries", "save"],
)
def test_locked_directory_is_rejected(run_command, tmp_path):
    (source_path := tmp_path / "texts.txt").write_text("One text here.\n")
    with lock_directory(tmp_path), ThreadPoolExecutor(1) as executor:
        for _ in range(2):  # The first rejection must not release the lock.
            with raises_code("directory-locked"):
                executor.submit(run_command, tmp_path).result()
    assert list(tmp_path.iterdir()) == [source_path]


def test_other_process_cannot_lock_the_directory_during_training(tmp_path):
    (tmp_path / "link").symlink_to("out")
    error_codes = []

    def train_model(X, y, seed):
        command = [sys.executable, "-c", LOCK_SCRIPT, tmp_path / "link"]
        error_codes.append(subprocess.check_output(command, text=True).strip())
        return make_forest(2).fit(X, y)

    run_audit(tmp_path / "out", train=train_model)
    assert error_codes == ["directory-locked"] * 2
    assert len(leakmeter.Report.load(tmp_path / "out").scores) == 2 * len(SPLITS[0][1])


def test_resumed_multimodal_audit_reuses_the_shadow_model_and_image_batches(tmp_path, monkeypatch):
    splits = tiny_vision.MEMBERS[:12], tiny_vision.NON_MEMBERS[:12]
    model = tiny_vision.train_model("llava", splits[0], steps=2)
    options = {"reference": tiny_vision.get_base_model("llava"), "attacks": "m4i-metric"}
    expected = leakmeter.audit(model, *splits, **options)
    training_calls = record_calls(monkeypatch, fine_tuning, "fine_tune_vision_language_model")
    extractor_calls = record_calls(
        monkeypatch, VisionLanguageSignalExtractor, "__call__", interrupted_call_number=6
    )
    with pytest.raises(KeyboardInterrupt):
        leakmeter.audit(model, *splits, out=tmp_path, **options)
    assert leakmeter.audit(model, *splits, out=tmp_path, **options).to_dict() == expected.to_dict()
    # The validity checks bypass the cache, and pass one pair per call.
    batch_count = sum(len(pairs) > 1 for _, pairs, _ in extractor_calls)
    assert (len(training_calls), batch_count) == (1, 3 * 3 + 1)


def test_resumed_rag_audit_reuses_generated_questions(tmp_path, monkeypatch):
    def run_rag_audit():
        return leakmeter.audit(
            leakmeter.Rag(RetrievalSystem()),
            STORED_DOCUMENTS[:20],
            HELD_OUT_DOCUMENTS[:20],
            attacks="interrogation",
            helpers={"questions": generate_questions},
            out=tmp_path,
        )

    calls = record_calls(monkeypatch, leakmeter.Rag, "get_response", interrupted_call_number=60)
    with pytest.raises(KeyboardInterrupt):
        run_rag_audit()
    assert run_rag_audit().verdict == "leak"
    # Only the interrupted question and the queries of the stable-outputs check are repeated.
    assert len(calls) == len({question for _, question in calls}) + 1 + REPEAT_QUERY_COUNT
    assert not [name for name in read_files(tmp_path) if "cache" in name]
