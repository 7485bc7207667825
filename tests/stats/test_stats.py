"""ROC curves, confidence intervals, significance tests and cross-fitting."""

from itertools import product

import numpy as np
import pytest
from fuzzing import limit_examples
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.model_selection import cross_val_predict

from leakmeter.core.metrics import compute_roc_metrics
from leakmeter.stats.crossfit import (
    LEAVE_ONE_OUT_RIDGE_PENALTY,
    LeaveOneOutRidge,
    cross_fit,
    sample_stratified_half,
)
from leakmeter.stats.roc import RocCurve
from leakmeter.stats.significance import (
    apply_holm_correction,
    compute_auc_p_value,
    compute_conformal_p_values,
    compute_enrichment_p_value,
)

pytestmark = pytest.mark.unit

SCORE_LISTS = st.lists(st.integers(0, 8) | st.floats(-1e6, 1e6), min_size=1, max_size=60)


def build_roc_curve(member_scores, non_member_scores, units=None):
    is_member = np.arange(len(member_scores) + len(non_member_scores)) < len(member_scores)
    return RocCurve(np.append(member_scores, non_member_scores), is_member, units)


@limit_examples(100)
@given(SCORE_LISTS, SCORE_LISTS, st.sampled_from([0.001, 0.01, 0.1, 0.25, 0.5]))
def test_roc_curve_with_ties_equals_scikit_learn(member_scores, non_member_scores, fpr):
    curve, scores = (
        build_roc_curve(member_scores, non_member_scores),
        np.append(member_scores, non_member_scores),
    )
    expected_fpr, expected_tpr, _ = roc_curve(curve.is_member, scores, drop_intermediate=False)
    np.testing.assert_allclose([curve.fpr, curve.tpr], [expected_fpr, expected_tpr])
    assert curve.auc == pytest.approx(roc_auc_score(curve.is_member, scores))
    assert curve.compute_tpr_at_fpr(fpr) == pytest.approx(
        np.interp(fpr, expected_fpr, expected_tpr)
    )


@limit_examples(100)
@given(SCORE_LISTS, SCORE_LISTS, st.sampled_from([0.01, 0.1, 0.5]))
def test_mean_flag_probabilities_equal_tpr_and_fpr(member_scores, non_member_scores, fpr):
    curve = build_roc_curve(member_scores, non_member_scores)
    probabilities = curve.compute_flag_probabilities(fpr)
    assert probabilities[curve.is_member].mean() == pytest.approx(curve.compute_tpr_at_fpr(fpr))
    assert probabilities[~curve.is_member].mean() == pytest.approx(fpr)
    assert curve.negate_scores().auc == pytest.approx(1 - curve.auc)


@limit_examples(100)
@given(SCORE_LISTS, SCORE_LISTS)
def test_intervals_contain_their_estimate(member_scores, non_member_scores):
    metrics = compute_roc_metrics(build_roc_curve(member_scores, non_member_scores), [0.1, 0.5])
    for interval in [metrics.auc, *(rate.found for rate in metrics.rates if rate.found)]:
        assert 0 <= interval.low <= interval.value <= interval.high <= 1 + 1e-12


def test_tpr_is_interpolated_within_tied_top_scores():
    assert build_roc_curve([1] * 100, [1] * 80 + [0] * 20).compute_tpr_at_fpr(
        0.01
    ) == pytest.approx(0.0125)


def test_unresolvable_fpr_reports_required_sample_size():
    rate = compute_roc_metrics(build_roc_curve(np.arange(500), np.arange(500))).get_rate(0.001)
    assert (rate.found, rate.needed) == (None, 1000)


