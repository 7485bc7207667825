"""How well a classifier or regressor fits the records, and the `model-fit` check on that."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge

from leakmeter.core.result import ValidityCheck, ValidityCheckId, fail_model_fit
from leakmeter.membership.classifier.inputs import ClassifierAuditInputs
from leakmeter.membership.classifier.signals import Signals
from leakmeter.membership.result import TargetModelSummary
from leakmeter.membership.validity import has_better_member_fit
from leakmeter.models.classifier.task import PredictionTask
from leakmeter.models.training import ReferenceModelOutputs
from leakmeter.stats.roc import RocCurve, compute_effective_sample_size
from leakmeter.stats.significance import compute_auc_p_value

MAX_PROJECTED_LOG_ODDS = 10
MAX_SURROGATE_ROWS = 6000
MIN_CONSTANT_Z_SCORE = 3.0
MAX_MEMBER_ERROR_RATIO = 1.2
"""How far the error on members may exceed that of baselines that never saw them."""
MAX_RESIDUAL_BIAS = 0.1
"""The largest mean residual on members, in standard deviations of the label."""
MAX_OUTPUT_ERROR_RATIO = 1.1
"""The largest squared error of one of several outputs, as a multiple of its variance."""
MIN_RESIDUAL_STANDARD_ERROR = 0.01
MARGIN_SCALES = (1, 1.5, 2, 2.5, 3)
"""Outputs that are not probabilities may be an SVM's margins, which are scaled-down logits."""

MODEL_FIT_REMEDY = (
    "Check --label, the order of the classes in the model's output, and that the columns and "
    "labels have the order, units and scaling that training used."
)
MODEL_FIT_PROXY_REMEDY = (
    f"{MODEL_FIT_REMEDY} If they do, pass --train, so that the model is compared with its copies."
)


@dataclass(frozen=True)
class OutputProjection:
    """The model's outputs as one number per record that does not depend on the record's label.

    Attributes:
        scores: A regressor's prediction, or the log-odds between the two most frequent classes.
        labels: The true value, or 1 for the most frequent class and 0 for the others.
        is_labeled: True for the records of those two classes; for a regressor, for all.
    """

    scores: np.ndarray
    labels: np.ndarray
    is_labeled: np.ndarray
    are_log_odds: bool

    def predict(self, scores: np.ndarray) -> np.ndarray:
        """Convert `scores` to the scale of `labels`."""
        return expit(scores) if self.are_log_odds else scores


@dataclass(frozen=True)
class ErrorComparison:
    """The relative errors of the audited model and of baselines that never saw the records.

    For every task, a relative error is 0 for perfect predictions and 1 for a constant.

    Attributes:
        constant_z_score: The z-score of the audited model's improvement over a constant.
        standard_error: The standard error of `excess_error`.
    """

    target_error: float
    best_baseline_error: float
    worst_baseline_error: float
    constant_z_score: float
    standard_error: float

    @property
    def excess_error(self) -> float:
        """The audited model's error minus the best baseline's."""
        return self.target_error - self.best_baseline_error


def describe_classifier(inputs: ClassifierAuditInputs, signals: Signals) -> TargetModelSummary:
    """Return the model's type, and its accuracy or mean absolute error on each set."""
    dataset, task = inputs.dataset, signals.task
    if task.classes is None:
        metric_values = np.abs(task.compute_residuals(signals.predictions)).mean(axis=1)
    else:
        metric_values = signals.outputs["correct"]
    on_members, on_non_members = (
        metric_values[mask].mean() if mask.any() else None
        for mask in (dataset.is_member, dataset.is_non_member)
    )
    return TargetModelSummary(
        description=inputs.description,
        gives="probabilities" if task.output_kind == "logits" else task.output_kind,
        metric="mean absolute error" if task.classes is None else "accuracy",
        on_members=on_members,
        on_non_members=on_non_members,
        fits_members_better=has_better_member_fit(dataset, signals.phi),
        queries=inputs.target.query_count if inputs.target else 0,
    )


def outperforms_control_models(signals: Signals, is_non_member: np.ndarray) -> bool:
    """Return whether the model's error on non-members is far below every control model's."""
    if signals.features is None:
        return False

    def compute_errors(outputs: dict[str, np.ndarray]) -> np.ndarray:
        return 1.0 - outputs["correct"] if "correct" in outputs else -outputs["phi"]

    references = signals.references or signals.proxies
    control_errors = [compute_errors(_average_unseen_outputs(references))]
    if signals.external_reference_outputs is not None:
        control_errors.append(compute_errors(signals.external_reference_outputs))
    best_errors = min((errors[is_non_member] for errors in control_errors), key=np.mean)
    gains = best_errors - compute_errors(signals.outputs)[is_non_member]
    return bool(gains.mean() > max(0.1 * best_errors.mean(), 3 * gains.std() / np.sqrt(len(gains))))


