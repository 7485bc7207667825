"""Inferring a model's prediction task, and computing per-record signals from its predictions.

Every task has the signal `phi`: log p - log (1 - p) for the true class, or minus the scaled
absolute residual. Regressors add `error`. Classifiers add `correct`, and those that return more
than a label add `log_p`, `confidence`, `entropy` and `modified_entropy`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, log_expit, log_softmax, logsumexp

from leakmeter.data.dataset import MAX_CHUNK_CELL_COUNT
from leakmeter.data.normalization import encode_known_values
from leakmeter.errors import InputError, format_name_list, format_redacted_cells
from leakmeter.models.base import PredictionKind, Predictions
from leakmeter.models.classifier.function import is_output_too_wide

MIN_FINITE_LOG_PROBABILITY = float(np.log(np.finfo(float).tiny))

MAX_TASK_CLASSES = 50_000


def compute_log_probabilities(
    values: np.ndarray, kind: PredictionKind, class_count: int
) -> np.ndarray:
    """Return one column of log-probabilities per class, also for a single-column binary model."""
    values = values.astype(float)
    if class_count == 1:
        return np.zeros((len(values), 1))
    if kind != "probabilities":
        if values.shape[1] == 1:
            return log_expit(np.hstack([-values, values]))
        return log_softmax(values.clip(-1e300, 1e300), axis=1)
    values = np.hstack([1 - values, values]) if values.shape[1] == 1 else values
    values = values / 100 if values.sum(axis=1).min() > 50 else values
    with np.errstate(divide="ignore"):
        return np.log(values.clip(0, 1))


def compute_label_signals(is_correct: np.ndarray) -> dict[str, np.ndarray]:
    """Return the signals of a label-only model."""
    return {"phi": np.where(is_correct, 1.0, -1.0), "correct": is_correct}


def compute_probability_signals(log_probs: np.ndarray, y_true: np.ndarray) -> dict[str, np.ndarray]:
    """Return all classifier signals, from `log_probs` and each record's true column in `y_true`."""
    true_cells: Any = np.arange(len(y_true)), y_true
    log_p = log_probs[true_cells]
    other_log_probs = log_probs.copy()
    other_log_probs[true_cells] = -np.inf
    log_rest = (
        other_log_probs.max(axis=1)
        if log_probs.shape[1] == 2
        else logsumexp(other_log_probs, axis=1)
    )
    probabilities = np.exp(log_probs)
    floored = log_probs.clip(MIN_FINITE_LOG_PROBABILITY)
    with np.errstate(divide="ignore", invalid="ignore"):
        other_class_terms = np.exp(other_log_probs) * np.log1p(-np.exp(other_log_probs)).clip(
            MIN_FINITE_LOG_PROBABILITY
        )
        phi = np.where(np.isneginf(log_p), -np.inf, log_p - log_rest)
    return {
        "phi": phi,
        "log_p": floored[true_cells],
        "correct": log_probs.argmax(axis=1) == y_true,
        "confidence": probabilities.max(axis=1),
        "entropy": -(probabilities * floored).sum(axis=1),
        "modified_entropy": -np.exp(log_rest) * floored[true_cells] - other_class_terms.sum(axis=1),
    }


def compute_phi_limit(phi: np.ndarray) -> float:
    """Return the |phi| for a probability of exactly 0 or 1: log 2 above the largest finite one.

    For a forest of 100 trees that corresponds to half a vote. An infinite or very large value would
    dominate every mean and variance that includes it.
    """
    return float(max(np.abs(phi[np.isfinite(phi)]).max(initial=0) + np.log(2), np.log(200)))


