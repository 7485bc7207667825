"""The attacks' only access to the target model, with a query budget and a cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from leakmeter.data.dataset import MAX_CHUNK_CELL_COUNT, Features
from leakmeter.data.tables.domain import InputDomain
from leakmeter.errors import BudgetExhaustedError, wrap_errors
from leakmeter.model_extraction.queries.output_spec import OutputSpec, stack_output_rows
from leakmeter.models.base import Predictions, Target
from leakmeter.models.classifier.cached_target import CachedTarget
from leakmeter.models.serving.endpoint import PredictionEndpoint
from leakmeter.runtime.context import ProgressReporter
from leakmeter.runtime.query_cache import QueryBudget, QueryCache

MAX_QUERY_HISTORY_CELLS = 60_000_000
OUTPUT_ID_MANTISSA_BITS = 40
"""Outputs are compared at this precision, since a sum's last bits depend on its batch."""


class QueryHistory(NamedTuple):
    """The queried `points` and the target's `outputs`. Equal outputs have equal `output_ids`."""

    points: np.ndarray
    outputs: np.ndarray
    output_ids: np.ndarray


class QueryOracle:
    """Queries the target once for each distinct point, and records the points and outputs.

    Args:
        target: The model to query.
        domain: Converts points to the target's features.
        output_spec: Converts the target's predictions to an output matrix.
        query_budget: The maximum number of rows to send.
    """

    def __init__(
        self, target: Target, domain: InputDomain, output_spec: OutputSpec, query_budget: int
    ) -> None:
        self._target = target
        self._endpoint = target if isinstance(target, PredictionEndpoint | CachedTarget) else None
        self._domain = domain
        self._output_spec = output_spec
        self._budget = QueryBudget(query_budget)
        self._advance_progress: Callable[[int], None] = lambda row_count: None
        # Maps a point's hash to its query index: its position in `_outputs` and `_output_ids`.
        self._cache = QueryCache[int, int]()
        self._outputs: list[np.ndarray] = []
        self._output_ids: list[int] = []
        self._ids_by_output: dict[bytes, int] = {}
        self._history_points = [np.empty((0, len(domain.low)))]
        self._history_indices: list[int] = []

    @property
    def query_count(self) -> int:
        """The number of distinct points that the target has answered."""
        return self._budget.used

    @property
    def history_size(self) -> int:
        """The number of points in `get_history`."""
        return len(self._history_indices)

    @property
    def wasted_query_count(self) -> int:
        """The rows of failed requests that may have reached the model."""
        return self._endpoint.wasted_row_count if self._endpoint else 0

    @property
    def remaining_queries(self) -> int:
        """The unspent budget. Wasted queries count as spent."""
        return max(0, self._budget.remaining - self.wasted_query_count)

    @property
    def remaining_history_capacity(self) -> int:
        """The number of further points that fit in `MAX_QUERY_HISTORY_CELLS`."""
        return MAX_QUERY_HISTORY_CELLS // len(self._domain.low) - self.history_size

    @contextmanager
    def track_progress(self, progress: ProgressReporter) -> Iterator[None]:
        """Show a progress bar of the queries while the block runs."""
        with progress.show_bar("Queries", self.remaining_queries) as self._advance_progress:
            yield

    def ask(self, points: np.ndarray, *, add_to_history: bool = True) -> np.ndarray:
        """Query the target. Points that were queried before cost nothing.

        Args:
            points: A matrix of points in the domain.
            add_to_history: Whether new points enter `get_history`. Those with NaN never do.

        Returns:
            The target's outputs, with a row for each of `points`.

        Raises:
            BudgetExhaustedError: If the budget or the history's capacity does not cover all new
                points. Those that it covers are queried and cached first.
        """
        return self._stack_outputs(self._get_query_indices(points, add_to_history))

    def query_output_ids(self, points: np.ndarray) -> np.ndarray:
        """Query like `ask`, but return an integer for each point. Equal outputs share one."""
        indices = self._get_query_indices(points, add_to_history=True)
        return np.array([self._output_ids[index] for index in indices], dtype=int)

    def get_history(self) -> QueryHistory:
        """Return the recorded queries of all attacks, in the order in which they were made."""
        self._history_points = [np.concatenate(self._history_points)]
        return QueryHistory(
            points=self._history_points[0],
            outputs=self._stack_outputs(self._history_indices),
            output_ids=np.array(self._output_ids, dtype=int)[self._history_indices],
        )

    def _stack_outputs(self, query_indices: list[int]) -> np.ndarray:
        column_count = len(self._output_spec.classes) or self._output_spec.output_count
        return stack_output_rows([self._outputs[index] for index in query_indices], column_count)

    def _get_query_indices(self, points: np.ndarray, add_to_history: bool) -> list[int]:
        keys = [hash((row + 0.0).tobytes()) for row in points]  # Adding 0.0 turns -0.0 into 0.0.
        return self._cache.get_or_compute(keys, partial(self._query_batch, points, add_to_history))

    def _query_batch(
        self, all_points: np.ndarray, add_to_history: bool, missing_indices: list[int]
    ) -> range:
        """Query as many of `missing_indices` as the limits allow. Return their query indices."""
        chunk_size = MAX_CHUNK_CELL_COUNT // all_points.shape[1]
        row_count = min(
            self._endpoint.batch_size if self._endpoint else chunk_size,
            self.remaining_queries,
        )
        if add_to_history:
            row_count = min(row_count, self.remaining_history_capacity)
        if row_count <= 0:
            raise BudgetExhaustedError
        points = all_points[missing_indices[:row_count]]
        predictions = query_target_predictions(
            self._target, self._domain.coding.decode_points(points)
        )
        outputs = self._output_spec.to_output_matrix(predictions, len(points))
        self._advance_progress(len(points))
        query_indices = range(self.query_count, self.query_count + len(points))
        self._budget.spend(len(points))
        self._outputs.extend(outputs)
        keys = (
            outputs.argmax(axis=1) if self._output_spec.is_label_only else _round_mantissas(outputs)
        )
        self._output_ids += [
            self._ids_by_output.setdefault(key.tobytes(), len(self._ids_by_output)) for key in keys
        ]
        if add_to_history:
            is_complete = ~np.isnan(points).any(axis=1)
            self._history_points.append(points[is_complete])
            self._history_indices += np.array(query_indices)[is_complete].tolist()
        return query_indices


def query_target_predictions(
    target: Target, features: Features, *, use_cache: bool = True
) -> Predictions:
    """Return the predictions of `target` for `features`, outside any oracle's budget.

    Args:
        target: The model to query.
        features: The rows to send.
        use_cache: If False, a `CachedTarget` neither reads nor writes its cache.

    Returns:
        The raw predictions.

    Raises:
        InputError: If the model raises an exception.
    """
    with wrap_errors(
        "The model cannot make predictions for rows like these",
        "Check that --data has its columns, and name any label among them with --label.",
        code="prediction-failed",
        redact=True,
    ):
        if isinstance(target, CachedTarget) and not use_cache:
            return target.query_uncached(features)
        return target.answer(features)


def _round_mantissas(values: np.ndarray) -> np.ndarray:
    """Round to `OUTPUT_ID_MANTISSA_BITS`. The results are scaled, and serve only as keys."""
    mantissas, exponents = np.frexp(values)
    return np.ldexp((mantissas * 2.0**OUTPUT_ID_MANTISSA_BITS).round(), exponents) + 0.0
