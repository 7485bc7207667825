"""Reading files, directories and lists into raw entries, with every text unchanged."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet

from leakmeter.data import files
from leakmeter.data.json_records import read_json_records
from leakmeter.data.tables.reader import DelimitedFile, read_sheet
from leakmeter.errors import InputError, prefix_errors

RawEntry = dict[str, Any]

PLAIN_TEXT_SUFFIXES = (".txt", ".text", ".raw", ".tokens", "")
DELIMITED_TEXT_SUFFIXES = (".csv", ".tsv", ".tab")
TEXT_TABLE_SUFFIXES = (
    DELIMITED_TEXT_SUFFIXES + files.JSON_SUFFIXES + files.PARQUET_SUFFIXES + files.WORKBOOK_SUFFIXES
)
_BINARY_DOCUMENT_SUFFIXES = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".ppt", ".pptx", ".epub")
_AUXILIARY_FILE_NAME = re.compile(r"(?i)_|(readme|licen[cs]e|notice)\b")
_SYSTEM_FILE_NAME = re.compile(r"(?i)\.|~\$|(thumbs\.db|desktop\.ini|__macosx)$")


def read_entries(
    source: object, expected_names: Sequence[str], decoder: files.TextDecoder
) -> list[RawEntry]:
    """Return a dict for each record of `source`. `expected_names` identify a header row."""
    if path := files.get_source_path(source):
        read_path = _read_directory if path.is_dir() else _read_file
        source = read_path(path, expected_names, decoder)
    elif isinstance(source, pd.DataFrame):
        source = _frame_to_entries(source)
    elif isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise InputError(
            f"expected a path, or a list of strings or dictionaries, not {type(source).__name__}.",
            code="unsupported-input-type",
        )
    entries = [_to_entry(value) for value in _collect_within_limit(source)]
    if not entries:
        raise InputError("there are no texts.", code="no-records")
    files.validate_table_shape(len(entries), len(set().union(*entries)))
    return entries


def _collect_within_limit[Value](values: Iterable[Value]) -> list[Value]:
    values = list(islice(values, files.MAX_TEXTS + 1))
    files.validate_table_shape(len(values), 1, files.MAX_TEXTS)
    return values


def _to_entry(value: object) -> RawEntry:
    if isinstance(value, Mapping):
        return {str(name): cell for name, cell in value.items()}
    return {"messages" if isinstance(value, list) else "text": value}


def _frame_to_entries(frame: pd.DataFrame) -> list[RawEntry]:
    frame = frame.dropna(how="all").astype(object)
    return frame.where(frame.notna(), None).to_dict("records")


def _read_directory(
    directory: Path, expected_names: Sequence[str], decoder: files.TextDecoder
) -> Iterable[object]:
    """Yield each file as one text, or the rows of all files if they are shards of a table."""
    paths = sorted(
        _collect_within_limit(
            path
            for path in directory.rglob("*")
            if path.is_file()
            and not any(map(_SYSTEM_FILE_NAME.match, path.relative_to(directory).parts))
        )
    )
    table_paths = [path for path in paths if path.suffix.lower() in TEXT_TABLE_SUFFIXES]
    other_paths = [
        path
        for path in paths
        if path.suffix.lower() not in TEXT_TABLE_SUFFIXES
        and not _AUXILIARY_FILE_NAME.match(path.name)
    ]
    is_sharded = bool(table_paths) and not other_paths
    if other_paths and any(path.suffix.lower() != ".json" for path in table_paths):
        raise InputError(
            f"it holds both tables, such as {table_paths[0].name}, and other files, such as "
            f"{other_paths[0].name}. Give a directory with only one of the two.",
            code="mixed-directory",
        )
    for path in table_paths if is_sharded else paths:
        with prefix_errors(str(path.relative_to(directory))):
            if is_sharded:
                yield from _read_file(path, expected_names, decoder)
            else:
                yield _read_document(path, decoder)


def _read_document(path: Path, decoder: files.TextDecoder) -> str:
    with files.guard_file_read(path) as suffix:
        if suffix not in _BINARY_DOCUMENT_SUFFIXES:
            files.validate_text_length(path.stat().st_size // 4)  # At most 4 bytes per character.
            if "\0" not in (text := path.read_text(decoder.resolve_encoding(path))):
                files.validate_text_length(len(text))
                return text
    raise InputError(
        "it is not plain text. Remove it, or save the text that was taken from it.",
        code="not-plain-text",
    )


def _read_file(path: Path, expected_names: Sequence[str], decoder: files.TextDecoder) -> list[Any]:
    with files.guard_file_read(path) as suffix:
        if suffix in files.JSON_SUFFIXES:
            return read_json_records(path, expected_names, files.MAX_TEXTS)
        if suffix in files.PARQUET_SUFFIXES:
            files.validate_parquet_size(path, files.MAX_TEXTS)
            return pyarrow.parquet.read_table(path).to_pylist()
        if suffix in files.WORKBOOK_SUFFIXES:
            return _frame_to_entries(read_sheet(path, expected_names, min_column_count=1))
        if suffix in DELIMITED_TEXT_SUFFIXES:
            file = DelimitedFile.from_path(path, expected_names, decoder, is_prose=True)
            return file.read_text_records(expected_names)
        if suffix in PLAIN_TEXT_SUFFIXES:
            lines = files.iter_file_lines(path, decoder.resolve_encoding(path))
            return _collect_within_limit(line.removesuffix("\n") for line in lines if line.strip())
    raise InputError(
        "its type is unknown. Use .txt, .jsonl, .csv, .xlsx, .parquet or a directory.",
        code="unknown-file-type",
    )
