"""`Prober`, the argument of extraction and inversion attacks. It generates their query points."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from leakmeter.data.tables.domain import InputDomain
from leakmeter.model_extraction.fitting.linear import NormalizedLogits
from leakmeter.model_extraction.queries.boundary import sample_domain_corners
from leakmeter.model_extraction.queries.oracle import QueryOracle
from leakmeter.model_extraction.queries.output_spec import OutputSpec
from leakmeter.model_extraction.queries.validation_set import ValidationSet
from leakmeter.models.classifier.gradients import GradientFunctions
from leakmeter.models.surrogate.predictors import SurrogateModel


@dataclass(frozen=True)
class Attempt:
    """An intermediate result of an extraction attack.

    Attributes:
        copy: The surrogate model.
        exact: Whether the attack considers it exact. If verification agrees, all attacks stop.
    """

    copy: SurrogateModel
    exact: bool = False


@dataclass(eq=False)
class Prober:
    """The attacker's view of the target: an oracle, sample points and a validation set.

    Attributes:
        oracle: The budgeted access to the target.
        domain: The valid points, and their encoding as a design matrix.
        output_spec: The format of the oracle's outputs.
        sample_points: The points that the attacker has. None of them scores the result.
        seed: The seed of `rng`, which all attacks share.
        accepts_incomplete_rows: Whether the target is known to stop at an inner node if a value is
            missing.
        gradients: The target's gradient functions, for white-box inversion only.
        image_shape: The shape of a row, if it is an image.
        query_limit: The value of `oracle.query_count` at which the current attack's budget ends.
        has_exact_surrogate: Whether a surrogate is exact, so that more queries add no information.
        rng: The source of all randomness in attacks.
        validation_set: Held-out queries, on which surrogates are compared.
    """

    oracle: QueryOracle
    domain: InputDomain
    output_spec: OutputSpec
    sample_points: np.ndarray
    seed: int
    accepts_incomplete_rows: bool = False
    gradients: GradientFunctions | None = None
    image_shape: tuple[int, ...] | None = None
    query_limit: float = np.inf
    has_exact_surrogate: bool = False

    def __post_init__(self) -> None:
        self.rng = np.random.default_rng([self.seed, 1])
        self.validation_set = ValidationSet(self.oracle, self.domain, self.output_spec, self.draw)

    @property
    def spendable(self) -> int:
        """The queries that remain for the current attack, excluding the validation reserve."""
        limits = (
            self.oracle.remaining_queries - self.validation_set.reserved_query_count,
            self.query_limit - self.oracle.query_count,
            self.oracle.remaining_history_capacity,
        )
        return int(max(0, min(limits)))

    def draw(self, size: int, realistic_fraction: float = 0.5) -> np.ndarray:
        """Sample points of the domain, without querying the target.

        Args:
            size: The number of points.
            realistic_fraction: The fraction that mix two `sample_points`. The rest are uniform.

        Returns:
            A matrix of points, in which the realistic ones are evenly spaced.
        """
        points = self.domain.sample_uniform(size, self.rng)
        rows = np.flatnonzero(np.diff(np.floor(np.arange(size + 1) * realistic_fraction)))
        first, second = self.sample_points[
            self.rng.integers(len(self.sample_points), size=(2, len(rows)))
        ]
        # Each point has its own mixing rate. A cell stays uniform if its selector is below 0.1,
        # takes the second sample point's value if it is below 0.6, and otherwise the first's.
        selectors = self.rng.random(first.shape) / self.rng.random((len(rows), 1)) ** 2
        points[rows] = np.select([selectors < 0.1, selectors < 0.6], [points[rows], second], first)
        return points

    def query_until(self, history_size: int, realistic_fraction: float = 0.5) -> None:
        """Query points from `draw` until the shared history has `history_size` points."""
        if (missing_count := min(history_size - self.oracle.history_size, self.spendable)) > 0:
            self.oracle.ask(self.draw(missing_count, realistic_fraction))

    def get_training_data(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the design matrix and the outputs of the query history."""
        history = self.oracle.get_history()
        return self.domain.encode_points(history.points), history.outputs

    def get_precise_training_data(self) -> tuple[np.ndarray, NormalizedLogits]:
        """Return the design matrix and the logits of the history's rows with precise logits.

        If fewer than two rows are precise, all rows are returned.
        """
        design, outputs = self.get_training_data()
        is_selected = self.output_spec.get_precise_mask(outputs)
        if is_selected.sum() < 2:
            is_selected[:] = True
        return design[is_selected], NormalizedLogits.from_logits(
            self.output_spec.compute_logits(outputs[is_selected]),
            self.output_spec.is_shift_invariant,
        )

    def get_query_schedule(self) -> list[int]:
        """Return doubling history sizes for `query_until`. The last exhausts the budget."""
        max_size = self.oracle.history_size + self.spendable
        min_size = max(60, 2 * self.domain.linear_parameter_count, self.oracle.history_size)
        smaller_sizes = (max_size // 2**exponent for exponent in range(20, 0, -1))
        return [*(size for size in smaller_sizes if size >= min_size), max_size]

    def evaluate_surrogate(self, surrogate: SurrogateModel) -> Attempt:
        """Return an attempt, which is exact if `surrogate` reproduces the validation outputs."""
        return Attempt(surrogate, exact=self.validation_set.is_reproduced_by(surrogate))

    def verify_surrogate(self, surrogate: SurrogateModel) -> bool:
        """Return whether `surrogate` matches the target on new points, if any can be queried.

        Outputs that repeat can match by chance, so they are tested on more points.
        """
        output_ids = self.oracle.get_history().output_ids
        has_repeated_outputs = len(np.unique(output_ids)) < 0.8 * len(output_ids)
        point_count = min(self.spendable // 10, 500 if has_repeated_outputs else 50)
        if not point_count:
            return True
        points = self.draw(point_count)
        return self.output_spec.outputs_match(
            self.oracle.ask(points), surrogate.predict_outputs(self.domain.encode_points(points))
        )

    @cached_property
    def unsaturated_point(self) -> np.ndarray | None:
        """A point with precise logits, among the center and the first sample points, or None."""
        for point in np.vstack([self.domain.center, self.sample_points[:15]]):
            if self.output_spec.get_precise_mask(self.oracle.ask(point[None]))[0]:
                return point
        return None

    def query_until_two_labels(self) -> bool:
        """Query until two distinct outputs are observed, and return whether that succeeded.

        Sample rows and corners of the domain are the most likely to differ.
        """
        self.query_until(history_size=16)
        while len(np.unique(self.oracle.get_history().output_ids)) < 2:
            previous_count = self.oracle.query_count
            point_count = min(2 + previous_count // 8, self.spendable)
            rows = self.sample_points[self.rng.integers(len(self.sample_points), size=point_count)]
            corners = sample_domain_corners(self.domain, point_count, self.rng)
            self.oracle.ask(np.vstack([rows, corners, self.draw(point_count)])[: self.spendable])
            if self.oracle.query_count == previous_count:
                return False
        return True
