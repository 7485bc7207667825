"""A report's verdict, size, gate and advice agree, and `compare` requires comparable audits."""

import copy

import pandas as pd
import pytest
from sample_tables import make_forest
from sklearn.linear_model import LogisticRegression
from validity_helpers import create_splits, run_audit

import leakmeter
from leakmeter import Report
from leakmeter.core.metrics import IntervalEstimate

pytestmark = pytest.mark.usefixtures("shared_fits")

MEMBERS, NON_MEMBERS = create_splits(2500)
SMALL_SPLITS = create_splits()


@pytest.fixture(scope="module")
def large_leak():
    model = make_forest(30).fit(*SMALL_SPLITS[0])
    return run_audit(model, *SMALL_SPLITS, fail_above="tpr@0.01=0.02")


@pytest.fixture(scope="module")
def no_leak():
    return run_audit(LogisticRegression().fit(*MEMBERS), MEMBERS, NON_MEMBERS)


def test_summary_and_advice_depend_on_leak_size_and_gate(large_leak):
    model = make_forest(40, max_depth=3).fit(*MEMBERS)
    slight_leak = run_audit(model, MEMBERS, NON_MEMBERS, fail_above="tpr@0.01=0.05")
    assert (slight_leak.leak_size, slight_leak.gate.exit_code) == ("slight", 0)
    assert "slight trace" in slight_leak.summary
    assert "so the gate passes" in slight_leak.summary
    assert not any("do not publish" in step for step in slight_leak.next_steps)
    assert (large_leak.leak_size, large_leak.gate.exit_code) == ("large", 1)
    assert str(Report(large_leak)).startswith("LEAK (large)")
    assert "so the gate fails" in large_leak.summary
    assert any("do not publish" in step for step in large_leak.next_steps)


def test_inconclusive_verdict_never_exits_with_1():
    features, labels = SMALL_SPLITS[1]
    model = LogisticRegression().fit(*SMALL_SPLITS[0])
    shifted_split = features, labels ^ (features[:, 5] > 50)
    result = run_audit(model, SMALL_SPLITS[0], shifted_split, fail_above="auc=0.52")
    assert max(attack.figures.auc.low for attack in result.get_attacks_by_status("ran")) > 0.52
    assert (result.verdict, result.gate.exit_code) == ("inconclusive", 3)


def test_none_found_summary_states_coverage_and_assumptions(no_leak):
    assert no_leak.verdict == "none-found"
    assert "covered 2,500 members and 2,500 non-members" in no_leak.summary
    assert "This assumes that no person has records in both sets" in no_leak.summary
    assert "epsilon" not in Report(no_leak).to_html().lower()


def get_changes(before, after):
    comparison = leakmeter.compare(Report(before), Report(after))
    return {difference.change for difference in comparison.differences}, comparison.exit_code


def test_compare_reports_safer_model_as_better(large_leak):
    safer = run_audit(LogisticRegression().fit(*SMALL_SPLITS[0]), *SMALL_SPLITS)
    assert get_changes(large_leak, safer) == ({"better"}, 0)


@pytest.mark.parametrize("has_features", [False, True])
def test_compare_is_undecided_for_weaker_audit(large_leak, has_features):
    model = make_forest(30).fit(*SMALL_SPLITS[0])
    tables = [
        pd.DataFrame(X if has_features else X[:, :0])
        .add_prefix("x")
        .assign(label=y, probability=model.predict_proba(X)[:, 1])
        for X, y in SMALL_SPLITS
    ]
    weaker = run_audit(None, *tables)
    weaker.provenance.inputs = large_leak.provenance.inputs
    assert get_changes(large_leak, weaker) == ({"undecided"}, 3)


def test_compare_is_undecided_for_different_data(large_leak, no_leak):
    assert get_changes(large_leak, no_leak) == ({"undecided"}, 3)


def test_compare_reports_regression_in_slice(no_leak):
    worse = copy.deepcopy(no_leak)
    worse.slices.worst_slice.figures.auc = IntervalEstimate(value=0.9, low=0.85, high=0.95)
    comparison = leakmeter.compare(Report(no_leak), Report(worse))
    assert comparison.exit_code == 1
    assert comparison.differences[-1].name == f"{worse.slices.worst_slice.title}: AUC"
