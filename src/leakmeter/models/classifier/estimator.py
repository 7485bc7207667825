"""The adapters for scikit-learn-style estimators, which read their schema from the fitted steps."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.base import BaseEstimator, is_classifier, is_regressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline

from leakmeter.data.dataset import Features, InputLayout, InputSchema, to_dense
from leakmeter.errors import InputError
from leakmeter.models.base import Predictions, predict_in_chunks
from leakmeter.models.classifier.boosters import infer_booster_schema

# The scikit-learn modules whose transformers accept only numbers.
NUMERIC_TRANSFORMER_MODULES = (
    "preprocessing._data", "preprocessing._polynomial", "preprocessing._discret",
    "decomposition", "impute._knn", "kernel_approximation",
)  # fmt: skip

PREDICTION_METHOD_NAMES = ("predict_proba", "decision_function", "predict")


def get_library_name(instance: Any) -> str:
    """Return the top-level package that defines the class of `instance`."""
    return type(instance).__module__.partition(".")[0]


def get_wrapped_estimators(model: Any) -> list[Any]:
    """Return the estimators inside a leakmeter defense, one per shard, or else an empty list."""
    if get_library_name(model) != "leakmeter" or not hasattr(model, "estimator"):
        return []
    return vars(model).get("estimators_") or [getattr(model, "estimator_", model.estimator)]


def get_pipeline_steps(model: Any) -> list[Any]:
    """Return the fitted steps that a record passes through, unwrapping searches and defenses."""
    if isinstance(model, FrozenEstimator):
        return get_pipeline_steps(model.estimator)
    if isinstance(model, Pipeline):
        steps = [step for _, step in model.steps if step not in (None, "passthrough")]
        return [nested_step for step in steps for nested_step in get_pipeline_steps(step)]
    if wrapped := get_wrapped_estimators(model):
        return get_pipeline_steps(wrapped[0])
    if hasattr(model, "best_estimator_"):
        return get_pipeline_steps(model.best_estimator_)
    return [model]


def get_final_estimator(model: Any) -> Any:
    """Return the pipeline step that makes the prediction."""
    return get_pipeline_steps(model)[-1]


def get_training_row_count(model: Any) -> int | None:
    """Return the number of training records, if the estimator stores it and no step resamples."""
    if get_library_name(model) == "leakmeter" or any(
        hasattr(step, "fit_resample") for step in get_pipeline_steps(model)
    ):
        return None
    estimator = get_final_estimator(model)
    if hasattr(estimator, "tree_"):
        return int(estimator.tree_.n_node_samples[0])
    row_counts = (
        getattr(estimator, name, None) for name in ("_n_samples", "n_samples_fit_", "shape_fit_")
    )
    return next((int(np.ravel(count)[0]) for count in row_counts if count is not None), None)


def stores_training_rows(model: Any) -> bool:
    """Return whether the fitted estimator contains training rows, as k-NN and SVMs do."""
    estimator = get_final_estimator(model)
    return any(hasattr(estimator, name) for name in ("_fit_X", "support_vectors_", "X_train_"))


def infer_estimator_schema(model: Any) -> InputSchema:
    """Return the columns, types, categories and classes that a fitted estimator expects."""
    classes = getattr(model, "classes_", None)
    if classes is not None and np.ndim(classes[0]):
        classes = None  # One list for each of several outputs.
    has_task = isinstance(model, BaseEstimator) and (is_regressor(model) or is_classifier(model))
    output_fields: dict[str, Any] = {
        "classes": None if classes is None else list(classes),
        "is_regression": is_regressor(model) if has_task else None,
    }

    first_step = _list_input_steps(model)[0]
    if (library := get_library_name(first_step)) in ("xgboost", "lightgbm"):
        booster = first_step.get_booster() if library == "xgboost" else first_step.booster_
        return replace(infer_booster_schema(booster), **output_fields)
    if hasattr(first_step, "build_analyzer"):
        return InputSchema("text", **output_fields)

    names = getattr(model, "feature_names_in_", None)
    feature_count = getattr(model, "n_features_in_", None)
    keys: list[Any] = list(range(feature_count or 0) if names is None else names)
    column_types = [
        entry for shard in _list_shards(model) for entry in _iter_column_types(shard, keys)
    ]
    used_keys = {key for key, _ in column_types}
    numeric_keys = frozenset(key for key, column_type in column_types if column_type is float)
    parameters = model.get_params().items() if isinstance(model, BaseEstimator) else ()
    # An imputer removes its missing-value marker, such as "?", before the encoder can learn it.
    missing_markers = {
        value
        for name, value in parameters
        if name.endswith("missing_values") and isinstance(value, str)
    }
    categories: dict[Any, dict[Any, None]] = {}
    for key, column_type in column_types:
        if isinstance(column_type, np.ndarray):
            categories.setdefault(key, {}).update(dict.fromkeys(column_type))
    unnamed_layout: InputLayout = "array" if keys and len(numeric_keys) == len(keys) else "any"
    return InputSchema(
        layout=unnamed_layout if names is None else "table",
        feature_names=None if names is None else [key for key in keys if key in used_keys],
        feature_count=feature_count if names is None else None,
        numeric_columns=numeric_keys,
        categories={key: [*values, *missing_markers] for key, values in categories.items()},
        requires_category_dtype=getattr(first_step, "is_categorical_", None) is not None,
        **output_fields,
    )


class EstimatorTarget:
    """A `Target` for any object with `predict_proba`, `decision_function` or `predict`.

    Unless `as_served` is true, logits replace probabilities that have saturated in floating point.
    """

    def __init__(self, model: Any, *, as_served: bool = False) -> None:
        self.model, self._as_served = model, as_served

    @property
    def has_separate_predict(self) -> bool:
        """Whether the classifier has `predict` as well as scores. It may use a tuned threshold."""
        has_scores = any(hasattr(self.model, method) for method in PREDICTION_METHOD_NAMES[:2])
        return has_scores and hasattr(self.model, "predict") and not self.schema.is_regression

    @property
    def description(self) -> str:
        step_names = " > ".join(type(step).__name__ for step in get_pipeline_steps(self.model))
        return (
            f"{step_names}, {type(self.model).__name__}"
            if get_wrapped_estimators(self.model)
            else step_names
        )

    @cached_property
    def schema(self) -> InputSchema:
        declared_schema = getattr(self.model, "schema", None)
        return (
            declared_schema
            if isinstance(declared_schema, InputSchema)
            else infer_estimator_schema(self.model)
        )

    def restore_unused_columns(self, features: Features) -> Features:
        """Add, as NaN, the columns that the model requires in its input but does not use."""
        return add_missing_columns(features, list(getattr(self.model, "feature_names_in_", ())))

    def answer(self, features: Features) -> Predictions:
        features = self.restore_unused_columns(features)
        classes = self.schema.class_array
        if hasattr(self.model, "predict_proba") and not self.schema.is_regression:
            probabilities = predict_in_chunks(self._predict_probabilities, features)
            if (logits := self._predict_logits_if_saturated(features, probabilities)) is not None:
                return Predictions(logits, "logits", classes)
            return Predictions(probabilities, "probabilities", classes)
        is_one_vs_one = (
            getattr(get_final_estimator(self.model), "decision_function_shape", None) == "ovo"
        )
        if hasattr(self.model, "decision_function") and not is_one_vs_one:
            return Predictions(
                predict_in_chunks(self.model.decision_function, features), "scores", classes
            )
        return self.call_predict(features)

    def call_predict(self, features: Features) -> Predictions:
        """Return the labels or values from the model's `predict`."""
        features = self.restore_unused_columns(features)
        values = predict_in_chunks(lambda chunk: to_dense(self.model.predict(chunk)), features)
        if self.schema.is_regression:
            return Predictions(values, "values")
        return Predictions(
            values, None if self.schema.class_array is None else "labels", self.schema.class_array
        )

    def _predict_probabilities(self, features: Features) -> Any:
        outputs = self.model.predict_proba(features)
        if (
            isinstance(outputs, list)
            and isinstance(outputs[0], np.ndarray)
            and outputs[0].ndim == 2
        ):
            # Several outputs: the expected label of each, which for 0 and 1 is a probability.
            return np.column_stack(list(map(np.matmul, outputs, self.model.classes_, strict=True)))
        return to_dense(outputs)

    def _predict_logits_if_saturated(
        self, features: Features, probabilities: np.ndarray
    ) -> np.ndarray | None:
        """Return the logits if `probabilities` have saturated and are their softmax, else None."""
        predict = None if self._as_served else self._get_logit_method()
        if predict is None or probabilities.max() < 1 - 1000 * np.finfo(probabilities.dtype).eps:
            return None
        logits = predict_in_chunks(predict, features).astype(float)
        logits = np.column_stack([0 * logits, logits]) if logits.ndim == 1 else logits
        if logits.shape != probabilities.shape or not np.isfinite(logits).all():
            return None
        return (
            logits
            if np.allclose(softmax(logits, axis=1), probabilities, rtol=0, atol=1e-6)
            else None
        )

    def _get_logit_method(self) -> Callable[[Features], Any] | None:
        estimator = get_final_estimator(self.model)
        # Searches and defenses do not forward keyword arguments to `predict`.
        is_wrapper = (
            hasattr(self.model, "best_estimator_") or get_library_name(self.model) == "leakmeter"
        )
        if get_library_name(estimator) == "xgboost" and not is_wrapper:
            return partial(self.model.predict, output_margin=True)
        if hasattr(estimator, "predict_joint_log_proba"):
            return getattr(self.model, "predict_log_proba", None)
        return getattr(self.model, "decision_function", None)


