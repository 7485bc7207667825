"""Running work over many passages in shards, which are cached and can go to cluster workers."""

import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from leakmeter.models.language.base import LanguageModel, is_local_model
from leakmeter.models.language.endpoint import RemoteLanguageModel
from leakmeter.models.language.passage import Passage
from leakmeter.models.token_scores import TokenScores
from leakmeter.runtime.context import CachedJobRunner
from leakmeter.runtime.executors import ParallelBackend
from leakmeter.runtime.query_cache import QueryBudget

LARGE_SHARD_CHARACTERS = 120_000
"""For a local model, which needs many texts in a shard to form batches of similar length."""
SMALL_SHARD_CHARACTERS = 10_000
UNLIMITED_SHARD_CHARACTERS = 2**62


@dataclass
class ShardRunner:
    """Runs cached jobs. A job's queries are counted even if it ran remotely or in an earlier run.

    Attributes:
        job_runner: The executor and the cache.
        target: The model whose `query_count` is maintained, as is its request budget if it has one.
        reference: The reference model, whose request budget is maintained too.
        elapsed_seconds: The total duration of the jobs so far, including cached ones.
    """

    job_runner: CachedJobRunner
    target: LanguageModel
    reference: LanguageModel | None = None
    elapsed_seconds: float = 0

    def run_jobs[Job](
        self,
        title: str,
        compute: Callable[[Job], dict[str, np.ndarray]],
        jobs: Sequence[tuple[object, Job]],
    ) -> list[dict[str, np.ndarray]]:
        """Return `compute(job)` for each job, from the cache if possible.

        Args:
            title: The progress bar's label, which is also part of the cache key.
            compute: The function to run.
            jobs: Pairs of a key and a job. `ascii(key)` must determine the job's result.
        """
        names = [hashlib.sha256(ascii([title, key]).encode()).hexdigest()[:32] for key, _ in jobs]
        jobs_by_name = {name: job for name, (_, job) in zip(names, jobs, strict=True)}
        budgets = [server.client.budget for server in select_servers(self.target, self.reference)]
        usage = _read_usage(self.target, budgets)
        run_job = partial(_run_metered_job, compute, self.target, budgets)
        # Sequential, because one model occupies all cores or the accelerator.
        results: dict[str, Any] = dict(
            self.job_runner.run(title, run_job, jobs_by_name, ParallelBackend.SEQUENTIAL)
        )
        for outputs in results.values():
            self.elapsed_seconds += float(outputs.pop("seconds"))
            usage += outputs.pop("counted")
        self.target.query_count, *request_counts = usage.tolist()
        for budget, request_count in zip(budgets, request_counts, strict=True):
            budget.used = request_count
        return [dict(results[name]) for name in names]

    def run_shards(
        self,
        title: str,
        settings: object,
        passages: Sequence[Passage],
        compute: Callable[[np.ndarray], dict[str, np.ndarray]],
        shard_characters: int = SMALL_SHARD_CHARACTERS,
    ) -> list[dict[str, np.ndarray]]:
        """Split `passages` into shards, and return the result of `compute` for each.

        Args:
            title: The progress bar's label, which is also part of the cache key.
            settings: Everything but the passages that determines a result.
            passages: The passages to split.
            compute: Takes a shard's indices in `passages`.
            shard_characters: The approximate number of characters in a shard.
        """
        jobs = [
            ([settings, get_passage_contents(passages, indices)], indices)
            for indices in _split_into_shards(passages, shard_characters)
        ]
        return self.run_jobs(title, compute, jobs)

    def score_passages(
        self, models: Sequence[LanguageModel], passages: Sequence[Passage]
    ) -> list[TokenScores]:
        """Return each model's token scores for `passages`.

        Args:
            models: One model, or a local model and a reference with the same vocabulary, which
                are run in a joint pass.
            passages: The passages to score.
        """
        shard_characters = (
            LARGE_SHARD_CHARACTERS if is_local_model(models[0]) else SMALL_SHARD_CHARACTERS
        )
        fingerprints = [model.fingerprint for model in models]
        jobs = [
            (
                [fingerprints, get_passage_contents(passages, indices)],
                [passages[index] for index in indices],
            )
            for indices in _split_into_shards(passages, shard_characters)
        ]
        shards = self.run_jobs("Reading the texts", partial(_score_shard, models), jobs)
        return [
            TokenScores.concatenate([_pop_model_scores(shard, index) for shard in shards])
            for index in range(len(models))
        ]


def select_servers(*models: LanguageModel | None) -> list[RemoteLanguageModel]:
    """Return those of `models` that are behind a URL."""
    return [model for model in models if isinstance(model, RemoteLanguageModel)]


def get_passage_contents(
    passages: Sequence[Passage], indices: Sequence[int] | np.ndarray
) -> list[object]:
    """Return the fields of the passages at `indices` that affect a model, for a cache key."""
    selected = (passages[index] for index in indices)
    return [(passage.text, passage.spans, passage.has_chat_template) for passage in selected]


def _split_into_shards(passages: Sequence[Passage], shard_characters: int) -> list[np.ndarray]:
    shard_ids = np.cumsum([len(passage.text) for passage in passages]) // shard_characters
    return np.split(np.arange(len(passages)), np.flatnonzero(np.diff(shard_ids)) + 1)


def _read_usage(target: LanguageModel, budgets: list[QueryBudget]) -> np.ndarray:
    return np.array([target.query_count, *(budget.used for budget in budgets)])


def _run_metered_job[Job](
    compute: Callable[[Job], dict[str, np.ndarray]],
    target: LanguageModel,
    budgets: list[QueryBudget],
    job: Job,
) -> dict[str, np.ndarray]:
    """Return `compute(job)`, with its duration and its query and request counts."""
    start_time = time.monotonic()
    initial_usage = _read_usage(target, budgets)
    return compute(job) | {
        "seconds": np.array(time.monotonic() - start_time),
        "counted": _read_usage(target, budgets) - initial_usage,
    }


def _score_shard(
    models: Sequence[LanguageModel], passages: Sequence[Passage]
) -> dict[str, np.ndarray]:
    """Return all models' arrays, with each name prefixed by its model's index."""
    model, reference = models[0], models[-1]
    if len(models) == 2 and is_local_model(model) and is_local_model(reference):
        model_scores = model.score_tokens_with_reference(reference, passages)
    else:
        model_scores = [scorer.score_tokens(passages) for scorer in models]
    return {
        f"{index}.{name}": values
        for index, scores in enumerate(model_scores)
        for name, values in scores.arrays.items()
    }


def _pop_model_scores(shard: dict[str, np.ndarray], model_index: int) -> TokenScores:
    prefix = f"{model_index}."
    names = [name for name in shard if name.startswith(prefix)]
    return TokenScores({name.removeprefix(prefix): shard.pop(name) for name in names})
