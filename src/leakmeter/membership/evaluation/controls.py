"""Significance tests of attack scores, and of the controls that detect distribution shift.

Every score gets three tests: of its AUC, and of the enrichment of members in each of
`TOP_SCORE_FRACTIONS`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from leakmeter.core.metrics import (
    DEFAULT_FPRS,
    IntervalEstimate,
    RocMetrics,
    StrictBaseModel,
    compute_roc_metrics,
)
from leakmeter.data.audit_dataset import MIN_SPLIT_RECORD_COUNT, count_independent_units
from leakmeter.stats.roc import RocCurve, compute_auc_interval
from leakmeter.stats.significance import (
    SIGNIFICANCE_LEVEL,
    apply_holm_correction,
    compute_auc_p_value,
    compute_enrichment_p_value,
    compute_mean_difference_p_value,
    compute_permutation_p_value,
)

TOP_SCORE_FRACTIONS = (0.01, 0.001)
TEST_COUNT = 1 + len(TOP_SCORE_FRACTIONS)
MAX_NONE_FOUND_TPR = 0.03
MIN_SHIFT_Z_SCORE_RATIO = 0.7
"""Shift is suspected if a control's z-score reaches this fraction of a significant attack's.

A shift that is not significant itself can still make an attack significant.
"""
LABEL_NOISE_RATIO = 1.5
"""The likelihood ratio of members, at any score, if a third of the non-members are mislabeled."""


@dataclass(frozen=True)
class AttackScores:
    """A score for each record, with its attack's declarations and whether it was negated."""

    values: np.ndarray
    cross_fitted: bool = False
    reads_labels: bool = True
    reads_content: bool = False
    is_inverted: bool = False


@dataclass(frozen=True)
class MembershipSplit:
    """Members, or candidates, against non-members. Each array has an entry for every record."""

    is_member: np.ndarray
    is_non_member: np.ndarray
    units: np.ndarray | None
    is_held_out: np.ndarray

    @property
    def is_compared(self) -> np.ndarray:
        """True for the records in either set."""
        return self.is_member | self.is_non_member

    @property
    def has_enough_records(self) -> bool:
        """Whether both sets have enough independent records to fit on and to test."""
        return all(
            count_independent_units(mask, self.units) >= MIN_SPLIT_RECORD_COUNT
            for mask in (self.is_member, self.is_non_member)
        )

    def select_rows(self, indices: np.ndarray) -> MembershipSplit:
        """Return the split of the records at `indices`, in that order."""
        units = None if self.units is None else self.units[indices]
        return MembershipSplit(
            self.is_member[indices], self.is_non_member[indices], units, self.is_held_out[indices]
        )

    def compute_roc_curve(self, scores: np.ndarray) -> RocCurve:
        """Return the ROC curve of `scores` on the compared records."""
        mask = self.is_compared
        units = None if self.units is None else self.units[mask]
        return RocCurve(scores[mask], self.is_member[mask], units)

    def select_testable_rows(self, roc_curve: RocCurve, cross_fitted: bool) -> RocCurve:
        """Restrict a cross-fitted curve to one fold. Both folds would inflate the type I error."""
        if cross_fitted:
            return roc_curve.select_rows(self.is_held_out[self.is_compared])
        return roc_curve

    def compute_testable_curve(self, scores: AttackScores) -> RocCurve:
        """Return the ROC curve of `scores` on the records that a significance test may use."""
        return self.select_testable_rows(self.compute_roc_curve(scores.values), scores.cross_fitted)

    def compute_set_p_value(self, scores: AttackScores, seed: int) -> float:
        """Return the permutation p-value of the members' mean score exceeding the non-members'."""
        mask = self.is_compared & (self.is_held_out | (not scores.cross_fitted))
        units = np.flatnonzero(mask) if self.units is None else self.units[mask]
        return compute_permutation_p_value(
            scores.values[mask], self.is_member[mask], units, np.random.default_rng([seed, 6])
        )


class ControlResult(StrictBaseModel):
    """The result of a control: a score that does not use the audited model."""

    id: str
    auc: IntervalEstimate
    p_value: float


@dataclass(frozen=True)
class ShiftAnalysis:
    """The evidence that members and non-members differ for reasons other than the model.

    Attributes:
        controls: Each control's result, with p-values adjusted over all controls and tests.
        min_p_values: For each of the three tests, the smallest unadjusted p-value of any control.
    """

    controls: list[ControlResult]
    min_p_values: np.ndarray
    control_scores: Mapping[str, AttackScores]
    split: MembershipSplit

    @property
    def is_significant(self) -> bool:
        """Whether any control separates the two sets."""
        return any(control.p_value < SIGNIFICANCE_LEVEL for control in self.controls)

    def compute_p_values_against_controls(self, attacks: Mapping[str, AttackScores]) -> np.ndarray:
        """Return, for each attack and test, the largest p-value of outperforming a control."""
        max_p_values = np.zeros((len(attacks), TEST_COUNT))
        for control in self.control_scores.values():
            control_curves = _list_directions(self.split.compute_roc_curve(control.values), control)
            for row, attack in zip(max_p_values, attacks.values(), strict=True):
                attack_curve = self.split.compute_testable_curve(attack)
                for control_curve in control_curves:
                    baseline = self.split.select_testable_rows(control_curve, attack.cross_fitted)
                    np.maximum(row, compute_paired_p_values(attack_curve, baseline), out=row)
        return max_p_values


