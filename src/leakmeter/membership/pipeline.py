"""The membership audit, from a model and records to a report. Every family runs through it."""

import hashlib
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from leakmeter.core.attacks import LAST_TURN, Attack, Need
from leakmeter.core.command import define_command
from leakmeter.core.runner import create_attack_runner
from leakmeter.data.audit_dataset import AuditDataset
from leakmeter.data.dataset import TabularDataset
from leakmeter.data.normalization import normalize_name
from leakmeter.membership.conclusions import AuditEvaluation, evaluate_audit, list_slice_columns
from leakmeter.membership.config import AuditConfig
from leakmeter.membership.evaluation import exposure
from leakmeter.membership.evaluation.controls import AttackScores, ShiftAnalysis
from leakmeter.membership.family import MembershipFamily, MembershipRunner, get_shared_capabilities
from leakmeter.membership.inputs import InputSummary
from leakmeter.membership.result import (
    DatasetSummary,
    ExposedRecord,
    MembershipAttackResult,
    MembershipResult,
)
from leakmeter.membership.selection import find_family
from leakmeter.membership.signals import BaseSignals
from leakmeter.membership.summary import add_membership_summary
from leakmeter.models.sources import import_object, is_import_name
from leakmeter.report.report import Report, build_provenance, finalize_report
from leakmeter.runtime.context import RunContext
from leakmeter.stats.significance import SIGNIFICANCE_LEVEL

if TYPE_CHECKING:
    from leakmeter.models.chat.session import ResponseCollector

MAX_EXPOSED_RECORD_COUNT = 10


def _resolve_config(config: AuditConfig) -> AuditConfig:
    """Import a `module:object` model, and reject a scheduler that its family cannot use."""
    if is_import_name(config.model):
        config = replace(config, model=import_object(config.model))
    if config.scheduler is not None and not find_family(config).supports_cluster:
        config.reject_options(["scheduler"], "classifiers and local language models")
    return config


@define_command(AuditConfig, _resolve_config)
def audit(config: AuditConfig, context: RunContext) -> Report[MembershipResult]:
    """Measure how well an attacker can tell a model's training records from others.

    Args:
        {options}

    Returns:
        The report. Its `scores` has a row for each record and a column for each attack.

    Raises:
        InputError: If the model, the records or an option cannot be used.

    Example:
        >>> import leakmeter
        >>> from sklearn.datasets import make_classification
        >>> from sklearn.tree import DecisionTreeClassifier
        >>> X, y = make_classification(1000, flip_y=0.3, random_state=0)
        >>> model = DecisionTreeClassifier(random_state=0).fit(X[:500], y[:500])
        >>> leakmeter.audit(model, (X[:500], y[:500]), (X[500:], y[500:])).verdict
        'leak'
    """
    family_class = find_family(config)
    # A misspelled attack id is reported before the model loads, which may take minutes.
    runner = create_attack_runner(family_class.name, config.attacks, context.progress)
    family = family_class.load(config, context)
    report = finalize_report(run_audit(family, runner), add_membership_summary, config, context)
    family.clear_resume_caches(runner)
    return report


def run_audit(family: MembershipFamily[Any], runner: MembershipRunner) -> Report[MembershipResult]:
    """Run the controls and the attacks, and return a report that has no gate or summary yet."""
    runner.skip_unmet_requirements(
        get_shared_capabilities(family.dataset, family.config) | family.get_capabilities()
    )
    family.signals = family.build_signals(runner)
    shift = family.detect_distribution_shift() if family.dataset.is_non_member.any() else None
    family.prepare_attacks(runner, shift)
    run_attacks(runner, family.signals, family.chat_session)
    return build_report(family, runner, shift)


