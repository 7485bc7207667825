"""A classifier wrapper that logs predictions, so that a resumed run does not pay for them again."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from leakmeter.data.dataset import Features, hash_rows, select_rows
from leakmeter.models.base import PredictionKind, Predictions, Target, compare_outputs
from leakmeter.models.config import ModelConfig
from leakmeter.models.serving.endpoint import DEFAULT_QUERY_BATCH_SIZE, PredictionEndpoint
from leakmeter.models.sources import is_url
from leakmeter.runtime.context import ProgressReporter, RunContext
from leakmeter.runtime.fingerprint import compute_object_fingerprint
from leakmeter.runtime.query_cache import QueryCache, ResponseLog

CACHE_VERIFICATION_ROW_COUNT = 8


@dataclass(frozen=True)
class _PredictionBatch:
    """The predictions for one batch of rows, and the endpoint's state after that batch."""

    values: np.ndarray
    dtype: str | None
    kind: PredictionKind | None
    classes: list[Any] | None
    column_names: list[Any]
    protocol: tuple[int, bool] | None
    batch_size: int
    wasted_row_count: int
    notes: list[str]


class CachedTarget:
    """A `Target` whose predictions are cached by row hash, and logged one batch at a time."""

    def __init__(self, target: Target, log: ResponseLog, progress: ProgressReporter) -> None:
        self.description = target.description
        self.schema = target.schema
        self._target = target
        self._endpoint = target if isinstance(target, PredictionEndpoint) else None
        self._progress = progress
        self._cache = QueryCache[int, tuple[_PredictionBatch, int]](log, _decode_batch)
        last_row = next(reversed(self._cache.resumed_responses.values()), None)
        self._last_logged_batch = last_row[0] if last_row else None
        self._resumed_wasted_row_count = 0
        self._resumed_notes: list[str] = []

    @property
    def batch_size(self) -> int:
        """The number of rows that callers should pass to `answer` at a time."""
        return max(self._target_batch_size, DEFAULT_QUERY_BATCH_SIZE)

    @property
    def wasted_row_count(self) -> int:
        """The endpoint's wasted rows, plus the interrupted run's up to the same query.

        A resumed run thus has the same remaining budget at each step, and selects the same rows.
        """
        live_count = self._endpoint.wasted_row_count if self._endpoint else 0
        return self._resumed_wasted_row_count + live_count

    @property
    def notes(self) -> list[str]:
        """The endpoint's notes for the report, including those of the interrupted run."""
        live_notes = self._endpoint.notes if self._endpoint else []
        return list(dict.fromkeys([*self._resumed_notes, *live_notes]))

    def answer(self, features: Features) -> Predictions:
        """Return the predictions for `features`, querying only the rows that are not cached."""
        self._restore_protocol(features)
        keys = hash_rows(features).tolist()
        self._cache.verify_resumed_responses(
            keys,
            CACHE_VERIFICATION_ROW_COUNT,
            partial(self._is_reproduced, features, keys),
            self._progress,
        )
        for batch, _ in filter(None, map(self._cache.resumed_responses.get, keys)):
            if batch.wasted_row_count >= self._resumed_wasted_row_count:
                self._resumed_wasted_row_count = batch.wasted_row_count
                self._resumed_notes = batch.notes
        rows = self._cache.get_or_compute(keys, partial(self._query_batch, features))
        values = np.array([batch.values[offset] for batch, offset in rows])
        last_batch, _ = rows[-1]
        return Predictions(
            values.astype(object) if values.dtype.kind == "U" else values,
            last_batch.kind,
            None if last_batch.classes is None else np.array(last_batch.classes),
            tuple(last_batch.column_names),
        )

    def query_uncached(self, features: Features) -> Predictions:
        """Query the target, neither reading nor writing the cache."""
        self._restore_protocol(features)
        return self._target.answer(features)

    def clear_cache(self) -> None:
        """Delete the cached predictions."""
        self._cache.clear()

    @property
    def _target_batch_size(self) -> int:
        return self._endpoint.batch_size if self._endpoint else DEFAULT_QUERY_BATCH_SIZE

    def _restore_protocol(self, features: Features) -> None:
        endpoint, batch = self._endpoint, self._last_logged_batch
        if endpoint and not endpoint.negotiated_protocol and batch and batch.protocol:
            endpoint.restore_protocol(
                batch.protocol, batch.batch_size, select_rows(features, slice(1))
            )

    def _is_reproduced(self, features: Features, keys: list[int], indices: list[int]) -> bool:
        rows = (self._cache.resumed_responses[keys[index]] for index in indices)
        resumed_values = np.array([batch.values[offset] for batch, offset in rows])
        current_values = self._target.answer(select_rows(features, np.array(indices))).values
        return bool(compare_outputs(resumed_values, current_values).all())

    def _query_batch(self, features: Features, missing_indices: list[int]) -> dict[str, Any]:
        """Query one batch of `missing_indices`, and return `_PredictionBatch`'s fields as JSON."""
        indices = np.array(missing_indices[: self._target_batch_size])
        predictions = self._target.answer(select_rows(features, indices))
        values = predictions.values
        if len(values) != len(indices):
            raise ValueError(f"it returned {len(values):,} predictions for {len(indices):,} rows")
        return {
            "values": values.tolist(),
            "dtype": values.dtype.str if values.dtype.kind in "biuf" else None,
            "kind": predictions.kind,
            "classes": None if predictions.classes is None else predictions.classes.tolist(),
            "column_names": predictions.column_names,
            "protocol": self._endpoint and self._endpoint.negotiated_protocol,
            "batch_size": self._target_batch_size,
            "wasted_row_count": self.wasted_row_count,
            "notes": self._endpoint.notes if self._endpoint else [],
        }


def wrap_with_prediction_cache(
    target: Target, source: Any, model_config: ModelConfig, context: RunContext
) -> Target:
    """Cache the predictions of a target whose queries may cost money.

    Args:
        target: The classifier.
        source: The URL or the user's object, which identifies the log.
        model_config: Its request template and response path are part of the log's key.
        context: Its output directory holds the log.

    Returns:
        A `CachedTarget`, or `target` itself if there is no output directory or `source` has no
        fingerprint.
    """
    if context.output_directory is None:
        return target
    identity = source if is_url(source) else compute_object_fingerprint(source)
    if identity is None:
        return target
    key = ascii([identity, type(target).__name__, model_config.request, model_config.reply])
    return CachedTarget(target, ResponseLog(context.output_directory, key), context.progress)


def _decode_batch(fields: dict[str, Any]) -> list[tuple[_PredictionBatch, int]]:
    """Return the batch and the offset in it for each row."""
    batch = replace(_PredictionBatch(**fields), values=np.array(fields["values"], fields["dtype"]))
    return [(batch, offset) for offset in range(len(batch.values))]
