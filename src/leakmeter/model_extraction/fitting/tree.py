"""Fitting tree surrogates: one tree that reproduces every queried output, or boosted trees."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import xlogy
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.tree import DecisionTreeClassifier

from leakmeter.model_extraction.fitting.linear import NormalizedLogits
from leakmeter.models.surrogate.predictors import LinkFunction, Trees

MAX_CART_OUTPUT_IDS = 16
MAX_CART_ROWS = 600
CartNode = tuple[Any, int] | None
"""A scikit-learn `tree_` and a node of it, whose splits a subtree follows."""
_NO_CART_CHILDREN = (None, None)

MAX_BOOSTING_OPERATIONS = 2e9
MIN_BOOSTING_ROUNDS = 20


@dataclass(frozen=True)
class TreePartition:
    """A tree over a design matrix, as arrays by node. Parents precede their children.

    Attributes:
        column: The column that each node tests; -1 at a leaf.
        threshold_lower_bounds: The largest value on the left. The true threshold is not below it.
        threshold_upper_bounds: The smallest value on the right. The true threshold is below it.
        leaf_row_indices: The rows in each leaf, by node index.
    """

    column: np.ndarray
    threshold_lower_bounds: np.ndarray
    threshold_upper_bounds: np.ndarray
    left: np.ndarray
    right: np.ndarray
    leaf_row_indices: dict[int, np.ndarray]

    def to_surrogate(self, outputs: np.ndarray) -> Trees:
        """Return the tree with midpoint thresholds, and each leaf's first row of `outputs`."""
        value = np.zeros((len(self.column), outputs.shape[1]))
        first_rows = [rows[0] for rows in self.leaf_row_indices.values()]
        value[list(self.leaf_row_indices)] = outputs[first_rows]
        return Trees(
            "identity",
            roots=np.zeros(1, int),
            column=self.column,
            threshold=(self.threshold_lower_bounds + self.threshold_upper_bounds) / 2,
            left=self.left,
            right=self.right,
            value=value,
        )


def fit_tree_partition(design: np.ndarray, output_ids: np.ndarray) -> TreePartition:
    """Split the rows of `design` until all rows of a leaf have the same output id.

    Splits that divide no group of equal ids are preferred, since each id is probably one leaf.
    """
    nodes: list[tuple[int, float, float, int, int]] = []
    leaf_rows: dict[int, np.ndarray] = {}
    queue: list[tuple[np.ndarray, CartNode]] = [(np.argsort(output_ids, kind="stable"), None)]
    # The queue grows during the loop. Rows stay sorted by id.
    for node, (rows, cart_node) in enumerate(queue):
        split, cart_children = _find_split(design, rows, output_ids[rows], cart_node)
        if split is not None:
            values = design[rows, split[0]]
            is_left = values <= split[1]
            if is_left.any() and not is_left.all():
                child = len(queue)
                nodes.append(
                    (split[0], values[is_left].max(), values[~is_left].min(), child, child + 1)
                )
                queue += zip((rows[is_left], rows[~is_left]), cart_children, strict=True)
                continue
        nodes.append((-1, 0, 0, -1, -1))
        leaf_rows[node] = rows
    column, lower_bounds, upper_bounds, left, right = map(np.array, zip(*nodes, strict=True))
    return TreePartition(
        column, lower_bounds.astype(float), upper_bounds.astype(float), left, right, leaf_rows
    )


def is_boosting_affordable(design: np.ndarray, output_count: int) -> bool:
    """Return whether boosting on `design` would take seconds rather than minutes."""
    operations_per_round = max(len(design), 2000) * design.shape[1] * output_count
    return operations_per_round * MIN_BOOSTING_ROUNDS <= MAX_BOOSTING_OPERATIONS


