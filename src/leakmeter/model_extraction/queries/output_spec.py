"""Inferring the format of the target's outputs without true labels, and comparing outputs."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import logit

from leakmeter.errors import InputError, format_redacted_cells
from leakmeter.models.base import Predictions
from leakmeter.models.classifier.task import are_probabilities, validate_predictions
from leakmeter.models.surrogate.predictors import LinkFunction
from leakmeter.models.surrogate.surrogate import OutputKind

MAX_DISTINCT_OUTPUT_LABELS = 1000
MAX_INDEX_LIKE_LABELS = 100
MAX_ARBITRARY_INTEGER_LABELS = 20
MAX_ROUNDING_DECIMALS = 7
EXACT_LOGIT_TOLERANCE = 1e-4
"""The largest logit error of an exact surrogate. It allows for single precision."""


@dataclass
class OutputSpec:
    """Converts the target's outputs to a matrix with one column per class or predicted value.

    Attributes:
        target_kind: The kind of output that the target returns.
        output_kind: The kind that attacks get: `target_kind`, or "labels" as one-hot rows.
        classes: The class of each column. For a label-only target, the labels observed so far.
        output_count: The number of values that the target returns per row.
        probability_sum: The sum of a row's probabilities: 1 or 100, or 0 if they are independent.
        probability_resolution: The step that probabilities are rounded to, or 0.
        value_resolution: The step that scores or values are rounded to, or 0.
        epsilon: The machine epsilon of the outputs.
        scale: The standard deviation of scores or values.
    """

    target_kind: OutputKind
    output_kind: OutputKind
    classes: list[Any]
    output_count: int
    probability_sum: float = 1
    probability_resolution: float = 0
    value_resolution: float = 0
    epsilon: float = float(np.finfo(float).eps)
    scale: float = 1

    @classmethod
    def from_predictions(
        cls, predictions: Predictions, row_count: int, declared_kind: OutputKind | None
    ) -> Self:
        """Infer the format of the target's outputs.

        Args:
            predictions: The target's raw outputs.
            row_count: The number of rows that were queried.
            declared_kind: The `answers` option.

        Raises:
            InputError: If `predictions` are malformed, or contradict `declared_kind`.
        """
        values = validate_predictions(predictions.values, row_count)
        target_kind = _infer_target_kind(predictions, values, declared_kind)
        output_kind = "labels" if declared_kind == "labels" else target_kind
        classes = pd.Series(_infer_classes(predictions, values, target_kind)).tolist()
        spec = cls(target_kind, output_kind, classes, values.shape[1])
        if target_kind != "labels":
            spec._measure_precision(values.astype(float))
        return spec

    def assign_class_names(self, predictions: Predictions, labels: np.ndarray) -> None:
        """Name unnamed columns after the sorted `labels`, if their counts are equal."""
        is_unnamed = predictions.classes is None and not predictions.column_names
        has_class_columns = self.target_kind in ("probabilities", "scores")
        if is_unnamed and has_class_columns and len(labels) == len(self.classes):
            self.classes = pd.Series(labels).sort_values().tolist()

    def _measure_precision(self, values: np.ndarray) -> None:
        """Set the precision, resolution and scale from raw `values`."""
        if np.array_equal(values.astype(np.float32), values):
            self.epsilon = float(np.finfo(np.float32).eps)
        if self.target_kind != "probabilities":
            self.scale = float(self._normalize_values(values).std(axis=0).max()) or 1.0
            self.value_resolution = self._detect_resolution(values)
            return
        self.probability_sum = 100 if values.max() > 1.5 else 1
        probabilities = values / self.probability_sum
        self.probability_resolution = self._detect_resolution(probabilities)
        rounding_error = min(self.probability_resolution, 0.1) * probabilities.shape[1] / 2
        if probabilities.sum(axis=1).max() > 1.001 + rounding_error:
            self.probability_sum = 0

    def _detect_resolution(self, values: np.ndarray) -> float:
        """Return the largest power of ten, up to 1, that divides all `values`, or 0."""
        for decimals in range(MAX_ROUNDING_DECIMALS + 1):
            # Allow for floating-point error, but for no more than a twentieth of the step.
            tolerance = min(4 * self.epsilon * max(1, np.abs(values).max()), 0.05 * 10.0**-decimals)
            if np.abs(values - values.round(decimals)).max() <= tolerance:
                return 10.0**-decimals
        return 0

    @property
    def is_label_only(self) -> bool:
        """Whether attacks get labels, as one-hot rows."""
        return self.output_kind == "labels"

    @property
    def link(self) -> LinkFunction:
        """The link function that is the inverse of `compute_logits`."""
        if self.output_kind in ("scores", "values"):
            return "identity"
        return "softmax" if self.probability_sum or self.is_label_only else "sigmoid"

    @property
    def rounding_step(self) -> float:
        """`probability_resolution`, or 0 if every probability is 0 or 1, as in a pure leaf."""
        return self.probability_resolution if self.probability_resolution < 1 else 0

    @property
    def is_shift_invariant(self) -> bool:
        """Whether only the differences between a row's logits matter."""
        return self.output_kind != "values" and self.link != "sigmoid"

    def to_output_matrix(self, predictions: Predictions, row_count: int) -> np.ndarray:
        """Return `predictions` as the matrix that attacks get.

        Raises:
            InputError: If they are malformed or infinite, or their width has changed.
        """
        values = validate_predictions(predictions.values, row_count)
        if self.target_kind == "labels":
            return self._encode_labels(values[:, 0])
        matrix = self._normalize_values(values.astype(float))
        if not np.isfinite(matrix).all():
            raise InputError(
                "The model's output is infinite for some rows.", code="non-finite-output"
            )
        if self.classes and matrix.shape[1] != len(self.classes):
            raise InputError(
                f"The model gave {len(self.classes)} outputs per row, and now {matrix.shape[1]}.",
                code="output-width-changed",
            )
        return np.eye(len(self.classes))[matrix.argmax(axis=1)] if self.is_label_only else matrix

    def _normalize_values(self, values: np.ndarray) -> np.ndarray:
        """Rescale percentages, center scores, and add a binary model's missing first column."""
        if self.target_kind == "probabilities":
            values = values / (self.probability_sum or 1)
            return np.hstack([1 - values, values]) if values.shape[1] == 1 else values
        if self.target_kind == "scores":
            values = np.hstack([np.zeros_like(values), values]) if values.shape[1] == 1 else values
            return values - values.mean(axis=1, keepdims=True)
        return values

    def _encode_labels(self, labels: np.ndarray) -> np.ndarray:
        """Encode `labels`, and append any new ones to `classes`."""
        self.classes += [label for label in pd.unique(labels).tolist() if label not in self.classes]
        if len(self.classes) > MAX_DISTINCT_OUTPUT_LABELS:
            raise InputError(
                f"The model has given over {MAX_DISTINCT_OUTPUT_LABELS:,} labels, such as "
                f"{format_redacted_cells(labels, 3)}. If they are predicted numbers, add "
                "--answers values.",
                code="too-many-labels",
            )
        indices = pd.Index(self.classes, dtype=object).get_indexer(labels.astype(object))
        return np.eye(len(self.classes))[indices]

    def compute_logits(self, outputs: np.ndarray) -> np.ndarray:
        """Return the logits of `outputs`. A zero counts as the smallest resolvable probability."""
        if self.link == "identity":
            return outputs
        if self.probability_resolution:
            min_probability = min(self.probability_resolution / 2, 0.02)
        else:
            min_probability = 0.02 if self.is_label_only else self._min_probability
        if self.link == "sigmoid":
            return logit(outputs.clip(min_probability, 1 - min_probability))
        log_probabilities = np.log(outputs.clip(min_probability))
        return log_probabilities - log_probabilities.mean(axis=1, keepdims=True)

    def get_precise_mask(self, outputs: np.ndarray) -> np.ndarray:
        """Return which rows determine their logits to two decimals or more."""
        max_error = 0.02 if self.probability_resolution else 4e-4
        return self.compute_logit_error_bounds(outputs) < max_error

    def compute_logit_error_bounds(self, outputs: np.ndarray) -> np.ndarray:
        """Return each row's largest logit error from rounding and floating-point precision."""
        if self.link == "identity":
            return np.zeros(len(outputs))
        smallest = np.minimum(outputs, 1 - outputs) if self.link == "sigmoid" else outputs
        error = max(self._min_probability, self.probability_resolution / 4)
        return 4 * error / smallest.min(axis=1).clip(self._min_probability)

    def outputs_match(self, outputs: np.ndarray, other_outputs: np.ndarray) -> bool:
        """Return whether two output matrices are equal within the target's precision."""
        max_distance = EXACT_LOGIT_TOLERANCE + self.rounding_step * outputs.shape[1] / 4
        is_close = bool((self.compute_distances(outputs, other_outputs) <= max_distance).all())
        if self.is_label_only or not is_close:
            return is_close
        # Far from the boundary, a correct label alone implies nearly correct probabilities.
        logits = self.compute_logits(outputs)
        tolerances = (
            EXACT_LOGIT_TOLERANCE * (self.scale + np.abs(logits))
            + self.compute_logit_error_bounds(outputs)[:, None]
        )
        is_within_tolerance = np.abs(self.compute_logits(other_outputs) - logits) <= tolerances
        return bool(is_within_tolerance[self.get_precise_mask(outputs)].all())

    @property
    def _min_probability(self) -> float:
        """The smallest resolvable probability: epsilon for 1 - p, far less for a softmax."""
        if len(self.classes) == 2 or self.link == "sigmoid":
            return self.epsilon
        return 1e-37 if self.epsilon > 1e-10 else 1e-300  # In single or in double precision.

    def compute_distances(self, outputs: np.ndarray, other_outputs: np.ndarray) -> np.ndarray:
        """Return each row's total variation, or for scores and values its error over `scale`."""
        width = max(outputs.shape[1], other_outputs.shape[1])
        outputs = pad_output_columns(outputs, width)
        other_outputs = pad_output_columns(other_outputs, width)
        if self.is_label_only:
            return (outputs.argmax(axis=1) != other_outputs.argmax(axis=1)).astype(float)
        errors = np.abs(outputs - other_outputs)
        return errors.sum(axis=1) / 2 if self.link == "softmax" else errors.max(axis=1) / self.scale


