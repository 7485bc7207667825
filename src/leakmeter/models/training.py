"""Training reference models on complementary halves of the records, and storing their outputs."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import joblib
import numpy as np

from leakmeter.data.dataset import Dataset
from leakmeter.errors import wrap_errors
from leakmeter.runtime.context import CachedJobRunner, ExceptionCapturingCall
from leakmeter.runtime.executors import ParallelBackend, limit_native_threads
from leakmeter.stats.crossfit import sample_stratified_half


def create_train_masks(
    model_count: int, strata: np.ndarray, units: np.ndarray | None, seed: int
) -> list[np.ndarray]:
    """Sample each reference model's training records.

    The masks are independent of membership, which keeps the significance tests exact.

    Args:
        model_count: The number of models, which must be even.
        strata: Each record's stratum, such as its class.
        units: Each record's unit, whose records stay together, or None.
        seed: The run's seed.

    Returns:
        One boolean mask per model, in complementary pairs.
    """
    masks = [
        sample_stratified_half(strata, units, np.random.default_rng([seed, 4, pair_index]))
        for pair_index in range(model_count // 2)
    ]
    return [pair_mask for mask in masks for pair_mask in (mask, ~mask)]


def derive_model_seed(seed: int, model_index: int) -> int:
    """Return the training seed of the reference model at `model_index`."""
    return int(np.random.default_rng([seed, 5, model_index]).integers(2**31))


@dataclass(frozen=True)
class ReferenceModelOutputs:
    """The outputs of reference models. Models 2k and 2k + 1 have complementary training sets.

    Attributes:
        train_masks: One row per model, true for its training records.
        outputs: Each signal by name, with one row per model.
    """

    train_masks: np.ndarray
    outputs: dict[str, np.ndarray]

    @classmethod
    def from_model_outputs(
        cls,
        train_masks: Sequence[np.ndarray],
        outputs: Sequence[dict[str, np.ndarray]],
        phi_limit: float,
    ) -> ReferenceModelOutputs:
        """Stack the outputs of several models, and clip phi to within `phi_limit` of zero."""
        stacked = {
            name: np.stack([model_outputs[name] for model_outputs in outputs])
            for name in outputs[0]
        }
        return cls(
            np.stack(train_masks), stacked | {"phi": stacked["phi"].clip(-phi_limit, phi_limit)}
        )

    def __len__(self) -> int:
        return len(self.train_masks)

    @property
    def phi(self) -> np.ndarray:
        """The scaled logit, with one row per model and one column per record."""
        return self.outputs["phi"]

    @cached_property
    def inside(self) -> np.ndarray:
        """For each pair and record, phi from the model that was trained on the record."""
        return np.where(self.train_masks[::2], self.phi[::2], self.phi[1::2])

    @cached_property
    def outside(self) -> np.ndarray:
        """For each pair and record, phi from the model that was not trained on the record."""
        return self.get_out_signal("phi")

    def get_out_signal(self, signal: str) -> np.ndarray:
        """Return `signal` for each pair and record, from the model that was not trained on it."""
        values = self.outputs[signal]
        return np.where(self.train_masks[::2], values[1::2], values[::2])

    def exclude_pair(self, model_index: int) -> ReferenceModelOutputs:
        """Return phi without `model_index` and its complement, which would reveal its members."""
        is_retained = np.arange(len(self)) // 2 != model_index // 2
        return ReferenceModelOutputs(self.train_masks[is_retained], {"phi": self.phi[is_retained]})


class Trainer[Records, Model](Protocol):
    """Trains a model like the target: a scikit-learn clone, the user's function, or fine-tuning."""

    def train_model(self, dataset: Records, *, seed: int, thread_count: int | None) -> Model:
        """Train a new model.

        Args:
            dataset: The training records.
            seed: The seed of all randomness in training.
            thread_count: The threads that training may use, or None for no limit.

        Returns:
            The trained model, behind the same protocol as the target.
        """


def call_train_function(
    train_function: Callable[..., Any], entries: list[Any], seed: int, *, parameter_name: str
) -> Any:
    """Return the model that the user's `train_function` builds from `entries`.

    Raises:
        InputError: If it raises. The message is redacted, and calls `entries` by `parameter_name`.
    """
    with wrap_errors(
        "The train function failed",
        f"It is called as train({parameter_name}, seed).",
        code="train-failed",
        redact=True,
    ):
        return train_function(entries, seed)


