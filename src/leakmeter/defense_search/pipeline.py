"""The `defend` command: validate the options, run the search, and build the report."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import numpy as np

from leakmeter.core.command import define_command
from leakmeter.core.result import has_failed_check
from leakmeter.defense_search.classifier import ClassifierDefenseEvaluator
from leakmeter.defense_search.config import DefenseSearchConfig, SweepSettings
from leakmeter.defense_search.evaluation import TradeoffSplit
from leakmeter.defense_search.language import LanguageDefenseEvaluator
from leakmeter.defense_search.result import (
    DefenseCandidateResult,
    DefenseResult,
    add_defense_summary,
)
from leakmeter.defense_search.saving import save_defended_model
from leakmeter.defense_search.search import DefenseEvaluator, DefenseSearch, DefenseTrial
from leakmeter.defense_search.sweeps import DefenseConfig, ParameterSweep, format_settings
from leakmeter.errors import InputError
from leakmeter.membership.config import AuditConfig
from leakmeter.membership.evaluation.controls import MembershipSplit, compute_roc_p_values
from leakmeter.models.classifier.estimator import stores_training_rows
from leakmeter.models.sources import import_object, is_import_name, is_language_model, is_url
from leakmeter.report.report import Report, build_provenance, finalize_report
from leakmeter.runtime.context import RunContext
from leakmeter.runtime.output_directory import replace_report_files
from leakmeter.stats.crossfit import sample_stratified_half
from leakmeter.stats.significance import SIGNIFICANCE_LEVEL, apply_holm_correction


@define_command(DefenseSearchConfig)
def defend(config: DefenseSearchConfig, context: RunContext) -> Report[DefenseResult]:
    """Try defenses, attack each again, and recommend the one that leaks least within a limit.

    Args:
        {options}

    Returns:
        A report whose `recommended` is the defended model, or None if no defense helps.

    Raises:
        InputError: If the model, the records or an option cannot be used.
    """
    model = import_object(config.model) if is_import_name(config.model) else config.model
    audit_config = AuditConfig.from_config(config, model=model)
    _validate_config(config, model)
    evaluator_class = (
        LanguageDefenseEvaluator if is_language_model(model) else ClassifierDefenseEvaluator
    )
    evaluator = evaluator_class(_parse_sweeps(config.settings), audit_config, context)
    report = _finalize_with_model(
        _run_search(evaluator, config), config.model, audit_config, context
    )
    evaluator.job_runner.cache.clear()
    return report


def _validate_config(config: DefenseSearchConfig, model: object) -> None:
    if is_url(model):
        raise InputError(
            "A model behind a URL cannot be trained again. Pass the model itself.",
            code="endpoint-not-trainable",
        )
    if config.non_members is None:
        raise InputError(
            "Add --non-members: records that the model was not trained on.",
            code="missing-non-members",
        )
    if not 0 <= config.max_accuracy_loss < 1:
        raise InputError(
            "--max-accuracy-loss is a fraction in [0, 1), such as 0.01 for one percentage point, "
            f"got {config.max_accuracy_loss}.",
            code="invalid-max-accuracy-loss",
        )
    if config.settings and config.train is None:
        raise InputError(
            "--try gives settings to --train, so pass that too.", code="settings-without-train"
        )
    if config.references < 4:
        raise InputError(
            f"--references must be at least 4, got {config.references}.",
            code="too-few-references",
        )


def _parse_sweeps(settings: SweepSettings | None) -> list[ParameterSweep]:
    """Make a sweep of each name's values. Complete settings have no order, so each is a sweep."""
    sweeps = []
    for entry in settings.items() if isinstance(settings, Mapping) else settings or ():
        if isinstance(entry, str):
            name, _, values = entry.partition("=")
            if not name.strip().isidentifier() or not values:
                raise InputError(
                    f"--try {entry} is not of the form epochs=10,3.", code="invalid-sweep"
                )
            entry = name.strip(), list(map(_parse_literal, values.split(",")))
        steps = [entry] if isinstance(entry, Mapping) else [{entry[0]: value} for value in entry[1]]
        sweeps.append([DefenseConfig(format_settings(step), step) for step in steps])
    return sweeps


def _parse_literal(text: str) -> Any:
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text.strip())
    return text.strip()


def _split_records(evaluator: DefenseEvaluator, seed: int) -> list[TradeoffSplit]:
    """Return the selection split and the test split, of equal size. No unit is in both."""
    dataset = evaluator.dataset
    # Each class's members and non-members are separate strata.
    is_selection = sample_stratified_half(
        2 * evaluator.strata + dataset.is_member, dataset.units, np.random.default_rng([seed, 10])
    )
    splits = [
        MembershipSplit(dataset.is_member & mask, dataset.is_non_member & mask, dataset.units, mask)
        for mask in (is_selection, ~is_selection)
    ]
    if not all(split.has_enough_records for split in splits):
        raise InputError(
            "A search needs 20 independent members and 20 non-members. Use thousands.",
            code="too-few-records",
        )
    return [TradeoffSplit(split, evaluator.strata) for split in splits]


