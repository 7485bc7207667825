"""File types, size limits and text decoding.

Each limit is checked before the work it guards.
"""

import codecs
import json
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow.parquet

from leakmeter.errors import InputError, escape_control_characters, wrap_errors

MAX_FILE_BYTES = 16 * 2**30
MAX_WORKBOOK_BYTES = 2 * 2**30
MAX_SHEET_CELLS = 50_000_000
MAX_SETTINGS_BYTES = 2**20
MAX_RECORDS = 20_000_000
MAX_TEXTS = 2_000_000
MAX_COLUMNS = 50_000
MAX_CELLS = 2_000_000_000
MAX_TEXT_CHARACTERS = 2_000_000
MAX_LINE_CHARACTERS = 20_000_000
MAX_NESTING_DEPTH = 100
SUBSAMPLE_ADVICE = "Use a random sample of the records."
DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".data", ".test")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = DELIMITED_SUFFIXES + WORKBOOK_SUFFIXES + JSON_SUFFIXES + PARQUET_SUFFIXES
_ARCHIVE_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".tgz", ".7z")
_MISMATCH_ERROR_CODES = (
    "unknown-categories",
    "unknown-labels",
    "missing-column",
    "missing-feature-column",
    "non-numeric-value",
)
_MIN_DETECTION_CONFIDENCE = 0.05
_LATIN_CODE_PAGES = ("cp1250", "cp1252", "cp1254", "cp1257", "cp1258")
# A word that starts with four non-ASCII bytes.
_NON_LATIN_WORD = re.compile(rb"(?<![A-Za-z\x80-\xff])[\x80-\xff]{4}")


@dataclass
class TextDecoder:
    """Chooses the encoding of each file of one input, and records those that are not Unicode.

    Attributes:
        encoding: The value of --encoding, or None to detect each file's encoding.
        legacy_encodings: The non-Unicode encodings chosen so far for files that are not ASCII.
        is_guessed: Whether a file's encoding is a Latin code page that the user did not name.
    """

    encoding: str | None = None
    legacy_encodings: set[str] = field(default_factory=set)
    is_guessed: bool = False

    def __post_init__(self) -> None:
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except LookupError:
            raise InputError(
                f"--encoding must name a text codec, such as cp1252, got {self.encoding!r}.",
                code="unknown-encoding",
            ) from None

    def resolve_encoding(self, path: Path) -> str:
        """Return the name of a codec that decodes all of `path`."""
        encoding = codecs.lookup(self.encoding or _detect_encoding(path)).name
        if not _is_decodable(path, encoding):
            raise InputError(
                f"it has bytes that are not valid in {encoding}. Set --encoding to the file's "
                "encoding, or save it as UTF-8.",
                code="undecodable-file",
            )
        if not encoding.startswith("utf") and not _is_decodable(path, "ascii"):
            self.legacy_encodings.add(encoding)
            # For Latin script, chardet's confidence reflects the ASCII words and not the rest.
            self.is_guessed |= not self.encoding and (
                encoding in _LATIN_CODE_PAGES or not _NON_LATIN_WORD.search(path.read_bytes())
            )
        return "utf-8-sig" if encoding == "utf-8" else encoding

    def get_warnings(self, role: str) -> list[str]:
        """Return a warning for the input `role` if a file was not decoded as Unicode."""
        if not self.legacy_encodings:
            return []
        return [
            f"The {role} were decoded as {', '.join(sorted(self.legacy_encodings))}, which is not "
            "Unicode. If training used another encoding, set --encoding, or save the data as UTF-8."
        ]

    @contextmanager
    def explain_mismatches(self) -> Iterator[None]:
        """Add the encoding warning to an InputError that wrongly decoded letters can cause."""
        try:
            yield
        except InputError as error:
            if not self.legacy_encodings or error.code not in _MISMATCH_ERROR_CODES:
                raise
            message = " ".join([str(error), *self.get_warnings("records")])
            raise InputError(message, code=error.code) from error.__cause__


def validate_file_size(
    path: Path, max_bytes: int | None = None, advice: str = SUBSAMPLE_ADVICE
) -> None:
    """Reject a file larger than `max_bytes`, which defaults to `MAX_FILE_BYTES`."""
    _validate_byte_count(path.stat().st_size, max_bytes, f"{path.name} is", advice)


