"""The adapter for prediction functions, and the selection of one of a model's several outputs."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import pandas as pd

from leakmeter.data.dataset import Features, InputSchema, count_rows, select_rows
from leakmeter.errors import InputError, format_name_list
from leakmeter.models.base import Predictions, predict_in_chunks

PREDICTION_OUTPUT_NAMES = ("logits", "logit", "probabilities", "probs", "proba")
OUTPUT_SELECTION_ROW_COUNT = 256
MIN_REGRESSION_CORRELATION = 0.2


def flatten_outputs(output: Any, row_count: int) -> dict[str, Any]:
    """Return the tensors in a nested `output` that have `row_count` rows, by their paths.

    Raises:
        InputError: If there is no such tensor.
    """
    tensors = _collect_tensors(output, "output")
    # `squeeze()` removes the batch axis of a single row.
    batched = {
        path: tensor
        for path, tensor in tensors.items()
        if tuple(tensor.shape[:1]) == (row_count,) or (row_count == 1 and len(tensor.shape) < 2)
    }
    if not batched:
        shapes = _format_shapes(tensors) or f"a {type(output).__name__} with no tensor"
        raise InputError(
            f"For {row_count:,} records the model returns {shapes}. It must return a row of "
            "logits or probabilities, or a value, for each record.",
            code="invalid-output-shape",
        )
    return batched


def select_output_without_labels(outputs: Mapping[str, Any]) -> str:
    """Return the path of the only output, the one named as logits, or the first if narrowest.

    Raises:
        InputError: If none of these rules applies.
    """
    if path := _find_named_prediction(outputs):
        return path
    (first_path, first), *others = outputs.items()
    if all(np.prod(first.shape[1:]) < np.prod(other.shape[1:]) for _, other in others):
        return first_path
    raise InputError(
        f"The model returns {_format_shapes(outputs)}, and any of them could be its prediction. "
        "Wrap it so that it returns only the logits, probabilities or values.",
        code="ambiguous-output",
    )


def select_output_by_labels(
    compute_outputs: Callable[[Features], Mapping[str, np.ndarray]],
    features: Features,
    labels: np.ndarray,
) -> str:
    """Select the output that has the task's shape and predicts a sample of the labels best.

    Args:
        compute_outputs: Returns the model's outputs for some rows, by path.
        features: The features of all records.
        labels: The labels of all records.

    Returns:
        The output's path. One with a name in `PREDICTION_OUTPUT_NAMES` is preferred.

    Raises:
        InputError: If there are several outputs, and none fits `labels`.
    """
    # Evenly spaced, since the records may be sorted by label.
    rows = np.unique(
        np.linspace(0, count_rows(features) - 1, OUTPUT_SELECTION_ROW_COUNT).astype(int)
    )
    outputs = compute_outputs(select_rows(features, rows))
    if len(outputs) == 1:  # The task checks its shape.
        return next(iter(outputs))
    fit_scores = {
        path: fit_score
        for path, values in outputs.items()
        if (fit_score := _compute_fit_score(values, labels, rows)) is not None
    }
    if not fit_scores:
        label_count = labels.shape[1] if labels.ndim > 1 else len(np.unique(labels))
        raise InputError(
            f"The model returns {_format_shapes(outputs)}, and none of them fits the "
            f"{label_count:,} {'label columns' if labels.ndim > 1 else 'distinct labels'}. Check "
            "--label, or wrap the model so that it returns only the logits, probabilities or "
            "values.",
            code="no-matching-output",
        )
    return _find_named_prediction(fit_scores) or max(fit_scores, key=lambda path: fit_scores[path])


def is_output_too_wide(values: np.ndarray, classes: np.ndarray) -> bool:
    """Return whether most columns of `values` match no class, and most rows peak in one of them."""
    has_extra_columns = values.shape[1] > 2 * len(classes)
    return bool(has_extra_columns and np.isin(values.argmax(axis=1), classes).mean() < 0.5)


class FunctionTarget:
    """A `Target` for a function from a batch to probabilities, logits, labels or values."""

    schema = InputSchema()

    def __init__(self, predict: Callable[[Features], Any]) -> None:
        self._predict = predict
        self.description = f"function {getattr(predict, '__name__', type(predict).__name__)}"

    def answer(self, features: Features) -> Predictions:
        column_names: list[Any] = []

        def predict_chunk(chunk: Features) -> Any:
            output = self._predict(chunk)
            if isinstance(output, pd.DataFrame):
                column_names[:] = output.columns
            elif _has_several_outputs(output, count_rows(chunk)):
                outputs = flatten_outputs(output, count_rows(chunk))
                output = outputs[select_output_without_labels(outputs)]
            return output.detach().cpu() if hasattr(output, "detach") else output

        values = predict_in_chunks(predict_chunk, features)
        return Predictions(values, column_names=tuple(column_names))


def _collect_tensors(output: Any, path: str) -> dict[str, Any]:
    if hasattr(output, "shape"):
        return {path: output}
    if hasattr(output, "_asdict"):
        output = output._asdict()
    if isinstance(output, Mapping):
        children = {f"{path}.{key}": child for key, child in output.items()}
    elif isinstance(output, list | tuple):
        children = {f"{path}[{index}]": child for index, child in enumerate(output)}
    else:
        names = [field.name for field in fields(output)] if is_dataclass(output) else ["logits"]
        children = {
            f"{path}.{name}": getattr(output, name) for name in names if hasattr(output, name)
        }
    return {
        inner_path: tensor
        for child_path, child in children.items()
        for inner_path, tensor in _collect_tensors(child, child_path).items()
    }


def _compute_fit_score(values: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> float | None:
    """Return the chance-adjusted accuracy of `values`, or for a regression their correlation.

    It is -1 for hard labels, and None if `values` cannot be a prediction of `labels`.
    """
    values = values.reshape(len(rows), -1)
    is_numeric = labels.dtype.kind in "biuf"
    width = values.shape[1]
    if labels.ndim > 1:
        return _compute_correlation(values, labels[rows]) if width == labels.shape[1] else None
    classes, codes = np.unique(labels, return_inverse=True)
    if width == 1 and len(classes) > 2:
        fit_score = _compute_correlation(values, labels[rows]) if is_numeric else 0.0
        # An auxiliary scalar output, such as a norm, has the same shape as a regressor's output.
        is_continuous = is_numeric and (classes % 1).any()
        return fit_score if fit_score > MIN_REGRESSION_CORRELATION or is_continuous else None
    if max(width, 2) != len(classes):
        are_column_indices = is_numeric and np.isin(classes, np.arange(max(width, 2))).all()
        if not are_column_indices or is_output_too_wide(values, classes):
            return None
        codes = labels.astype(int)
    if not np.issubdtype(values.dtype, np.floating):
        return -1.0  # Prefer any output of scores, since hard labels leak less.
    threshold = 0.5 if values.min() >= 0 and values.max() <= 1 else 0
    predicted = values.argmax(axis=1) if width > 1 else values[:, 0] > threshold
    chance = 1 / max(2, len(classes))
    return float((np.mean(predicted == codes[rows]) - chance) / (1 - chance))


def _compute_correlation(values: np.ndarray, labels: np.ndarray) -> float:
    values, labels = np.ravel(values).astype(float), np.ravel(labels).astype(float)
    return float(np.corrcoef(values, labels)[0, 1]) if values.std() and labels.std() else 0.0


def _find_named_prediction(outputs: Mapping[str, Any]) -> str | None:
    paths = (f"output.{name}" for name in PREDICTION_OUTPUT_NAMES)
    return next((path for path in paths if path in outputs), None)


def _format_shapes(outputs: Mapping[str, Any]) -> str:
    return format_name_list(
        f"{path} of shape {tuple(tensor.shape)}" for path, tensor in outputs.items()
    )


def _has_several_outputs(output: Any, row_count: int) -> bool:
    """Return whether `output` holds arrays for the whole batch, and not one entry per row."""
    if not isinstance(output, tuple | list):
        return isinstance(output, Mapping)
    if len(output) == row_count:
        return row_count > 1 and any(len(getattr(child, "shape", ())) > 1 for child in output)
    return any(hasattr(child, "shape") for child in output)
