"""Defenses that perturb a trained model's outputs. None of them gives differential privacy."""

import copy
import hashlib
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import ndtri, softmax

from leakmeter.data.dataset import hash_rows
from leakmeter.defenses.wrapper import DefenseWrapper
from leakmeter.models.classifier.estimator import get_final_estimator, infer_estimator_schema


class Rounded(DefenseWrapper):
    """Round a classifier's probabilities, or a regressor's predictions.

    Args:
        estimator: The estimator to wrap.
        decimals: The number of decimal places to keep.
    """

    def __init__(self, estimator: Any, decimals: int = 2) -> None:
        self.estimator, self.decimals = estimator, decimals

    def predict(self, X: Any) -> np.ndarray:
        """Return a classifier's labels, or a regressor's rounded predictions."""
        predictions = super().predict(X)
        return predictions if hasattr(self, "classes_") else predictions.round(self.decimals)

    def _transform_probabilities(self, probabilities: np.ndarray, X: Any) -> np.ndarray:
        return probabilities.round(self.decimals)


class TopK(DefenseWrapper):
    """Set all but the largest probabilities of each row to 0.

    Args:
        estimator: The classifier to wrap.
        k: The number of probabilities to keep.
    """

    def __init__(self, estimator: Any, k: int = 1) -> None:
        self.estimator, self.k = estimator, k

    def _transform_probabilities(self, probabilities: np.ndarray, X: Any) -> np.ndarray:
        ranks = np.argsort(np.argsort(-probabilities, axis=1, kind="stable"), axis=1)
        return np.where(ranks < self.k, probabilities, 0)


class LabelsOnly(DefenseWrapper):
    """Expose a classifier's `predict`, and hide its `predict_proba`."""

    @property
    def predict_proba(self) -> NoReturn:
        """Raise AttributeError, so that callers fall back to `predict`."""
        raise AttributeError("LabelsOnly has no predict_proba. Use predict.")


class KeyedNoise(DefenseWrapper):
    """Add Gaussian noise to the log-probabilities, without changing the predicted label.

    The noise is a keyed hash of the row, so repeating a query does not average it out. Querying
    nearby rows does.

    Args:
        estimator: The classifier to wrap.
        scale: The standard deviation of the noise.
        random_state: The seed of the key. Leave it None in production, because anyone who knows
            the seed can remove the noise.
    """

    def __init__(self, estimator: Any, scale: float = 1.0, random_state: int | None = None) -> None:
        self.estimator, self.scale, self.random_state = estimator, scale, random_state

    def _set_fitted_estimator(self, fitted: Any) -> Self:
        self.key_ = np.random.default_rng(self.random_state).bytes(32).hex()
        return super()._set_fitted_estimator(fitted)

    def _transform_probabilities(self, probabilities: np.ndarray, X: Any) -> np.ndarray:
        if isinstance(X, pd.DataFrame):  # An unused column must not change the noise.
            X = X[infer_estimator_schema(self.estimator_).feature_names or X.columns]
        class_count = probabilities.shape[1]
        random_bytes = b"".join(
            hashlib.shake_256(bytes.fromhex(self.key_) + row_hash.tobytes()).digest(4 * class_count)
            for row_hash in _hash_rows_as_floats(X)
        )
        # The inverse normal CDF turns each 32 bits of the hash into Gaussian noise.
        uniform = (np.frombuffer(random_bytes, "<u4").reshape(-1, class_count) + 0.5) / 2**32
        noisy = softmax(np.log(probabilities.clip(1e-4)) + self.scale * ndtri(uniform), axis=1)
        # Swap the largest noisy probability back to the original label.
        rows = np.arange(len(noisy))
        label, noisy_label = probabilities.argmax(axis=1), noisy.argmax(axis=1)
        noisy[rows, label], noisy[rows, noisy_label] = noisy[rows, noisy_label], noisy[rows, label]
        return noisy


class NoisyParameters(DefenseWrapper):
    """Add Gaussian noise, once, to the weights or tree leaf values of a copy of the model.

    The noise is not calibrated to the influence of one record, so it guarantees nothing. The noisy
    model is as easy to extract as any other.

    Args:
        estimator: A linear model, MLP, tree or forest, or a pipeline that ends in one.
        scale: The standard deviation of the noise, relative to that of each parameter array.
        random_state: The seed of the noise.
    """

    def __init__(self, estimator: Any, scale: float = 0.1, random_state: int | None = None) -> None:
        self.estimator, self.scale, self.random_state = estimator, scale, random_state

    def _set_fitted_estimator(self, fitted: Any) -> Self:
        noisy_model = copy.deepcopy(fitted)
        rng = np.random.default_rng(self.random_state)
        if not (arrays := get_parameter_arrays(noisy_model)):
            raise ValueError(
                "NoisyParameters takes linear models, MLPs, trees and forests, "
                f"got {type(get_final_estimator(fitted)).__name__}."
            )
        for values in arrays:
            values += rng.normal(0, self.scale * values.std(), values.shape)
            if values.ndim == 3 and values.shape[2] > 1:  # A tree's class fractions must sum to 1.
                np.divide(values.clip(1e-9), values.clip(1e-9).sum(2, keepdims=True), out=values)
        self.estimator = noisy_model  # The original weights must not be saved with the wrapper.
        return super()._set_fitted_estimator(noisy_model)


def get_parameter_arrays(model: Any) -> list[np.ndarray]:
    """Return the writable weight and tree value arrays of a fitted model's final estimator."""
    estimator = get_final_estimator(model)
    attributes = vars(estimator)
    weights = [attributes["coef_"]] if "coef_" in attributes else attributes.get("coefs_", [])
    ensemble = np.ravel(getattr(estimator, "estimators_", [estimator]))
    return [*weights, *(tree.tree_.value for tree in ensemble if hasattr(tree, "tree_"))]


def _hash_rows_as_floats(X: Any) -> np.ndarray:
    """Return a hash of each row that does not depend on the dtypes of its numbers."""
    if sparse.issparse(X):
        return hash_rows(sparse.csr_matrix(X))
    rows = X if isinstance(X, pd.DataFrame) else np.asarray(X)
    frame = pd.DataFrame(rows.reshape(len(rows), -1) if rows.ndim > 2 else rows).infer_objects()
    return hash_rows(frame.astype(dict.fromkeys(frame.select_dtypes(["number", "bool"]), float)))
