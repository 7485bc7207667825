"""Small data sets and models that many tests share."""

from functools import cache

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

CITIES = ["München", "São Paulo", "Zürich", "Oslo", "None"]


def make_noisy_splits(row_count=300, split_count=2, classes=2, seed=0):
    """Return equal `(X, y)` splits of one distribution, with label noise for models to memorize."""
    X, y = make_classification(
        row_count * split_count,
        10,
        n_informative=5,
        n_classes=classes,
        flip_y=0.3,
        random_state=seed,
    )
    return list(zip(np.split(X, split_count), np.split(y, split_count), strict=True))


def make_forest(tree_count=15, **parameters):
    return RandomForestClassifier(tree_count, random_state=0, **parameters)


def make_people_table(row_count=300, seed=0):
    """Return a table with an id, numbers, categories, missing values and a string label."""
    rng = np.random.default_rng(seed)
    age, income = rng.integers(18, 90, row_count), rng.lognormal(7, 1, row_count).round(2)
    return pd.DataFrame(
        {
            "id": np.arange(row_count) + seed * row_count,
            "age": age,
            "monthly income": np.where(rng.random(row_count) < 0.1, np.nan, income),
            "city": rng.choice(CITIES, row_count),
            "owner": rng.random(row_count) < 0.4,
            "risk": np.where(age / 90 + rng.normal(0, 0.4, row_count) > 0.6, "High", "Low"),
        }
    )


def make_people_pipeline(model):
    numeric_steps = make_pipeline(SimpleImputer(), StandardScaler())
    preprocessor = make_column_transformer(
        (numeric_steps, ["age", "monthly income"]),
        (OneHotEncoder(handle_unknown="ignore"), ["city", "owner"]),
    )
    return make_pipeline(preprocessor, model)


def split_features_and_labels(table):
    return table.drop(columns=["id", "risk"]), table["risk"]


@cache
def train_people_model():
    return make_people_pipeline(make_forest()).fit(*split_features_and_labels(make_people_table()))


def make_reviews(row_count, seed):
    rng = np.random.default_rng(seed)
    texts = [
        " ".join(f"word{index}" for index in rng.integers(0, 900, 12)) for _ in range(row_count)
    ]
    return texts, rng.choice(["good", "bad"], row_count)


def get_tpr(report, attack=None):
    """Return the TPR at 1% FPR of the attack with id `attack`, or of the headline if it is None."""
    return get_metrics(report, attack).get_tpr().value


def get_metrics(report, attack=None):
    if attack is None:
        return report.result.headline.figures
    return next(entry.figures for entry in report.result.attacks if entry.id == attack)


def get_attack_statuses(report):
    return {attack.id: attack.status for attack in report.result.attacks}
