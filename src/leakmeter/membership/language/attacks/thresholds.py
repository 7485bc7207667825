"""Attacks that threshold a statistic of the target's token scores, with no reference model."""

import numpy as np

from leakmeter.core.attacks import Need
from leakmeter.membership.language.attacks import FULL_DISTRIBUTION_ASSUMPTION, text_attack
from leakmeter.membership.language.signals import TextSignals, get_vocabulary_size
from leakmeter.models.token_scores import TokenScores

MAX_LOG_PERPLEXITY = 700  # exp() overflows float64 at about 709.
MIN_K_TOKEN_FRACTION = 0.2
MAX_RENYI_TOKEN_FRACTION = 0.1
MAX_DC_PDD_TOKEN_SCORE = 0.01


@text_attack("loss", paper="Yeom et al. 2018", needs=[Need.LOG_PROBS])
def score_loss(signals: TextSignals) -> np.ndarray:
    """The mean log-probability of the tokens."""
    return signals.tokens.mean_log_probs


@text_attack("perplexity", paper="Carlini et al. 2021", needs=[Need.LOG_PROBS])
def score_perplexity(signals: TextSignals) -> np.ndarray:
    """The negative perplexity, which ranks texts exactly as the loss does."""
    return -compute_perplexity(signals.tokens.mean_log_probs)


@text_attack("zlib", paper="Carlini et al. 2021", needs=[Need.LOG_PROBS])
def score_zlib(signals: TextSignals) -> np.ndarray:
    """The mean log-probability, divided by the text's compressed size.

    Repetitive text has a low loss under any model, and also compresses well.
    """
    return signals.tokens.mean_log_probs / signals.compressed_byte_counts


@text_attack(
    "lowercase",
    paper="Carlini et al. 2021",
    needs=[Need.LOG_PROBS, Need.CAPITALS],
    cost="1 more pass",
    extra_queries=1,
    passes=1,
)
def score_lowercase(signals: TextSignals) -> np.ndarray:
    """The loss of the lowercased text, divided by the loss of the original.

    A model that memorized a text also memorized its capitalization.
    """
    likelihoods = np.minimum(signals.tokens.mean_log_probs, -1e-9)

    def compute_shard(rows: np.ndarray) -> np.ndarray:
        passages = [signals.passages[row] for row in rows]
        variants = [
            passage.replace_range(*passage.longest_span, passage.response.lower())
            for passage in passages
        ]
        return np.where(
            [variant == passage for variant, passage in zip(variants, passages, strict=True)],
            1,
            signals.compute_variant_likelihoods(variants, rows) / likelihoods[rows],
        )

    return signals.cached("Scoring lowercased texts", compute_shard)


@text_attack("min-k", paper="Shi et al. 2024", needs=[Need.LOG_PROBS])
def score_min_k(signals: TextSignals) -> np.ndarray:
    """The mean of the lowest 20% of the log-probabilities.

    A member has few tokens of low probability.
    """
    return signals.tokens.runs.compute_min_k_mean(signals.tokens["log_p"], MIN_K_TOKEN_FRACTION)


@text_attack(
    "min-k-plus-plus",
    paper="Zhang et al. 2025",
    needs=[Need.WEIGHTS],
    assumes=FULL_DISTRIBUTION_ASSUMPTION,
)
def score_min_k_plus_plus(signals: TextSignals) -> np.ndarray:
    """Min-K% on log-probabilities that are standardized over the vocabulary."""
    return signals.tokens.runs.compute_min_k_mean(
        standardize_log_probabilities(signals.tokens), MIN_K_TOKEN_FRACTION
    )


@text_attack(
    "max-renyi", paper="Li et al. 2024", needs=[Need.WEIGHTS], assumes=FULL_DISTRIBUTION_ASSUMPTION
)
def score_max_renyi(signals: TextSignals) -> np.ndarray:
    """The negative mean of the highest 10% of Renyi entropies of order 1/2.

    A member has few positions at which the next token is uncertain.
    """
    return signals.tokens.runs.compute_min_k_mean(
        -signals.tokens["renyi"], MAX_RENYI_TOKEN_FRACTION
    )


@text_attack(
    "dc-pdd",
    paper="Zhang et al. 2024",
    needs=[Need.LOG_PROBS],
    assumes="a text, the model's probabilities of its tokens, and each token's frequency",
)
def score_dc_pdd(signals: TextSignals) -> np.ndarray:
    """The mean of -p log(frequency), capped, over each token's first occurrence.

    A high probability is stronger evidence for a rare token. Tokens are counted in --corpus for a
    local model, and otherwise in all the audited texts.
    """
    tokens, tokenizer = signals.tokens, signals.model.tokenizer
    corpus_ids = ids = tokens["id"]
    if signals.public_passages and tokenizer is not None:
        texts = [passage.response for passage in signals.public_passages]
        corpus_ids = np.concatenate(
            tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        )
    corpus_ids = np.sort(corpus_ids)
    counts = np.searchsorted(corpus_ids, ids, "right") - np.searchsorted(corpus_ids, ids, "left")
    frequencies = (counts + 1) / (len(corpus_ids) + get_vocabulary_size(signals.model))
    scores = np.minimum(MAX_DC_PDD_TOKEN_SCORE, -np.exp(tokens["log_p"]) * np.log(frequencies))
    return tokens.runs.mean(scores, tokens.runs.mark_first_occurrences(ids))


def compute_perplexity(mean_log_probs: np.ndarray) -> np.ndarray:
    """Return exp(-`mean_log_probs`), capped so that it is finite."""
    return np.exp(np.minimum(-mean_log_probs, MAX_LOG_PERPLEXITY))


def standardize_log_probabilities(tokens: TokenScores) -> np.ndarray:
    """Return each log-probability's z-score under the model's distribution at that position."""
    return (tokens["log_p"] - tokens["mean"]) / tokens["deviation"]
