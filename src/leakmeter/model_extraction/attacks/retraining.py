"""Attacks that train a general surrogate on the outputs, when the target's family is unknown."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from leakmeter.core.attacks import Need
from leakmeter.model_extraction.attacks import copying_attack, label_only_extraction_attack
from leakmeter.model_extraction.fitting.hidden_layer import fit_mlp_surrogate, train_student
from leakmeter.model_extraction.fitting.linear import (
    NormalizedLogits,
    fit_least_squares,
    fit_logistic_surrogate,
)
from leakmeter.model_extraction.fitting.posterior import (
    FeatureMap,
    LaplacePosterior,
    fit_laplace_posterior,
    select_farthest_points,
)
from leakmeter.model_extraction.fitting.tree import (
    fit_boosted_surrogate,
    fit_tree_partition,
    is_boosting_affordable,
)
from leakmeter.model_extraction.queries.boundary import (
    bisect_pairs,
    make_midpoint_function,
    sample_boundary_points,
    sample_opposite_label_pairs,
)
from leakmeter.model_extraction.queries.prober import Attempt, Prober
from leakmeter.models.surrogate.predictors import SurrogateModel, Trees

DISTILLATION_HIDDEN_UNITS = 64
MAX_LEAST_SQUARES_OPERATIONS = 1e11
# Once all other surrogates have over this multiple of the best error, only trees are refitted.
TREES_ONLY_ERROR_RATIO = 1.5

MAX_NEWTON_OPERATIONS = 6e8
MAX_LANDMARK_COUNT = 400
MAX_POSTERIOR_CLASS_COUNT = 12
GAMMA_SEARCH_FACTOR = 3.0
LINE_SEARCH_BISECTION_STEPS = 7
BOUNDARY_CANDIDATES_PER_QUERY = 10
MAX_BOUNDARY_CANDIDATES = 3000
MAX_SELECTED_QUERIES = 300
EXPLORATION_FRACTION = 0.1


@copying_attack(
    "distillation",
    paper="Orekondy et al. 2019",
    cost="the whole budget",
    knowledge="black",
    turn=7,
)
def run_distillation(prober: Prober) -> Iterator[Attempt]:
    """Trains boosted trees, a network and other surrogates, and keeps the closest.

    It is the fallback for forests, boosting and deep networks. In place of Knockoff's public data
    set it mixes the sample's rows, and prefers points where its surrogate has a small margin.
    """
    validation_set = prober.validation_set
    surrogate, prefers_trees = None, False
    for history_size in prober.get_query_schedule():
        # Half of the new queries are the fifth of some random points with the smallest margins.
        point_count = (history_size - prober.oracle.history_size) // 2
        if surrogate and prober.output_spec.classes and point_count > 0:
            points = prober.draw(min(5 * point_count, prober.oracle.remaining_history_capacity))
            outputs = surrogate.predict_outputs(prober.domain.encode_points(points))
            margin_order = np.argsort(np.ptp(np.sort(outputs, axis=1)[:, -2:], axis=1))
            prober.oracle.ask(points[margin_order[: min(point_count, prober.spendable)]])
        prober.query_until(history_size)
        if not prober.oracle.history_size:
            continue
        candidates = list(fit_candidate_surrogates(prober, only_trees=prefers_trees))
        surrogate = reduce(validation_set.select_better_surrogate, candidates)
        prefers_trees = validation_set.is_usable and all(
            validation_set.compute_error(candidate)
            > TREES_ONLY_ERROR_RATIO * validation_set.compute_error(surrogate)
            for candidate in candidates
            if not isinstance(candidate, Trees)
        )
        # Trees can match a few validation points by chance, so they never claim to be exact.
        yield (
            Attempt(surrogate)
            if isinstance(surrogate, Trees)
            else prober.evaluate_surrogate(surrogate)
        )


def fit_candidate_surrogates(
    prober: Prober, *, only_trees: bool = False
) -> Iterator[SurrogateModel]:
    """Yield surrogates fitted to the query history, of the kinds that are fast enough.

    With `only_trees`, the linear model and the network are omitted if boosting is affordable.
    """
    spec = prober.output_spec
    points, outputs, output_ids = prober.oracle.get_history()
    design, logits = prober.domain.encode_points(points), spec.compute_logits(outputs)
    if len(np.unique(output_ids)) == 1:
        yield fit_tree_partition(design, output_ids).to_surrogate(outputs)
        return
    # Logits beyond ±15 have a negligible effect on the probabilities.
    clipped_logits = logits if spec.link == "identity" else logits.clip(-15, 15)
    targets = NormalizedLogits.from_logits(clipped_logits, spec.is_shift_invariant)
    can_boost = is_boosting_affordable(design, targets.values.shape[1])
    if not (only_trees and can_boost):
        yield from _fit_smooth_surrogates(prober, design, outputs, targets)
    if can_boost:
        yield fit_boosted_surrogate(design, clipped_logits, spec.link)
        if len(np.unique(output_ids)) < len(output_ids) / 3:  # Outputs repeat, as leaves' do.
            yield fit_tree_partition(design, output_ids).to_surrogate(outputs)


@dataclass
class LabelOnlySurrogateFitter:
    """Selects among a linear model, RBF kernels of three widths and a network.

    Attributes:
        gamma: The best kernel's gamma so far, multiplied by the number of columns.
        posterior: The last surrogate's posterior; None for a network, or if it is too large.
    """

    prober: Prober
    gamma: float = 1.5
    posterior: LaplacePosterior | None = None

    def fit_surrogate(self) -> SurrogateModel:
        """Return the best surrogate for the query history, and update `gamma` and `posterior`."""
        design, labels = self.prober.get_training_data()
        self.posterior = self._fit_best_posterior(design, labels)
        surrogate = (
            self.posterior.surrogate if self.posterior else fit_logistic_surrogate(design, labels)
        )
        if self.prober.validation_set.is_usable:
            network = fit_mlp_surrogate(design, labels, unit_count=32, activation="tanh")
            if self.prober.validation_set.select_better_surrogate(surrogate, network) is network:
                surrogate, self.posterior = network, None
        return surrogate

    def _fit_best_posterior(
        self, design: np.ndarray, labels: np.ndarray
    ) -> LaplacePosterior | None:
        """Return the posterior with the highest evidence, or None if fitting is too slow."""
        column_count, class_count = design.shape[1], labels.shape[1]
        # A Newton step costs the row count times the square of the parameter count.
        max_feature_count = int(
            np.sqrt(MAX_NEWTON_OPERATIONS / max(len(design), 400)) / (class_count - 1)
        )
        if class_count > MAX_POSTERIOR_CLASS_COUNT or column_count >= max_feature_count:
            return None
        landmarks = design[
            select_farthest_points(design, min(max_feature_count, MAX_LANDMARK_COUNT))
        ]
        gammas = (self.gamma * GAMMA_SEARCH_FACTOR**k / column_count for k in (-1, 0, 1))
        best_kernel = max(
            (
                fit_laplace_posterior(FeatureMap.from_landmarks(landmarks, gamma), design, labels)
                for gamma in gammas
            ),
            key=lambda posterior: posterior.log_evidence,
        )
        self.gamma = float(np.clip(best_kernel.feature_map.gamma * column_count, 0.15, 1000))
        linear = fit_laplace_posterior(FeatureMap(), design, labels)
        return linear if linear.log_evidence >= best_kernel.log_evidence else best_kernel


@label_only_extraction_attack("uniform-retraining", needs=[Need.LABELS], cost="the whole budget")
def run_uniform_retraining(prober: Prober) -> Iterator[Attempt]:
    """Fits a linear model, an RBF kernel or a network to the labels of uniform points.

    It is the baseline for the other label-only attacks.
    """
    fitter = LabelOnlySurrogateFitter(prober)
    for history_size in prober.get_query_schedule():
        prober.query_until(history_size, realistic_fraction=0)
        if prober.query_until_two_labels():
            yield Attempt(fitter.fit_surrogate())


@label_only_extraction_attack(
    "line-search-retraining", needs=[Need.LABELS], cost="the whole budget"
)
def run_line_search_retraining(prober: Prober) -> Iterator[Attempt]:
    """Bisects between points with different labels, and fits a surrogate to all queries.

    Bisection yields points near the target's own decision boundary.
    """
    oracle, fitter = prober.oracle, LabelOnlySurrogateFitter(prober)
    for history_size in prober.get_query_schedule():
        # A quarter of each round's queries are random, and serve as endpoints.
        prober.query_until(oracle.history_size + (history_size - oracle.history_size) // 4)
        if not prober.query_until_two_labels():
            return
        points, _, output_ids = oracle.get_history()
        pair_count = (
            min(history_size - oracle.history_size, prober.spendable) // LINE_SEARCH_BISECTION_STEPS
        )
        bisect_pairs(
            oracle.query_output_ids,
            make_midpoint_function(prober.domain),
            *sample_opposite_label_pairs(points, output_ids, max(0, pair_count), prober.rng),
            max_steps=LINE_SEARCH_BISECTION_STEPS,
        )
        yield Attempt(fitter.fit_surrogate())


@label_only_extraction_attack(
    "adaptive-retraining", needs=[Need.LABELS], cost="the whole budget", turn=6
)
def run_adaptive_retraining(prober: Prober) -> Iterator[Attempt]:
    """Fits a linear model, an RBF kernel or a network, and queries points on its boundary.

    The paper takes any such points, in a few rounds. This takes those with the highest posterior
    variance, and infers the model family and the kernel's width from the labels.
    """
    oracle, fitter = prober.oracle, LabelOnlySurrogateFitter(prober)
    prober.query_until(
        oracle.history_size
        + min(prober.spendable // 10, 2 * prober.domain.linear_parameter_count + 10)
    )
    while prober.query_until_two_labels():
        yield Attempt(surrogate := fitter.fit_surrogate())
        previous_count = oracle.query_count
        # Rounds are small while refitting is cheap.
        growth_rate = 0.1 if previous_count < 400 else 0.4
        if point_count := min(prober.spendable, max(6, int(previous_count * growth_rate))):
            _query_informative_points(prober, surrogate, fitter.posterior, point_count)
        if oracle.query_count == previous_count:
            return


def _query_informative_points(
    prober: Prober, surrogate: SurrogateModel, posterior: LaplacePosterior | None, point_count: int
) -> None:
    """Query `point_count` points: a few far from all others, and the rest on the boundary."""
    domain, oracle = prober.domain, prober.oracle
    previous_count = oracle.query_count
    random_points = prober.draw(min(2000, oracle.remaining_history_capacity))
    # Boundary queries cannot find a region that the surrogate lacks. The count is rounded randomly.
    distant_count = min(
        int(point_count * EXPLORATION_FRACTION + prober.rng.random()), MAX_SELECTED_QUERIES
    )
    queried_design = prober.get_training_data()[0][-MAX_BOUNDARY_CANDIDATES:]
    distant_indices = select_farthest_points(
        domain.encode_points(random_points), distant_count, queried_design
    )
    oracle.ask(random_points[distant_indices])

    boundary_count = point_count - distant_count
    if boundary_count > MAX_SELECTED_QUERIES:
        posterior = None
    max_candidates = min(BOUNDARY_CANDIDATES_PER_QUERY * boundary_count, MAX_BOUNDARY_CANDIDATES)
    candidate_count = max(1, max_candidates if posterior else boundary_count)
    points = sample_boundary_points(domain, surrogate, random_points, candidate_count, prober.rng)
    if posterior:
        points = points[
            posterior.select_most_informative_rows(domain.encode_points(points), boundary_count)
        ]
    oracle.ask(points[:boundary_count])
    if oracle.query_count - previous_count < boundary_count / 2:  # Few valid boundary points.
        prober.query_until(oracle.history_size + boundary_count // 2)


def _fit_smooth_surrogates(
    prober: Prober, design: np.ndarray, outputs: np.ndarray, targets: NormalizedLogits
) -> Iterator[SurrogateModel]:
    """Yield a linear model, if it is affordable, and a ReLU network."""
    spec = prober.output_spec
    if design.size * min(design.shape) < MAX_LEAST_SQUARES_OPERATIONS:
        yield fit_least_squares(design, spec.compute_logits(outputs), spec.link, ridge=1e-6)
    if spec.link == "softmax":
        yield fit_mlp_surrogate(
            design, outputs, unit_count=DISTILLATION_HIDDEN_UNITS, activation="relu"
        )
    else:
        student = train_student(
            design,
            targets.values,
            prober.rng,
            unit_count=DISTILLATION_HIDDEN_UNITS,
            activation="relu",
            weight_decays=(1, 0.1),
        )
        yield student.to_surrogate(targets, spec.link)