def get_threads_per_model(model_count: int) -> int:
    """Return the threads for each model. It ignores `jobs`, since threads change rounding."""
    return max(1, joblib.cpu_count() // model_count)


@contextmanager
def configure_training_environment(thread_count: int | None) -> Iterator[None]:
    """Limit native threads and silence warnings.

    Both settings are global, so they are also applied around a whole pool of training threads.
    """
    # Warnings are recorded too, since scikit-learn's threads briefly clear the filters.
    with limit_native_threads(thread_count), warnings.catch_warnings(action="ignore", record=True):
        yield


@dataclass(frozen=True)
class ReferenceTrainingJob[Records: Dataset[Any], Model]:
    """Everything that a worker needs to train one reference model and compute its outputs.

    Attributes:
        trainer: Trains each model.
        dataset: All records. Each model is trained on a subset.
        compute_outputs: Returns the arrays to keep of a trained model, which is then discarded.
        thread_count: The native threads of each model, or None for no limit.
        backend: How the models share one machine.
        shared_objects: Large parts of the job, which are sent to each cluster worker only once.
    """

    trainer: Trainer[Records, Model]
    dataset: Records
    compute_outputs: Callable[[Model], dict[str, np.ndarray]]
    thread_count: int | None = None
    backend: ParallelBackend = ParallelBackend.SEQUENTIAL
    shared_objects: Sequence[object] = ()

    def __call__(self, seed_and_rows: tuple[int, np.ndarray]) -> dict[str, np.ndarray]:
        """Train a model with a seed on some rows, and return its outputs."""
        seed, rows = seed_and_rows
        with configure_training_environment(self.thread_count):
            model = self.trainer.train_model(
                self.dataset.select_rows(rows), seed=seed, thread_count=self.thread_count
            )
            return self.compute_outputs(model)


@dataclass(frozen=True)
class ReferenceTrainingResult:
    """The masks and outputs of the successful pairs, and the error of the first failed model."""

    train_masks: list[np.ndarray]
    outputs: list[dict[str, np.ndarray]]
    first_error: Exception | None


def train_reference_models(
    job: ReferenceTrainingJob[Any, Any],
    train_masks: Sequence[np.ndarray],
    seed: int,
    job_runner: CachedJobRunner,
    *,
    model_description: str = "reference",
    precomputed_outputs: Sequence[dict[str, np.ndarray]] = (),
    tolerate_failures: bool = True,
    derive_seed: Callable[[int, int], int] = derive_model_seed,
) -> ReferenceTrainingResult:
    """Train a model for each of `train_masks`, or load its outputs from the cache.

    Args:
        job: Trains one model and computes its outputs.
        train_masks: The training records of each model, in complementary pairs.
        seed: The run's seed.
        job_runner: Runs the jobs. Its cache must be keyed by the trainer, the data and `seed`.
        model_description: What progress messages call the models.
        precomputed_outputs: The outputs of the first models, which are not trained again.
        tolerate_failures: Whether to drop a failed model's pair, provided that at least two pairs
            and half of all pairs remain. Otherwise the model's error is raised.
        derive_seed: Returns a model's seed from `seed` and its index.

    Returns:
        The outputs and masks of the models that remain.
    """
    pair_count = len(train_masks) // 2
    spare_pair_count = max(0, pair_count - max(2, math.ceil(pair_count / 2)))
    jobs = {
        str(index): (derive_seed(seed, index), train_masks[index])
        for index in range(len(precomputed_outputs), len(train_masks))
    }
    outputs = dict(enumerate(precomputed_outputs))
    errors: dict[int, Exception] = {}
    failed_pairs: set[int] = set()
    for shared_object in job.shared_objects:
        job_runner.executor.share_object(shared_object)
    title = f"Training {model_description} models"
    with configure_training_environment(job.thread_count):
        for name, result in job_runner.run(title, ExceptionCapturingCall(job), jobs, job.backend):
            if not isinstance(result, Exception):
                outputs[int(name)] = result
                continue
            errors[int(name)] = result
            failed_pairs.add(int(name) // 2)
            if not tolerate_failures or len(failed_pairs) > spare_pair_count:
                raise result
    indices = [index for index in sorted(outputs) if index // 2 not in failed_pairs]
    return ReferenceTrainingResult(
        [train_masks[index] for index in indices],
        [outputs[index] for index in indices],
        errors[min(errors)] if errors else None,
    )
