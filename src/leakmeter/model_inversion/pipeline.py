"""The `invert` command: run the inversion attacks, score their output and build the report."""

import base64
from collections.abc import Iterator, Sequence
from math import isqrt

import numpy as np
import pandas as pd

from leakmeter.core.attacks import Need
from leakmeter.core.command import define_command
from leakmeter.core.result import (
    SkipCause,
    ValidityCheck,
    ValidityCheckId,
    VerdictReason,
    fail_model_fit,
)
from leakmeter.core.runner import AttackRunner, SkipInfo
from leakmeter.errors import InputError, format_name_list, format_redacted_cells
from leakmeter.model_extraction.config import InversionConfig
from leakmeter.model_extraction.inputs import QueryAuditInputs, open_query_audit_inputs
from leakmeter.model_extraction.queries.prober import Prober
from leakmeter.model_extraction.scheduler import (
    FATAL_QUERY_ERRORS,
    SKIP_ALREADY_EXACT,
    SKIP_NO_QUERIES_LEFT,
    Checkpoint,
)
from leakmeter.model_extraction.validity import (
    CHECK_DATA_REMEDY,
    check_repeated_rows,
    run_validity_checks,
)
from leakmeter.model_inversion.evaluation import compute_reconstruction_similarity
from leakmeter.model_inversion.result import (
    InversionAttackResult,
    InversionResult,
    add_inversion_summary,
    render_reconstruction_grid,
)
from leakmeter.models.classifier.gradients import build_gradient_functions
from leakmeter.models.surrogate.surrogate import ReconstructedRows
from leakmeter.report.report import Report, finalize_report
from leakmeter.runtime.context import RunContext
from leakmeter.stats.significance import SIGNIFICANCE_LEVEL, apply_holm_correction

MAX_RECONSTRUCTION_DISPLAY_COLUMNS = 40
SKIP_TOO_MANY_COLUMNS = SkipInfo(
    SkipCause.OVER_BUDGET, "does not fit: the budget is too small for so many columns"
)

MIN_ACCURACY_OVER_CHANCE = 1.2


@define_command(InversionConfig)
def invert(config: InversionConfig, context: RunContext) -> Report[InversionResult]:
    """Reconstruct a typical row of each class from a classifier, and measure its similarity.

    Args:
        {options}

    Returns:
        A report, whose `reconstructions` have the sample's format and the order of the classes.

    Raises:
        InputError: If the model, the data or an option cannot be used.
    """
    with open_query_audit_inputs(config, context) as inputs:
        (outputs,) = inputs.query_scoring_rows(max(1, inputs.remaining_scoring_queries))
        if inputs.output_spec.output_kind == "values":
            raise InputError(
                "Inversion reconstructs classes, and this model predicts numbers.",
                code="unsupported-regressor",
            )
        class_indices, accuracy = _assign_classes(inputs, outputs.argmax(axis=1))
        prober = inputs.build_prober(
            inputs.domain.center[None],
            image_shape=_infer_image_shape(inputs, config.shape),
            gradients=build_gradient_functions(
                inputs.model, inputs.domain, inputs.features, inputs.labels
            ),
        )
        runner = inputs.runner
        attack_ids = [*(attack.id for attack in runner.get_pending_attacks()), *runner.skip_reasons]
        with prober.oracle.track_progress(context.progress):
            _run_attacks(prober, runner)
        report = _build_report(inputs, prober, attack_ids, class_indices, accuracy)
        return finalize_report(report, add_inversion_summary, config, context)


def _check_inversion_result(result: InversionResult) -> Iterator[ValidityCheck]:
    """Yield the failures that only an inversion can have."""
    class_count = result.model.classes
    if result.accuracy is None:
        yield fail_model_fit(
            "the sample has no labels", "Give the sample's true labels, as (X, y) or with --label."
        )
    elif result.accuracy < MIN_ACCURACY_OVER_CHANCE / class_count:
        yield fail_model_fit(
            f"the model is right on only {result.accuracy:.0%} of the sample", CHECK_DATA_REMEDY
        )
    if result.labelled and len(result.compared) < max(2, class_count):
        yield ValidityCheck.create_failed(
            ValidityCheckId.CONTENT_COVERAGE,
            VerdictReason.UNSCORED_CONTENT,
            f"the sample has rows of only {len(result.compared):,} of {class_count:,} classes",
            "Add rows of every class to --data.",
        )


