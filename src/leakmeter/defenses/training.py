"""Defenses that change which records a model is trained on."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier
from sklearn.utils import _safe_indexing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from leakmeter.data.dataset import hash_rows
from leakmeter.defenses.wrapper import DefenseWrapper, has_predict_proba
from leakmeter.models.classifier.trainers import CloneTrainer


class Deduplicated(DefenseWrapper):
    """Drop duplicate records before training, since repeated records are memorized first."""

    def fit(self, X: Any, y: Any, **fit_params: Any) -> Self:
        """Fit a clone of `estimator` on the first occurrence of each record."""
        rows = find_unique_row_indices(X, y)
        return super().fit(
            _safe_indexing(X, rows),
            _safe_indexing(y, rows),
            **_select_fit_params(fit_params, rows, len(y)),
        )


class Sharded(DefenseWrapper):
    """Average models that are trained on disjoint shards, so that a record influences only one.

    Args:
        estimator: The estimator to clone for each shard.
        shards: The number of shards.
        random_state: The seed of the assignment of records to shards.

    Attributes:
        estimators_: The fitted estimator of each shard.
    """

    def __init__(self, estimator: Any, shards: int = 10, random_state: int | None = None) -> None:
        self.estimator, self.shards, self.random_state = estimator, shards, random_state

    def fit(self, X: Any, y: Any, **fit_params: Any) -> Self:
        """Fit a clone of `estimator` on each shard. A classifier's shards are stratified."""
        y = np.asarray(y)
        order = np.random.default_rng(self.random_state).permutation(len(y))
        if is_classifier(self.estimator):
            order = order[np.argsort(y[order], kind="stable")]
        self.estimators_ = [
            clone(self.estimator).fit(
                _safe_indexing(X, rows), y[rows], **_select_fit_params(fit_params, rows, len(y))
            )
            for rows in (order[start :: self.shards] for start in range(self.shards))
        ]
        self._set_fitted_estimator(self.estimators_[0])
        if is_classifier(self.estimator):
            self.classes_ = np.unique(y)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the class with the highest mean probability or vote, or the mean prediction."""
        check_is_fitted(self)
        if hasattr(self, "classes_"):
            return self.classes_[self._average_votes(X).argmax(axis=1)]
        return np.mean([model.predict(X) for model in self.estimators_], axis=0)

    @available_if(has_predict_proba)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the mean of the shards' class probabilities."""
        check_is_fitted(self)
        return self._average_votes(X)

    def _average_votes(self, X: Any) -> np.ndarray:
        total = 0
        for model in self.estimators_:
            votes = (
                model.predict_proba(X)
                if hasattr(model, "predict_proba")
                else model.predict(X)[:, None] == model.classes_
            )
            # A shard may lack a class, so its columns are mapped to those of `classes_`.
            total += votes @ (model.classes_[:, None] == self.classes_).astype(float)
        return np.asarray(total) / len(self.estimators_)


def unfitted(model: Any) -> Any:
    """Return a clone of `model` that trains once, from scratch.

    A hyperparameter search is replaced by its best estimator.
    """
    return CloneTrainer(model).unfitted_estimator


def find_unique_row_indices(X: Any, y: Any) -> np.ndarray:
    """Return the index of the first occurrence of each distinct pair of features and label."""
    hashes = hash_rows(X if hasattr(X, "shape") else np.array(X, dtype=object))
    return np.flatnonzero(~pd.DataFrame({"x": hashes, "y": hash_rows(np.asarray(y))}).duplicated())


def _select_fit_params(
    fit_params: dict[str, Any], rows: np.ndarray, row_count: int
) -> dict[str, Any]:
    """Select `rows` of the parameters with a value for each record, such as `sample_weight`."""
    return {
        name: _safe_indexing(value, rows) if np.shape(value)[:1] == (row_count,) else value
        for name, value in fit_params.items()
    }
