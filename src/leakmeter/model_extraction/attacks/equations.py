"""Equation-solving attacks on linear and additive models.

`equations` varies one column at a time. `lowd-meek` needs only labels: one boundary point per
coefficient determines a decision boundary. The others handle rounded, truncated or one-vs-rest
probabilities.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations_with_replacement
from math import comb

import numpy as np

from leakmeter.core.attacks import Need
from leakmeter.data.dataset import MAX_CHUNK_CELL_COUNT
from leakmeter.errors import BudgetExhaustedError
from leakmeter.model_extraction.attacks import copying_attack, label_only_extraction_attack
from leakmeter.model_extraction.fitting.linear import (
    fit_least_squares,
    fit_weighted_softmax,
    refine_linear_surrogate,
)
from leakmeter.model_extraction.queries.boundary import (
    bisect_pairs,
    make_midpoint_function,
    perturb_points,
    project_onto_hyperplanes,
    sample_domain_corners,
    sample_opposite_label_pairs,
)
from leakmeter.model_extraction.queries.prober import Attempt, Prober
from leakmeter.models.surrogate.predictors import (
    Additive,
    Network,
    Polynomial,
    SurrogateModel,
    build_linear_surrogate,
    compute_polynomial_features,
)
from leakmeter.stats.least_squares import MAX_LEAST_SQUARES_PARAMETERS

MAX_AXIS_STEP_REDUCTIONS = 6
MAX_KNOTS_PER_COLUMN = 3000

QUERY_GROWTH_FACTOR = 1.5
WEIGHTED_EQUATIONS_ERROR_TOLERANCE = 1e-5
MAX_LINEAR_RELATIVE_ERROR = 2
"""A model is not linear if the fit's RMSE is over this multiple of the rounding error."""

MIN_BISECTION_STEPS = 6
MAX_BISECTION_STEPS = 18
EXTRA_BOUNDARY_POINT_COUNT = 3


