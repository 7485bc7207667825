"""Locking an output directory, and replacing its report without overwriting any other file."""

import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from pydantic import BaseModel

from leakmeter.errors import InputError
from leakmeter.runtime import cache, storage
from leakmeter.runtime.context import ProgressReporter
from leakmeter.runtime.plugins import RESULT_CLASSES, load_result_class

REPORT_HTML_FILENAME = "report.html"
REPORT_JSON_FILENAME = "report.json"
REPORT_MANIFEST_FILENAME = ".leakmeter-files"
DEFENDED_MODEL_STEM = "defended"
_SIGNATURE_BYTE_COUNT = 200


@dataclass(frozen=True)
class ReportFile:
    """A file or directory that a report may have.

    Attributes:
        name: Its name in the output directory.
        signature: A regular expression for its first bytes, which tells an edited report file from
            a user's file of the same name. Without one, only its digest identifies it.
        attribute: The attribute of `Report` that holds its content.
        write: Writes that attribute's value to a binary file.
        read: Reads that value from a path.
        is_required: Whether a report cannot be loaded without it.
    """

    name: str
    signature: bytes | None = None
    attribute: str = ""
    write: Callable[[Any, IO[bytes]], object] | None = None
    read: Callable[[Path], object] | None = None
    is_required: bool = False


class _Manifest(BaseModel):
    """The kind of report in a directory, and the digests of its files as they were written."""

    kind: str = ""
    digests: dict[str, str] = {}

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Return the manifest in `directory`, or an empty one if it is missing or invalid."""
        with suppress(OSError, ValueError):
            return cls.model_validate_json((directory / REPORT_MANIFEST_FILENAME).read_bytes())
        return cls()

    def list_replaced_files(self, directory: Path, kind: str) -> list[str]:
        """Return the existing report's files, edited or not, that a report of `kind` replaces."""
        files = _get_report_files(kind)
        if self.digests.keys() - files.keys():
            # The report is of another kind. A name that no kind declares is never trusted.
            other_files = _get_report_files(*RESULT_CLASSES)
            files |= {name: file for name, file in other_files.items() if name in self.digests}
        return [name for name, file in files.items() if self._owns_file(directory / name, file)]

    def _owns_file(self, path: Path, report_file: ReportFile) -> bool:
        if path.is_symlink() or not path.exists():
            return False
        if path.is_file() and report_file.signature:
            with path.open("rb") as file:
                if re.match(report_file.signature, file.read(_SIGNATURE_BYTE_COUNT), re.DOTALL):
                    return True
        return path.name in self.digests and storage.hash_path(path) == self.digests[path.name]


@contextmanager
def open_output_directory(
    directory: Path, kind: str, inputs: Iterable[str | os.PathLike[str]]
) -> Iterator[None]:
    """Lock `directory` for a run, and evict expired cache entries if the run succeeds.

    Args:
        directory: The output directory.
        kind: The kind of report that the run writes.
        inputs: The run's string and path arguments. Files among them must not be overwritten.

    Raises:
        InputError: If the report would overwrite an input, or a file that leakmeter did not write.
    """
    # Unlike pathlib, os.path accepts any string, including one that is too long for a path.
    names = map(os.path.expanduser, inputs)
    input_paths = [Path(name) for name in names if os.path.exists(name)]  # noqa: PTH110
    with _reserve_directory(directory, kind, input_paths):
        start_time = time.time()
        cache_directory = directory / cache.CACHE_DIRECTORY_NAME
        # The lock is held, so any partial file is from a killed run.
        cache.delete_cache_entries(
            cache_directory, lambda path: storage.PARTIAL_FILE_PATTERN.fullmatch(path.name)
        )
        yield
        # Only at the end is it known which entries this run used.
        cache.delete_cache_entries(
            cache_directory, lambda path: cache.is_cache_entry_expired(path, start_time)
        )


