"""Segment-wise reductions over ragged arrays, such as the concatenated tokens of many texts."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np


class RaggedIndex:
    """The boundaries of consecutive segments in a flat array. `values` is always such an array.

    Attributes:
        lengths: The number of values in each segment.
        starts: The flat index of each segment's first value.
    """

    def __init__(self, lengths: np.ndarray) -> None:
        self.lengths = np.asarray(lengths, dtype=np.int64)
        self.starts = self.lengths.cumsum() - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def segment_ids(self) -> np.ndarray:
        """The index of each value's segment."""
        return np.repeat(np.arange(len(self), dtype=np.int32), self.lengths)

    @property
    def segment_positions(self) -> np.ndarray:
        """The index of each value within its segment."""
        return np.arange(len(self.segment_ids)) - self.starts[self.segment_ids]

    def get_slice(self, segment: int) -> slice:
        """Return the slice of the flat array that holds one segment."""
        return slice(self.starts[segment], self.starts[segment] + self.lengths[segment])

    def get_flat_indices(self, segments: np.ndarray) -> np.ndarray:
        """Return the flat indices of all values of `segments`, in that order."""
        subset = RaggedIndex(self.lengths[segments])
        return self.starts[segments][subset.segment_ids] + subset.segment_positions

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of each segment."""
        return np.bincount(self.segment_ids, values, len(self))

    def mean(self, values: np.ndarray, where: np.ndarray | None = None) -> np.ndarray:
        """Return each segment's mean over the mask `where`, or 0 if it has no such value."""
        if where is None:
            return self.sum(values) / np.maximum(self.lengths, 1)
        return self.sum(values * where) / np.maximum(self.sum(where), 1)

    def compute_min_k_mean(self, values: np.ndarray, fraction: float) -> np.ndarray:
        """Return the mean of the lowest `fraction` of each segment, or of its lowest value."""
        return self.compute_min_k_means(values, [fraction])[0]

    def compute_min_k_means(
        self, values: np.ndarray, fractions: Sequence[float]
    ) -> list[np.ndarray]:
        """Return `compute_min_k_mean` for each of `fractions`, sorting only once."""
        totals = np.append(0, values[np.lexsort((values, self.segment_ids))].cumsum(dtype=float))
        counts = (
            np.maximum(1, (fraction * self.lengths + 1e-9).astype(int)) for fraction in fractions
        )
        return [(totals[self.starts + k] - totals[self.starts]) / k for k in counts]

    def compute_window_sums(self, values: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the sum of the window that starts at each value, and whether it fits its segment.

        A segment of fewer than `width` values has one valid window, which is the whole segment.
        """
        widths = np.minimum(width, self.lengths)[self.segment_ids]
        totals = np.append(0, values.cumsum(dtype=float))
        sums = totals[np.minimum(np.arange(len(values)) + widths, len(values))] - totals[:-1]
        return sums, self.segment_positions + widths <= self.lengths[self.segment_ids]

    def mark_first_occurrences(self, ids: np.ndarray) -> np.ndarray:
        """Return a mask of the first occurrence of each id within its segment."""
        _, indices = np.unique(self.segment_ids.astype(np.int64) << 32 | ids, return_index=True)
        return np.bincount(indices, minlength=len(ids)) > 0
