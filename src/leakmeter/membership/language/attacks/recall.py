"""ReCaLL: a prefix of non-members lowers a member's likelihood more than a non-member's."""

import numpy as np

from leakmeter.core.attacks import Need
from leakmeter.membership.language.attacks import text_attack
from leakmeter.membership.language.shards import LARGE_SHARD_CHARACTERS
from leakmeter.membership.language.signals import TextSignals
from leakmeter.models.language.passage import Passage
from leakmeter.stats.crossfit import rank_within_folds

RECALL_SHOT_COUNT = 12


@text_attack(
    "recall",
    paper="Xie et al. 2024",
    needs=[Need.LOG_PROBS, Need.NON_MEMBERS],
    assumes="a text, the model's probabilities of its tokens, and a few known non-members",
    cost="1 more pass, after a prefix that is evaluated once",
    extra_queries=1,
    cross_fitted=True,
    passes=1.5,
)
def score_recall(signals: TextSignals) -> np.ndarray:
    """The loss after a prefix of known non-members, divided by the loss without it.

    Each fold's prefix comes from the other fold, so no text is in its own prefix.
    """
    folds, tokens = signals.known.held_out, signals.tokens
    prefix_by_fold = {
        fold: build_recall_prefix(
            signals, np.flatnonzero(signals.known.non_member & (folds != fold))
        )
        for fold in (False, True)
    }

    def compute_shard(rows: np.ndarray) -> np.ndarray:
        likelihoods = np.empty(len(rows))
        for fold, prefix in prefix_by_fold.items():
            if len(fold_rows := rows[folds[rows] == fold]):
                # A first token that was not scored without the prefix is not scored with it.
                starts = tokens["start"][tokens.runs.starts[fold_rows]]
                variants = [
                    signals.passages[row].restrict_scored_range(int(start)).prepend_text(prefix)
                    for row, start in zip(fold_rows, starts, strict=True)
                ]
                likelihoods[folds[rows] == fold] = signals.compute_variant_likelihoods(
                    variants, fold_rows, Passage(prefix, (), variants[0].has_chat_template)
                )
        return likelihoods

    prefixed_likelihoods = signals.cached(
        "Scoring after a prefix",
        compute_shard,
        prefix_by_fold,
        folds.tobytes(),
        shard_characters=LARGE_SHARD_CHARACTERS,
    )
    return rank_within_folds(prefixed_likelihoods / np.minimum(tokens.mean_log_probs, -1e-9), folds)


def build_recall_prefix(signals: TextSignals, rows: np.ndarray) -> str:
    """Join the first texts at `rows`, truncated so that nearly every text fits after them."""
    bytes_per_token = signals.byte_counts.sum() / signals.tokens["counts"].sum()
    context_bytes = 0.95 * signals.model.context_length * bytes_per_token
    text_bytes = np.quantile([len(passage.text.encode()) for passage in signals.passages], 0.99)
    max_prefix_bytes = int(max(context_bytes - 1.3 * text_bytes, context_bytes / 4))
    prefix = "\n".join(signals.passages[row].text for row in rows[:RECALL_SHOT_COUNT])
    return prefix.encode()[:max_prefix_bytes].decode(errors="ignore").rstrip() + "\n"
