"""Input gradients from a model's weights, for attacks that have the model file."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn import preprocessing
from sklearn.decomposition import PCA
from sklearn.neural_network import MLPClassifier

from leakmeter.data.dataset import Features
from leakmeter.data.tables.domain import InputDomain
from leakmeter.models.base import is_torch_module, select_target_output
from leakmeter.models.classifier.estimator import get_library_name, get_pipeline_steps
from leakmeter.models.surrogate.predictors import Network, build_linear_surrogate

GradientFunctions = tuple[
    Callable[[np.ndarray], np.ndarray], Callable[[np.ndarray, np.ndarray], np.ndarray]
]
"""Two functions like `Network.compute_scores` and `Network.compute_input_gradients`."""

AFFINE_SCALER_TYPES = (
    preprocessing.StandardScaler, preprocessing.MinMaxScaler, preprocessing.MaxAbsScaler,
    preprocessing.RobustScaler,
)  # fmt: skip


def build_gradient_functions(
    model: Any, domain: InputDomain, features: Features, labels: np.ndarray
) -> GradientFunctions | None:
    """Return functions from a design matrix to the scores of `model` and to their gradients.

    Args:
        model: A torch module, or a linear model or MLP that may follow scalers and PCA.
        domain: The encoding of the design matrix.
        features: Sample records, which select the prediction among a module's outputs.
        labels: The labels of `features`.

    Returns:
        The functions, or None for other models and for categorical or text input.
    """
    if domain.one_hot_blocks or domain.coding.container == "text":
        return None
    if is_torch_module(model):
        from leakmeter.models.classifier.torch_module import TorchModuleTarget

        target = TorchModuleTarget(model)
        half_ranges = (domain.high - domain.low)[domain.numeric_indices] / 2
        select_target_output(target, features, labels)

        def evaluate_module(
            design: np.ndarray, score_weights: np.ndarray | None = None
        ) -> np.ndarray:
            rows = domain.decode_unprojected(design).reshape(
                len(design), *domain.coding.shape or [-1]
            )
            return target.compute_logits_or_gradients(rows, score_weights)

        return (
            evaluate_module,
            lambda design, score_weights: (
                evaluate_module(design, score_weights)[:, domain.numeric_indices] * half_ranges
            ),
        )
    if get_library_name(model) == "leakmeter":  # A defense's outputs are not its inner model's.
        return None
    network = _convert_to_network(get_pipeline_steps(model), domain)
    return (network.compute_scores, network.compute_input_gradients) if network else None


def _convert_to_network(steps: list[Any], domain: InputDomain) -> Network | None:
    """Return the `Network` over the design matrix that is equivalent to a pipeline, if any."""
    *transforms, estimator = steps
    if isinstance(estimator, MLPClassifier):
        network = Network(
            "softmax", list(estimator.coefs_), list(estimator.intercepts_), estimator.activation
        )
    elif (
        get_library_name(estimator) == "sklearn"
        and hasattr(estimator, "coef_")
        and hasattr(estimator, "classes_")
    ):
        network = build_linear_surrogate(
            "softmax", np.asarray(estimator.coef_).T, np.atleast_1d(estimator.intercept_)
        )
    else:
        return None
    weights, biases = network.weights, network.biases
    for step in reversed(transforms):  # Affine steps fold into the first layer.
        if not isinstance(step, (*AFFINE_SCALER_TYPES, PCA)):
            return None
        at_zeros, at_ones = _transform_zeros_and_ones(step)
        biases[0] = biases[0] + at_zeros @ weights[0]
        if isinstance(step, PCA):
            scale = np.sqrt(step.explained_variance_) if step.whiten else 1
            weights[0] = step.components_.T / scale @ weights[0]
        else:
            weights[0] = (at_ones - at_zeros)[:, None] * weights[0]
    midpoints, half_ranges = (domain.low + domain.high) / 2, (domain.high - domain.low) / 2
    biases[0] = biases[0] + midpoints @ weights[0]
    weights[0] = (half_ranges[:, None] * weights[0])[domain.numeric_indices]
    if weights[-1].shape[1] == 1:  # A binary model's other class has the score 0.
        weights[-1], biases[-1] = weights[-1] * [0, 1], biases[-1] * [0, 1]
    return network if weights[-1].shape[1] == len(estimator.classes_) else None


def _transform_zeros_and_ones(step: Any) -> np.ndarray:
    """Return the output of `step` for a row of zeros and for a row of ones."""
    rows = np.outer([0.0, 1.0], np.ones(step.n_features_in_))
    names = getattr(step, "feature_names_in_", None)
    return np.asarray(step.transform(rows if names is None else pd.DataFrame(rows, columns=names)))