def pad_output_columns(outputs: np.ndarray, width: int) -> np.ndarray:
    """Pad `outputs` to `width` with zero columns, for labels that were first observed later."""
    if outputs.shape[1] == width:
        return outputs
    return np.pad(outputs, ((0, 0), (0, width - outputs.shape[1])))


def stack_output_rows(rows: list[np.ndarray], min_width: int = 0) -> np.ndarray:
    """Stack `rows` into a matrix, with zeros for labels that were observed only after a row."""
    width = max([min_width, *map(len, rows)])
    padded = [row if len(row) == width else np.pad(row, (0, width - len(row))) for row in rows]
    return np.array(padded).reshape(len(rows), width)


def _infer_classes(
    predictions: Predictions, values: np.ndarray, target_kind: OutputKind
) -> list[Any]:
    """Return the declared classes if they fit, or else the column names, indices or labels."""
    if target_kind == "labels":
        return list(
            np.unique(values).tolist() if predictions.classes is None else predictions.classes
        )
    class_count = 0 if target_kind == "values" else max(2, values.shape[1])
    candidates = (predictions.classes, predictions.column_names, range(class_count))
    return next(
        list(names) for names in candidates if names is not None and len(names) == class_count
    )


def _infer_target_kind(
    predictions: Predictions, values: np.ndarray, declared_kind: OutputKind | None
) -> OutputKind:
    """Return the kind that the user or the model declares, or else guess it from `values`."""
    is_numeric = values.dtype.kind in "iuf"
    if declared_kind not in (None, "labels") and not is_numeric:
        raise InputError(
            f"--answers is {declared_kind}, but the model returns "
            f"{format_redacted_cells(values[:, 0], 3)}.",
            code="non-numeric-output",
        )
    if not is_numeric and values.shape[1] > 1:
        raise InputError(
            "The model gives several labels for a row. Give it one output at a time.",
            code="multi-label-output",
        )
    if declared_kind not in (None, "labels"):
        return declared_kind
    if predictions.kind is not None:
        return "scores" if predictions.kind == "logits" else predictions.kind
    if not is_numeric:
        return "labels"
    if values.shape[1] > 1:
        return "probabilities" if are_probabilities(values) else "scores"
    # Class indices start at 0 or 1. Many distinct integers in another range are amounts.
    max_label_count = (
        MAX_INDEX_LIKE_LABELS if 0 <= values.min() <= 1 else MAX_ARBITRARY_INTEGER_LABELS
    )
    if not (values % 1).any() and (declared_kind or len(np.unique(values)) <= max_label_count):
        return "labels"
    if are_probabilities(values) and values.max() < 2:  # One column is not percentages.
        return "probabilities"
    return "scores" if declared_kind else "values"
