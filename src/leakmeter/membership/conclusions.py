"""The conclusions of an audit, for every family: its headline, slices and verdict."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from leakmeter.core.gate import list_measured_fprs
from leakmeter.core.metrics import HEADLINE_FPR, RocMetrics, compute_roc_metrics
from leakmeter.core.result import (
    ValidityCheck,
    Verdict,
    VerdictReason,
    merge_validity_checks,
    sort_reasons,
)
from leakmeter.membership.evaluation.controls import (
    MAX_NONE_FOUND_TPR,
    AttackEvaluation,
    AttackScores,
    MembershipSplit,
    ShiftAnalysis,
    evaluate_attack_scores,
    has_undeclared_units,
    negate_inverted_scores,
)
from leakmeter.membership.evaluation.slices import SliceAnalysis, SliceColumn, SliceEvaluator
from leakmeter.membership.family import MembershipFamily, MembershipRunner
from leakmeter.membership.result import CandidateSetResult, ControlsSummary, HeadlineResult
from leakmeter.membership.validity import (
    check_attack_coverage,
    check_disjoint_units,
    check_input_mismatches,
    check_swapped_sets,
)
from leakmeter.stats.crossfit import rank_within_folds
from leakmeter.stats.roc import RocCurve
from leakmeter.stats.significance import (
    SIGNIFICANCE_LEVEL,
    compute_conformal_p_values,
    compute_simes_p_value,
)

MAX_SLICED_ATTACK_COUNT = 3

LOW_FPRS = (0.001, 0.003, 0.01, 0.03)
AUC_OUTPERFORMANCE_MARGIN = 0.02


@dataclass
class AuditEvaluation:
    """The conclusions of one audit. The defaults are those of an audit without non-members.

    `attack_evaluation` and `roc_curve` are None unless there are both members and non-members.
    """

    headline: HeadlineResult
    headline_scores: np.ndarray
    attack_evaluation: AttackEvaluation | None
    checks: list[ValidityCheck]
    verdict: Verdict = "inconclusive"
    reason: VerdictReason = VerdictReason.NO_NON_MEMBERS
    inconclusive_reasons: list[VerdictReason] = field(
        default_factory=lambda: [VerdictReason.NO_NON_MEMBERS]
    )
    controls: ControlsSummary = field(default_factory=ControlsSummary)
    slices: SliceAnalysis = field(default_factory=SliceAnalysis)
    roc_curve: RocCurve | None = None
    set_p_values: dict[str, float] = field(default_factory=dict)
    shadow_target_metrics: RocMetrics | None = None
    candidates: CandidateSetResult | None = None
    candidate_p_values: np.ndarray | None = None


def evaluate_audit(
    family: MembershipFamily[Any], runner: MembershipRunner, shift: ShiftAnalysis | None
) -> AuditEvaluation:
    """Test the attacks against the controls, and decide the verdict.

    Args:
        family: The audit, with its signals built.
        runner: The finished attacks. For a two-sided family, inverted outputs are negated in place.
        shift: The analysis of the controls, or None if there are no non-members.
    """
    has_members = family.dataset.is_member.any()
    fprs = list_measured_fprs(family.config.fail_above)
    attack_evaluation = None
    if shift and has_members:
        if family.is_two_sided:
            runner.outputs = negate_inverted_scores(runner.outputs, shift.split)
        attack_evaluation = evaluate_attack_scores(
            runner.outputs, shift, fprs, has_weak_controls=family.outperforms_controls()
        )
    headline, scores = _select_headline(family, runner, shift, attack_evaluation)
    check_parts = collect_check_parts(family, runner) + check_swapped_sets(attack_evaluation)
    evaluation = AuditEvaluation(
        headline, scores, attack_evaluation, merge_validity_checks(check_parts)
    )
    if shift and attack_evaluation:
        _add_verdict(evaluation, family, runner, shift, attack_evaluation, check_parts)
        evaluation.set_p_values = _compute_set_p_values(runner, shift.split, family.config.seed)
        evaluation.controls = _summarize_controls(family, shift, attack_evaluation.is_shifted)
    has_valid_holdout = attack_evaluation is not None and not attack_evaluation.is_shifted
    if has_members and not has_valid_holdout and _has_trusted_learned_attack(family, runner):
        evaluation.shadow_target_metrics = family.estimate_shadow_target_metrics(fprs)
    if shift and len(family.dataset.candidate_indices):
        _add_candidate_results(evaluation, family, runner, shift)
    return evaluation


def list_slice_columns(family: MembershipFamily[Any]) -> list[SliceColumn]:
    """Return the family's columns to slice by, followed by that of --group-by."""
    columns = family.get_slice_columns()
    if family.dataset.groups is not None:
        name = family.config.group_by if isinstance(family.config.group_by, str) else "group"
        columns.append((name, family.dataset.groups, False))
    return columns


