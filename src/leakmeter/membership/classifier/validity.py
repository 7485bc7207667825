"""The validity checks of a classifier audit. `model_fit` implements the `model-fit` check."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import softmax

from leakmeter.core.result import (
    ValidityCheck,
    ValidityCheckId,
    VerdictReason,
    fail_stable_outputs,
    fail_training_set,
)
from leakmeter.data.audit_dataset import AuditDataset
from leakmeter.data.dataset import Features, count_rows, select_rows
from leakmeter.errors import BudgetExhaustedError, format_count_with_noun
from leakmeter.membership.classifier.inputs import ClassifierAuditInputs, build_training_job
from leakmeter.membership.classifier.model_fit import (
    ErrorComparison,
    OutputProjection,
    check_classifier_fit,
    compare_with_baselines,
    measure_irregularity,
    project_outputs,
)
from leakmeter.membership.classifier.signals import Signals
from leakmeter.membership.config import AuditConfig
from leakmeter.membership.evaluation.exposure import (
    ReferenceSimilarity,
    compute_reference_similarity,
)
from leakmeter.membership.validity import select_repeat_indices
from leakmeter.models.base import Predictions, compare_outputs, is_torch_module
from leakmeter.models.classifier.cached_target import CachedTarget
from leakmeter.models.classifier.estimator import get_final_estimator, get_training_row_count
from leakmeter.runtime.context import RunContext

MIN_NON_MEMBER_ERROR_RATIO = 0.8
"""On non-members, an error below this fraction of the best proxy's suggests training."""
MAX_IRREGULARITY = 0.07
MAX_UNDERFIT_IRREGULARITY = 0.025
"""Only a simple model is expected to be less accurate than every proxy."""
MIN_TRAINING_SET_Z_SCORE = 3.0
MIN_REFERENCE_COUNT = 4
"""The learned attack needs this many reference models, and a pass needs that attack."""
MAX_REPRODUCTION_ERROR = 0.1
"""As a fraction of the mean distance between two reference models."""
MAX_AVERAGED_QUERY_COUNT = 16
MIN_CONVERGED_FRACTION = 0.99

TRAINING_SET_REMEDY = (
    "Give all of the training records as --members, and as --non-members only records that no "
    "step of training saw, also in a final refit."
)
TRAINING_SET_PROXY_REMEDY = (
    f"{TRAINING_SET_REMEDY} If you did, pass --train, so that the model can be retrained."
)


@dataclass(frozen=True)
class OutputAveraging:
    """How the outputs of a randomized model were averaged.

    Attributes:
        repeat_count: The number of queries for each record; 1 for a deterministic model.
        has_converged: Whether too little noise is left to mask a leak.
    """

    repeat_count: int = 1
    has_converged: bool = True


def measure_reference_similarity(
    inputs: ClassifierAuditInputs, signals: Signals, config: AuditConfig, *, is_shifted: bool
) -> ReferenceSimilarity | None:
    """Compare the reference models' outputs with the audited model's.

    Args:
        inputs: The audited model, its trainer and the records.
        signals: The outputs of both.
        config: The user's options.
        is_shifted: Whether the sets differ apart from membership. Only members are then compared:
            the references train on both sets, and so fit the non-members' distribution better.

    Returns:
        The comparison, or None if there are no reference models.
    """
    dataset, task, references = inputs.dataset, signals.task, signals.references
    if references is None:
        return None
    has_members = dataset.is_member.any()
    is_compared = dataset.is_member if is_shifted and has_members else dataset.has_known_membership
    matched_phi = np.where(dataset.is_member, references.inside, references.outside)
    target_p, reference_p = (
        np.exp(task.compute_log_probability(phi)) for phi in (signals.phi, matched_phi)
    )
    # The user's function may resample, in which case its references do so too.
    sample_count = None if inputs.user_trainer else get_training_row_count(inputs.model)
    similarity = compute_reference_similarity(
        target_p, reference_p, dataset.is_member, is_compared, task.strata, sample_count
    )
    can_pass = has_members and len(references) >= MIN_REFERENCE_COUNT
    if similarity.alike or not can_pass or is_torch_module(inputs.model):
        return similarity
    # A shallow tree changes its splits with the sample, so it can differ from every reference by
    # chance. The trainer is still correct if it reproduces the model from the members.
    member_indices = np.flatnonzero(dataset.is_member)
    member_indices = member_indices[np.argsort(dataset.source_indices[member_indices])]
    job = build_training_job(inputs, signals, inputs.trainer, config)
    seed = getattr(get_final_estimator(inputs.model), "random_state", None)
    with suppress(Exception):  # A trainer that raises has not reproduced the model.
        phi = job((seed if type(seed) is int else 0, member_indices))["phi"]
        retrained_p = np.exp(task.compute_log_probability(signals.clip_phi(phi)))
        error = np.abs(retrained_p - target_p).mean()
        similarity.reproduced = bool(error < MAX_REPRODUCTION_ERROR * similarity.usual_error)
        similarity.alike = similarity.reproduced
    return similarity


