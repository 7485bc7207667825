"""Membership inference on classifiers and regressors."""

from functools import partial

from leakmeter.core.attacks import Need, attack

reference_model_attack = partial(
    attack,
    needs=[Need.RECIPE],
    assumes="how the model was trained, similar data, and its answer to the record",
    cost="the shared reference models",
)
"""Declares an attack that compares the target with models that were trained like it."""