@pytest.mark.parametrize("cluster_size", [1, 5])
def test_intervals_have_nominal_coverage_with_and_without_clusters(cluster_size):
    rng = np.random.default_rng(0)
    true_values = stats.norm.cdf(1 / 2**0.5), stats.norm.sf(stats.norm.isf(0.01) - 1)
    units = np.arange(1600).repeat(cluster_size) if cluster_size > 1 else None
    covered = []
    for _ in range(200):
        split_scores = rng.normal([[1], [0]], size=(2, 800)).repeat(cluster_size, axis=1)
        metrics = compute_roc_metrics(build_roc_curve(*split_scores, units), [0.01])
        intervals = metrics.auc, metrics.get_tpr()
        covered.append(
            [
                interval.low <= true_value <= interval.high
                for interval, true_value in zip(intervals, true_values, strict=True)
            ]
        )
    np.testing.assert_allclose(np.mean(covered, axis=0), 0.955, atol=0.04)


def test_tpr_interval_within_tie_is_narrow_and_covers_true_value():
    rng = np.random.default_rng(0)
    draws = (rng.random((2, 1000)) < [[0.9], [0.6]] for _ in range(200))
    intervals = [
        compute_roc_metrics(build_roc_curve(*split_scores), [0.01]).get_tpr()
        for split_scores in draws
    ]
    assert np.mean([interval.low <= 0.015 <= interval.high for interval in intervals]) > 0.9
    assert max(interval.high - interval.low for interval in intervals) < 0.005


def test_auc_p_value_matches_mann_whitney():
    rng = np.random.default_rng(1)
    member_scores, non_member_scores = rng.integers(0, 21, 400), rng.integers(0, 20, 400)
    expected = stats.mannwhitneyu(member_scores, non_member_scores, alternative="greater").pvalue
    assert compute_auc_p_value(build_roc_curve(member_scores, non_member_scores)) == pytest.approx(
        expected, rel=0.05
    )


def test_enrichment_p_value_is_hypergeometric():
    curve = build_roc_curve([9, 8, 7, 0, 1], [2, 3, 4, 5, 6])
    assert compute_enrichment_p_value(curve, 0.3) == pytest.approx(5 / 10 * 4 / 9 * 3 / 8)


def test_enrichment_p_value_permutes_whole_units():
    units = np.array([0, 0, 0, 1, 2, 3, 3, 4, 5, 6])
    curve = build_roc_curve([9, 8, 7, 6, 0], [5, 5, 1, 2, 3], units)
    is_as_extreme = [np.dot(assignment, [3, 1, 2]) >= 4 for assignment in product([0, 1], repeat=3)]
    assert compute_enrichment_p_value(curve, 0.6) == pytest.approx(np.mean(is_as_extreme))


def test_holm_correction_matches_manual_calculation():
    np.testing.assert_allclose(apply_holm_correction([0.04, 0.01, 0.03]), [0.06, 0.03, 0.06])


def test_conformal_p_values_match_manual_calculation():
    p_values = compute_conformal_p_values(np.array([9, 2, 0]), np.array([1, 2, 3]))
    np.testing.assert_allclose(p_values, [1 / 4, 3 / 4, 1])


@limit_examples(100)
@given(st.lists(st.integers(0, 4), min_size=2, max_size=80), st.integers(0, 99))
def test_stratified_half_balances_strata_and_keeps_units_together(values, seed):
    values, rng = np.array(values), np.random.default_rng(seed)
    assert np.abs(np.bincount(values, sample_stratified_half(values, None, rng) * 2 - 1)).max() <= 1
    unit_mask = sample_stratified_half(np.zeros(len(values)), values, rng)
    assert all(len(set(unit_mask[values == unit])) == 1 for unit in set(values))


def test_cross_fit_scores_each_fold_with_other_folds_model():
    held_out = np.arange(6) < 2
    scores = cross_fit(lambda train_rows, _: train_rows.sum(), held_out, np.arange(6) != 5)
    assert scores.tolist() == [9, 9, 1, 1, 1, 1]


def test_leave_one_out_ridge_equals_refitting_without_each_record():
    rng = np.random.default_rng(0)
    features, values = rng.normal(size=(30, 4)), rng.normal(size=(30, 1))
    values -= values.mean()
    ridge = Ridge(LEAVE_ONE_OUT_RIDGE_PENALTY * 30, fit_intercept=False)
    expected = cross_val_predict(ridge, features, values[:, 0], cv=30)
    np.testing.assert_allclose(LeaveOneOutRidge(features).predict(values)[:, 0], expected)
