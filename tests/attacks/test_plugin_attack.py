"""An attack is one file: in an installed package, or in a family's `attacks` package."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from sample_tables import get_attack_statuses, get_metrics, make_noisy_splits
from sklearn.linear_model import LogisticRegression

import leakmeter
from leakmeter.attacks import load_attack_catalog
from leakmeter.membership.classifier import attacks
from leakmeter.testing import check_attack

PLUGIN_DIRECTORY = Path(__file__).parents[1] / "plugin"
ATTACK_ID, ATTACK_FILE_NAME = "out-of-range", "out_of_range.py"
AUDIT_COMMAND = "audit model.joblib --trust-pickle --members train.csv --non-members test.csv"


@pytest.fixture
def attack_path(site_directory):
    return site_directory / ATTACK_FILE_NAME


def test_plugin_attack_is_listed_and_runs_by_default(attack_path, working_directory, run_cli):
    assert ATTACK_ID in run_cli("attacks")[1]
    assert f"| `{ATTACK_ID}` | How far phi is above" in run_cli("attacks --markdown")[1]
    assert ATTACK_ID in [entry["id"] for entry in json.loads(run_cli("attacks --json")[1])]
    assert run_cli(f"{AUDIT_COMMAND} --references 4 --jobs 1")[0] == 0
    report = leakmeter.Report.load("leakmeter-report")
    assert get_metrics(report, ATTACK_ID).auc.low > 0.6
    assert ATTACK_ID in report.scores
    assert ATTACK_ID in Path("leakmeter-report/report.html").read_text("utf-8")


def test_plugin_attack_satisfies_contract(attack_path):
    check_attack(load_attack_catalog()[ATTACK_ID])


@pytest.mark.parametrize(
    ("original", "replacement", "code", "named_value"),
    [
        ("import numpy", "import absent", "plugin-import-failed", "'absent'"),
        ("def ", "def def ", "plugin-import-failed", "SyntaxError"),
        ("@attack", "# @attack", "plugin-without-attack", "out_of_range"),
        ("paper=", 'family="audio", paper=', "unknown-family", "'audio'"),
        (f'"{ATTACK_ID}"', '"Out of range"', "plugin-import-failed", "'Out of range'"),
        (f'"{ATTACK_ID}"', '"loss"', "duplicate-attack", "classifier.attacks.thresholds"),
    ],
)
def test_broken_plugin_is_named_and_stops_command(
    original, replacement, code, named_value, attack_path, working_directory, run_cli
):
    attack_path.write_text(attack_path.read_text().replace(original, replacement))
    for command in ("attacks", AUDIT_COMMAND):
        status, output, error = run_cli(command)
        assert (status, output, error.count("\n")) == (2, "", 1)
        assert error.endswith(f"[{code}]\n")
        assert "leakmeter-example" in error
        assert named_value in error


def test_failed_attack_blocks_gate_and_its_message_is_redacted(attack_path):
    attack_path.write_text(
        "from leakmeter.attacks import attack\n"
        "@attack('broken', paper='none')\n"
        "def raise_error(signals):\n"
        "    raise KeyError('a secret value')\n"
    )
    splits = make_noisy_splits(2500)
    model = LogisticRegression().fit(*splits[0])
    report = leakmeter.audit(model, *splits, attacks=["broken", "loss"], jobs=1)
    assert (report.verdict, report.result.reason) == ("inconclusive", "attack-failed")
    assert (get_attack_statuses(report)["broken"], get_metrics(report, "broken")) == (
        "failed",
        None,
    )
    assert report.check("auc=0.9").exit_code == 3
    assert "secret" not in report.to_html()


def test_attack_file_is_discovered_in_family_package(tmp_path, monkeypatch):
    assert ATTACK_ID not in load_attack_catalog()
    shutil.copy(PLUGIN_DIRECTORY / ATTACK_FILE_NAME, tmp_path)
    monkeypatch.setattr(attacks, "__path__", [*attacks.__path__, str(tmp_path)])
    assert load_attack_catalog()[ATTACK_ID].score.__name__ == "out_of_range"
    del sys.modules[f"{attacks.__name__}.out_of_range"], attacks.out_of_range


def test_docs_quote_attack_file_and_entry_point():
    page = (PLUGIN_DIRECTORY.parents[1] / "docs/adding-an-attack.md").read_text("utf-8")
    assert (PLUGIN_DIRECTORY / ATTACK_FILE_NAME).read_text() in page
    assert (PLUGIN_DIRECTORY / "pyproject.toml").read_text().split("\n\n")[2] in page