@contextmanager
def replace_report_files(
    directory: Path, kind: str, retained_digests: Collection[str] = ()
) -> Iterator[Path]:
    """Yield a staging directory whose files then replace the existing report in one transaction.

    The existing report is moved to a subdirectory, and not deleted, if it was edited or has a file
    that the new one lacks.

    Args:
        directory: The output directory.
        kind: The kind of the new report.
        retained_digests: The digests of existing files that also belong to the new report.

    Raises:
        InputError: If the report would overwrite a file that leakmeter did not write.
    """
    with _reserve_directory(directory, kind), storage.wrap_write_errors(directory):
        yield (staging_directory := storage.begin_transaction(directory))
        old_manifest = _Manifest.read(directory)
        old_names = old_manifest.list_replaced_files(directory, kind)
        old_digests = old_manifest.digests
        retained = {
            name: old_digests[name]
            for name in old_names
            if old_digests.get(name) in retained_digests
        }
        new_digests = {
            path.name: storage.hash_path(path) for path in sorted(staging_directory.iterdir())
        }
        with storage.write_atomically(
            staging_directory / REPORT_MANIFEST_FILENAME, private=False
        ) as file:
            manifest = _Manifest(kind=kind, digests=retained | new_digests)
            file.write(manifest.model_dump_json().encode())
        # Old files are deleted only if each has a digest here and still matches it.
        is_same_kind = old_manifest.kind == kind
        outgoing_digests = {
            name: old_digests.get(name) if is_same_kind and name in new_digests else None
            for name in old_names
            if name not in retained
        }
        if (manifest_path := directory / REPORT_MANIFEST_FILENAME).exists():
            outgoing_digests[REPORT_MANIFEST_FILENAME] = storage.hash_path(manifest_path)
        incoming_names = [
            REPORT_MANIFEST_FILENAME,
            *(name for name in reversed(_get_report_files(kind)) if name in new_digests),
        ]
        if backup := storage.commit_transaction(directory, incoming_names, outgoing_digests):
            ProgressReporter().log_message(f"The earlier report was moved to {backup}.")


def recover_report_directory(directory: Path) -> None:
    """Complete a replacement that was committed before its process was killed."""
    if (directory / storage.COMMITTED_DIRECTORY_NAME).exists():
        with storage.lock_directory(directory):
            storage.recover_transaction(directory)


def _get_report_files(*kinds: str) -> dict[str, ReportFile]:
    """Return the files that reports of `kinds` may have, by name and in order of removal."""
    # report.html is removed first and added last, so it only ever exists in a complete report.
    files = (
        ReportFile(REPORT_HTML_FILENAME, b"<!doctype html>\r?\n<!-- leakmeter report -->"),
        ReportFile(REPORT_JSON_FILENAME, rb'\{\s*"schema_version"'),
        *(file for kind in kinds for file in load_result_class(kind).extra_files),
    )
    return {file.name: file for file in files}


@contextmanager
def _reserve_directory(
    directory: Path, kind: str, input_paths: Iterable[Path] = ()
) -> Iterator[None]:
    """Lock `directory`. The outermost call checks that a report of `kind` can be written there."""
    is_nested = storage.is_directory_locked(directory)
    with storage.lock_directory(directory):
        if not is_nested:
            with storage.wrap_write_errors(directory):
                _reject_overwrites(directory, kind, {path.resolve() for path in input_paths})
        yield


def _reject_overwrites(directory: Path, kind: str, input_paths: set[Path]) -> None:
    replaced_names = _Manifest.read(directory).list_replaced_files(directory, kind)
    for name in _get_report_files(kind):
        if name not in replaced_names and os.path.lexists(directory / name):
            raise InputError(
                f"{directory / name} is not as leakmeter wrote it, and would be overwritten. "
                "Move it, or choose another directory with --out.",
                code="output-overwrites-file",
            )
    for name in replaced_names:
        if (directory / name).resolve() in input_paths:
            raise InputError(
                f"{directory / name} is an input of this run, and its report would be "
                "overwritten. Choose another directory with --out.",
                code="output-overwrites-input",
            )
