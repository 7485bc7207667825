"""Levenberg-Marquardt, for problems that can build their normal equations without a Jacobian."""

from collections.abc import Callable

import numpy as np
from scipy import linalg

MAX_LEAST_SQUARES_PARAMETERS = 4200
"""Time is cubic in the number of parameters, and memory is quadratic."""
CONVERGED_MSE = 1e-18
MAX_DAMPING_ATTEMPTS = 12


def solve_damped_system(
    gram: np.ndarray, damping: float | np.ndarray, vector: np.ndarray
) -> np.ndarray:
    """Solve `(gram + diag(damping)) @ x = vector` for x by Cholesky factorization.

    Raises:
        LinAlgError: If the damped matrix is not positive definite.
    """
    damped = gram.copy()
    damped.flat[:: len(gram) + 1] += damping
    # The transpose is the same matrix in Fortran order, which LAPACK takes without a copy.
    factor = linalg.cho_factor(damped.T, lower=True, overwrite_a=True, check_finite=False)
    return linalg.cho_solve(factor, vector, check_finite=False)


def solve_levenberg_marquardt(
    initial_parameters: np.ndarray,
    compute_residuals: Callable[[np.ndarray], np.ndarray],
    compute_normal_equations: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]],
    *,
    max_steps: int,
    weight_decay: float = 0,
    max_stalled_steps: int = 6,
) -> tuple[np.ndarray, float]:
    """Minimize the sum of squared residuals, with a weight decay that shrinks as they do.

    Args:
        initial_parameters: The starting point.
        compute_residuals: Returns the residuals r at some parameters.
        compute_normal_equations: Returns JᵀJ and Jᵀr from some parameters and their residuals.
        max_steps: The maximum number of accepted steps.
        weight_decay: The initial L2 penalty.
        max_stalled_steps: Stop when this many steps together reduce the MSE by less than a third.

    Returns:
        The parameters and their mean squared residual.
    """
    parameters, residuals = initial_parameters, compute_residuals(initial_parameters)
    damping = 1.0
    mse_history = [float(np.mean(residuals**2))]

    def compute_cost(x: np.ndarray, r: np.ndarray) -> float:
        return float(np.sum(r**2) + weight_decay * x @ x)

    while len(mse_history) <= max_steps and mse_history[-1] > CONVERGED_MSE:
        gram, gradient = compute_normal_equations(parameters, residuals)
        for _ in range(MAX_DAMPING_ATTEMPTS):
            try:
                candidate = parameters - solve_damped_system(
                    gram, damping + weight_decay, gradient + weight_decay * parameters
                )
            except linalg.LinAlgError:
                damping *= 10
                continue
            with np.errstate(over="ignore", invalid="ignore"):
                new_residuals = compute_residuals(candidate)
                if compute_cost(candidate, new_residuals) < compute_cost(parameters, residuals):
                    break
            damping *= 5
        else:
            break
        parameters, residuals = candidate, new_residuals
        damping /= 4
        mse_history.append(float(np.mean(residuals**2)))
        weight_decay = min(weight_decay, max(weight_decay / 4, 3 * mse_history[-1]))
        if (
            len(mse_history) > max_stalled_steps
            and mse_history[-1] > mse_history[-1 - max_stalled_steps] * 2 / 3
        ):
            break
    return parameters, mse_history[-1]
