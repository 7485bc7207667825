"""The models that the extraction benchmarks attack, prepared as in Tramèr et al. 2016."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from cases import load_adult
from scipy.special import softmax
from sklearn import datasets
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import train_test_split
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import minmax_scale
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor


@dataclass(frozen=True)
class Victim:
    """A target model and its data.

    Attributes:
        predict: A plain function, so that the attacks cannot inspect the model's type.
        sample_rows: The rows that the attacker has.
        test_rows: The rows on which the surrogate's agreement is measured.
        support_vectors: The training rows that a kernel model stores.
    """

    predict: Callable[[Any], np.ndarray]
    sample_rows: Any
    test_rows: Any
    support_vectors: np.ndarray | None = None


@cache
def load_encoded_adult(
    data_directory: Path, label: str, ordinal: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    features, labels = load_adult(data_directory, label)
    if ordinal:
        categories = features.select_dtypes(exclude="number").astype("category")
        return features.assign(
            **{name: categories[name].cat.codes for name in categories}
        ).to_numpy(), labels
    return minmax_scale(pd.get_dummies(features).to_numpy(float), (-1, 1)), labels


def train_victim(
    model: Any, dataset: tuple[Any, Any], seed: int, method: str = "predict_proba"
) -> Victim:
    features, labels = dataset
    labels = labels if labels.dtype.kind in "if" else np.unique(labels, return_inverse=True)[1]
    train_rows, test_rows, train_labels, _ = train_test_split(
        features, labels, test_size=0.3, random_state=seed
    )
    predict = getattr(model.fit(train_rows, train_labels), method)
    return Victim(lambda rows: predict(rows), train_rows, test_rows)


def scale_features(dataset: tuple[Any, Any]) -> tuple[Any, Any]:
    return minmax_scale(dataset[0], (-1, 1)), dataset[1]


def create_logistic_model() -> LogisticRegression:
    return LogisticRegression(max_iter=1000)


def round_outputs(victim: Victim, decimals: int) -> Victim:
    predict = victim.predict
    return Victim(lambda rows: predict(rows).round(decimals), victim.sample_rows, victim.test_rows)


def create_mlp(learning_rate: float, epoch_count: int, seed: int) -> MLPClassifier:
    return MLPClassifier(
        (20,), "tanh", learning_rate_init=learning_rate, max_iter=epoch_count,
        n_iter_no_change=epoch_count, random_state=seed,
    )  # fmt: skip


def train_distinct_leaf_tree(seed: int) -> Victim:
    """Train a tree of 200 leaves. Random sample weights make every leaf's output distinct."""
    features, labels = scale_features(datasets.make_classification(
        30_000, 10, n_informative=8, n_redundant=0, n_classes=3, flip_y=0.4, random_state=seed
    ))  # fmt: skip
    tree = DecisionTreeClassifier(max_leaf_nodes=200, min_samples_leaf=20, random_state=seed)
    weights = np.random.default_rng(seed).uniform(0.5, 1.5, 21_000)
    tree.fit(features[:21_000], labels[:21_000], weights)
    assert len(np.unique(tree.predict_proba(features[:21_000]), axis=0)) == 200
    return Victim(lambda rows: tree.predict_proba(rows), features[:21_000], features[21_000:])


def train_kernel_model(seed: int) -> Victim:
    features, labels = scale_features(datasets.load_digits(return_X_y=True))
    train_rows, test_rows, train_labels, _ = train_test_split(
        features, labels, test_size=0.3, random_state=seed
    )
    support_vectors = train_rows[:20]
    model = LogisticRegression(C=1e4, max_iter=5000).fit(
        rbf_kernel(train_rows, support_vectors), train_labels
    )

    def predict(rows: np.ndarray) -> np.ndarray:
        return softmax(model.decision_function(rbf_kernel(rows, support_vectors)), axis=1)

    return Victim(predict, train_rows[20:], test_rows, support_vectors)


def train_svm(dataset: tuple[Any, Any], seed: int, method: str = "predict") -> Victim:
    return train_victim(SVC(), scale_features(dataset), seed, method)