def select_strongest_attacks(
    preferred_ids: Sequence[str], attacks: Mapping[str, AttackScores]
) -> dict[str, AttackScores]:
    """Return the first `MAX_SLICED_ATTACK_COUNT` of `attacks`, starting with `preferred_ids`.

    Each further attack would reduce the statistical power of the tests on slices.
    """
    attack_ids = [name for name in dict.fromkeys([*preferred_ids, *attacks]) if name in attacks]
    return {attack_id: attacks[attack_id] for attack_id in attack_ids[:MAX_SLICED_ATTACK_COUNT]}


def collect_check_parts(
    family: MembershipFamily[Any], runner: MembershipRunner
) -> list[ValidityCheck]:
    """Return the shared and the family's parts of the checks, for `merge_validity_checks`."""
    return [
        *check_attack_coverage(runner),
        check_disjoint_units(family.dataset),
        *check_input_mismatches(family.summarize_inputs()),
        *family.run_validity_checks(runner),
    ]


def decide_membership_verdict(
    attack_evaluation: AttackEvaluation,
    headline_metrics: RocMetrics,
    slices: SliceAnalysis,
    inconclusive_reasons: list[VerdictReason],
) -> tuple[Verdict, VerdictReason]:
    """Return the verdict on members against non-members, and its reason.

    Args:
        attack_evaluation: The tests of all attacks on all records.
        headline_metrics: The metrics whose upper bound a "none-found" verdict rests on.
        slices: The tests on classes, groups and units.
        inconclusive_reasons: What rules out "none-found", most important first. It never hides
            a significant leak.
    """
    if attack_evaluation.has_leak or slices.leaking_slices:
        return "leak", VerdictReason.SIGNIFICANT
    if inconclusive_reasons:
        return "inconclusive", inconclusive_reasons[0]
    headline_tpr = headline_metrics.get_tpr()
    tprs = [
        tpr.value
        for metrics in attack_evaluation.roc_metrics.values()
        if (tpr := metrics.get_tpr())
    ]
    is_bounded = headline_tpr and max([headline_tpr.high, *tprs]) < MAX_NONE_FOUND_TPR
    if is_bounded and not slices.suspected:
        return "none-found", VerdictReason.BOUNDED
    return "inconclusive", VerdictReason.TOO_FEW_RECORDS


def select_cross_fitted_headline(
    attacks: Mapping[str, AttackScores], split: MembershipSplit
) -> tuple[list[str], np.ndarray]:
    """Score each fold with the attack that does best on the other, to avoid selection bias.

    Returns:
        The ids of the one or two selected attacks, and the scores. The scores of two attacks are
        merged by rank within their folds.
    """
    fold_masks = split.is_held_out, ~split.is_held_out
    criteria = {}
    for attack_id, scores in attacks.items():
        roc_curve = split.compute_roc_curve(scores.values)
        criteria[attack_id] = [
            _compute_selection_criterion(roc_curve.select_rows(~mask[split.is_compared]))
            for mask in fold_masks
        ]
    attack_ids = [max(criteria, key=lambda name: criteria[name][fold]) for fold in range(2)]
    if attack_ids[0] == attack_ids[1]:
        return attack_ids[:1], attacks[attack_ids[0]].values
    merged_scores = np.where(split.is_held_out, *(attacks[name].values for name in attack_ids))
    return attack_ids, rank_within_folds(merged_scores, split.is_held_out)


