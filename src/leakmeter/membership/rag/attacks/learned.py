"""Attacks that are trained on known members and non-members.

A citation, a phrase or an attached source can reveal membership although no parser looks for it.
Each system answers only some question templates, so the attacks' weights are learned too.
"""

import numpy as np
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression

from leakmeter.core.attacks import LAST_TURN, Need
from leakmeter.membership.rag.attacks import rag_attack
from leakmeter.membership.rag.signals import RagSignals
from leakmeter.membership.signals import fuse_previous_scores
from leakmeter.stats.crossfit import cross_fit, rank_within_folds

MIN_TERM_DOCUMENT_FREQUENCY = 3
QUOTATION_WEIGHT = 3


@rag_attack(
    "wording",
    paper="our own",
    needs=[Need.BOTH_SIDES],
    assumes="the other attacks' replies, and some known members and non-members",
    cost="the other attacks",
    extra_queries=0,
    cross_fitted=True,
    turn=LAST_TURN,
    version=2,
)
def score_wording(signals: RagSignals) -> np.ndarray:
    """A classifier of the words that replies add, in any language, and of how much they quote."""
    labels = signals.known
    rows = [
        dict.fromkeys(signals.response_terms.get(index, ()), 1.0)
        | {
            "": 1.0,
            "quoted": QUOTATION_WEIGHT * np.log1p(signals.longest_quote_lengths.get(index, 0)),
            # A response may quote another document than the one that its question is about.
            "quoted anywhere": QUOTATION_WEIGHT * np.log1p(ngram_count),
        }
        for index, ngram_count in enumerate(signals.quotations.ngram_counts)
    ]
    features = DictVectorizer().fit_transform(rows)
    features = features[:, features.getnnz(axis=0) >= MIN_TERM_DOCUMENT_FREQUENCY]

    def fit_and_score(train_rows: np.ndarray, test_rows: np.ndarray) -> np.ndarray:
        model = LogisticRegression(max_iter=300).fit(
            features[train_rows], labels.member[train_rows]
        )
        return model.decision_function(features[test_rows]).round(6)

    scores = cross_fit(fit_and_score, labels.held_out, labels.either)
    return rank_within_folds(scores, labels.held_out)


@rag_attack(
    "learned",
    paper="our own",
    needs=[Need.BOTH_SIDES],
    assumes="the other attacks' scores, and some known members and non-members",
    cost="the other attacks",
    extra_queries=0,
    cross_fitted=True,
    turn=LAST_TURN,
)
def score_learned(signals: RagSignals) -> np.ndarray:
    """A weighted sum of the other attacks' scores, fitted on the other fold."""
    return fuse_previous_scores(signals)
