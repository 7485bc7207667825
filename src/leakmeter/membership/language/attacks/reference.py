"""Attacks that calibrate a text's difficulty with a reference model or with shadow models."""

import numpy as np
from scipy.special import ndtr, ndtri
from scipy.stats import rankdata
from sklearn.preprocessing import robust_scale

from leakmeter.core.attacks import Need
from leakmeter.membership.language.attacks import text_attack, text_reference_attack
from leakmeter.membership.language.shards import UNLIMITED_SHARD_CHARACTERS
from leakmeter.membership.language.signals import PairedTokenScores, TextSignals
from leakmeter.membership.signals import compute_log_likelihood_ratio
from leakmeter.models.training import ReferenceModelOutputs, create_train_masks
from leakmeter.stats.ragged import RaggedIndex

REFERENCE_ATTACK_NEEDS = (Need.LOG_PROBS, Need.OTHER_MODEL)
TOKEN_GAIN_NEEDS = (*REFERENCE_ATTACK_NEEDS, Need.SAME_TOKENS)
WEL_BIN_COUNT = 10


@text_reference_attack("reference", paper="Mireshghallah et al. 2022", needs=REFERENCE_ATTACK_NEEDS)
def score_reference(signals: TextSignals) -> np.ndarray:
    """The mean log-probability minus the reference's; per byte, if their tokenizers differ."""
    pair = signals.pair
    lengths = pair.runs.lengths if pair.has_same_tokens else signals.byte_counts
    return pair.runs.sum(pair.gain) / lengths


@text_reference_attack("reference-ratio", paper="Carlini et al. 2021", needs=REFERENCE_ATTACK_NEEDS)
def score_reference_ratio(signals: TextSignals) -> np.ndarray:
    """The negative ratio of the loss to the reference's loss."""
    log_p = signals.pair.runs.sum(signals.tokens["log_p"])
    return -log_p / np.minimum(log_p - signals.pair.runs.sum(signals.pair.gain), -1e-9)


@text_reference_attack(
    "info-rmia",
    paper="Tao and Shokri 2026",
    needs=[Need.WEIGHTS, Need.OTHER_MODEL, Need.OTHER_WEIGHTS, Need.SAME_TOKENS],
    assumes="a text, and the whole distributions of the model and of one that never saw it",
)
def score_info_rmia(signals: TextSignals) -> np.ndarray:
    """The mean of each token's gain plus the divergence KL(reference, model) at its position.

    Adding the divergence subtracts the expected gain of the alternative tokens.
    """
    return signals.pair.runs.mean(signals.pair.gain + signals.tokens["divergence"])


@text_reference_attack(
    "ez",
    paper="Ilic et al. 2026",
    needs=[Need.LOG_PROBS, Need.TOP_TOKEN, Need.OTHER_MODEL, Need.SAME_TOKENS],
)
def score_ez(signals: TextSignals) -> np.ndarray:
    """The positive fraction of the absolute gain, where the model's top token is wrong.

    The effect of training is most visible at those positions.
    """
    return compute_positive_gain_fraction(
        signals.pair.runs, signals.pair.gain, ~signals.tokens["top"]
    )


@text_reference_attack("wbc", paper="Chen et al. 2026", needs=TOKEN_GAIN_NEEDS)
def score_wbc(signals: TextSignals) -> np.ndarray:
    """The fraction of windows, of 2 to 40 tokens, with a lower loss than under the reference.

    Each window has one vote, so a few tokens that any fine-tuning makes likelier cannot dominate.
    """
    return compute_window_votes(signals.pair.runs, signals.pair.gain)


@text_reference_attack(
    "premia",
    paper="Feng et al. 2025",
    needs=[Need.PROMPTS, *REFERENCE_ATTACK_NEEDS],
    stage="alignment",
)
def score_premia(signals: TextSignals) -> np.ndarray:
    """The log-ratio of the response's probability to that under the model before alignment."""
    return signals.pair.runs.sum(signals.pair.gain)


@text_reference_attack(
    "premia-pair",
    paper="Feng et al. 2025",
    needs=[Need.PREFERENCES, *REFERENCE_ATTACK_NEEDS],
    stage="alignment",
)
def score_premia_pair(signals: TextSignals) -> np.ndarray:
    """The premia score of the chosen response minus that of the rejected: DPO's reward margin.

    The paper subtracts the ratios themselves, which overflow, and which rank differently.
    """
    rejected = signals.rejected_scores
    assert rejected is not None
    return score_premia.score(signals) - rejected.runs.sum(rejected.gain)


def compute_positive_gain_fraction(
    runs: RaggedIndex, gain: np.ndarray, is_error: np.ndarray
) -> np.ndarray:
    """Return P / (P + N), where P and N sum the positive and negative gains at `is_error`.

    It ranks texts like the EZ paper's P / N, and is 1 for a memorized text with no error.
    """
    positive, total = runs.sum(gain.clip(0) * is_error), runs.sum(np.abs(gain) * is_error)
    fractions = np.divide(positive, total, out=np.full(len(runs), 0.5), where=total > 0)
    return np.where(runs.sum(is_error) > 0, fractions, 1)