def is_headline_outperformed(headline: RocMetrics, others: Collection[RocMetrics]) -> bool:
    """Return whether any of `others` has a low-FPR TPR or an AUC interval above `headline`'s."""
    return any(
        rate.found and other_rate.found and other_rate.found.low > rate.found.high
        for other in others
        for rate, other_rate in zip(headline.rates, other.rates, strict=True)
        if rate.fpr <= HEADLINE_FPR
    ) or any(other.auc.low > headline.auc.high + AUC_OUTPERFORMANCE_MARGIN for other in others)


def _has_trusted_learned_attack(family: MembershipFamily[Any], runner: MembershipRunner) -> bool:
    return family.is_learned_attack_trusted() and "learned" in runner.outputs


def _get_eligible_attacks(runner: MembershipRunner) -> dict[str, AttackScores]:
    """Prefer attacks that do not read content, which would be the headline of any shifted split."""
    eligible = {name: scores for name, scores in runner.outputs.items() if not scores.reads_content}
    return eligible or runner.outputs


def _select_headline(
    family: MembershipFamily[Any],
    runner: MembershipRunner,
    shift: ShiftAnalysis | None,
    attack_evaluation: AttackEvaluation | None,
) -> tuple[HeadlineResult, np.ndarray]:
    """Return the headline and its scores: cross-fitted, or else fixed by `attack_priority`."""
    attacks = _get_eligible_attacks(runner)
    is_fixed = _has_trusted_learned_attack(family, runner)
    if is_fixed and attack_evaluation:
        metrics = attack_evaluation.roc_metrics
        is_fixed = not is_headline_outperformed(
            metrics["learned"], [metrics[name] for name in attacks]
        )
    if not is_fixed and shift and len(attacks) > 1 and shift.split.has_enough_records:
        attack_ids, scores = select_cross_fitted_headline(attacks, shift.split)
        return HeadlineResult(attacks=attack_ids, chosen="cross-fitted"), scores
    attack_id = next(name for name in (*family.attack_priority, *attacks) if name in attacks)
    return HeadlineResult(attacks=[attack_id], chosen="beforehand"), attacks[attack_id].values


def _add_verdict(
    evaluation: AuditEvaluation,
    family: MembershipFamily[Any],
    runner: MembershipRunner,
    shift: ShiftAnalysis,
    attack_evaluation: AttackEvaluation,
    check_parts: Sequence[ValidityCheck],
) -> None:
    """Set the headline metrics, the slices and the verdict of `evaluation`."""
    fprs = list_measured_fprs(family.config.fail_above)
    evaluation.roc_curve = shift.split.compute_roc_curve(evaluation.headline_scores)
    evaluation.headline.figures = compute_roc_metrics(evaluation.roc_curve, fprs)
    preferred_ids = [*evaluation.headline.attacks, *family.attack_priority]
    slice_evaluator = SliceEvaluator(
        select_strongest_attacks(preferred_ids, _get_eligible_attacks(runner)),
        evaluation.headline_scores,
        shift,
        fprs,
        needs_controls=attack_evaluation.is_shifted or not attack_evaluation.has_leak,
        has_weak_controls=family.outperforms_controls(),
    )
    evaluation.slices = slice_evaluator.evaluate_slices(list_slice_columns(family))
    reasons = [part.reason for part in check_parts]
    if attack_evaluation.is_shifted:
        reasons.append(VerdictReason.SHIFTED)
    if attack_evaluation.is_unattributed or slice_evaluator.is_confounded:
        reasons.append(VerdictReason.WEAK_CONTROLS)
    evaluation.inconclusive_reasons = sort_reasons(reasons)
    evaluation.verdict, evaluation.reason = decide_membership_verdict(
        attack_evaluation,
        evaluation.headline.figures,
        evaluation.slices,
        evaluation.inconclusive_reasons,
    )


