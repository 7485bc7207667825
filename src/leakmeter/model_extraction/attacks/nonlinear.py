"""Equation-solving attacks on kernel models and small networks.

Each logit is an equation in a network's weights, or in the training rows that a kernel stores.
A kernel model is fitted as a sum of Gaussians with unknown centers and widths.
"""

from collections.abc import Iterator

import numpy as np

from leakmeter.core.attacks import Need
from leakmeter.model_extraction.attacks import copying_attack
from leakmeter.model_extraction.fitting.hidden_layer import refine_student, train_student
from leakmeter.model_extraction.fitting.rbf import fit_rbf_components
from leakmeter.model_extraction.queries.prober import Attempt, Prober
from leakmeter.models.surrogate.predictors import Activation
from leakmeter.stats.least_squares import MAX_LEAST_SQUARES_PARAMETERS

MAX_RBF_CENTER_COUNT = 256
MAX_RECENT_ROWS = 5000
"""The slow steps of a fit use only this many of the latest queries."""

STUDENT_ACTIVATIONS: tuple[Activation, ...] = ("tanh", "relu")  # Logistic is a rescaled tanh.
WEIGHT_DECAY_SCHEDULE = (10, 3, 1, 0.3, 0.1, 0.03, 0.01)
NETWORK_REFINEMENT_MSE_THRESHOLD = 1e-3


@copying_attack(
    "kernel",
    needs=[Need.SCORES, Need.SMOOTH],
    cost="about 25 queries a stored row with ten classes, more with two",
    turn=7,
)
def run_kernel(prober: Prober) -> Iterator[Attempt]:
    """Solves for the training rows inside kernel logistic regression, or an SVM's support vectors.

    Their number and the kernel's width are unknown. The search never starts from a real row.
    """
    sample_design = prober.domain.encode_points(prober.sample_points[:2000])
    max_center_count = 32
    for history_size in prober.get_query_schedule():
        prober.query_until(history_size, realistic_fraction=0.5)
        design, targets = prober.get_precise_training_data()
        logits = targets.values[-MAX_RECENT_ROWS:]
        parameters_per_center = design.shape[1] + logits.shape[1]
        # Double the limit while that leaves four equations for each parameter.
        while (
            4 * (2 * max_center_count * parameters_per_center)
            <= min(logits.size, 4 * MAX_LEAST_SQUARES_PARAMETERS)
            and max_center_count < MAX_RBF_CENTER_COUNT
        ):
            max_center_count *= 2
        center_count = int(np.clip(logits.size // (2 * parameters_per_center), 2, max_center_count))
        initial_centers = prober.rng.normal(
            sample_design.mean(axis=0),
            sample_design.std(axis=0) / 2 + 0.01,
            (center_count, design.shape[1]),
        )
        components = fit_rbf_components(
            initial_centers, design[-MAX_RECENT_ROWS:], logits, prober.rng
        )
        yield prober.evaluate_surrogate(
            components.to_surrogate(design, targets, prober.output_spec.link)
        )


@copying_attack(
    "network",
    needs=[Need.SCORES, Need.SMOOTH],
    cost="about 1 query for each weight, and seconds to minutes",
    turn=7,
)
def run_network(prober: Prober) -> Iterator[Attempt]:
    """Solves for a network with one hidden layer, of unknown width and activation.

    The paper runs SGD on cross-entropy. This runs L-BFGS on the logits with decreasing weight
    decay, and finishes with Levenberg-Marquardt.
    """
    unit_count, link = 24, prober.output_spec.link
    for history_size in prober.get_query_schedule():
        prober.query_until(history_size, realistic_fraction=0.125)
        design, targets = prober.get_precise_training_data()
        logits = targets.values
        students = [
            train_student(
                design,
                logits,
                prober.rng,
                unit_count=unit_count,
                activation=activation,
                weight_decays=WEIGHT_DECAY_SCHEDULE,
            )
            for activation in STUDENT_ACTIVATIONS
        ]
        best = min(
            students,
            key=lambda student: prober.validation_set.compute_error(
                student.to_surrogate(targets, link)
            ),
        )
        mse = best.compute_mse(design, logits)
        parameter_count = unit_count * (design.shape[1] + logits.shape[1] + 1)
        # Refinement needs a close fit, and two equations for each parameter.
        if (
            mse < NETWORK_REFINEMENT_MSE_THRESHOLD
            and 2 * parameter_count < logits.size
            and parameter_count < MAX_LEAST_SQUARES_PARAMETERS
        ):
            best = refine_student(
                best,
                design[-MAX_RECENT_ROWS:],
                logits[-MAX_RECENT_ROWS:],
                WEIGHT_DECAY_SCHEDULE[-1],
            )
        yield prober.evaluate_surrogate(best.to_surrogate(targets, link))
        # Widen the student if it still underfits, and the queries can determine more weights.
        if mse > NETWORK_REFINEMENT_MSE_THRESHOLD / 50 and 3 * parameter_count < logits.size:
            unit_count = min(2 * unit_count, 200)
