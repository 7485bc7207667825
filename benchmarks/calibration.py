"""The verdict's false positive and false negative rates, and the coverage of its intervals.

Each scenario runs default audits on independent samples of Adult. Except in `exposed` and `leaky`,
the model is trained on neither the members nor the non-members.
"""

import warnings
from collections import Counter

import harness
import joblib
import numpy as np
import pandas as pd
from cases import Dataset, load_adult, select_rows
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

import leakmeter
from leakmeter.stats.roc import RocCurve

SCENARIOS = [
    "no shift",
    "no shift, no trainer",
    "shifted features",
    "class mix",
    "label noise, 6%",
    "label noise, no trainer",
    "duplicate rows",
    "coarse columns",
    "near-duplicates",
    "near-duplicates with --unit",
    "exposed",
    "leaky",
]
MODEL_FACTORIES = (
    lambda seed: RandomForestClassifier(20, random_state=seed),
    lambda _: LogisticRegression(),
)
MAX_EXPOSED_SET_SIZE = 5000
FULL_DEFAULTS = {"set_size": 1500, "worker_count": -1}
TINY_DEFAULTS = {
    "set_size": 120,
    "worker_count": 1,
    "audits": 1,
    "scenarios": ["no shift", "leaky"],
}


class MemorizingClassifier(ClassifierMixin, BaseEstimator):
    """A logistic regression that also memorizes the labels of 1% of its training records."""

    def fit(self, X, y):
        self.model_ = LogisticRegression(C=0.01).fit(X, y)
        self.classes_ = self.model_.classes_
        self.labels_by_record_ = dict(zip(map(bytes, X[::100]), y[::100], strict=True))
        return self

    def predict_proba(self, X):
        probabilities = self.model_.predict_proba(X)
        for index, record in enumerate(map(bytes, np.ascontiguousarray(X))):
            if record in self.labels_by_record_:
                probabilities[index] = self.classes_ == self.labels_by_record_[record]
        return probabilities


def sample_rows(dataset: Dataset, row_count: int, rng, weights=None) -> Dataset:
    probabilities = None if weights is None else weights / weights.sum()
    indices = rng.choice(len(dataset[1]), row_count, replace=False, p=probabilities)
    return select_rows(dataset, indices)


