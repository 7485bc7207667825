"""The validity checks of extraction, including those that inversion shares."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from scipy.spatial.distance import cdist

from leakmeter.core.result import (
    ValidityCheck,
    ValidityCheckId,
    VerdictReason,
    fail_model_fit,
    fail_stable_outputs,
    merge_validity_checks,
)
from leakmeter.data.dataset import Features, select_rows
from leakmeter.errors import BudgetExhaustedError, format_count_with_noun, format_name_list
from leakmeter.model_extraction.evaluation import AGREEMENT_RELATIVE_TOLERANCE
from leakmeter.model_extraction.inputs import QueryAuditInputs
from leakmeter.model_extraction.queries.oracle import QueryOracle, query_target_predictions
from leakmeter.model_extraction.queries.output_spec import stack_output_rows
from leakmeter.model_extraction.result import ExtractionResult, ProbingResult
from leakmeter.models.base import compare_outputs
from leakmeter.models.surrogate.predictors import SurrogateModel
from leakmeter.stats.significance import SIGNIFICANCE_LEVEL, compute_sign_test_p_value

MAX_REPEAT_VALUE_DISTANCE = AGREEMENT_RELATIVE_TOLERANCE / 4
"""Predicted values must repeat well within the tolerance at which a surrogate agrees with them."""
MAX_REPEAT_CANDIDATE_ROWS = 200
MAX_GUESSED_LABELS = 10
MIN_USED_BUDGET_FRACTION = 0.8
"""Attacks that stop short of this without an exact surrogate have not tested the budget."""
MIN_PROXY_GAIN_FRACTION = 0.5
"""The model must reach this fraction of a nearest-centroid classifier's gain over chance."""
CHECK_DATA_REMEDY = (
    "Check the labels and columns of --data, and that it is scaled as in training, such as pixels "
    "from 0 to 1."
)


def check_repeated_rows(
    inputs: QueryAuditInputs, oracle: QueryOracle, surrogate: SurrogateModel | None
) -> ValidityCheck:
    """Query scoring rows and attack rows again, singly and uncached, and compare the outputs.

    Args:
        inputs: The target and its scoring batches.
        oracle: The history of the attacks' queries.
        surrogate: If given, the rows that it predicts worst are the ones repeated.

    Returns:
        The `stable-outputs` check.
    """
    scoring_rows, attack_rows = _select_repeat_rows(inputs, oracle, surrogate)
    scoring_changes = _detect_changes(inputs, scoring_rows)
    attack_changes = _detect_changes(inputs, attack_rows)
    if not len(scoring_changes):
        return ValidityCheck.create_failed(
            ValidityCheckId.STABLE_OUTPUTS,
            VerdictReason.ATTACKS_LEFT_OUT,
            "no query was left for repeating rows",
            "Raise --check-queries, and run it while the service is healthy.",
        )
    changes = np.append(scoring_changes, attack_changes)
    measured = (
        f"the outputs changed for {changes.sum()} of "
        f"{format_count_with_noun(len(changes), 'row')} that were queried again singly"
    )
    # Label-only attacks query points on the boundary, where the batch size can flip a label.
    max_attack_changes = 1 if inputs.output_spec.is_label_only else 0
    if not scoring_changes.any() and attack_changes.sum() <= max_attack_changes:
        return ValidityCheck.create_passed(ValidityCheckId.STABLE_OUTPUTS, measured)
    return fail_stable_outputs(
        measured,
        "Check that the service returns rows in request order and was not redeployed or degraded "
        "during the run. If it adds random noise, test it without: an attacker can average that "
        "away.",
    )


def check_extraction_result(result: ExtractionResult) -> Iterator[ValidityCheck]:
    """Yield the failures that only an extraction can have."""
    if result.finding == "constant":
        yield fail_model_fit("the model gives one answer to every row", CHECK_DATA_REMEDY)
    if result.other_labels:
        yield fail_model_fit(
            "predict does not follow the most probable class, which is what was copied",
            "Add --answers labels to copy predict.",
        )
    usage = result.spending
    if (
        result.finding not in ("exact", "constant")
        and usage.queries < MIN_USED_BUDGET_FRACTION * usage.budget
    ):
        yield _fail_attack_coverage(
            VerdictReason.ATTACKS_LEFT_OUT,
            f"the attacks used only {usage.queries:,} of {usage.budget:,} queries",
            "An attacker could use the rest. Set --budget to what the attacks can use.",
        )


