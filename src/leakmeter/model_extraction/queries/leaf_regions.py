"""Selecting the corners of a fitted tree's leaves that queries have not yet confirmed."""

import numpy as np

from leakmeter.model_extraction.fitting.tree import fit_tree_partition
from leakmeter.model_extraction.queries.prober import Prober

CORNER_GAP_FRACTION = 0.62
"""How far a corner extends into a threshold's interval. One from each side splits it in three."""
MAX_LEAF_WEIGHTING_ROWS = 3000
LEAF_WIDTH_EPSILON = 1e-9


class LeafRegions:
    """The box of each leaf. The part outside the bounding box of its queried points is uncertain.

    Attributes:
        surrogate: The tree.
        output_ids: Each leaf's output id.
        has_duplicate_output: Which leaves have the same output as another.
        corner_uncertainties: For the low corners and then the high ones, the fraction of inputs
            whose output is uncertain.
    """

    def __init__(self, prober: Prober) -> None:
        self._domain, self._rng = prober.domain, prober.rng
        self._points, outputs, output_ids = prober.oracle.get_history()
        self._design = design = self._domain.encode_points(self._points)
        self._tree = tree = fit_tree_partition(design, output_ids)
        self.surrogate = tree.to_surrogate(outputs)
        self._leaf_row_indices = list(tree.leaf_row_indices.values())
        self.output_ids = output_ids[[indices[0] for indices in self._leaf_row_indices]]
        self.has_duplicate_output = np.bincount(self.output_ids)[self.output_ids] > 1
        self._is_one_hot = self._domain.is_categorical[self._domain.source_column_indices]
        sample_points = prober.sample_points[:MAX_LEAF_WEIGHTING_ROWS]
        lower_bounds, upper_bounds = tree.threshold_lower_bounds, tree.threshold_upper_bounds
        self._low, self._high = self._compute_boxes(
            left_limits=self._compute_limits(lower_bounds, upper_bounds, sample_points),
            right_limits=self._compute_limits(upper_bounds, lower_bounds, sample_points),
        )
        self._queried_low, self._queried_high = (
            np.array([reduce_rows(design[indices], axis=0) for indices in self._leaf_row_indices])
            for reduce_rows in (np.min, np.max)
        )
        self._leaf_weights, self.corner_uncertainties = self._compute_uncertainties(sample_points)

    def __len__(self) -> int:
        return len(self.output_ids)

    def _compute_boxes(
        self, left_limits: np.ndarray, right_limits: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each leaf's low and high corner.

        A node's left child ends at `left_limits`, and its right child starts at `right_limits`.
        """
        tree = self._tree
        low = np.tile(self._domain.design_lower_bounds, (len(tree.column), 1))
        high = np.ones_like(low)
        for node in np.flatnonzero(tree.column >= 0):
            left, right, column = tree.left[node], tree.right[node], tree.column[node]
            low[[left, right]], high[[left, right]] = low[node], high[node]
            high[left, column], low[right, column] = left_limits[node], right_limits[node]
        low, high = low[list(tree.leaf_row_indices)], high[list(tree.leaf_row_indices)]
        for block in self._domain.one_hot_blocks.values():
            # A required level excludes the others.
            has_required_level = low[:, block].any(axis=1, keepdims=True)
            high[:, block] = np.where(has_required_level, low[:, block], high[:, block])
        return low, high

    def _compute_limits(
        self, near_bounds: np.ndarray, far_bounds: np.ndarray, sample_points: np.ndarray
    ) -> np.ndarray:
        """Return for each node a valid value inside its threshold's interval, or its near bound."""
        domain, nodes = self._domain, np.flatnonzero(self._tree.column >= 0)
        columns = self._tree.column[nodes]
        near, gaps = near_bounds[nodes], (far_bounds - near_bounds)[nodes]
        design = np.zeros((len(nodes), len(domain.source_column_indices)))
        design[np.arange(len(nodes)), columns] = near + CORNER_GAP_FRACTION * gaps
        points, step = domain.decode_design(design), self._scale_lengths(domain.step_sizes)[columns]
        # A tree that was trained on integers has its thresholds at multiples of 0.5.
        has_integer_values = ~domain.whole & ~(sample_points % 1).any(axis=0)
        # The right child starts one step above the threshold.
        offsets = np.where(gaps[:, None] < 0, domain.step_sizes, 0)
        rounded_points = [
            np.where(has_integer_values, round_values(2 * points) / 2 + offsets, points)
            for round_values in (np.floor, np.ceil)
        ]
        limits = near_bounds.copy()
        # A later candidate replaces an earlier one, if it is clearly inside the interval.
        for candidates in (points, *(rounded_points if gaps.sum() > 0 else rounded_points[::-1])):
            values = domain.encode_points(candidates)[np.arange(len(nodes)), columns]
            margin = np.minimum(
                (values - near) * np.sign(gaps), (near + gaps - values) * np.sign(gaps)
            )
            is_usable = (
                (margin > step / 4) & (np.abs(gaps) > 1.01 * step) & ~self._is_one_hot[columns]
            )
            limits[nodes[is_usable]] = values[is_usable]
        return limits

    def _scale_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """Convert a length for each input column to the scale of the design matrix."""
        columns = self._domain.source_column_indices
        return 2 * lengths[columns] / (self._domain.high - self._domain.low)[columns].clip(1e-300)

    def _compute_uncertainties(self, sample_points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each leaf's weight, and each corner's uncertainty.

        A weight is the leaf's fraction of the domain's volume plus its fraction of `sample_points`.
        An uncertainty is the part of that weight between the corner and the queried points.
        """
        domain, leaf_indices = self._domain, self.get_leaf_indices(sample_points)
        sides = self._high - self._low + self._scale_lengths(domain.whole) + LEAF_WIDTH_EPSILON
        volumes = np.log(sides[:, ~self._is_one_hot]).sum(axis=1)
        for block in domain.one_hot_blocks.values():
            sides[:, block] = self._high[:, block].sum(axis=1, keepdims=True).clip(1)
            volumes += np.log(sides[:, block[0]])
        volumes = np.exp(volumes - volumes.max())
        sample_fractions = np.bincount(leaf_indices, minlength=len(self)) / len(sample_points)
        # The last term gives tiny leaves some weight.
        weights = volumes / volumes.sum() + sample_fractions + 0.1 / len(self)
        design, uncertainties = domain.encode_points(sample_points), []
        min_widths = (
            self._scale_lengths(np.where(domain.whole, 0, domain.step_sizes)) + LEAF_WIDTH_EPSILON
        )
        for margins, is_outside in (
            (
                np.where(self._is_one_hot, 0, self._queried_low - self._low),
                design < self._queried_low[leaf_indices],
            ),
            (self._high - self._queried_high, design > self._queried_high[leaf_indices]),
        ):
            margins = np.where(margins > min_widths, margins, 0)
            outside_counts = np.bincount(leaf_indices, is_outside.any(axis=1), len(self))
            outside_fractions = outside_counts / len(sample_points)
            untested_weights = weights * (margins / sides).sum(axis=1).clip(0, 1)
            uncertainties.append(
                np.where(margins.any(axis=1), untested_weights + outside_fractions, 0)
            )
        return weights, np.concatenate(uncertainties)

    def get_leaf_indices(self, points: np.ndarray) -> np.ndarray:
        """Return the index of the leaf that contains each point."""
        node_indices = self.surrogate.get_leaf_indices(self._domain.encode_points(points))[:, 0]
        return np.searchsorted(list(self._tree.leaf_row_indices), node_indices)

    def find_nearest_queried_points(
        self, leaf_indices: np.ndarray, points: np.ndarray
    ) -> np.ndarray:
        """Return for each point the nearest queried point of its leaf, by L1 distance."""
        pairs = zip(
            (self._leaf_row_indices[leaf_index] for leaf_index in leaf_indices),
            self._domain.encode_points(points),
            strict=True,
        )
        return self._points[
            [indices[np.abs(self._design[indices] - row).sum(1).argmin()] for indices, row in pairs]
        ]

    def select_uncertain_corners(self, min_count: int) -> np.ndarray:
        """Return the most uncertain corners first: at least `min_count`, if so many exist."""
        count = max(
            np.sum(self.corner_uncertainties > self.corner_uncertainties.mean() / 2),
            min(min_count, np.sum(self.corner_uncertainties > 0)),
        )
        indices = np.argsort(-self.corner_uncertainties)[:count]
        return self._decode_corners(
            np.vstack([self._low, self._high])[indices], indices % len(self)
        )

    def sample_random_corners(self) -> np.ndarray:
        """Sample corners of leaves with duplicate outputs, since these may hide a split."""
        weights = np.where(self.has_duplicate_output, np.sqrt(self._leaf_weights), 0)
        if not weights.any():
            return self._points[:0]
        leaf_indices = self._rng.choice(
            len(self), self.has_duplicate_output.sum(), p=weights / weights.sum()
        )
        low, high = self._compute_boxes(
            self._tree.threshold_lower_bounds, self._tree.threshold_upper_bounds
        )
        use_low = self._rng.random(low[leaf_indices].shape) < 0.5
        return self._decode_corners(
            np.where(use_low, low[leaf_indices], high[leaf_indices]), leaf_indices
        )

    def _decode_corners(self, corners: np.ndarray, leaf_indices: np.ndarray) -> np.ndarray:
        """Decode `corners` with levels that their leaves allow, preferring untested ones."""
        priorities = 2 - self._queried_high[leaf_indices] + self._rng.random(corners.shape) / 2
        return self._domain.decode_design(
            np.where(self._is_one_hot, self._high[leaf_indices] * priorities, corners)
        )
