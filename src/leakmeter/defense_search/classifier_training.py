"""Training defended classifiers and regressors, and reference models with the same defense."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from leakmeter.data.dataset import Features, TabularDataset
from leakmeter.defense_search.sweeps import DefenseConfig
from leakmeter.models.base import Target
from leakmeter.models.classifier.estimator import EstimatorTarget
from leakmeter.models.classifier.trainers import ClassifierTrainer, CloneTrainer, FunctionTrainer
from leakmeter.models.training import configure_training_environment


def wrap_with_defense(model: Any, defense: DefenseConfig, seed: int | None) -> Any:
    """Wrap a fitted `model` in a post-training defense. A randomized one is seeded with `seed`."""
    seed_parameters = {"random_state": seed} if defense.is_randomized else {}
    assert defense.wrapper is not None
    return defense.wrapper.around(model, **defense.settings, **seed_parameters)


def build_defended_trainer(trainer: ClassifierTrainer, defense: DefenseConfig) -> ClassifierTrainer:
    """Return a copy of `trainer` that applies a training-time defense."""
    if isinstance(trainer, FunctionTrainer):
        return replace(trainer, train_function=partial(trainer.train_function, **defense.settings))
    assert isinstance(trainer, CloneTrainer)
    return CloneTrainer(defense.build_estimator(trainer.unfitted_estimator))


@dataclass(frozen=True)
class DefendedTrainingJob:
    """Everything that a worker needs to train a defended model on all members."""

    trainer: ClassifierTrainer
    features: Features
    labels: np.ndarray
    seed: int | None
    thread_count: int

    def run(self, defense: DefenseConfig) -> Any:
        """Return a model that is trained with `defense`. Each unset `random_state` gets `seed`."""
        with configure_training_environment(self.thread_count):
            if isinstance(self.trainer, CloneTrainer):
                model = defense.build_estimator(self.trainer.unfitted_estimator)
                seeds = {
                    name: self.seed
                    for name, value in model.get_params().items()
                    if name.endswith("random_state") and value is None
                }
                model.set_params(**seeds)
                return model.fit(self.features, self.labels)
            trainer = build_defended_trainer(self.trainer, defense)
            assert isinstance(trainer, FunctionTrainer)
            assert self.seed is not None
            return trainer.fit(self.features, self.labels, self.seed)


@dataclass
class CachingTrainer:
    """A trainer that keeps its models by seed, so that all post-training defenses reuse them."""

    trainer: ClassifierTrainer
    defense: DefenseConfig | None = None
    models_by_seed: dict[int, Target] = field(default_factory=dict)
    is_thread_safe: bool = True
    prefers_threads: bool = True

    def train_model(
        self, dataset: TabularDataset, *, seed: int, thread_count: int | None
    ) -> Target:
        """Return the model for `seed`, trained on the first call, and wrapped in `defense`."""
        if seed not in self.models_by_seed:
            self.models_by_seed[seed] = self.trainer.train_model(
                dataset, seed=seed, thread_count=thread_count
            )
        target = self.models_by_seed[seed]
        if self.defense is None:
            return target
        assert isinstance(target, EstimatorTarget)  # Only estimators get post-training defenses.
        return EstimatorTarget(wrap_with_defense(target.model, self.defense, seed))
