"""Gradient ascent from the mean record toward each class, with exact or estimated gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import batched

import numpy as np
from scipy.fft import idctn
from scipy.special import softmax

from leakmeter.data.dataset import MAX_CHUNK_CELL_COUNT
from leakmeter.data.tables.domain import InputDomain
from leakmeter.model_extraction.queries.prober import Prober
from leakmeter.models.classifier.gradients import GradientFunctions

GRADIENT_ASCENT_STEPS = 50
MAX_FINITE_DIFFERENCE_STEPS = 12


def compute_one_vs_rest_weights(scores: np.ndarray) -> np.ndarray:
    """Return score weights for which row i's gradient is parallel to that of class i's log p.

    Unlike that gradient, it does not vanish as p approaches 1.
    """
    one_hot = np.eye(*scores.shape)
    return one_hot - softmax(np.where(one_hot, -np.inf, scores), axis=1)


def run_gradient_ascent(
    domain: InputDomain,
    class_count: int,
    compute_gradients: Callable[[np.ndarray], np.ndarray],
    step_count: int,
) -> np.ndarray:
    """Run projected gradient ascent from `domain.center`, with normalized steps.

    Args:
        domain: The valid points.
        class_count: The number of points to optimize.
        compute_gradients: Maps a design matrix with one row per class to each row's gradient.
        step_count: The number of steps.

    Returns:
        A point for each class, about as far from the center as real records are.
    """
    lower_bounds = domain.design_lower_bounds
    design = np.tile(domain.encode_points(domain.center[None]), (class_count, 1))
    # One-hot columns start almost tied, so that any level can be selected.
    design = np.where(lower_bounds == 0, 0.5 + 1e-6 * design, design)
    stds = 2 * (domain.spread / (domain.high - domain.low).clip(1e-300))[domain.numeric_indices]
    # All steps together cover the typical distance of a record from the center.
    step_size = np.sqrt(np.sum(stds**2) + 2 * len(domain.one_hot_blocks)) / step_count
    for _ in range(step_count):
        gradients = compute_gradients(design)
        can_move = np.where(gradients > 0, design < 1, design > lower_bounds)
        gradients[~can_move] = 0
        norms = np.linalg.norm(gradients, axis=1, keepdims=True).clip(1e-300)
        design = (design + step_size * gradients / norms).clip(lower_bounds, 1)
    return domain.decode_design(design)


def invert_with_gradients(
    domain: InputDomain, class_count: int, gradients: GradientFunctions
) -> np.ndarray:
    """Return a point for each class, by gradient ascent with exact `gradients`."""
    compute_scores, compute_input_gradients = gradients

    def compute_gradients(design: np.ndarray) -> np.ndarray:
        weights = compute_one_vs_rest_weights(compute_scores(design))
        return compute_input_gradients(design, weights)

    return run_gradient_ascent(domain, class_count, compute_gradients, GRADIENT_ASCENT_STEPS)


@dataclass(frozen=True)
class FiniteDifferenceInverter:
    """Runs gradient ascent with gradients that are estimated by finite differences.

    Attributes:
        compute_logits: Maps points to the logits of the target or of a surrogate.
        is_piecewise_constant: Whether small steps change nothing, so that large random ones are
            needed.
    """

    prober: Prober
    compute_logits: Callable[[np.ndarray], np.ndarray]
    is_piecewise_constant: bool

    def reconstruct_classes(self, max_queries: int) -> np.ndarray:
        """Return a point for each class. All start at one point, and share the first gradient."""
        domain = self.prober.domain
        class_count = len(self.prober.output_spec.classes)
        # The number of directions to query for the first gradient, and for each later one.
        first_count = later_count = len(domain.source_column_indices)
        if self.is_piecewise_constant:
            first_count, later_count = max_queries // 2, max(later_count, 50)
        affordable_steps = (max_queries - first_count - 1) // (class_count * (later_count + 1))
        step_count = 1 + int(np.clip(affordable_steps, 0, MAX_FINITE_DIFFERENCE_STEPS))
        if first_count >= max_queries or (self.is_piecewise_constant and step_count == 1):
            first_count = max_queries - 1
        direction_counts = iter([first_count, *[later_count] * step_count])

        def estimate_gradients(design: np.ndarray) -> np.ndarray:
            points, indices = np.unique(domain.decode_design(design), return_inverse=True, axis=0)
            direction_count = next(direction_counts)
            logits, jacobians = zip(
                *(self._estimate_jacobian(point, direction_count, class_count) for point in points),
                strict=True,
            )
            weights = compute_one_vs_rest_weights(np.array(logits)[indices])
            return np.array(
                [row @ jacobians[index] for row, index in zip(weights, indices, strict=True)]
            )

        return run_gradient_ascent(domain, class_count, estimate_gradients, step_count)

    def _estimate_jacobian(
        self, point: np.ndarray, direction_count: int, class_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the logits at `point`, and their Jacobian from `direction_count` queries."""
        domain = self.prober.domain
        logits = self.compute_logits(point[None])[0, :class_count]
        origin = domain.encode_points(point[None])
        jacobian = np.zeros((class_count, origin.size))
        for chunk in batched(
            range(direction_count), max(1, MAX_CHUNK_CELL_COUNT // origin.size), strict=False
        ):
            directions = self._build_directions(origin, np.array(chunk), direction_count)
            points = domain.decode_design(origin + directions)
            steps = domain.encode_points(points) - origin
            deltas = self.compute_logits(points)[:, :class_count] - logits
            if self.is_piecewise_constant:
                deltas -= deltas.mean(axis=0)
            jacobian += deltas.T @ (steps / np.sum(steps**2, axis=1, keepdims=True).clip(1e-12))
        return logits, jacobian

    def _build_directions(
        self, origin: np.ndarray, indices: np.ndarray, direction_count: int
    ) -> np.ndarray:
        """Return the directions at `indices`, out of `direction_count`.

        They are the axes if the count covers them all. Otherwise they are an image's
        lowest-frequency DCT basis functions, or random signs.
        """
        domain, shape, rng = self.prober.domain, self.prober.image_shape, self.prober.rng
        width = origin.size
        is_integer = domain.whole[domain.source_column_indices]
        if direction_count >= width and not self.is_piecewise_constant:
            # Step toward the middle of the range: far enough to change an integer or a level.
            steps = np.where(is_integer, 1.01, 0.25) * np.where(origin > 0, -1, 1)
            steps = np.where(domain.design_lower_bounds == 0, 2, steps)
            return np.where(indices[:, None] == np.arange(width), steps, 0)
        if shape and width == domain.coding.feature_count:
            order = np.argsort(np.indices(shape).sum(axis=0), axis=None, kind="stable")
            # Each direction has a root mean square of 0.1 per pixel, or 0.6 for a mixture.
            is_selected = order[indices % width, None] == np.arange(width)
            spectra = np.where(is_selected, 0.1 * np.sqrt(width), 0)
            if self.is_piecewise_constant:
                # Random mixtures of low frequencies, large enough to change the output.
                is_low = np.argsort(order) < max(16, min(width, direction_count // 20))
                spectra = np.where(is_low, rng.normal(size=spectra.shape), 0)
                spectra = spectra * 0.6 / is_low.mean() ** 0.5
            images = idctn(spectra.reshape(-1, *shape), axes=range(1, len(shape) + 1), norm="ortho")
            return images.reshape(len(indices), -1)
        signs = rng.choice([-1, 1], (len(indices), width))
        return signs * np.where(is_integer | self.is_piecewise_constant, 0.7, 0.15)
