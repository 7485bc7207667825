"""The base class of the defenses that wrap another estimator."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

_COPIED_TAGS = ("estimator_type", "classifier_tags", "regressor_tags", "input_tags", "target_tags")


def has_predict_proba(wrapper: DefenseWrapper) -> bool:
    """Return whether the wrapped estimator has `predict_proba`, for `available_if`."""
    return hasattr(wrapper.estimator, "predict_proba")


class DefenseWrapper(MetaEstimatorMixin, BaseEstimator):  # type: ignore[misc]
    """A meta-estimator that exposes only `predict` and `predict_proba` of `estimator`.

    Attributes:
        estimator_: The fitted estimator.
    """

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    @classmethod
    def around(cls, fitted: Any, **parameters: Any) -> Self:
        """Wrap a fitted estimator without training it again.

        Args:
            fitted: The fitted estimator.
            **parameters: The wrapper's other constructor parameters.

        Returns:
            A fitted wrapper.
        """
        return cls(fitted, **parameters)._set_fitted_estimator(fitted)

    def fit(self, X: Any, y: Any, **fit_params: Any) -> Self:
        """Fit a clone of `estimator` on `X` and `y` with `fit_params`, and wrap it."""
        return self._set_fitted_estimator(clone(self.estimator).fit(X, y, **fit_params))

    def predict(self, X: Any) -> np.ndarray:
        """Return the defended model's label or value for each row of `X`."""
        check_is_fitted(self)
        return self.estimator_.predict(X)

    @available_if(has_predict_proba)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the defended model's class probabilities for each row of `X`."""
        check_is_fitted(self)
        return self._transform_probabilities(self.estimator_.predict_proba(X), X)

    def score(self, X: Any, y: Any) -> float:
        """Return the accuracy of a classifier, or the R² of a regressor."""
        return (accuracy_score if hasattr(self, "classes_") else r2_score)(y, self.predict(X))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        for name in _COPIED_TAGS:
            setattr(tags, name, getattr(get_tags(self.estimator), name))
        return tags

    def _set_fitted_estimator(self, fitted: Any) -> Self:
        self.estimator_ = fitted
        for name in ("classes_", "n_features_in_", "feature_names_in_"):
            if hasattr(fitted, name):
                setattr(self, name, getattr(fitted, name))
        return self

    def _transform_probabilities(self, probabilities: np.ndarray, X: Any) -> np.ndarray:
        return probabilities
