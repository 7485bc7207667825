"""The `canaries` command, which inserts canaries into a copy of the training data."""

import csv
import io
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet

from leakmeter.core.command import replace_flags_with_keywords
from leakmeter.core.config import format_flag
from leakmeter.data.files import (
    JSON_SUFFIXES,
    MAX_TEXTS,
    PARQUET_SUFFIXES,
    TextDecoder,
    get_source_path,
)
from leakmeter.data.json_records import read_json_records
from leakmeter.data.normalization import (
    MEMBERSHIP_COLUMN_NAMES,
    MEMBERSHIP_VALUE_ALIASES,
    normalize_name,
    normalize_value,
)
from leakmeter.data.tables.reader import NO_SEPARATOR, DelimitedFile
from leakmeter.data.texts.formats import build_field_mapping, infer_field_mapping
from leakmeter.data.texts.loading import read_text_records
from leakmeter.data.texts.reader import DELIMITED_TEXT_SUFFIXES, PLAIN_TEXT_SUFFIXES, RawEntry
from leakmeter.data_extraction.canaries import CANARY_FILE_NAME, CanaryManifest
from leakmeter.errors import InputError, wrap_errors
from leakmeter.runtime.storage import (
    begin_transaction,
    commit_transaction,
    lock_directory,
    wrap_write_errors,
    write_atomically,
)

MAX_CANARY_RECORD_COUNT = 100_000
PRESERVED_SUFFIXES = (*PLAIN_TEXT_SUFFIXES, *DELIMITED_TEXT_SUFFIXES, *PARQUET_SUFFIXES, ".json")
"""The copy of such a file has the same format. Any other source is copied as JSON Lines."""


@dataclass(frozen=True)
class CanaryFiles:
    """The files that `leakmeter.canaries` wrote.

    Attributes:
        data: The file to train on.
        canaries: The manifest of the secrets, for `leakmeter.memorization`.
        added_record_count: How many records were added.
    """

    data: Path
    canaries: Path
    added_record_count: int


_KEYWORDS = (
    "out",
    "repeats",
    "count",
    "seed",
    "encoding",
    "text_column",
    "prompt_column",
    "completion_column",
)


@replace_flags_with_keywords({format_flag(name): name for name in _KEYWORDS})
def canaries(
    data: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] = "leakmeter-canaries",
    repeats: int | Sequence[int] = (1, 4, 16),
    count: int = 8,
    text_column: str | None = None,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    encoding: str | None = None,
    seed: int | None = None,
) -> CanaryFiles:
    """Copy a file of training texts, and insert synthetic secrets at random positions.

    Args:
        data: The training data, which is not modified.
        out: The directory for the copy and for canaries.json. No file in it is overwritten.
        repeats: How many times each canary of a group is inserted.
        count: The number of canaries in each group. A control group is generated but not inserted.
        text_column: The field that holds the text, if its name is not a standard one.
        prompt_column: Likewise, the field that holds the prompt.
        completion_column: Likewise, the field that holds the completion.
        encoding: The encoding of `data`, which is required for a Latin code page. By default it is
            detected. The copy is UTF-8.
        seed: The seed of the secrets. By default they are new each time, so that no earlier model
            was trained on them.

    Returns:
        The paths of the copy and of canaries.json.

    Raises:
        InputError: If `data` or an option cannot be used, or an output file exists.
    """
    repeats = [repeats] if isinstance(repeats, int) else repeats
    if (source := get_source_path(data)) is None:
        raise InputError(
            "Canaries are inserted into a copy of a file or directory. Give its path.",
            code="canary-source-not-path",
        )
    if (
        min([count, *repeats]) < 1
        or (seed or 0) < 0
        or not 0 < count * sum(repeats) <= MAX_CANARY_RECORD_COUNT
    ):
        raise InputError(
            "--count and --repeats must be at least 1, and add at most "
            f"{MAX_CANARY_RECORD_COUNT:,} records. --seed must not be negative.",
            code="invalid-option",
        )
    columns = text_column, prompt_column, completion_column
    decoder = TextDecoder(encoding)
    texts, entries, _ = read_text_records(source, "texts", (), *columns, decoder=decoder)
    if decoder.is_guessed:  # The copy is UTF-8, so nothing could detect a wrong guess later.
        raise InputError(
            f"The texts in {source} are in a Latin code page, and nothing confirms which one. Set "
            "--encoding to their encoding, or save them as UTF-8.",
            code="ambiguous-encoding",
        )
    example = next(
        (entry for entry, text in zip(entries, texts, strict=True) if not text.is_blank), None
    )
    if example is None:
        raise InputError(f"All texts in {source} are empty.", code="all-texts-empty")
    rng = np.random.default_rng(seed)
    field_mapping = infer_field_mapping(example, build_field_mapping(*columns))
    manifest = CanaryManifest.generate(example, field_mapping, repeats, count, rng)
    # A filter on the training split must not drop the canaries.
    membership_fields = _find_member_values(entries, example)
    canary_entries = [
        record | membership_fields
        for record, canary in zip(manifest.records, manifest.canaries, strict=True)
        for _ in range(canary.repeats)
    ]

    file_suffix = source.suffix.lower() if source.is_file() else None
    if file_suffix in PLAIN_TEXT_SUFFIXES:  # Keep empty lines, which may separate documents.
        lines = source.read_text(decoder.resolve_encoding(source)).removesuffix("\n").split("\n")
        entries = [{"text": line} for line in lines]
    positions = np.append(range(len(entries)), rng.uniform(-1, len(entries), len(canary_entries)))
    entries = [*entries, *canary_entries]
    name = source.name if file_suffix in PRESERVED_SUFFIXES else f"{source.resolve().stem}.jsonl"
    with wrap_errors(
        "The copy cannot be written in the file's format",
        "Convert it to JSON Lines.",
        code="unwritable-canary-format",
    ):
        content = _serialize_entries(
            [entries[index] for index in positions.argsort()],
            Path(name).suffix.lower(),
            source,
            decoder,
        )
    directory = Path(out).expanduser()
    # The manifest comes first, so that a copy never exists without it.
    _create_files(
        directory,
        [(CANARY_FILE_NAME, manifest.model_dump_json(indent=2).encode()), (name, content)],
    )
    return CanaryFiles(directory / name, directory / CANARY_FILE_NAME, len(canary_entries))