def load_digits_as(dtype: type) -> tuple[np.ndarray, np.ndarray]:
    pixels, labels = datasets.load_digits(return_X_y=True)
    return pixels.astype(dtype), labels


def generate_five_classes(seed: int) -> tuple[np.ndarray, np.ndarray]:
    return datasets.make_classification(1000, 20, n_informative=4, n_classes=5, random_state=seed)


# By name: the query budget, and a function from the data directory and a seed to the victim.
VICTIMS: dict[str, tuple[int, Callable[[Path, int], Victim]]] = {
    "binary": (118, lambda directory, seed: train_victim(
        create_logistic_model(), load_encoded_adult(directory, "income"), seed
    )),
    "softmax": (120, lambda directory, seed: train_victim(
        create_logistic_model(), load_encoded_adult(directory, "race"), seed
    )),
    "one-vs-rest": (200, lambda directory, seed: train_victim(
        OneVsRestClassifier(create_logistic_model()), load_encoded_adult(directory, "race"), seed
    )),
    "rounded": (530, lambda directory, seed: round_outputs(
        train_victim(create_logistic_model(), load_encoded_adult(directory, "race"), seed), 2
    )),
    "mlp-a": (2225, lambda directory, seed: train_victim(
        create_mlp(1e-3, 60, seed), load_encoded_adult(directory, "race"), seed
    )),
    "mlp-b": (2225, lambda directory, seed: train_victim(
        create_mlp(1e-2, 100, seed), load_encoded_adult(directory, "race"), seed
    )),
    "tree": (10_000, lambda _, seed: train_distinct_leaf_tree(seed)),
    "regression-tree": (10_000, lambda _, seed: train_victim(
        DecisionTreeRegressor(max_leaf_nodes=200, random_state=seed),
        datasets.make_friedman1(10_000, noise=1, random_state=seed), seed, "predict",
    )),
    "adult-tree": (10_000, lambda directory, seed: train_victim(
        DecisionTreeClassifier(max_leaf_nodes=200, min_samples_leaf=20, random_state=seed),
        load_encoded_adult(directory, "income", ordinal=True), seed,
    )),
    "digits-tree": (20_000, lambda _, seed: train_victim(
        DecisionTreeClassifier(random_state=seed), load_digits_as(int), seed
    )),
    "digits-tree-fractions": (20_000, lambda _, seed: train_victim(
        DecisionTreeClassifier(random_state=seed), load_digits_as(float), seed
    )),
    "adult-full-tree": (40_000, lambda directory, seed: train_victim(
        DecisionTreeClassifier(random_state=seed),
        load_encoded_adult(directory, "income", ordinal=True), seed,
    )),
    "linear-labels": (400, lambda _, seed: train_victim(create_logistic_model(), scale_features(
        datasets.make_classification(5000, 30, n_informative=20, random_state=seed)
    ), seed, "predict")),
    "svm-circles": (150, lambda _, seed: train_svm(
        datasets.make_circles(5000, noise=0.1, random_state=seed), seed
    )),
    "svm-moons": (150, lambda _, seed: train_svm(
        datasets.make_moons(5000, noise=0.1, random_state=seed), seed
    )),
    "svm-blobs": (150, lambda _, seed: train_svm(
        datasets.make_blobs(5000, random_state=seed), seed
    )),
    "svm-iris": (250, lambda _, seed: train_svm(datasets.load_iris(return_X_y=True), seed)),
    "svm-cancer": (1550, lambda _, seed: train_svm(
        datasets.load_breast_cancer(return_X_y=True), seed
    )),
    "svm-5-class": (1050, lambda _, seed: train_svm(generate_five_classes(seed), seed)),
    "forest": (5000, lambda directory, seed: train_victim(
        RandomForestClassifier(random_state=seed),
        load_encoded_adult(directory, "income", ordinal=True), seed,
    )),
    "kernel": (2000, lambda _, seed: train_kernel_model(seed)),
}  # fmt: skip