@dataclass(frozen=True)
class PredictionTask:
    """What the target predicts, and the ground truth of the records.

    Attributes:
        output_kind: The kind of output that the target returns.
        y_true: Each record's index in `classes`, or for a regressor its true values.
        classes: The model's classes, then any that only the records have. None for a regressor.
        model_class_count: The number of leading `classes` that the model knows.
        error_scale: The target regressor's mean absolute error.
        output_weights: For each output of a regressor, `error_scale` divided by that output's mean
            absolute error.
    """

    output_kind: PredictionKind
    y_true: np.ndarray
    classes: np.ndarray | None = None
    model_class_count: int = 0
    error_scale: float = 1.0
    output_weights: np.ndarray | float = 1.0

    @property
    def strata(self) -> np.ndarray:
        """Each record's class index, or 0 for a regressor."""
        return np.zeros(len(self.y_true), dtype=int) if self.classes is None else self.y_true

    @property
    def is_multi_label(self) -> bool:
        """Whether there are several outputs, and every true value is 0 or 1."""
        return self.classes is None and _is_multi_label(self.y_true)

    def compute_log_probability(self, phi: np.ndarray) -> np.ndarray:
        """Return log p. A regressor's p is its residual's Laplace likelihood, 1 at zero error."""
        return phi if self.classes is None else log_expit(phi)

    def compute_residuals(
        self, predictions: Predictions, row_slice: slice = slice(None)
    ) -> np.ndarray:
        """Return a regressor's `predictions` minus the true values, with one column per output."""
        y_true = self.y_true[row_slice]
        values = validate_predictions(predictions.values, len(y_true))
        return _to_regression_values(values, self.y_true).reshape(y_true.shape) - y_true

    def compute_signals(
        self, predictions: Predictions, row_slice: slice = slice(None)
    ) -> dict[str, np.ndarray]:
        """Compute per-record signals from the predictions of the target or of a reference model.

        Args:
            predictions: A model's output for the records in `row_slice`.
            row_slice: The rows of `y_true` that were queried.

        Returns:
            The signals by name. If the target returns only labels, so do the signals of any model.

        Raises:
            InputError: If `predictions` has the wrong shape or has missing values.
        """
        if self.classes is None:
            errors = self.compute_residuals(predictions, row_slice) * self.output_weights
            return {
                "phi": -np.abs(errors).mean(axis=1) / self.error_scale,
                "error": errors.mean(axis=1),
            }

        y_true = self.y_true[row_slice]
        values = validate_predictions(predictions.values, len(y_true))
        model_classes = (
            self.classes[: self.model_class_count]
            if predictions.classes is None
            else predictions.classes
        )
        names = np.array(predictions.column_names)
        if len(names) > 1 and min(encode_known_values(names, self.classes)) >= 0:
            model_classes = names
        kind = predictions.kind or _infer_kind(values, model_classes)
        if kind == "labels":
            return compute_label_signals(encode_known_values(values[:, 0], self.classes) == y_true)
        if max(values.shape[1], 2) != len(model_classes) and len(model_classes) > 1:
            raise InputError(
                f"A model returned {values.shape[1]} outputs for the {len(model_classes)} classes "
                f"{format_name_list(model_classes)}. It must return one for each class, even if "
                "its training records lack a class.",
                code="output-class-mismatch",
            )
        columns = encode_known_values(model_classes, self.classes)
        chunk_row_count = max(1, MAX_CHUNK_CELL_COUNT // len(self.classes))
        chunk_signals = []
        for start in range(0, len(y_true), chunk_row_count):
            rows = slice(start, start + chunk_row_count)
            log_probs = np.full((len(y_true[rows]), len(self.classes)), -np.inf)
            log_probs[:, columns] = compute_log_probabilities(
                values[rows], kind, len(model_classes)
            )
            chunk_signals.append(compute_probability_signals(log_probs, y_true[rows]))
        outputs = {
            name: np.concatenate([signals[name] for signals in chunk_signals])
            for name in chunk_signals[0]
        }
        return (
            compute_label_signals(outputs["correct"]) if self.output_kind == "labels" else outputs
        )


def infer_task(
    predictions: Predictions,
    labels: np.ndarray,
    is_member: np.ndarray,
    is_regression: bool | None,
    all_labels: np.ndarray | None = None,
) -> PredictionTask:
    """Infer the prediction task from the target's predictions and the true labels.

    Args:
        predictions: The target's output for the records.
        labels: The true labels of those records.
        is_member: Whether each record was in the training set.
        is_regression: Whether the target is a regressor, or None to infer it.
        all_labels: The labels of the whole input, if the records are a sample of it.

    Returns:
        The task.

    Raises:
        InputError: If the predictions do not fit the labels.
    """
    values = validate_predictions(predictions.values, len(labels))
    all_labels = labels if all_labels is None else all_labels
    if labels.ndim > 1 and _is_one_hot(all_labels) and not is_regression:
        labels, all_labels = labels.argmax(axis=1), all_labels.argmax(axis=1)
        predictions = Predictions(values, predictions.kind)
    if is_regression is None:
        is_regression = (
            labels.ndim == 1 and not predictions.kind and _is_regression(values, all_labels)
        )
    if labels.ndim > 1 or is_regression:
        y_true = labels.astype(float).reshape(len(labels), -1)
        if values.shape != y_true.shape:
            raise InputError(
                f"The model predicts {values.shape[1]} values for a record, but there are "
                f"{y_true.shape[1]} label columns. Name them all, as in --label a,b.",
                code="label-column-mismatch",
            )
        return _create_regression_task(
            np.abs(_to_regression_values(values, y_true) - y_true), y_true
        )

    unique_labels = np.sort(pd.unique(all_labels))
    if len(unique_labels) > MAX_TASK_CLASSES:
        raise InputError(
            f"There are over {MAX_TASK_CLASSES:,} distinct labels. Check --label.",
            code="too-many-classes",
        )
    kind = predictions.kind or _infer_kind(values, unique_labels)
    model_classes = predictions.classes
    if model_classes is None:
        model_classes = (
            unique_labels
            if kind == "labels"
            else _infer_classes(unique_labels, labels[is_member], values)
        )
    model_class_index = pd.Index(model_classes, dtype=object)
    classes = model_class_index.append(
        pd.Index(unique_labels, dtype=object).difference(model_class_index, sort=False)
    )
    if kind == "labels" and (encode_known_values(values[:, 0], classes) < 0).mean() > 0.5:
        raise InputError(
            f"The model predicts {format_redacted_cells(values[:, 0])}, but the labels are "
            f"{format_redacted_cells(labels)}. Give the labels as the model was trained on them.",
            code="label-mismatch",
        )
    y_true = classes.get_indexer(labels.astype(object))
    return PredictionTask(kind, y_true, classes.to_numpy(), len(model_classes))


def validate_predictions(values: np.ndarray, row_count: int) -> np.ndarray:
    """Return `values` as a matrix of `row_count` rows.

    Raises:
        InputError: If `values` has another shape, or has missing values.
    """
    if len(values) != row_count or values.ndim > 2:
        raise InputError(
            f"For {row_count:,} records the model returned shape {values.shape}. It must return "
            "one row of probabilities or logits, or one label or value, for each record.",
            code="invalid-output-shape",
        )
    values = values.reshape(row_count, -1)
    if (is_missing := pd.isna(values).any(axis=1)).any():
        raise InputError(
            f"The model's output is missing or NaN for {is_missing.sum():,} records. Check them "
            "for missing values, and check that training converged.",
            code="missing-output",
        )
    return values


def are_probabilities(values: np.ndarray) -> bool:
    """Return whether all `values` lie between 0 and 1, or each row consists of percentages."""
    is_in_unit_interval = values.min() > -1e-5 and values.max() < 1 + 1e-5
    return bool(
        is_in_unit_interval or (values.min() >= 0 and np.allclose(values.sum(axis=1), 100, atol=2))
    )


def _create_regression_task(absolute_errors: np.ndarray, y_true: np.ndarray) -> PredictionTask:
    """Weight the outputs equally, since one in large units would mask leakage in the others."""
    scale = absolute_errors.mean() or 1.0
    if y_true.shape[1] == 1 or _is_multi_label(y_true):
        return PredictionTask("values", y_true, error_scale=scale)
    # The floor keeps an output that is predicted exactly from magnifying rounding error.
    output_scales = np.maximum(absolute_errors.mean(axis=0), 1e-3 * y_true.std(axis=0))
    weights = scale / np.where(y_true.std(axis=0) > 0, output_scales, np.inf)
    return PredictionTask("values", y_true, error_scale=scale, output_weights=weights)


def _is_one_hot(labels: np.ndarray) -> bool:
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all())


