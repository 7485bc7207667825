"""Leakage and utility metrics of a defended model on a subset of the records."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from leakmeter.core.metrics import (
    IntervalEstimate,
    RocMetrics,
    StrictBaseModel,
    compute_roc_metrics,
)
from leakmeter.membership.evaluation.controls import (
    MembershipSplit,
    compute_paired_p_values,
    compute_roc_p_values,
)
from leakmeter.stats.significance import apply_holm_correction

DEFENSE_SIGNIFICANCE_LEVEL = 0.05
BALANCED_ACCURACY_LOSS_FACTOR = 5
"""Balanced accuracy may fall this many times as far as accuracy."""
MAX_LOG_LOSS_INCREASE = 0.1
DEFAULT_MARGIN_STANDARD_ERRORS = 0.5
"""A utility loss must be this far below its limit, since many defenses are compared."""

UtilityMetrics = Mapping[str, np.ndarray]
"""Per-record values by metric name. The metric is their mean over the non-members."""


class PrivacyUtilityMetrics(StrictBaseModel):
    """A model's leakage and utility on one split of the records.

    Attributes:
        attack: The id of the strongest attack on the selection split.
        leakage: The ROC metrics of that attack.
        usefulness: The utility metrics by name.
        change: Each utility metric minus the original model's, on the same records.
    """

    attack: str
    leakage: RocMetrics
    usefulness: dict[str, IntervalEstimate]
    change: dict[str, IntervalEstimate]


@dataclass(frozen=True)
class TradeoffSplit:
    """The members and non-members on which leakage and utility are measured.

    Attributes:
        membership_split: The masks of the records in the split.
        strata: The class of each record, for balanced accuracy.
    """

    membership_split: MembershipSplit
    strata: np.ndarray

    def compute_leakage_score(self, scores: np.ndarray) -> float:
        """Return the sum of the AUC and three TPRs, each minus its chance level.

        Defenses are ranked by this, since the TPR at 1% FPR alone is too noisy near chance.
        """
        curve = self.membership_split.compute_roc_curve(scores)
        excess_tpr = sum(curve.compute_tpr_at_fpr(fpr) - fpr for fpr in (0.01, 0.03, 0.1))
        return curve.auc - 0.5 + excess_tpr

    def select_strongest_attack(self, scores: Mapping[str, np.ndarray]) -> str:
        """Return the id of the strongest attack. `learned` wins within the sampling noise."""
        bonuses = {"learned": 2 / np.sqrt(self.membership_split.is_non_member.sum())}
        return max(
            scores, key=lambda name: self.compute_leakage_score(scores[name]) + bonuses.get(name, 0)
        )

    def compute_metrics(
        self,
        attack_id: str,
        scores: np.ndarray,
        utility: UtilityMetrics,
        baseline_utility: UtilityMetrics,
    ) -> PrivacyUtilityMetrics:
        """Return a model's metrics on this split.

        Args:
            attack_id: The attack that gave `scores`.
            scores: A membership score for each record.
            utility: The model's per-record utility.
            baseline_utility: That of the original model.

        Returns:
            The ROC metrics, and the mean utility and its change, with 95% intervals.
        """
        defended, baseline = map(self._select_utility_values, (utility, baseline_utility))
        return PrivacyUtilityMetrics(
            attack=attack_id,
            leakage=compute_roc_metrics(self.membership_split.compute_roc_curve(scores)),
            usefulness={name: _estimate_mean(values) for name, values in defended.items()},
            change={name: _estimate_mean(defended[name] - baseline[name]) for name in defended},
        )

    def find_exceeded_utility_metric(
        self,
        utility: UtilityMetrics,
        baseline_utility: UtilityMetrics,
        max_loss: float,
        margin_standard_errors: float = DEFAULT_MARGIN_STANDARD_ERRORS,
    ) -> str | None:
        """Return the name of the first utility metric that worsens beyond its limit, or None.

        Args:
            utility: The defended model's per-record utility.
            baseline_utility: That of the original model.
            max_loss: The allowed absolute loss of accuracy, or relative increase of an error.
            margin_standard_errors: The standard errors by which a loss must be below its limit.
        """
        defended, baseline = map(self._select_utility_values, (utility, baseline_utility))
        limits = {name: max_loss * values.mean() for name, values in baseline.items()}
        if "accuracy" in defended:
            # However inaccurate the original is, a constant model must not pass.
            chance = 1 / len(np.unique(self.strata[self.membership_split.is_non_member]))
            advantage = max(0, baseline["balanced accuracy"].mean() - chance)
            limits = {
                "accuracy": max_loss,
                "log-loss": max(MAX_LOG_LOSS_INCREASE, 10 * max_loss),
                "balanced accuracy": min(BALANCED_ACCURACY_LOSS_FACTOR * max_loss, advantage / 2),
            }
        for name in defended:
            losses = (defended[name] - baseline[name]) * (-1 if "accuracy" in name else 1)
            margin = margin_standard_errors * losses.std() / np.sqrt(len(losses))
            if losses.mean() + margin > limits[name] + 1e-12:
                return name
        return None

    def is_leakage_reduced(
        self, scores: np.ndarray, baseline_scores: np.ndarray, candidate_count: int
    ) -> bool:
        """Return whether the original leaks significantly, and the defense significantly less.

        Args:
            scores: The strongest attack's scores on the defended model.
            baseline_scores: Those on the original model.
            candidate_count: The number of defenses that this is the best of, for a Bonferroni
                correction.
        """
        before, after = map(self.membership_split.compute_roc_curve, (baseline_scores, scores))
        leak_p_value = apply_holm_correction(compute_roc_p_values(before)).min()
        reduction_p_value = apply_holm_correction(compute_paired_p_values(before, after)[:2]).min()
        return (
            self.compute_leakage_score(scores) < self.compute_leakage_score(baseline_scores)
            and leak_p_value < DEFENSE_SIGNIFICANCE_LEVEL
            and reduction_p_value * candidate_count < DEFENSE_SIGNIFICANCE_LEVEL
        )

    def _select_utility_values(self, utility: UtilityMetrics) -> dict[str, np.ndarray]:
        """Return the values of this split's non-members, with a classifier's balanced accuracy."""
        rows = self.membership_split.is_non_member
        selected = {name: values[rows].astype(float) for name, values in utility.items()}
        if "accuracy" in selected:
            class_counts = np.bincount(self.strata[rows])
            weights = rows.sum() / np.count_nonzero(class_counts) / class_counts[self.strata[rows]]
            selected["balanced accuracy"] = selected["accuracy"] * weights
        return selected


def find_pareto_frontier(points: np.ndarray) -> list[int]:
    """Return the indices of the non-dominated (utility loss, leakage) rows, by increasing loss."""
    order = np.lexsort(points.T[::-1])
    previous_minimums = np.r_[np.inf, np.minimum.accumulate(points[order, 1])[:-1]]
    return order[points[order, 1] < previous_minimums].tolist()


def _estimate_mean(values: np.ndarray) -> IntervalEstimate:
    """Return the mean with its 95% normal-approximation interval."""
    margin = 1.96 * values.std() / np.sqrt(len(values))
    return IntervalEstimate.from_bounds(
        values.mean(), (values.mean() - margin, values.mean() + margin)
    )