def project_outputs(signals: Signals) -> OutputProjection | None:
    """Return the audited model's projection, or None if it gives only labels or has one class."""
    task = signals.task
    if task.classes is None:
        labels = np.mean(task.y_true * task.output_weights, axis=1)
        is_labeled = np.ones(len(labels), dtype=bool)
        return OutputProjection(labels + signals.outputs["error"], labels, is_labeled, False)
    class_sizes = np.bincount(task.y_true)
    if task.output_kind == "labels" or np.count_nonzero(class_sizes) < 2:
        return None
    common_classes = np.argsort(-class_sizes, kind="stable")[:2]
    if len(task.classes) == 2:
        signs = np.where(task.y_true == common_classes[0], 1, -1)
        scores = (signs * signals.phi).clip(-MAX_PROJECTED_LOG_ODDS, MAX_PROJECTED_LOG_ODDS)
    else:
        first_log_p, second_log_p = (
            replace(task, y_true=np.full(len(signals), class_index))
            .compute_signals(signals.predictions)["log_p"]
            .clip(-MAX_PROJECTED_LOG_ODDS)
            for class_index in common_classes
        )
        scores = first_log_p - second_log_p
    labels = (task.y_true == common_classes[0]) * 1.0
    return OutputProjection(scores.round(9), labels, np.isin(task.y_true, common_classes), True)


def measure_irregularity(signals: Signals, projection: OutputProjection) -> float:
    """Return how much of the model's output a small surrogate model cannot reproduce.

    Returns:
        The surrogate's held-out squared error, as a fraction of the larger of the variance of the
        predictions and their own squared error.
    """
    features = signals.encoded.dense[:MAX_SURROGATE_ROWS]
    row_count = len(features)
    scores = projection.scores[:row_count]
    is_train = np.arange(row_count) % 4 > 0
    linear_scores = Ridge(0.1).fit(features[is_train], scores[is_train]).predict(features)
    features = np.column_stack([features, linear_scores])
    booster = HistGradientBoostingRegressor(
        max_iter=40,
        learning_rate=0.25,
        max_leaf_nodes=16,
        min_samples_leaf=5,
        early_stopping=False,
        random_state=signals.seed,
    )
    boosted_scores = booster.fit(features[is_train], scores[is_train]).predict(features)
    predictions = projection.predict(projection.scores)
    surrogate_error = min(
        np.mean((projection.predict(surrogate_scores) - predictions[:row_count])[~is_train] ** 2)
        for surrogate_scores in (linear_scores, boosted_scores)
    )
    model_error = np.mean((predictions - projection.labels)[projection.is_labeled] ** 2)
    return float(surrogate_error / max(predictions.var(), model_error, 1e-30))


def compare_with_baselines(signals: Signals, mask: np.ndarray) -> ErrorComparison:
    """Compare relative errors where `mask` is True. Without features the baseline is a constant."""
    task = signals.task
    units = None if signals.units is None else signals.units[mask]
    target_errors = compute_relative_errors(task, signals.outputs, mask)
    constant_errors = compute_relative_errors(task, None, mask)
    baseline_errors = sorted(
        [compute_relative_errors(task, outputs, mask) for outputs in _get_baselines(signals)]
        or [constant_errors],
        key=np.mean,
    )
    gains = constant_errors - target_errors
    return ErrorComparison(
        target_error=target_errors.mean(),
        best_baseline_error=baseline_errors[0].mean(),
        worst_baseline_error=baseline_errors[-1].mean(),
        constant_z_score=gains.mean() / _estimate_standard_error(gains, units),
        standard_error=_estimate_standard_error(target_errors - baseline_errors[0], units),
    )


