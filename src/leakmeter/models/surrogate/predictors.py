"""The surrogate model types. Each maps a design matrix to scores, and its link to outputs.

The class and field names are stored in copy.npz, so renaming one breaks saved files.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from scipy.special import expit, log_expit, softmax

LinkFunction = Literal["softmax", "one-vs-rest", "sigmoid", "identity"]
Activation = Literal["tanh", "relu", "logistic", "identity"]
MAX_SURROGATE_CHUNK_CELLS = 2_000_000


def apply_link(scores: np.ndarray, link: LinkFunction) -> np.ndarray:
    """Convert `scores` to probabilities, or return them unchanged for the identity link."""
    if link in ("softmax", "one-vs-rest"):
        return softmax(scores if link == "softmax" else log_expit(scores), axis=1)
    return expit(scores) if link == "sigmoid" else scores


def apply_activation(inputs: np.ndarray, activation: Activation) -> tuple[np.ndarray, np.ndarray]:
    """Return the activation of `inputs`, and its elementwise derivative."""
    if activation == "tanh":
        return (outputs := np.tanh(inputs)), 1 - outputs**2
    if activation == "logistic":
        return (outputs := expit(inputs)), outputs * (1 - outputs)
    # ReLU and the identity are both linear with a slope of 0 or 1.
    derivatives = (inputs > 0) | (activation == "identity")
    return inputs * derivatives, derivatives


@dataclass(frozen=True, eq=False)
class SurrogateModel:
    """The base class of surrogate models. `link` converts their scores to outputs."""

    link: LinkFunction

    def compute_scores(self, design: np.ndarray) -> np.ndarray:
        """Return one row of scores, before the link function, for each row of `design`."""
        raise NotImplementedError

    def predict_outputs(self, design: np.ndarray) -> np.ndarray:
        """Return one row of probabilities or values for each row of `design`."""
        return apply_link(self.compute_scores(design), self.link)


@dataclass(frozen=True, eq=False)
class Network(SurrogateModel):
    """A multilayer perceptron. With a single layer, it is a linear model."""

    weights: list[np.ndarray]
    biases: list[np.ndarray]
    activation: Activation = "identity"

    def compute_scores(self, design: np.ndarray) -> np.ndarray:
        return self._run_forward_pass(design)[0]

    def compute_input_gradients(self, design: np.ndarray, score_weights: np.ndarray) -> np.ndarray:
        """Return each row's gradient of its scores, summed with its row of `score_weights`."""
        gradients, derivatives = score_weights, self._run_forward_pass(design)[1]
        for weights, derivative in zip(self.weights[::-1], derivatives[::-1], strict=True):
            gradients = (gradients @ weights.T) * derivative
        return gradients

    def _run_forward_pass(self, design: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the scores, and the activation derivatives at the input of each layer."""
        derivatives = [np.ones(1)]
        for weights, bias in zip(self.weights[:-1], self.biases, strict=False):
            design, derivative = apply_activation(design @ weights + bias, self.activation)
            derivatives.append(derivative)
        return design @ self.weights[-1] + self.biases[-1], derivatives


def build_linear_surrogate(link: LinkFunction, weights: np.ndarray, bias: np.ndarray) -> Network:
    """Return a linear model, with one column of `weights` per score."""
    return Network(link, [weights], [bias])


@dataclass(frozen=True, eq=False)
class Additive(SurrogateModel):
    """A linear model plus piecewise-linear functions of some columns.

    These represent bins, splines or a logarithm. Column `columns[i]` has the values `heights[i]` at
    the positions `knots[i]`.
    """

    weights: np.ndarray
    bias: np.ndarray
    columns: np.ndarray
    knots: list[np.ndarray] = field(default_factory=list)
    heights: list[np.ndarray] = field(default_factory=list)

    def compute_scores(self, design: np.ndarray) -> np.ndarray:
        scores = design @ self.weights + self.bias
        for column, knots, heights in zip(self.columns, self.knots, self.heights, strict=True):
            scores += np.column_stack(
                [np.interp(design[:, column], knots, curve) for curve in heights.T]
            )
        return scores


@dataclass(frozen=True, eq=False)
class Polynomial(SurrogateModel):
    """A weighted sum of monomials. Each row of `factors` lists column indices; -1 stands for 1."""

    factors: np.ndarray
    weights: np.ndarray

    def compute_scores(self, design: np.ndarray) -> np.ndarray:
        return compute_polynomial_features(design, self.factors) @ self.weights


def compute_polynomial_features(design: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return the monomials of `design` that the rows of `factors` list."""
    return np.column_stack([design, np.ones(len(design))])[:, factors].prod(axis=2)


@dataclass(frozen=True, eq=False)
class Kernel(SurrogateModel):
    """A weighted sum of RBF kernels, with one gamma per column."""

    centers: np.ndarray
    gammas: np.ndarray
    weights: np.ndarray
    bias: np.ndarray

    def compute_scores(self, design: np.ndarray) -> np.ndarray:
        scores = [
            compute_rbf_kernel(chunk, self.centers, self.gammas) @ self.weights
            for chunk in _split_rows(design, len(self.centers))
        ]
        return np.concatenate(scores) + self.bias

    def compute_input_gradients(self, design: np.ndarray, score_weights: np.ndarray) -> np.ndarray:
        """Return each row's gradient of its scores, summed with its row of `score_weights`."""
        terms = compute_rbf_kernel(design, self.centers, self.gammas) * (
            score_weights @ self.weights.T
        )
        return 2 * self.gammas * (terms @ self.centers - terms.sum(axis=1, keepdims=True) * design)


def compute_rbf_kernel(design: np.ndarray, centers: np.ndarray, gammas: np.ndarray) -> np.ndarray:
    """Return the RBF kernel matrix between the rows of `design` and `centers`."""
    exponents = design @ (2 * gammas * centers).T
    exponents -= (design**2 @ gammas)[:, None]
    exponents -= centers**2 @ gammas
    # The clip avoids subnormal numbers, which are slow, and overflow from cancellation.
    return np.exp(exponents.clip(-80, 30, out=exponents), out=exponents)


@dataclass(frozen=True, eq=False)
class Trees(SurrogateModel):
    """A sum of decision trees, whose nodes are stored in shared arrays.

    A row goes left if its value in `column` is at most `threshold`. A leaf's children are -1.
    """

    roots: np.ndarray
    column: np.ndarray
    threshold: np.ndarray
    left: np.ndarray
    right: np.ndarray
    value: np.ndarray

    def compute_scores(self, design: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [
                sum(self.value[leaves] for leaves in self.get_leaf_indices(chunk).T)
                for chunk in _split_rows(design, len(self.roots))
            ]
        )

    def get_leaf_indices(self, design: np.ndarray) -> np.ndarray:
        """Return the leaf that each row reaches in each tree, with shape (rows, trees)."""
        nodes = np.tile(self.roots, len(design))
        active = np.flatnonzero(self.left[nodes] >= 0)
        while len(active):
            parents = nodes[active]
            goes_left = (
                design[active // len(self.roots), self.column[parents]] <= self.threshold[parents]
            )
            nodes[active] = np.where(goes_left, self.left[parents], self.right[parents])
            active = active[self.left[nodes[active]] >= 0]
        return nodes.reshape(len(design), len(self.roots))


SURROGATE_CLASSES_BY_NAME: dict[str, Any] = {
    model_class.__name__.lower(): model_class
    for model_class in (Network, Additive, Polynomial, Kernel, Trees)
}


def _split_rows(design: np.ndarray, cells_per_row: int) -> list[np.ndarray]:
    """Split `design` so that each chunk's intermediate arrays fit `MAX_SURROGATE_CHUNK_CELLS`."""
    return np.array_split(design, 1 + len(design) * cells_per_row // MAX_SURROGATE_CHUNK_CELLS)
