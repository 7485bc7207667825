"""Describing a surrogate model in text, in the units of the user's columns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from leakmeter.errors import escape_control_characters
from leakmeter.models.surrogate.predictors import (
    Additive,
    Kernel,
    Network,
    Polynomial,
    SurrogateModel,
    Trees,
)
from leakmeter.models.surrogate.surrogate import Surrogate

MAX_WRITTEN_WEIGHT_COUNT = 100_000


def describe_surrogate_architecture(model: SurrogateModel) -> str:
    """Return the model type and its size as a noun phrase, such as "a tree of 12 leaves"."""
    match model:
        case Network(weights=[_]):
            return "a one-vs-rest model" if model.link == "one-vs-rest" else "a linear model"
        case Network():
            return f"a network of {len(model.biases[0])} {model.activation} units"
        case Additive():
            return "a linear model of binned or transformed columns"
        case Polynomial():
            return f"a polynomial of degree {model.factors.shape[1]}"
        case Kernel():
            return f"an RBF kernel model with {len(model.centers):,} centers"
        case Trees() if len(model.roots) == 1:
            return f"a tree of {np.sum(model.left < 0):,} leaves"
    return "boosted trees"


@dataclass(frozen=True)
class SurrogateFormatter:
    """Formats the parameters of a surrogate for reports.

    Attributes:
        surrogate: The surrogate to describe.
        can_show_level: Takes a column index and a level index, and returns whether the level may be
            named. Other levels are redacted.
    """

    surrogate: Surrogate
    can_show_level: Callable[[int, int], bool] = lambda column, level: True

    def get_term_name(self, design_index: int) -> str:
        """Return the name of a column of the design matrix, with rare levels redacted."""
        domain = self.surrogate.domain
        column = int(domain.source_column_indices[design_index])
        name = domain.coding.get_column_name(column)
        if domain.coding.container == "text":
            return name if self.can_show_level(column, 1) else "(a rare word)"
        if column not in domain.one_hot_blocks:
            return name
        level = design_index - domain.one_hot_blocks[column][0]
        is_shown = self.can_show_level(column, level)
        return f"{name} = {domain.coding.levels[column][level] if is_shown else '(a rare value)'}"

    def get_output_names(self) -> list[str]:
        """Return a name for each column of linear weights. Two classes share a log-odds column."""
        classes = [str(label) for label in self.surrogate.classes]
        if len(classes) == 2 and self.surrogate.surrogate_model.link != "sigmoid":
            return [f"{classes[1]} against {classes[0]}"]
        return classes

    def compute_linear_weights(self) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """Convert the parameters of a linear surrogate to the units of the user's columns.

        Returns:
            The weights per unit, the bias, and the design columns in descending order of their
            effect over their whole range. None if the surrogate is not linear.
        """
        model, domain = self.surrogate.surrogate_model, self.surrogate.domain
        if not isinstance(model, Network) or len(model.weights) > 1:
            return None
        parameters = np.vstack([*model.weights, *model.biases])
        if len(self.get_output_names()) == 1 and parameters.shape[1] == 2:
            parameters = np.diff(parameters, axis=1)
        weights = parameters[:-1].copy()
        numeric = domain.numeric_indices
        low, high = domain.low[numeric, None], domain.high[numeric, None]
        weights[: len(numeric)] *= 2 / (high - low)
        bias = parameters[-1] - np.sum(weights[: len(numeric)] * (low + high) / 2, axis=0)
        return weights, bias, np.argsort(-np.abs(parameters[:-1]).max(axis=1), kind="stable")

    def find_bin_edges(self) -> dict[str, list[float]]:
        """Return the edges of each binned column. They may be quantiles of the training data."""
        model, domain = self.surrogate.surrogate_model, self.surrogate.domain
        if not isinstance(model, Additive):
            return {}
        edges = {}
        for index, knots, heights in zip(model.columns, model.knots, model.heights, strict=True):
            is_jump = np.abs(np.diff(heights, axis=0)).max(1) > 1e-9
            values = self._to_feature_units(index, knots)
            # Bisection leaves the two knots around an edge only a few steps apart.
            is_narrow = (
                np.diff(values) <= 64 * domain.step_sizes[domain.source_column_indices[index]]
            )
            if is_jump.any() and not is_jump.all() and is_narrow[is_jump].all():
                midpoints = (values[:-1] + values[1:]) / 2
                edges[self.get_term_name(index)] = midpoints[is_jump].tolist()
        return edges

    def iter_tree_lines(self, max_depth: float = np.inf) -> Iterator[str]:
        """Yield one indented line per node down to `max_depth`, if the model is a single tree."""
        tree = self.surrogate.surrogate_model
        if not isinstance(tree, Trees) or len(tree.roots) != 1:
            return
        stack = [(0, 0, "")]
        while stack:
            node, depth, prefix = stack.pop()
            if (is_leaf := tree.left[node] < 0) or depth >= max_depth:
                yield prefix + (self._format_leaf(tree.value[node]) if is_leaf else "...")
                continue
            yield f"{prefix}{self._format_split(tree.column[node], tree.threshold[node])}?"
            # The test on an indicator column is true for the right child.
            is_indicator = self.surrogate.domain.design_lower_bounds[tree.column[node]] == 0
            no, yes = (tree.left, tree.right) if is_indicator else (tree.right, tree.left)
            stack += [
                (children[node], depth + 1, f"{'  ' * (depth + 1)}{label}: ")
                for children, label in ((no, "no"), (yes, "yes"))
            ]

    def _to_feature_units(self, design_index: int, design_values: np.ndarray) -> np.ndarray:
        domain = self.surrogate.domain
        column = domain.source_column_indices[design_index]
        low, high = domain.low[column], domain.high[column]
        return low + (design_values + 1) * (high - low) / 2

    def _format_split(self, design_index: int, threshold: np.ndarray) -> str:
        name = self.get_term_name(design_index)
        if self.surrogate.domain.design_lower_bounds[design_index] == 0:
            return name
        return f"{name} <= {self._to_feature_units(design_index, threshold):.6g}"

    def _format_leaf(self, value: np.ndarray) -> str:
        if self.surrogate.output_kind == "values":
            return ", ".join(f"{output:.6g}" for output in value)
        label = str(self.surrogate.classes[value.argmax()])
        return label + (f" ({value.max():.4g})" if self.surrogate.output_kind != "labels" else "")

    def format_text(self) -> str:
        """Return the contents of copy.txt: the architecture, and the tree, bins or weights."""
        lines = [
            f"leakmeter copy: {describe_surrogate_architecture(self.surrogate.surrogate_model)}",
            *self.iter_tree_lines(),
        ]
        lines += [f"{name}: edges at {edges}" for name, edges in self.find_bin_edges().items()]
        parameters = self.compute_linear_weights()
        if parameters and parameters[0].size <= MAX_WRITTEN_WEIGHT_COUNT:
            weights, bias, _ = parameters
            terms = [*map(self.get_term_name, range(len(weights))), "(bias)"]
            lines.append(f"Weights for: {', '.join(self.get_output_names()) or 'the value'}")
            for term, row in zip(terms, np.vstack([weights, bias]), strict=True):
                lines.append(f"{term}: {', '.join(f'{weight:.10g}' for weight in row)}")
        return "".join(f"{escape_control_characters(line)}\n" for line in lines)
