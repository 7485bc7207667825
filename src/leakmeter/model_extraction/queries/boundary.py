"""Constructing query points: by bisection, on a boundary, at corners, or near other points."""

from collections.abc import Callable

import numpy as np

from leakmeter.data.tables.domain import InputDomain
from leakmeter.models.surrogate.predictors import SurrogateModel

BOUNDARY_PROJECTION_STEPS = 11

MidpointFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


def bisect_pairs(
    query_ids: Callable[[np.ndarray], np.ndarray],
    compute_midpoints: MidpointFunction,
    inside: np.ndarray,
    outside: np.ndarray,
    max_steps: int = 200,
) -> tuple[np.ndarray, np.ndarray]:
    """Bisect between pairs of points with different outputs.

    Args:
        query_ids: Returns the output id of each point.
        compute_midpoints: Returns a point between each pair. A pair ends if that is an endpoint.
        inside: The first point of each pair. It keeps its output id.
        outside: The second point of each pair. It keeps an id other than that of `inside`.
        max_steps: The maximum number of bisection steps.

    Returns:
        The final `inside` and `outside`.
    """
    inside, outside, inside_ids = inside.copy(), outside.copy(), query_ids(inside)
    active = np.arange(len(inside))
    for _ in range(max_steps):
        midpoints = compute_midpoints(inside[active], outside[active])
        is_interior = _find_differences(midpoints, inside[active]).any(axis=1)
        is_interior &= _find_differences(midpoints, outside[active]).any(axis=1)
        active, midpoints = active[is_interior], midpoints[is_interior]
        if not len(active):
            break
        is_inside = query_ids(midpoints) == inside_ids[active]
        inside[active[is_inside]] = midpoints[is_inside]
        outside[active[~is_inside]] = midpoints[~is_inside]
    return inside, outside


def swap_half_of_differing_columns(inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """Return midpoints that take half of the differing columns from each endpoint."""
    is_different = _find_differences(inside, outside)
    is_first_half = is_different.cumsum(axis=1) * 2 <= is_different.sum(axis=1, keepdims=True)
    return np.where(is_first_half, outside, inside)


def make_midpoint_function(
    domain: InputDomain, tolerance_steps: float | np.ndarray = 1
) -> MidpointFunction:
    """Return a midpoint function for `bisect_pairs` that yields valid points of `domain`.

    It halves numeric intervals down to `tolerance_steps` times `domain.step_sizes`, and takes each
    category from one of the endpoints.
    """

    def compute_midpoints(inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
        is_wide = (
            np.abs(outside - inside) > domain.step_sizes * tolerance_steps
        ) & ~domain.is_categorical
        midpoints = np.where(
            is_wide, domain.project_points(np.nan_to_num((inside + outside) / 2)), inside
        )
        # Discrete columns that cannot be halved are divided between the endpoints.
        is_converged = ~is_wide | (midpoints == inside) | (midpoints == outside)
        is_indivisible = is_converged & (domain.whole | domain.is_categorical)
        return np.where(
            is_indivisible,
            swap_half_of_differing_columns(inside, np.where(is_indivisible, outside, inside)),
            midpoints,
        )

    return compute_midpoints


def project_onto_hyperplanes(
    domain: InputDomain, points: np.ndarray, weights: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    """Move the numeric columns, within their ranges, toward `design @ weights + bias == 0`."""
    design, numeric_count = domain.encode_points(points), len(domain.numeric_indices)
    inverse = np.linalg.pinv(weights[:numeric_count], rcond=1e-8)
    for step in range(1, BOUNDARY_PROJECTION_STEPS + 1):
        # Shrinking before the last step leaves room for it, so that it is rarely clipped.
        scale = 0.97 if step == BOUNDARY_PROJECTION_STEPS - 1 else 1
        design[:, :numeric_count] -= (design @ weights + bias) @ inverse
        design[:, :numeric_count] = design[:, :numeric_count].clip(-1, 1) * scale
    return domain.decode_design(design)


def sample_domain_corners(domain: InputDomain, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return random points with each numeric column at its minimum or maximum."""
    points = domain.sample_uniform(count, rng)
    extremes = np.where(rng.random(points.shape) < 0.5, domain.low, domain.high)
    return np.where(domain.is_categorical, points, extremes)


def perturb_points(
    domain: InputDomain, points: np.ndarray, fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """Move `points` by `fraction` of the distance toward uniform random points.

    Integers and categories change at random. At least one column of each point changes.
    """
    noise = rng.random(points.shape)
    destinations = domain.sample_uniform(len(points), rng)
    moved = points + fraction * (destinations - points)
    moved = np.where(domain.whole, np.floor(moved + noise), moved)
    moved = np.where(domain.is_categorical, np.where(noise < fraction, destinations, points), moved)
    moved = domain.project_points(moved)
    unchanged_rows = np.flatnonzero((moved == points).all(axis=1))
    columns = np.where(destinations != points, noise, 0)[unchanged_rows].argmax(axis=1)
    moved[unchanged_rows, columns] = destinations[unchanged_rows, columns]
    return moved


def sample_opposite_label_pairs(
    points: np.ndarray, labels: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` of `points`, and as many with other `labels`. Two labels must occur."""
    first = rng.integers(len(labels), size=count)
    second = first.copy()
    for label in np.unique(labels[first]):
        has_label = labels[first] == label
        second[has_label] = rng.choice(np.flatnonzero(labels != label), has_label.sum())
    return points[first], points[second]


def sample_boundary_points(
    domain: InputDomain,
    surrogate: SurrogateModel,
    points: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return points on the decision boundary of `surrogate`, between pairs of `points`.

    This costs no query, and the target's labels are most informative there.
    """

    def predict_labels(rows: np.ndarray) -> np.ndarray:
        return surrogate.predict_outputs(domain.encode_points(rows)).argmax(axis=1)

    if len(np.unique(labels := predict_labels(points))) < 2:
        return points[:count]
    pairs = sample_opposite_label_pairs(points, labels, count, rng)
    endpoints = bisect_pairs(predict_labels, make_midpoint_function(domain), *pairs, max_steps=12)
    return np.where(rng.random((count, 1)) < 0.5, *endpoints)


def _find_differences(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return which cells differ. Two NaNs count as equal."""
    return (points != others) & ~(np.isnan(points) & np.isnan(others))
