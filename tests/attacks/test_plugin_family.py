"""An installed plug-in family gets the shared pipeline: controls, verdict, gate and report."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from error_codes import raises_code
from sklearn.neighbors import KernelDensity

import leakmeter
from leakmeter.attacks import load_attack_catalog
from leakmeter.testing import Scenario, check_attack

pytestmark = pytest.mark.usefixtures("site_directory")


def make_points(seed, row_count=200):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(row_count, 4)), columns=[*"wxyz"])


MEMBERS, NON_MEMBERS, UNSEEN_POINTS = map(make_points, range(3))
LEAKING_MODEL = KernelDensity(bandwidth=0.1).fit(MEMBERS)
SAFE_MODEL = KernelDensity(bandwidth=3).fit(MEMBERS)


class NoisyKernelDensity(KernelDensity):
    def score_samples(self, X):
        return super().score_samples(X) + np.random.default_rng(len(X)).normal(size=len(X))


def test_audit_finds_leak_in_narrow_kernel():
    result = leakmeter.audit(LEAKING_MODEL, MEMBERS, NON_MEMBERS).result
    assert (result.family, result.verdict, result.failed_checks) == ("density", "leak", [])
    assert result.headline.attacks == ["log-density"]
    assert {control.id for control in result.controls.results} == {"blind", "centrality"}


def test_audit_finds_no_leak_in_wide_kernel():
    members, non_members = make_points(0, 2500), make_points(1, 2500)
    report = leakmeter.audit(KernelDensity(bandwidth=3).fit(members), members, non_members)
    assert report.verdict == "none-found"
    assert report.check("auc=0.6").exit_code == 0


def test_controls_attribute_separation_to_distribution_shift():
    report = leakmeter.audit(SAFE_MODEL, MEMBERS, 1.5 * NON_MEMBERS)
    assert (report.verdict, report.result.reason) == ("inconclusive", "shifted")


@pytest.mark.parametrize(
    ("check_id", "model", "splits"),
    [
        ("model-fit", SAFE_MODEL, (MEMBERS + 5, NON_MEMBERS + 5)),
        ("stable-outputs", NoisyKernelDensity().fit(MEMBERS), (MEMBERS, NON_MEMBERS)),
        ("training-set", SAFE_MODEL, (UNSEEN_POINTS, NON_MEMBERS)),
    ],
)
def test_failed_validity_check_blocks_gate(check_id, model, splits):
    report = leakmeter.audit(model, *splits)
    assert check_id in [check.id for check in report.result.failed_checks]
    assert report.check("auc=0.9").exit_code == 3


def test_missing_column_is_rejected():
    with raises_code("invalid-points"):
        leakmeter.audit(SAFE_MODEL, MEMBERS, NON_MEMBERS.drop(columns="w"))


@pytest.mark.parametrize(("model_name", "has_leak"), [("leaking", True), ("safe", False)])
def test_cli_audit_writes_loadable_report(
    model_name, has_leak, working_directory, run_cli, monkeypatch
):
    models = SimpleNamespace(leaking=LEAKING_MODEL, safe=SAFE_MODEL, __spec__=None)
    monkeypatch.setitem(sys.modules, "density_models", models)
    MEMBERS.to_csv("train.csv", index=False)
    NON_MEMBERS.to_csv("test.csv", index=False)
    command = f"audit density_models:{model_name} --members train.csv --non-members test.csv"
    assert run_cli(f"{command} --fail-above auc=0.7 --show-records")[0] == int(has_leak)
    report = leakmeter.Report.load("leakmeter-report")
    assert (report.result.family, report.verdict == "leak") == ("density", has_leak)
    assert len(report.scores["log-density"]) == len(MEMBERS) + len(NON_MEMBERS)
    assert "log-density" in Path("leakmeter-report/report.html").read_text("utf-8")
    assert "log-density" in report.to_html()


def test_attacks_command_lists_family(run_cli):
    assert "log-density" in run_cli("attacks")[1]
    assert "## density" in run_cli("attacks --markdown")[1]
    entries = json.loads(run_cli("attacks --json")[1])
    assert [entry["id"] for entry in entries if entry["family"] == "density"] == ["log-density"]


def test_family_attack_satisfies_contract_on_given_scenario():
    attack = load_attack_catalog("density")["log-density"]
    check_attack(attack, Scenario(LEAKING_MODEL, MEMBERS, NON_MEMBERS, UNSEEN_POINTS))
    with pytest.raises(AssertionError, match=r"\[finds-leak\]"):
        check_attack(attack, Scenario(SAFE_MODEL, MEMBERS, NON_MEMBERS, UNSEEN_POINTS))
    with pytest.raises(ValueError, match="scenario"):
        check_attack(attack)
