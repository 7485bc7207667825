"""Hypothesis tests of membership scores, and corrections for multiple testing."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, ndtr
from scipy.stats import binom, hypergeom

from leakmeter.stats.roc import RocCurve

SIGNIFICANCE_LEVEL = 0.01
MATCH_TEST_SAMPLE_COUNT = 3999
MAX_MATCH_TEST_ROWS = 300
DECOY_COUNT = 7


def compute_mean_difference_p_value(
    values: np.ndarray, is_member: np.ndarray, cluster_ids: np.ndarray
) -> float:
    """Return the one-sided p-value for members having larger `values` than non-members.

    The variance is the larger of two estimates: that under permutation of whole clusters, which is
    valid for rare values, and the sandwich estimate, which is valid for unequal variances.

    Args:
        values: A value for each record.
        is_member: True for members.
        cluster_ids: Each record's independent group, numbered from 0.
    """
    p = is_member.mean()
    deviations = values - values.mean()
    cluster_terms = np.bincount(cluster_ids, (is_member - p) * deviations)
    variance = max(
        p * (1 - p) * np.sum(np.bincount(cluster_ids, deviations) ** 2),  # Permutation.
        np.sum(cluster_terms**2),  # Sandwich.
    )
    return float(ndtr(-cluster_terms.sum() / np.sqrt(variance))) if variance > 1e-18 else 0.5


def compute_auc_p_value(curve: RocCurve) -> float:
    """Return the one-sided p-value for an AUC above 0.5."""
    return compute_mean_difference_p_value(
        curve.compute_ranks(), curve.is_member, curve.cluster_ids
    )


def compute_enrichment_p_value(curve: RocCurve, fraction: float) -> float:
    """Return the exact p-value for the number of members in the top `fraction` of scores.

    A tie at the boundary is tested both excluded and included, which doubles the p-value.
    """
    probabilities = curve.compute_top_probabilities(fraction)
    without_tie, with_tie = probabilities == 1, probabilities > 0
    masks = [without_tie, with_tie] if 0 < without_tie.sum() < with_tie.sum() else [with_tie]
    return min(1.0, len(masks) * min(_test_enrichment(curve, mask) for mask in masks))


def compute_permutation_p_value(
    values: np.ndarray,
    is_member: np.ndarray,
    units: np.ndarray,
    rng: np.random.Generator,
    permutation_count: int = 9999,
) -> float:
    """Return the one-sided p-value for members having the larger mean, by permuting whole units.

    Args:
        values: A value for each record. They are averaged within each unit.
        is_member: True for members.
        units: An integer for each record, equal for records that are not independent.
        rng: The source of the permutations.
        permutation_count: The number of permutations.
    """
    _, first_rows, cluster_ids = np.unique(
        units * 2 + is_member, return_index=True, return_inverse=True
    )
    means = np.bincount(cluster_ids, values) / np.bincount(cluster_ids)
    member_means = means[is_member[first_rows]]
    null_totals = (
        rng.choice(means, len(member_means), replace=False).sum() for _ in range(permutation_count)
    )
    observed_total = member_means.sum() - 1e-9 * np.abs(means).sum()  # Ties survive rounding.
    return (1 + sum(total >= observed_total for total in null_totals)) / (1 + permutation_count)


def apply_holm_correction(p_values: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return Holm-adjusted p-values of the same shape, which control the family-wise error rate."""
    unadjusted = np.asarray(p_values, dtype=float)
    order = np.argsort(unadjusted, axis=None)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(
        unadjusted.ravel()[order] * np.arange(len(order), 0, -1)
    )
    return np.minimum(adjusted, 1).reshape(unadjusted.shape)


def compute_simes_p_value(p_values: np.ndarray) -> float:
    """Return Simes's combined p-value, which is small if even a few of `p_values` are."""
    return float(np.min(np.sort(p_values) * len(p_values) / np.arange(1, len(p_values) + 1)))


def compute_conformal_p_values(scores: np.ndarray, non_member_scores: np.ndarray) -> np.ndarray:
    """Return for each score the probability that a non-member scores at least as high."""
    lower_counts = np.searchsorted(np.sort(non_member_scores), scores, side="left")
    return (len(non_member_scores) - lower_counts + 1) / (len(non_member_scores) + 1)


