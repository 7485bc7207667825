"""Fitting a sum of Gaussians, with unknown centers and widths, to the target's logits."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import Bounds

from leakmeter.model_extraction.fitting.hidden_layer import (
    compute_normal_equations,
    minimize_lbfgs,
    prune_hidden_units,
)
from leakmeter.model_extraction.fitting.linear import NormalizedLogits, append_bias_column
from leakmeter.models.surrogate.predictors import Kernel, LinkFunction, compute_rbf_kernel
from leakmeter.stats.least_squares import (
    MAX_LEAST_SQUARES_PARAMETERS,
    solve_damped_system,
    solve_levenberg_marquardt,
)

MAX_RBF_TRAINING_OPERATIONS = 1e10
MAX_RBF_REFINEMENT_OPERATIONS = 1e11
MAX_RBF_CENTER_COORDINATE = 1.25
"""The target's training rows may lie slightly outside the sample's range."""
RBF_REFINEMENT_MSE_THRESHOLD = 1e-4
RBF_CONVERGENCE_MSE_THRESHOLD = 1e-13
MAX_RBF_REFINEMENT_CYCLES = 6


@dataclass(frozen=True)
class RbfComponents:
    """RBF centers during training. Each column has its own gamma, since its scaling is unknown."""

    centers: np.ndarray
    log_gammas: np.ndarray

    @property
    def parameter_vector(self) -> np.ndarray:
        """The centers and the log-gammas as one vector, for the optimizers."""
        return np.concatenate([self.centers.ravel(), self.log_gammas])

    def with_parameters(self, parameters: np.ndarray) -> Self:
        """Return a copy whose `parameter_vector` is `parameters`."""
        centers, log_gammas = np.split(parameters, [self.centers.size])
        return replace(self, centers=centers.reshape(self.centers.shape), log_gammas=log_gammas)

    @property
    def gammas(self) -> np.ndarray:
        """The gamma of each column, bounded so that the kernel cannot overflow."""
        return np.exp(self.log_gammas.clip(-20, 10))

    def compute_activations(self, design: np.ndarray) -> np.ndarray:
        """Return the kernel between each row of `design` and each center."""
        return compute_rbf_kernel(design, self.centers, self.gammas)

    def solve_output_weights(
        self, design: np.ndarray, targets: np.ndarray, ridge: float = 1e-14
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the activations, the ridge-regression weights on them, and the residuals."""
        activations = append_bias_column(self.compute_activations(design))
        gram = activations.T @ activations
        output_weights = solve_damped_system(
            gram, ridge * np.diag(gram) + 1e-100, activations.T @ targets
        )
        return activations[:, :-1], output_weights, activations @ output_weights - targets

    def to_surrogate(
        self, design: np.ndarray, targets: NormalizedLogits, link: LinkFunction
    ) -> Kernel:
        """Return the kernel model that predicts the raw logits of `targets` from `design`."""
        output_weights = self.solve_output_weights(design, targets.values)[1]
        return Kernel(
            link, self.centers, self.gammas, *targets.denormalize_output_layer(output_weights)
        )


def fit_rbf_components(
    initial_centers: np.ndarray, design: np.ndarray, logits: np.ndarray, rng: np.random.Generator
) -> RbfComponents:
    """Fit the centers and gammas by L-BFGS, and refine them if the fit is close.

    Args:
        initial_centers: The starting points. Refinement may remove some.
        design: The queried points.
        logits: The target's normalized logits for `design`.
        rng: The source of the offsets of split centers.

    Returns:
        The fitted centers and gammas.
    """
    column_count = design.shape[1]
    components = RbfComponents(initial_centers, np.full(column_count, np.log(2 / column_count)))
    components = _optimize_components(components, design, logits, tie_gammas=True)
    components = _optimize_components(components, design, logits, tie_gammas=False)
    *_, residuals = components.solve_output_weights(design, logits)
    parameter_count = len(initial_centers) * (column_count + logits.shape[1])
    if (
        np.mean(residuals**2) < RBF_REFINEMENT_MSE_THRESHOLD
        and parameter_count <= MAX_LEAST_SQUARES_PARAMETERS
    ):
        return _prune_and_split_centers(components, design, logits, rng)
    return components