class LabelOnlyEstimatorTarget(EstimatorTarget):
    """A `Target` that exposes only the estimator's `predict`."""

    def answer(self, features: Features) -> Predictions:
        return self.call_predict(features)


def add_missing_columns(features: Features, column_names: list[Any]) -> Features:
    """Return `features` with any of `column_names` that a DataFrame lacks added as NaN."""
    if isinstance(features, pd.DataFrame) and len(column_names) > features.shape[1]:
        return features.reindex(columns=column_names)
    return features


def _list_shards(model: Any) -> list[Any]:
    """Return the estimators inside a defense, each of which may know different categories."""
    return [
        shard for wrapped in get_wrapped_estimators(model) for shard in _list_shards(wrapped)
    ] or [model]


def _list_input_steps(model: Any) -> list[Any]:
    """Return the steps that receive the raw columns, one per parallel branch."""
    steps = get_pipeline_steps(model)
    # An imputer preserves its columns, so the next step determines their types.
    while len(steps) > 1 and isinstance(steps[0], SimpleImputer) and not steps[0].add_indicator:
        steps = steps[1:]
    first_step = steps[0]
    if isinstance(first_step, FeatureUnion):
        branches = [branch for _, branch in first_step.transformer_list if branch != "drop"]
    elif isinstance(first_step, CalibratedClassifierCV):
        branches = [first_step.calibrated_classifiers_[0].estimator]
    elif isinstance(first_step, TransformedTargetRegressor):
        branches = [first_step.regressor_]
    elif hasattr(first_step, "named_estimators_"):
        branches = list(first_step.estimators_)
    else:
        return [first_step]
    return [step for branch in branches for step in _list_input_steps(branch)]


