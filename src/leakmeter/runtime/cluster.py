"""An executor that runs jobs on a Dask distributed cluster.

Jobs and shared objects are ordinary tasks. If a worker dies, Dask moves its job, recomputes what it
held, and raises `KilledWorker` for a job that keeps killing workers. Two things are added to that:

- Each job is submitted when a worker is idle, with a preference for that worker. Dask would assign
  every job to the worker that holds the shared objects, and work stealing moves only some.
- Each worker holds a shared object under a key of its own. Dask's active memory manager drops idle
  replicas of one key, so a model would be sent and loaded again after every pause.
"""

import pickle
import platform
import sys
import threading
import uuid
import warnings
from collections import deque
from collections.abc import Buffer, Callable, Collection, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

import distributed
from distributed.client import ClosedClientError
from distributed.exceptions import WorkerStartTimeoutError

from leakmeter.errors import summarize_error, wrap_errors
from leakmeter.runtime.context import ProgressReporter
from leakmeter.runtime.executors import ClusterError, Executor, ParallelBackend
from leakmeter.runtime.fingerprint import PACKAGE_NAMES_BY_MODULE, find_user_modules
from leakmeter.runtime.serialization import (
    deserialize_object,
    pickle_modules_by_value,
    serialize_job_result,
    serialize_object,
)

SCHEDULER_CONNECT_TIMEOUT_SECONDS = 10
WORKER_WAIT_TIMEOUT_SECONDS = 300
WORKER_POLL_INTERVAL_SECONDS = 1
_RESUME_HINT = "Finished work is kept under --out."
_INSTALL_HINT = "Install the same packages and versions on all machines."
_DISCONNECTION_MESSAGE = f"The connection to the scheduler was lost. {_RESUME_HINT}"

type _Versions = tuple[tuple[str, str | None], ...]
"""Pairs of a package's name and its version, which is None if it is not installed."""

# Seeds, thread limits and a model's hooks are global to the worker process.
_WORKER_LOCK = threading.Lock()
_WORKER_PAYLOADS: WeakValueDictionary[str, _Payload] = WeakValueDictionary()


@contextmanager
def connect_to_cluster(
    scheduler: str | distributed.Client, progress: ProgressReporter
) -> Iterator[DaskExecutor]:
    """Yield an executor for a Dask cluster, and release its shared objects on exit.

    Args:
        scheduler: The scheduler's address, or a client, which is left open.
        progress: Where lost and missing workers are reported.

    Raises:
        InputError: If the scheduler cannot be reached.
    """
    with ExitStack() as stack:
        if not isinstance(client := scheduler, distributed.Client):
            with wrap_errors(
                "The scheduler cannot be reached",
                "Check its address, such as tcp://10.0.0.5:8786, and for tls:// the certificates.",
                code="scheduler-unreachable",
            ):
                client = distributed.Client(
                    scheduler, timeout=SCHEDULER_CONNECT_TIMEOUT_SECONDS, set_as_default=False
                )
            stack.callback(client.close)
        with (executor := DaskExecutor(client, progress)).open_sharing_scope():
            yield executor


@dataclass
class _SharedObject:
    """The client's record of a shared object. Dask frees the copies when this is dropped.

    Attributes:
        dependencies: The shared objects that `value` refers to, by id.
        source: The task that holds the `_Payload`, once it is submitted.
        replicas: For each worker's address, the task that keeps the payload there.
    """

    value: object
    initializer: Callable[[Any], object] | None = None
    dependencies: dict[int, _SharedObject] = field(default_factory=dict)
    source: distributed.Future[_Payload] | None = None
    replicas: dict[str, distributed.Future[_Payload]] = field(default_factory=dict)