def run_attacks(
    runner: MembershipRunner, signals: BaseSignals, chat_session: ResponseCollector | None = None
) -> None:
    """Score the records with each pending attack.

    Args:
        runner: The attacks. It receives their scores and failures.
        signals: The argument of every attack.
        chat_session: The connection that the attacks share, if any.

    Raises:
        InputError: If no attack gives scores, or `chat_session` gets no response.
    """

    def score_records(attack: Attack) -> AttackScores:
        signals.inconclusive_reason = None
        # The user's model keeps its threads. An attack's small models are faster with one.
        runs_model = Need.QUERIES in attack.needs or attack.passes or chat_session
        with nullcontext() if runs_model and attack.turn != LAST_TURN else signals.limit_threads():
            scores = np.asarray(attack.score(signals), dtype=float)
        if scores.shape != (len(signals),) or not np.isfinite(scores).all():
            raise ValueError(
                f"{attack.id} must return one finite score for each record: expected shape "
                f"({len(signals)},), got {scores.shape} with {np.sum(~np.isfinite(scores))} "
                "non-finite values"
            )
        if not attack.cross_fitted:
            signals.previous_scores[attack.id] = scores
        if signals.inconclusive_reason:
            runner.inconclusive_notes[attack.id] = signals.inconclusive_reason
        return AttackScores(scores, attack.cross_fitted, attack.reads_labels, attack.reads_content)

    runner.run(score_records, chat_session)
    if chat_session:
        chat_session.require_any_response()
    runner.require_output()


def build_report(
    family: MembershipFamily[Any], runner: MembershipRunner, shift: ShiftAnalysis | None
) -> Report[MembershipResult]:
    """Evaluate the scores. The report holds no record's content unless `show_records` is set."""
    dataset = family.dataset
    evaluation = evaluate_audit(family, runner, shift)
    input_summary = family.summarize_inputs()
    result = MembershipResult(
        family=family.name,
        verdict=evaluation.verdict,
        reason=evaluation.reason,
        headline=evaluation.headline,
        doubts=evaluation.inconclusive_reasons,
        checks=evaluation.checks,
        model=family.describe_model(),
        data=summarize_dataset(dataset, input_summary),
        controls=evaluation.controls,
        slices=evaluation.slices,
        references=family.describe_references(runner),
        attacks=_build_attack_results(runner, evaluation),
        verbatim=family.compute_verbatim_rates(),
        candidates=evaluation.candidates,
        most_exposed=_list_most_exposed_records(family, evaluation.headline_scores),
        provenance=build_provenance(input_summary.sources, family.config.seed),
    )
    result.references.estimate = evaluation.shadow_target_metrics
    if (metrics := evaluation.headline.figures) and evaluation.roc_curve:
        is_known = dataset.has_known_membership
        result.epsilon = exposure.estimate_epsilon(metrics)
        result.precision = exposure.estimate_precision_at_low_prevalence(metrics)
        result.distribution = exposure.compute_score_histogram(
            evaluation.headline_scores[is_known], dataset.is_member[is_known]
        )
        result.confidence = family.summarize_confidence()
        if metrics.get_tpr():
            result.breakdowns = [
                exposure.compute_group_breakdown(
                    name, values[is_known], evaluation.roc_curve, is_categorical=is_categorical
                )
                for name, values, is_categorical in list_slice_columns(family)
            ]
    return Report(result, *_build_score_tables(dataset, runner, evaluation))


def summarize_dataset(dataset: AuditDataset, input_summary: InputSummary) -> DatasetSummary:
    """Return the report's counts of the records that were used and that were excluded."""
    units = dataset.units
    shared_unit_count = 0
    if units is not None and dataset.identifiers:
        shared_units = np.intersect1d(units[dataset.is_member], units[dataset.is_non_member])
        shared_unit_count = len(shared_units)
    return DatasetSummary(
        members=int(dataset.is_member.sum()),
        non_members=int(dataset.is_non_member.sum()),
        members_in_both=dataset.overlap.member_count,
        non_members_in_both=dataset.overlap.non_member_count,
        overlap_dropped=dataset.overlap.is_dropped,
        units=None if units is None else len(np.unique(units[dataset.has_known_membership])),
        units_in_both=shared_unit_count,
        repeats_are_units=dataset.overlap.duplicates_are_units and not dataset.identifiers,
        has_features=input_summary.has_features,
        columns_set_aside=input_summary.ignored_columns,
        too_short=input_summary.too_short_count,
        notices=input_summary.warnings,
        columns_sha256=_hash_column_names(dataset),
    )


