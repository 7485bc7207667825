"""Attacks that are fitted on known membership: the headline classifier, and linear probes."""

from collections.abc import Iterator

import numpy as np
from scipy.stats import sem
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import robust_scale
from sklearn.utils.class_weight import compute_sample_weight

from leakmeter.core.attacks import Need
from leakmeter.membership.language.attacks import KNOWN_MEMBERSHIP_ASSUMPTION, text_attack
from leakmeter.membership.language.attacks.reference import (
    combine_gain_scores,
    compute_positive_gain_fraction,
    compute_weighted_gain,
    compute_window_votes,
)
from leakmeter.membership.language.attacks.thresholds import (
    MIN_K_TOKEN_FRACTION,
    standardize_log_probabilities,
)
from leakmeter.membership.language.signals import (
    PairedTokenScores,
    TextSignals,
    aggregate_other_texts,
)
from leakmeter.models.token_scores import TokenScores
from leakmeter.stats.crossfit import cross_fit
from leakmeter.stats.ragged import RaggedIndex

# Training often truncates texts, and then only their first tokens carry a membership signal.
FEATURE_PREFIX_TOKEN_COUNTS = (128, 512)
LEARNED_L2_PENALTY = 20
GAIN_FEATURE_SCALE = 5
SELECTION_FOLD_COUNT = 3


@text_attack(
    "learned",
    paper="leakmeter",
    needs=[Need.LOG_PROBS, Need.BOTH_SIDES],
    stage="pre-training, fine-tuning, alignment",
    assumes=f"all outputs of the shared pass of each model, and {KNOWN_MEMBERSHIP_ASSUMPTION}",
    cross_fitted=True,
)
def score_learned(signals: TextSignals) -> np.ndarray:
    """A logistic regression on features of the shared pass, fitted on the other fold."""
    compressibility = np.log(signals.compressed_byte_counts / signals.byte_counts)
    columns = [compressibility, *extract_token_features(signals.pair)]
    if signals.rejected_scores is not None:
        columns += extract_token_features(signals.rejected_scores)
    feature_sets = [_build_features(columns, signals.pair)]
    if (records := signals.record_pair).has_context:
        columns = [*extract_token_features(records), *extract_context_features(records)]
        feature_sets.append(np.column_stack([feature_sets[0], _build_features(columns, records)]))

    def score_fold(train_rows: np.ndarray, test_rows: np.ndarray) -> np.ndarray:
        is_member = signals.known.member[train_rows]
        X = feature_sets[_select_feature_set([X[train_rows] for X in feature_sets], is_member)]
        return _create_classifier().fit(X[train_rows], is_member).decision_function(X[test_rows])

    return cross_fit(score_fold, signals.known.held_out, signals.known.either)


def extract_token_features(pair: PairedTokenScores) -> list[np.ndarray]:
    """Return the feature columns that the arrays in `pair` allow. None depends on membership."""
    return [*_extract_target_features(pair.target), *_extract_gain_features(pair)]


def extract_context_features(records: PairedTokenScores) -> list[np.ndarray]:
    """Return features of the tokens outside the responses, which a long response would dilute."""
    token_values = [records.target["log_p"]]
    if records.reference is not None:
        token_values += [records.gain, np.sign(records.gain)]
    return [records.runs.mean(values, ~records.target["response"]) for values in token_values]


@text_attack(
    "attention",
    paper="Jagannatha et al. 2021",
    needs=[Need.WEIGHTS, Need.BOTH_SIDES],
    assumes=f"a text, the model's weights, and {KNOWN_MEMBERSHIP_ASSUMPTION}",
    cost="1 more pass, with a slower attention kernel",
    knowledge="white",
    extra_queries=1,
    cross_fitted=True,
    reads_content=True,
    passes=1,
)
def score_attention(signals: TextSignals) -> np.ndarray:
    """A linear probe on the concentration of each head's attention."""
    features = signals.cached(
        "Computing attention",
        lambda rows: signals.local_model.compute_attention_concentration(
            [signals.passages[row] for row in rows]
        ),
    )
    with signals.limit_threads():
        return signals.known.probe(features)


@text_attack(
    "lumia",
    paper="Ibanez-Lissen et al. 2025",
    needs=[Need.WEIGHTS, Need.BOTH_SIDES],
    assumes=f"a text, the model's weights, and {KNOWN_MEMBERSHIP_ASSUMPTION}",
    knowledge="white",
    cross_fitted=True,
    reads_content=True,
)
def score_lumia(signals: TextSignals) -> np.ndarray:
    """A linear probe on the mean hidden state of the layer that performs best on the other fold."""
    return signals.known.probe(signals.tokens["states"])