def generate_near_duplicates(dataset: Dataset, row_count: int, rng) -> Dataset:
    X, y = select_rows(dataset, np.arange(row_count // 10).repeat(10))
    return X + rng.normal(0, 0.02, X.shape), y


def sample_audit_sets(scenario: str, partitions: list[Dataset], set_size: int, rng):
    """Return members and non-members. A shift has a random strength, which may be undetectable."""
    first, second = partitions
    strength, weights = rng.uniform(0.1, 1), None
    if scenario.startswith("label noise"):
        X, y = sample_rows(second, set_size, rng)
        flip_probability = 0.06 if scenario.endswith("6%") else 0.2 * strength
        members = sample_rows(first, set_size, rng)
        return members, (X, np.where(rng.random(set_size) < flip_probability, 1 - y, y))
    if scenario == "duplicate rows":
        return [
            select_rows(part, rng.integers(set_size // 4, size=set_size)) for part in partitions
        ]
    if scenario.startswith("near-duplicates"):
        return [generate_near_duplicates(part, set_size, rng) for part in partitions]
    if scenario == "shifted features":  # Column 0 is the age.
        weights = 1 / (1 + np.exp(-2 * strength * second[0][:, 0]))
    elif scenario == "class mix":
        weights = 1 + 1.5 * strength * second[1]
    return sample_rows(first, set_size, rng), sample_rows(second, set_size, rng, weights)


def check_coverage(interval, true_value: float) -> float:
    """Return 1 if `interval` contains `true_value`, 0 if not, and NaN if `interval` is None."""
    return float(interval.low <= true_value <= interval.high) if interval else np.nan


def run_audit(dataset: Dataset, scenario: str, set_size: int, seed: int) -> dict:
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(seed)
    if scenario == "coarse columns":
        dataset = (dataset[0][:, :6] > 0) * 1.0, dataset[1]
    order = rng.permutation(len(dataset[1]))
    partitions = [select_rows(dataset, indices) for indices in np.array_split(order, 3)]
    options = {"seed": seed, "jobs": 1, "quiet": True}
    if scenario == "exposed":
        sets = [(X[:MAX_EXPOSED_SET_SIZE], y[:MAX_EXPOSED_SET_SIZE]) for X, y in partitions[:2]]
        model = MemorizingClassifier().fit(*sets[0])
    else:
        sets = sample_audit_sets(scenario, partitions[:2], set_size, rng)
        model = MODEL_FACTORIES[seed % 2](seed).fit(*sample_rows(partitions[2], set_size, rng))
    if scenario.endswith("--unit"):
        unit_ids = np.arange(set_size) // 10
        options["unit"] = unit_ids, unit_ids + set_size
    target = model.predict_proba if scenario.endswith("no trainer") else model
    result = leakmeter.audit(target, *sets, **options).result
    metrics = result.headline.figures
    return {
        "verdict": result.verdict,
        "auc": check_coverage(metrics.auc, 0.5),
        "tpr": check_coverage(metrics.get_tpr(), 0.01),
    }


def measure_leaky_coverage(dataset: Dataset, set_size: int, audit_count: int) -> np.ndarray:
    """Return the AUC and TPR coverage on samples of one leaky model's predictions.

    The true values are those of the loss attack on all predictions.
    """
    features, labels = dataset
    is_member = np.random.default_rng(0).random(len(labels)) < 0.5
    model = RandomForestClassifier(min_samples_leaf=2, random_state=0)
    predictions = model.fit(features[is_member], labels[is_member]).predict_proba(features)
    true_curve = RocCurve(predictions[np.arange(len(labels)), labels], is_member)
    coverages = []
    for seed in range(audit_count):
        rng = np.random.default_rng(seed)
        samples = (rng.choice(np.flatnonzero(mask), set_size) for mask in (is_member, ~is_member))
        sets = [(predictions[indices], labels[indices]) for indices in samples]
        metrics = leakmeter.audit(None, *sets, attacks=["loss"]).result.headline.figures
        coverages.append(
            [
                check_coverage(metrics.auc, true_curve.auc),
                check_coverage(metrics.get_tpr(), true_curve.compute_tpr_at_fpr(0.01)),
            ]
        )
    return np.mean(coverages, axis=0)


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("--audits", type=int, default=100, help="doubled for 'no shift', 'leaky'")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    arguments = harness.parse_arguments(parser, FULL_DEFAULTS, TINY_DEFAULTS)
    table, labels = load_adult(arguments.data_directory)
    categories = pd.get_dummies(table[["marital-status", "relationship", "sex"]])
    features = np.column_stack([scale(table.select_dtypes("number")), categories])
    dataset = features, (labels == ">50K") * 1

    for scenario in arguments.scenarios:
        audit_count = arguments.audits * (2 if scenario in ("no shift", "leaky") else 1)
        if scenario == "leaky":
            auc, tpr = measure_leaky_coverage(dataset, arguments.set_size, audit_count)
            print(f"{scenario}: {audit_count} audits; coverage: AUC {auc:.1%}, TPR {tpr:.1%}")
            continue
        jobs = (
            joblib.delayed(run_audit)(dataset, scenario, arguments.set_size, seed)
            for seed in range(audit_count)
        )
        runs = pd.DataFrame(joblib.Parallel(arguments.worker_count)(jobs))
        line = f"{scenario}: {dict(sorted(Counter(runs.verdict).items()))}"
        if scenario.startswith(("no shift", "coarse")) or scenario.endswith("--unit"):
            line += f"; coverage: AUC {runs.auc.mean():.1%}, TPR {runs.tpr.mean():.1%}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
