"""ROC curves of membership scores, and confidence intervals for their AUC and TPR."""

from functools import cached_property

import numpy as np
from scipy.special import betaincinv

DEFAULT_INTERVAL_ALPHA = 0.05
"""The probability that an interval misses the true value."""
INTERVAL_SAMPLE_COUNT = 3000
MIN_LARGE_TIE_SIZE = 20


class RocCurve:
    """The ROC curve of membership scores, which are sorted only once.

    Args:
        scores: Higher means more likely a member.
        is_member: True for members.
        units: An integer for each record, equal for records that are not independent.

    Attributes:
        threshold_indices: Each record's index among the distinct scores; 0 is the highest score.
        true_positives: The cumulative member count at each threshold, after a leading 0.
        false_positives: The same for non-members.
    """

    def __init__(
        self, scores: np.ndarray, is_member: np.ndarray, units: np.ndarray | None = None
    ) -> None:
        self._set_counts(np.unique(-scores.astype(float), return_inverse=True)[1], is_member, units)

    def _set_counts(
        self, indices: np.ndarray, is_member: np.ndarray, units: np.ndarray | None
    ) -> RocCurve:
        """Initialize from threshold indices, which lets a derived curve skip the sort."""
        self.threshold_indices, self.is_member, self.units = indices, is_member, units
        record_counts = np.bincount(indices)
        member_counts = np.bincount(indices[is_member], minlength=len(record_counts))
        self.true_positives = np.append(0, member_counts.cumsum())
        self.false_positives = np.append(0, (record_counts - member_counts).cumsum())
        self.member_count = int(self.true_positives[-1])
        self.non_member_count = int(self.false_positives[-1])
        return self

    def select_rows(self, rows: np.ndarray) -> RocCurve:
        """Return the curve of a subset of the records."""
        units = None if self.units is None else self.units[rows]
        return object.__new__(RocCurve)._set_counts(
            self.threshold_indices[rows], self.is_member[rows], units
        )

    def negate_scores(self) -> RocCurve:
        """Return the curve of the negated scores."""
        return object.__new__(RocCurve)._set_counts(
            self.threshold_indices.max() - self.threshold_indices, self.is_member, self.units
        )

    def invert_labels(self) -> RocCurve:
        """Return the curve of the same scores with non-members as the positive class."""
        return object.__new__(RocCurve)._set_counts(
            self.threshold_indices, ~self.is_member, self.units
        )

    @cached_property
    def cluster_ids(self) -> np.ndarray:
        """Each record's independent group, from 0. A unit in both sets forms a group in each."""
        if self.units is None:
            return np.arange(len(self.is_member))
        return np.unique(self.units * 2 + self.is_member, return_inverse=True)[1]

    @property
    def tpr(self) -> np.ndarray:
        """The true-positive rate at each threshold."""
        return self.true_positives / self.member_count

    @property
    def fpr(self) -> np.ndarray:
        """The false-positive rate at each threshold."""
        return self.false_positives / self.non_member_count

    @cached_property
    def auc(self) -> float:
        """The area under the curve."""
        return float(np.trapezoid(self.tpr, self.fpr))

    def interpolate_tpr(
        self, false_positives: np.ndarray | float, *, upper: bool = True
    ) -> np.ndarray:
        """Return the TPR at a count of false positives, interpolated linearly across ties.

        On a vertical segment this is the highest TPR, or the lowest if `upper` is false.
        """
        if upper:
            return np.asarray(np.interp(false_positives, self.false_positives, self.tpr))
        return np.asarray(np.interp(-false_positives, -self.false_positives[::-1], self.tpr[::-1]))

    def compute_tpr_at_fpr(self, fpr: float) -> float:
        """Return the interpolated TPR at `fpr`."""
        return float(self.interpolate_tpr(round(fpr * self.non_member_count, 9)))

    def compute_flag_probabilities(self, fpr: float) -> np.ndarray:
        """Return each record's probability of being flagged at `fpr`, with ties broken randomly."""
        return self._compute_selection_probabilities(
            self.false_positives, round(fpr * self.non_member_count, 9)
        )

    def compute_top_probabilities(self, fraction: float) -> np.ndarray:
        """Return each record's probability of being in the top `fraction`, of at least 1 record."""
        return self._compute_selection_probabilities(
            self.true_positives + self.false_positives,
            max(1, round(fraction * len(self.is_member))),
        )

    def compute_ranks(self) -> np.ndarray:
        """Return each record's mid-rank, from near 0 (lowest score) to near 1 (highest)."""
        higher_counts = self.compute_midpoint_counts(self.true_positives + self.false_positives)
        return 1 - higher_counts / len(self.is_member)

    def compute_midpoint_counts(self, counts: np.ndarray) -> np.ndarray:
        """Return how many of the cumulative `counts` outscore each record. Ties count as half."""
        return ((counts[:-1] + counts[1:]) / 2)[self.threshold_indices]

    def _compute_selection_probabilities(self, counts: np.ndarray, max_count: float) -> np.ndarray:
        """Select records from the top until the cumulative `counts` reach `max_count`."""
        higher_counts, tied_counts = counts[:-1], np.diff(counts)
        fractions = np.clip((max_count - higher_counts) / np.maximum(tied_counts, 1), 0, 1)
        return np.where(tied_counts > 0, fractions, higher_counts <= max_count)[
            self.threshold_indices
        ]