def check_fit_and_training_set(
    signals: Signals, dataset: AuditDataset, similarity: ReferenceSimilarity | None
) -> Iterator[ValidityCheck]:
    """Yield the parts of `model-fit` and `training-set`.

    The latter uses `similarity` if there are reference models, and otherwise the proxies.
    """
    if not dataset.is_member.any():
        for check_id in (ValidityCheckId.MODEL_FIT, ValidityCheckId.TRAINING_SET):
            yield ValidityCheck.create_not_applicable(check_id, "there are no known members")
        return
    member_errors = compare_with_baselines(signals, dataset.is_member)
    projection = project_outputs(signals)
    yield check_classifier_fit(signals, dataset.is_member, member_errors, projection)
    if similarity is not None:
        if similarity.trained_on is not None:
            yield _check_sample_count(similarity.trained_on, dataset)
        yield _check_references(similarity)
    elif signals.features is not None and dataset.is_non_member.any():
        yield from _check_proxies(signals, dataset, member_errors, projection)
    else:
        yield ValidityCheck.create_not_applicable(
            ValidityCheckId.TRAINING_SET,
            "there are no other models to compare with",
            "the model was trained on the members, and not on the non-members",
        )


def check_classifier_attack_coverage(
    inputs: ClassifierAuditInputs, signals: Signals
) -> Iterator[ValidityCheck]:
    """Yield the parts of `attack-coverage` on the outputs, features and reference models."""
    check_id = ValidityCheckId.ATTACK_COVERAGE
    if signals.task.output_kind == "labels":
        yield ValidityCheck.create_passed(
            check_id,
            "the model gave only labels",
            "only labels are released, since probabilities reveal much more",
        )
    if not inputs.input_summary.has_features:
        yield ValidityCheck.create_failed(
            check_id,
            VerdictReason.NO_FEATURES,
            "predictions without features allow only the weakest attacks",
            "Audit the model itself, or add its features to the saved predictions.",
        )
    elif not inputs.can_train:
        yield ValidityCheck.create_passed(
            check_id,
            "generic models replaced copies of the model, which cannot be retrained",
            "attackers cannot retrain the model, which --train would test",
        )
    elif signals.references is None or len(signals.references) < MIN_REFERENCE_COUNT:
        yield ValidityCheck.create_failed(
            check_id,
            VerdictReason.ATTACKS_LEFT_OUT,
            f"the strongest attack had fewer than {MIN_REFERENCE_COUNT} reference models",
            "Run the audit with the default --references and --attacks.",
        )


def check_classifier_content_coverage(inputs: ClassifierAuditInputs) -> Iterator[ValidityCheck]:
    """Yield the parts of `content-coverage`: whether the records match the model's schema."""
    check_id = ValidityCheckId.CONTENT_COVERAGE
    if inputs.target and inputs.target.schema.categories:
        yield ValidityCheck.create_passed(check_id, "the model knows the members' categories")
    else:
        yield ValidityCheck.create_not_applicable(
            check_id, "the model names no categories to check"
        )


def average_random_outputs(
    inputs: ClassifierAuditInputs, context: RunContext
) -> tuple[ClassifierAuditInputs, OutputAveraging]:
    """Average a randomized model's outputs over repeated queries, as an attacker would.

    Returns:
        `inputs` with the averages as its predictions, or unchanged if the model is deterministic,
        and how they were averaged.
    """
    if inputs.target is None or not _is_randomized(inputs, context.seed):
        return inputs, OutputAveraging()
    dataset = inputs.dataset
    are_labels = inputs.infer_task().output_kind == "labels"
    context.progress.log_message(
        "The model's outputs are random, so each record is queried up to "
        f"{MAX_AVERAGED_QUERY_COUNT} times."
    )
    samples = [inputs.predictions.values.reshape(len(dataset), -1)]
    has_converged = False
    while len(samples) < MAX_AVERAGED_QUERY_COUNT and not has_converged:
        try:
            samples.append(_query_uncached(inputs, dataset.records.features).values)
        except BudgetExhaustedError:
            break
        # Attacks on labels make their own queries, whose noise no average here removes.
        if not are_labels:
            even_mean, odd_mean = (
                _normalize_outputs(replace(inputs.predictions, values=np.mean(subset, axis=0)))
                for subset in (samples[::2], samples[1::2])
            )
            has_converged = compare_outputs(even_mean, odd_mean).mean() >= MIN_CONVERGED_FRACTION
    averages = _get_majority_labels(samples) if are_labels else np.mean(samples, axis=0)
    predictions = replace(inputs.predictions, values=averages)
    return replace(inputs, predictions=predictions), OutputAveraging(len(samples), has_converged)


