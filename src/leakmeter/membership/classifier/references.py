"""The training and scoring of a classifier's reference models, including generic proxies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.preprocessing import StandardScaler

from leakmeter.data.dataset import (
    Features,
    TabularDataset,
    count_rows,
    is_text_array,
    iter_row_chunks,
)
from leakmeter.membership.classifier.encoding import EncodedFeatures
from leakmeter.models.base import Target
from leakmeter.models.classifier.estimator import EstimatorTarget
from leakmeter.models.classifier.task import PredictionTask
from leakmeter.models.classifier.trainers import ClassifierTrainer
from leakmeter.models.training import ReferenceTrainingJob
from leakmeter.runtime.executors import ParallelBackend

MAX_PERTURBATION_COUNT = 12
DEFAULT_PERTURBATION_COUNT = 4
PERTURBED_VALUE_FRACTION = 0.15
MAX_PERTURBED_ROWS = 2_000_000
MAX_PROXY_TRAINING_ROWS = 25_000
MAX_TREE_PROXY_CLASS_COUNT = 50
MAX_LINEAR_PROXY_COEFFICIENT_COUNT = 20_000_000
MIN_MULTIPROCESS_ROWS = 50_000
MAX_PROCESS_COPY_CELLS = 30_000_000
REFERENCE_OUTPUT_DTYPES = {
    "phi": "f8",
    "correct": "bool",
    "error": "f4",
    "confidence": "f4",
    "entropy": "f4",
}
_BOOSTING_PARAMETERS = {"learning_rate": 0.2, "l2_regularization": 1, "early_stopping": False}
_NETWORK_PARAMETERS = {"hidden_layer_sizes": (64,), "max_iter": 40, "learning_rate_init": 0.005}


@dataclass(frozen=True)
class ProxyTrainer:
    """Trains generic models, which replace references if the audited model cannot be retrained.

    Attributes:
        model_family: "linear", "network", "forest" or "boosting".
        class_count: The number of classes, or 0 for a regressor.
    """

    model_family: str
    class_count: int
    is_thread_safe: bool = True

    @property
    def prefers_threads(self) -> bool:
        """Whether training runs well in threads, as opposed to processes."""
        return self.model_family != "network"

    def select_features(self, encoded: EncodedFeatures) -> Features:
        """Return the encoding that this family is trained on."""
        if self.model_family == "boosting":
            return encoded.tree_features
        return encoded.matrix if self.model_family == "linear" else encoded.dense

    def train_model(
        self, dataset: TabularDataset, *, seed: int, thread_count: int | None
    ) -> Target:
        """Fit a proxy on the first `MAX_PROXY_TRAINING_ROWS` records of `dataset`."""
        labels = dataset.labels[:MAX_PROXY_TRAINING_ROWS]
        if not self.class_count:
            model = TransformedTargetRegressor(
                self._create_regressor(seed), transformer=StandardScaler()
            )
        else:
            model = self._create_classifier(seed) if len(set(labels)) > 1 else DummyClassifier()
        return EstimatorTarget(model.fit(dataset.features[:MAX_PROXY_TRAINING_ROWS], labels))

    def _create_classifier(self, seed: int) -> Any:
        round_count = int(np.clip(300 // self.class_count, 15, 100))
        return {
            "linear": LogisticRegression(),
            "forest": RandomForestClassifier(60, random_state=seed),
            "boosting": HistGradientBoostingClassifier(
                max_iter=round_count, random_state=seed, **_BOOSTING_PARAMETERS
            ),
            "network": MLPClassifier(random_state=seed, **_NETWORK_PARAMETERS),
        }[self.model_family]

    def _create_regressor(self, seed: int) -> Any:
        return {
            "linear": Ridge(),
            "forest": RandomForestRegressor(60, max_features=0.3, random_state=seed),
            "boosting": MultiOutputRegressor(
                HistGradientBoostingRegressor(random_state=seed, **_BOOSTING_PARAMETERS)
            ),
            "network": MLPRegressor(random_state=seed, **_NETWORK_PARAMETERS),
        }[self.model_family]


def create_proxy_trainers(task: PredictionTask, encoded: EncodedFeatures) -> list[ProxyTrainer]:
    """Return a trainer for each proxy family that is not too costly for the number of classes."""
    class_count = 0 if task.classes is None else len(task.classes)
    families = ["linear", "network"]
    if class_count <= MAX_TREE_PROXY_CLASS_COUNT:
        families += ["forest", "boosting"]
    coefficient_count = class_count * encoded.matrix.shape[1]
    if sparse.issparse(encoded.matrix) and coefficient_count > MAX_LINEAR_PROXY_COEFFICIENT_COUNT:
        families.remove("linear")
    return [ProxyTrainer(family, class_count) for family in families]


def perturb_features(features: Features, rng: np.random.Generator) -> Features:
    """Return a copy of `features` with a few values of each record changed, still valid input.

    A cell takes another record's value. Texts lose words, and sparse rows lose entries.
    """
    if is_text_array(features):
        texts = np.empty(len(features), dtype=object)
        for index, text in enumerate(features):
            words = np.array(text.split() if isinstance(text, str) else [], dtype=object)
            texts[index] = (
                " ".join(words[rng.random(len(words)) > PERTURBED_VALUE_FRACTION]) or text
            )
        return texts
    if sparse.issparse(features):
        perturbed = features.copy()
        perturbed.data[rng.random(perturbed.nnz) < PERTURBED_VALUE_FRACTION] = 0
        perturbed.eliminate_zeros()
        return perturbed
    row_count = count_rows(features)
    fraction = np.clip(row_count / features.size, PERTURBED_VALUE_FRACTION, 0.5)
    is_replaced = rng.random(features.shape, dtype=np.float32) < fraction
    donor_rows = rng.permutation(row_count)
    if isinstance(features, pd.DataFrame):
        source_rows = np.where(is_replaced.T, donor_rows, np.arange(row_count))
        return pd.DataFrame(
            {name: features[name].array[source_rows[index]] for index, name in enumerate(features)}
        )
    return np.where(is_replaced, features[donor_rows], features)


def measure_label_stability(
    target: Target, features: Features, task: PredictionTask, seed: int
) -> np.ndarray:
    """Return the fraction of each record's perturbed copies that get its true label.

    There are more copies if `target` outputs only labels, and fewer for very large datasets.
    """
    rng = np.random.default_rng([seed, 2])
    limit = MAX_PERTURBATION_COUNT if task.output_kind == "labels" else DEFAULT_PERTURBATION_COUNT
    copy_count = int(np.clip(MAX_PERTURBED_ROWS // len(task.y_true), 2, limit))
    correct_counts = np.zeros(count_rows(features))
    start = 0
    for chunk in iter_row_chunks(features):
        rows = slice(start, start + count_rows(chunk))
        for _ in range(copy_count):
            predictions = target.answer(perturb_features(chunk, rng))
            correct_counts[rows] += task.compute_signals(predictions, rows)["correct"]
        start = rows.stop
    return correct_counts / copy_count


def add_stability_signals(
    outputs: dict[str, np.ndarray], stability: np.ndarray
) -> dict[str, np.ndarray]:
    """Return a label-only model's `outputs` with a continuous phi that references can calibrate."""
    p = (2 * outputs["correct"] + stability + 0.1) / 3.2
    return outputs | {"phi": np.log(p / (1 - p)), "stability": stability}


