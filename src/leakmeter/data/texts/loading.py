"""Loading text inputs into a corpus of distinct records, and building its audit dataset."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from leakmeter.data.audit_dataset import (
    MIN_SPLIT_RECORD_COUNT,
    SPLIT_ROLES,
    AuditDataset,
    build_audit_dataset,
    validate_split_roles,
)
from leakmeter.data.dataset import (
    GUESSED_ENCODING_MISMATCH,
    DataConfig,
    DatasetSplit,
    RecordDataset,
)
from leakmeter.data.files import (
    TextDecoder,
    format_source_location,
    get_source_name,
    get_source_path,
)
from leakmeter.data.normalization import (
    MEMBERSHIP_COLUMN_NAMES,
    normalize_name,
    parse_membership_column,
)
from leakmeter.data.tables.columns import (
    find_unit_and_group_columns,
    read_units_and_groups,
    require_column,
)
from leakmeter.data.tables.reader import RawTable
from leakmeter.data.texts.formats import (
    KNOWN_TEXT_FIELD_NAMES,
    attach_text_fields,
    build_field_mapping,
    infer_field_mapping,
    parse_text_record,
)
from leakmeter.data.texts.reader import RawEntry, read_entries
from leakmeter.data.texts.record import Text
from leakmeter.errors import InputError, format_name_list, prefix_errors, wrap_errors
from leakmeter.runtime.storage import hash_file


class CorpusReader(Protocol):
    """`read_text_records` or `read_image_text_pairs`, with the column options bound."""

    def __call__(
        self,
        source: object,
        role: str,
        header_hints: Sequence[object],
        /,
        *,
        decoder: TextDecoder,
    ) -> tuple[list[Any], list[RawEntry], set[str]]:
        """Return one input's records, its raw entries, and the names of the fields used."""


@dataclass(frozen=True)
class Corpus[Record: Hashable = Any]:
    """Inputs whose records are texts or other hashable objects.

    Attributes:
        splits: The inputs by role. Their `features` are arrays of records.
        unscored_fields: The members' text fields that another input lacks.
    """

    splits: dict[str, DatasetSplit]
    unscored_fields: list[str] = field(default_factory=list)

    @cached_property
    def texts(self) -> list[Record]:
        """Every distinct record, shortest first, in an order independent of membership."""
        distinct = {record for split in self.splits.values() for record in split.features}
        return sorted(distinct, key=lambda record: (len(str(record)), repr(record)))

    @cached_property
    def _index_by_record(self) -> dict[Record, int]:
        return {record: index for index, record in enumerate(self.texts)}

    def _get_indices(self, split: DatasetSplit) -> NDArray[np.intp]:
        return np.array([self._index_by_record[record] for record in split.features], dtype=np.intp)

    def build_dataset(
        self, is_usable: NDArray[np.bool_], seed: int
    ) -> AuditDataset[RecordDataset[Record]]:
        """Return the audit dataset of the records that `is_usable`, a mask over `texts`, keeps."""
        selected = {}
        for role, split in self.splits.items():
            selected[role] = _select_rows(split, is_usable[self._get_indices(split)])
            min_count = 1 if role == "candidates" else MIN_SPLIT_RECORD_COUNT
            if len(selected[role]) < min(len(split), min_count):
                raise InputError(
                    f"Only {len(selected[role])} of the {len(split):,} {role} can be scored. The "
                    "others are empty, or a single token.",
                    code="too-few-scorable-records",
                )

        def concatenate(splits: Sequence[DatasetSplit], order: np.ndarray) -> RecordDataset[Record]:
            return RecordDataset(
                self.texts, np.concatenate([*map(self._get_indices, splits)])[order]
            )

        return build_audit_dataset(selected, seed, concatenate)

    def count_excluded_records(self, is_usable: NDArray[np.bool_]) -> dict[str, int]:
        """Return the number of records that `is_usable` excludes, by role."""
        return {
            role: int(np.sum(~is_usable[self._get_indices(split)]))
            for role, split in self.splits.items()
        }


def read_text_records(
    source: object,
    role: str,
    header_hints: Sequence[object] = (),
    text_column: str | None = None,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    *,
    decoder: TextDecoder | None = None,
) -> tuple[list[Text], list[RawEntry], set[str]]:
    """Read one text input.

    Args:
        source: A file, a directory, a DataFrame, or an iterable of strings or dicts.
        role: The input's name in error messages.
        header_hints: Additional column names that identify a header row.
        text_column: The column of plain texts, if the user named one.
        prompt_column: The column of prompts, if the user named one.
        completion_column: The column of completions, if the user named one.
        decoder: Chooses the encoding of plain and delimited files. By default it is detected.

    Returns:
        The records, the raw entries, and the names of the fields that the records came from.
    """
    columns = build_field_mapping(text_column, prompt_column, completion_column)
    expected_names = [
        *KNOWN_TEXT_FIELD_NAMES,
        *MEMBERSHIP_COLUMN_NAMES,
        *columns.values(),
        *(name for name in header_hints if type(name) is str),
    ]
    texts: list[Text] = []
    used_fields: set[str] = set()
    with prefix_errors(location := format_source_location(role, source)):
        entries = read_entries(source, expected_names, decoder or TextDecoder())
    for record_number, entry in enumerate(entries, start=1):
        with (
            prefix_errors(f"{location}, record {record_number}"),
            wrap_errors(
                "it cannot be read", "Check its format.", code="invalid-text-record", redact=True
            ),
        ):
            mapping = infer_field_mapping(entry, columns)
            texts.append(parse_text_record(entry, mapping))
        used_fields.update(mapping.values())
    return texts, entries, used_fields


