"""Attacks that extract a decision tree.

`corner-test` relies on a wrong leaf box failing at one of its two extreme corners. `path-finding`
finds a leaf's box and its neighbors by axis-parallel search. `top-down` sends incomplete queries,
which stop at an inner node and so reveal it.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce

import numpy as np

from leakmeter.core.attacks import Need
from leakmeter.data.tables.domain import RELATIVE_RESOLUTION
from leakmeter.errors import BudgetExhaustedError
from leakmeter.model_extraction.attacks import copying_attack
from leakmeter.model_extraction.attacks.retraining import fit_candidate_surrogates
from leakmeter.model_extraction.fitting.tree import fit_tree_partition
from leakmeter.model_extraction.queries.boundary import (
    bisect_pairs,
    make_midpoint_function,
    swap_half_of_differing_columns,
)
from leakmeter.model_extraction.queries.leaf_regions import LeafRegions
from leakmeter.model_extraction.queries.output_spec import stack_output_rows
from leakmeter.model_extraction.queries.prober import Attempt, Prober
from leakmeter.models.surrogate.predictors import Trees

MIN_QUERIES_PER_LEAF = 6
MIN_CONSECUTIVE_MATCHING_QUERIES = 2000
PATH_FINDING_TOLERANCE_STEPS = 2**6
PURE_NODE_PROBE_COUNT = 8
CHECKPOINT_GROWTH_FACTOR = 1.3
"""An intermediate tree is yielded whenever the query count has grown by this factor."""


@copying_attack(
    "corner-test",
    paper="our own, after Tramèr et al. 2016",
    needs=[Need.STEPWISE],
    cost="25 to 50 queries a leaf",
    knowledge="black",
    turn=5,
)
def run_corner_test(prober: Prober) -> Iterator[Attempt]:
    """Fits a tree to the outputs so far, queries the corners of its leaves, and refits.

    A corner lies in the uncertain intervals of all thresholds above its leaf, so one query narrows
    several. Where leaves have equal outputs, their extreme corners prove nothing, so a long run of
    random corners must match as well.
    """
    oracle, query_limit = prober.oracle, prober.oracle.query_count + prober.spendable
    prober.query_until(history_size=30)
    last_mismatch_count, was_compared = oracle.query_count, False
    while True:
        regions, previous_count = LeafRegions(prober), oracle.query_count
        required_matches = 30
        if regions.has_duplicate_output.any():
            required_matches = max(MIN_CONSECUTIVE_MATCHING_QUERIES, oracle.query_count // 4)
        is_confirmed = oracle.query_count - last_mismatch_count >= required_matches
        yield Attempt(
            regions.surrogate, exact=is_confirmed and not regions.corner_uncertainties.any()
        )
        if not prober.spendable or len(regions) * MIN_QUERIES_PER_LEAF > query_limit:
            return
        # If a third of the budget leaves much uncertain, the target may not be a single tree.
        if (
            not was_compared
            and oracle.query_count > query_limit / 3
            and regions.corner_uncertainties.sum() > 0.02
        ):
            was_compared = True
            if _is_tree_outperformed(prober, regions):
                return
        with suppress(BudgetExhaustedError):
            if _query_corners(prober, regions):
                last_mismatch_count = oracle.query_count
        if oracle.query_count == previous_count:  # A small domain has been queried exhaustively.
            yield Attempt(regions.surrogate, exact=not regions.corner_uncertainties.any())
            return


@copying_attack("path-finding", cost="20 to 300 queries a leaf", knowledge="black")
def run_path_finding(prober: Prober) -> Iterator[Attempt]:
    """Finds each leaf's box by bisecting every column, and identifies a leaf by its output.

    Where leaves have equal outputs it misses splits with no sign of failure, so it never claims to
    be exact. A tree is fitted to all its queries, which also covers the space between the boxes.
    """
    domain, oracle = prober.domain, prober.oracle
    # The low and high corner of each box found so far, by output id.
    boxes: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {}
    tolerance = 4 * PATH_FINDING_TOLERANCE_STEPS * RELATIVE_RESOLUTION
    queue, reported_count = list(prober.draw(1)), 0
    with suppress(BudgetExhaustedError):
        while queue and prober.spendable:
            point = queue.pop(0)
            design = domain.encode_points(point[None])
            known_boxes = boxes.setdefault(oracle.query_output_ids(point[None])[0], [])
            if not any(((low <= design) & (design <= high)).all() for low, high in known_boxes):
                inside, outside = _search_axes(prober, point)
                box = domain.encode_points(inside)
                known_boxes.append((box.min(axis=0) - tolerance, box.max(axis=0) + tolerance))
                queue += list(outside)
            if oracle.query_count > CHECKPOINT_GROWTH_FACTOR * reported_count:
                reported_count = oracle.query_count
                yield _fit_tree_attempt(prober)
    yield _fit_tree_attempt(prober)


@dataclass(frozen=True)
class TreeNodeRegion:
    """A node's box. `specified_mask` marks the columns that a query needs to reach the node."""

    index: int
    low: np.ndarray
    high: np.ndarray
    specified_mask: np.ndarray

    def get_corners(self, is_specified: np.ndarray | bool) -> np.ndarray:
        """Return the low and high corner, with NaN where `is_specified` is false."""
        return np.where(is_specified, [self.low, self.high], np.nan)


