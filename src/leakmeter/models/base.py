"""The `Target` protocol of classifiers and regressors, and helpers for querying a target."""

import hashlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
import pandas as pd
from scipy.special import logit

from leakmeter.data.dataset import Features, InputSchema, count_rows, iter_row_chunks
from leakmeter.errors import wrap_errors

PredictionKind = Literal["probabilities", "logits", "scores", "labels", "values"]

OUTPUT_RELATIVE_TOLERANCE = 0.03
"""The allowed difference, as a fraction of the standard deviation between rows.

It admits half-precision rounding, which depends on the batch. It is relative because
a model whose outputs vary little can still leak through them.
"""
MIN_COMPARED_PROBABILITY = 1e-6


def is_torch_module(model: Any) -> bool:
    """Return whether `model` is a `torch.nn.Module`, without importing torch."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


@dataclass(frozen=True)
class Predictions:
    """A model's raw output for a batch of records.

    Attributes:
        values: One row per record.
        kind: The meaning of `values`, or None if the model does not declare it. "scores" are
            uncalibrated margins.
        classes: The class of each column, or None if the model does not declare them.
        column_names: The model's names for its output columns, which need not be the classes.
    """

    values: np.ndarray
    kind: PredictionKind | None = None
    classes: np.ndarray | None = None
    column_names: tuple[Any, ...] = ()


@runtime_checkable
class Target(Protocol):
    """A classifier or regressor that can be queried, whether it is local or remote."""

    @property
    def description(self) -> str:
        """A short name for reports, such as "StandardScaler > LogisticRegression"."""

    @property
    def schema(self) -> InputSchema:
        """The input format and the classes, as far as the model declares them."""

    def answer(self, features: Features) -> Predictions:
        """Query the model.

        Args:
            features: A batch of records in the format of `schema`. It must not be modified.

        Returns:
            One row of predictions per record, in the same order.
        """


@runtime_checkable
class MultiOutputTarget(Protocol):
    """A target whose model may return several tensors, of which one is the prediction."""

    def select_output(self, features: Features, labels: np.ndarray) -> None:
        """Select the output that `answer` returns. Later calls have no effect.

        Args:
            features: Records to evaluate the outputs on.
            labels: The true label of each record.

        Raises:
            InputError: If no output has a shape that fits `labels`.
        """


class CountingTarget:
    """A `Target` wrapper that counts the queried records in `query_count`."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.description, self.schema = target.description, target.schema
        self.query_count = 0

    def answer(self, features: Features) -> Predictions:
        self.query_count += count_rows(features)
        return self._target.answer(features)

    def select_output(self, features: Features, labels: np.ndarray) -> None:
        select_target_output(self._target, features, labels)


def select_target_output(target: Target, features: Features, labels: np.ndarray) -> None:
    """Have a `MultiOutputTarget` select the output that predicts `labels`, if none is missing."""
    if isinstance(target, MultiOutputTarget) and not pd.isna(labels).any():
        with wrap_errors(
            "The model cannot make predictions for these records",
            "Check that the records have the format that it was trained on.",
            code="prediction-failed",
            redact=True,
        ):
            target.select_output(features, labels)


def predict_in_chunks(predict: Callable[[Features], Any], features: Features) -> np.ndarray:
    """Call `predict` on a copy of each chunk of rows, since user code may modify its input."""
    return np.concatenate(
        [np.asarray(predict(chunk.copy())) for chunk in iter_row_chunks(features)]
    )


def compare_outputs(first_values: np.ndarray, repeated_values: np.ndarray) -> np.ndarray:
    """Return True for each row whose outputs are equal within `OUTPUT_RELATIVE_TOLERANCE`.

    Labels must be identical. Probabilities are compared as log-odds, as the attacks read them.
    """
    row_count = len(first_values)
    if np.size(first_values) != np.size(repeated_values):
        return np.zeros(row_count, dtype=bool)
    first, repeated = (
        np.reshape(values, (row_count, -1)) for values in (first_values, repeated_values)
    )
    if first.dtype.kind not in "iuf" or repeated.dtype.kind not in "iuf":
        return np.all(first == repeated, axis=1)
    stacked = np.array([first, repeated], dtype=float)
    if stacked.min() >= 0 and stacked.max() <= 1:
        stacked = logit(stacked.clip(MIN_COMPARED_PROBABILITY, 1 - MIN_COMPARED_PROBABILITY))
    first, repeated = np.nan_to_num(stacked, posinf=1e30, neginf=-1e30)
    tolerance = OUTPUT_RELATIVE_TOLERANCE * first.std(axis=0).max()
    return np.isclose(first, repeated, rtol=1e-5, atol=tolerance).all(axis=1)


def hash_predictions(predictions: Predictions) -> str:
    """Return a SHA-256 of `predictions`, which fingerprints any kind of model."""
    hashes = pd.util.hash_array(np.ravel(predictions.values))
    return hashlib.sha256(hashes.tobytes()).hexdigest()
