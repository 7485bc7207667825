"""The signals of a classifier audit. Each is computed on first access."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.stats import rankdata

from leakmeter.data.dataset import Features, TabularDataset
from leakmeter.membership.classifier.encoding import (
    EncodedFeatures,
    NeighborIndex,
    find_leaf_neighbors,
    find_nearest_neighbors,
)
from leakmeter.membership.classifier.references import (
    ProxyTrainer,
    add_stability_signals,
    create_classifier_training_job,
    create_proxy_trainers,
    measure_label_stability,
)
from leakmeter.membership.signals import BaseSignals
from leakmeter.models.base import Predictions, Target
from leakmeter.models.classifier.task import PredictionTask, compute_phi_limit
from leakmeter.models.training import (
    ReferenceModelOutputs,
    create_train_masks,
    train_reference_models,
)
from leakmeter.stats.crossfit import LeaveOneOutRidge

PROXY_MODEL_COUNT = 8


@dataclass(kw_only=True)
class Signals(BaseSignals):
    """The input of an attack on a classifier or regressor.

    Attributes:
        task: The prediction task, with the true labels.
        predictions: The audited model's raw outputs.
        target: The audited model, or None for saved predictions.
        features: The records' features, or None if saved predictions have none.
        member_fraction: The fraction of the records that are members, if it is known.
        references: The outputs of models that were trained like the audited one, if any were.
        external_reference_outputs: The outputs of the `reference` model, trained on none of them.
    """

    task: PredictionTask
    predictions: Predictions
    target: Target | None
    features: Features | None
    member_fraction: float | None
    references: ReferenceModelOutputs | None = None
    external_reference_outputs: dict[str, np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.task.y_true)

    @property
    def trained_references(self) -> ReferenceModelOutputs:
        """`references`, for attacks that declare `Need.RECIPE`."""
        assert self.references is not None
        return self.references

    @cached_property
    def outputs(self) -> dict[str, np.ndarray]:
        """The audited model's signals."""
        outputs = self.task.compute_signals(self.predictions)
        if self.task.output_kind == "labels" and self.target is not None:
            return add_stability_signals(outputs, self.label_stability)
        return outputs

    @cached_property
    def phi_limit(self) -> float:
        """The finite phi that represents a probability of exactly 1."""
        return np.inf if self.task.classes is None else compute_phi_limit(self.outputs["phi"])

    @cached_property
    def phi(self) -> np.ndarray:
        """The logit of the true label's probability, or for a regressor the negated scaled error.

        It is clipped to `phi_limit`.
        """
        return self.clip_phi(self.outputs["phi"])

    @cached_property
    def label_stability(self) -> np.ndarray:
        """The fraction of each record's perturbed copies that get its true label."""
        assert self.target is not None
        return measure_label_stability(self.target, self.features, self.task, self.seed)

    @cached_property
    def label_feature(self) -> np.ndarray:
        """The label as one number: its value, or its class's rank by frequency."""
        if self.task.classes is None:
            return self.task.y_true.mean(axis=1)
        return rankdata(np.bincount(self.task.y_true), "ordinal")[self.task.y_true]

    @cached_property
    def encoded(self) -> EncodedFeatures:
        """The features as numeric matrices."""
        return EncodedFeatures(self.features, self.seed)

    @cached_property
    def nearest(self) -> NeighborIndex:
        """Each record's nearest neighbors in the dataset."""
        return find_nearest_neighbors(self.encoded)

    @cached_property
    def leaf_neighbors(self) -> np.ndarray:
        """For each record, others that share a leaf with it in a small random forest."""
        return find_leaf_neighbors(self.encoded, self.task, self.seed)

    @cached_property
    def linear_smoother(self) -> LeaveOneOutRidge:
        """A ridge regression that predicts a value for each record from all other records."""
        return LeaveOneOutRidge(self.encoded.dense)

    @cached_property
    def proxy_candidates(self) -> dict[ProxyTrainer, ReferenceModelOutputs]:
        """One pair of models from each proxy family, by descending rank correlation with `phi`."""
        pairs = {
            trainer: self._train_proxies(trainer, 2, [])
            for trainer in create_proxy_trainers(self.task, self.encoded)
        }
        target_ranks = rankdata(self.phi)

        def compute_rank_distance(trainer: ProxyTrainer) -> float:
            return np.sum((rankdata(pairs[trainer].phi.mean(axis=0)) - target_ranks) ** 2)

        return {trainer: pairs[trainer] for trainer in sorted(pairs, key=compute_rank_distance)}

    @cached_property
    def proxies(self) -> ReferenceModelOutputs:
        """`PROXY_MODEL_COUNT` models of the proxy family that is closest to the audited model."""
        trainer, pair = next(iter(self.proxy_candidates.items()))
        pair_outputs = [
            {name: values[index] for name, values in pair.outputs.items()} for index in (0, 1)
        ]
        return self._train_proxies(trainer, PROXY_MODEL_COUNT, pair_outputs)

    def clip_phi(self, phi: np.ndarray) -> np.ndarray:
        """Clip any model's `phi` to the audited model's `phi_limit`."""
        return phi.clip(-self.phi_limit, self.phi_limit)

    def create_train_masks(self, model_count: int) -> list[np.ndarray]:
        """Return the training mask of each of `model_count` models, in complementary pairs."""
        return create_train_masks(model_count, self.task.strata, self.units, self.seed)

    def _train_proxies(
        self,
        trainer: ProxyTrainer,
        model_count: int,
        precomputed_outputs: list[dict[str, np.ndarray]],
    ) -> ReferenceModelOutputs:
        task = self.task
        if task.classes is not None:  # Proxies learn class indices, and output probabilities.
            task = replace(task, output_kind="probabilities", classes=np.arange(len(task.classes)))
        dataset = TabularDataset(trainer.select_features(self.encoded), task.y_true)
        result = train_reference_models(
            create_classifier_training_job(trainer, dataset, task, self.seed, thread_count=1),
            self.create_train_masks(model_count),
            self.seed,
            self.create_job_runner(self.cache.with_namespace(trainer.model_family)),
            model_description=f"{trainer.model_family} proxy",
            precomputed_outputs=precomputed_outputs,
        )
        limit = np.inf if task.classes is None else compute_phi_limit(result.outputs[0]["phi"])
        return ReferenceModelOutputs.from_model_outputs(result.train_masks, result.outputs, limit)