@dataclass(frozen=True)
class AttackEvaluation:
    """The metrics and tests of all attacks, given the controls.

    Attributes:
        roc_metrics: Each attack's metrics.
        p_values: Each attack's smallest p-value, Holm-adjusted over all tests and attacks.
            Under shift, it is that of outperforming the controls.
        is_shifted: Whether the two sets differ, or may differ, apart from membership.
        is_reversed: Whether the attacks mostly rank non-members above members.
        is_unattributed: Whether a test rejects, but mislabeled non-members or the records' topics
            could be the cause, and the controls are too weak to rule that out.
    """

    roc_metrics: dict[str, RocMetrics]
    p_values: dict[str, float]
    is_shifted: bool
    is_reversed: bool
    is_unattributed: bool

    @property
    def has_leak(self) -> bool:
        """Whether an attack is significant, and that can be attributed to the model."""
        return min(self.p_values.values()) < SIGNIFICANCE_LEVEL and not self.is_unattributed


def compute_roc_p_values(roc_curve: RocCurve) -> np.ndarray:
    """Return the one-sided p-values of the three tests. AUC alone misses a few exposed records."""
    top_p_values = [
        compute_enrichment_p_value(roc_curve, fraction) for fraction in TOP_SCORE_FRACTIONS
    ]
    return np.array([compute_auc_p_value(roc_curve), *top_p_values])


def compute_paired_p_values(roc_curve: RocCurve, baseline: RocCurve) -> np.ndarray:
    """Return the three p-values of `roc_curve` outperforming `baseline` on the same records."""
    gains = [roc_curve.compute_ranks() - baseline.compute_ranks()] + [
        roc_curve.compute_top_probabilities(fraction) - baseline.compute_top_probabilities(fraction)
        for fraction in TOP_SCORE_FRACTIONS
    ]
    return np.array(
        [
            compute_mean_difference_p_value(gain, roc_curve.is_member, roc_curve.cluster_ids)
            for gain in gains
        ]
    )


def detect_distribution_shift(
    control_scores: Mapping[str, AttackScores], split: MembershipSplit
) -> ShiftAnalysis:
    """Test whether either set of `split` is concentrated in either tail of any control."""
    min_p_values = np.ones(TEST_COUNT)
    if not split.has_enough_records:
        return ShiftAnalysis([], min_p_values, control_scores, split)
    aucs, control_p_values = [], []
    for control in control_scores.values():
        roc_curve = split.compute_roc_curve(control.values)
        aucs.append(IntervalEstimate.from_bounds(roc_curve.auc, compute_auc_interval(roc_curve)))
        tested = split.select_testable_rows(roc_curve, control.cross_fitted)
        p_values = []
        for member_curve in _list_directions(tested, control):
            member_p_values = compute_roc_p_values(member_curve)
            min_p_values = np.minimum(min_p_values, member_p_values)
            non_member_p_values = compute_roc_p_values(member_curve.negate_scores().invert_labels())
            p_values += [*member_p_values[:2], non_member_p_values[1]]
        control_p_values.append(min(1, min(p_values) * len(p_values)))
    adjusted_p_values = apply_holm_correction(control_p_values)
    controls = [
        ControlResult(id=control_id, auc=auc, p_value=p_value)
        for control_id, auc, p_value in zip(control_scores, aucs, adjusted_p_values, strict=True)
    ]
    return ShiftAnalysis(controls, min_p_values, control_scores, split)


def compute_neighbor_membership_scores(
    neighbors: np.ndarray, split: MembershipSplit
) -> AttackScores:
    """Score each record by the membership of the first of its `neighbors` in the other fold.

    The score is 1 for a member, -1 for a non-member, and 0 if there is no such neighbor.
    """
    is_in_other_fold = split.is_held_out[neighbors] != split.is_held_out[:, None]
    is_usable = split.is_compared[neighbors] & is_in_other_fold
    first_neighbors = neighbors[np.arange(len(neighbors)), is_usable.argmax(axis=1)]
    scores = is_usable.any(axis=1) * np.where(split.is_member[first_neighbors], 1.0, -1.0)
    return AttackScores(scores, cross_fitted=True)


def has_undeclared_units(neighbors: np.ndarray, shift: ShiftAnalysis) -> bool:
    """Return whether the nearest neighbor predicts membership far better than two baselines.

    One baseline is the most distant of `neighbors`. The other is the blind classifier, which is
    as accurate if one column, such as the month, separates the sets.
    """
    split = shift.split
    nearest_curve, distant_curve = (
        split.compute_testable_curve(compute_neighbor_membership_scores(indices, split))
        for indices in (neighbors, neighbors[:, ::-1])
    )
    blind_scores = shift.control_scores.get("blind")
    if blind_scores and split.compute_testable_curve(blind_scores).auc >= nearest_curve.auc:
        return False
    return bool(compute_paired_p_values(nearest_curve, distant_curve)[0] < SIGNIFICANCE_LEVEL / 10)


