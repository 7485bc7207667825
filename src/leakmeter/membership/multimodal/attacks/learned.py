"""Attacks that are fitted on known membership: linear probes, WSA and a fusion of attacks."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

from leakmeter.core.attacks import LAST_TURN, Need
from leakmeter.membership.multimodal.attacks import dual_encoder_attack, pair_attack
from leakmeter.membership.multimodal.signals import PairSignals, Reading
from leakmeter.membership.signals import fuse_previous_scores
from leakmeter.stats.crossfit import cross_fit, rank_within_folds

PSEUDO_MEMBER_Z_THRESHOLD = 1.5
MIN_PSEUDO_MEMBERS = 5
MAX_WSA_FIT_ROWS = 5000


def build_embedding_views(reading: Reading) -> np.ndarray:
    """Return two feature sets per pair: the concatenated embeddings, and their padded product."""
    image, text = reading["image"], reading["text"]
    return np.stack([np.hstack([image, text]), np.hstack([image * text, 0 * text])], axis=1)


@pair_attack(
    "representation",
    paper="the survey arXiv 2503.19338",
    needs=[Need.EMBEDDINGS, Need.BOTH_SIDES],
    assumes="the embeddings of some known members and non-members",
    cross_fitted=True,
    reads_content=True,
)
def score_representation(signals: PairSignals) -> np.ndarray:
    """A linear probe on the image's and the text's embeddings."""
    return signals.known.probe(build_embedding_views(signals.target_reading))


@pair_attack(
    "lumia",
    paper="Ibanez-Lissen et al. 2025",
    needs=[Need.WEIGHTS, Need.BOTH_SIDES],
    assumes="the model's weights, and some known members and non-members",
    knowledge="white",
    wants=["states"],
    cross_fitted=True,
    reads_content=True,
)
def score_lumia(signals: PairSignals) -> np.ndarray:
    """A linear probe on the hidden states of the image or text layer that performs best."""
    return signals.known.probe(signals.target_reading["states"])


@pair_attack(
    "learned",
    paper="our own",
    needs=[Need.BOTH_SIDES],
    assumes="the other attacks' scores, and some known members and non-members",
    cost="the other attacks",
    cross_fitted=True,
    turn=LAST_TURN,
)
def score_learned(signals: PairSignals) -> np.ndarray:
    """A linear combination of the attacks that are not cross-fitted, fitted on the other fold."""
    return fuse_previous_scores(signals)


@dual_encoder_attack(
    "wsa",
    needs=[Need.EMBEDDINGS, Need.BOTH_SIDES],
    assumes="the embeddings of known non-members, and of other pairs",
    cross_fitted=True,
    reads_content=True,
)
def score_wsa(signals: PairSignals) -> np.ndarray:
    """A neural network on both embeddings, fitted on non-members against pseudo-members.

    The embeddings' product is an input too: a few hundred pairs are too few to learn it from.
    """
    reading, labels = signals.target_reading, signals.known
    rng = np.random.default_rng([signals.seed, 8])
    image, text = reading["image"], reading["text"]
    features = np.hstack([image, text, image * text * text.shape[1] ** 0.5])

    def score_fold(train_rows: np.ndarray, test_rows: np.ndarray) -> np.ndarray:
        is_non_member = labels.non_member[train_rows]
        negatives = train_rows[is_non_member]
        positives = train_rows[select_pseudo_members(reading["fit"][train_rows], is_non_member)]
        rows = np.concatenate([negatives, rng.choice(positives, len(negatives))])
        network = MLPClassifier(
            (512, 256, 128), batch_size=min(32, len(rows)), max_iter=15, random_state=signals.seed
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            network.fit(features[rows], np.arange(len(rows)) >= len(negatives))
        return network.predict_proba(features[test_rows])[:, 1]

    scores = cross_fit(score_fold, labels.held_out, np.ones(len(features), bool), MAX_WSA_FIT_ROWS)
    return rank_within_folds(scores, labels.held_out)


def select_pseudo_members(cosines: np.ndarray, is_non_member: np.ndarray) -> np.ndarray:
    """Return a mask of the other pairs whose cosine is well above the non-members'.

    At least the `MIN_PSEUDO_MEMBERS` highest are selected.
    """
    threshold = min(
        cosines[is_non_member].mean() + PSEUDO_MEMBER_Z_THRESHOLD * cosines[is_non_member].std(),
        np.sort(cosines[~is_non_member])[-MIN_PSEUDO_MEMBERS:][0],
    )
    return ~is_non_member & (cosines >= threshold)