def _summarize_controls(
    family: MembershipFamily[Any], shift: ShiftAnalysis, is_shifted: bool
) -> ControlsSummary:
    neighbors = family.find_nearest_neighbors() if is_shifted else None
    return ControlsSummary(
        shifted=is_shifted,
        suggests_units=neighbors is not None and has_undeclared_units(neighbors, shift),
        results=shift.controls,
    )


def _add_candidate_results(
    evaluation: AuditEvaluation,
    family: MembershipFamily[Any],
    runner: MembershipRunner,
    shift: ShiftAnalysis,
) -> None:
    """Test each candidate, and their set. Without known members, that decides the verdict."""
    dataset = family.dataset

    def compute_p_values(scores: np.ndarray) -> np.ndarray:
        return compute_conformal_p_values(
            scores[dataset.candidate_indices], scores[dataset.is_non_member]
        )

    is_candidate = np.isin(np.arange(len(dataset)), dataset.candidate_indices)
    split = replace(shift.split, is_member=is_candidate & ~dataset.is_non_member)
    evaluation.candidate_p_values = p_values = compute_p_values(evaluation.headline_scores)
    if split.has_enough_records:
        set_evaluation = evaluate_attack_scores(
            runner.outputs,
            family.detect_distribution_shift(split) if dataset.is_member.any() else shift,
            has_weak_controls=family.outperforms_controls(),
        )
        set_p_value = min(set_evaluation.p_values.values())
        is_shifted, is_trained_on = set_evaluation.is_shifted, set_evaluation.has_leak
    else:
        # The controls need more records. Test instead whether the candidates are outliers:
        # unusually easy for any model, or distant from all other records.
        is_shifted = any(
            compute_simes_p_value(compute_p_values(scores)) < 2 * SIGNIFICANCE_LEVEL
            for scores in family.get_outlier_scores(shift)
        )
        set_p_value = compute_simes_p_value(p_values)
        is_trained_on = set_p_value < SIGNIFICANCE_LEVEL and not is_shifted
    evaluation.candidates = CandidateSetResult(
        count=len(p_values),
        p_value=set_p_value,
        set_p_values=_compute_set_p_values(runner, split, family.signals.seed),
        trained_on=is_trained_on,
        shifted=is_shifted,
        fully_controlled=split.has_enough_records,
        below_one_percent=int(np.sum(p_values <= 0.01)),
        smallest_possible_p=1 / (dataset.is_non_member.sum() + 1),
    )
    if not dataset.is_member.any():
        evaluation.verdict = "leak" if is_trained_on else "inconclusive"
        evaluation.reason = VerdictReason.NO_MEMBERS
        evaluation.inconclusive_reasons = [VerdictReason.NO_MEMBERS]


def _compute_set_p_values(
    runner: MembershipRunner, split: MembershipSplit, seed: int
) -> dict[str, float]:
    """Return the p-value of each attack that is also a test on whole sets."""
    return {
        attack_id: split.compute_set_p_value(scores, seed)
        for attack_id, scores in runner.outputs.items()
        if runner.attacks[attack_id].whole_set
    }


def _compute_selection_criterion(roc_curve: RocCurve) -> float:
    """Return the sum of the TPRs at several low FPRs, weighted to have equal variance."""
    resolvable_fprs = [fpr for fpr in LOW_FPRS if fpr * roc_curve.non_member_count >= 1]
    return sum(roc_curve.compute_tpr_at_fpr(fpr) / fpr**0.5 for fpr in (*resolvable_fprs, 0.1))
