"""Bayesian softmax regression by the Laplace approximation, for active learning from labels."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg
from scipy.special import log_softmax
from sklearn.metrics.pairwise import euclidean_distances

from leakmeter.model_extraction.fitting.linear import append_bias_column, compute_kronecker_gram
from leakmeter.models.surrogate.predictors import (
    Kernel,
    SurrogateModel,
    build_linear_surrogate,
    compute_rbf_kernel,
)

WEIGHT_PRIOR_STD = 1000.0
"""A wide prior, since labels are noise-free. The mode is then near the version space's center."""
MAX_POSTERIOR_NEWTON_STEPS = 60


@dataclass(frozen=True)
class FeatureMap:
    """The identity map, or whitened RBF features around `landmarks` (the Nyström method)."""

    landmarks: np.ndarray | None = None
    gamma: float = 0
    whitening: np.ndarray | None = None

    @classmethod
    def from_landmarks(cls, landmarks: np.ndarray, gamma: float) -> FeatureMap:
        """Return the map whose inner products approximate an RBF kernel with `gamma`."""
        gammas = np.full(landmarks.shape[1], gamma)
        eigenvalues, eigenvectors = np.linalg.eigh(compute_rbf_kernel(landmarks, landmarks, gammas))
        # Drop directions that are rounding noise, or too small to matter under the prior.
        is_significant = eigenvalues > max(1e-10 * eigenvalues[-1], 0.01 / WEIGHT_PRIOR_STD**2)
        return cls(
            landmarks, gamma, eigenvectors[:, is_significant] / np.sqrt(eigenvalues[is_significant])
        )

    def transform(self, design: np.ndarray) -> np.ndarray:
        """Return the features of `design`, with a bias column."""
        if self.landmarks is not None and self.whitening is not None:
            gammas = np.full(design.shape[1], self.gamma)
            design = compute_rbf_kernel(design, self.landmarks, gammas) @ self.whitening
        return append_bias_column(design)

    def to_surrogate(self, weights: np.ndarray) -> SurrogateModel:
        """Return the softmax model with `weights` on these features."""
        if self.landmarks is None or self.whitening is None:
            return build_linear_surrogate("softmax", weights[:-1], weights[-1])
        return Kernel(
            "softmax",
            centers=self.landmarks,
            gammas=np.full(self.landmarks.shape[1], self.gamma),
            weights=self.whitening @ weights[:-1],
            bias=weights[-1],
        )


@dataclass(frozen=True)
class LaplacePosterior:
    """A Gaussian approximation of the posterior over the weights.

    Attributes:
        surrogate: The model at the mode.
        log_evidence: The log marginal likelihood, which compares feature maps without held-out
            labels.
        contrasts: An orthonormal basis of the score differences, with one row per class.
        cholesky_factor: The lower Cholesky factor of the Hessian at the mode.
    """

    surrogate: SurrogateModel
    log_evidence: float
    feature_map: FeatureMap
    contrasts: np.ndarray
    cholesky_factor: np.ndarray

    def select_most_informative_rows(self, design: np.ndarray, count: int) -> list[int]:
        """Greedily select the rows of highest margin variance, given the earlier selections."""
        top_class, second_class = np.argsort(-self.surrogate.compute_scores(design), axis=1).T[:2]
        differences = self.contrasts[top_class] - self.contrasts[second_class]
        features = self.feature_map.transform(design)
        margins = (differences[:, :, None] * features[:, None]).reshape(len(design), -1)
        whitened = linalg.solve_triangular(self.cholesky_factor, margins.T, lower=True).T
        indices = []
        for _ in range(min(count, len(design))):
            indices.append(int(np.einsum("ij,ij->i", whitened, whitened).argmax()))
            # A label on the boundary observes that margin with variance 4.
            row = whitened[indices[-1]].copy()
            variance = row @ row + 4
            whitened -= np.outer(whitened @ row, row / (variance + np.sqrt(4 * variance)))
            whitened[indices[-1]] = 0
        return indices


def fit_laplace_posterior(
    feature_map: FeatureMap, design: np.ndarray, labels: np.ndarray
) -> LaplacePosterior:
    """Fit the posterior to one-hot `labels` by Newton's method with backtracking."""
    features, precision = feature_map.transform(design), WEIGHT_PRIOR_STD**-2
    contrasts = linalg.null_space(np.ones((1, labels.shape[1])))
    weights = np.zeros((contrasts.shape[1], features.shape[1]))

    def compute_log_probabilities(weights: np.ndarray) -> np.ndarray:
        return log_softmax(features @ weights.T @ contrasts.T, axis=1)

    def compute_loss(weights: np.ndarray) -> float:
        return float(
            precision * np.sum(weights**2) / 2 - np.sum(labels * compute_log_probabilities(weights))
        )

    for _ in range(MAX_POSTERIOR_NEWTON_STEPS):
        probabilities = np.exp(compute_log_probabilities(weights))
        is_uncertain = probabilities.max(axis=1) < 1 - 1e-9  # Others add no curvature.
        centered = contrasts - (probabilities[is_uncertain] @ contrasts)[:, None]
        row_hessians = (centered * probabilities[is_uncertain, :, None]).mT @ centered
        hessian = compute_kronecker_gram(features[is_uncertain], row_hessians)
        hessian += precision * np.eye(weights.size)
        gradient = ((probabilities - labels) @ contrasts).T @ features + precision * weights
        factor = np.linalg.cholesky(hessian)
        step = linalg.cho_solve((factor, True), gradient.ravel()).reshape(weights.shape)
        if np.sum(step * gradient) < 0.01:  # The squared Newton decrement.
            break
        loss = compute_loss(weights)
        while compute_loss(weights - step) > loss:
            step /= 2
        weights = weights - step
    return LaplacePosterior(
        surrogate=feature_map.to_surrogate(weights.T @ contrasts.T),
        log_evidence=-compute_loss(weights) - np.log(np.diag(factor) * WEIGHT_PRIOR_STD).sum(),
        feature_map=feature_map,
        contrasts=contrasts,
        cholesky_factor=factor,
    )


def select_farthest_points(
    design: np.ndarray, count: int, existing_points: np.ndarray | None = None
) -> np.ndarray:
    """Return row indices by farthest-first traversal, also avoiding `existing_points`."""
    min_distances = np.full(len(design), np.inf)
    if existing_points is not None:
        min_distances = euclidean_distances(design, existing_points, squared=True).min(axis=1)
    squared_norms, indices = np.sum(design**2, axis=1), []
    for _ in range(min(count, len(design))):
        indices.append(index := int(min_distances.argmax()))
        min_distances = np.minimum(
            min_distances, squared_norms + squared_norms[index] - 2 * design @ design[index]
        )
    return np.array(indices, dtype=int)