def negate_inverted_scores(
    attacks: Mapping[str, AttackScores], split: MembershipSplit
) -> dict[str, AttackScores]:
    """Negate the attacks that rank members significantly lower, which reveals them equally well.

    The test is at a tenth of `SIGNIFICANCE_LEVEL`, so the type I error barely rises.
    """
    unfitted = {name: attack for name, attack in attacks.items() if not attack.cross_fitted}
    p_values = apply_holm_correction(
        [
            compute_auc_p_value(split.compute_roc_curve(-attack.values))
            for attack in unfitted.values()
        ]
    )
    return dict(attacks) | {
        name: replace(attack, values=-attack.values, is_inverted=True)
        for (name, attack), p_value in zip(unfitted.items(), p_values, strict=True)
        if p_value < SIGNIFICANCE_LEVEL / 10
    }


def evaluate_attack_scores(
    attacks: Mapping[str, AttackScores],
    shift: ShiftAnalysis,
    fprs: Iterable[float] = DEFAULT_FPRS,
    *,
    has_weak_controls: bool,
) -> AttackEvaluation:
    """Measure and test every attack.

    Args:
        attacks: The scores, by attack id.
        shift: The controls, and the split to evaluate on.
        fprs: The FPRs at which the TPR is measured.
        has_weak_controls: Whether the audited model is far more accurate than the controls' models.
    """
    metrics, raw_p_values, reversed_p_values = {}, [], []
    for attack_id, attack in attacks.items():
        roc_curve = shift.split.compute_roc_curve(attack.values)
        metrics[attack_id] = compute_roc_metrics(roc_curve, fprs)
        tested = shift.split.select_testable_rows(roc_curve, attack.cross_fitted)
        raw_p_values.append(compute_roc_p_values(tested))
        reversed_p_values.append(compute_auc_p_value(tested.negate_scores()))
    adjusted_p_values, is_shifted = _adjust_p_values(np.array(raw_p_values), attacks, shift)
    p_values = dict(zip(attacks, adjusted_p_values.min(axis=1).tolist(), strict=True))

    significant_ids = [name for name in attacks if p_values[name] < SIGNIFICANCE_LEVEL]
    may_be_label_noise = has_weak_controls and all(
        attacks[name].reads_labels and not _exceeds_label_noise(metrics[name])
        for name in significant_ids
    )
    # Only the same probe on another model shows that a probe did not merely detect a topic.
    has_probe_control = any(control.reads_content for control in shift.control_scores.values())
    may_be_topic = not has_probe_control and all(
        attacks[name].reads_content for name in significant_ids
    )
    # Some attacks are reversed on correct sets too, as a model's confidence is after TF-IDF.
    unfitted_aucs = [0.5] + [
        metrics[name].auc.value for name, attack in attacks.items() if not attack.cross_fitted
    ]
    is_mostly_reversed = 0.5 - min(unfitted_aucs) > max(unfitted_aucs) - 0.5
    return AttackEvaluation(
        metrics,
        p_values,
        is_shifted,
        is_reversed=bool(
            not is_shifted
            and is_mostly_reversed
            and apply_holm_correction(reversed_p_values).min() < SIGNIFICANCE_LEVEL
        ),
        is_unattributed=bool(significant_ids and (may_be_topic or may_be_label_noise)),
    )


def _list_directions(roc_curve: RocCurve, control: AttackScores) -> list[RocCurve]:
    """Return the curve of `control` in each direction in which it could detect members.

    A fitted control has a known direction: members score high, and non-members low.
    """
    return [roc_curve] if control.cross_fitted else [roc_curve, roc_curve.negate_scores()]


def _adjust_p_values(
    raw_p_values: np.ndarray, attacks: Mapping[str, AttackScores], shift: ShiftAnalysis
) -> tuple[np.ndarray, bool]:
    """Return the p-values adjusted for multiplicity and for shift, and whether there is shift."""
    p_values = apply_holm_correction(raw_p_values)
    is_rejected = p_values < SIGNIFICANCE_LEVEL
    is_explained = -ndtri(shift.min_p_values) >= MIN_SHIFT_Z_SCORE_RATIO * -ndtri(raw_p_values)
    is_shifted = shift.is_significant or bool(is_rejected.any() and is_explained[is_rejected].all())
    if is_shifted:
        paired_p_values = apply_holm_correction(shift.compute_p_values_against_controls(attacks))
        p_values = np.maximum(p_values, paired_p_values)
        p_values[[attack.reads_content for attack in attacks.values()]] = 1
    return p_values, is_shifted


def _exceeds_label_noise(metrics: RocMetrics) -> bool:
    """Return whether the AUC or a TPR is higher than `LABEL_NOISE_RATIO` can explain."""
    return metrics.auc.low > 1 - 0.5 / LABEL_NOISE_RATIO or any(
        rate.found and rate.found.low > LABEL_NOISE_RATIO * rate.fpr for rate in metrics.rates
    )
