"""Attacks that aggregate weak signals to test whether a whole set of texts was trained on."""

import numpy as np

from leakmeter.core.attacks import Need
from leakmeter.membership.language.attacks import text_attack
from leakmeter.membership.language.signals import TextSignals
from leakmeter.models.language.passage import Passage
from leakmeter.models.token_scores import TokenScores

DATASET_INFERENCE_TOKEN_FRACTIONS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6)
MAX_PARAPHRASED_CHARACTERS = 400


@text_attack(
    "dataset-inference",
    paper="Maini et al. 2024",
    needs=[Need.LOG_PROBS, Need.BOTH_SIDES],
    assumes="a set of texts, the model's probabilities of their tokens, and known non-members",
    cross_fitted=True,
    whole_set=True,
)
def score_dataset_inference(signals: TextSignals) -> np.ndarray:
    """A linear classifier on features of the loss, fitted on one fold and tested on the other.

    The paper's features of perturbed texts are omitted, since each costs a pass.
    """
    columns = compute_loss_features(signals.tokens, signals.compressed_byte_counts)
    if reference := signals.pair.reference:
        columns += [
            signals.pair.runs.mean(signals.pair.gain),
            signals.tokens.mean_log_probs / np.minimum(reference.mean_log_probs, -1e-9),
        ]
    return signals.known.probe(np.column_stack(columns))


@text_attack(
    "smi",
    paper="Ren et al. 2025",
    needs=[Need.LOG_PROBS, Need.NON_MEMBERS],
    assumes="a set of texts, the model's probabilities of their tokens, and known non-members",
    cost="a paraphrase of each text, and 2 more passes",
    extra_queries=2,
    whole_set=True,
    passes=6,
)
def score_smi(signals: TextSignals) -> np.ndarray:
    """The increase in the second half's loss when it is paraphrased.

    A set's increase is compared with the non-members' by a permutation test. The paper compares
    trends of p-values by fixed margins, which gives no p-value.
    """

    def compute_shard(rows: np.ndarray) -> np.ndarray:
        suffixes = [_select_second_half(signals.passages[row]) for row in rows]
        paraphrases = signals.helpers.generate_paraphrases(
            [suffix.response.strip() for suffix in suffixes]
        )
        variants = [
            suffix.replace_range(
                *suffix.longest_span, f" {text}" if suffix.response[0].isspace() else text
            )
            for suffix, text in zip(suffixes, paraphrases, strict=True)
        ]
        original_likelihoods = signals.compute_variant_likelihoods(suffixes, rows)
        return original_likelihoods - signals.compute_variant_likelihoods(variants, rows)

    return signals.cached("Paraphrasing", compute_shard, helpers=["paraphrase"])


def compute_loss_features(tokens: TokenScores, compressed_sizes: np.ndarray) -> list[np.ndarray]:
    """Return the mean log-probability, its zlib ratio, and the Min-K% and Max-K% means."""
    return [
        tokens.mean_log_probs,
        tokens.mean_log_probs / compressed_sizes,
        *tokens.runs.compute_min_k_means(tokens["log_p"], DATASET_INFERENCE_TOKEN_FRACTIONS),
        *tokens.runs.compute_min_k_means(-tokens["log_p"], DATASET_INFERENCE_TOKEN_FRACTIONS),
    ]


def _select_second_half(passage: Passage) -> Passage:
    end = min(passage.longest_span[1], passage.midpoint_offset + MAX_PARAPHRASED_CHARACTERS)
    return passage.restrict_scored_range(passage.midpoint_offset, end)
