"""Reading the records of a JSON or JSON Lines file."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from leakmeter.data import files
from leakmeter.data.normalization import normalize_name
from leakmeter.errors import InputError

MAX_MESSAGE_FIELD_COUNT = 9
"""A field's object with more keys is a column keyed by row, and not one record's chat message."""
_DECODER = json.JSONDecoder()
# Concatenated files have a BOM at the start of each part.
_DOCUMENT_START = re.compile(r"[^\s\ufeff]")


def read_json_records(path: Path, expected_names: Sequence[str], max_row_count: int) -> list[Any]:
    """Return the records of a file with one JSON document, or with a sequence of them.

    Args:
        path: The file.
        expected_names: Field names that distinguish a single record from a wrapper object.
        max_row_count: The limit on the number of records.
    """
    text = files.read_unicode_file(path)
    values: list[Any] = []
    offset = 0
    while (match := _DOCUMENT_START.search(text, offset)) and len(values) <= max_row_count:
        value, offset = _parse_document(text, match.start())
        values.append(value)
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    elif len(values) == 1 and isinstance(values[0], dict) and path.suffix.lower() == ".json":
        values = _extract_records(values[0], expected_names)
    files.validate_table_shape(len(values), 1, max_row_count)
    return values


def _parse_document(text: str, start: int) -> tuple[Any, int]:
    """Return the JSON value at `start` and the offset after it, within the nesting limit."""
    try:
        value, end = _DECODER.raw_decode(text, start)
        # The bracket count bounds the depth, so most values need no traversal.
        bracket_count = text.count("[", start, end) + text.count("{", start, end)
        if bracket_count <= files.MAX_NESTING_DEPTH or not files.exceeds_nesting_depth(value):
            return value, end
    except RecursionError:
        pass
    except json.JSONDecodeError as error:
        # The error for a truncated line is located on the next one, so name both.
        raise InputError(
            f"the value that starts on line {text.count('\n', 0, start) + 1} is not JSON "
            f"({error.msg}: line {error.lineno} column {error.colno}). Write one complete object "
            "on each line, or one array of them.",
            code="invalid-json",
        ) from None
    raise InputError(
        f"line {text.count('\n', 0, start) + 1} nests over {files.MAX_NESTING_DEPTH} levels. "
        "Flatten it.",
        code="nesting-too-deep",
    )


def _extract_records(document: dict[str, Any], expected_names: Sequence[str]) -> list[Any]:
    """Return the records in a layout of pandas' `to_json`, or a wrapper like {"data": [...]}."""
    values = list(document.values())
    has_expected_field = not set(map(normalize_name, expected_names)).isdisjoint(
        map(normalize_name, document)
    )
    if document.keys() - {"index"} == {"columns", "data"}:  # orient="split"
        return [dict(zip(document["columns"], row, strict=True)) for row in document["data"]]
    if values and all(isinstance(value, dict) for value in values):
        is_long_column = has_expected_field and len(values[0]) > MAX_MESSAGE_FIELD_COUNT
        if is_long_column or all(map(str.isdigit, values[0])):  # orient="columns"
            return [{name: value.get(row) for name, value in document.items()} for row in values[0]]
        return [document] if has_expected_field else values  # One record, or orient="index".
    list_values = [value for value in values if isinstance(value, list)]
    record_lists = [value for value in list_values if value and isinstance(value[0], dict)]
    if len(record_lists) == 1 and not has_expected_field:  # A wrapper object.
        return record_lists[0]
    if len(list_values) == len(values) and len(set(map(len, values))) == 1 and not record_lists:
        # Each column's name maps to the list of its values.
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return [document]