@copying_attack(
    "top-down",
    needs=[Need.NUMBERS, Need.INCOMPLETE],
    assumes="the model's answers to rows of their choice, with values left out",
    cost="about 25 queries a leaf",
    turn=0,
)
def run_top_down(prober: Prober) -> Iterator[Attempt]:
    """Specifies one more column at a time, finds its threshold, and recurses into both children.

    Inner nodes have outputs of their own, which distinguishes most leaves with equal outputs.
    """
    domain, oracle = prober.domain, prober.oracle
    queue = [TreeNodeRegion(0, domain.low, domain.high, np.zeros(len(domain.low), dtype=bool))]
    # The column, threshold and left child of each inner node. The right child follows the left.
    splits: dict[int, tuple[int, float, int]] = {}
    values = {0: oracle.ask(queue[0].get_corners(is_specified=False))[0]}
    reported_count = 0
    with suppress(BudgetExhaustedError):
        for node in queue:
            if oracle.query_count > CHECKPOINT_GROWTH_FACTOR * reported_count:
                reported_count = oracle.query_count
                yield Attempt(_build_tree(prober, splits, values))
            if (split := _find_split(prober, node)) is None:
                values[node.index] = oracle.ask(node.get_corners(is_specified=True))[0]
                continue
            is_specified, below, above = split
            column, child = int(np.nanargmax(above - below)), len(queue)
            values[child], values[child + 1] = oracle.ask(np.array([below, above]))
            splits[node.index] = column, (below[column] + above[column]) / 2, child
            is_split_column = np.arange(len(is_specified)) == column
            left_high = np.where(is_split_column, below, node.high)
            right_low = np.where(is_split_column, above, node.low)
            queue.append(TreeNodeRegion(child, node.low, left_high, is_specified))
            queue.append(TreeNodeRegion(child + 1, right_low, node.high, is_specified))
    tree = _build_tree(prober, splits, values)
    # Pure leaves of one class have equal outputs, so a split between them may have been missed.
    has_pure_leaves = (
        prober.output_spec.classes and np.sum(tree.value[tree.left < 0].max(axis=1) == 1) > 2
    )
    yield Attempt(tree, exact=oracle.remaining_queries > 0 and not has_pure_leaves)


def _is_tree_outperformed(prober: Prober, regions: LeafRegions) -> bool:
    """Return whether a general surrogate fits the same queries far better, as for a forest."""
    validation_set = prober.validation_set
    if not validation_set.is_usable:
        return False
    challenger = reduce(validation_set.select_better_surrogate, fit_candidate_surrogates(prober))
    return validation_set.compute_error(challenger) < 0.75 * validation_set.compute_error(
        regions.surrogate
    )