def compute_relative_errors(
    task: PredictionTask, outputs: dict[str, np.ndarray] | None, mask: np.ndarray
) -> np.ndarray:
    """Return the error of `outputs`, or for None of a constant, on each record in `mask`.

    The mean is 1 - R^2 for a regressor, 2 (1 - AUC) for two classes with graded outputs, and
    otherwise the balanced error rate over that of guessing. Class weights change it little.
    """
    y_true = task.y_true[mask]
    if task.classes is None:
        deviations = (y_true - y_true.mean(axis=0)) * task.output_weights
        constant_errors = np.abs(deviations).mean(axis=1) ** 2
        errors = (
            constant_errors if outputs is None else (outputs["phi"][mask] * task.error_scale) ** 2
        )
        return errors / (constant_errors.mean() or 1.0)
    class_sizes = np.bincount(y_true)
    class_count = np.count_nonzero(class_sizes)
    if class_count < 2:  # A balanced error rate is undefined for one class, so use the plain one.
        return np.ones(len(y_true)) - (0 if outputs is None else outputs["correct"][mask])
    guessing_error = 1 - 1 / class_count
    if outputs is None:
        errors = np.full(len(y_true), guessing_error)
    elif len(task.classes) == 2 and task.output_kind != "labels":
        phi = outputs["phi"][mask]
        errors = _compute_pair_errors(np.where(y_true == 1, phi, -phi), y_true == 1)
    else:
        errors = 1.0 - outputs["correct"][mask]
    return errors / guessing_error * len(y_true) / class_count / class_sizes[y_true]


def check_classifier_fit(
    signals: Signals,
    is_member: np.ndarray,
    errors: ErrorComparison,
    projection: OutputProjection | None,
) -> ValidityCheck:
    """Check that the model predicts its members as a model that was fitted on them would.

    Args:
        signals: The audited model's outputs, with its references or proxies.
        is_member: True for the members.
        errors: The errors on the members.
        projection: The graded outputs, if the model has any.
    """
    error_text = (
        f"the model's error on the members is {errors.target_error:.2f} of a constant prediction's"
    )
    if errors.constant_z_score < MIN_CONSTANT_Z_SCORE and not _has_significant_auc(
        projection, is_member
    ):
        return fail_model_fit(
            f"{error_text}, so it does not clearly predict them", MODEL_FIT_REMEDY
        )
    if misfit_indices := _find_misfit_outputs(signals, is_member):
        return fail_model_fit(
            f"a constant predicts the members' label {misfit_indices[0]} far better",
            MODEL_FIT_REMEDY,
        )
    if signals.features is None:
        return ValidityCheck.create_passed(ValidityCheckId.MODEL_FIT, error_text)

    has_references = signals.references is not None
    error_text += (
        f", against {errors.best_baseline_error:.2f} for "
        f"{'copies' if has_references else 'generic models'} that never saw them"
    )
    baseline_error = min(errors.worst_baseline_error, 2 * errors.best_baseline_error)
    error_ratio = (errors.target_error - 2 * errors.standard_error) / max(baseline_error, 1e-3)
    if has_references or projection is None:
        if error_ratio > MAX_MEMBER_ERROR_RATIO:
            return fail_model_fit(
                error_text, MODEL_FIT_REMEDY if has_references else MODEL_FIT_PROXY_REMEDY
            )
        return ValidityCheck.create_passed(ValidityCheckId.MODEL_FIT, error_text)

    # Proxies also outperform a shallow tree. But training centers a model's residuals on its
    # members, which misread inputs undo. A weak model must be centered better than by chance.
    biases, covariances = _measure_residual_moments(signals, is_member, projection).T
    chance_error = max(
        MIN_RESIDUAL_STANDARD_ERROR, 1 / np.sqrt(np.sum(is_member & projection.is_labeled))
    )
    if error_ratio > 1:
        is_shrunk = (np.abs(biases) < 0.3 * chance_error) & (covariances < 0)
        is_centered = is_shrunk | (
            np.maximum(np.abs(biases), np.abs(covariances)) < 1.5 * chance_error
        )
    else:
        is_centered = np.abs(biases) < max(MAX_RESIDUAL_BIAS, 3 * chance_error)
    if not is_centered.any():
        return fail_model_fit(
            f"{error_text}, and its predictions are not calibrated on them", MODEL_FIT_PROXY_REMEDY
        )
    return ValidityCheck.create_passed(
        ValidityCheckId.MODEL_FIT, f"{error_text}, and its predictions are calibrated on them"
    )