def check_classifier_stability(
    inputs: ClassifierAuditInputs, averaging: OutputAveraging, seed: int
) -> ValidityCheck:
    """Query a few records again, one at a time, and compare with the outputs that were attacked."""
    if inputs.target is None:
        return ValidityCheck.create_not_applicable(
            ValidityCheckId.STABLE_OUTPUTS,
            "saved predictions cannot be queried again",
            "the predictions are those of the released model, without added noise",
        )

    if not averaging.has_converged:
        return fail_stable_outputs(
            f"the outputs are random, and averaging {averaging.repeat_count} queries of each "
            "record leaves noise that more queries would remove",
            "Audit the model without its noise or dropout, and with one version behind its URL.",
        )
    indices = select_repeat_indices(len(inputs.dataset), seed)
    try:
        is_equal = compare_outputs(
            _get_recorded_values(inputs, indices),
            _query_singly(inputs, indices, averaging.repeat_count),
        )
    except BudgetExhaustedError:
        return fail_stable_outputs(
            "the budget left no requests to query records again", "Raise --budget."
        )
    except Exception as error:  # The user's model may raise anything.
        return fail_stable_outputs(
            f"querying single records again raised {type(error).__name__}",
            "Check that the model answers a query of one record.",
        )
    if not is_equal.all():
        return fail_stable_outputs(
            f"{np.sum(~is_equal)} of {len(indices)} records got other outputs when they were "
            "queried again, one at a time",
            "Check that the model keeps the order of rows, fits nothing on a batch, and neither "
            "changed nor fell back to a default during the audit.",
        )
    measured = (
        f"{format_count_with_noun(len(indices), 'record')}, queried again one at a time, "
        "got equal outputs"
    )
    if averaging.repeat_count > 1:
        measured += f" as averages of {averaging.repeat_count} queries"
    return ValidityCheck.create_passed(ValidityCheckId.STABLE_OUTPUTS, measured)


def _check_sample_count(sample_count: int, dataset: AuditDataset) -> ValidityCheck:
    """Compare the model's own count of training samples with the sizes of the sets."""
    member_count = int(dataset.is_member.sum())
    if dataset.overlap.is_dropped:
        member_count += dataset.overlap.member_count
    non_member_count = int(dataset.is_non_member.sum())
    measured = f"the model was fitted on {sample_count:,} records"
    if sample_count < 0.9 * member_count:
        return fail_training_set(
            f"{measured}, but there are {member_count:,} members", TRAINING_SET_REMEDY
        )
    if abs(sample_count - member_count - non_member_count) < 0.1 * non_member_count:
        return fail_training_set(
            f"{measured}, about as many as both sets have together", TRAINING_SET_REMEDY
        )
    return ValidityCheck.create_passed(
        ValidityCheckId.TRAINING_SET, f"{measured}, for {member_count:,} members"
    )


def _check_references(similarity: ReferenceSimilarity) -> ValidityCheck:
    distances = (
        f"their probabilities differ from its own by {similarity.error:.3f}, and from each "
        f"other's by {similarity.usual_error:.3f}"
    )
    if similarity.reproduced:
        return ValidityCheck.create_passed(
            ValidityCheckId.TRAINING_SET, "retraining on the members reproduces the model"
        )
    if similarity.alike:
        return ValidityCheck.create_passed(
            ValidityCheckId.TRAINING_SET,
            f"copies retrained on these records predict like the model ({distances})",
        )
    return fail_training_set(
        "copies retrained on these records predict differently from the model, as if it had other "
        "training records or settings",
        f"{TRAINING_SET_REMEDY} If training used sample weights, resampling or settings that the "
        "saved model has lost, give it as --train module:function. If training is unstable, give "
        "the estimator a random_state, so that it can be reproduced.",
    )


