"""The failure rule of `train_reference_models`: drop a failed pair, or raise the error."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from leakmeter.data.dataset import TabularDataset
from leakmeter.models.training import (
    ReferenceTrainingJob,
    create_train_masks,
    train_reference_models,
)
from leakmeter.runtime.cache import OutputCache
from leakmeter.runtime.context import CachedJobRunner

pytestmark = pytest.mark.unit
DATASET = TabularDataset(np.zeros((40, 1)), np.arange(40) % 2)


@dataclass
class StubTrainer:
    """Returns its seed as the model. `run_training` makes each model's index its seed."""

    failing_indices: tuple[int, ...] = ()
    error_type: type[BaseException] = FloatingPointError
    attempted_indices: list[int] = field(default_factory=list)

    def train_model(self, dataset, *, seed, thread_count):
        self.attempted_indices.append(seed)
        if seed in self.failing_indices:
            raise self.error_type(seed)
        return seed


def create_masks(model_count):
    return create_train_masks(model_count, DATASET.labels, None, 0)


def run_training(trainer, model_count, cache_directory=None, **options):
    job = ReferenceTrainingJob(trainer, DATASET, lambda index: {"index": np.array(index)})
    job_runner = CachedJobRunner(cache=OutputCache(cache_directory, "key"))
    return train_reference_models(
        job, create_masks(model_count), 0, job_runner, derive_seed=lambda _, index: index, **options
    )


def get_model_indices(result):
    return [int(outputs["index"]) for outputs in result.outputs]


def test_all_models_are_returned_without_failures():
    result = run_training(StubTrainer(), 4)
    assert (get_model_indices(result), result.first_error) == ([0, 1, 2, 3], None)


@pytest.mark.parametrize(
    ("model_count", "failing_indices", "expected_indices"),
    [
        (6, (0,), [2, 3, 4, 5]),
        (8, (3,), [0, 1, 4, 5, 6, 7]),
        (8, (2, 3, 6, 7), [0, 1, 4, 5]),
        (10, (1, 8), [2, 3, 4, 5, 6, 7]),
    ],
)
def test_failed_pairs_are_dropped_while_two_pairs_and_half_of_all_remain(
    model_count, failing_indices, expected_indices
):
    result = run_training(StubTrainer(failing_indices), model_count)
    assert get_model_indices(result) == expected_indices
    expected_masks = np.array(create_masks(model_count))[expected_indices]
    np.testing.assert_array_equal(result.train_masks, expected_masks)
    assert result.first_error.args == failing_indices[:1]


@pytest.mark.parametrize(
    ("model_count", "failing_indices"),
    [(2, (0,)), (4, (2,)), (6, (0, 2)), (8, (0, 2, 4)), (10, (0, 2, 4))],
)
def test_training_stops_at_the_failure_that_leaves_too_few_pairs(model_count, failing_indices):
    with pytest.raises(FloatingPointError):
        run_training(trainer := StubTrainer(failing_indices), model_count)
    assert trainer.attempted_indices[-1] == failing_indices[-1]


def test_first_failure_is_raised_without_tolerate_failures():
    with pytest.raises(FloatingPointError):
        run_training(StubTrainer((3,)), 8, tolerate_failures=False)


@pytest.mark.parametrize("error_type", [MemoryError, KeyboardInterrupt])
def test_memory_error_and_interrupt_are_never_tolerated(error_type):
    with pytest.raises(error_type):
        run_training(StubTrainer((3,), error_type), 8)


def test_rerun_trains_only_the_failed_model(tmp_path):
    run_training(StubTrainer((3,)), 8, tmp_path)
    result = run_training(trainer := StubTrainer(), 8, tmp_path)
    assert (trainer.attempted_indices, get_model_indices(result)) == ([3], list(range(8)))


def test_precomputed_model_is_not_trained_and_is_dropped_with_its_failed_complement():
    trainer = StubTrainer((1,))
    result = run_training(trainer, 6, precomputed_outputs=[{"index": np.array(0)}])
    assert (trainer.attempted_indices, get_model_indices(result)) == ([1, 2, 3, 4, 5], [2, 3, 4, 5])
