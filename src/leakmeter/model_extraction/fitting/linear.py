"""Fitting linear surrogates, also to rounded, truncated or one-vs-rest probabilities."""

import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import null_space
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from leakmeter.models.surrogate.predictors import (
    LinkFunction,
    Network,
    apply_link,
    build_linear_surrogate,
)
from leakmeter.stats.least_squares import solve_damped_system, solve_levenberg_marquardt

UNSEEN_CLASS_LOGIT = -1e3


@dataclass(frozen=True)
class NormalizedLogits:
    """Standardized logits. `values @ inverse_transform_matrix + mean` restores them."""

    values: np.ndarray
    inverse_transform_matrix: np.ndarray
    mean: np.ndarray

    @classmethod
    def from_logits(cls, logits: np.ndarray, is_shift_invariant: bool) -> Self:
        """Standardize `logits`. If `is_shift_invariant`, drop their constant direction."""
        width, mean = logits.shape[1], logits.mean(axis=0)
        basis = null_space(np.ones((1, width))) if is_shift_invariant else np.eye(width)
        values = (logits - mean) @ basis
        std = values.std() or 1.0
        return cls(values / std, basis.T * std, mean)

    def denormalize_output_layer(self, output_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights and bias for raw logits. The last row of the argument is its bias."""
        return (
            output_weights[:-1] @ self.inverse_transform_matrix,
            output_weights[-1] @ self.inverse_transform_matrix + self.mean,
        )


def append_bias_column(design: np.ndarray) -> np.ndarray:
    """Return `design` with a last column of ones."""
    return np.column_stack([design, np.ones(len(design), design.dtype)])


def fit_least_squares(
    design: np.ndarray, logits: np.ndarray, link: LinkFunction, ridge: float = 1e-9
) -> Network:
    """Fit `logits` by ridge regression. With too few rows, return the minimum-norm solution."""
    center, mean = design.mean(axis=0), logits.mean(axis=0)
    design, logits = design - center, logits - mean
    ridge *= len(design)
    if len(design) < design.shape[1]:
        weights = design.T @ solve_damped_system(design @ design.T, ridge, logits)
    else:
        weights = solve_damped_system(design.T @ design, ridge, design.T @ logits)
    return build_linear_surrogate(link, weights, mean - center @ weights)


def fit_logistic_surrogate(design: np.ndarray, labels: np.ndarray) -> Network:
    """Fit softmax regression with minimal regularization, since `labels` are noise-free."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        model = LogisticRegression(alpha=1e-5, max_iter=500, tol=1e-7)
        model.fit(design, labels.argmax(axis=1))
    weights = np.zeros((design.shape[1], labels.shape[1]))
    bias = np.full(labels.shape[1], UNSEEN_CLASS_LOGIT)
    bias[model.classes_[0]] = 0
    # For two classes, scikit-learn has coefficients only for the second.
    fitted_classes = model.classes_[-len(model.coef_) :]
    weights[:, fitted_classes], bias[fitted_classes] = model.coef_.T, model.intercept_
    return build_linear_surrogate("softmax", weights, bias)


def compute_kronecker_gram(inputs: np.ndarray, row_matrices: np.ndarray) -> np.ndarray:
    """Return the sum over rows of M ⊗ x xᵀ, for M in `row_matrices` and x in `inputs`."""
    classes = range(row_matrices.shape[1])
    upper_blocks = {
        (j, k): (inputs.T * row_matrices[:, j, k]) @ inputs for j in classes for k in classes[j:]
    }
    return np.block([[upper_blocks[min(j, k), max(j, k)] for k in classes] for j in classes])


def fit_weighted_softmax(design: np.ndarray, outputs: np.ndarray, max_error: float) -> Network:
    """Fit log p by least squares with weights p², since each p has an error up to `max_error`.

    Each row's unknown normalizer is eliminated in closed form.
    """
    inputs = append_bias_column(design)
    weights = np.maximum(outputs**2, 0.05 * max_error**2)  # A zero keeps a small weight.
    row_matrices = -weights[:, :, None] * weights[:, None] / weights.sum(axis=1)[:, None, None]
    row_matrices += weights[:, :, None] * np.eye(outputs.shape[1])
    weighted_logs = np.einsum("njk,nk->nj", row_matrices, np.log(outputs.clip(max_error)))
    gram = compute_kronecker_gram(inputs, row_matrices)
    ridge = max(max_error**2, 1e-13 * gram.trace())
    parameters = solve_damped_system(gram, ridge, (weighted_logs.T @ inputs).ravel())
    coefficients = parameters.reshape(outputs.shape[1], -1).T
    return build_linear_surrogate("softmax", coefficients[:-1], coefficients[-1])


def refine_linear_surrogate(
    design: np.ndarray, outputs: np.ndarray, initial: Network, link: LinkFunction, offset: float
) -> Network:
    """Fit log(p + `offset`) under `link`, starting from `initial`. A large offset fits p itself."""
    inputs, class_count = append_bias_column(design), outputs.shape[1]

    def compute_scores(parameters: np.ndarray) -> np.ndarray:
        return inputs @ parameters.reshape(class_count, -1).T

    def compute_residuals(parameters: np.ndarray) -> np.ndarray:
        predicted = apply_link(compute_scores(parameters), link)
        return np.log((predicted + offset) / (outputs + offset)) * max(1, offset)

    def build_normal_equations(
        parameters: np.ndarray, errors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        predicted = apply_link(compute_scores(parameters), link)
        link_derivatives = (
            expit(-compute_scores(parameters)) if link == "one-vs-rest" else np.ones_like(predicted)
        )
        loss_derivatives = predicted / (predicted + offset) * max(1, offset)
        jacobians = (
            loss_derivatives[:, :, None]
            * (np.eye(class_count) - predicted[:, None])
            * link_derivatives[:, None]
        )
        gradient = np.einsum("nj,njk->nk", errors, jacobians).T @ inputs
        row_matrices = jacobians.transpose(0, 2, 1) @ jacobians
        return compute_kronecker_gram(inputs, row_matrices), gradient.ravel()

    parameters = np.vstack([*initial.weights, *initial.biases]).T.ravel()
    parameters, _ = solve_levenberg_marquardt(
        parameters, compute_residuals, build_normal_equations, max_steps=60, max_stalled_steps=10
    )
    coefficients = parameters.reshape(class_count, -1).T
    return build_linear_surrogate(link, coefficients[:-1], coefficients[-1])