def load_corpus(
    sources: Mapping[str, object],
    config: DataConfig,
    read_records: CorpusReader,
    *,
    include_fields: bool = False,
) -> Corpus:
    """Read the text inputs. Without non-members, the members need a membership column.

    Args:
        sources: The inputs by role.
        config: The membership, unit and group columns, and the encoding.
        read_records: The reader of one input.
        include_fields: Whether each `Text` also gets the other text fields of its row.
    """
    inputs: dict[str, DatasetSplit] = {}
    for role, source in sources.items():
        inputs |= _load_splits(
            source, role, config, read_records, is_only_input="non-members" not in sources
        )
    validate_split_roles(inputs)
    inputs = {role: inputs[role] for role in SPLIT_ROLES if role in inputs}
    return Corpus(*attach_text_fields(inputs)) if include_fields else Corpus(inputs)


def _load_splits(
    source: object,
    role: str,
    config: DataConfig,
    read_records: CorpusReader,
    *,
    is_only_input: bool,
) -> dict[str, DatasetSplit]:
    decoder = TextDecoder(config.encoding)
    header_hints = [config.label, config.unit, config.group]
    texts, entries, used_fields = read_records(source, role, header_hints, decoder=decoder)
    frame, path = pd.DataFrame(entries, dtype=object), get_source_path(source)
    membership_column = None
    with prefix_errors(format_source_location(role, source)):
        unit, group = find_unit_and_group_columns(frame, config)
        units, groups = read_units_and_groups(RawTable(frame, is_typed=path is None), config, role)
        if role == "members" and is_only_input:
            membership_column = _find_membership_column(frame, config.label)
            is_member = parse_membership_column(frame[membership_column]).to_numpy()
        elif role != "candidates" and not is_only_input:
            _validate_single_membership(frame, config.label)
    split = DatasetSplit(
        np.fromiter(texts, dtype=object, count=len(texts)),
        np.zeros(len(texts)),
        units,
        groups,
        unused_columns=[
            name for name in frame if name not in {*used_fields, unit, group, membership_column}
        ],
        source_table=frame.drop(columns=[*used_fields, membership_column], errors="ignore"),
        warnings=decoder.get_warnings(role),
        mismatches=[GUESSED_ENCODING_MISMATCH] if decoder.is_guessed else [],
        name=get_source_name(path),
        file_digest=hash_file(path) if path and path.is_file() else _hash_records(texts),
    )
    if membership_column is None:
        return {role: split}
    if is_member.all():
        raise InputError(
            f"Column {membership_column!r} marks no record as a non-member. Add --non-members.",
            code="missing-non-members",
        )
    masks = {"members": is_member, "non-members": ~is_member}
    return {name: _select_rows(split, rows) for name, rows in masks.items() if rows.any()}


def _hash_records(texts: list[Text]) -> str:
    return hashlib.sha256(repr(texts).encode()).hexdigest()


def _find_membership_column(frame: pd.DataFrame, label: str | Sequence[str] | None) -> Hashable:
    if label is not None:
        return require_column(label if isinstance(label, str) else label[0], frame, "--label")
    # Outside WikiMIA's two-column format, "label" is more likely a class than a membership.
    is_wikimia = set(map(normalize_name, frame)) == {"input", "label"}
    names = ("label",) if is_wikimia else MEMBERSHIP_COLUMN_NAMES
    matches = [name for name in frame if normalize_name(name) in names]
    if len(matches) == 1:
        return matches[0]
    raise InputError(
        "add --non-members: texts of the same kind that the model never saw. If one of the "
        f"columns {format_name_list(frame)} says which texts are members, name it with --label.",
        code="missing-non-members",
    )


def _validate_single_membership(frame: pd.DataFrame, label: str | Sequence[str] | None) -> None:
    if label is not None:
        raise InputError(
            "--label names the column of membership, so leave out --non-members.",
            code="label-with-non-members",
        )
    for name in frame:
        is_membership = normalize_name(name) in ("member", "ismember", "membership")
        if is_membership and parse_membership_column(frame[name]).nunique() > 1:
            raise InputError(
                f"column {name!r} marks both sets. Give the file alone, as --members.",
                code="mixed-membership",
            )


def _select_rows(split: DatasetSplit, mask: NDArray[np.bool_]) -> DatasetSplit:
    return replace(
        split,
        features=split.features[mask],
        labels=split.labels[mask],
        units=None if split.units is None else split.units[mask],
        groups=None if split.groups is None else split.groups[mask],
        source_table=None if split.source_table is None else split.source_table[mask],
        subset_indices=split.source_indices[mask],
    )