def _query_corners(prober: Prober, regions: LeafRegions) -> bool:
    """Query corners and some random points. Return whether the tree mispredicted any."""
    oracle, min_count = prober.oracle, 8 + prober.oracle.query_count // 50
    points = np.vstack(
        [regions.select_uncertain_corners(min_count), regions.sample_random_corners()]
    )
    # Random points add 5% to 25%: more if leaves have equal outputs, which can hide splits.
    random_count = max(
        min_count - len(points),
        4,
        int(len(points) * (0.05 + 0.2 * regions.has_duplicate_output.mean())),
    )
    points = np.vstack([points, prober.draw(random_count)])[: prober.spendable]
    leaf_indices = regions.get_leaf_indices(points)
    output_ids = oracle.query_output_ids(points)
    # Many columns could separate a new leaf from its neighbor. Bisection finds the one that does.
    new_indices = np.flatnonzero(output_ids > regions.output_ids.max())
    first_per_leaf = np.unique(leaf_indices[new_indices], return_index=True)[1]
    new_indices = new_indices[first_per_leaf][: prober.spendable // 8]
    if len(new_indices):
        bisect_pairs(
            oracle.query_output_ids,
            swap_half_of_differing_columns,
            regions.find_nearest_queried_points(leaf_indices[new_indices], points[new_indices]),
            points[new_indices],
        )
    return bool((output_ids != regions.output_ids[leaf_indices]).any())


def _search_axes(prober: Prober, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the farthest points on each axis with the same output, and the nearest without."""
    domain, query_ids = prober.domain, prober.oracle.query_output_ids
    moves = [
        (column, bounds[column])
        for column in domain.numeric_indices
        for bounds in (domain.low, domain.high)
    ]
    moves += [
        (column, level)
        for column, block in domain.one_hot_blocks.items()
        for level in range(len(block))
    ]
    endpoints = np.tile(point, (len(moves), 1))
    for endpoint, (column, value) in zip(endpoints, moves, strict=True):
        endpoint[column] = value
    is_inside = query_ids(endpoints) == query_ids(point[None])
    inside, outside = bisect_pairs(
        query_ids,
        make_midpoint_function(domain, np.where(domain.whole, 1, PATH_FINDING_TOLERANCE_STEPS)),
        np.tile(point, (int(np.sum(~is_inside)), 1)),
        endpoints[~is_inside],
    )
    return np.vstack([point, endpoints[is_inside], inside]), outside


def _fit_tree_attempt(prober: Prober) -> Attempt:
    """Return the tree that reproduces every query so far."""
    points, outputs, output_ids = prober.oracle.get_history()
    partition = fit_tree_partition(prober.domain.encode_points(points), output_ids)
    return Attempt(partition.to_surrogate(outputs))


def _find_split(
    prober: Prober, node: TreeNodeRegion
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Return the columns that reach the node's split and a point on each side; None at a leaf."""
    query_ids, is_specified = prober.oracle.query_output_ids, node.specified_mask
    while (pair := _find_differing_pair(prober, node, is_specified)) is None:
        # If specifying all columns changes a corner's output, bisection finds the one needed next.
        corners, complete_corners = (
            node.get_corners(is_specified),
            node.get_corners(is_specified=True),
        )
        changed_end = next(
            (
                end
                for end in (0, 1)
                if query_ids(complete_corners[[end]]) != query_ids(corners[[end]])
            ),
            None,
        )
        if changed_end is None:
            return None
        inside, outside = bisect_pairs(
            query_ids,
            swap_half_of_differing_columns,
            corners[[changed_end]],
            complete_corners[[changed_end]],
        )
        is_specified = is_specified | (np.isnan(inside[0]) & ~np.isnan(outside[0]))
    pair = bisect_pairs(query_ids, swap_half_of_differing_columns, *pair)
    pair = bisect_pairs(query_ids, make_midpoint_function(prober.domain), *pair)
    return is_specified, np.minimum(*pair)[0], np.maximum(*pair)[0]


def _find_differing_pair(
    prober: Prober, node: TreeNodeRegion, is_specified: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return two points of `node` with different outputs, or None.

    Pure leaves can lie between corners with equal outputs, so more points are tested then.
    """
    query_ids, points = prober.oracle.query_output_ids, node.get_corners(is_specified)
    if (
        prober.output_spec.classes
        and prober.oracle.ask(points).max() == 1
        and len(set(query_ids(points))) == 1
    ):
        use_low = prober.rng.random((PURE_NODE_PROBE_COUNT, len(is_specified))) < 0.5
        samples = prober.sample_points
        inside = samples[((node.low <= samples) & (samples <= node.high)).all(axis=1)]
        extra_points = np.vstack(
            [np.where(use_low, node.low, node.high), inside[:PURE_NODE_PROBE_COUNT]]
        )
        points = np.vstack([points, np.where(is_specified, extra_points, np.nan)])
    differing_indices = np.flatnonzero(query_ids(points) != query_ids(points[:1]))
    return (points[:1], points[differing_indices[:1]]) if len(differing_indices) else None


def _build_tree(
    prober: Prober, splits: dict[int, tuple[int, float, int]], values: dict[int, np.ndarray]
) -> Trees:
    """Return the surrogate with the `splits` and node `values` that `run_top_down` has found."""
    domain, node_count = prober.domain, len(values)
    column, left, threshold = np.full(node_count, -1), np.full(node_count, -1), np.zeros(node_count)
    for index, (input_column, split_value, child) in splits.items():
        column[index], left[index] = np.searchsorted(domain.numeric_indices, input_column), child
        low, high = domain.low[input_column], domain.high[input_column]
        threshold[index] = 2 * (split_value - low) / (high - low) - 1
    return Trees(
        "identity",
        roots=np.zeros(1, int),
        column=column,
        threshold=threshold,
        left=left,
        right=np.where(left < 0, -1, left + 1),
        value=stack_output_rows([values[index] for index in range(node_count)]),
    )
