"""The defenses to try on an estimator, as parameter sweeps from weakest to strongest."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier

from leakmeter.defenses import (
    Deduplicated,
    KeyedNoise,
    LabelsOnly,
    NoisyParameters,
    PrivateClassifier,
    Rounded,
    Sharded,
    TopK,
)
from leakmeter.defenses.outputs import get_parameter_arrays
from leakmeter.defenses.wrapper import DefenseWrapper
from leakmeter.models.classifier.estimator import get_final_estimator, get_library_name
from leakmeter.runtime import extras

FIT_STATEMENT = "model.fit(X_train, y_train)"
MIN_SHARD_ROW_COUNT = 30
REGULARIZATION_FACTORS = (3, 10, 30, 100, 1000)
DEFAULT_ALPHA = 1e-4
"""The base of the `alpha` sweep of a linear model that has no regularization."""
UNSET_C = "deprecated"
"""The default of LogisticRegression's `C`. It is left out of the names of defenses."""


@dataclass(frozen=True)
class DefenseConfig:
    """One defense at one strength.

    Attributes:
        name: Its name in the report.
        settings: The parameters of `wrapper` if there is one, or else of the estimator or the
            user's `train`. The key "" replaces the whole estimator.
        wrapper: The meta-estimator that applies the defense, if any.
        is_post_training: Whether `wrapper` takes the fitted model, so that nothing is trained.
    """

    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    wrapper: type[DefenseWrapper] | None = None
    is_post_training: bool = False

    @property
    def is_randomized(self) -> bool:
        """Whether the defense depends on noise that must stay secret."""
        return self._uses_dp_sgd or self.wrapper in (KeyedNoise, NoisyParameters)

    @property
    def _uses_dp_sgd(self) -> bool:
        return any(isinstance(value, PrivateClassifier) for value in self.settings.values())

    def build_estimator(self, template: Any) -> Any:
        """Return an unfitted copy of the estimator `template` with this defense."""
        if self.wrapper:
            return self.wrapper(clone(template), **self.settings)
        if "" in self.settings:
            return clone(self.settings[""])
        # The second clone copies any estimator in `settings`, which fitting would modify.
        return clone(clone(template).set_params(**self.settings))

    def format_code(self, *, has_user_trainer: bool) -> str:
        """Return Python code that applies the defense to `model`, or passes it to `train`."""
        arguments = [f"{name}={value!r}".lstrip("=") for name, value in self.settings.items()]
        if has_user_trainer and not self.wrapper:
            return f"model = train(..., {', '.join(arguments)})"
        if self.wrapper:
            imports = [self.wrapper.__name__]
            call = f"{self.wrapper.__name__}(\n    unfitted(model),"
        else:
            imports = ["PrivateClassifier"] if self._uses_dp_sgd else []
            call = "unfitted(model).set_params("
        if self.is_post_training:
            lines = [f"model = {imports[0]}.around({', '.join(['model', *arguments])})"]
        elif "" in self.settings:
            lines = [f"model = {arguments[0]}", FIT_STATEMENT]
        else:
            lines = [f"model = {call}", *(f"    {text}," for text in arguments), ")", FIT_STATEMENT]
            imports.append("unfitted")
        return "\n".join([f"from leakmeter.defenses import {', '.join(imports)}", *lines])


ParameterSweep = list[DefenseConfig]
"""The settings of one defense, from weakest to strongest."""

NO_DEFENSE = DefenseConfig("no defence")  # The name is stored in reports, so its spelling stays.


def format_settings(settings: Mapping[str, Any]) -> str:
    """Return `settings` as a defense's name, such as "max_depth=4, bootstrap=True"."""
    return ", ".join(
        f"{name}={value}" for name, value in settings.items() if name != "C" or value != UNSET_C
    )


def build_output_sweeps(
    model: Any, class_count: int, *, for_extraction: bool
) -> list[ParameterSweep]:
    """Return the sweeps of post-training defenses.

    Args:
        model: The fitted model. Only a scikit-learn estimator can be wrapped.
        class_count: The number of classes, or 0 for a regressor.
        for_extraction: Whether to add fine rounding, which affects only model extraction.
    """

    def build_sweep(
        wrapper: type[DefenseWrapper], name_template: str, parameter: str, values: Sequence[float]
    ) -> ParameterSweep:
        return [
            DefenseConfig(
                name_template.format(value), {parameter: value}, wrapper, is_post_training=True
            )
            for value in values
        ]

    if not hasattr(model, "get_params"):
        return []
    sweeps = []
    if hasattr(model, "predict_proba"):
        decimals = (5, 4, 3, 2, 1) if for_extraction else (2, 1)
        sweeps += [
            build_sweep(Rounded, "rounded, decimals={}", "decimals", decimals),
            build_sweep(TopK, "top {}", "k", [k for k in (3, 1) if k < class_count - 1]),
            build_sweep(KeyedNoise, "keyed noise of {}", "scale", (0.5, 1, 2)),
        ]
    if class_count and (hasattr(model, "predict_proba") or hasattr(model, "decision_function")):
        sweeps.append([DefenseConfig("labels only", {}, LabelsOnly, is_post_training=True)])
    if get_parameter_arrays(model):
        sweeps.append(build_sweep(NoisyParameters, "parameter noise of {}", "scale", (0.1, 0.3, 1)))
    return [sweep for sweep in sweeps if sweep]


