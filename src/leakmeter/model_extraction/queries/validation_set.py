"""Queries that no surrogate is fitted to, on which an attacker compares surrogates."""

from collections.abc import Callable

import numpy as np

from leakmeter.data.tables.domain import InputDomain
from leakmeter.model_extraction.queries.oracle import QueryOracle
from leakmeter.model_extraction.queries.output_spec import OutputSpec
from leakmeter.models.surrogate.predictors import SurrogateModel

MIN_VALIDATION_ROWS = 4
MAX_VALIDATION_ROWS = 200
VALIDATION_QUERY_FRACTION = 0.05
MIN_LABEL_ONLY_VALIDATION_ROWS = 50


class ValidationSet:
    """Held-out points that the budget pays for. The set grows with the attacks' query count.

    Args:
        oracle: The access to the target.
        domain: Encodes the points for surrogates.
        output_spec: Compares outputs.
        draw_points: Returns a given number of points, alternately uniform and realistic.
    """

    def __init__(
        self,
        oracle: QueryOracle,
        domain: InputDomain,
        output_spec: OutputSpec,
        draw_points: Callable[[int], np.ndarray],
    ) -> None:
        self._oracle, self._domain, self._output_spec = oracle, domain, output_spec
        self._draw_points = draw_points
        self._points = np.empty((0, len(domain.low)))
        self._max_size = int(
            min(VALIDATION_QUERY_FRACTION * oracle.remaining_queries, MAX_VALIDATION_ROWS)
        )
        if output_spec.is_label_only and self._max_size < MIN_LABEL_ONLY_VALIDATION_ROWS:
            self._max_size = 0

    @property
    def reserved_query_count(self) -> int:
        """The queries that attacks must leave for the set to reach its full size."""
        return max(0, self._max_size - len(self._points))

    @property
    def is_usable(self) -> bool:
        """Whether the set can rank surrogates. With labels only, that takes many queries."""
        return not self._output_spec.is_label_only or (
            self._max_size > 0 and self._oracle.query_count >= 8 * MIN_LABEL_ONLY_VALIDATION_ROWS
        )

    def compute_error(self, surrogate: SurrogateModel) -> float:
        """Return the mean distance of `surrogate` from the target, or 1 if the set is empty."""
        design, outputs = self._query_points(MAX_VALIDATION_ROWS)
        if not len(design):
            return 1
        return float(
            self._output_spec.compute_distances(outputs, surrogate.predict_outputs(design)).mean()
        )

    def select_better_surrogate(
        self, incumbent: SurrogateModel, challenger: SurrogateModel
    ) -> SurrogateModel:
        """Return `challenger` if it has the lower error, and otherwise `incumbent`.

        With labels only, the difference must exceed the sampling error.
        """
        if not self.is_usable:
            return incumbent
        incumbent_error = self.compute_error(incumbent)
        challenger_error = self.compute_error(challenger)
        if self._output_spec.is_label_only and (row_count := len(self._points)):
            challenger_error += np.sqrt(challenger_error / row_count) + 1 / row_count
        return challenger if challenger_error < incumbent_error else incumbent

    def is_reproduced_by(self, surrogate: SurrogateModel) -> bool:
        """Return whether `surrogate` gives the target's outputs, within their precision."""
        design, outputs = self._query_points(MIN_VALIDATION_ROWS + 1)
        return len(design) >= MIN_VALIDATION_ROWS and self._output_spec.outputs_match(
            outputs, surrogate.predict_outputs(design)
        )

    def _query_points(self, max_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Grow the set, up to `max_size` points. Return its design matrix and its outputs."""
        fraction = VALIDATION_QUERY_FRACTION * (4 if self._output_spec.is_label_only else 1)
        size = max(
            MIN_VALIDATION_ROWS,
            min(int(self._oracle.query_count * fraction), self._max_size, max_size),
        )
        if (new_count := min(size - len(self._points), self._oracle.remaining_queries)) > 0:
            # After an odd number of points, skip one, so that the two kinds keep alternating.
            new_points = self._draw_points(new_count + 1)[len(self._points) % 2 :]
            self._points = np.vstack([self._points, new_points[:new_count]])
        design = self._domain.encode_points(self._points)
        return design, self._oracle.ask(self._points, add_to_history=False)
