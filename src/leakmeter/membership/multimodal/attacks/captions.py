"""Attacks on generated captions. A member's are more accurate, and vary more with temperature."""

from functools import partial
from itertools import combinations, starmap

import numpy as np

from leakmeter.membership.multimodal.attacks import captioning_attack, shadow_captioning_attack
from leakmeter.membership.multimodal.signals import (
    PairSignals,
    Reading,
    compute_padded_rouge_2,
    tokenize_caption,
)
from leakmeter.stats.text_overlap import compute_rouge_l, compute_rouge_n

M4I_PAPER = "Hu, Wang et al. 2022"


@captioning_attack("reference-inference", wants=["cold"], turn=1)
def score_reference_inference(signals: PairSignals) -> np.ndarray:
    """The ROUGE-2 between the true text and a caption sampled at temperature 0.1."""
    signals.review_generated_captions("cold")
    return signals.target_reading.compute_caption_similarity("cold")[:, 0]


@captioning_attack("target-only", wants=["cold", "hot"], turn=2)
def score_target_only(signals: PairSignals) -> np.ndarray:
    """The decrease in ROUGE-2 against the true text from temperature 0.1 to 1.6."""
    _review_sampling(signals, "cold", "hot")
    cold, hot = map(signals.target_reading.compute_caption_similarity, ("cold", "hot"))
    return (cold - hot)[:, 0]


@captioning_attack(
    "image-only", wants=["repeats"], assumes="images, and the model's captions of them", turn=3
)
def score_image_only(signals: PairSignals) -> np.ndarray:
    """The mean pairwise ROUGE-2 of five captions of one image, sampled at temperature 1."""
    _review_sampling(signals, "repeats")
    similarities = [
        list(starmap(compute_padded_rouge_2, combinations(map(tokenize_caption, captions), 2)))
        for captions in signals.target_reading.get_generated_captions("repeats")
    ]
    return np.array([np.mean(row) for row in similarities])


@shadow_captioning_attack("temperature", wants=["temperatures", "shadow"], turn=4)
def score_temperature(signals: PairSignals) -> np.ndarray:
    """A classifier of the ROUGE-2 at four temperatures, fitted on a shadow model.

    The paper classifies the mean features of a set. This classifier is linear, so a set's mean
    score is equivalent.
    """
    _review_sampling(signals, "temperatures")
    return signals.score_with_shadow_classifier(
        lambda reading: reading.compute_caption_similarity("temperatures")
    )


@shadow_captioning_attack(
    "m4i-metric", paper=M4I_PAPER, wants=["greedy", "shadow"], whole_set=False, turn=5
)
def score_m4i_metric(signals: PairSignals) -> np.ndarray:
    """A classifier of the caption's ROUGE-1, -2 and -L, fitted on a shadow model."""
    signals.review_generated_captions("greedy")
    metrics = partial(compute_rouge_n, n=1), partial(compute_rouge_n, n=2), compute_rouge_l
    return signals.score_with_shadow_classifier(
        lambda reading: np.hstack(
            [reading.compute_caption_similarity("greedy", metric) for metric in metrics]
        )
    )


@shadow_captioning_attack(
    "m4i-feature",
    paper=M4I_PAPER,
    assumes="images, the model's captions of them, its base model, and a dual encoder",
    wants=["greedy", "shadow", "match"],
    whole_set=False,
    turn=6,
)
def score_m4i_feature(signals: PairSignals) -> np.ndarray:
    """A classifier of the difference between the image's and the generated caption's embeddings.

    The paper trains its own feature extractor. This uses a pretrained dual encoder instead.
    """
    signals.review_generated_captions("greedy")

    def extract_features(reading: Reading) -> np.ndarray:
        assert signals.encoder_reading is not None
        assert signals.embed_texts is not None
        captions = reading.get_generated_captions("greedy")[:, 0].tolist()
        differences = np.abs(signals.encoder_reading["image"] - signals.embed_texts(captions))
        distances = np.linalg.norm(differences, axis=1, keepdims=True)
        return np.stack([differences, np.broadcast_to(distances, differences.shape)], axis=1)

    return signals.score_with_shadow_classifier(extract_features)


def _review_sampling(signals: PairSignals, *signal_names: str) -> None:
    """Mark the attack inconclusive if the captions are unusable, or do not vary for any image."""
    captions = np.hstack(list(map(signals.target_reading.get_generated_captions, signal_names)))
    signals.review(captions.ravel(), captions.ravel() != "")
    if (captions == captions[:, :1]).all():
        signals.inconclusive_reason = "the texts never vary, so the temperature seems to be ignored"