def _optimize_components(
    components: RbfComponents, design: np.ndarray, targets: np.ndarray, *, tie_gammas: bool
) -> RbfComponents:
    """Run L-BFGS on the centers and gammas, with the weights eliminated by variable projection.

    With `tie_gammas`, the gammas keep their ratios.
    """
    squares, center_count = design**2, len(components.centers)
    ridge = 1e-8
    # An exponential counts as 30 multiplications.
    operations_per_step = len(design) * center_count * (design.shape[1] + center_count + 30)
    max_steps = int(np.clip(MAX_RBF_TRAINING_OPERATIONS // operations_per_step, 30, 300))

    def compute_objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        current = components.with_parameters(parameters)
        activations, output_weights, errors = current.solve_output_weights(design, targets, ridge)
        sensitivities = (errors @ output_weights[:-1].T) * activations
        total, moment = sensitivities.sum(axis=0), sensitivities.T @ design
        center_gradient = 2 * current.gammas * (moment - total[:, None] * current.centers)
        second_moment = sensitivities.sum(axis=1) @ squares + total @ current.centers**2
        gamma_gradient = -current.gammas * (
            second_moment - 2 * np.sum(moment * current.centers, axis=0)
        )
        if tie_gammas:
            gamma_gradient[:] = gamma_gradient.mean()
        penalty = ridge * np.sum(activations**2, axis=0) @ np.sum(output_weights[:-1] ** 2, axis=1)
        return (
            (np.sum(errors**2) + penalty) / 2,
            np.concatenate([center_gradient.ravel(), gamma_gradient]),
        )

    limits = np.repeat(
        [MAX_RBF_CENTER_COORDINATE, np.inf], [components.centers.size, len(components.log_gammas)]
    )
    initial = components.parameter_vector.clip(-limits, limits)
    return components.with_parameters(
        minimize_lbfgs(compute_objective, initial, max_steps, Bounds(-limits, limits))
    )


def _prune_components(
    components: RbfComponents, design: np.ndarray, targets: np.ndarray, tolerance: float
) -> RbfComponents:
    """Remove each center whose removal adds at most `tolerance` times the error."""
    indices = prune_hidden_units(components.compute_activations(design), targets, tolerance)[0]
    return replace(components, centers=components.centers[indices])


def _refine_components(
    components: RbfComponents, design: np.ndarray, targets: np.ndarray
) -> tuple[RbfComponents, float]:
    """Run Levenberg-Marquardt with variable projection. Return the components and their MSE."""
    coordinate_count = components.centers.size
    max_steps = int(
        np.clip(MAX_RBF_REFINEMENT_OPERATIONS // (len(design) * coordinate_count**2), 15, 60)
    )

    def compute_residuals(parameters: np.ndarray) -> np.ndarray:
        current = components.with_parameters(parameters)
        return current.solve_output_weights(design, targets)[2]

    def build_normal_equations(
        parameters: np.ndarray, errors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        current = components.with_parameters(parameters)
        activations, output_weights, _ = current.solve_output_weights(design, targets)
        offsets = design[:, None] - current.centers
        unit_jacobian = offsets * (2 * current.gammas) * activations[:, :, None]
        gram, gradient = compute_normal_equations(
            unit_jacobian,
            activations,
            output_weights,
            errors,
            shared_jacobian=output_weights[:-1].T @ (unit_jacobian * offsets / -2),
        )
        # The Schur complement discounts changes that the output weights can compensate for.
        weight_indices = np.arange(coordinate_count, coordinate_count + output_weights.size)
        other_indices = np.delete(np.arange(len(gram)), weight_indices)
        block = gram[np.ix_(weight_indices, weight_indices)]
        cross_block = gram[np.ix_(weight_indices, other_indices)]
        correction = cross_block.T @ solve_damped_system(
            block, 1e-14 * np.diag(block) + 1e-100, cross_block
        )
        return gram[np.ix_(other_indices, other_indices)] - correction, gradient[other_indices]

    parameters, mse = solve_levenberg_marquardt(
        components.parameter_vector,
        compute_residuals,
        build_normal_equations,
        max_steps=max_steps,
        max_stalled_steps=max_steps // 3,
    )
    return components.with_parameters(parameters), mse


def _prune_and_split_centers(
    components: RbfComponents, design: np.ndarray, logits: np.ndarray, rng: np.random.Generator
) -> RbfComponents:
    """Prune centers and split the highest-weighted ones, while that halves the error.

    A center with a large weight may represent two training rows.
    """
    center_count, best, best_mse = len(components.centers), components, np.inf
    for _ in range(MAX_RBF_REFINEMENT_CYCLES):
        components, mse = _refine_components(
            _prune_components(components, design, logits, tolerance=0.3), design, logits
        )
        has_improved = mse < best_mse / 2
        if mse < best_mse:
            best, best_mse = components, mse
        if best_mse < RBF_CONVERGENCE_MSE_THRESHOLD or not has_improved:
            break
        components = _prune_components(components, design, logits, tolerance=0.3)
        _, output_weights, _ = components.solve_output_weights(design, logits)
        order = np.argsort(-np.sum(output_weights[:-1] ** 2, axis=1))
        top_centers = components.centers[order[: center_count - len(components.centers)]]
        new_centers = top_centers + rng.normal(0, 0.03, top_centers.shape)
        components = replace(components, centers=np.vstack([components.centers, new_centers]))
    if best_mse < RBF_CONVERGENCE_MSE_THRESHOLD:
        best, _ = _refine_components(
            _prune_components(best, design, logits, tolerance=3), design, logits
        )
    return best
