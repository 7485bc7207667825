"""The comparison of a defended model's leakage and utility with the original's."""

import numpy as np
import pytest

from leakmeter.defense_search.evaluation import TradeoffSplit, find_pareto_frontier
from leakmeter.membership.evaluation.controls import MembershipSplit

pytestmark = pytest.mark.unit

IS_MEMBER = np.arange(1000) < 500
SPLIT = TradeoffSplit(MembershipSplit(IS_MEMBER, ~IS_MEMBER, None, IS_MEMBER), np.zeros(1000, int))
CHANCE_SCORES = np.tile(np.linspace(0, 1, 500), 2)


def test_pareto_frontier_lists_non_dominated_points_by_utility_loss():
    points = np.array([[0, 0.4], [0.02, 0.1], [0.01, 0.5], [0.03, 0.1], [-0.01, 0.45]])
    assert find_pareto_frontier(points) == [4, 0, 1]


def test_leakage_reduction_requires_significant_baseline_leak():
    offset = 0.3 * IS_MEMBER
    assert SPLIT.is_leakage_reduced(CHANCE_SCORES, CHANCE_SCORES + offset, candidate_count=10)
    assert not SPLIT.is_leakage_reduced(CHANCE_SCORES - offset, CHANCE_SCORES, candidate_count=1)


def test_leakage_reduction_is_corrected_for_candidate_count():
    scores = np.tile(np.random.default_rng(0).permutation(500), 2) / 500
    baseline_scores = CHANCE_SCORES + 0.07 * IS_MEMBER
    assert SPLIT.is_leakage_reduced(scores, baseline_scores, candidate_count=1)
    assert not SPLIT.is_leakage_reduced(scores, baseline_scores, candidate_count=100)


@pytest.mark.parametrize(("baseline_hit_count", "max_loss"), [(16, 0.01), (2, 0.5)])
def test_ignoring_rare_class_exceeds_balanced_accuracy_limit(baseline_hit_count, max_loss):
    indices = np.arange(2000)
    is_rare = indices < 16
    split = TradeoffSplit(
        MembershipSplit(np.zeros(2000, bool), np.ones(2000, bool), None, is_rare), is_rare * 1
    )
    utility = {"accuracy": ~is_rare}
    baseline_utility = {"accuracy": ~is_rare | (indices < baseline_hit_count)}
    metric = split.find_exceeded_utility_metric(utility, baseline_utility, max_loss)
    assert metric == "balanced accuracy"
