"""Attacks that compare a text's likelihood with that of slightly perturbed copies."""

import warnings

import numpy as np
from sklearn.neural_network import MLPClassifier

from leakmeter.core.attacks import Need
from leakmeter.membership.language.attacks import KNOWN_MEMBERSHIP_ASSUMPTION, text_attack
from leakmeter.membership.language.signals import DEFAULT_NEIGHBOR_COUNT, TextSignals
from leakmeter.stats.crossfit import cross_fit, rank_within_folds

NOISE_SAMPLE_COUNT = 10
EMBEDDING_NOISE_SCALE = 1.0  # Times the embeddings' RMS. Much less barely changes the loss.
MAX_SMIA_FIT_ROWS = 2000


@text_attack(
    "neighborhood",
    paper="Mattern et al. 2023",
    needs=[Need.LOG_PROBS],
    cost="a masked model, and a pass for each of --neighbors perturbed copies",
    extra_queries=DEFAULT_NEIGHBOR_COUNT,
    wants=["neighbors"],
    passes=20,
)
def score_neighborhood(signals: TextSignals) -> np.ndarray:
    """The mean log-probability, minus its mean over copies with one token replaced."""
    return signals.neighbor_likelihood_gaps.mean(axis=1)


@text_attack(
    "noisy-neighbors",
    paper="Galli et al. 2024",
    needs=[Need.WEIGHTS],
    assumes="a text and the model's weights",
    cost=f"{NOISE_SAMPLE_COUNT} more passes",
    knowledge="white",
    extra_queries=NOISE_SAMPLE_COUNT,
    passes=NOISE_SAMPLE_COUNT,
)
def score_noisy_neighbors(signals: TextSignals) -> np.ndarray:
    """The mean log-probability, minus its mean with Gaussian noise on the embeddings.

    It needs no auxiliary model. Each noise sample is used with both signs, which cancels the
    first-order random term.
    """
    seeds = range(signals.seed * NOISE_SAMPLE_COUNT, (signals.seed + 1) * NOISE_SAMPLE_COUNT, 2)

    def compute_shard(rows: np.ndarray) -> np.ndarray:
        passages = [signals.passages[row] for row in rows]
        likelihoods = [
            signals.local_model.compute_noisy_likelihoods(passages, scale, seed)
            for scale in (EMBEDDING_NOISE_SCALE, -EMBEDDING_NOISE_SCALE)
            for seed in seeds
        ]
        return np.mean(likelihoods, axis=0)

    return signals.tokens.mean_log_probs - signals.cached(
        "Adding noise", compute_shard, EMBEDDING_NOISE_SCALE
    )


@text_attack(
    "smia",
    paper="Mozaffari and Marathe 2024",
    needs=[Need.LOG_PROBS, Need.BOTH_SIDES],
    assumes=(
        "a text, the model's probabilities of it and its neighbors, and "
        f"{KNOWN_MEMBERSHIP_ASSUMPTION}"
    ),
    cost="the neighborhood attack's passes, an embedder and 2 small networks",
    extra_queries=DEFAULT_NEIGHBOR_COUNT,
    wants=["neighbors"],
    cross_fitted=True,
    reads_content=True,
    passes=6,
)
def score_smia(signals: TextSignals) -> np.ndarray:
    """A neural network's mean prediction from each neighbor's change in embedding and in loss."""

    def compute_embedding_gaps(row: int) -> np.ndarray:
        passages = [signals.passages[row], *signals.get_neighbors(row)]
        vectors = signals.helpers.embedder.embed_texts([passage.response for passage in passages])
        return vectors[0] - vectors[1:]

    embedding_gaps = signals.cached(
        "Embedding neighbors",
        lambda rows: np.stack([compute_embedding_gaps(row) for row in rows]),
        signals.neighbor_count,
        helpers=["mask", "embed"],
    )
    loss_gaps = signals.neighbor_likelihood_gaps[..., None]
    # The loss column has as much weight as the whole embedding, like the paper's two branches.
    features: np.ndarray = np.concatenate(
        [
            embedding_gaps / (embedding_gaps.std() * embedding_gaps.shape[2] ** 0.5 + 1e-9),
            (loss_gaps - loss_gaps.mean()) / (loss_gaps.std() + 1e-9),
        ],
        axis=2,
        dtype=np.float32,
    )

    def score_fold(train_rows: np.ndarray, test_rows: np.ndarray) -> np.ndarray:
        network = MLPClassifier(
            (128, 32), alpha=1, batch_size=32, max_iter=10, random_state=signals.seed
        )
        X_train, X_test = (np.concatenate(features[rows]) for rows in (train_rows, test_rows))
        with warnings.catch_warnings(action="ignore"):
            network.fit(X_train, signals.known.member[train_rows].repeat(loss_gaps.shape[1]))
        return network.predict_proba(X_test)[:, -1].reshape(len(test_rows), -1).mean(axis=1)

    with signals.limit_threads():
        scores = cross_fit(
            score_fold, signals.known.held_out, signals.known.either, MAX_SMIA_FIT_ROWS
        )
        return rank_within_folds(scores, signals.known.held_out)
