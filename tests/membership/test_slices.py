"""The verdict and the gate cover each class, each group and whole units."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leakmeter.core.gate import GateCheck, parse_gate_limits
from leakmeter.core.metrics import DEFAULT_FPRS, compute_roc_metrics
from leakmeter.membership.evaluation.controls import (
    AttackScores,
    MembershipSplit,
    detect_distribution_shift,
)
from leakmeter.membership.evaluation.slices import SliceEvaluator

pytestmark = pytest.mark.unit

ROW_COUNT = 16_000
IS_MEMBER = np.arange(ROW_COUNT) < ROW_COUNT // 2
PASSED_CHECK = GateCheck(limit=parse_gate_limits("tpr@0.01=0.05")[0], outcome="passed", detail="")


def evaluate_scores(scores, groups=None, units=None, control=None):
    is_held_out = (np.arange(ROW_COUNT) if units is None else units) % 2 == 0
    split = MembershipSplit(IS_MEMBER, ~IS_MEMBER, units, is_held_out)
    shift = detect_distribution_shift(
        {} if control is None else {"control": AttackScores(control)}, split
    )
    evaluator = SliceEvaluator({"attack": AttackScores(scores)}, scores, shift, DEFAULT_FPRS)
    slices = evaluator.evaluate_slices([] if groups is None else [("site", groups, True)])
    return slices, evaluator, compute_roc_metrics(split.compute_roc_curve(scores)).get_tpr()


def simulate_group_leak(group_size, separation, seed=0):
    """Return scores that expose the members of a group, with `group_size` records in each set."""
    in_group = np.arange(ROW_COUNT) % (ROW_COUNT // 2) < group_size
    # The group's scores are low, so a threshold for all records flags none of it.
    scores = np.random.default_rng(seed).normal(size=ROW_COUNT)
    return scores + in_group * (separation * IS_MEMBER - separation), np.where(in_group, "b", "a")


@pytest.mark.parametrize(
    ("group_size", "separation", "expected_outcome"),
    [(800, 3, "exceeded"), (200, 1.5, "undecided"), (40, 4, "undecided"), (4000, 0.2, "passed")],
)
def test_gate_uses_per_slice_threshold(group_size, separation, expected_outcome):
    slices, _, overall_tpr = evaluate_scores(*simulate_group_leak(group_size, separation))
    assert overall_tpr.high < 0.02
    assert [result.title for result in slices.leaking_slices] == ["site b"]
    assert slices.apply_to_gate_check(PASSED_CHECK).outcome == expected_outcome


def test_weaker_attacks_must_bound_leaking_slice():
    slices = evaluate_scores(*simulate_group_leak(500, 0.42))[0]
    assert slices.apply_to_gate_check(PASSED_CHECK).outcome == "passed"
    assert slices.apply_to_gate_check(PASSED_CHECK, requires_bound=True).outcome == "undecided"


def test_unit_level_slice_pools_records_of_each_unit():
    scores = np.random.default_rng(0).normal(size=ROW_COUNT) + 0.4 * IS_MEMBER
    slices, _, overall_tpr = evaluate_scores(scores, units=np.arange(ROW_COUNT) // 20)
    assert overall_tpr.high < 0.05
    # The mean of 20 scores is 0.4 * sqrt(20) = 1.79 std higher: Phi(1.79 - 2.33) = 0.30.
    assert slices.unit_level_slice.figures.get_tpr().value == pytest.approx(0.3, abs=0.12)
    assert slices.unit_level_slice.members == 400
    assert slices.apply_to_gate_check(PASSED_CHECK).outcome != "passed"


def test_shift_within_slice_is_not_leak():
    scores, groups = simulate_group_leak(100, 2)
    slices, evaluator, _ = evaluate_scores(scores, groups, control=scores)
    assert not slices.leaking_slices
    assert evaluator.is_confounded


def test_small_groups_are_listed_and_tested_together():
    scores, groups = simulate_group_leak(300, 3)
    groups = np.where(groups == "b", np.arange(ROW_COUNT) % 100, -1)
    groups[7990:8000] = 777
    slices = evaluate_scores(scores, groups)[0]
    assert (slices.too_small_count, slices.too_small) == (101, ["site 777"])
    assert [result.title for result in slices.leaking_slices] == ["site (all others)"]


@pytest.mark.parametrize(
    ("member_count", "expected_title"), [(18, "site b"), (6, "site (all others)")]
)
@pytest.mark.parametrize("non_member_count", [0, 5])
def test_exposed_group_too_small_to_test_blocks_gate(
    member_count, non_member_count, expected_title
):
    indices = np.arange(ROW_COUNT)
    in_group = (indices < member_count) | (indices >= ROW_COUNT - non_member_count)
    scores, groups = np.random.default_rng(0).normal(size=ROW_COUNT), np.where(in_group, "b", "a")
    assert evaluate_scores(scores, groups)[0].apply_to_gate_check(PASSED_CHECK).outcome == "passed"
    slices = evaluate_scores(scores + 5 * (in_group & IS_MEMBER), groups)[0]
    assert [group.name for group in slices.suspected] == [expected_title]
    assert slices.apply_to_gate_check(PASSED_CHECK).outcome == "undecided"


def test_false_positive_rate_stays_at_significance_level_with_many_slices():
    groups = np.arange(ROW_COUNT) % 15
    null_scores = np.random.default_rng(0).normal(size=(40, ROW_COUNT))
    assert (
        sum(bool(evaluate_scores(scores, groups)[0].leaking_slices) for scores in null_scores) <= 2
    )


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.integers(2, 12))
def test_slices_partition_records_with_wider_intervals(seed, group_count):
    rng = np.random.default_rng(seed)
    scores, groups = rng.normal(size=ROW_COUNT), rng.integers(group_count, size=ROW_COUNT)
    slices, evaluator, _ = evaluate_scores(scores, groups)
    assert sum(result.members for result in slices.results) == IS_MEMBER.sum()
    rows = np.flatnonzero(groups == int(slices.worst_slice.name))
    uncorrected = compute_roc_metrics(
        evaluator.shift.split.select_rows(rows).compute_roc_curve(scores[rows])
    ).auc
    corrected = slices.worst_slice.figures.auc
    assert corrected.low < uncorrected.low < corrected.value == uncorrected.value
