"""Parallel execution on one machine, behind the interface that a cluster also implements."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager, nullcontext, suppress
from enum import Enum, auto
from functools import lru_cache
from pickle import PicklingError

import joblib
from threadpoolctl import ThreadpoolController

from leakmeter.errors import InputError

PROCESS_STARTUP_SECONDS = 3


class ClusterError(InputError, ConnectionError):
    """The cluster cannot run the jobs. This ends the run, and is no model's or attack's fault."""

    def __reduce__(self) -> tuple[object, ...]:
        # Dask's default way of sending an exception fails for one with two built-in bases.
        return ClusterError, (str(self), self.code)


class ParallelBackend(Enum):
    """How jobs may share one machine."""

    SEQUENTIAL = auto()
    THREADS = auto()
    PROCESSES = auto()
    PROCESSES_IF_SLOW = auto()


class Executor:
    """Runs up to `max_workers` jobs at once; by default, one for each core."""

    is_remote = False

    def __init__(self, max_workers: int | None = None) -> None:
        self.max_workers = max_workers

    def __reduce__(self) -> tuple[object, ...]:
        return Executor, (1,)  # Inside a worker, nested jobs run sequentially.

    def share_object[T](self, value: T, initializer: Callable[[T], object] | None = None) -> None:
        """Mark `value` to be sent to each remote worker only once.

        Args:
            value: A large object that is not modified afterwards.
            initializer: Called on the worker's copy before any job uses it.
        """

    def open_sharing_scope(self) -> AbstractContextManager[None]:
        """Return a context manager that releases the objects that were shared inside it."""
        return nullcontext()

    def get_concurrency(self, backend: ParallelBackend) -> int:
        """Return the number of jobs that run at once with `backend`."""
        return (
            1 if backend is ParallelBackend.SEQUENTIAL else self.max_workers or joblib.cpu_count()
        )

    def map[Key, Job, Result](
        self, function: Callable[[Job], Result], jobs: Mapping[Key, Job], backend: ParallelBackend
    ) -> Iterator[tuple[Key, Result]]:
        """Apply `function` to each job.

        Args:
            function: Computes the result of one job.
            jobs: The jobs by key. A key must be equal to its own pickled copy.
            backend: How the jobs share one machine.

        Yields:
            Each job's key and result, in order of completion.
        """
        pending_jobs = dict(jobs)
        worker_count = min(self.get_concurrency(backend), len(jobs))
        if (
            backend is ParallelBackend.PROCESSES_IF_SLOW
            and self.max_workers is None
            and worker_count > 1
        ):
            # Time one job first, since fast jobs all finish before a process would have started.
            start_time = time.monotonic()
            first_key = next(iter(pending_jobs))
            yield first_key, function(pending_jobs.pop(first_key))
            if (time.monotonic() - start_time) * len(pending_jobs) < PROCESS_STARTUP_SECONDS:
                worker_count = 1
        if worker_count > 1:
            parallel = joblib.Parallel(
                worker_count,
                backend="threading" if backend is ParallelBackend.THREADS else "loky",
                return_as="generator_unordered",
                batch_size=1,
                pre_dispatch="n_jobs",
                mmap_mode="c",
            )
            calls = [
                joblib.delayed(_run_keyed_job)(function, *item) for item in pending_jobs.items()
            ]
            # Jobs that cannot be pickled, or do not fit in memory together, run sequentially.
            with suppress(BrokenProcessPool, PicklingError):
                for key, result in parallel(calls):
                    del pending_jobs[key]
                    yield key, result
        for key, job in pending_jobs.items():
            yield key, function(job)


def limit_native_threads(
    thread_count: int | None, user_api: str | None = None
) -> AbstractContextManager[object]:
    """Return a context manager that limits the thread pools of native libraries.

    Args:
        thread_count: The limit, or None to change nothing.
        user_api: "blas" or "openmp", or None for both.
    """
    return _get_threadpool_controller(len(sys.modules)).limit(
        limits=thread_count, user_api=user_api
    )


@lru_cache(maxsize=1)
def _get_threadpool_controller(module_count: int) -> ThreadpoolController:
    """Cache by `module_count`: the scan is slower than a small fit, and only imports add pools."""
    return ThreadpoolController()


def _run_keyed_job[Key, Job, Result](
    function: Callable[[Job], Result], key: Key, job: Job
) -> tuple[Key, Result]:
    return key, function(job)
