"""Querying, inspecting and cloning XGBoost and LightGBM models."""

import json
from dataclasses import replace
from typing import Any

from leakmeter.data.dataset import Features, InputSchema
from leakmeter.models.base import Predictions, predict_in_chunks

# The estimators' parameters that an audit sets, with LightGBM's main name or XGBoost's aliases.
LIGHTGBM_PARAMETER_NAMES = {
    "n_estimators": "num_iterations",
    "early_stopping_round": "early_stopping_round",
    "random_state": "seed",
    "n_jobs": "num_threads",
    "verbose": "verbosity",
}


def infer_booster_schema(booster: Any) -> InputSchema:
    """Return the columns and categories that a native booster was trained on."""
    if hasattr(booster, "pandas_categorical"):
        names, feature_count = booster.feature_name(), booster.num_feature()
        names = None if names == [f"Column_{index}" for index in range(feature_count)] else names
        indices = _get_categorical_indices(booster)
        categories = dict(zip(indices, booster.pandas_categorical or (), strict=False))
    else:
        names, feature_count = booster.feature_names, booster.num_features()
        categories = {
            index: [] for index, code in enumerate(booster.feature_types or ()) if code == "c"
        }
        if categories:
            stored_categories = booster.get_categories(export_to_arrow=True).to_arrow() or ()
            categories |= {
                index: levels.to_pylist()
                for index, (_, levels) in enumerate(stored_categories)
                if _are_categories_intact(levels)
            }
    keys = names or range(feature_count)
    return InputSchema(
        layout="table" if names or categories else "array",
        feature_names=names,
        feature_count=None if names else feature_count,
        numeric_columns=frozenset(key for index, key in enumerate(keys) if index not in categories),
        categories={keys[index]: values for index, values in categories.items()},
        requires_category_dtype=True,
    )


def make_refittable_booster(unfitted: Any, fitted: Any) -> Any:
    """Return a copy of an XGBoost or LightGBM estimator that trains as many rounds as `fitted` did.

    Early stopping needs the original validation set, so its best round count is used. Aliases
    among the keyword arguments are removed, since they would override what an audit sets.
    """
    parameters = unfitted.get_params(deep=False)
    is_lightgbm = not hasattr(fitted, "get_booster")
    if is_lightgbm:
        aliases = {
            name: _get_lightgbm_aliases(main_name)
            for name, main_name in LIGHTGBM_PARAMETER_NAMES.items()
        }
    else:
        aliases = {"random_state": ["seed"], "n_jobs": ["nthread"]}
        if hasattr(fitted, "best_iteration"):
            parameters.update(
                n_estimators=fitted.best_iteration + 1, early_stopping_rounds=None, callbacks=None
            )
    for name, names in aliases.items():
        values = [parameters.pop(alias) for alias in names if alias != name and alias in parameters]
        parameters[name] = next(
            (value for value in values if value is not None), parameters.get(name)
        )
    if is_lightgbm:
        parameters.update(
            n_estimators=getattr(fitted, "best_iteration_", 0) or parameters["n_estimators"],
            verbose=-1,
        )
        del parameters["early_stopping_round"]
    return type(unfitted)(**parameters)


class BoosterTarget:
    """A `Target` for a native-API booster, which names no classes and cannot be cloned."""

    def __init__(self, booster: Any) -> None:
        self._booster = booster
        self._is_lightgbm = hasattr(booster, "pandas_categorical")
        if self._is_lightgbm:
            objective = booster.dump_model(num_iteration=1).get("objective", "")
        else:
            objective = json.loads(booster.save_config())["learner"]["objective"]["name"]
        is_classifier = objective.startswith(("binary", "multi", "cross_entropy", "reg:logistic"))
        self.description = f"{'LightGBM' if self._is_lightgbm else 'XGBoost'} booster"
        # A custom objective does not identify the task, which is then inferred from the labels.
        self.schema = replace(
            infer_booster_schema(booster),
            is_regression=None if objective in ("", "custom") else not is_classifier,
        )

    def answer(self, features: Features) -> Predictions:
        predict = self._booster.predict if self._is_lightgbm else self._booster.inplace_predict
        return Predictions(
            predict_in_chunks(predict, features), "values" if self.schema.is_regression else None
        )


def _get_lightgbm_aliases(name: str) -> list[str]:
    """Return the names of a parameter in LightGBM's own table, starting with its main name."""
    from lightgbm.basic import _ConfigAliases

    return _ConfigAliases.get_sorted(name)


def _get_categorical_indices(booster: Any) -> list[int]:
    """Return the indices of a LightGBM booster's categorical features."""
    aliases = _get_lightgbm_aliases("categorical_feature")
    features: Any = next(filter(None, map(booster.params.get, aliases)), [])
    if isinstance(features, str):  # "0,2" or "name:city,job"
        features = [] if features == "auto" else features.removeprefix("name:").split(",")
    names = booster.feature_name()
    return sorted(
        names.index(feature) if feature in names else int(feature) for feature in features
    )


def _are_categories_intact(categories: Any) -> bool:
    """Return False if `categories` is None or has non-ASCII text, which XGBoost splits wrongly."""
    return categories is not None and (
        categories.type != "string" or categories.buffers()[2].to_pybytes().isascii()
    )
