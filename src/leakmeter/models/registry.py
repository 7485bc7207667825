"""The registry of model adapters, and the built-in ones.

An adapter puts one kind of file or object behind one of the model protocols. Libraries that only
some models need are imported when such a model is loaded.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import joblib

from leakmeter.errors import InputError, format_name_list, wrap_errors
from leakmeter.models.base import Target, is_torch_module
from leakmeter.models.classifier.boosters import BoosterTarget
from leakmeter.models.classifier.estimator import (
    PREDICTION_METHOD_NAMES,
    EstimatorTarget,
    get_library_name,
)
from leakmeter.models.classifier.function import FunctionTarget
from leakmeter.models.config import ModelConfig
from leakmeter.models.sources import (
    PICKLE_SUFFIXES,
    import_object,
    is_import_name,
    prepend_import_path,
    resolve_model_path,
)
from leakmeter.runtime.extras import require_extra
from leakmeter.runtime.plugins import ADAPTER_GROUP, load_plugins

PREDICTOR = "predictor"
"""The kind of adapter whose target is a `Target`: a classifier or a regressor."""
LANGUAGE = "language"
"""The kind of adapter whose target is a `LanguageModel`."""

# skops does not trust these types by default. Loading them runs no code from the file, although
# a tree with forged node indices can crash the process.
TRUSTED_SKOPS_TYPES = frozenset({
    "collections.OrderedDict",
    "leakmeter.defenses.outputs.KeyedNoise",
    "leakmeter.defenses.outputs.LabelsOnly",
    "leakmeter.defenses.outputs.NoisyParameters",
    "leakmeter.defenses.outputs.Rounded",
    "leakmeter.defenses.outputs.TopK",
    "leakmeter.defenses.private.PrivateClassifier",
    "leakmeter.defenses.training.Deduplicated",
    "leakmeter.defenses.training.Sharded",
    "lightgbm.basic.Booster",
    "lightgbm.sklearn.LGBMClassifier",
    "lightgbm.sklearn.LGBMRegressor",
    "numpy.dtype",
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.feature_selection._univariate_selection.chi2",
    "sklearn.feature_selection._univariate_selection.f_classif",
    "sklearn.metrics._dist_metrics.EuclideanDistance64",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
    "sklearn.tree._tree.Tree",
    "sklearn.utils._bunch.Bunch",
    "xgboost.core.Booster",
    "xgboost.sklearn.XGBClassifier",
    "xgboost.sklearn.XGBRegressor",
})  # fmt: skip


@dataclass(frozen=True)
class LoadedModel:
    """A model that an adapter has loaded.

    Attributes:
        model: The library's own object. If scikit-learn can clone it, that trains references.
        target: The same model behind the protocol of the adapter's kind.
    """

    model: Any
    target: Any


class ModelAdapter(Protocol):
    """Loads one kind of model file or object. Plug-ins use the entry point `leakmeter.adapters`."""

    @property
    def kind(self) -> str:
        """`PREDICTOR`, `LANGUAGE`, or a name that a plug-in family passes to `load_model`."""

    def can_load(self, source: Any) -> bool:
        """Return whether this adapter handles `source`. It must be fast, and must not raise.

        Args:
            source: The user's `model` argument, with `module:object` already imported.
        """

    def load_model(self, source: Any, config: ModelConfig) -> LoadedModel:
        """Load a model.

        Args:
            source: A value for which `can_load` is true.
            config: The user's options, such as `device` and `trust_pickle`.

        Returns:
            The model.

        Raises:
            InputError: If the model cannot be used.
        """


@dataclass(frozen=True)
class FileAdapter:
    """Reads files with certain suffixes, and passes the object in them on to its own adapter."""

    suffixes: tuple[str, ...]
    read_file: Callable[[Path, ModelConfig], Any]
    kind: str = PREDICTOR

    def can_load(self, source: Any) -> bool:
        path = resolve_model_path(source)
        return path is not None and path.suffix.lower() in self.suffixes and path.is_file()

    def load_model(self, source: Any, config: ModelConfig) -> LoadedModel:
        path = Path(source).expanduser()
        with wrap_errors(
            f"The model in {path} cannot be loaded",
            "Check that it is complete, and use the library versions that saved it.",
            code="unreadable-model",
        ):
            model = self.read_file(path, config)
        return load_model(model, config, self.kind)


@dataclass(frozen=True)
class ObjectAdapter:
    """Wraps the objects for which `can_load` is true."""

    can_load: Callable[[Any], bool]
    wrap_model: Callable[[Any, ModelConfig], Any]
    kind: str = PREDICTOR

    def load_model(self, source: Any, config: ModelConfig) -> LoadedModel:
        with wrap_errors(
            "The model cannot be inspected",
            "Check that it is fitted, and that it was saved with the installed library versions.",
            code="uninspectable-model",
        ):
            target = self.wrap_model(source, config)
            _ = target.schema
        return LoadedModel(source, target)


def find_adapter(source: Any, kind: str | None = None) -> ModelAdapter | None:
    """Return the adapter that claims `source`, not counting the duck-typed fallbacks.

    Args:
        source: A model object or path.
        kind: Considers only adapters of this kind, if given.

    Raises:
        InputError: If two adapters claim `source`.
    """
    adapters = [*load_plugins(ADAPTER_GROUP), *(("leakmeter", item) for item in BUILTIN_ADAPTERS)]
    matches = [
        (origin, adapter)
        for origin, adapter in adapters
        if kind in (None, adapter.kind) and adapter.can_load(source)
    ]
    if len(matches) > 1:
        raise InputError(
            f"The model matches adapters of both {matches[0][0]} and {matches[1][0]}. "
            "Uninstall one of the plug-ins.",
            code="ambiguous-adapter",
        )
    return matches[0][1] if matches else None


def load_model(source: Any, config: ModelConfig, kind: str = PREDICTOR) -> LoadedModel:
    """Load a model with the adapter that matches it.

    Args:
        source: A model object, a path or `module:object`.
        config: The user's options.
        kind: The kind of adapter, which determines the protocol of the target.

    Returns:
        The model and its target.

    Raises:
        InputError: If no adapter or two adapters match, or the model cannot be loaded.
    """
    source = import_object(source) if is_import_name(source) else source
    fallbacks = (item for item in FALLBACK_ADAPTERS if item.kind == kind and item.can_load(source))
    if adapter := find_adapter(source, kind) or next(fallbacks, None):
        return adapter.load_model(source, config)
    raise _describe_unsupported_model(source)


def _describe_unsupported_model(source: Any) -> InputError:
    path = resolve_model_path(source)
    if path and path.is_file():
        return InputError(
            f"{path} is not a known type of model file. Use .skops, .joblib, .pkl, .onnx or .pt, "
            "or load it in a Python module and give module:object.",
            code="unknown-model-format",
        )
    if path:
        return InputError(
            f"There is no model file {path}. Give a .skops, .joblib, .onnx or .pt file, "
            "module:object, a table of saved predictions, or a language model's directory.",
            code="model-not-found",
        )
    message = (
        f"This {type(source).__name__} is not a trained model: it has no predict_proba, "
        "decision_function or predict, and is not a function."
    )
    if isinstance(source, dict):
        message += " Give the model inside it; if these are weights, load them into their module."
    return InputError(message, code="not-a-model")


def _read_onnx(path: Path, config: ModelConfig) -> Any:
    from leakmeter.models.classifier.onnx_model import OnnxTarget

    return OnnxTarget(path)


def _read_surrogate(path: Path, config: ModelConfig) -> Any:
    from leakmeter.models.surrogate.surrogate import Surrogate

    return Surrogate.load(path)


def _read_skops(path: Path, config: ModelConfig) -> Any:
    import skops.io

    types = skops.io.get_untrusted_types(file=path)
    if (unknown_types := sorted(set(types) - TRUSTED_SKOPS_TYPES)) and not config.trust_pickle:
        raise InputError(
            f"{path} holds types that may run code when loaded: {format_name_list(unknown_types)}. "
            "If you trust where the file came from, add --trust-pickle.",
            code="untrusted-pickle",
        )
    return skops.io.load(path, trusted=types)


def _read_pickle(path: Path, config: ModelConfig) -> Any:
    if not config.trust_pickle:
        raise InputError(
            f"{path} is a pickle, and loading one runs whatever code it holds. If you trust where "
            "it came from, add --trust-pickle.",
            code="untrusted-pickle",
        )
    prepend_import_path(Path.cwd())  # The pickle may refer to the user's own classes.
    if path.suffix.lower() not in (".pt", ".pth"):
        return joblib.load(path)
    require_extra("torch", "torch models")
    import torch

    return torch.load(path, map_location="cpu", weights_only=False)


def _is_booster(model: Any) -> bool:
    return type(model).__name__ == "Booster" and get_library_name(model) in ("xgboost", "lightgbm")


def _is_estimator(model: Any) -> bool:
    return not isinstance(model, type) and any(
        hasattr(model, name) for name in PREDICTION_METHOD_NAMES
    )


def _wrap_torch_module(model: Any, config: ModelConfig) -> Target:
    from leakmeter.models.classifier.torch_module import TorchModuleTarget

    return TorchModuleTarget(model, config.device)


class PretrainedLanguageAdapter:
    """Loads a causal Hugging Face model. It takes any source, and explains why one is unusable."""

    kind = LANGUAGE

    def can_load(self, source: Any) -> bool:
        return True

    def load_model(self, source: Any, config: ModelConfig) -> LoadedModel:
        require_extra("language", "local language models")
        from leakmeter.models.language.pretrained import load_local_language_model

        tokenizer_sources = [
            import_object(item) if is_import_name(item) else item
            for item in config.tokenizer_sources or [source]
        ]
        return LoadedModel(source, load_local_language_model(source, config, tokenizer_sources))


BUILTIN_ADAPTERS: tuple[ModelAdapter, ...] = (
    FileAdapter((".onnx",), _read_onnx),
    FileAdapter((".npz",), _read_surrogate),
    FileAdapter((".skops",), _read_skops),
    FileAdapter(PICKLE_SUFFIXES, _read_pickle),
    ObjectAdapter(_is_booster, lambda model, _: BoosterTarget(model)),
)
FALLBACK_ADAPTERS: tuple[ModelAdapter, ...] = (
    ObjectAdapter(lambda model: isinstance(model, Target), lambda model, _: model),
    ObjectAdapter(
        _is_estimator, lambda model, config: EstimatorTarget(model, as_served=config.as_served)
    ),
    ObjectAdapter(is_torch_module, _wrap_torch_module),
    ObjectAdapter(
        lambda model: callable(model) and not isinstance(model, type),
        lambda model, _: FunctionTarget(model),
    ),
    PretrainedLanguageAdapter(),
)
"""Duck-typed adapters, tried in order if no other matches. They would overlap with any plug-in."""