def _run_search(evaluator: DefenseEvaluator, config: DefenseSearchConfig) -> Report[DefenseResult]:
    """Select a defense on one split of the records, and report its metrics on the other."""
    selection_split, test_split = _split_records(evaluator, config.seed)
    search = DefenseSearch(evaluator, selection_split, config.max_accuracy_loss)
    baseline = evaluator.baseline_trial
    baseline.is_within_limit = True
    # On an invalid audit, the search would recommend the model whose leak the audit misses most.
    checks = evaluator.run_validity_checks(baseline)
    trials, best_trial = ([], None) if has_failed_check(checks) else search.run()
    recommended = best_trial and evaluator.finalize_trial(best_trial)
    if best_trial and recommended:
        checks = evaluator.run_validity_checks(recommended)
        if has_failed_check(checks):
            best_trial.note = "It leaks least, but failed a validity check."
            recommended = None

    candidates = [
        _build_candidate_result(search, trial, config, is_best=trial is best_trial)
        for trial in [baseline, *trials]
    ]
    model_summary, data_summary, sources = evaluator.describe_inputs()
    final_scores = search.get_strongest_scores(recommended or baseline)
    slices = evaluator.evaluate_slices(recommended or baseline, final_scores)
    p_values = compute_roc_p_values(test_split.membership_split.compute_roc_curve(final_scores))
    has_overall_leak = (
        apply_holm_correction(p_values).min() < SIGNIFICANCE_LEVEL
        and not evaluator.has_distribution_shift
    )
    result = DefenseResult(
        verdict="leak" if has_overall_leak or slices.leaking_slices else "inconclusive",
        checks=checks,
        slices=slices,
        model=model_summary,
        data=data_summary,
        limit=config.max_accuracy_loss,
        shifted=evaluator.has_distribution_shift,
        candidates=candidates,
        recommended=recommended.defense.name if recommended else None,
        before=search.compute_metrics(baseline, test_split),
        after=search.compute_metrics(recommended, test_split) if recommended else None,
        over_limit=(
            test_split.find_exceeded_utility_metric(
                recommended.utility,
                baseline.utility,
                config.max_accuracy_loss,
                margin_standard_errors=0,
            )
            if recommended
            else None
        ),
        holds_records=bool(recommended and stores_training_rows(recommended.model)),
        models_trained=evaluator.trained_model_count,
        provenance=build_provenance(sources, config.seed),
    )
    return Report(result, recommended=recommended.model if recommended else None)


def _finalize_with_model(
    report: Report[DefenseResult], model_source: object, config: AuditConfig, context: RunContext
) -> Report[DefenseResult]:
    """Add the summary and the gate, and save the report and its model in one transaction."""
    if context.output_directory is None:
        return finalize_report(report, add_defense_summary, config, context)
    result = report.result
    with replace_report_files(context.output_directory, result.kind) as directory:
        try:
            if report.recommended is not None:
                result.saved = save_defended_model(report.recommended, model_source, directory)
        except OSError, MemoryError:
            raise
        except Exception as error:  # The report is written even if the model cannot be serialized.
            result.data.notices.append(f"The model could not be saved ({type(error).__name__}).")
        report = finalize_report(report, add_defense_summary, config, context.without_output())
        report.write_files(directory)
    return report


def _build_candidate_result(
    search: DefenseSearch, trial: DefenseTrial, config: DefenseSearchConfig, *, is_best: bool
) -> DefenseCandidateResult:
    """Return the report entry of `trial`. This runs its epsilon audit and its extraction."""
    evaluator, defense = search.evaluator, trial.defense
    is_baseline = trial is evaluator.baseline_trial
    needs_extraction = trial.scores and (is_baseline or is_best or defense.is_post_training)
    return DefenseCandidateResult(
        name=defense.name,
        code="" if is_baseline else defense.format_code(has_user_trainer=bool(config.train)),
        status=_get_trial_status(trial),
        note=trial.note,
        within_limit=trial.is_within_limit,
        standing=search.compute_metrics(trial, search.selection_split) if trial.scores else None,
        privacy=evaluator.audit_differential_privacy(trial) if trial.scores else None,
        copied=evaluator.evaluate_extraction(trial) if needs_extraction else None,
    )


def _get_trial_status(trial: DefenseTrial) -> Literal["attacked", "dropped", "failed", "not tried"]:
    if trial.has_failed:
        return "failed"
    return "attacked" if trial.is_fully_attacked else "dropped" if trial.scores else "not tried"