def _hash_column_names(dataset: AuditDataset) -> str | None:
    features = dataset.records.features if isinstance(dataset.records, TabularDataset) else None
    if not isinstance(features, pd.DataFrame) or not features.shape[1]:
        return None
    return hashlib.sha256(ascii(sorted(map(normalize_name, features))).encode()).hexdigest()


def _build_score_tables(
    dataset: AuditDataset, runner: MembershipRunner, evaluation: AuditEvaluation
) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """Return the scores of the records of known membership, and those of the candidates."""
    score_columns = {"headline": evaluation.headline_scores} | {
        attack_id: scores.values for attack_id, scores in runner.outputs.items()
    }

    def build_table(indices: np.ndarray, **leading_columns: np.ndarray | None) -> pd.DataFrame:
        columns = {name: values[indices] for name, values in score_columns.items()}
        return pd.DataFrame(leading_columns | columns)

    indices = np.flatnonzero(dataset.has_known_membership)
    indices = indices[np.lexsort((dataset.source_indices[indices], dataset.is_non_member[indices]))]
    table = build_table(
        indices, member=dataset.is_member[indices], row=dataset.source_indices[indices]
    )
    if not len(dataset.candidate_indices):
        return table, None
    return table, build_table(
        dataset.candidate_indices,
        row=dataset.candidate_source_indices,
        p_value=evaluation.candidate_p_values,
    )


def _build_attack_results(
    runner: MembershipRunner, evaluation: AuditEvaluation
) -> list[MembershipAttackResult]:
    """Return a result for every attack: the headline first, then by descending TPR and AUC."""
    attack_evaluation = evaluation.attack_evaluation
    metrics = attack_evaluation.roc_metrics if attack_evaluation else {}
    p_values = attack_evaluation.p_values if attack_evaluation else {}

    def build_result(attack_id: str) -> MembershipAttackResult:
        result = MembershipAttackResult(
            **dict(runner.build_attack_result(attack_id)),
            set_p_value=evaluation.set_p_values.get(attack_id),
            inverted=attack_id in runner.outputs and runner.outputs[attack_id].is_inverted,
        )
        # A few usable responses can show a leak, but cannot show that there is none.
        note = runner.inconclusive_notes.get(attack_id)
        if note and p_values.get(attack_id, 1) >= SIGNIFICANCE_LEVEL:
            result.status, result.note = "inconclusive", note
        else:
            result.figures, result.p_value = metrics.get(attack_id), p_values.get(attack_id)
        return result

    def get_sort_key(result: MembershipAttackResult) -> tuple[bool, float, float]:
        tpr = result.figures.get_tpr() if result.figures else None
        auc = result.figures.auc.value if result.figures else -1
        return result.id in evaluation.headline.attacks, tpr.value if tpr else -1, auc

    return sorted(map(build_result, runner.attacks), key=get_sort_key, reverse=True)


def _list_most_exposed_records(
    family: MembershipFamily[Any], scores: np.ndarray
) -> list[ExposedRecord]:
    """Return the members with the highest `scores`. Ties are in the order of the input."""
    dataset = family.dataset
    member_indices = np.flatnonzero(dataset.is_member)
    order = np.lexsort((dataset.source_indices[member_indices], -scores[member_indices]))
    return [
        ExposedRecord(
            row=dataset.source_indices[index],
            score=scores[index],
            non_members_as_high=np.sum(scores[dataset.is_non_member] >= scores[index]),
            content=family.format_record(index) if family.config.show_records else None,
            shading=family.get_token_highlights(index) if family.config.show_records else [],
        )
        for index in member_indices[order[:MAX_EXPOSED_RECORD_COUNT]]
    ]