def _check_proxies(
    signals: Signals,
    dataset: AuditDataset,
    member_errors: ErrorComparison,
    projection: OutputProjection | None,
) -> Iterator[ValidityCheck]:
    """Detect training on the non-members, or on other records, by comparison with the proxies."""
    errors = compare_with_baselines(signals, dataset.is_non_member)
    measured = (
        f"the model's relative error on the non-members is {errors.target_error:.2f}, against "
        f"{errors.best_baseline_error:.2f} for the best model that never saw them"
    )
    if (
        errors.target_error < MIN_NON_MEMBER_ERROR_RATIO * errors.best_baseline_error
        and -errors.excess_error > MIN_TRAINING_SET_Z_SCORE * errors.standard_error
    ):
        yield fail_training_set(
            f"{measured}, as if it had been trained on them",
            f"{TRAINING_SET_PROXY_REMEDY} Or pass an equally accurate model that saw none of the "
            "records as --reference.",
        )
        return
    yield ValidityCheck.create_passed(
        ValidityCheckId.TRAINING_SET,
        measured,
        "the model that answered is the one that was trained on the members, and got their "
        "features as in training",
    )

    # A model that has fitted noise fits the records with that noise better than others.
    generalization_gap = errors.excess_error - member_errors.excess_error
    gap_error = np.hypot(errors.standard_error, member_errors.standard_error)
    if projection is None or generalization_gap > MIN_TRAINING_SET_Z_SCORE * gap_error:
        return
    irregularity = measure_irregularity(signals, projection)
    is_underfit = member_errors.target_error > member_errors.worst_baseline_error
    if irregularity > (MAX_UNDERFIT_IRREGULARITY if is_underfit else MAX_IRREGULARITY):
        yield fail_training_set(
            f"the outputs are irregular ({irregularity:.0%} of their variance is unexplained) but "
            "fit the members no better than the non-members, as if it had learned other records",
            TRAINING_SET_PROXY_REMEDY,
        )


def _is_randomized(inputs: ClassifierAuditInputs, seed: int) -> bool:
    """Return whether the same batch gets different outputs when it is queried twice."""
    indices = select_repeat_indices(len(inputs.dataset), seed + 1)
    rows = select_rows(inputs.dataset.records.features, indices)
    try:
        repeated_values = _normalize_outputs(_query_uncached(inputs, rows))
        if compare_outputs(_get_recorded_values(inputs, indices), repeated_values).all():
            return False
        # Outputs that depend on the batch differ as well, but repeat for the same batch.
        third_values = _normalize_outputs(_query_uncached(inputs, rows))
        return not compare_outputs(repeated_values, third_values).all()
    except Exception:  # `check_classifier_stability` gets the same error, and reports it.
        return False


def _query_singly(
    inputs: ClassifierAuditInputs, indices: np.ndarray, repeat_count: int
) -> np.ndarray:
    """Return the mean output of `repeat_count` single-row queries for each of `indices`."""

    def query_row(index: int, copy_count: int = 1) -> Predictions:
        rows = select_rows(inputs.dataset.records.features, np.full(copy_count, index))
        return _query_uncached(inputs, rows)

    def query_average(index: int) -> np.ndarray:
        try:
            samples = [query_row(index) for _ in range(repeat_count)]
        except ValueError, IndexError:  # A squeeze() drops the row axis of a single row.
            samples = [query_row(index, 2) for _ in range(repeat_count)]
        if repeat_count > 1:
            average = np.mean([sample.values for sample in samples], axis=0)
            samples = [replace(samples[0], values=average)]
        return _normalize_outputs(samples[0])[0]

    return np.array([*map(query_average, indices)])


def _query_uncached(inputs: ClassifierAuditInputs, features: Features) -> Predictions:
    assert inputs.target is not None
    if isinstance(inputs.model, CachedTarget):
        inputs.target.query_count += count_rows(features)
        predictions = inputs.model.query_uncached(features)
    else:
        predictions = inputs.target.answer(features)
    return replace(predictions, values=predictions.values.reshape(count_rows(features), -1))


def _get_recorded_values(inputs: ClassifierAuditInputs, indices: np.ndarray) -> np.ndarray:
    values = inputs.predictions.values[indices].reshape(len(indices), -1)
    return _normalize_outputs(replace(inputs.predictions, values=values))


def _normalize_outputs(predictions: Predictions) -> np.ndarray:
    """Return logits as probabilities: an estimator gives either, by whether a batch saturates."""
    if predictions.kind == "logits" and predictions.values.shape[1] > 1:
        return softmax(predictions.values, axis=1)
    return predictions.values


def _get_majority_labels(samples: list[np.ndarray]) -> np.ndarray:
    codes, labels = pd.factorize(np.hstack(samples).ravel())
    codes = codes.reshape(-1, len(samples))
    vote_counts = np.sum(codes[:, :, None] == codes[:, None, :], axis=2)
    return labels[codes[np.arange(len(codes)), vote_counts.argmax(axis=1)]]
