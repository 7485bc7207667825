"""The similarity of reconstructions to the real records of their classes."""

import numpy as np

from leakmeter.core.metrics import IntervalEstimate, StrictBaseModel

SIMILARITY_PERMUTATION_COUNT = 19_999


class ReconstructionSimilarity(StrictBaseModel):
    """The correlation of reconstructions with the class means, both centered over the classes.

    Attributes:
        hits: The number of reconstructions that correlate best with their own class.
        own: The mean correlation with a reconstruction's own class.
        other: The mean of the highest correlation with any other class.
        by_class: Each reconstruction's correlation with its own class, and that class's rank.
        p_value: From a permutation test that assigns reconstructions to classes at random.
    """

    classes: int
    hits: int
    matched: IntervalEstimate
    own: IntervalEstimate
    other: float
    by_class: list[tuple[float, int]]
    p_value: float


def compute_reconstruction_similarity(
    reconstructions: np.ndarray, class_means: np.ndarray, seed: int
) -> ReconstructionSimilarity:
    """Test whether each reconstruction resembles its own class more than the other classes.

    Args:
        reconstructions: A design matrix with one row per class.
        class_means: The mean design row of each class, in the same order.
        seed: The seed of the permutation test.

    Returns:
        The matches and correlations, with 95% intervals.
    """
    class_count = len(class_means)
    # Rounding turns differences from floating-point error into ties, which are not matches.
    correlations = (_normalize_rows(reconstructions) @ _normalize_rows(class_means).T).round(9)
    diagonal = np.diag(correlations)
    ranks = np.sum(correlations >= diagonal[:, None], axis=1)
    permutations = np.random.default_rng(seed).permuted(
        np.tile(np.arange(class_count), (SIMILARITY_PERMUTATION_COUNT, 1)), axis=1
    )
    null_means = correlations[np.arange(class_count), permutations].mean(axis=1)
    mean, margin = diagonal.mean(), 1.96 * diagonal.std() / np.sqrt(class_count - 1)
    return ReconstructionSimilarity(
        classes=class_count,
        hits=np.sum(ranks == 1),
        matched=IntervalEstimate.from_proportion(np.mean(ranks == 1), class_count),
        own=IntervalEstimate.from_bounds(mean, (mean - margin, min(1, mean + margin))),
        other=np.where(np.eye(class_count), -np.inf, correlations).max(axis=1).mean(),
        by_class=list(zip(diagonal, ranks, strict=True)),
        p_value=(np.sum(null_means >= mean - 1e-9) + 1) / (SIMILARITY_PERMUTATION_COUNT + 1),
    )


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    """Center each column, and scale each row to unit length."""
    rows = rows - rows.mean(axis=0)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-9)