def build_training_sweeps(
    template: Any, row_count: int, *, has_duplicates: bool
) -> list[ParameterSweep]:
    """Return the sweeps of the final estimator's hyperparameters and of training procedures.

    Args:
        template: The unfitted estimator or pipeline.
        row_count: The number of training records.
        has_duplicates: Whether any training record is repeated.
    """
    estimator = get_final_estimator(template)
    path = next((name for name, value in template.get_params().items() if value is estimator), "")
    prefix = f"{path}__" if path else ""
    sweeps = [
        [
            DefenseConfig(format_settings(step), {prefix + name: step[name] for name in step})
            for step in steps
        ]
        for steps in _iter_hyperparameter_sweeps(estimator)
    ]
    sweeps.append(
        [
            DefenseConfig(f"{count} shards", {"shards": count, "random_state": 0}, Sharded)
            for count in (3, 10, 30)
            if row_count >= MIN_SHARD_ROW_COUNT * count
        ]
    )
    if has_duplicates:
        sweeps.append([DefenseConfig("no duplicates", {}, Deduplicated)])
    if supports_dp_sgd(template) and not extras.find_missing_packages("private"):
        # Noise grows with the parameter count, so an MLP keeps one layer of at most 64 units.
        widths = np.ravel(getattr(estimator, "hidden_layer_sizes", ()))[:1].tolist()
        hidden = tuple(min(width, 64) for width in widths)
        sweeps.append(
            [
                DefenseConfig(
                    f"DP-SGD, epsilon={epsilon}", {path: PrivateClassifier(epsilon, hidden=hidden)}
                )
                for epsilon in (8, 3, 1)
            ]
        )
    return [sweep for sweep in sweeps if sweep]


def supports_dp_sgd(model: Any) -> bool:
    """Return whether the final estimator is a linear or MLP classifier, which DP-SGD replaces."""
    estimator = get_final_estimator(model)
    modules = ("sklearn.linear_model", "sklearn.neural_network")
    return type(estimator).__module__.startswith(modules) and is_classifier(estimator)


def _iter_hyperparameter_sweeps(estimator: Any) -> Iterator[list[dict[str, Any]]]:
    """Yield lists of increasingly regularized settings. One that does not apply is empty."""
    parameters = estimator.get_params(deep=False)
    class_name, library = type(estimator).__name__, get_library_name(estimator)

    def sweep_up(name: str, *values: float, **fixed: Any) -> list[dict[str, Any]]:
        """Return a setting, with `fixed`, for each of `values` above the current value."""
        return [
            {name: value, **fixed}
            for value in values
            if name in parameters and value > (parameters[name] or 0)
        ]

    def sweep_down(name: str, *values: float, **fixed: Any) -> list[dict[str, Any]]:
        """Return a setting, with `fixed`, for each of `values` below the current value."""
        # None, 0 and negative values mean that there is no limit.
        current = parameters[name] if (parameters.get(name) or 0) > 0 else np.inf
        return [
            {name: value, **fixed} for value in values if name in parameters and value < current
        ]

    def divide_value(name: str, default: float, *divisors: float) -> list[dict[str, Any]]:
        """Return a setting for the current value, or `default`, over each of `divisors`."""
        current = parameters.get(name) or default
        values = (
            max(1, round(current / divisor))
            if type(current) is int
            else float(f"{current / divisor:.2g}")
            for divisor in divisors
        )
        return [{name: value} for value in values if name in parameters]

    is_boosting = "Boost" in class_name or library in ("xgboost", "lightgbm")
    yield sweep_up("min_samples_leaf", 5, 20, 50, 100, 200)
    yield sweep_up("min_child_samples", 50, 100, 200, 400)
    if library == "xgboost":
        yield sweep_up("min_child_weight", 5, 20, 50, 100)
    yield sweep_down("max_depth", *((4, 3, 2, 1) if is_boosting else (12, 8, 6, 4, 3)))
    yield sweep_up("n_neighbors", 15, 50, 150, weights="uniform")
    # LogisticRegression's default is a string.
    has_c = not isinstance(parameters.get("C", ""), str)
    if has_c and "alpha" in parameters:
        # LogisticRegression deprecates C for alpha = 1 / C, and rejects the two together.
        alpha = 1 / parameters["C"] or DEFAULT_ALPHA
        yield [{"alpha": float(f"{alpha * k:.2g}"), "C": UNSET_C} for k in REGULARIZATION_FACTORS]
    elif has_c:
        yield [{"C": float(f"{parameters['C'] / k:.2g}")} for k in REGULARIZATION_FACTORS]
    if "bootstrap" in parameters:
        yield sweep_down("max_samples", 0.3, 0.1, 0.03, 0.01, bootstrap=True)
        # Small samples and large leaves cost less accuracy if each split considers more features.
        if "criterion" in parameters:
            fixed = {"bootstrap": True, "max_features": 0.4, "min_samples_leaf": 3}
            yield sweep_down("max_samples", 0.1, 0.03, 0.02, 0.01, **fixed)
        yield sweep_up("min_samples_leaf", 50, 100, 200, max_features=0.4)
    if is_boosting:
        fixed = {"subsample_freq": 1} if "subsample_freq" in parameters else {}
        yield sweep_down("subsample", 0.5, 0.2, **fixed)
        yield divide_value(
            "n_estimators" if "n_estimators" in parameters else "max_iter", 100, 2, 4, 10
        )
    elif class_name.startswith("MLP"):
        yield sweep_up("alpha", 0.1, 1, 3, 10, 30)
        if not parameters["early_stopping"]:
            yield [{"early_stopping": True}]
        yield sweep_down("max_iter", 50, 20, 10, 5)
    elif type(estimator).__module__.startswith("sklearn.linear_model"):
        if not has_c:
            yield divide_value("alpha", DEFAULT_ALPHA, 0.1, 0.01, 0.001)
        yield sweep_down("max_iter", 20, 10, 5)