def _assign_classes(
    inputs: QueryAuditInputs, predicted: np.ndarray
) -> tuple[np.ndarray, float | None]:
    """Return each sample row's class index or -1, and the accuracy of the `predicted` indices.

    If the sample has no labels, `predicted` is used instead and the accuracy is None.
    """
    labels = pd.Series(inputs.labels)
    if labels.isna().all():
        return np.pad(predicted, (0, len(labels) - len(predicted)), constant_values=-1), None
    class_indices = inputs.get_class_indices()
    if (class_indices < 0).all():
        raise InputError(
            f"The data's labels are {format_redacted_cells(labels)}, but the model's classes are "
            f"{format_name_list(inputs.output_spec.classes)}. Check --label, and number unnamed "
            "classes from 0.",
            code="label-class-mismatch",
        )
    return class_indices, float(np.mean(predicted == class_indices[: len(predicted)]))


def _infer_image_shape(
    inputs: QueryAuditInputs, requested_shape: Sequence[int] | str | None
) -> tuple[int, ...] | None:
    """Return the shape of a row as an image, or None if it cannot be drawn as one."""
    assert not isinstance(requested_shape, str)  # The config's validator has parsed it.
    codec = inputs.domain.coding
    if requested_shape and np.prod(requested_shape) != codec.feature_count:
        raise InputError(
            f"--shape has {np.prod(requested_shape):,} pixels, but a row has "
            f"{codec.feature_count:,}.",
            code="image-shape-mismatch",
        )
    shape = tuple(requested_shape or inputs.sample.features.shape[1:])
    if not requested_shape and len(shape) < 2:
        side = isqrt(codec.feature_count)
        is_square = codec.container == "array" and side >= 8 and side**2 == codec.feature_count
        return (side, side) if is_square else None
    # A color image has at most four channels, which are first or last.
    return shape if len(shape) == 2 or (len(shape) == 3 and min(shape[0], shape[2]) <= 4) else None


def _run_attacks(prober: Prober, runner: AttackRunner[Checkpoint[np.ndarray]]) -> None:
    """Run the pending attacks. Those that query get equal fractions of the remaining budget."""
    oracle = prober.oracle
    attacks = runner.get_pending_attacks()
    for index, attack in enumerate(attacks):
        querying_count = sum(later.knowledge != "white" for later in attacks[index:])
        prober.query_limit = oracle.query_count + oracle.remaining_queries // max(1, querying_count)
        is_white_box = attack.knowledge == "white"
        if prober.has_exact_surrogate and not is_white_box:
            runner.skip_reasons[attack.id] = SKIP_ALREADY_EXACT
            continue
        with runner.isolate_errors(attack, FATAL_QUERY_ERRORS, SKIP_NO_QUERIES_LEFT):
            output = attack.score(prober)
            if isinstance(output, np.ndarray):
                runner.outputs[attack.id] = Checkpoint(
                    output, query_count=0 if is_white_box else oracle.query_count
                )
            else:
                runner.skip_reasons[attack.id] = _parse_skip_reason(output)


def _parse_skip_reason(output: object) -> SkipInfo:
    """Interpret what an attack returned in place of points. A plug-in may return its note."""
    if output is None or isinstance(output, SkipInfo):
        return output or SKIP_TOO_MANY_COLUMNS
    if isinstance(note := output.value if isinstance(output, Need) else output, str):
        return SkipInfo(SkipCause.UNMET_REQUIREMENT, note)
    raise TypeError(f"An inversion attack must return an array, got {type(output).__name__}.")