def _find_member_values(entries: list[RawEntry], example: RawEntry) -> RawEntry:
    """Return, for each membership column, a value that marks members, or else `example`'s."""
    return {
        name: next(
            (
                entry.get(name)
                for entry in entries
                if normalize_value(entry.get(name)) in MEMBERSHIP_VALUE_ALIASES[True]
            ),
            example[name],
        )
        for name in example
        if normalize_name(name) in MEMBERSHIP_COLUMN_NAMES
    }


def _create_files(directory: Path, files: list[tuple[str, bytes]]) -> None:
    """Write all (name, content) `files` or none of them, and overwrite nothing."""
    with lock_directory(directory), wrap_write_errors(directory):
        staging_directory = begin_transaction(directory)
        for name, content in files:
            if os.path.lexists(directory / name) or (staging_directory / name).exists():
                raise InputError(
                    f"{directory / name} exists, and a trained model may depend on it. Choose "
                    "another --out.",
                    code="canary-output-exists",
                )
            with write_atomically(staging_directory / name) as file:
                file.write(content)
        commit_transaction(directory, [name for name, _ in files], {})


def _serialize_entries(
    entries: list[RawEntry], suffix: str, source: Path, decoder: TextDecoder
) -> bytes:
    """Return `entries` in the format of `suffix`, with the delimiter or JSON layout of `source`."""
    if suffix in PARQUET_SUFFIXES:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(entries), buffer := io.BytesIO())
        return buffer.getvalue()
    if suffix in PLAIN_TEXT_SUFFIXES:
        return "".join(f"{entry['text']}\n" for entry in entries).encode()
    if suffix in DELIMITED_TEXT_SUFFIXES:
        separator = DelimitedFile.from_path(
            source, list(entries[0]), decoder, is_prose=True
        ).separator
        separator = separator.replace(NO_SEPARATOR, ",")
        writer = csv.DictWriter(stream := io.StringIO(), list(entries[0]), delimiter=separator)
        writer.writeheader()
        writer.writerows(entries)
        return stream.getvalue().encode()
    has_only_strings = source.suffix.lower() in JSON_SUFFIXES and all(
        isinstance(value, str) for value in read_json_records(source, (), MAX_TEXTS)
    )
    lines = [
        json.dumps(entry["text"] if has_only_strings else entry, default=str) for entry in entries
    ]
    text = "[" + ",\n".join(lines) + "]" if suffix == ".json" else "\n".join(lines)
    return f"{text}\n".encode()
