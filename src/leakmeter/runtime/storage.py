"""Crash-safe file operations: atomic writes, multi-file transactions and directory locks.

A transaction writes its files to a staging directory, and one rename commits it. All old files
are then moved out before any new file is moved in. If the process is killed, the next one to lock
the directory completes the transaction.
"""

import errno
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from itertools import count
from pathlib import Path
from typing import IO

import filelock

from leakmeter.errors import InputError

PARTIAL_FILE_PATTERN = re.compile(r"\.(?P<name>.+)\.[0-9a-f]{12}\.partial")
"""The name of the temporary file that remains if `write_atomically` is killed."""
LOCK_FILE_NAME = ".leakmeter-lock"
STAGING_DIRECTORY_NAME = ".leakmeter-draft"
COMMITTED_DIRECTORY_NAME = ".leakmeter-ready"
BACKUP_DIRECTORY_NAME = "earlier"
_NEW_DIRECTORY_NAME, _OLD_DIRECTORY_NAME = "new", "old"
_JOURNAL_FILE_NAME = "plan.json"

_locked_directories: ContextVar[frozenset[Path]] = ContextVar("locked", default=frozenset())


class FileWriteError(InputError, OSError):
    """A write failed. This ends the run, since it is not the fault of the running attack."""


@contextmanager
def wrap_write_errors(directory: Path) -> Iterator[None]:
    """Convert an OSError in the block to a FileWriteError that names `directory` and a remedy."""
    try:
        yield
    except FileWriteError:
        raise
    except OSError as error:
        problem = f"Files cannot be written to {directory} ({error.strerror or error})."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise FileWriteError(
                f"{problem} Free disk space and run the command again: finished work is kept.",
                code="disk-full",
            ) from error
        raise FileWriteError(
            f"{problem} Choose another directory.", code="directory-not-writable"
        ) from error


def open_owner_only(path: str, flags: int) -> int:
    """Open `path`, creating it with mode 0o600. This is an `opener` for the built-in `open`."""
    return os.open(path, flags, 0o600)


@contextmanager
def write_atomically(path: Path, *, private: bool = True) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` if the block succeeds.

    Args:
        path: The destination.
        private: Whether only the owner may read the file.
    """
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(6)}.partial")
    try:
        with open(temporary_path, "xb", opener=open_owner_only if private else None) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def hash_file(path: Path) -> str:
    """Return the SHA-256 of a file, as `sha256sum` prints it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_path(path: Path) -> str:
    """Return the SHA-256 of a file or a directory tree. Symbolic links are not followed."""
    if path.is_symlink():
        return hashlib.sha256(os.fsencode(path.readlink())).hexdigest()
    if not path.is_dir():
        return hash_file(path)
    entries = [(child.name, hash_path(child)) for child in sorted(path.iterdir())]
    return hashlib.sha256(ascii(entries).encode()).hexdigest()


def begin_transaction(directory: Path) -> Path:
    """Return an empty directory for the new files. The caller must hold `directory`'s lock."""
    (staging_directory := directory / STAGING_DIRECTORY_NAME).mkdir(mode=0o700)
    (staging_directory / _OLD_DIRECTORY_NAME).mkdir()
    (staging_directory / _NEW_DIRECTORY_NAME).mkdir()
    return staging_directory / _NEW_DIRECTORY_NAME


def commit_transaction(
    directory: Path, new_names: Sequence[str], old_digests: Mapping[str, str | None]
) -> Path | None:
    """Replace the old files in `directory` with the staged files.

    The old files are deleted only if each matches its digest. Otherwise they all go to a backup
    subdirectory, as does any other file that has the name of a staged one.

    Args:
        directory: The directory that was passed to `begin_transaction`.
        new_names: The staged files, in the order in which they are moved in.
        old_digests: The expected `hash_path` of each old file, in the order of moving out.

    Returns:
        The backup subdirectory, if one was created.
    """
    with write_atomically(directory / STAGING_DIRECTORY_NAME / _JOURNAL_FILE_NAME) as file:
        file.write(json.dumps([new_names, old_digests]).encode())
    (directory / STAGING_DIRECTORY_NAME).rename(directory / COMMITTED_DIRECTORY_NAME)
    return recover_transaction(directory)


def recover_transaction(directory: Path) -> Path | None:
    """Complete a committed transaction or discard an uncommitted one. Return any backup made."""
    backup_directory = None
    if (directory / COMMITTED_DIRECTORY_NAME).exists():
        backup_directory = _apply_transaction(directory, directory / COMMITTED_DIRECTORY_NAME)
        (directory / COMMITTED_DIRECTORY_NAME).rename(directory / STAGING_DIRECTORY_NAME)
    if (directory / STAGING_DIRECTORY_NAME).exists():
        shutil.rmtree(directory / STAGING_DIRECTORY_NAME)
    return backup_directory


def is_directory_locked(directory: Path) -> bool:
    """Return whether the caller is inside `lock_directory(directory)`."""
    return directory.resolve() in _locked_directories.get()


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`, and recover any interrupted transaction in it.

    The lock is reentrant, and is released if the process is killed. Directories that were created
    here are removed on exit if they are empty.

    Raises:
        InputError: If another run holds the lock, or the directory is not writable.
    """
    if is_directory_locked(directory):
        yield
        return
    with ExitStack() as stack:
        with wrap_write_errors(directory):
            resolved = directory.resolve()  # The user's code may change the working directory.
            for path in (*reversed(resolved.parents), resolved):
                if not path.exists():
                    path.mkdir(exist_ok=True)
                    stack.callback(_call_ignoring_os_errors, path.rmdir)
            try:
                stack.enter_context(filelock.FileLock(resolved / LOCK_FILE_NAME, blocking=False))
            except filelock.Timeout:
                raise InputError(
                    f"Another run is writing to {directory}. Wait for it, or choose another --out.",
                    code="directory-locked",
                ) from None
            # A run that opened the lock file meanwhile sees that it is unlinked, and is refused.
            stack.callback(_call_ignoring_os_errors, (resolved / LOCK_FILE_NAME).unlink)
            recover_transaction(resolved)
        stack.callback(_call_ignoring_os_errors, lambda: recover_transaction(resolved))
        stack.callback(
            _locked_directories.reset,
            _locked_directories.set(_locked_directories.get() | {resolved}),
        )
        yield


def _apply_transaction(directory: Path, committed_directory: Path) -> Path | None:
    """Move the old files out and the new ones in. It can be killed at any point and run again."""
    new_names, old_digests = json.loads((committed_directory / _JOURNAL_FILE_NAME).read_bytes())
    new_directory = committed_directory / _NEW_DIRECTORY_NAME
    old_directory = committed_directory / _OLD_DIRECTORY_NAME
    pending_names = [name for name in new_names if (new_directory / name).exists()]
    for name in dict.fromkeys([*old_digests, *pending_names]):
        if (name in pending_names or name not in new_names) and os.path.lexists(directory / name):
            (directory / name).rename(_find_unused_path(old_directory / name))
    for name in pending_names:
        (new_directory / name).rename(directory / name)
    if old_directory.exists() and any(
        hash_path(path) != old_digests.get(path.name) for path in old_directory.iterdir()
    ):
        return old_directory.rename(_find_unused_path(directory / BACKUP_DIRECTORY_NAME))
    return None


def _find_unused_path(path: Path) -> Path:
    candidates = (path.with_name(f"{path.name}-{n}") if n > 1 else path for n in count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def _call_ignoring_os_errors(function: Callable[[], object]) -> None:
    with suppress(OSError):
        function()