class DaskExecutor(Executor):
    """Runs one job at a time on each worker, including workers that join during the run."""

    is_remote = True

    def __init__(self, client: distributed.Client, progress: ProgressReporter) -> None:
        super().__init__()
        self._client, self._progress = client, progress
        self._shared_objects: dict[int, _SharedObject] = {}

    def share_object[T](self, value: T, initializer: Callable[[T], object] | None = None) -> None:
        if value is not None:
            self._shared_objects.setdefault(id(value), _SharedObject(value, initializer))

    @contextmanager
    def open_sharing_scope(self) -> Iterator[None]:
        outer_objects = self._shared_objects.copy()
        try:
            yield
        finally:
            self._shared_objects = outer_objects

    def get_concurrency(self, backend: ParallelBackend) -> int:
        with _wrap_scheduler_errors():
            return max(1, len(self._client.nthreads()))

    def map[Key, Job, Result](
        self, function: Callable[[Job], Result], jobs: Mapping[Key, Job], backend: ParallelBackend
    ) -> Iterator[tuple[Key, Result]]:
        pending_keys = deque(jobs)
        running_jobs: dict[str, tuple[Key, Future[bytes]]] = {}
        shared_function = _SharedObject(function)
        user_modules, versions = find_user_modules(), _get_required_versions()
        workers: set[str] = set()
        try:
            while pending_keys or running_jobs:
                workers = self._refresh_workers(workers, versions)
                if running_jobs.keys() - workers:
                    with _wrap_scheduler_errors():
                        self._client.run_on_scheduler(_schedule_stranded_tasks)
                for worker in sorted(workers - running_jobs.keys())[: len(pending_keys)]:
                    key = pending_keys.popleft()
                    future = self._submit_job(
                        worker, shared_function, jobs[key], user_modules, versions
                    )
                    running_jobs[worker] = key, future
                # The timeout lets new workers get a job, and a cluster without workers be noticed.
                futures = [future for _, future in running_jobs.values()]
                wait(futures, WORKER_POLL_INTERVAL_SECONDS, FIRST_COMPLETED)
                for worker, (key, future) in list(running_jobs.items()):
                    if future.done():
                        del running_jobs[worker]
                        yield key, deserialize_object(_get_job_result(future), {})
        finally:
            if running_jobs:
                with suppress(ClosedClientError):
                    self._client.cancel(shared_function.source)  # This cancels its dependents.

    def _refresh_workers(self, known_workers: set[str], versions: _Versions) -> set[str]:
        """Return the addresses of at least one worker. Report lost workers, and check new ones."""
        with _wrap_scheduler_errors():
            while not (workers := set(self._client.nthreads())):
                self._progress.log_message("The scheduler has no workers. Waiting for one.")
                self._client.wait_for_workers(1, timeout=WORKER_WAIT_TIMEOUT_SECONDS)
            if workers == known_workers:
                return workers
            # A worker without leakmeter returns an error from `run`, but a task would crash it.
            errors = self._client.run(
                _check_versions, versions, workers=list(workers - known_workers), on_error="return"
            )
        for worker, error in errors.items():
            if isinstance(error, ClusterError):
                raise error
            if error and not isinstance(error, OSError):  # OSError: the worker has just died.
                raise ClusterError(
                    f"The worker {worker} cannot run this version of leakmeter "
                    f"({summarize_error(error)}). {_INSTALL_HINT}",
                    code="worker-version-mismatch",
                )
        for worker in known_workers - workers:
            self._progress.log_message(f"The worker {worker} was lost. Others take its work.")
        return workers

    def _submit_job(
        self,
        worker: str,
        function: _SharedObject,
        job: object,
        user_modules: Mapping[str, ModuleType],
        versions: _Versions,
    ) -> Future[bytes]:
        """Return the future of `function(job)`'s pickled result, preferably from `worker`."""
        with pickle_modules_by_value(user_modules):
            payload, dependencies = _create_payload(
                (function.value, job), {id(function.value): function} | self._shared_objects
            )
            replicas = self._replicate_objects(dependencies, worker)
        executor = self._client.get_executor(workers=[worker], allow_other_workers=True, pure=False)
        return executor.submit(_run_job, payload, replicas, ["__main__", *user_modules], versions)

    def _replicate_objects(
        self, shared_objects: Mapping[int, _SharedObject], worker: str
    ) -> dict[int, distributed.Future[_Payload]]:
        """Return the replicas on `worker` of `shared_objects`, each after its dependencies'."""
        replicas: dict[int, distributed.Future[_Payload]] = {}
        for object_id, shared in shared_objects.items():
            if shared.source is None:
                payload, shared.dependencies = _create_payload(
                    (shared.value, shared.initializer),
                    {key: item for key, item in self._shared_objects.items() if key != object_id},
                )
                # Dask advises `scatter` for large arguments, but cannot recover scattered data.
                with warnings.catch_warnings(action="ignore", category=UserWarning):
                    shared.source = self._client.submit(_intern_payload, payload, pure=False)
            if worker not in shared.replicas:
                shared.replicas[worker] = self._client.submit(
                    _intern_payload,
                    shared.source,
                    workers=[worker],
                    allow_other_workers=True,
                    pure=False,
                )
            replicas |= self._replicate_objects(shared.dependencies, worker)
            replicas[object_id] = shared.replicas[worker]
        return replicas


class _Payload:
    """A pickle that Dask can send between processes, and the object that it loads as in this one.

    The object is never sent: it may be on a GPU, and Dask could not pickle the user's modules.
    """

    def __init__(self, key: str, content: Buffer) -> None:
        self.key, self.content = key, bytes(content)
        self.value: object = None

    def __reduce__(self) -> tuple[object, ...]:
        # With a PickleBuffer, Dask sends `content` without a copy for each recipient.
        return _Payload, (self.key, pickle.PickleBuffer(self.content))


