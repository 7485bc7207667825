"""A cutting-plane attack: each label halves the set of linear models that are consistent."""

from collections.abc import Iterator

import numpy as np
from scipy.optimize import linprog

from leakmeter.core.attacks import Need
from leakmeter.model_extraction.attacks import label_only_extraction_attack
from leakmeter.model_extraction.fitting.linear import append_bias_column
from leakmeter.model_extraction.queries.boundary import (
    project_onto_hyperplanes,
    sample_domain_corners,
)
from leakmeter.model_extraction.queries.prober import Attempt, Prober
from leakmeter.models.surrogate.predictors import build_linear_surrogate

VERSION_SPACE_CANDIDATE_COUNT = 32
LINEARITY_TEST_INTERVAL = 10
MARGIN_UNCERTAINTY_TOLERANCE = 3e-7
MAX_VERSION_SPACE_STALLED_STEPS = 30


@label_only_extraction_attack(
    "version-space",
    paper="our own, by cutting planes",
    needs=[Need.LABELS, Need.TWO_CLASSES, Need.FEW_UNKNOWNS],
    cost="about 10 queries a column for 99.9%, one at a time",
    turn=4,
)
def run_version_space(prober: Prober) -> Iterator[Attempt]:
    """Extracts a linear model from labels, by querying where consistent models disagree most.

    Every tenth query lies off the boundary. If the target is not linear, one of those soon leaves
    no consistent model, and the attack ends.
    """
    if not prober.query_until_two_labels():
        return
    oracle, domain = prober.oracle, prober.domain
    design, labels = prober.get_training_data()
    constraints = _build_constraints(design, labels)
    theta, reported_count, stalled_steps = _find_feasible_point(constraints), 0, 0
    while theta is not None and labels.shape[1] == 2:
        theta, inverse_hessian = compute_analytic_center(constraints, theta)
        tests_linearity = len(constraints) % LINEARITY_TEST_INTERVAL == 0
        point, uncertainty = _select_query(prober, theta, inverse_hessian, tests_linearity)
        has_converged = stalled_steps >= MAX_VERSION_SPACE_STALLED_STEPS or (
            not tests_linearity and uncertainty < MARGIN_UNCERTAINTY_TOLERANCE
        )
        # Yield a surrogate whenever the query count has grown by 4%, and at the end.
        if oracle.query_count > 1.04 * reported_count or has_converged or not prober.spendable:
            reported_count = oracle.query_count
            coefficients = np.outer(theta, [-0.5, 0.5]) / max(
                uncertainty, MARGIN_UNCERTAINTY_TOLERANCE
            )
            yield Attempt(
                build_linear_surrogate("softmax", coefficients[:-1], coefficients[-1]),
                exact=has_converged,
            )
        if has_converged or not prober.spendable:
            return
        previous_count, labels = oracle.query_count, oracle.ask(point)
        (constraint,) = _build_constraints(domain.encode_points(point), labels)
        constraints = np.vstack([constraints, constraint])
        stalled_steps = 0 if oracle.query_count > previous_count else stalled_steps + 1
        # The new constraint passes through theta. Half a Dikin radius stays in the feasible set.
        radius = np.sqrt(constraint @ inverse_hessian @ constraint)
        if constraint @ theta < radius / 2:
            theta = theta + 0.5 * inverse_hessian @ constraint / radius
        if (constraints @ theta).min() <= 0:
            theta = _find_feasible_point(constraints)


def compute_analytic_center(
    constraints: np.ndarray, theta: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Minimize -Σ log(s·θ) + n‖θ‖²/2 over the n `constraints` s, from a feasible `theta`.

    Returns:
        The minimizer and the inverse Hessian there.
    """
    for _ in range(200):  # Damped Newton steps. An approximate center is enough.
        scaled = constraints / (constraints @ theta)[:, None]
        inverse_hessian = np.linalg.inv(scaled.T @ scaled + len(constraints) * np.eye(len(theta)))
        gradient = len(constraints) * theta - scaled.sum(axis=0)
        step = inverse_hessian @ gradient
        if (decrement := np.sqrt(abs(gradient @ step))) < 0.2:
            break
        while (constraints @ (candidate := theta - step / (1 + decrement))).min() <= 0:
            step /= 2
        theta = candidate
    return theta, inverse_hessian


def _build_constraints(design: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return rows s such that a model θ gives the one-hot `labels` if every s·θ is positive."""
    return append_bias_column(design) * np.where(labels[:, :1] == 1, -1, 1)


def _find_feasible_point(constraints: np.ndarray) -> np.ndarray | None:
    """Return the maximum-margin parameters, or None if no linear model is consistent."""
    width = constraints.shape[1]
    result = linprog(
        -np.eye(width + 1)[-1],
        append_bias_column(-constraints),
        np.zeros(len(constraints)),
        bounds=(-1, 1),
    )
    return result.x[:-1] if result.success and (constraints @ result.x[:-1]).min() > 1e-10 else None


def _select_query(
    prober: Prober, theta: np.ndarray, inverse_hessian: np.ndarray, tests_linearity: bool
) -> tuple[np.ndarray, float]:
    """Return the next point to query, and the uncertainty of its margin."""
    domain, rng = prober.domain, prober.rng
    # Fewer points of a discrete domain lie close to the boundary, so it needs more candidates.
    point_count = VERSION_SPACE_CANDIDATE_COUNT * (1 if domain.is_continuous else 8)
    points = np.vstack(
        [sample_domain_corners(domain, point_count // 2, rng), prober.draw(point_count // 2)]
    )
    weights = theta[:-1, None]

    def compute_margins(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the uncertainty of each point's margin, and its absolute margin."""
        rows = append_bias_column(domain.encode_points(points))
        return np.sqrt(np.abs(np.sum(rows @ inverse_hessian * rows, axis=1))), np.abs(rows @ theta)

    boundary_points = project_onto_hyperplanes(domain, points, weights, theta[-1:])
    uncertainty, margin = compute_margins(boundary_points)
    if not tests_linearity:
        index = np.argmax(uncertainty - margin / 2)
        return boundary_points[[index]], float(uncertainty[index])
    # The margin is log-uniform between the smallest that is already certain and a typical one.
    log_bounds = np.log(
        [2 * np.sqrt(len(theta)) * np.median(uncertainty), compute_margins(points)[1].mean()]
    )
    offset = rng.choice([-1, 1]) * np.exp(
        log_bounds[0] + rng.random() * np.diff(log_bounds).clip(0)
    )
    point = project_onto_hyperplanes(domain, points[-1:], weights, theta[-1:] + offset)
    return point, float(uncertainty.max())