def select_parallel_backend(
    trainers: Sequence[ClassifierTrainer], features: Features
) -> ParallelBackend:
    """Return the backend for running `trainers` on `features` in parallel on one machine."""
    is_costly_to_copy = features.size > MAX_PROCESS_COPY_CELLS
    if all(
        trainer.is_thread_safe and (trainer.prefers_threads or is_costly_to_copy)
        for trainer in trainers
    ):
        return ParallelBackend.THREADS
    if count_rows(features) < MIN_MULTIPROCESS_ROWS:
        return ParallelBackend.PROCESSES_IF_SLOW
    return ParallelBackend.PROCESSES


def compute_reference_signals(
    features: Features, task: PredictionTask, seed: int, model: Target
) -> dict[str, np.ndarray]:
    """Return the signals of a reference model on all records, as `REFERENCE_OUTPUT_DTYPES`."""
    outputs = task.compute_signals(model.answer(features))
    if task.output_kind == "labels":
        outputs = add_stability_signals(
            outputs, measure_label_stability(model, features, task, seed)
        )
    return {
        name: outputs[name].astype(dtype)
        for name, dtype in REFERENCE_OUTPUT_DTYPES.items()
        if name in outputs
    }


def create_classifier_training_job(
    trainer: ClassifierTrainer,
    dataset: TabularDataset,
    task: PredictionTask,
    seed: int,
    thread_count: int,
    backend: ParallelBackend | None = None,
) -> ReferenceTrainingJob[TabularDataset, Target]:
    """Return the job that trains classifiers on subsets of `dataset` and computes their signals."""
    return ReferenceTrainingJob(
        trainer,
        dataset,
        partial(compute_reference_signals, dataset.features, task, seed),
        thread_count,
        backend or select_parallel_backend([trainer], dataset.features),
        shared_objects=(dataset.features, dataset.labels, task.y_true),
    )