def _create_payload(
    value: object, shared_objects: Mapping[int, _SharedObject]
) -> tuple[_Payload, dict[int, _SharedObject]]:
    """Return the payload of `value`, and those of `shared_objects` that it refers to."""
    try:
        content, referenced_ids = serialize_object(value, shared_objects)
    except Exception as error:  # Pickling runs the objects' own code, which may raise anything.
        raise ClusterError(
            f"The job cannot be sent to the cluster ({summarize_error(error)}). Open files, "
            "locks and connections cannot be pickled: create them inside the function.",
            code="job-not-picklable",
        ) from error
    dependencies = {object_id: shared_objects[object_id] for object_id in referenced_ids}
    return _Payload(uuid.uuid4().hex, content), dependencies


def _intern_payload(payload: _Payload) -> _Payload:
    """On a worker, return the first live copy of `payload`, so that only one is ever loaded."""
    return _WORKER_PAYLOADS.setdefault(payload.key, payload)


def _schedule_stranded_tasks(dask_scheduler: distributed.Scheduler) -> None:
    """On the scheduler, assign the tasks whose preferred worker died while no other was running.

    Dask ignores `allow_other_workers` when a worker joins, so those tasks would wait forever.
    """
    keys = [task.key for task in dask_scheduler.unrunnable if task.loose_restrictions]
    dask_scheduler.transitions(dict.fromkeys(keys, "processing"), "leakmeter-worker-lost")


def _run_job(
    job_payload: _Payload,
    shared_payloads: Mapping[int, _Payload],
    user_module_names: Collection[str],
    versions: _Versions,
) -> bytes:
    """On a worker, load the shared objects on first use, run a job, and pickle its result."""
    _check_versions(versions)  # Dask may have moved the job to a worker that has just joined.
    with _WORKER_LOCK:
        shared_values: dict[int, object] = {}
        for object_id, payload in shared_payloads.items():
            if (payload := _intern_payload(payload)).value is None:
                value, initializer = deserialize_object(payload.content, shared_values)
                if initializer:
                    initializer(value)
                payload.value = value
            shared_values[object_id] = payload.value
        function, job = deserialize_object(job_payload.content, shared_values)
        return serialize_job_result(function(job), user_module_names)


@contextmanager
def _wrap_scheduler_errors() -> Iterator[None]:
    """Convert the errors of a request to the scheduler to ClusterError."""
    try:
        yield
    except WorkerStartTimeoutError:
        raise ClusterError(
            f"No worker joined within {WORKER_WAIT_TIMEOUT_SECONDS} seconds. "
            f"Start some with 'dask worker'. {_RESUME_HINT}",
            code="no-workers",
        ) from None
    except (OSError, RuntimeError, AttributeError) as error:  # A closed client raises these.
        raise ClusterError(_DISCONNECTION_MESSAGE, code="scheduler-disconnected") from error


def _get_job_result(future: Future[bytes]) -> bytes:
    """Return a finished job's pickled result. Raise the job's own error, or a ClusterError."""
    try:
        return future.result()
    except distributed.KilledWorker as error:
        raise ClusterError(
            f"{error.allowed_failures + 1} workers died on the same job. See their logs; most "
            f"often they need more memory. {_RESUME_HINT}",
            code="workers-died",
        ) from None
    except CancelledError as error:
        raise ClusterError(_DISCONNECTION_MESSAGE, code="scheduler-disconnected") from error
    except ImportError as error:
        raise ClusterError(
            f"A worker lacks a library ({summarize_error(error)}). {_INSTALL_HINT}",
            code="worker-missing-library",
        ) from None


def _get_required_versions() -> _Versions:
    """Return the versions of Python, leakmeter and the loaded packages that affect results."""
    packages = (name for module, name in PACKAGE_NAMES_BY_MODULE.items() if module in sys.modules)
    return tuple((name, _get_version(name)) for name in ("Python", "leakmeter", *packages))


def _get_version(name: str) -> str | None:
    """Return a version without its build tag. Unlike `Client.get_versions`, import nothing."""
    if name == "Python":
        return ".".join(platform.python_version_tuple()[:2])
    packages = (*metadata.distributions(name=name), *metadata.distributions(name=f"{name}-cpu"))
    return packages[0].version.partition("+")[0] if packages else None


@cache
def _check_versions(client_versions: _Versions) -> None:
    """On a worker, raise ClusterError if a package has another version than on the client."""
    mismatches = [
        f"{name} {version} (here {client_version})"
        for name, client_version in client_versions
        # A package that the client has loaded may not be needed on the worker.
        if (version := _get_version(name)) not in (client_version, None)
    ]
    if mismatches:
        raise ClusterError(
            f"A worker on {platform.node()} has {', '.join(mismatches)}. {_INSTALL_HINT}",
            code="worker-version-mismatch",
        )
