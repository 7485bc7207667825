"""Trainers that fit a classifier or regressor like the target on other records."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

from leakmeter.data.dataset import Features, TabularDataset
from leakmeter.errors import InputError
from leakmeter.models.base import Target, select_target_output
from leakmeter.models.classifier.boosters import make_refittable_booster
from leakmeter.models.classifier.estimator import (
    EstimatorTarget,
    add_missing_columns,
    get_final_estimator,
    get_library_name,
)
from leakmeter.models.config import ModelConfig
from leakmeter.models.registry import load_model
from leakmeter.models.training import Trainer

# These libraries release the GIL, so threads avoid the cost of starting processes.
_GIL_RELEASING_MODULES = (
    "sklearn.ensemble._forest", "sklearn.ensemble._hist", "sklearn.tree", "xgboost", "lightgbm",
)  # fmt: skip


class ClassifierTrainer(Trainer[TabularDataset, Target], Protocol):
    """A `Trainer` of classifiers and regressors, which declares how it can be parallelized."""

    @property
    def is_thread_safe(self) -> bool:
        """Whether models trained concurrently in one process are reproducible from their seeds."""

    @property
    def prefers_threads(self) -> bool:
        """Whether training releases the GIL, so that threads run in parallel."""


class CloneTrainer:
    """A `ClassifierTrainer` that fits a clone of a scikit-learn estimator with a new seed."""

    def __init__(self, model: Any) -> None:
        self._column_names = list(getattr(model, "feature_names_in_", ()))
        self.unfitted_estimator = _make_refittable(model, self._column_names)
        # libsvm and liblinear draw from one generator for the whole process.
        self.is_thread_safe = all(
            get_library_name(estimator) in ("sklearn", "xgboost", "lightgbm", "leakmeter")
            and type(estimator).__name__ != "PrivateClassifier"
            and not type(estimator).__module__.startswith("sklearn.svm")
            and getattr(estimator, "solver", None) != "liblinear"
            for estimator in _list_estimators(self.unfitted_estimator)
        )
        final_module = type(get_final_estimator(model)).__module__
        self.prefers_threads = final_module.startswith(_GIL_RELEASING_MODULES)

    def train_model(
        self, dataset: TabularDataset, *, seed: int, thread_count: int | None
    ) -> Target:
        model = clone(self.unfitted_estimator)
        overrides = {"random_state": seed, "n_jobs": thread_count}
        for estimator in _list_estimators(model):
            parameters = estimator.get_params(deep=False)
            estimator.set_params(
                **{name: value for name, value in overrides.items() if name in parameters}
            )
            if getattr(splitter := parameters.get("cv"), "random_state", 0) is None:
                splitter.random_state = seed
        features, labels = add_missing_columns(dataset.features, self._column_names), dataset.labels
        final_estimator = get_final_estimator(model)
        if (
            get_library_name(final_estimator) == "xgboost"
            and hasattr(final_estimator, "predict_proba")
            and labels.ndim == 1
        ):
            # XGBoost requires consecutive classes from 0, and the subset may lack a rare class.
            classes, codes = np.unique(labels, return_inverse=True)
            if len(classes) == 2 and str(final_estimator.objective).startswith("multi"):
                final_estimator.set_params(objective="binary:logistic", num_class=None)
            target = EstimatorTarget(model.fit(features, codes))
            target.schema = replace(target.schema, classes=list(classes))
            return target
        model.fit(features, labels)
        return EstimatorTarget(model)


@dataclass
class FunctionTrainer:
    """A `ClassifierTrainer` that calls the user's `train(X, y, seed)`.

    Attributes:
        train_function: The user's function.
        target_object_id: The `id` of the target, which the function must not train further.
        expects_tensors: Whether the function takes tensors, because the user's records were
            tensors.
        device: The device on which trained torch models are queried.
    """

    train_function: Callable[[Any, Any, int], Any]
    target_object_id: int
    expects_tensors: bool = False
    device: str | None = None
    is_thread_safe: bool = False
    prefers_threads: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"target_object_id": 0}  # An id means nothing in another process.

    def train_model(
        self, dataset: TabularDataset, *, seed: int, thread_count: int | None
    ) -> Target:
        model = self.fit(dataset.features, dataset.labels, seed)
        target = load_model(model, ModelConfig(self.device)).target
        select_target_output(target, dataset.features, dataset.labels)
        return target

    def fit(self, features: Features, labels: np.ndarray, seed: int) -> Any:
        """Call `train_function`, and return its model without an adapter.

        Raises:
            InputError: If it returns None or the target itself.
        """
        if self.expects_tensors or "torch" in sys.modules:
            import torch

            from leakmeter.models.networks.state import fork_torch_rng

            if self.expects_tensors:
                features, labels = torch.as_tensor(features), torch.as_tensor(labels)
            with fork_torch_rng(seed):
                model = self.train_function(features, labels, seed)
        else:
            model = self.train_function(features, labels, seed)
        if model is None or id(model) == self.target_object_id:
            raise InputError(
                "train(X, y, seed) must build a new model each time, and return it.",
                code="train-returned-no-new-model",
            )
        return model


def is_cloneable_estimator(model: Any) -> bool:
    """Return whether `model` has `get_params` and `fit`, so that `CloneTrainer` can train it."""
    return _is_estimator(model) and hasattr(model, "fit")


def _is_estimator(value: Any) -> bool:
    return hasattr(value, "get_params") and not isinstance(value, type)


def _list_estimators(model: Any) -> list[Any]:
    return [model, *filter(_is_estimator, model.get_params().values())]


def _make_refittable(fitted: Any, column_names: list[Any]) -> Any:
    """Return an unfitted copy that trains once, from scratch, on any subset of the records."""
    if isinstance(fitted, FrozenEstimator):  # It was fitted on the members, so unfreeze it.
        return _make_refittable(fitted.estimator, column_names)
    if hasattr(fitted, "best_estimator_"):
        return _make_refittable(fitted.best_estimator_, column_names)
    unfitted = clone(fitted)
    unfitted.set_params(**{
        name: _make_parameter_refittable(value, column_names)
        for name, value in fitted.get_params(deep=False).items()
        if _is_estimator(value) or isinstance(value, list)
    })  # fmt: skip
    # A dtype selector would pick other columns after a round trip through a file.
    if isinstance(fitted, ColumnTransformer) and column_names == list(
        getattr(fitted, "feature_names_in_", [None])
    ):
        unfitted.transformers = [
            (name, step, selection)
            for (name, step, _), (*_, selection) in zip(
                unfitted.transformers, fitted.transformers_, strict=False
            )
        ]
    # A rare category may be missing from the training subset.
    if isinstance(unfitted, OneHotEncoder) and unfitted.handle_unknown == "error":
        unfitted.set_params(handle_unknown="ignore")
    if isinstance(unfitted, OrdinalEncoder) and unfitted.handle_unknown == "error":
        unfitted.set_params(handle_unknown="use_encoded_value", unknown_value=-1)
    if hasattr(type(fitted), "get_booster") or hasattr(type(fitted), "booster_"):
        return make_refittable_booster(unfitted, fitted)
    return unfitted


def _make_parameter_refittable(value: Any, column_names: list[Any]) -> Any:
    if _is_estimator(value):
        return _make_refittable(value, column_names)
    if type(value) in (list, tuple):
        return type(value)(_make_parameter_refittable(item, column_names) for item in value)
    return value