def _iter_column_types(model: Any, keys: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield each used column with `float`, its known categories, or None if its type is unknown."""
    for step in _list_input_steps(model):
        # Histogram boosting encodes its own categorical columns.
        step = getattr(step, "_preprocessor", None) or step
        if isinstance(step, ColumnTransformer):
            for name, transformer, _ in step.transformers_:
                selected_keys = [keys[index] for index in step._transformer_to_input_indices[name]]
                if transformer != "drop" and selected_keys:
                    yield from _iter_column_types(transformer, selected_keys)
        elif keys and len(getattr(step, "categories_", ())) == len(keys):
            yield from zip(keys, step.categories_, strict=True)
        else:
            yield from ((key, float if _requires_numbers(step) else None) for key in keys)


def _requires_numbers(step: Any) -> bool:
    module = type(step).__module__.removeprefix("sklearn.")
    if get_library_name(step) not in ("sklearn", "leakmeter") or module == "dummy":
        return False
    wraps_pipeline = isinstance(getattr(step, "estimator", None), Pipeline)
    return module.startswith(NUMERIC_TRANSFORMER_MODULES) or (
        hasattr(step, "predict") and not wraps_pipeline
    )


class PartialTree:
    """A `Target` that stops at the first node whose feature is NaN, and returns that node's value.

    BigML's service behaved this way. Use it to measure what such an interface would disclose.

    Args:
        tree: A fitted scikit-learn decision tree with one output.

    Raises:
        InputError: If `tree` is anything else.
    """

    def __init__(self, tree: Any) -> None:
        if not hasattr(tree, "tree_") or tree.n_outputs_ > 1:
            raise InputError(
                "PartialTree takes a fitted decision tree with one output.", code="not-a-tree"
            )
        self._tree = tree
        self.description = f"{type(tree).__name__}, taking incomplete rows"
        self.schema = infer_estimator_schema(tree)

    def answer(self, features: Features) -> Predictions:
        """Return the prediction of the node at which each row stops."""
        tree = self._tree.tree_
        rows = pd.DataFrame(features).to_numpy(np.float32, na_value=np.nan)
        nodes = np.zeros(len(rows), dtype=int)
        for _ in range(tree.max_depth):
            feature_values = rows[np.arange(len(rows)), tree.feature[nodes].clip(0)]
            goes_left = feature_values <= tree.threshold[nodes]
            children = np.where(goes_left, tree.children_left[nodes], tree.children_right[nodes])
            nodes = np.where(np.isnan(feature_values) | (children < 0), nodes, children)
        if self.schema.is_regression:
            return Predictions(tree.value[nodes, 0, 0], "values")
        return Predictions(tree.value[nodes, 0], "probabilities", self._tree.classes_)
