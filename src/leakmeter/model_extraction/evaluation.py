"""Metrics that compare surrogates with the target, and a kernel's centers with real rows."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from leakmeter.core.metrics import IntervalEstimate, StrictBaseModel
from leakmeter.stats.significance import SIGNIFICANCE_LEVEL, compute_sign_test_p_value

ExtractionFinding = Literal["exact", "close", "partial", "none", "constant"]
MIN_CLOSE_AGREEMENT = 0.99
AGREEMENT_LEVELS = (0.9, 0.99, 0.999)
AGREEMENT_RELATIVE_TOLERANCE = 0.01
"""Two predicted values agree if they differ by at most this fraction of the standard deviation."""
MAX_EXACT_DISTANCE = 1e-4
MAX_SOLVED_DISTANCE = 1e-7
MAX_RECOVERY_ERROR_FRACTION = 1 / 32
"""The largest mean error of a recovered row, as a fraction of each column's range."""
MIN_RECOVERY_DISTANCE_RATIO = 5
"""A center must also be this many times closer to the row than the row's nearest neighbor is."""


class AgreementMetrics(StrictBaseModel):
    """The agreement between a surrogate and the target on one set of rows.

    Attributes:
        share: The fraction of rows on which they agree.
        baseline: The agreement of the best constant prediction.
        beats_baseline: Whether `share` exceeds `baseline` by a sign test.
        distance: The mean total variation distance. For scores and values, the mean error divided
            by their standard deviation.
    """

    rows: int
    share: IntervalEstimate
    baseline: IntervalEstimate
    beats_baseline: bool
    distance: IntervalEstimate | None


class FidelityMetrics(StrictBaseModel):
    """The agreement on held-out sample rows (`test`) and on uniform points of the domain."""

    test: AgreementMetrics
    uniform: AgreementMetrics

    @property
    def agreements_by_split(self) -> dict[str, AgreementMetrics]:
        """The agreement on each set of scoring rows, by name."""
        return {"test": self.test, "uniform": self.uniform}

    @property
    def min_agreement(self) -> float:
        """The lower of the two agreements."""
        return min(self.test.share.value, self.uniform.share.value)


class AgreementCheckpoint(StrictBaseModel):
    """The agreement of the attacker's best surrogate after a number of queries."""

    queries: int
    attack: str
    test: float
    uniform: float


class AgreementCost(StrictBaseModel):
    """The query count from which both agreements stay at a level, or None if they never do.

    `resolved` is true if enough rows were scored to expect one disagreement at that level.
    """

    agreement: float
    queries: int | None
    money: float | None
    resolved: bool


class RowRecoveryMetrics(StrictBaseModel):
    """The match between a kernel's centers and known rows. Errors are fractions of column ranges.

    Attributes:
        rows: The indices of the known rows that were recovered.
        baseline: The median distance from a known row to its nearest neighbor.
    """

    centers: int
    against: str
    rows: list[int]
    error: float | None
    baseline: float


def compute_agreement(
    expected: np.ndarray,
    predicted: np.ndarray,
    distances: np.ndarray | None,
    tolerance: float | None,
) -> AgreementMetrics:
    """Compare a surrogate's outputs with the target's, and with the best constant prediction.

    Args:
        expected: The target's output matrix.
        predicted: The surrogate's output matrix.
        distances: The distance between them for each row, or None for labels.
        tolerance: The largest difference at which values agree, or None to compare labels.

    Returns:
        The metrics, with 95% intervals.
    """
    if tolerance is None:
        labels = expected.argmax(axis=1)
        hits = predicted.argmax(axis=1) == labels
        baseline_hits = labels == np.bincount(labels).argmax()
    else:
        hits = np.abs(predicted - expected).max(axis=1) <= tolerance
        values, counts = np.unique(expected, axis=0, return_counts=True)
        constants = (values[counts.argmax()], np.median(expected, axis=0))
        baseline_hits = max(
            (np.abs(constant - expected).max(1) <= tolerance for constant in constants), key=np.sum
        )
    mean_distance = None
    if distances is not None:
        mean, margin = distances.mean(), 1.96 * distances.std() / np.sqrt(len(distances))
        mean_distance = IntervalEstimate.from_bounds(mean, (max(0, mean - margin), mean + margin))
    return AgreementMetrics(
        rows=len(expected),
        share=IntervalEstimate.from_proportion(hits.mean(), len(hits)),
        baseline=IntervalEstimate.from_proportion(baseline_hits.mean(), len(hits)),
        beats_baseline=compute_sign_test_p_value(hits, baseline_hits) < SIGNIFICANCE_LEVEL,
        distance=mean_distance,
    )