def compute_proportion_interval(
    proportion: float, count: float, alpha: float = DEFAULT_INTERVAL_ALPHA
) -> tuple[float, float]:
    """Return the Jeffreys interval for a `proportion` of `count` independent records."""
    low, high = betaincinv(
        proportion * count + 0.5, (1 - proportion) * count + 0.5, (alpha / 2, 1 - alpha / 2)
    )
    return min(float(low), proportion), max(float(high), proportion)


def compute_effective_sample_size(values: np.ndarray, cluster_ids: np.ndarray) -> float:
    """Return how many independent records would estimate the mean of `values` as precisely."""
    cluster_sizes = np.bincount(cluster_ids)
    if cluster_sizes.max() == 1:
        return len(values)
    deviations = values - values.mean()
    sum_of_squares = np.sum(deviations**2)
    if sum_of_squares < 1e-12:  # The intra-cluster correlation is unknown, so assume that it is 1.
        return len(values) ** 2 / np.sum(cluster_sizes**2)
    design_effect = np.sum(np.bincount(cluster_ids, deviations) ** 2) / sum_of_squares
    return len(values) / max(1.0, design_effect)


def compute_auc_interval(
    curve: RocCurve, alpha: float = DEFAULT_INTERVAL_ALPHA
) -> tuple[float, float]:
    """Return an interval for the AUC from DeLong's variance, summed within clusters.

    The variance is converted to the sample size of a proportion, so the bounds stay in [0, 1].
    """
    auc = curve.auc
    non_members_below = (
        1 - curve.compute_midpoint_counts(curve.false_positives) / curve.non_member_count
    )
    members_above = curve.compute_midpoint_counts(curve.true_positives) / curve.member_count
    influence = np.where(
        curve.is_member,
        (non_members_below - auc) / curve.member_count,
        (members_above - auc) / curve.non_member_count,
    )
    variance = np.sum(np.bincount(curve.cluster_ids, influence) ** 2)
    if variance > 1e-18:
        return compute_proportion_interval(auc, auc * (1 - auc) / variance, alpha)
    cluster_count = min(
        len(np.unique(curve.cluster_ids[mask])) for mask in (curve.is_member, ~curve.is_member)
    )
    return compute_proportion_interval(auc, cluster_count, alpha)


def compute_effective_split_sizes(curve: RocCurve, fpr: float) -> tuple[float, float]:
    """Return the effective numbers of independent members and non-members for the TPR at `fpr`."""
    if curve.units is None:
        return curve.member_count, curve.non_member_count
    # A few false positives say little about clustering, so the threshold at 10% FPR is used too.
    flags = [curve.compute_flag_probabilities(rate) for rate in (fpr, 0.1)]
    member_count, non_member_count = (
        min(compute_effective_sample_size(flag[mask], curve.cluster_ids[mask]) for flag in flags)
        for mask in (curve.is_member, ~curve.is_member)
    )
    return member_count, non_member_count


def compute_tpr_interval(
    curve: RocCurve,
    fpr: float,
    member_count: float,
    non_member_count: float,
    alpha: float = DEFAULT_INTERVAL_ALPHA,
) -> tuple[float, float]:
    """Return an interval for the TPR at `fpr` that includes the sampling error of the threshold.

    The number of non-members above the true threshold is binomial. Each sample of it gives a point
    on the curve, to which the members' sampling error is added.

    Args:
        curve: The ROC curve.
        fpr: The false-positive rate.
        member_count: The effective number of members, from `compute_effective_split_sizes`.
        non_member_count: The effective number of non-members.
        alpha: The probability that the interval misses the true TPR.
    """
    rng = np.random.default_rng(0)  # This is numerical integration, so the seed is fixed.
    trial_count = max(1, round(non_member_count))
    false_positives = (
        rng.binomial(trial_count, fpr, INTERVAL_SAMPLE_COUNT) * curve.non_member_count / trial_count
    )
    index = np.searchsorted(curve.false_positives, fpr * curve.non_member_count, side="right")
    tie_start, tie_end = curve.false_positives[index - 1 : index + 1]
    is_in_tie = (tie_start <= false_positives) & (false_positives <= tie_end)
    if tie_end - tie_start >= MIN_LARGE_TIE_SIZE and is_in_tie.mean() > 0.99:
        # Far inside a tie the threshold is certain. Sample the rates above, in and below the tie.
        tp, fp = (
            rng.dirichlet(
                np.diff([0, *rates[index - 1 : index + 1], 1]) * count + [0.1, 0.5, 0.5],
                INTERVAL_SAMPLE_COUNT,
            )
            for rates, count in ((curve.tpr, member_count), (curve.fpr, non_member_count))
        )
        samples = tp[:, 0] + tp[:, 1] * ((fpr - fp[:, 0]) / fp[:, 1]).clip(0, 1)
    else:
        half_gap = (curve.non_member_count / trial_count - 1) / 2
        tprs = rng.uniform(
            curve.interpolate_tpr(false_positives - half_gap, upper=False),
            curve.interpolate_tpr(false_positives + half_gap) + 1e-12,
        ).clip(0, 1)
        samples = rng.beta(tprs * member_count + 0.5, (1 - tprs) * member_count + 0.5)
    low, high = np.quantile(samples, (alpha / 2, 1 - alpha / 2))
    tpr = curve.compute_tpr_at_fpr(fpr)
    return min(float(low), tpr), max(float(high), tpr)