def compute_window_votes(
    runs: RaggedIndex,
    gain: np.ndarray,
    window_sizes: tuple[int, ...] = (2, 3, 4, 6, 9, 13, 18, 25, 32, 40),
) -> np.ndarray:
    """Return each text's fraction of windows with positive `gain`, averaged over `window_sizes`."""
    windows = (runs.compute_window_sums(gain, window_size) for window_size in window_sizes)
    return np.mean([runs.mean(sums > 0, is_window) for sums, is_window in windows], axis=0)


@text_reference_attack("wel-base", paper="Song et al. 2024", needs=TOKEN_GAIN_NEEDS)
def score_wel_base(signals: TextSignals) -> np.ndarray:
    """The gains' ranks among all texts' tokens of similar loss, weighted toward high losses."""
    return compute_weighted_gain(signals.pair)


@text_reference_attack(
    "wel-align",
    paper="Song et al. 2024",
    needs=[*TOKEN_GAIN_NEEDS, Need.OTHER_WEIGHTS],
    assumes="the audited texts, the model's probabilities of them, and the base model",
    cost="fine-tuning the reference on all the texts for 2 epochs",
    passes=8,
    wants=["tuning"],
)
def score_wel_align(signals: TextSignals) -> np.ndarray:
    """wel-base, with a reference that is first fine-tuned on all the audited texts."""

    def compute_scores(_rows: np.ndarray) -> np.ndarray:
        reference = signals.fine_tune_reference(signals.passages, signals.seed)
        return compute_weighted_gain(
            PairedTokenScores(signals.tokens, reference.score_tokens(signals.passages))
        )

    return signals.cached(
        "Aligning the reference", compute_scores, shard_characters=UNLIMITED_SHARD_CHARACTERS
    )


def compute_weighted_gain(pair: PairedTokenScores) -> np.ndarray:
    """Return the mean normal score of the gains within loss bins, with the authors' weights."""
    loss = -pair.target["log_p"]
    token_scores = np.empty(len(pair.gain))
    for indices in filter(len, np.array_split(np.argsort(loss, kind="stable"), WEL_BIN_COUNT)):
        gain = pair.gain[indices]
        z_scores = ndtri((rankdata(gain) - 0.5) / len(indices))
        weights = loss[indices].mean() * ndtr((gain.mean() - z_scores) / (2 * gain.std() + 1e-9))
        token_scores[indices] = z_scores * weights
    return pair.runs.mean(token_scores)


@text_attack(
    "whole-record", paper="leakmeter", needs=[Need.PROMPTS, Need.LOG_PROBS], stage="fine-tuning"
)
def score_whole_record(signals: TextSignals) -> np.ndarray:
    """The mean of wbc and wel-base over every turn and field, and not only the responses.

    Many trainers compute the loss on all tokens. Without a reference that has the same tokenizer,
    it is the reference or the loss attack.
    """
    pair = signals.record_pair
    if pair.has_same_tokens:
        return combine_gain_scores(pair)
    return pair.target.mean_log_probs if pair.reference is None else pair.runs.mean(pair.gain)


def combine_gain_scores(pair: PairedTokenScores) -> np.ndarray:
    """Return the mean of the `wbc` and `wel-base` scores, each scaled by its quartiles."""
    scores = compute_window_votes(pair.runs, pair.gain), compute_weighted_gain(pair)
    return np.asarray(robust_scale(np.column_stack(scores)).mean(axis=1))


@text_reference_attack(
    "lira",
    paper="Carlini et al. 2022",
    needs=[Need.LOG_PROBS, Need.RECIPE],
    assumes="how the model was trained, similar texts, and its loss on the text",
    cost="fine-tuning --references shadow models, each on half of the texts",
    passes=32,
    wants=["shadow"],
)
def score_lira(signals: TextSignals) -> np.ndarray:
    """The log-likelihood ratio of the loss, under shadow models with and without the text.

    The shadow models' training procedure may be only a guess, so each model's losses are centered
    first, and the two distributions share one standard deviation.
    """
    train_masks = create_train_masks(
        signals.shadow_model_count, np.zeros(len(signals)), signals.units, signals.seed
    )
    likelihoods = [signals.tokens.mean_log_probs, *signals.compute_shadow_likelihoods(train_masks)]
    target_phi, *shadow_phis = (values - values.mean() for values in likelihoods)
    shadow_outputs = ReferenceModelOutputs.from_model_outputs(
        train_masks, [{"phi": phi} for phi in shadow_phis], np.inf
    )
    return compute_log_likelihood_ratio(target_phi, shadow_outputs, use_shared_std=True)