def classify_extraction_finding(
    fidelity: FidelityMetrics | None,
    *,
    is_claimed_exact: bool,
    has_varying_predictions: bool,
    rounding_step: float,
) -> ExtractionFinding:
    """Classify an extraction's outcome.

    Args:
        fidelity: The surrogate's metrics, or None if there is no surrogate.
        is_claimed_exact: Whether the attack stopped because it considered the surrogate exact.
        has_varying_predictions: Whether the target's outputs differ between scoring rows.
        rounding_step: The step that the target's probabilities are rounded to, or 0.

    Returns:
        "constant" if agreement is trivial, "none" if the surrogate is no better than a constant,
        and otherwise "exact", "close" or "partial".
    """
    if not has_varying_predictions:
        return "constant"
    if fidelity is None:
        return "none"
    splits = fidelity.agreements_by_split.values()
    distances = [split.distance.value for split in splits if split.distance]
    # If the target nearly always predicts one label, its scores can still show an exact copy.
    scores_match = bool(distances) and max(distances) <= MAX_EXACT_DISTANCE + rounding_step
    beats_baseline = any(split.beats_baseline for split in splits)
    # A tree can match every scoring row and still lack a leaf. An incorrect formula cannot.
    is_solved = scores_match and 0 < max(distances) < MAX_SOLVED_DISTANCE
    is_claim_supported = scores_match if distances else beats_baseline
    if fidelity.min_agreement == 1 and (is_solved or (is_claimed_exact and is_claim_supported)):
        return "exact"
    if beats_baseline:
        return "close" if fidelity.min_agreement >= MIN_CLOSE_AGREEMENT else "partial"
    return "constant" if all(split.baseline.value == 1 for split in splits) else "none"


def compute_agreement_costs(
    curve: Sequence[AgreementCheckpoint], fidelity: FidelityMetrics, price: float | None
) -> list[AgreementCost]:
    """Return the cost of each of `AGREEMENT_LEVELS` that a constant prediction does not reach.

    Args:
        curve: The checkpoints in order of query count.
        fidelity: The final surrogate's metrics.
        price: The price of one query, if known.
    """
    agreements = [min(checkpoint.test, checkpoint.uniform) for checkpoint in reversed(curve)]
    sustained = np.minimum.accumulate(agreements or [0])[::-1]
    row_count = min(fidelity.test.rows, fidelity.uniform.rows)
    costs = []
    for level in AGREEMENT_LEVELS:
        if level > min(fidelity.test.baseline.value, fidelity.uniform.baseline.value):
            is_reached = sustained >= level
            queries = curve[int(is_reached.argmax())].queries if is_reached[-1] else None
            costs.append(
                AgreementCost(
                    agreement=level,
                    queries=queries,
                    money=None if queries is None or price is None else queries * price,
                    resolved=round(row_count * (1 - level), 9) >= 1,
                )
            )
    return costs


def compute_row_recovery(
    centers: np.ndarray, known_rows: np.ndarray, source_name: str
) -> RowRecoveryMetrics:
    """Match kernel centers with known rows one to one, and count the close matches.

    Args:
        centers: The centers as a design matrix, in which each column has a range of 2.
        known_rows: The real rows as a design matrix.
        source_name: Where `known_rows` come from: "members" or "sample".

    Returns:
        The recovered rows and their mean error.
    """
    unique_rows, first_indices = np.unique(known_rows, axis=0, return_index=True)
    errors = cdist(centers, unique_rows, "cityblock") / (2 * known_rows.shape[1])
    # Capping the errors keeps centers that match nothing from distorting the assignment.
    center_indices, row_indices = linear_sum_assignment(
        errors.clip(0, 2 * MAX_RECOVERY_ERROR_FRACTION)
    )
    distances = cdist(unique_rows[row_indices], unique_rows, "cityblock") / (2 * centers.shape[1])
    neighbor_distances = np.where(distances > 0, distances, 1).min(axis=1)
    is_recovered = errors[center_indices, row_indices] < np.minimum(
        MAX_RECOVERY_ERROR_FRACTION, neighbor_distances / MIN_RECOVERY_DISTANCE_RATIO
    )
    recovered_errors = errors[center_indices, row_indices][is_recovered]
    return RowRecoveryMetrics(
        centers=len(centers),
        against=source_name,
        rows=sorted(first_indices[row_indices[is_recovered]]),
        error=recovered_errors.mean() if is_recovered.any() else None,
        baseline=np.median(neighbor_distances),
    )