class AxisProbe:
    """Queries the axis-parallel lines through `base_point`, whose logits are `base_logits`."""

    def __init__(self, prober: Prober, base_point: np.ndarray) -> None:
        self._prober, self._domain, self.base_point = prober, prober.domain, base_point
        self.base_logits = prober.output_spec.compute_logits(prober.oracle.ask(base_point[None]))[0]

    def query_axes(self, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the outputs when each of `columns` alone takes its value from `values`."""
        chunk_size = max(1, MAX_CHUNK_CELL_COUNT // len(self.base_point))
        fits_history = len(columns) <= min(
            chunk_size, self._prober.oracle.remaining_history_capacity
        )
        outputs = []
        for start in range(0, len(columns), chunk_size):
            chunk = slice(start, start + chunk_size)
            points = np.tile(self.base_point, (len(columns[chunk]), 1))
            points[np.arange(len(points)), columns[chunk]] = values[chunk]
            outputs.append(self._prober.oracle.ask(points, add_to_history=fits_history))
        return np.concatenate(outputs)

    def fit_linear_surrogate(self) -> Network:
        """Return the linear model from one query per numeric column and one per category."""
        domain, spec = self._domain, self._prober.output_spec
        numeric_count = len(domain.numeric_indices)
        levels = [np.arange(len(block)) for block in domain.one_hot_blocks.values()]
        # Each numeric column moves to the farther end of its range.
        endpoints = np.where(
            self.base_point - domain.low > domain.high - self.base_point, domain.low, domain.high
        )
        values = np.concatenate([endpoints[domain.numeric_indices], *levels])
        outputs = self.query_axes(domain.source_column_indices, values)
        for _ in range(MAX_AXIS_STEP_REDUCTIONS):  # A long step may saturate the output.
            endpoints = domain.project_points(
                (self.base_point + (endpoints - self.base_point) / 8)[None]
            )[0]
            retry_indices = np.flatnonzero(
                ~spec.get_precise_mask(outputs[:numeric_count])
                & (endpoints != self.base_point)[domain.numeric_indices]
            )
            if not 0 < len(retry_indices) <= self._prober.oracle.remaining_queries:
                break
            values[retry_indices] = endpoints[domain.numeric_indices[retry_indices]]
            outputs[retry_indices] = self.query_axes(
                domain.numeric_indices[retry_indices], values[retry_indices]
            )
        weights = spec.compute_logits(outputs) - self.base_logits
        # Divide by each step's length in the design matrix, where a column's range is 2.
        steps = 2 * (values[:numeric_count] - self.base_point[domain.numeric_indices])
        ranges = (domain.high - domain.low)[domain.numeric_indices]
        weights[:numeric_count] /= (steps / ranges)[:, None]
        return build_linear_surrogate(
            spec.link,
            weights,
            bias=self.base_logits - domain.encode_points(self.base_point[None])[0] @ weights,
        )

    def get_initial_grid(self, column: int) -> np.ndarray:
        """Return the first values to query in `column`: all valid ones, if there are few."""
        domain = self._domain
        low, high = domain.low[column], domain.high[column]
        if column in domain.codes:
            return np.array(domain.codes[column])
        is_enumerable = domain.whole[column] and high - low <= 16
        return self._project_values(
            column, np.linspace(low, high, int(high - low) + 1 if is_enumerable else 5)
        )

    def get_interval_midpoints(self, column: int, intervals: np.ndarray) -> np.ndarray:
        """Return the valid values nearest to the midpoints of the divisible `intervals`."""
        is_divisible = intervals[:, 1] - intervals[:, 0] > self._domain.step_sizes[column]
        return self._project_values(column, intervals[is_divisible].mean(axis=1))

    def _project_values(self, column: int, values: np.ndarray) -> np.ndarray:
        points = np.tile(self.base_point, (len(values), 1))
        points[:, column] = values
        return np.unique(self._domain.project_points(points)[:, column])


@copying_attack(
    "equations",
    needs=[Need.SCORES, Need.ADDITIVE],
    cost="1 query a column or category; about 18 for each edge of a bin",
    turn=1,
)
def run_equations(prober: Prober) -> Iterator[Attempt]:
    """Solves for a linear or softmax model's weights, also behind scaling, encoding and binning.

    The paper minimizes cross-entropy over c(d + 1) queries. Log-ratios are linear, so d + 1
    suffice.
    """
    if prober.oracle.remaining_queries < prober.domain.linear_parameter_count - 1:
        # The budget does not cover every column, so take the minimum-norm solution.
        prober.query_until(prober.domain.linear_parameter_count)
        design, targets = prober.get_precise_training_data()
        logits = targets.values @ targets.inverse_transform_matrix + targets.mean
        yield Attempt(fit_least_squares(design, logits, prober.output_spec.link))
        return
    point = prober.unsaturated_point
    probe = AxisProbe(prober, prober.domain.center if point is None else point)
    linear_model = probe.fit_linear_surrogate()
    yield prober.evaluate_surrogate(linear_model)
    yield from _refine_knots(prober, probe, linear_model)


@copying_attack(
    "weighted-equations",
    needs=[Need.PROBABILITIES, Need.FEW_UNKNOWNS, Need.COARSE],
    cost="2 to 5 queries a column",
    turn=2,
)
def run_weighted_equations(prober: Prober) -> Iterator[Attempt]:
    """Solves for a softmax or one-vs-rest model whose probabilities are rounded or truncated.

    Each probability is weighted by its precision. Later queries go where the surrogate finds all
    classes equally likely, since rounding loses the least there. The paper does neither.
    """
    domain, oracle = prober.domain, prober.oracle
    rounding_error = max(prober.output_spec.probability_resolution / 2, 1e-7)
    point_count = min(domain.linear_parameter_count + 4, prober.spendable)
    oracle.ask(perturb_points(domain, np.tile(domain.center, (point_count, 1)), 0.5, prober.rng))
    while True:
        design, outputs = prober.get_training_data()
        surrogate, relative_error = _fit_best_link(design, outputs, rounding_error)
        if (
            relative_error > MAX_LINEAR_RELATIVE_ERROR
            and len(design) >= 2 * domain.linear_parameter_count + 20
        ):
            return
        # Rounding errors average out, so the surrogate's error falls with the row count.
        expected_error = rounding_error * np.sqrt(domain.linear_parameter_count / len(design))
        has_converged = (
            expected_error < WEIGHTED_EQUATIONS_ERROR_TOLERANCE
            and relative_error <= MAX_LINEAR_RELATIVE_ERROR
            and len(design) >= 2 * domain.linear_parameter_count
        )
        yield prober.evaluate_surrogate(surrogate) if has_converged else Attempt(surrogate)
        previous_count = oracle.query_count
        point_count = min(int(len(design) * (QUERY_GROWTH_FACTOR - 1)) + 4, prober.spendable)
        weights, bias = (
            part - part.mean(axis=-1, keepdims=True)
            for part in (surrogate.weights[0], surrogate.biases[0])
        )
        points = project_onto_hyperplanes(
            domain, sample_domain_corners(domain, point_count, prober.rng), weights, bias
        )
        points[::10] = prober.draw(len(points[::10]))  # These test for linearity.
        oracle.ask(points)
        if oracle.query_count == previous_count:
            return


@copying_attack(
    "one-vs-rest",
    needs=[Need.PROBABILITIES, Need.MANY_CLASSES, Need.FEW_UNKNOWNS, Need.SMOOTH],
    cost="about 1.7 queries a column",
    turn=3,
)
def run_one_vs_rest(prober: Prober) -> Iterator[Attempt]:
    """Solves for one logistic model per class, from their normalized probabilities."""
    spec, class_count = prober.output_spec, len(prober.output_spec.classes)
    min_queries = prober.domain.linear_parameter_count * class_count / (class_count - 1)
    # Each query gives `class_count - 1` equations. Try a small surplus, and then twice as many.
    for history_size in (int(1.35 * min_queries) + 10, int(2.7 * min_queries) + 20):
        prober.query_until(history_size, realistic_fraction=0.125)
        design, outputs = prober.get_training_data()
        # The log-ratios of normalized sigmoids are nearly linear, which gives a starting point.
        initial = fit_least_squares(design, spec.compute_logits(outputs), "softmax")
        yield prober.evaluate_surrogate(
            refine_linear_surrogate(design, outputs, initial, "one-vs-rest", offset=1e-30)
        )


@label_only_extraction_attack(
    "lowd-meek",
    paper="Lowd and Meek 2005",
    needs=[Need.LABELS, Need.TWO_CLASSES, Need.CONTINUOUS],
    cost="up to 22 queries a coefficient",
)
def run_lowd_meek(prober: Prober) -> Iterator[Attempt]:
    """Finds a linear or polynomial boundary by line searches, trying each degree in turn.

    The paper searches along the axes, which leaves the domain. This searches between random
    points of opposite labels, and takes the coefficients from the null space.
    """
    domain, oracle = prober.domain, prober.oracle
    boundary_points = np.empty((0, len(domain.low)))
    with suppress(BudgetExhaustedError):
        for degree in (1, 2, 3, 4):
            term_count = comb(len(domain.source_column_indices) + degree, degree)
            line_count = term_count + EXTRA_BOUNDARY_POINT_COUNT - len(boundary_points)
            min_queries = line_count * (MIN_BISECTION_STEPS + 2)
            if term_count > MAX_LEAST_SQUARES_PARAMETERS or prober.spendable < min_queries:
                return
            endpoints = prober.draw(2 * line_count)
            output_ids = oracle.query_output_ids(endpoints)
            if len(set(output_ids)) < 2 and prober.query_until_two_labels():
                endpoints, _, output_ids = oracle.get_history()
            step_count = min(MAX_BISECTION_STEPS, prober.spendable // line_count)
            inside, outside = bisect_pairs(
                oracle.query_output_ids,
                make_midpoint_function(domain),
                *sample_opposite_label_pairs(endpoints, output_ids, line_count, prober.rng),
                max_steps=step_count,
            )
            boundary_points = np.vstack([boundary_points, (inside + outside) / 2])
            surrogate, agreement = _fit_boundary(
                prober, domain.encode_points(boundary_points), degree, endpoints
            )
            yield Attempt(surrogate, exact=agreement == 1 and step_count == MAX_BISECTION_STEPS)


def _refine_knots(prober: Prober, probe: AxisProbe, linear_model: Network) -> Iterator[Attempt]:
    """Yield additive surrogates, bisecting each interval of an axis until it is linear."""
    domain, scale = prober.domain, prober.output_spec.scale + np.abs(probe.base_logits).max()
    # For each numeric column, the change in the logits at each queried value.
    knots: list[dict[float, np.ndarray]] = [
        {probe.base_point[column]: np.zeros_like(probe.base_logits)}
        for column in domain.numeric_indices
    ]
    pending = [
        (index, value)
        for index, column in enumerate(domain.numeric_indices)
        for value in probe.get_initial_grid(column)
    ]
    errors = []
    while pending and len(pending) <= prober.spendable:
        indices, values = map(np.array, zip(*pending, strict=True))
        with suppress(BudgetExhaustedError):
            outputs = probe.query_axes(domain.numeric_indices[indices], values)
            deltas = prober.output_spec.compute_logits(outputs) - probe.base_logits
            for index, value, delta in zip(indices, values, deltas, strict=True):
                knots[index][value] = delta
        pending = [
            (index, value)
            for index, column in enumerate(domain.numeric_indices)
            if len(knots[index]) < MAX_KNOTS_PER_COLUMN
            for value in probe.get_interval_midpoints(
                column, _find_nonlinear_intervals(knots[index], tolerance=1e-5 * scale)
            )
            if value not in knots[index]
        ]
        surrogate = _build_additive_surrogate(prober, probe, linear_model, knots)
        yield Attempt(surrogate) if pending else prober.evaluate_surrogate(surrogate)
        errors.append(prober.validation_set.compute_error(surrogate))
        if len(errors) > 6 and errors[-1] > max(0.6 * errors[-6], 0.1 * errors[0], 1e-6):
            return  # Five rounds of finer knots have barely helped, so the columns interact.


def _find_nonlinear_intervals(knots: dict[float, np.ndarray], tolerance: float) -> np.ndarray:
    """Return the bounds of the intervals that are neither flat nor collinear with a neighbor."""
    positions = np.array(sorted(knots))
    deltas = np.diff([knots[position] for position in positions], axis=0)
    widths = np.diff(positions)[:, None]
    curvatures = np.abs(np.diff(deltas / widths, axis=0)) * np.minimum(widths[:-1], widths[1:])
    is_collinear = curvatures.max(axis=1) <= tolerance
    is_linear = (
        np.r_[is_collinear, False]
        | np.r_[False, is_collinear]
        | (np.abs(deltas).max(axis=1) < 1e-12)
    )
    return np.column_stack([positions[:-1], positions[1:]])[~is_linear]


def _build_additive_surrogate(
    prober: Prober, probe: AxisProbe, linear_model: Network, knots: list[dict[float, np.ndarray]]
) -> Additive:
    """Return the piecewise-linear model through `knots`. Categories keep their linear weights."""
    domain, weights = prober.domain, linear_model.weights[0].copy()
    weights[: len(knots)] = 0
    low, high = domain.low[domain.numeric_indices], domain.high[domain.numeric_indices]
    positions = [np.array(sorted(column_knots)) for column_knots in knots]
    return Additive(
        prober.output_spec.link,
        weights=weights,
        bias=probe.base_logits - domain.encode_points(probe.base_point[None])[0] @ weights,
        columns=np.arange(len(knots)),
        knots=[
            2 * (values - low[index]) / (high[index] - low[index]) - 1
            for index, values in enumerate(positions)
        ],
        heights=[
            np.array([knots[index][value] for value in values])
            for index, values in enumerate(positions)
        ],
    )


def _fit_best_link(
    design: np.ndarray, outputs: np.ndarray, rounding_error: float
) -> tuple[Network, float]:
    """Return the surrogate with the better link, and its RMSE as a multiple of `rounding_error`."""
    is_truncated = np.abs(outputs.sum(axis=1) - 1).max() > 1.01 * rounding_error * outputs.shape[1]

    def compute_relative_error(surrogate: Network) -> float:
        predicted = np.where(outputs > 0, surrogate.predict_outputs(design), 0)  # As top-k does.
        if is_truncated:
            predicted *= (outputs.sum(axis=1) / predicted.sum(axis=1).clip(1e-300))[:, None]
        residuals = (predicted - outputs)[outputs > 0]
        return float(np.sqrt(np.mean(residuals**2)) / rounding_error)

    surrogates = [fit_weighted_softmax(design, outputs, rounding_error)]
    if not is_truncated:
        surrogates.append(
            refine_linear_surrogate(design, outputs, surrogates[0], "softmax", offset=100)
        )
        # Rounding alone gives a relative error of 1 / sqrt(3), which is 0.58.
        if compute_relative_error(surrogates[-1]) > 0.6 and outputs.shape[1] > 2:
            surrogates.append(
                refine_linear_surrogate(design, outputs, surrogates[0], "one-vs-rest", offset=100)
            )
    best = min(surrogates, key=compute_relative_error)
    return best, compute_relative_error(best)


def _fit_boundary(
    prober: Prober, boundary_design: np.ndarray, degree: int, endpoints: np.ndarray
) -> tuple[SurrogateModel, float]:
    """Return the surface through `boundary_design`, and its agreement on `endpoints`."""
    factors = np.array(
        [*combinations_with_replacement(range(-1, boundary_design.shape[1]), degree)]
    )
    features = compute_polynomial_features(boundary_design, factors)
    weights = np.linalg.svd(features, full_matrices=False).Vh[-1]
    margins = compute_polynomial_features(prober.domain.encode_points(endpoints), factors) @ weights
    agreement = float(np.mean((margins > 0) == prober.oracle.ask(endpoints)[:, 1]))
    # The null vector's sign is arbitrary. A large scale makes the probabilities nearly 0 or 1.
    coefficients = np.outer(weights, [-1, 1]) * (1e4 if agreement >= 0.5 else -1e4)
    surrogate = (
        Polynomial("softmax", factors, coefficients)
        if degree > 1
        else build_linear_surrogate("softmax", coefficients[1:], coefficients[0])
    )
    return surrogate, max(agreement, 1 - agreement)