def _is_regression(values: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether there is one numeric output per record, and the labels are not classes."""
    if values.shape[1] > 1 or labels.dtype.kind not in "iuf" or values.dtype.kind not in "iuf":
        return False
    return len(np.unique(labels)) > 2 and bool((labels % 1).any() or (values % 1).any())


def _is_multi_label(y_true: np.ndarray) -> bool:
    return y_true.shape[1] > 1 and bool(np.isin(y_true, (0, 1)).all())


def _to_regression_values(values: np.ndarray, y_true: np.ndarray) -> np.ndarray:
    values = values.astype(float)
    are_multi_label_logits = _is_multi_label(y_true) and values.min() < 0
    return expit(values) if are_multi_label_logits else values


def _infer_kind(values: np.ndarray, classes: np.ndarray) -> PredictionKind:
    if values.shape[1] == 1 and (
        values.dtype.kind != "f"
        or np.isin(values, classes).all()
        or (len(classes) > 2 and not (values % 1).any())
    ):
        return "labels"
    return "probabilities" if are_probabilities(values.astype(float)) else "logits"


def _infer_classes(
    unique_labels: np.ndarray, member_labels: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Return the sorted labels, or else the column indices, for a model that names no classes."""
    class_count = max(values.shape[1], 2)
    for labels in (unique_labels, np.unique(member_labels)):
        if len(labels) == class_count:
            return labels
    if unique_labels.dtype.kind in "iuf" and np.isin(unique_labels, np.arange(class_count)).all():
        if is_output_too_wide(values, unique_labels):
            raise InputError(
                f"The model's output has shape {values.shape}, but the records have only "
                f"{len(unique_labels)} classes, and most rows peak in another column. If the "
                "output is an embedding, give the model with its classification head.",
                code="output-too-wide",
            )
        return np.arange(class_count)
    raise InputError(
        f"The model has outputs for {class_count} classes, but the records have the "
        f"{len(unique_labels)} labels {format_redacted_cells(member_labels)}. Number the labels "
        "from 0, in the order of the model's outputs.",
        code="unknown-class-order",
    )