def _extract_target_features(tokens: TokenScores) -> Iterator[np.ndarray]:
    runs, log_p = tokens.runs, tokens["log_p"]
    yield from (tokens.mean_log_probs, runs.compute_min_k_mean(log_p, MIN_K_TOKEN_FRACTION))
    yield from _compute_prefix_means(runs, log_p)
    # These three measure how predictable the text is for any model.
    yield np.log(runs.lengths)
    yield runs.mean(runs.mark_first_occurrences(tokens["id"]))
    yield runs.mean(np.log1p(aggregate_other_texts(runs, tokens["id"], log_p)[1]))
    if "mean" in tokens:
        z_scores = standardize_log_probabilities(tokens)
        yield from (runs.compute_min_k_mean(z_scores, MIN_K_TOKEN_FRACTION), runs.mean(z_scores))


def _extract_gain_features(pair: PairedTokenScores) -> Iterator[np.ndarray]:
    if pair.reference is None:
        return
    runs, gain, target = pair.runs, pair.gain, pair.target
    bounded_gain = np.tanh(gain / (2 * np.median(np.abs(gain)) + 1e-9))
    yield from (runs.mean(gain), runs.mean(np.abs(gain)), runs.sum(gain))
    yield from (runs.mean(bounded_gain), compute_weighted_gain(pair))
    yield from _compute_prefix_means(runs, bounded_gain)
    yield from (compute_window_votes(runs, gain, (width,)) for width in (1, 2, 4, 9, 18))
    # The gain of the same unigrams and bigrams in other texts is not specific to this text.
    unigram_gain = aggregate_other_texts(runs, target["id"], gain)[0]
    bigram_ids = np.roll(target["id"], 1).astype(np.int64) << 31 | target["id"]
    yield runs.mean(unigram_gain)
    yield runs.mean(aggregate_other_texts(runs, bigram_ids, gain - unigram_gain)[0])
    if "top" in target:
        yield compute_positive_gain_fraction(runs, gain, ~target["top"])
    if "divergence" in target:
        divergence = target["divergence"].clip(1e-6)
        yield from map(runs.mean, (divergence, np.log(divergence), gain / np.sqrt(divergence)))
        yield from (runs.mean(target[name] - pair.reference[name]) for name in ("mean", "renyi"))


def _compute_prefix_means(runs: RaggedIndex, values: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the mean of `values` over each prefix length that over 10% of the texts exceed."""
    for token_count in FEATURE_PREFIX_TOKEN_COUNTS:
        if np.mean(runs.lengths > token_count) > 0.1:
            yield runs.mean(values, runs.segment_positions < token_count)


def _create_classifier() -> LogisticRegression:
    return LogisticRegression(alpha=LEARNED_L2_PENALTY, class_weight="balanced", max_iter=1000)


def _build_features(columns: list[np.ndarray], pair: PairedTokenScores) -> np.ndarray:
    # With arcsinh, outliers keep their order but cannot dominate the fit.
    features = np.arcsinh(robust_scale(np.column_stack(columns)) / 2) * 2
    if not pair.has_same_tokens:
        return features
    # A scaled-up column is penalized less, so a fit on few texts stays close to it.
    return np.column_stack([features, GAIN_FEATURE_SCALE * combine_gain_scores(pair)])


def _select_feature_set(feature_sets: list[np.ndarray], is_member: np.ndarray) -> int:
    """Return 1 if the whole-record features lower the cross-validated loss, or else 0.

    If training masked the prompts, those features are noise, which would reduce power.
    """
    if len(feature_sets) == 1 or min(is_member.sum(), (~is_member).sum()) < SELECTION_FOLD_COUNT:
        return len(feature_sets) - 1
    predictions = (
        cross_val_predict(
            _create_classifier(), X, is_member, cv=SELECTION_FOLD_COUNT, method="decision_function"
        )
        for X in feature_sets
    )
    response_loss, record_loss = (
        np.logaddexp(0, np.where(is_member, -log_odds, log_odds)) for log_odds in predictions
    )
    improvement = (response_loss - record_loss) * compute_sample_weight("balanced", is_member)
    return int(improvement.mean() > sem(improvement))
