"""Conversions from features to JSON and from JSON to predictions, shared by all protocols."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from leakmeter.data.dataset import Features, to_dense
from leakmeter.errors import InputError, format_name_list
from leakmeter.models.base import Predictions
from leakmeter.runtime.http import RetryableRequestError

MISSING_VALUE_CAUSE = "the response contains NaN or null"
PROBABILITY_SUM_TOLERANCE_PER_COLUMN = 0.02


@dataclass(frozen=True)
class WireFormat:
    """One encoding of a server's requests and responses.

    Attributes:
        path: Appended to the base URL's path.
        encode_request: Returns the request body for a batch of rows.
        decode_response: Returns the list in a response that has an entry for each row.
        probability_format: The same format with an explicit request for probabilities.
        probability_request_description: How that request differs, for the report.
    """

    path: str
    encode_request: Callable[[Features], Any]
    decode_response: Callable[[Any], Any]
    probability_format: WireFormat | None = None
    probability_request_description: str = ""


def convert_features_to_frame(features: Features) -> pd.DataFrame:
    """Return `features` as a DataFrame, with each row flattened."""
    if isinstance(features, pd.DataFrame):
        return features
    return pd.DataFrame(to_dense(features).reshape(features.shape[0], -1))


def convert_features_to_lists(features: Features) -> list[Any]:
    """Return `features` as nested lists for JSON: missing values are None, dates ISO 8601."""
    values = to_dense(features)
    if isinstance(values, pd.DataFrame):
        times = values.select_dtypes(["datetime", "datetimetz", "timedelta"])
        values = values.astype(object)
        for name in times:
            values[name] = times[name].map(lambda time: time.isoformat(), na_action="ignore")
        values = values.to_numpy()
    return np.where(pd.isna(values), np.array(None), values).tolist()


def parse_predictions(entries: Any, row_count: int) -> Predictions:
    """Convert a response's entries to predictions.

    Args:
        entries: For each row a label, a number, a list of numbers, or an object with those.
        row_count: The number of rows that were sent.

    Raises:
        RetryableRequestError: If the entries are incomplete, ragged or not finite.
        InputError: If it is ambiguous which part of an entry is the prediction.
    """
    if not isinstance(entries, list):
        raise RetryableRequestError("the response contains no list of predictions")
    if len(entries) != row_count:
        raise RetryableRequestError(
            f"the response has {len(entries):,} rows for {row_count:,} that were sent"
        )
    if all(isinstance(entry, dict) for entry in entries):
        return _parse_object_entries(pd.DataFrame(entries))
    lengths = {len(entry) if isinstance(entry, list) else None for entry in entries}
    if len(lengths) > 1 or 0 in lengths:
        raise RetryableRequestError("the response's rows differ in length, or are empty")
    table = pd.DataFrame(entries if None not in lengths else {0: entries})
    if table.map(lambda cell: isinstance(cell, list | dict)).to_numpy().any():
        raise InputError(
            "The server's predictions are nested. Select the numbers with --reply.",
            code="nested-predictions",
        )
    return Predictions(_to_finite_array(table))


def _parse_object_entries(table: pd.DataFrame) -> Predictions:
    """Return the only field, the only nested field, or the numeric fields that sum to 1."""
    nested_names = [name for name in table if isinstance(table[name].iloc[0], list | dict)]
    if len(nested_names) == 1 or table.shape[1] == 1:
        return parse_predictions(table[(nested_names or table.columns)[0]].tolist(), len(table))
    numeric_table = table.select_dtypes("number").sort_index(axis=1, key=_get_column_sort_keys)
    for candidate in (numeric_table, numeric_table.select_dtypes("float")):
        tolerance = PROBABILITY_SUM_TOLERANCE_PER_COLUMN * candidate.shape[1]
        if candidate.shape[1] > 1 and np.allclose(candidate.sum(axis=1), 1, atol=tolerance):
            return Predictions(_to_finite_array(candidate), column_names=tuple(candidate))
    if table.isna().to_numpy().any():
        raise RetryableRequestError(MISSING_VALUE_CAUSE)
    raise InputError(
        f"Each prediction has the fields {format_name_list(table)}, and none are probabilities "
        "that sum to 1. Select the model's output with --reply, as in 'predictions[*].score'.",
        code="ambiguous-prediction-fields",
    )


def _get_column_sort_keys(names: pd.Index) -> pd.Index:
    return names.astype(int) if names.astype(str).str.isdigit().all() else names


def _to_finite_array(table: pd.DataFrame) -> np.ndarray:
    if (table.isna() | table.isin(["NaN", "Infinity", np.inf, -np.inf])).to_numpy().any():
        raise RetryableRequestError(MISSING_VALUE_CAUSE)
    return table.to_numpy()
