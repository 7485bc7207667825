"""Out-of-sample scoring: each record is scored by a model that was fitted on other records."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.stats import rankdata
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import RidgeCV

PROBE_RIDGE_PENALTIES = np.geomspace(1e-3, 1e2, 6)
PROBE_CLIP_PERCENTILE = 2.5
MAX_PROBE_TRAIN_SIZE = 3000
LEAVE_ONE_OUT_RIDGE_PENALTY = 0.003


def sample_stratified_half(
    strata: np.ndarray, units: np.ndarray | None, rng: np.random.Generator
) -> np.ndarray:
    """Return a mask of a random half of each stratum.

    Args:
        strata: The stratum of each record.
        units: The unit of each record, or None. A unit is selected as a whole, in the stratum of
            its first record.
        rng: The source of randomness.
    """
    if units is not None:
        _, first_rows, unit_indices = np.unique(units, return_index=True, return_inverse=True)
        return sample_stratified_half(strata[first_rows], None, rng)[unit_indices]
    permutation = rng.permutation(len(strata))
    order = permutation[np.argsort(strata[permutation], kind="stable")]
    is_selected = np.zeros(len(strata), dtype=bool)
    is_selected[order[rng.integers(2) :: 2]] = True
    return is_selected


def cross_fit(
    score: Callable[[np.ndarray, np.ndarray], np.ndarray],
    held_out: np.ndarray,
    usable: np.ndarray,
    max_train_size: int = 100_000,
) -> np.ndarray:
    """Score each of two folds with a model that is fitted on the other.

    Each fold's scores depend on the other's labels, so a hypothesis test must use one fold only.

    Args:
        score: Takes the indices of the training rows and of the test rows, and returns a score for
            each test row.
        held_out: A mask of one fold. Its complement is the other.
        usable: A mask of the rows that may be trained on.
        max_train_size: Only the first so many are trained on, so rows must be in random order.

    Returns:
        A score for each row.
    """
    scores = np.empty(len(held_out))
    for fold in (held_out, ~held_out):
        scores[fold] = score(np.flatnonzero(~fold & usable)[:max_train_size], np.flatnonzero(fold))
    return scores


def rank_within_folds(scores: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """Return mid-ranks in (0, 1) within each fold, which put two models' scores on one scale."""
    ranks = np.empty(len(scores))
    for fold in (held_out, ~held_out):
        ranks[fold] = (rankdata(scores[fold]) - 0.5) / fold.sum()
    return ranks


