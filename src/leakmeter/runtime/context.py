"""The context of one run: progress reporting, cached jobs and signal handling."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from leakmeter.errors import escape_control_characters
from leakmeter.runtime.cache import CACHE_DIRECTORY_NAME, OutputCache
from leakmeter.runtime.executors import Executor, ParallelBackend

MIN_ANNOUNCED_DURATION_SECONDS = 10
_DEFAULT_HANDLERS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


@dataclass(frozen=True)
class ProgressReporter:
    """Messages and progress bars on stderr. Bars appear only in a terminal or a notebook."""

    quiet: bool = False

    @cached_property
    def _console(self) -> Console:
        return Console(stderr=True, quiet=self.quiet, markup=False, highlight=False, emoji=False)

    def log_message(self, message: str) -> None:
        """Print `message` with its control characters escaped, unless `quiet` is set."""
        self._console.print(escape_control_characters(message), soft_wrap=True)

    @contextmanager
    def show_bar(self, title: str, step_count: int) -> Iterator[Callable[..., None]]:
        """Show a progress bar during the block, and yield its `advance(steps=1)` function."""
        with Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            disable=self.quiet or not (self._console.is_terminal or self._console.is_jupyter),
        ) as bar:
            task = bar.add_task(escape_control_characters(title), total=step_count)
            yield lambda steps=1: bar.advance(task, steps)


@dataclass(frozen=True)
class RunContext:
    """The resources of one command.

    Attributes:
        seed: The seed of every random choice.
        output_directory: The locked directory for the report and the caches, or None.
    """

    seed: int = 0
    output_directory: Path | None = None
    progress: ProgressReporter = field(default_factory=ProgressReporter)
    executor: Executor = field(default_factory=Executor)

    def open_cache(self, key: str, *, has_ttl: bool = False) -> OutputCache:
        """Return the cache of arrays under `key`. Without an output directory it stores nothing."""
        directory = self.output_directory and self.output_directory / CACHE_DIRECTORY_NAME
        return OutputCache(directory, key, has_ttl)

    def without_output(self) -> RunContext:
        """Return a context that writes no report and no cache."""
        return replace(self, output_directory=None)


@dataclass(frozen=True)
class ExceptionCapturingCall[Job, Result]:
    """A function that returns its exception instead of raising it, so that other jobs continue."""

    function: Callable[[Job], Result]

    def __call__(self, job: Job) -> Result | Exception:
        try:
            return self.function(job)
        except MemoryError:
            raise
        except Exception as error:  # Training may fail in any way on one subset or setting only.
            return error


@dataclass(frozen=True)
class CachedJobRunner:
    """Runs expensive jobs on an executor, reports progress, and caches each result."""

    executor: Executor = field(default_factory=Executor)
    cache: OutputCache = field(default_factory=OutputCache)
    progress: ProgressReporter = field(default_factory=ProgressReporter)

    def run[Job](
        self,
        title: str,
        compute: Callable[[Job], dict[str, np.ndarray] | Exception],
        jobs: Mapping[str, Job],
        backend: ParallelBackend,
    ) -> Iterator[tuple[str, dict[str, np.ndarray] | Exception]]:
        """Load the cached results of `jobs`, and compute the others.

        Args:
            title: The label of the progress bar and messages.
            compute: Returns a job's arrays, or an exception, which is not cached.
            jobs: The jobs by name. The name and the key of `cache` must determine the result.
            backend: How the jobs share one machine.

        Yields:
            Each job's name and result, in any order.
        """
        pending_jobs = {}
        for name, job in jobs.items():
            if (cached_outputs := self.cache.with_namespace(name).load(0)) is None:
                pending_jobs[name] = job
            else:
                yield name, cached_outputs
        if (cached_count := len(jobs) - len(pending_jobs)) and len(jobs) > 1:
            self.progress.log_message(
                f"{title}: reusing {cached_count} of {len(jobs)} from an earlier run."
            )
        if not pending_jobs:
            return
        start_time = time.monotonic()
        round_count = math.ceil(len(pending_jobs) / self.executor.get_concurrency(backend))
        with self.progress.show_bar(title, len(pending_jobs)) as advance:
            for index, (name, outputs) in enumerate(
                self.executor.map(compute, pending_jobs, backend)
            ):
                if not isinstance(outputs, Exception):
                    self.cache.with_namespace(name).save(0, outputs)
                advance()
                seconds_left = (time.monotonic() - start_time) * (round_count - 1)
                if index == 0 and seconds_left > MIN_ANNOUNCED_DURATION_SECONDS:
                    self.progress.log_message(
                        f"{title}: about {format_duration(seconds_left)} to go."
                    )
                yield name, outputs


class TerminationSignalError(SystemExit):
    """SIGINT or SIGTERM arrived. `code` is 128 plus the signal number, as a shell reports it."""


@contextmanager
def handle_termination_signals() -> Iterator[None]:
    """Raise TerminationSignalError on SIGINT or SIGTERM, unless the program has its own handler.

    SIGINT becomes KeyboardInterrupt only on leaving the block. Inside it, trainers such as
    scikit-learn's MLP would catch that and return a partly trained model, which would be audited.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    try:
        with ExitStack() as stack:
            for signal_number, default_handler in _DEFAULT_HANDLERS.items():
                if is_main_thread and signal.getsignal(signal_number) == default_handler:
                    stack.callback(
                        signal.signal, signal_number, signal.signal(signal_number, _raise_on_signal)
                    )
            yield
    except TerminationSignalError as error:
        if error.code == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None
        raise


def format_duration(seconds: float) -> str:
    """Return a rounded duration in seconds, minutes or hours."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


def _raise_on_signal(signal_number: int, _frame: object) -> NoReturn:
    raise TerminationSignalError(128 + signal_number)