def fit_boosted_surrogate(design: np.ndarray, scores: np.ndarray, link: LinkFunction) -> Trees:
    """Fit gradient-boosted trees to each column of `scores`. Two opposite columns share trees."""
    has_opposite_columns = scores.shape[1] == 2 and np.allclose(scores.sum(axis=1), 0)
    targets = NormalizedLogits.from_logits(scores, is_shift_invariant=has_opposite_columns)
    output_count = targets.values.shape[1]
    # A round has a fixed overhead, so small matrices count as 2,000 rows of 500 columns.
    operations_per_round = max(len(design), 2000) * max(design.shape[1], 500) * output_count
    round_count = min(
        int(np.clip(MAX_BOOSTING_OPERATIONS // operations_per_round, MIN_BOOSTING_ROUNDS, 300)),
        MIN_BOOSTING_ROUNDS + len(design) // (10 * output_count),
    )
    model = HistGradientBoostingRegressor(
        learning_rate=max(0.1, 10 / round_count),
        max_iter=round_count,
        max_features=0.5,
        max_leaf_nodes=int(np.clip(len(design) // 100, 8, 63)),
        min_samples_leaf=5,
        early_stopping=False,
        random_state=0,
    )
    trees: list[np.ndarray] = []
    output_indices: list[int] = []
    for index, column in enumerate(targets.values.T):
        # scikit-learn has no public view of these trees.
        column_trees = [stage[0].nodes for stage in model.fit(design, column)._predictors]
        trees += column_trees
        output_indices += [index] * len(column_trees)
    node_counts = list(map(len, trees))
    nodes, roots = np.concatenate(trees), np.cumsum([0, *node_counts[:-1]])
    left, right = (
        np.where(nodes["is_leaf"], -1, nodes[side] + np.repeat(roots, node_counts))
        for side in ("left", "right")
    )
    value = (
        targets.inverse_transform_matrix[np.repeat(output_indices, node_counts)]
        * nodes["value"][:, None]
    )
    value[: node_counts[0]] += targets.mean
    return Trees(link, roots, nodes["feature_idx"], nodes["num_threshold"], left, right, value)


def _find_split(
    design: np.ndarray, rows: np.ndarray, output_ids: np.ndarray, cart_node: CartNode
) -> tuple[tuple[int, float] | None, tuple[CartNode, CartNode]]:
    """Return a column and threshold, or None at a leaf, and the children's CART nodes.

    A small subset with no separating split is delegated to CART, which is faster.
    """
    if output_ids[0] == output_ids[-1]:
        return None, _NO_CART_CHILDREN
    if cart_node is None:
        subset = design[rows]
        _, group_starts, groups = np.unique(output_ids, return_index=True, return_inverse=True)
        if split := _find_separating_split(subset, group_starts):
            return split, _NO_CART_CHILDREN
        if len(group_starts) > MAX_CART_OUTPUT_IDS or (
            len(group_starts) > 2 and len(rows) > MAX_CART_ROWS
        ):
            return _find_purest_split(subset, groups), _NO_CART_CHILDREN
        # scikit-learn warns if most classes have few rows.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            cart = DecisionTreeClassifier(criterion="entropy", random_state=0).fit(subset, groups)
        cart_node = cart.tree_, 0
    tree, node = cart_node
    if tree.children_left[node] < 0:
        return None, _NO_CART_CHILDREN
    children = (tree, tree.children_left[node]), (tree, tree.children_right[node])
    return (tree.feature[node], tree.threshold[node]), children


def _find_separating_split(
    subset: np.ndarray, group_starts: np.ndarray
) -> tuple[int, float] | None:
    """Return the most balanced, and then widest, split that crosses no group's bounding box."""
    lows = np.minimum.reduceat(subset, group_starts)
    highs = np.maximum.reduceat(subset, group_starts)
    order = np.argsort(lows, axis=0)
    running_max = np.maximum.accumulate(np.take_along_axis(highs, order, 0))[:-1]
    gaps = np.take_along_axis(lows, order, 0)[1:] - running_max
    if gaps.max() <= 0:
        return None
    left_counts = np.arange(1, len(group_starts))[:, None]
    # A gap is at most 2, so a quarter of it only breaks ties in balance.
    scores = np.where(
        gaps > 0, np.minimum(left_counts, len(group_starts) - left_counts) + gaps / 4, 0
    )
    position, column = np.unravel_index(scores.argmax(), scores.shape)
    return int(column), running_max[position, column]


def _find_purest_split(subset: np.ndarray, groups: np.ndarray) -> tuple[int, float] | None:
    """Return the split with the highest gain ratio. `groups` must be sorted."""
    row_count, group_sizes = len(groups), np.bincount(groups)
    order = np.argsort(subset.T, axis=1)
    values = np.take_along_axis(subset.T, order, 1)
    # Moving a group's k-th point to the left changes the sum of n log n by a known amount.
    ranks = np.arange(row_count) - np.repeat(np.cumsum(group_sizes) - group_sizes, group_sizes)
    increments = _compute_entropy(ranks + 1, group_sizes[groups]) - _compute_entropy(
        ranks, group_sizes[groups]
    )
    sorted_increments = np.empty(order.shape)
    group_order = np.argsort(
        groups.astype(np.min_scalar_type(len(group_sizes)))[order], 1, kind="stable"
    )
    np.put_along_axis(sorted_increments, group_order, increments[None], 1)
    split_entropy = _compute_entropy(np.arange(1, row_count), row_count)
    # The constant in the denominator keeps very unbalanced splits from winning.
    scores = (split_entropy - sorted_increments.cumsum(axis=1)[:, :-1]) / (
        split_entropy + 0.02 * row_count
    )
    scores[np.diff(values, axis=1) <= 0] = -np.inf
    column, position = np.unravel_index(scores.argmax(), scores.shape)
    return (int(column), float(values[column, position])) if np.isfinite(scores.max()) else None


def _compute_entropy(left_count: np.ndarray, row_count: np.ndarray | int) -> np.ndarray:
    """Return the entropy of a binary split, multiplied by `row_count`."""
    return (
        xlogy(row_count, row_count)
        - xlogy(left_count, left_count)
        - xlogy(row_count - left_count, row_count - left_count)
    )
