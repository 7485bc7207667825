"""The signals that attacks on a multimodal model read. All come from one pass over the images."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from leakmeter.data.images import Pair
from leakmeter.data.texts.record import WORD_PATTERN
from leakmeter.membership.multimodal.extractors import CAPTION_SAMPLING_SPECS, get_sampling_specs
from leakmeter.membership.signals import BaseSignals
from leakmeter.stats.crossfit import cross_fit_linear_probe
from leakmeter.stats.text_overlap import WordSequence, compute_rouge_n


def tokenize_caption(text: str) -> list[str]:
    """Return the words and punctuation marks of `text`, in lower case."""
    return WORD_PATTERN.findall(text.lower())


def compute_padded_rouge_2(generated: WordSequence, expected: WordSequence) -> float:
    """Return the ROUGE-2 F1 with start and end markers, so that one word has two bigrams."""
    return compute_rouge_n(["", *generated, ""], ["", *expected, ""], 2)


@dataclass(frozen=True)
class Reading:
    """One model's outputs for every pair. Index it by the name of an output.

    Attributes:
        pairs: The image-text pairs.
        requested_signals: The `wants` of the attacks, which determine the optional outputs.
        outputs: Arrays with a row per pair. `fit` is the cosine, or the text's mean
            log-probability. A dual encoder adds the embeddings `image` and `text`. The optional
            outputs are `states`, `transformed`, `captions`, `renyi` and `paraphrase_gap`.
    """

    pairs: list[Pair]
    requested_signals: Collection[str]
    outputs: dict[str, np.ndarray]

    def __getitem__(self, name: str) -> np.ndarray:
        return self.outputs[name]

    def get_generated_captions(self, signal_name: str) -> np.ndarray:
        """Return the captions of `CAPTION_SAMPLING_SPECS[signal_name]`, with a row per pair."""
        specs = get_sampling_specs(self.requested_signals)
        columns = [specs.index(spec) for spec in CAPTION_SAMPLING_SPECS[signal_name]]
        return self["captions"][:, columns]

    def compute_caption_similarity(
        self,
        signal_name: str,
        metric: Callable[[WordSequence, WordSequence], float] = compute_padded_rouge_2,
    ) -> np.ndarray:
        """Return the mean `metric` of each of those captions against its pair's true captions."""

        def score_caption(caption: str, pair: Pair) -> np.floating:
            words = tokenize_caption(caption)
            return np.mean([metric(words, tokenize_caption(text)) for text in pair.captions])

        rows = zip(self.pairs, self.get_generated_captions(signal_name), strict=True)
        return np.array([[score_caption(caption, pair) for caption in row] for pair, row in rows])


@dataclass(kw_only=True)
class PairSignals(BaseSignals):
    """The argument of every attack on a model of images and texts.

    Attributes:
        pairs: The image-text pairs.
        target_reading: The target's outputs.
        reference_reading: The reference's outputs, if there is a reference.
        shadow_reading: The outputs of a shadow model, if an attack wants "shadow".
        shadow_train_mask: True for the pairs that the shadow model was trained on.
        encoder_reading: The outputs of an auxiliary dual encoder, if an attack wants "match".
        embed_texts: Embeds other texts with that dual encoder.
    """

    pairs: list[Pair]
    target_reading: Reading
    reference_reading: Reading | None = None
    shadow_reading: Reading | None = None
    shadow_train_mask: np.ndarray | None = None
    encoder_reading: Reading | None = None
    embed_texts: Callable[[list[str]], np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.pairs)

    def review_generated_captions(self, signal_name: str) -> None:
        """Mark the attack inconclusive if the target's captions are mostly empty or identical."""
        captions = self.target_reading.get_generated_captions(signal_name).ravel()
        self.review(captions, captions != "")

    def score_with_shadow_classifier(
        self, extract_features: Callable[[Reading], np.ndarray]
    ) -> np.ndarray:
        """Fit a membership classifier on the shadow model's features, and score the target's.

        It is cross-fitted, since a classifier would otherwise memorize the pairs themselves.
        """
        assert self.shadow_reading is not None
        assert self.shadow_train_mask is not None
        return cross_fit_linear_probe(
            extract_features(self.shadow_reading),
            self.shadow_train_mask,
            self.known.held_out,
            np.ones(len(self), dtype=bool),
            extract_features(self.target_reading),
        )
