"""The on-disk cache of arrays that lets an interrupted run resume, and its eviction."""

import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from leakmeter.runtime.storage import PARTIAL_FILE_PATTERN, wrap_write_errors, write_atomically

CACHE_DIRECTORY_NAME = ".leakmeter-cache"
CACHE_TTL_SECONDS = 7 * 86_400
TEXT_CACHE_BATCH_SIZE = 128
_CHECKSUM_KEY = "leakmeter-seal"


@dataclass(frozen=True)
class OutputCache:
    """Numbered entries of arrays, in checksummed owner-only .npz files that hold no pickle.

    Attributes:
        directory: The directory of the entries. With None, nothing is stored.
        key: A digest of the model, the records and the settings.
        has_ttl: Whether entries expire `CACHE_TTL_SECONDS` after they were written. Set it if `key`
            can miss a change, as in a model behind a URL.
    """

    directory: Path | None = None
    key: str = ""
    has_ttl: bool = False

    def with_namespace(self, name: str) -> OutputCache:
        """Return a cache with separate entries in the same directory."""
        return replace(self, key=f"{self.key}-{name}")

    def load(self, index: int) -> dict[str, np.ndarray] | None:
        """Return entry `index`, or None if it is missing, expired or fails its checksum."""
        if (path := self._get_path(index)) is None:
            return None
        with suppress(Exception):  # A corrupt file can raise anything in zipfile or NumPy.
            if self.has_ttl and is_cache_entry_expired(path):
                return None
            with path.open("rb") as file:
                outputs = dict(np.load(file, allow_pickle=False))
            if outputs.pop(_CHECKSUM_KEY).item() == _compute_checksum(path, outputs):
                if not self.has_ttl:
                    path.touch()  # Eviction goes by mtime.
                return outputs
        return None

    def save(self, index: int, outputs: dict[str, np.ndarray]) -> None:
        """Write entry `index` atomically, or raise FileWriteError."""
        if path := self._get_path(index):
            with wrap_write_errors(path.parent):
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with write_atomically(path) as file:
                    np.savez(
                        file,
                        allow_pickle=False,
                        **outputs | {_CHECKSUM_KEY: _compute_checksum(path, outputs)},
                    )

    def get_or_compute(
        self, settings: object, compute: Callable[[], dict[str, np.ndarray]]
    ) -> dict[str, np.ndarray]:
        """Return the cached result of `compute()`, which `ascii(settings)` must determine."""
        cache = self.with_namespace(hashlib.sha256(ascii(settings).encode()).hexdigest()[:32])
        if (outputs := cache.load(0)) is None:
            cache.save(0, outputs := compute())
        return outputs

    def get_or_transform_texts(
        self,
        settings: object,
        texts: Sequence[str],
        transform: Callable[[Sequence[str]], list[str]],
    ) -> list[str]:
        """Return `transform(texts)`, computed and cached in batches.

        Args:
            settings: Its `ascii` form must determine the behavior of `transform`.
            texts: The input texts.
            transform: Returns an output text for each text of a batch.
        """

        def transform_batch(batch: Sequence[str]) -> list[str]:
            return self.get_or_compute(
                [settings, batch], lambda: {"texts": np.array(transform(batch))}
            )["texts"].tolist()

        return [
            text
            for start in range(0, len(texts), TEXT_CACHE_BATCH_SIZE)
            for text in transform_batch(texts[start : start + TEXT_CACHE_BATCH_SIZE])
        ]

    def clear(self) -> None:
        """Delete the entries of this cache and of its namespaces."""
        if self.directory is not None:
            delete_cache_entries(self.directory, lambda path: path.name.startswith(f"{self.key}-"))

    def _get_path(self, index: int) -> Path | None:
        filename = build_cache_filename(f"{self.key}-{index}", "npz")
        return self.directory and self.directory / filename


def build_cache_filename(stem: str, suffix: str) -> str:
    """Return a file name that contains its own checksum, which no user's file does by accident."""
    return f"{stem}.{hashlib.sha256(f'{stem}.{suffix}'.encode()).hexdigest()[:8]}.{suffix}"


def is_cache_entry_expired(path: Path, reference_time: float | None = None) -> bool:
    """Return whether the mtime is more than `CACHE_TTL_SECONDS` before `reference_time` or now."""
    return (reference_time or time.time()) - path.stat().st_mtime > CACHE_TTL_SECONDS


def delete_cache_entries(directory: Path, should_delete: Callable[[Path], object]) -> None:
    """Delete the cache files that `should_delete` selects, then `directory` if it is empty.

    Files whose names do not come from `build_cache_filename` are never deleted.
    """
    for path in directory.glob("*"):
        with suppress(OSError):
            if path.name.isascii() and _is_cache_filename(path.name) and should_delete(path):
                path.unlink()
    with suppress(OSError):
        directory.rmdir()


def _is_cache_filename(name: str) -> bool:
    if match := PARTIAL_FILE_PATTERN.fullmatch(name):
        name = match["name"]
    parts = name.rsplit(".", 2)
    return len(parts) == 3 and build_cache_filename(parts[0], parts[2]) == name


def _compute_checksum(path: Path, outputs: dict[str, np.ndarray]) -> str:
    """Hash the file name as well as the arrays, so that one entry cannot replace another."""
    digest = hashlib.sha256(path.name.encode())
    for name, values in outputs.items():
        array = np.asarray(values)
        digest.update(ascii([name, array.dtype.str, array.shape]).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
