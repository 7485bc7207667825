"""Models that leak too little to fail `tpr@0.01=0.05`, with the data to train them on."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from cases import Dataset, load_adult
from lightgbm import LGBMClassifier
from sklearn.datasets import make_classification, make_friedman1
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import scale
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from leakmeter.defenses import PrivateClassifier


def load_one_hot_adult(data_directory: Path, label: str = "income") -> Dataset:
    """Return Adult's numeric columns, then its categories in one-hot form."""
    table, labels = load_adult(data_directory, label)
    codes = np.unique(labels, return_inverse=True)[1] if labels.dtype == object else labels
    return pd.get_dummies(table).to_numpy(float), codes


def load_common_columns(data_directory: Path, label: str = "income") -> Dataset:
    """Drop rare categories, whose few members even a linear model exposes."""
    features, labels = load_one_hot_adult(data_directory, label)
    return scale(features[:, np.mean(features != 0, axis=0) > 0.02]), labels


def load_imbalanced_adult(data_directory: Path) -> Dataset:
    features, labels = load_common_columns(data_directory)
    is_kept = (labels == 0) | (np.random.default_rng(0).random(len(labels)) < 0.17)
    return features[is_kept], labels[is_kept]


DATA_SETS: dict[str, Callable[[Path], Dataset]] = {
    "income": load_common_columns,
    "income, 5% positive": load_imbalanced_adult,
    "relationship": lambda directory: load_common_columns(directory, "relationship"),
    "hours": lambda directory: load_common_columns(directory, "hours-per-week"),
    "clusters": lambda _: make_classification(30_000, n_informative=6, random_state=0),
    "friedman": lambda _: make_friedman1(30_000, noise=2, random_state=0),
}
SAFE_CASES: list[tuple[str, Any]] = [
    ("income", LogisticRegression()),
    ("income", LinearSVC(C=0.1)),
    ("income", DecisionTreeClassifier(max_depth=3)),
    ("income", RandomForestClassifier(30, max_depth=3)),
    ("income", LGBMClassifier(n_estimators=50, max_depth=2, verbose=-1, n_jobs=1)),
    ("income", PrivateClassifier(epsilon=3)),
    ("income, 5% positive", LogisticRegression(C=0.01)),
    ("income, 5% positive", DecisionTreeClassifier(max_depth=2, class_weight="balanced")),
    ("relationship", DecisionTreeClassifier(max_depth=3)),
    ("relationship", PrivateClassifier(epsilon=3)),
    ("hours", Ridge()),
    ("hours", DecisionTreeRegressor(max_depth=3)),
    ("clusters", LogisticRegression()),
    ("clusters", DecisionTreeClassifier(max_depth=2)),
    ("clusters", PrivateClassifier(epsilon=3, hidden=(16,))),
    ("friedman", Ridge()),
    ("friedman", DecisionTreeRegressor(max_depth=3)),
]