def _compute_pair_errors(scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Return a value for each record, whose mean in either class is 1 - AUC.

    It is the fraction of the other class that `scores` rank wrongly, with twice its deviation from
    the mean. The two classes' means are one statistic, so their average has no smaller variance.
    """
    curve = RocCurve(scores.round(9), is_positive)  # Rounding error must not break ties by class.
    negatives_above = curve.compute_midpoint_counts(curve.false_positives) / curve.non_member_count
    positives_above = curve.compute_midpoint_counts(curve.true_positives) / curve.member_count
    return 2 * np.where(is_positive, negatives_above, 1 - positives_above) - (1 - curve.auc)


def _estimate_standard_error(values: np.ndarray, units: np.ndarray | None) -> float:
    sample_size: float = len(values)
    if units is not None:
        cluster_ids = np.unique(units, return_inverse=True)[1]
        sample_size = compute_effective_sample_size(values, cluster_ids)
    return max(float(values.std() / np.sqrt(sample_size)), 1e-9)


def _get_baselines(signals: Signals) -> list[dict[str, np.ndarray]]:
    """Return out-of-sample outputs of the references, or else of the proxies and their ensemble."""
    other_models = (
        [] if signals.external_reference_outputs is None else [signals.external_reference_outputs]
    )
    if signals.references is not None:
        return [_average_unseen_outputs(signals.references), *other_models]
    if signals.features is None:
        return []
    proxies = [*map(_average_unseen_outputs, signals.proxy_candidates.values())]
    ensemble = {name: np.mean([proxy[name] for proxy in proxies], axis=0) for name in proxies[0]}
    if "correct" in ensemble:
        ensemble["correct"] = ensemble["correct"] >= 0.5
    elif signals.task.y_true.shape[1] == 1:
        ensemble["phi"] = -np.abs(ensemble["error"]) / signals.task.error_scale
    return [*proxies, ensemble, *other_models]


def _average_unseen_outputs(references: ReferenceModelOutputs) -> dict[str, np.ndarray]:
    """Return each record's mean signals over the models that were not trained on it."""
    names = references.outputs.keys() & {"phi", "correct", "error"}
    return {name: references.get_out_signal(name).mean(axis=0) for name in names}


def _find_misfit_outputs(signals: Signals, is_member: np.ndarray) -> list[int]:
    """Return the indices of a regressor's outputs that are misread, which the others would mask."""
    task = signals.task
    if task.classes is not None or task.y_true.shape[1] == 1 or task.is_multi_label:
        return []
    variances = task.y_true[is_member].var(axis=0)
    squared_errors = np.mean(task.compute_residuals(signals.predictions)[is_member] ** 2, axis=0)
    is_misfit = (squared_errors > MAX_OUTPUT_ERROR_RATIO * variances) & (variances > 0)
    return np.flatnonzero(is_misfit).tolist()


def _has_significant_auc(projection: OutputProjection | None, is_member: np.ndarray) -> bool:
    """Return whether the scores separate two classes, as they may if one is always predicted."""
    if projection is None or not projection.are_log_odds:
        return False
    mask = is_member & projection.is_labeled
    is_first_class = projection.labels[mask] == 1
    if is_first_class.all() or not is_first_class.any():
        return False
    return compute_auc_p_value(RocCurve(projection.scores[mask], is_first_class)) < 0.001


def _measure_residual_moments(
    signals: Signals, is_member: np.ndarray, projection: OutputProjection
) -> np.ndarray:
    """Return the members' mean residual, and its covariance with the standardized score.

    Both are in standard deviations of the label. There is a row for each loss that training may
    have minimized, the plain one first: with balanced class weights, on margins, or absolute.
    """
    mask = is_member & projection.is_labeled
    labels, scores = projection.labels[mask], projection.scores[mask]
    if not labels.std():
        return np.zeros((1, 2))

    def compute_moments(residuals: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        covariance = np.cov([residuals, scores, labels], aweights=weights)
        covariance_with_score = covariance[0, 1] / (np.sqrt(covariance[1, 1]) or 1.0)
        moments = [np.average(residuals, weights=weights), covariance_with_score]
        return moments / np.sqrt(covariance[2, 2])

    if not projection.are_log_odds:
        residuals = scores - labels
        signs = np.sign(residuals) * labels.std()
        return np.array([compute_moments(residuals), compute_moments(signs)])
    balanced_weights = 1 / np.where(labels == 1, labels.mean(), 1 - labels.mean())
    return np.array(
        [
            compute_moments(projection.predict(scale * scores) - labels, weights)
            for scale in (MARGIN_SCALES if signals.task.output_kind != "probabilities" else (1,))
            for weights in (None, balanced_weights)
        ]
    )