def compute_match_p_value(scores: np.ndarray, seed: int) -> float:
    """Return the one-sided p-value for column 0 of `scores` exceeding the other columns.

    This is a randomization test of true pairings against decoy pairings. Under the null hypothesis
    the entries of each row are exchangeable. Rows must be in random order: only the first
    `MAX_MATCH_TEST_ROWS` that are not constant are used.
    """
    scores = scores[np.ptp(scores, axis=1) > 0][:MAX_MATCH_TEST_ROWS]
    row_count, column_count = scores.shape
    rng = np.random.default_rng([seed, 12])
    columns = rng.integers(column_count, size=(MATCH_TEST_SAMPLE_COUNT, row_count), dtype=np.int8)
    null_totals = scores[np.arange(row_count), columns].sum(axis=1, dtype=float)
    observed_total = scores[:, 0].sum(dtype=float) - 1e-9 * np.abs(scores).sum()  # Keeps ties.
    return float((1 + np.sum(null_totals >= observed_total)) / (1 + MATCH_TEST_SAMPLE_COUNT))


def compute_win_rate(scores: np.ndarray) -> float:
    """Return how often column 0 of `scores` exceeds another column. A tie counts as half."""
    return float((1 + np.sign(scores[:, :1] - scores[:, 1:]).mean()) / 2)


def select_decoy_indices(row_count: int) -> np.ndarray:
    """Return for each row its own index, then those of up to `DECOY_COUNT` evenly spaced rows."""
    offsets = np.unique(np.linspace(0, row_count, DECOY_COUNT + 1, endpoint=False, dtype=int))
    return (np.arange(row_count)[:, None] + offsets) % row_count


def compute_epsilon_lower_bound(
    canary_count: int, guess_count: int, correct_count: int, delta: float, alpha: float = 0.05
) -> float:
    """Return a lower bound on epsilon from one training run (Steinke, Nasr and Jagielski 2023).

    Args:
        canary_count: The number of canaries. Each must have been included in training
            independently, with probability 0.5.
        guess_count: The number of membership guesses, which must have been fixed in advance.
        correct_count: The number of correct guesses.
        delta: The delta of the (epsilon, delta) guarantee.
        alpha: The significance level at which smaller epsilons are rejected.
    """

    def compute_p_value(epsilon: float) -> float:
        accuracy = expit(epsilon)
        shortfalls = np.arange(1, correct_count + 1)
        masses = binom.pmf(correct_count - shortfalls, guess_count, accuracy).cumsum()
        delta_term = 2 * canary_count * delta * (masses / shortfalls).max(initial=0)
        return binom.sf(correct_count - 1, guess_count, accuracy) + delta_term

    if compute_p_value(0) >= alpha:
        return 0.0
    return float(brentq(lambda epsilon: compute_p_value(epsilon) - alpha, 0, 30))


def _test_enrichment(curve: RocCurve, is_top: np.ndarray) -> float:
    """Return the null probability of at least the observed number of members in `is_top`."""
    hit_count = int(curve.is_member[is_top].sum())
    if curve.units is None:
        return float(hypergeom.sf(hit_count - 1, len(is_top), curve.member_count, is_top.sum()))
    # All records of a cluster are members together, with probability p. The distribution of the
    # total is the inverse Fourier transform of the product of the clusters' transforms.
    p = curve.is_member.mean()
    outcome_count = int(is_top.sum()) + 1
    angles = -2j * np.pi * np.fft.rfftfreq(outcome_count)
    sizes = np.bincount(curve.cluster_ids[is_top])
    transform = np.ones(len(angles), dtype=complex)
    for cluster_size, count in zip(*np.unique(sizes[sizes > 0], return_counts=True), strict=True):
        transform *= (1 - p + p * np.exp(angles * cluster_size)) ** count
    return float(np.clip(np.fft.irfft(transform, outcome_count)[hit_count:].sum(), 1e-12, 1))


def compute_sign_test_p_value(hits: np.ndarray, baseline_hits: np.ndarray) -> float:
    """Return the one-sided p-value for the mask `hits` being true on more of the same rows."""
    return binom.sf(np.sum(hits & ~baseline_hits) - 1, np.sum(hits != baseline_hits), 0.5)
