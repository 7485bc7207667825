"""Membership inference on language models.

A token's gain is its log-probability under the target model minus that under the reference.
"""

from functools import partial

from leakmeter.core.attacks import attack

FULL_DISTRIBUTION_ASSUMPTION = "a text and the model's whole distribution at each token"
KNOWN_MEMBERSHIP_ASSUMPTION = "some known members and non-members"

text_attack = partial(
    attack,
    family="language",
    stage="pre-training, fine-tuning",
    assumes="a text and the model's probabilities of its tokens",
    cost="the shared pass",
)
"""Declares an attack on language models. It takes the keywords of `attack`."""

text_reference_attack = partial(
    text_attack,
    stage="fine-tuning",
    assumes="a text, and its tokens' probabilities under the model and under one that never saw it",
    cost="the shared pass of each model",
)
"""Declares an attack that calibrates the target's scores with a reference model."""
