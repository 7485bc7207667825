"""The audit command: its output, exit codes, configuration files and imports."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sample_tables import make_people_table, split_features_and_labels, train_people_model

import leakmeter
from leakmeter.cli import COMMAND_DEFINITIONS
from leakmeter.runtime.plugins import import_builtin

pytestmark = pytest.mark.usefixtures("stub_html")
SPLITS = "--members train.csv --non-members test.csv"
AUDIT = f"audit model.joblib --trust-pickle {SPLITS}"
# Without a reference attack, the controls train proxy models, which is slower.
FAST_OPTIONS = "--attacks lira --references 2"


@pytest.fixture(autouse=True)
def single_core(monkeypatch):
    """Start no worker processes, which would each import scikit-learn."""
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")


def test_cli_matches_python_api(working_directory, run_cli):
    exit_code, output, _ = run_cli(f"{AUDIT} --label risk --references 4")
    assert (exit_code, output[:4]) == (0, "LEAK")
    assert len(output.splitlines()) <= 12
    report = leakmeter.Report.load("leakmeter-report")
    splits = (split_features_and_labels(make_people_table(seed=seed)) for seed in (0, 1))
    expected = leakmeter.audit(train_people_model(), *splits, references=4)
    np.testing.assert_array_equal(report.scores, expected.scores)
    assert report.result.attacks == expected.result.attacks


@pytest.mark.parametrize(
    ("limit", "outcome", "expected_exit_code"),
    [("auc=0.6", "exceeded", 1), ("auc=0.99", "passed", 0), ("tpr@0.001=0.9", "undecided", 3)],
)
def test_gate_sets_exit_code(limit, outcome, expected_exit_code, working_directory, run_cli):
    exit_code, output, _ = run_cli(
        f"{AUDIT} --references 4 --fail-above auc=1 --fail-above {limit}"
    )
    assert exit_code == expected_exit_code
    assert f"{limit} {outcome}" in output


def test_json_output_excludes_prints_of_user_code(working_directory, run_cli):
    Path("verbose.py").write_text(
        "import joblib\nprint('loading')\nmodel = joblib.load('model.joblib')\n"
    )
    exit_code, output, _ = run_cli(f"audit verbose:model {SPLITS} {FAST_OPTIONS} --json --out out")
    assert exit_code == 0
    assert json.loads(output) == json.loads(Path("out/report.json").read_bytes())


def test_unit_group_and_candidate_options_reach_report(working_directory, run_cli):
    make_people_table(40, seed=30).to_csv("candidates.csv", index=False)
    options = "--unit ID --group-by city --candidates candidates.csv --reference model.joblib"
    assert run_cli(f"{AUDIT} {options} --attacks lira,reference --references 2")[0] == 0
    report = leakmeter.Report.load("leakmeter-report")
    assert (report.result.data.units, len(report.candidates)) == (600, 40)
    assert len(report.result.breakdowns[1].groups) == 5
    run_cli(f"{AUDIT} {FAST_OPTIONS}")
    assert not Path("leakmeter-report/candidate-scores.csv").exists()


def test_config_file_provides_defaults(working_directory, run_cli):
    Path("c.toml").write_text(
        'model = "model.joblib"\ntrust-pickle = true\nmembers = "train.csv"\n'
        'non-members = "test.csv"\nattacks = ["lira", "entropy"]\nseed = 5\n'
        'references = 2\nfail-above = ["auc=0.6"]\n'
    )
    exit_code, output, _ = run_cli("audit --config c.toml --seed 7 --json --fail-above auc=0.99")
    assert (exit_code, json.loads(output)["provenance"]["seed"]) == (1, 7)


def test_unknown_config_key_is_rejected(working_directory, run_cli):
    Path("c.toml").write_text("sead = 1")
    error = run_cli("audit --config c.toml")[2]
    assert (error.split()[-1], "'sead'" in error) == ("[unknown-setting]", True)


@pytest.mark.parametrize(
    ("command", "code", "expected_name"),
    [
        (f"audit model.joblib {SPLITS}", "untrusted-pickle", "--trust-pickle"),
        (f"audit absent.joblib {SPLITS}", "model-not-found", "absent.joblib"),
        (f"audit absent:model {SPLITS}", "import-failed", "absent:model"),
        ("audit model.joblib --trust-pickle", "missing-members", "--members"),
        (f"{AUDIT} --non-members train.csv", "identical-splits", "non-members"),
        (f"{AUDIT} --non-members absent.csv", "file-not-found", "absent.csv"),
        (f"{AUDIT} --label salary", "missing-column", "'salary' for --label"),
        (f"{AUDIT} --attacks lyra", "unknown-attack", "confidence"),
        (f"{AUDIT} --attacks reference", "attack-unavailable", "--reference"),
        (f"{AUDIT} --references 3", "invalid-option", "--references"),
        (f"{AUDIT} --seed -1", "invalid-option", "--seed"),
        (f"{AUDIT} --fail-above auc=60", "gate-limit-out-of-range", "auc=60"),
        (f"{AUDIT} --train fit", "invalid-import-name", "module:object"),
        (f"{AUDIT} --out train.csv", "directory-not-writable", "train.csv"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_with_2(
    command, code, expected_name, working_directory, run_cli
):
    exit_code, output, error = run_cli(command)
    assert (exit_code, output, error.count("\n")) == (2, "", 1)
    assert (error.split()[-1], expected_name in error) == (f"[{code}]", True), error
    assert not Path("leakmeter-report").exists()


def test_unexpected_exception_exits_with_2(working_directory, run_cli, monkeypatch):
    monkeypatch.setattr("leakmeter.membership.pipeline.build_report", lambda *_: 1 / 0)
    exit_code, _, error = run_cli(f"{AUDIT} {FAST_OPTIONS}")
    assert (exit_code, error.split()[-1]) == (2, "[run-failed]")


def test_default_demo_prints_documented_figures(tmp_path, run_cli):
    exit_code, output, _ = run_cli(f"demo --out {tmp_path}")
    assert exit_code == 0
    assert "71.0%" in output
    assert "65.7%" in output
    assert [leakmeter.Report.load(path).verdict for path in tmp_path.iterdir()] == ["leak"] * 3


@pytest.mark.parametrize("option", ["--help", "--version"])
def test_help_and_version_import_no_large_library(option):
    command = [sys.executable, "-X", "importtime", "-m", "leakmeter", option]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in modules
    assert not modules & {"numpy", "pandas", "pydantic", "scipy", "sklearn"}


@pytest.mark.parametrize(("name", "reference"), COMMAND_DEFINITIONS.items())
def test_help_shows_the_docstring_of_each_command(name, reference, run_cli):
    summary = import_builtin(reference).__doc__
    assert summary in run_cli("--help")[1]
    assert summary in run_cli(f"{name} --help")[1]


def test_exit_prints_no_warning_with_triton_imported():
    pytest.importorskip("triton")
    command = [sys.executable, "-c", "import triton, leakmeter.cli as cli; cli.main()", "--version"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == ""