def run_validity_checks(
    inputs: QueryAuditInputs, result: ProbingResult, *other_parts: ValidityCheck
) -> list[ValidityCheck]:
    """Return the six checks of an extraction or an inversion.

    Args:
        inputs: The target and its scoring batches.
        result: The result, without its checks.
        *other_parts: The result of `check_repeated_rows`, and the command's own failures.
    """
    parts = [_check_accuracy(inputs), *_check_attacks(inputs, result), _check_domain(inputs)]
    is_guessed = inputs.config.answers is None and inputs.target.schema.classes is None
    integer_count = sum(not isinstance(label, str) for label in inputs.output_spec.classes)
    if (
        is_guessed
        and inputs.output_spec.target_kind == "labels"
        and integer_count > MAX_GUESSED_LABELS
    ):
        parts.append(
            fail_model_fit(
                f"{integer_count:,} distinct integer outputs were guessed to be labels",
                "Add --answers labels, or --answers values if they are amounts.",
            )
        )
    parts += [
        ValidityCheck.create_not_applicable(check_id, "members and non-members are not compared")
        for check_id in (ValidityCheckId.TRAINING_SET, ValidityCheckId.DISJOINT_UNITS)
    ]
    return merge_validity_checks([*parts, *other_parts])


def _select_repeat_rows(
    inputs: QueryAuditInputs, oracle: QueryOracle, surrogate: SurrogateModel | None
) -> tuple[list[tuple[Features, np.ndarray]], list[tuple[Features, np.ndarray]]]:
    """Return the scoring rows and the attack rows to repeat, each with its first outputs."""
    domain, rng = inputs.domain, np.random.default_rng([inputs.config.seed, 11])

    def select_indices(points: np.ndarray, outputs: np.ndarray, sample_size: int) -> list[int]:
        """Return from each range of the query order the row that `surrogate` predicts worst.

        If unstable outputs lowered the agreement, they are among those rows.
        """
        sample_size, indices = min(sample_size, len(outputs)), []
        for stratum in np.array_split(np.arange(len(outputs)), sample_size) if sample_size else ():
            candidates = rng.permutation(stratum)[:MAX_REPEAT_CANDIDATE_ROWS]
            errors = np.zeros(1)
            if surrogate is not None:
                predicted = surrogate.predict_outputs(domain.encode_points(points[candidates]))
                errors = inputs.output_spec.compute_distances(outputs[candidates], predicted)
            indices.append(int(candidates[errors.argmax()]))
        return indices

    points, outputs, _ = oracle.get_history()
    attack_rows = [
        (domain.coding.decode_points(points[[index]]), outputs[index])
        for index in select_indices(points, outputs, inputs.max_repeat_queries // 2)
    ]
    quotas = np.array_split(
        np.arange(inputs.max_repeat_queries - len(attack_rows)), len(inputs.scoring_batches)
    )
    scoring_rows = [
        (select_rows(batch.features, np.array([index])), batch.outputs[index])
        for batch, quota in zip(inputs.scoring_batches, quotas, strict=True)
        for index in select_indices(batch.points, batch.outputs, len(quota))
    ]
    return scoring_rows, attack_rows


def _detect_changes(
    inputs: QueryAuditInputs, rows: list[tuple[Features, np.ndarray]]
) -> np.ndarray:
    """Return whether each row's outputs changed, for the rows that the query limit covers."""
    output_spec, outputs = inputs.output_spec, []
    with suppress(BudgetExhaustedError):  # Retries count toward an endpoint's row limit.
        for features, first_outputs in rows:
            predictions = query_target_predictions(inputs.target, features, use_cache=False)
            outputs += [first_outputs, output_spec.to_output_matrix(predictions, 1)[0]]
            inputs.check_query_count += 1
    if not outputs:
        return np.zeros(0, dtype=bool)
    matrix = stack_output_rows(outputs)
    first, repeated = matrix[::2], matrix[1::2]
    if output_spec.output_kind == "values":
        return output_spec.compute_distances(first, repeated) > MAX_REPEAT_VALUE_DISTANCE
    return ~compare_outputs(first, repeated)


def _check_accuracy(inputs: QueryAuditInputs) -> ValidityCheck:
    """Compare the model with a nearest-centroid proxy on the sample's labeled scoring rows."""
    check_id, batch = ValidityCheckId.MODEL_FIT, inputs.scoring_batches[0]
    labels = inputs.get_class_indices()[: len(batch.outputs)]
    is_labeled = labels >= 0
    if len(np.unique(labels[is_labeled])) < 2:
        return ValidityCheck.create_passed(
            check_id,
            f"the outputs are {inputs.output_spec.target_kind}, with no class labels to compare "
            "them with",
            "the sample has the columns, units and scaling of the model's real inputs",
        )
    labels = labels[is_labeled]
    model_hits = batch.outputs[is_labeled].argmax(axis=1) == labels
    design = inputs.domain.encode_points(batch.points[is_labeled])
    proxy_hits = _predict_by_centroid(design, labels) == labels
    measured = (
        f"the model is right on {model_hits.mean():.0%} of the sample, and a nearest-centroid "
        f"classifier on {proxy_hits.mean():.0%}"
    )
    # Balanced accuracy and the sign test each excuse a model that was tuned for the other.
    classes = np.unique(labels)
    model_gain, proxy_gain = (
        np.mean([hits[labels == label].mean() for label in classes]) - 1 / len(classes)
        for hits in (model_hits, proxy_hits)
    )
    p_value = compute_sign_test_p_value(proxy_hits, model_hits)
    if model_gain < MIN_PROXY_GAIN_FRACTION * proxy_gain and p_value < SIGNIFICANCE_LEVEL:
        return fail_model_fit(measured, CHECK_DATA_REMEDY)
    return ValidityCheck.create_passed(check_id, measured)


def _predict_by_centroid(design: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each row's leave-one-out prediction."""
    classes, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    centroids = np.array([design[labels == label].mean(axis=0) for label in classes])
    distances = cdist(design, centroids)
    # Removing a row from its class of n moves the centroid away by a factor of n / (n - 1).
    rows, class_sizes = np.arange(len(labels)), counts[codes]
    held_out_distances = distances[rows, codes] * class_sizes / np.maximum(class_sizes - 1, 1)
    distances[rows, codes] = np.where(class_sizes > 1, held_out_distances, np.inf)
    return classes[distances.argmin(axis=1)]


def _check_attacks(inputs: QueryAuditInputs, result: ProbingResult) -> Iterator[ValidityCheck]:
    """Yield the parts of `attack-coverage`: its assumptions, and then any failures."""
    run_count = sum(attack.status == "ran" for attack in result.attacks)
    assumptions = [
        f"an attacker can query at most {format_count_with_noun(result.spending.budget, 'row')}"
    ]
    if inputs.output_spec.output_kind != inputs.output_spec.target_kind:
        assumptions.append(
            f"clients get only labels, and not the model's {inputs.output_spec.target_kind}"
        )
    yield ValidityCheck.create_passed(
        ValidityCheckId.ATTACK_COVERAGE,
        f"{format_count_with_noun(run_count, 'attack')} ran",
        *assumptions,
    )
    if result.failed_attack_ids:
        yield _fail_attack_coverage(
            VerdictReason.ATTACK_FAILED,
            f"{format_name_list(result.failed_attack_ids, 3)} raised an error",
            "Fix the error that the run printed, and run it again.",
        )
    if result.named:
        yield _fail_attack_coverage(
            VerdictReason.ATTACKS_LEFT_OUT,
            "only the attacks that were named ran",
            "Run it without --attacks.",
        )
    if result.attack is None:
        yield _fail_attack_coverage(
            VerdictReason.ATTACKS_LEFT_OUT, "no attack gave a result", "Raise --budget."
        )


def _fail_attack_coverage(reason: VerdictReason, measured: str, remedy: str) -> ValidityCheck:
    return ValidityCheck.create_failed(ValidityCheckId.ATTACK_COVERAGE, reason, measured, remedy)


def _check_domain(inputs: QueryAuditInputs) -> ValidityCheck:
    """Return `content-coverage`, which only states what the input domain assumes."""
    assumption = "the sample's ranges and categories cover the inputs that matter"
    if names := inputs.get_constant_columns():
        assumption += f", with one value only in {format_name_list(names, 3)}"
    return ValidityCheck.create_passed(
        ValidityCheckId.CONTENT_COVERAGE,
        "queries spanned the sample's ranges and categories",
        assumption,
    )
