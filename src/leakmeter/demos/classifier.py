"""Membership audits of three small classifiers. They need no download."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from sklearn.datasets import load_digits, make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import leakmeter
from leakmeter.report.text import build_summary_table

type ModelWithSplits = tuple[Any, tuple[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""A fitted estimator, its members `(X, y)` and its non-members `(X, y)`."""


def run_demo(output_directory: Path, console: Console) -> None:
    """Audit an overfit network, a regularized one, and a random forest on real data."""
    for name, title, audit_inputs in _train_models():
        console.rule(title)
        result = leakmeter.audit(*audit_inputs, out=output_directory / name).result
        console.print(build_summary_table(result, output_directory / name))
        assert result.confidence is not None
        console.print(
            f"\nAccuracy on new records: {result.model.on_non_members:.1%}. A one-line rule on "
            f"confidence guesses membership right {result.confidence.midpoint_accuracy:.1%} of "
            "the time.\n"
        )


def train_overfit_network(alpha: float) -> ModelWithSplits:
    """Train a network far too large for its 150 synthetic records, with L2 strength `alpha`."""
    X, y = make_classification(
        1000, 100, n_informative=8, n_redundant=5, class_sep=0.8, random_state=3
    )
    members, non_members = (X[:150], y[:150]), (X[500:650], y[500:650])
    model = MLPClassifier((256, 256), alpha=alpha, max_iter=3000, random_state=3)
    return model.fit(*members), members, non_members


def _train_models() -> Iterator[tuple[str, str, ModelWithSplits]]:
    """Yield the directory name, title and audit inputs of each model."""
    yield "overfit", "A large network on 150 records", train_overfit_network(1e-6)
    yield "regularized", "The same with strong L2 regularization", train_overfit_network(10)
    X_train, X_test, y_train, y_test = train_test_split(
        *load_digits(return_X_y=True), test_size=0.5, random_state=0
    )
    forest = RandomForestClassifier(random_state=0).fit(X_train, y_train)
    yield (
        "digits",
        "A random forest on handwritten digits",
        (forest, (X_train, y_train), (X_test, y_test)),
    )