def _get_attack_sort_key(entry: InversionAttackResult) -> tuple[bool, int, float]:
    """Return a sort key that prefers query-based attacks, and then higher similarity."""
    similarity = entry.likeness
    scores = (similarity.hits, similarity.own.value) if similarity else (0, 0.0)
    return entry.knowledge != "white", *scores


def _score_attacks(
    inputs: QueryAuditInputs,
    attack_ids: list[str],
    compared_classes: np.ndarray,
    class_means: np.ndarray,
) -> list[InversionAttackResult]:
    """Return each attack's report entry, with its similarity and Holm-corrected p-value."""
    checkpoints: dict[str, Checkpoint[np.ndarray]] = inputs.runner.outputs
    similarities = {
        attack_id: compute_reconstruction_similarity(
            inputs.domain.encode_points(checkpoint.output[compared_classes]),
            class_means,
            inputs.config.seed,
        )
        for attack_id, checkpoint in checkpoints.items()
        if len(compared_classes) > 1
    }
    raw_p_values = [similarity.p_value for similarity in similarities.values()]
    p_values = dict(zip(similarities, apply_holm_correction(raw_p_values), strict=True))
    return [
        InversionAttackResult(
            **dict(inputs.runner.build_attack_result(attack_id)),
            queries=checkpoints[attack_id].query_count if attack_id in checkpoints else None,
            likeness=similarities.get(attack_id),
            p_value=p_values.get(attack_id),
        )
        for attack_id in attack_ids
    ]


def _build_report(
    inputs: QueryAuditInputs,
    prober: Prober,
    attack_ids: list[str],
    class_indices: np.ndarray,
    accuracy: float | None,
) -> Report[InversionResult]:
    """Compare the reconstructions with the class means, and decide the verdict and the checks."""
    domain = inputs.domain
    compared_classes = np.unique(class_indices[class_indices >= 0])
    design = domain.encode_points(inputs.points)
    means = np.array([design[class_indices == index].mean(axis=0) for index in compared_classes])
    entries = _score_attacks(inputs, attack_ids, compared_classes, means)
    best = max(
        (entry for entry in entries if entry.status == "ran"),
        key=_get_attack_sort_key,
        default=None,
    )
    rows = ReconstructedRows(domain.coding, inputs.runner.outputs[best.id].output) if best else None
    picture = None
    if rows and prober.image_shape:
        mean_points = np.zeros_like(rows.points)
        mean_points[compared_classes] = domain.decode_unprojected(means)
        picture = render_reconstruction_grid(rows.points, mean_points, prober.image_shape)
    stability = check_repeated_rows(inputs, prober.oracle, None)
    has_leak = accuracy is not None and any(
        entry.p_value is not None and entry.p_value < SIGNIFICANCE_LEVEL for entry in entries
    )
    result = InversionResult(
        verdict="leak" if has_leak else "inconclusive",
        attack=best.id if best else None,
        labelled=accuracy is not None,
        accuracy=accuracy,
        likeness=best.likeness if best else None,
        compared=compared_classes.tolist(),
        attacks=entries,
        has_picture=picture is not None,
        **inputs.build_common_result_fields(prober.oracle),
    )
    result.checks = run_validity_checks(inputs, result, stability, *_check_inversion_result(result))
    if inputs.config.show_records and rows:
        result.class_names = [str(name) for name in inputs.output_spec.classes]
        result.picture = base64.b64encode(picture).decode() if picture else None
        result.rows = [] if picture else _format_rows(rows)
    return Report(result, reconstructed_rows=rows, picture=picture)


def _format_rows(rows: ReconstructedRows) -> list[str]:
    """Return each row as its text, or as "name: value" for its first columns."""
    if rows.coding.container == "text":
        return list(rows.features)
    table = pd.DataFrame(rows.features if rows.coding.names else rows.points)
    return [
        ", ".join(
            f"{name}: {value:.4g}" if isinstance(value, float) else f"{name}: {value}"
            for name, value in row.items()
        )
        for row in table.iloc[:, :MAX_RECONSTRUCTION_DISPLAY_COLUMNS].to_dict("records")
    ]
