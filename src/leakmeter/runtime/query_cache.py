"""The cache and the budget through which a model is queried."""

import hashlib
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from leakmeter.errors import BudgetExhaustedError
from leakmeter.runtime import cache
from leakmeter.runtime.context import ProgressReporter
from leakmeter.runtime.storage import open_owner_only, wrap_write_errors

LOG_FORMAT_VERSION = 2
"""Part of every log's key. Increment it when an entry's fields change, so old logs are ignored."""


class QueryBudget:
    """A thread-safe limit on a number of queries, requests or rows.

    Attributes:
        limit: The maximum count that this process may spend.
        used: The count spent, plus the count replayed from an interrupted run. A resumed run
            therefore plans as the original did, although `spend` does not charge for replays.
    """

    def __init__(self, limit: int, unit: str = "queries") -> None:
        self.limit = limit
        self.used = self._spent = 0
        self._unit = unit
        self._lock = threading.Lock()

    @property
    def remaining(self) -> int:
        """The count that is left to plan with."""
        return self.limit - self.used

    def require(self, count: int) -> None:
        """Raise `BudgetExhaustedError` if spending `count` would exceed `limit`."""
        if self._spent + count > self.limit:
            raise BudgetExhaustedError(
                f"The budget of {self.limit:,} {self._unit} is spent. Raise --budget."
            )

    def spend(self, count: int = 1) -> None:
        """Add `count` to `used`, or raise `BudgetExhaustedError` if it does not fit."""
        with self._lock:
            self.require(count)
            self._spent += count
            self.used += count

    def record_replay(self) -> None:
        """Count a query that was answered from an interrupted run's log."""
        with self._lock:
            self.used += 1


class ResponseLog:
    """An append-only file of JSON lines, each preceded by its checksum.

    A change to the system behind a URL is undetectable in general, so the file serves only to
    resume a run: it is deleted when the run ends, and ignored after `CACHE_TTL_SECONDS`.

    Args:
        output_directory: The directory that holds the cache. If None, nothing is stored.
        key: Identifies the queried system. If None, nothing is stored.
    """

    def __init__(self, output_directory: Path | None = None, key: str | None = None) -> None:
        self._digest = hashlib.sha256(ascii([LOG_FORMAT_VERSION, key]).encode()).hexdigest()
        self._lock = threading.Lock()
        self._path: Path | None = None
        if output_directory is not None and key is not None:
            filename = cache.build_cache_filename(f"answers-{self._digest[:32]}", "jsonl")
            self._path = output_directory / cache.CACHE_DIRECTORY_NAME / filename

    def read_entries(self) -> Iterator[dict[str, Any]]:
        """Yield the entries whose checksum is valid. A corrupt line loses only its own entry."""
        if self._path is None or not self._path.exists():
            return
        if self._path.is_symlink() or cache.is_cache_entry_expired(self._path):
            self.discard()
            return
        for line in self._path.read_bytes().splitlines():
            checksum, _, content = line.partition(b" ")
            if checksum == self._compute_checksum(content):
                yield json.loads(content)

    def append(self, entry: dict[str, object]) -> None:
        """Write `entry` to the file, which only its owner can read."""
        if self._path is not None:
            content = json.dumps(entry, default=str).encode()
            with self._lock, wrap_write_errors(self._path.parent):
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with open(self._path, "ab", opener=open_owner_only) as file:
                    # The leading newline terminates a line that a killed process left incomplete.
                    file.write(b"\n%s %s" % (self._compute_checksum(content), content))

    def discard(self) -> None:
        """Delete the file."""
        if self._path is not None:
            cache.delete_cache_entries(self._path.parent, lambda path: path == self._path)

    def _compute_checksum(self, content: bytes) -> bytes:
        return hashlib.sha256(self._digest.encode() + content).hexdigest()[:16].encode()


class QueryCache[Key: (int, str), Response]:
    """Responses by key, in memory and in a log from which an interrupted run resumes.

    Responses arrive in batches. A batch is any JSON-serializable value, and is one log entry.

    Args:
        log: The log to resume from and to append to. By default, nothing is stored on disk.
        decode_batch: Returns a batch's responses. By default, a batch is the list of them.

    Attributes:
        resumed_responses: The responses that were read from the log, in its order.
    """

    def __init__(
        self,
        log: ResponseLog | None = None,
        decode_batch: Callable[[Any], Sequence[Response]] = list,
    ) -> None:
        self.log = log or ResponseLog()
        self._decode_batch = decode_batch
        self.resumed_responses: dict[Key, Response] = {
            key: response
            for entry in self.log.read_entries()
            for key, response in zip(entry["keys"], decode_batch(entry["batch"]), strict=True)
        }
        self._responses: dict[Key, Response] = dict(self.resumed_responses)
        self._is_verified = False

    def get_or_compute(
        self, keys: Sequence[Key], compute_batch: Callable[[list[int]], object]
    ) -> list[Response]:
        """Return the response for each of `keys`, computing each missing key once.

        Args:
            keys: The keys to look up. They may repeat.
            compute_batch: Takes the indices in `keys` of the missing keys, and returns a batch for
                a non-empty prefix of them. It is called until no key is missing. If it raises,
                the earlier batches stay cached.
        """
        responses = self._responses
        missing_indices = list(
            {key: index for index, key in enumerate(keys) if key not in responses}.values()
        )
        while missing_indices:
            batch = compute_batch(missing_indices)
            batch_responses = self._decode_batch(batch)
            batch_keys = [keys[index] for index in missing_indices[: len(batch_responses)]]
            self.log_batch(batch_keys, batch)
            responses.update(zip(batch_keys, batch_responses, strict=True))
            missing_indices = missing_indices[len(batch_keys) :]
        return [responses[key] for key in keys]

    def log_batch(self, keys: Sequence[Key], batch: object) -> None:
        """Append the `batch` for `keys` to the log, without holding it in memory. Thread-safe."""
        self.log.append({"keys": keys, "batch": batch})

    def verify_resumed_responses(
        self,
        keys: Sequence[Key],
        sample_size: int,
        is_reproduced: Callable[[list[int]], bool],
        progress: ProgressReporter,
    ) -> None:
        """Clear the cache unless the model reproduces a sample of the resumed responses.

        Only the first call whose `keys` include a resumed response has an effect.

        Args:
            keys: The keys whose queries the caller can repeat.
            sample_size: The maximum number of queries to repeat. They are evenly spaced.
            is_reproduced: Takes indices in `keys`, repeats those queries, and returns whether all
                responses match the resumed ones.
            progress: Receives a message with the outcome.
        """
        indices = [index for index, key in enumerate(keys) if key in self.resumed_responses]
        if self._is_verified or not indices:
            return
        positions = np.unique(np.linspace(0, len(indices) - 1, sample_size, dtype=int))
        if is_reproduced([indices[position] for position in positions]):
            progress.log_message(
                f"Reusing {len(self._responses):,} answers from an interrupted run."
            )
        else:
            progress.log_message(
                "The model did not reproduce an interrupted run's answers, so they are discarded."
            )
            self.clear()
        self._is_verified = True

    def clear(self) -> None:
        """Remove all responses from memory, and delete the log."""
        self._responses.clear()
        self.resumed_responses.clear()
        self.log.discard()