def score_in_batches(score: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
    """Apply `score` to batches of `rows`, so that all features are never copied at once."""
    return np.concatenate([score(batch) for batch in np.array_split(rows, 1 + len(rows) // 50_000)])


def get_boosting_parameters(row_count: int, seed: int, rounds: int) -> dict[str, Any]:
    """Return HistGradientBoosting parameters for a fast, strongly regularized fit."""
    return {
        "max_iter": rounds,
        "learning_rate": min(0.25, 8 / rounds),
        "max_leaf_nodes": 12 if row_count < 20_000 else 24,
        "min_samples_leaf": int(np.clip(row_count // 20, 2, 40)),
        "l2_regularization": 5.0,
        "max_features": 0.5,
        "max_bins": 127,
        "early_stopping": False,
        "random_state": seed,
    }


def fit_membership_classifier(
    features: np.ndarray, is_member: np.ndarray, seed: int, rounds: int
) -> Callable[[np.ndarray], np.ndarray]:
    """Fit boosted trees to predict membership.

    Args:
        features: A row for each record.
        is_member: True for members.
        seed: The classifier's `random_state`.
        rounds: The number of boosting iterations.

    Returns:
        A function from features to log-odds of membership; zeros if only one class is present.
    """
    if is_member.all() or not is_member.any():
        return lambda rows: np.zeros(len(rows))
    model = HistGradientBoostingClassifier(**get_boosting_parameters(len(is_member), seed, rounds))
    return model.fit(features, is_member).decision_function


def cross_fit_membership(
    columns: Sequence[np.ndarray],
    is_member: np.ndarray,
    held_out: np.ndarray,
    usable: np.ndarray,
    seed: int,
    rounds: int,
) -> np.ndarray:
    """Return each record's log-odds of membership, from boosted trees fitted on the other fold.

    Args:
        columns: The features, as single columns or blocks of columns.
        is_member: True for members.
        held_out: A mask of one of the two folds.
        usable: A mask of the records whose membership is known.
        seed: The classifier's `random_state`.
        rounds: The number of boosting iterations.
    """

    def stack_features(rows: np.ndarray) -> np.ndarray:
        return np.column_stack([column[rows] for column in columns])

    def score_fold(train_rows: np.ndarray, test_rows: np.ndarray) -> np.ndarray:
        predict = fit_membership_classifier(
            stack_features(train_rows), is_member[train_rows], seed, rounds
        )
        return score_in_batches(lambda rows: predict(stack_features(rows)), test_rows)

    return cross_fit(score_fold, held_out, usable)


def cross_fit_linear_probe(
    views: np.ndarray,
    is_member: np.ndarray,
    held_out: np.ndarray,
    usable: np.ndarray,
    scored_views: np.ndarray | None = None,
) -> np.ndarray:
    """Return each record's rank by ridge regression on the best of several views, such as layers.

    The clipping bounds, the scaling, the penalty and the view are all chosen on the other fold.

    Args:
        views: Features of shape (records, views, columns), or (records, columns) for one view.
        is_member: True for members.
        held_out: A mask of one of the two folds.
        usable: A mask of the records whose membership is known.
        scored_views: Features to score instead of `views`, which then come from another model.
    """
    train_views, test_views = (
        np.expand_dims(features, 1) if features.ndim == 2 else features
        for features in (views, views if scored_views is None else scored_views)
    )

    def score_fold(train_rows: np.ndarray, test_rows: np.ndarray) -> np.ndarray:
        X_train, X_test = train_views[train_rows], test_views[test_rows]
        fits = [
            _fit_ridge_probe(X_train[:, view], is_member[train_rows], X_test[:, view])
            for view in range(X_train.shape[1])
        ]
        return max(fits, key=lambda fit: fit[0])[1]

    return rank_within_folds(
        cross_fit(score_fold, held_out, usable, MAX_PROBE_TRAIN_SIZE), held_out
    )


class LeaveOneOutRidge:
    """Leave-one-out ridge regression on fixed features, solved once for any number of targets.

    Attributes:
        leverage: The weight that each record would have in its own prediction.
    """

    def __init__(self, features: np.ndarray) -> None:
        self._features = features
        row_count, column_count = features.shape
        penalty = LEAVE_ONE_OUT_RIDGE_PENALTY * row_count * np.eye(column_count)
        gram = (features.T @ features).astype(float) + penalty
        self._inverse_gram = np.linalg.inv(gram).astype(features.dtype)
        self.leverage = score_in_batches(
            lambda rows: np.einsum("ij,ij->i", features[rows] @ self._inverse_gram, features[rows]),
            np.arange(row_count),
        ).clip(0, 0.999)

    def predict(self, values: np.ndarray) -> np.ndarray:
        """Return the leave-one-out prediction of each record, for each column of `values`."""
        mean, leverage = values.mean(axis=0), self.leverage[:, None]
        centered = (values - mean).astype(self._features.dtype)
        fitted = self._features @ (self._inverse_gram @ (self._features.T @ centered))
        return mean + (fitted - leverage * centered) / (1 - leverage)


def _fit_ridge_probe(
    X_train: np.ndarray, is_member: np.ndarray, X_test: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the leave-one-out score of a ridge fit on `X_train`, and its `X_test` predictions."""
    bounds = np.percentile(X_train, [PROBE_CLIP_PERCENTILE, 100 - PROBE_CLIP_PERCENTILE], axis=0)
    X_train, X_test = X_train.clip(*bounds), X_test.clip(*bounds)
    center, scale = X_train.mean(axis=0), X_train.std(axis=0) + 1e-6
    ridge = RidgeCV(PROBE_RIDGE_PENALTIES * len(X_train)).fit(
        (X_train - center) / scale, is_member.astype(float)
    )
    return ridge.best_score_, ridge.predict((X_test - center) / scale)
