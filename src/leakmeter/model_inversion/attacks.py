"""Model inversion: gradient ascent from the mean record toward each class.

Gradients are exact or estimated. Each attack returns a point for each class, None if the budget is
too small, or a skip reason.
"""

from functools import partial

import numpy as np

from leakmeter.core.attacks import Need, attack, load_attack_catalog
from leakmeter.core.result import SkipCause
from leakmeter.core.runner import AttackRunner, SkipInfo
from leakmeter.model_extraction.queries.output_spec import pad_output_columns
from leakmeter.model_extraction.queries.prober import Prober
from leakmeter.model_extraction.queries.target_properties import (
    TargetProperties,
    get_prober_capabilities,
)
from leakmeter.model_extraction.scheduler import AttackScheduler
from leakmeter.model_inversion.gradient_ascent import (
    FiniteDifferenceInverter,
    invert_with_gradients,
)
from leakmeter.models.surrogate.predictors import Kernel, Network, SurrogateModel

MIN_BLACK_BOX_QUERIES = 40
MIN_EXTRACTION_QUERIES_PER_COLUMN = 20
MAX_SURROGATE_TRAINING_CELLS = 5_000_000
"""Fitting a surrogate to more cells takes minutes, and barely changes the reconstructions."""
MAX_SURROGATE_QUERY_CELLS = 10_000_000
SKIP_GRADIENTS_MEASURABLE = SkipInfo(
    SkipCause.SUPERSEDED, "is not needed: the budget lets black-box measure the model's gradients"
)

inversion_attack = partial(
    attack,
    family="inversion",
    paper="Fredrikson et al. 2015",
    stage="deployment",
    assumes="each column's range and mean, and the model's answers to rows of their choice",
    reads_labels=False,
    taxonomy=("OWASP ML03:2023",),
)
"""Declares an inversion attack. It takes any keyword of `attack`."""


@inversion_attack(
    "white-box",
    needs=[Need.GRADIENTS],
    assumes="each column's range and mean, and the model's weights",
    cost="no queries",
    knowledge="white",
    turn=3,
)
def run_white_box(prober: Prober) -> np.ndarray:
    """Maximizes each class's log-probability by gradient ascent on the model itself.

    The paper maximizes p from a black image, but the gradient of p vanishes where p is small.
    """
    assert prober.gradients is not None
    return invert_with_gradients(prober.domain, len(prober.output_spec.classes), prober.gradients)


@inversion_attack(
    "black-box", cost="1 query a column for a first step, and that for each class after", turn=2
)
def run_black_box(prober: Prober) -> np.ndarray | None:
    """Maximizes each class's log-probability with gradients estimated by finite differences.

    The paper estimates every step for every class. Here all classes share the first step, and a
    small budget is spent on an image's low frequencies.
    """
    spec, oracle = prober.output_spec, prober.oracle
    if oracle.remaining_queries < MIN_BLACK_BOX_QUERIES:
        return None
    inverter = FiniteDifferenceInverter(
        prober,
        lambda points: spec.compute_logits(oracle.ask(points, add_to_history=False)),
        is_piecewise_constant=(
            spec.is_label_only
            or spec.probability_resolution >= 1e-3
            or not TargetProperties(prober).is_smooth
        ),
    )
    return inverter.reconstruct_classes(
        int(min(oracle.remaining_queries, prober.query_limit - oracle.query_count))
    )


@inversion_attack(
    "extract-first",
    paper="Tramèr et al. 2016",
    cost="1 query a column for a linear model; otherwise up to the attack's share of the budget",
    turn=1,
)
def run_extract_first(prober: Prober) -> np.ndarray | SkipInfo | None:
    """Extracts a surrogate and inverts that, which costs no further queries for any class.

    With few queries per column, only a linear model can be extracted well enough. A model whose
    gradient can be measured directly is extracted only if it is linear, or if no attack follows.
    """
    domain, oracle = prober.domain, prober.oracle
    # Solving for a linear model takes one query for each parameter, after four probes.
    if oracle.remaining_queries <= domain.linear_parameter_count + 4:
        return None
    min_queries = MIN_EXTRACTION_QUERIES_PER_COLUMN * domain.linear_parameter_count
    max_queries = max(min_queries, MAX_SURROGATE_TRAINING_CELLS // domain.linear_parameter_count)
    has_later_attack = prober.query_limit < oracle.remaining_queries
    has_enough_queries = prober.spendable >= min_queries
    prober.query_limit = min(prober.query_limit, oracle.query_count + max_queries)
    surrogate = _extract_surrogate(prober, "equations")
    if has_enough_queries and not prober.has_exact_surrogate:
        if not (has_later_attack and _can_measure_gradients(prober)):
            surrogate = _extract_surrogate(prober)
        elif surrogate is None:
            return SKIP_GRADIENTS_MEASURABLE
    return None if surrogate is None else _invert_surrogate(prober, surrogate)


def _invert_surrogate(prober: Prober, surrogate: SurrogateModel) -> np.ndarray:
    """Return a point for each class, with exact gradients if `surrogate` has them for all."""
    domain, spec = prober.domain, prober.output_spec
    class_count = len(spec.classes)
    if (
        isinstance(surrogate, Network | Kernel)
        and surrogate.compute_scores(domain.design_lower_bounds[None]).size == class_count
    ):
        return invert_with_gradients(
            domain, class_count, (surrogate.compute_scores, surrogate.compute_input_gradients)
        )

    def compute_logits(points: np.ndarray) -> np.ndarray:
        outputs = surrogate.predict_outputs(domain.encode_points(points))
        return spec.compute_logits(pad_output_columns(outputs, class_count))

    inverter = FiniteDifferenceInverter(prober, compute_logits, is_piecewise_constant=True)
    return inverter.reconstruct_classes(min(50_000, MAX_SURROGATE_QUERY_CELLS // len(domain.low)))


def _extract_surrogate(prober: Prober, attack_id: str | None = None) -> SurrogateModel | None:
    """Return the best surrogate of the default extraction attacks, or of `attack_id` alone."""
    capabilities = get_prober_capabilities(prober)
    attacks = {
        candidate.id: candidate
        for candidate in load_attack_catalog("extraction").values()
        if attack_id in (None, candidate.id)
        and all(capabilities.get(need, True) for need in candidate.needs)
    }
    # No report reads this runner, so an error must propagate and fail the calling attack.
    scheduler = AttackScheduler(prober, AttackRunner(attacks, None), fatal_errors=(Exception,))
    for _ in scheduler.run_attacks():
        pass
    prober.has_exact_surrogate = scheduler.is_exact
    return scheduler.best_surrogate


def _can_measure_gradients(prober: Prober) -> bool:
    """Return whether the target is differentiable, and the budget covers a gradient per class."""
    cost = (len(prober.output_spec.classes) + 2) * (len(prober.domain.source_column_indices) + 1)
    return prober.oracle.remaining_queries >= cost and TargetProperties(prober).is_differentiable
