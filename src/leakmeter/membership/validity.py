"""The parts of the validity checks that all membership families share."""

import numpy as np

from leakmeter.core.result import SkipCause, ValidityCheck, ValidityCheckId, VerdictReason
from leakmeter.data.audit_dataset import AuditDataset
from leakmeter.errors import format_count_with_noun, format_name_list
from leakmeter.membership.evaluation.controls import AttackEvaluation
from leakmeter.membership.family import MembershipRunner
from leakmeter.membership.inputs import InputSummary
from leakmeter.stats.roc import RocCurve
from leakmeter.stats.significance import compute_auc_p_value

REPEAT_QUERY_COUNT = 12
"""The number of records that `stable-outputs` queries again."""
MEMBER_FIT_SIGNIFICANCE_LEVEL = 0.001


def select_repeat_indices(row_count: int, seed: int) -> np.ndarray:
    """Return one random row from each of `REPEAT_QUERY_COUNT` equal ranges of the query order.

    Covering the whole order detects a service that changed partway through the audit.
    """
    rng = np.random.default_rng([seed, 11])
    ranges = np.array_split(np.arange(row_count), min(row_count, REPEAT_QUERY_COUNT))
    return np.array([rng.choice(indices) for indices in ranges])


def check_attack_coverage(runner: MembershipRunner) -> list[ValidityCheck]:
    """Check that every attack of a default audit ran, on usable responses."""
    failures = [
        (
            [*runner.failure_messages],
            VerdictReason.ATTACK_FAILED,
            "raised an error",
            "Fix the error that the run printed, and run it again.",
        ),
        (
            [*runner.inconclusive_notes],
            VerdictReason.UNANSWERED,
            "got responses that were refused, unparsed or identical",
            "Check that the system answers ordinary questions about the members.",
        ),
        (
            runner.get_skipped_ids(SkipCause.NOT_REQUESTED),
            VerdictReason.ATTACKS_LEFT_OUT,
            "did not run because of --attacks",
            "Run the audit without --attacks.",
        ),
        (
            runner.get_skipped_ids(SkipCause.OVER_BUDGET),
            VerdictReason.ATTACKS_LEFT_OUT,
            "did not fit in the budget",
            "Raise --budget, so that every attack can run.",
        ),
    ]
    measured = f"{format_count_with_noun(len(runner.outputs), 'attack')} ran"
    return [ValidityCheck.create_passed(ValidityCheckId.ATTACK_COVERAGE, measured)] + [
        ValidityCheck.create_failed(
            ValidityCheckId.ATTACK_COVERAGE,
            reason,
            f"{format_name_list(attack_ids, 3)} {outcome}",
            remedy,
        )
        for attack_ids, reason, outcome, remedy in failures
        if attack_ids
    ]


def check_input_mismatches(input_summary: InputSummary) -> list[ValidityCheck]:
    """Return a failed part of `content-coverage` for each sign that an input was misread."""
    return [
        ValidityCheck.create_failed(
            ValidityCheckId.CONTENT_COVERAGE,
            VerdictReason.MISREAD,
            mismatch.measurement,
            mismatch.remedy,
        )
        for mismatch in input_summary.mismatches
    ]


def check_disjoint_units(dataset: AuditDataset) -> ValidityCheck:
    """Check that no person has records among both the members and the non-members."""
    check_id = ValidityCheckId.DISJOINT_UNITS
    if not dataset.identifiers or not (dataset.is_member.any() and dataset.is_non_member.any()):
        return ValidityCheck.create_not_applicable(
            check_id,
            "no column identifies people in both inputs",
            "no person has records in both sets",
        )
    most_shared = max(dataset.identifiers, key=lambda identifier: identifier.shared_count)
    if not most_shared.shared_count:
        names = " or ".join(identifier.name for identifier in dataset.identifiers)
        return ValidityCheck.create_passed(check_id, f"no value of {names} is in both sets")
    remedy = (
        "Hold out whole people before training, so that all of a person's records are in one set."
    )
    if not most_shared.is_declared:
        remedy += " If that column does not identify people, remove it or pass the right --unit."
    return ValidityCheck.create_failed(
        check_id,
        VerdictReason.SHARED_UNITS,
        f"both sets have records for {most_shared.shared_count:,} of the "
        f"{most_shared.value_count:,} values of {most_shared.name}, which hides what the model "
        "reveals about a person",
        remedy,
    )


def check_swapped_sets(attack_evaluation: AttackEvaluation | None) -> list[ValidityCheck]:
    """Return a failed part of `training-set` if the attacks rank non-members above members."""
    if attack_evaluation is None or not attack_evaluation.is_reversed:
        return []
    # A classifier can leak by being less confident on its members, though no less accurate. With
    # TF-IDF, only a member's rare words are in the vocabulary, and they dilute its other words.
    correctness = attack_evaluation.roc_metrics.get("correctness")
    if attack_evaluation.has_leak and correctness is not None and correctness.auc.high >= 0.5:
        return []
    return [
        ValidityCheck.create_failed(
            ValidityCheckId.TRAINING_SET,
            VerdictReason.REVERSED,
            "attacks rank the non-members above the members, so the sets may be swapped",
            "Check that --members holds the training records and --non-members the others, and "
            "that saved predictions are not from cross-validation.",
        )
    ]


def has_better_member_fit(dataset: AuditDataset, fit_scores: np.ndarray) -> bool | None:
    """Return whether members have significantly higher `fit_scores`; None if a set is empty."""
    if not dataset.is_member.any() or not dataset.is_non_member.any():
        return None
    roc_curve = RocCurve(fit_scores, dataset.is_member, dataset.units)
    p_value = compute_auc_p_value(roc_curve.select_rows(dataset.has_known_membership))
    return p_value < MEMBER_FIT_SIGNIFICANCE_LEVEL