def validate_uncompressed_size(
    path: Path, max_bytes: int | None = None, advice: str = SUBSAMPLE_ADVICE
) -> None:
    """Reject a zip archive (a workbook or npz file) whose members total over `max_bytes`."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            byte_count = sum(member.file_size for member in archive.infolist())
        _validate_byte_count(byte_count, max_bytes, f"{path.name} unpacks to", advice)


def validate_parquet_size(path: Path, max_row_count: int) -> None:
    """Reject a Parquet file whose metadata declares too many rows, columns or bytes."""
    metadata = pyarrow.parquet.read_metadata(path)
    validate_table_shape(metadata.num_rows, metadata.num_columns, max_row_count)
    byte_count = sum(
        metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)
    )
    _validate_byte_count(byte_count, None, f"{path.name} unpacks to", SUBSAMPLE_ADVICE)


def validate_table_shape(
    row_count: int, column_count: int = 1, max_row_count: int | None = None
) -> None:
    """Reject too many rows, columns or cells. `max_row_count` defaults to `MAX_RECORDS`."""
    if row_count > (max_row_count := max_row_count or MAX_RECORDS):
        raise InputError(
            f"there are over {max_row_count:,} records. {SUBSAMPLE_ADVICE}", code="too-many-records"
        )
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"there are over {MAX_COLUMNS:,} columns. Save the features as an array, in .npz.",
            code="too-many-columns",
        )
    if row_count * column_count > MAX_CELLS:
        raise InputError(
            f"there are over {MAX_CELLS:,} cells. {SUBSAMPLE_ADVICE}", code="too-many-cells"
        )


def validate_text_length(character_count: int) -> None:
    """Reject a text longer than `MAX_TEXT_CHARACTERS`."""
    if character_count > MAX_TEXT_CHARACTERS:
        raise InputError(
            f"a text has over {MAX_TEXT_CHARACTERS:,} characters. Split it as training did.",
            code="text-too-long",
        )


def exceeds_nesting_depth(value: object) -> bool:
    """Return whether `value` nests lists and dicts deeper than `MAX_NESTING_DEPTH`."""
    values = [value]
    for _ in range(MAX_NESTING_DEPTH + 1):
        containers = [item for item in values if isinstance(item, list | dict)]
        if not containers:
            return False
        values = [
            item
            for container in containers
            for item in (container.values() if isinstance(container, dict) else container)
        ]
    return True


def get_source_path(source: object) -> Path | None:
    """Return the path that `source` names, or None for records in memory."""
    return Path(source).expanduser() if isinstance(source, str | os.PathLike) else None


def format_source_location(role: str, source: object) -> str:
    """Return the prefix for error messages about the input `source`."""
    return f"The {role} in {source}" if get_source_path(source) else f"The {role}"


def get_source_name(source: object) -> str:
    """Return the name of the input `source` in reports."""
    return (
        escape_control_characters(path.name) if (path := get_source_path(source)) else "in memory"
    )


@contextmanager
def guard_file_read(path: Path) -> Iterator[str]:
    """Validate `path`, yield its lower-case suffix, and convert read errors to InputError."""
    if not path.is_file():
        problem = (
            "it is a directory or a stream, not a file"
            if path.exists()
            else "there is no such file"
        )
        raise InputError(f"{problem}. Check the path.", code="file-not-found")
    if (suffix := path.suffix.lower()) in _ARCHIVE_SUFFIXES:
        raise InputError("it is compressed. Unpack it first.", code="compressed-file")
    validate_file_size(path)
    try:
        with wrap_errors(
            f"it cannot be read as {suffix}",
            "Check that the file is complete and has that format.",
            code="unreadable-file",
        ):
            yield suffix
    except MemoryError:
        raise InputError(
            f"it does not fit in memory. {SUBSAMPLE_ADVICE}", code="out-of-memory"
        ) from None


def read_unicode_file(path: Path) -> str:
    """Return the content of a JSON or TOML file: UTF-8, or UTF-16 as PowerShell writes it."""
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise InputError(
            f"{path.name} is not valid UTF-8, which JSON and TOML require. Save it as UTF-8.",
            code="not-utf-8",
        ) from None


def read_settings_file(path: Path) -> str:
    """Return the content of a JSON or TOML file of at most `MAX_SETTINGS_BYTES`."""
    validate_file_size(path := path.expanduser(), MAX_SETTINGS_BYTES, "Check the path.")
    return read_unicode_file(path)


def iter_file_lines(path: Path, encoding: str) -> Iterator[str]:
    """Yield the lines of `path`, and reject one longer than `MAX_LINE_CHARACTERS`."""
    with path.open(encoding=encoding) as file:
        lines = iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), "")
        for line_number, line in enumerate(lines, start=1):
            if len(line) - line.endswith("\n") > MAX_LINE_CHARACTERS:
                raise InputError(
                    f"line {line_number:,} has over {MAX_LINE_CHARACTERS:,} characters. Write each "
                    "record on a line of its own.",
                    code="line-too-long",
                )
            yield line.removeprefix("\ufeff")  # Concatenated files have several BOMs.


def _detect_encoding(path: Path) -> str:
    """Return the likeliest encoding of `path`."""
    content = path.read_bytes()
    if b"\0" not in content and _is_decodable(path, "utf-8"):  # NUL bytes suggest UTF-16.
        return "utf-8"
    import chardet

    detection = chardet.detect(
        content,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=len(content) + 1,
        prefer_superset=True,
    )
    if detection["encoding"] is None and b"\0" in content:
        raise InputError(
            "it is not plain text. Remove it, or save the text that was taken from it.",
            code="not-plain-text",
        )
    # A table has too few words to tell the Latin code pages apart.
    if detection["confidence"] < _MIN_DETECTION_CONFIDENCE and not _NON_LATIN_WORD.search(content):
        return "cp1252"
    return detection["encoding"] or "utf-8"


def _is_decodable(path: Path, encoding: str) -> bool:
    try:
        with path.open(encoding=encoding) as file:
            while file.read(2**20):
                pass
    except UnicodeError:
        return False
    return True


def _validate_byte_count(
    byte_count: int, max_bytes: int | None, description: str, advice: str
) -> None:
    if byte_count > (max_bytes := max_bytes or MAX_FILE_BYTES):
        limit = f"{max_bytes / 2**30:g} GiB" if max_bytes >= 2**30 else f"{max_bytes / 2**20:g} MiB"
        raise InputError(f"{description} over {limit}. {advice}", code="file-too-large")


def iter_strings(value: object) -> Iterator[str]:
    """Yield the non-blank strings in a JSON `value`, at any depth."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_strings(item)
    elif isinstance(value, str) and value.strip():
        yield value
