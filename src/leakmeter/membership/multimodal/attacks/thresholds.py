"""Attacks that threshold a statistic of a model's outputs, with no fitting."""

import numpy as np

from leakmeter.core.attacks import Need
from leakmeter.membership.multimodal.attacks import (
    CAPTION_LOG_PROBS_ASSUMPTION,
    dual_encoder_attack,
    pair_attack,
)
from leakmeter.membership.multimodal.signals import PairSignals


@dual_encoder_attack("cosine")
def score_cosine(signals: PairSignals) -> np.ndarray:
    """The cosine similarity of the image's embedding and the text's, which training increases."""
    return signals.target_reading["fit"]


@dual_encoder_attack(
    "aea", cost="4 augmented copies of each image", wants=["transformed"], extra_queries=4
)
def score_aea(signals: PairSignals) -> np.ndarray:
    """The cosine, plus its decrease when the image is flipped, cropped, rotated or desaturated."""
    fit = signals.target_reading["fit"]
    return fit + (fit[:, None] - signals.target_reading["transformed"]).sum(axis=1)


@pair_attack(
    "loss",
    paper="Yeom et al. 2018",
    needs=[Need.CAPTIONS, Need.WEIGHTS],
    assumes=CAPTION_LOG_PROBS_ASSUMPTION,
)
def score_loss(signals: PairSignals) -> np.ndarray:
    """The text's mean log-probability, given the image."""
    return signals.target_reading["fit"]


@pair_attack(
    "max-renyi",
    paper="Li et al. 2024",
    needs=[Need.CAPTIONS, Need.WEIGHTS],
    assumes="an image, and the model's whole distribution at each token that it generates",
    cost="a shared generation",
    wants=["greedy"],
)
def score_max_renyi(signals: PairSignals) -> np.ndarray:
    """The negative mean of the highest 10% of Renyi entropies (order 1/2) in a generated caption.

    A caption of a training image has few positions at which the next token is uncertain.
    """
    return -signals.target_reading["renyi"]


@pair_attack(
    "reference",
    paper="Watson et al. 2022",
    needs=[Need.WEIGHTS, Need.OTHER_MODEL],
    stage="fine-tuning",
    assumes="a pair, and its fit under the model and under one that never saw it",
    cost="the shared pass of each model",
)
def score_reference(signals: PairSignals) -> np.ndarray:
    """The cosine, or the text's mean log-probability, minus that under the reference.

    The reference measures how well the pair would fit without being trained on.
    """
    assert signals.reference_reading is not None
    return signals.target_reading["fit"] - signals.reference_reading["fit"]


@pair_attack(
    "smi",
    paper="Ren et al. 2025",
    needs=[Need.CAPTIONS, Need.WEIGHTS, Need.NON_MEMBERS],
    assumes=f"{CAPTION_LOG_PROBS_ASSUMPTION}, and known non-members",
    cost="a paraphrase of each text, and 1 more pass",
    wants=["paraphrase"],
    whole_set=True,
    passes=2,
)
def score_smi(signals: PairSignals) -> np.ndarray:
    """The increase in the loss of the text's second half when it is paraphrased."""
    return signals.target_reading["paraphrase_gap"]
