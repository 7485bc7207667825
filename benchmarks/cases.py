"""The pairs of data set and model family that the classifier benchmarks share."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import load_digits, make_classification
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils import _safe_indexing
from tiny_data import ADULT_COLUMNS
from xgboost import XGBClassifier

Dataset = tuple[Any, np.ndarray]
"""Features and labels."""


def load_adult(data_directory: Path, label: str = "income") -> Dataset:
    path = data_directory / "adult/adult.data"
    table = pd.read_csv(path, names=ADULT_COLUMNS, skipinitialspace=True)
    return table.drop(columns=label), table[label].to_numpy()


def load_german_credit(data_directory: Path) -> Dataset:
    table = pd.read_csv(data_directory / "german-credit/german.csv", header=None).add_prefix("a")
    return table.iloc[:, :-1], table.iloc[:, -1].to_numpy() - 1


def load_scaled_digits(_data_directory: Path) -> Dataset:
    pixels, labels = load_digits(return_X_y=True)
    return pixels / 16, labels


def generate_tutorial_data(_data_directory: Path) -> Dataset:
    return make_classification(
        1000, 100, n_informative=8, n_redundant=5, class_sep=0.8, random_state=3
    )


def generate_check_ins(_data_directory: Path) -> Dataset:
    """Return synthetic binary features in 30 classes, shaped like the Location-30 benchmark."""
    rng = np.random.default_rng(0)
    labels = rng.integers(30, size=6000)
    probabilities = 0.1 + 0.22 * (rng.random((30, 200)) < 0.15)
    return (rng.random((6000, 200)) < probabilities[labels]).astype(float), labels


def load_wikitext_sentences(data_directory: Path) -> Dataset:
    """Return the sentences of WikiText-2, labeled with the name of their file."""
    labels_by_sentence = {
        sentence.strip(): name
        for name in ("valid", "test")
        for sentence in re.split(
            r" \. |\n", (data_directory / f"wikitext2/{name}.txt").read_text("utf-8")
        )
        if len(sentence) > 60
    }
    sentences, labels = zip(*labels_by_sentence.items(), strict=True)
    return np.array(sentences, dtype=object), np.array(labels)


def add_encoder(model: Any) -> Pipeline:
    """Return a pipeline that scales numeric columns and one-hot encodes the rest for `model`."""
    encoder = make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    return make_pipeline(encoder, model)


def select_rows(dataset: Dataset, indices: np.ndarray) -> Dataset:
    return _safe_indexing(dataset[0], indices), dataset[1][indices]


def split_in_half(dataset: Dataset) -> list[Dataset]:
    indices = np.arange(len(dataset[1]))
    return [select_rows(dataset, half) for half in np.split(indices, [len(indices) // 2])]


@dataclass(frozen=True)
class Case:
    load_dataset: Callable[[Path], Dataset]
    row_count: int
    create_model: Callable[[int], Any]

    def sample_records(self, data_directory: Path, seed: int) -> Dataset:
        """Return up to `row_count` records in random order."""
        dataset = self.load_dataset(data_directory)
        indices = np.random.default_rng(seed).permutation(len(dataset[1]))
        return select_rows(dataset, indices[: self.row_count])


CASES = {
    "adult-forest": Case(
        load_adult, 10_000, lambda seed: add_encoder(RandomForestClassifier(random_state=seed))
    ),
    "adult-lightgbm": Case(
        load_adult,
        10_000,
        lambda seed: add_encoder(
            LGBMClassifier(n_estimators=300, random_state=seed, verbose=-1, n_jobs=1)
        ),
    ),
    "credit-xgboost": Case(
        load_german_credit,
        1000,
        lambda seed: add_encoder(XGBClassifier(random_state=seed, n_jobs=1)),
    ),
    "digits-mlp": Case(
        load_scaled_digits, 1797, lambda seed: MLPClassifier((64,), max_iter=300, random_state=seed)
    ),
    "tutorial-mlp": Case(
        generate_tutorial_data,
        1000,
        lambda seed: MLPClassifier((256, 256), alpha=1e-6, max_iter=3000, random_state=seed),
    ),
    "check-ins-mlp": Case(
        generate_check_ins, 3000, lambda seed: MLPClassifier((128,), random_state=seed)
    ),
    "wikitext-logistic": Case(
        load_wikitext_sentences,
        4000,
        lambda _: make_pipeline(TfidfVectorizer(min_df=2), LogisticRegression()),
    ),
    "adult-knn": Case(load_adult, 6000, lambda _: add_encoder(KNeighborsClassifier())),
    # The learned attack's features and hyperparameters were chosen without the cases below.
    "adult-tree": Case(
        load_adult, 10_000, lambda seed: add_encoder(DecisionTreeClassifier(random_state=seed))
    ),
    "credit-svm": Case(load_german_credit, 1000, lambda _: add_encoder(SVC(C=3))),
    "digits-forest": Case(
        load_scaled_digits, 1797, lambda seed: RandomForestClassifier(random_state=seed)
    ),
    "hours-boosting": Case(
        lambda data_directory: load_adult(data_directory, "hours-per-week"),
        4000,
        lambda seed: add_encoder(GradientBoostingRegressor(max_depth=6, random_state=seed)),
    ),
}
