"""Combining the input splits into one shuffled dataset, with overlap and units resolved."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from leakmeter.data.dataset import (
    Dataset,
    DatasetSplit,
    concatenate_and_reorder,
    hash_rows,
)
from leakmeter.data.normalization import (
    make_hashable,
    normalize_name,
    normalize_value,
    redact_column_names,
)
from leakmeter.errors import InputError, format_name_list

RESPLIT_COUNT = 200
MAX_SMALL_OVERLAP_FRACTION = 0.1
SMALL_OVERLAP_Z_THRESHOLD, OVERLAP_Z_THRESHOLD = 1.7, 4
"""Dropping a small overlap costs little. A large one, as among few distinct rows, needs more."""
MIN_CLUSTERING_RECORD_COUNT = 50
IDENTICAL_SPLITS_MESSAGE = (
    "The members and the non-members are the same records. Give the training records as members, "
    "and records that the model never saw as non-members."
)
DECLARED_UNIT_NAME = "--unit"
MIN_IDENTIFIER_CARDINALITY = 20
"""A column with fewer distinct values is a category, whatever its name."""
MIN_SPLIT_RECORD_COUNT = 10
SPLIT_ROLES = ("members", "non-members", "candidates")
_PERSON_WORDS = (
    "user|customer|cust|client|patient|person|subject|participant|account|employee|student|"
    "author|speaker|member|household|owner|applicant|borrower|driver|player|respondent|sender"
)
_KEY_WORDS = "id|uuid|guid|key|hash|code|no|nr|nbr|num|number|ref|name"
_PERSON_KEY_NAME = re.compile(
    rf".*(({_PERSON_WORDS})({_KEY_WORDS})|e?mail(address)?|phone(number)?|ssn|mrn|fullname)|[up]id"
)
_GENERIC_KEY_NAME = re.compile(rf"{_PERSON_WORDS}|name|id|uuid|guid")
_EMAIL_ADDRESS = r"[^@\s]+@[^@\s]+\.\w+"


@dataclass(frozen=True)
class SplitOverlap:
    """The records that occur among both the members and the non-members.

    Attributes:
        member_count: The number of members with an identical non-member.
        non_member_count: The number of non-members with an identical member.
        is_dropped: Whether these records were removed from both sets.
        duplicates_are_units: Whether duplicates cluster within one set, as one person's records do.
    """

    member_count: int = 0
    non_member_count: int = 0
    is_dropped: bool = False
    duplicates_are_units: bool = False


@dataclass(frozen=True)
class IdentifierColumn:
    """A column that identifies people.

    Attributes:
        name: The column's quoted name, or `DECLARED_UNIT_NAME`, for messages.
        value_count: The number of people among the members and non-members.
        shared_count: The number of people with records in both sets.
    """

    name: str
    value_count: int
    shared_count: int

    @classmethod
    def from_codes(
        cls,
        name: str,
        codes: np.ndarray,
        is_member: NDArray[np.bool_],
        is_non_member: NDArray[np.bool_],
    ) -> IdentifierColumn:
        """Count the people in `codes`, which has an integer for each record."""
        member_codes, non_member_codes = codes[is_member], codes[is_non_member]
        return cls(
            name,
            value_count=len(np.union1d(member_codes, non_member_codes)),
            shared_count=len(np.intersect1d(member_codes, non_member_codes)),
        )

    @property
    def is_declared(self) -> bool:
        """Whether the user gave the column as the unit."""
        return self.name == DECLARED_UNIT_NAME


@dataclass(frozen=True)
class AuditDataset[Records: Dataset[Any] = Any]:
    """Members, non-members and candidates, shuffled so that order does not reveal membership.

    Attributes:
        records: The content of the records.
        is_member: The mask of known members.
        is_non_member: The mask of known non-members. Rows in neither mask are candidates.
        source_indices: Each record's row index in its input.
        units: An integer shared by related records, or None if no relation is known.
        groups: The values to break the risk down by.
        hashes: A hash of each record's features and label.
        candidate_indices: Each candidate's row, in input order. A duplicate of a known record
            points to that record's row.
        candidate_source_indices: Each candidate's row index in its input.
        overlap: The records found in both sets.
        identifiers: The declared unit, or else the columns that appear to identify people.
    """

    records: Records
    is_member: NDArray[np.bool_]
    is_non_member: NDArray[np.bool_]
    source_indices: np.ndarray
    units: np.ndarray | None
    groups: np.ndarray | None
    hashes: NDArray[np.uint64]
    candidate_indices: np.ndarray
    candidate_source_indices: np.ndarray
    overlap: SplitOverlap
    identifiers: tuple[IdentifierColumn, ...] = ()

    def __len__(self) -> int:
        return len(self.records)

    @property
    def has_known_membership(self) -> NDArray[np.bool_]:
        """The mask of members and non-members."""
        return self.is_member | self.is_non_member

    @property
    def cluster_ids(self) -> np.ndarray:
        """The units, or a distinct integer for each record if there are none."""
        return np.arange(len(self)) if self.units is None else self.units


def detect_split_overlap(
    record_ids: np.ndarray,
    is_member: NDArray[np.bool_],
    is_non_member: NDArray[np.bool_],
    rng: np.random.Generator,
) -> tuple[SplitOverlap, NDArray[np.bool_]]:
    """Test whether the sets share more records than random re-splits would.

    Args:
        record_ids: An integer from 0 for each row, equal for identical records.
        is_member: The mask of members.
        is_non_member: The mask of non-members.
        rng: The generator for the re-splits.

    Returns:
        The overlap, and the mask of the rows to drop.

    Raises:
        InputError: If both sets hold the same records.
    """
    member_counts, non_member_counts = (
        np.bincount(record_ids[mask], minlength=record_ids.max() + 1)
        for mask in (is_member, is_non_member)
    )
    copy_counts = member_counts + non_member_counts
    if not is_member.any() or not is_non_member.any() or copy_counts.max() < 2:
        return SplitOverlap(), np.zeros(len(record_ids), dtype=bool)
    # With few distinct records, the counts can be equal by chance.
    if (
        np.array_equal(member_counts, non_member_counts)
        and len(copy_counts) > MIN_SPLIT_RECORD_COUNT
    ):
        raise InputError(IDENTICAL_SPLITS_MESSAGE, code="identical-splits")

    is_shared = (member_counts > 0) & (non_member_counts > 0)
    member_fraction = member_counts.sum() / copy_counts.sum()
    group_sizes, group_counts = np.unique(copy_counts[copy_counts > 1], return_counts=True)
    overlap_probabilities = 1 - member_fraction**group_sizes - (1 - member_fraction) ** group_sizes
    null_overlap_counts = rng.binomial(
        group_counts, overlap_probabilities, (RESPLIT_COUNT, len(group_sizes))
    ).sum(axis=1)
    is_overlapping = is_shared[record_ids] & (is_member | is_non_member)
    z_score = (is_shared.sum() - null_overlap_counts.mean()) / max(null_overlap_counts.std(), 0.5)
    is_small_overlap = (
        max(is_overlapping[is_member].mean(), is_overlapping[is_non_member].mean())
        < MAX_SMALL_OVERLAP_FRACTION
    )
    is_dropped = bool(
        z_score > (SMALL_OVERLAP_Z_THRESHOLD if is_small_overlap else OVERLAP_Z_THRESHOLD)
    )
    overlap = SplitOverlap(
        member_count=int(member_counts[is_shared].sum()),
        non_member_count=int(non_member_counts[is_shared].sum()),
        is_dropped=is_dropped,
        duplicates_are_units=bool(
            z_score < -OVERLAP_Z_THRESHOLD and len(copy_counts) > MIN_CLUSTERING_RECORD_COUNT
        ),
    )
    return overlap, is_overlapping & is_dropped


def find_identifiers(splits: Sequence[DatasetSplit]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and the codes of the declared unit, or else of each likely identifier."""
    if splits[0].units is not None:
        yield DECLARED_UNIT_NAME, encode_units([split.units for split in splits])
        return
    tables = [pd.DataFrame(split.source_table) for split in splits]
    columns_by_key = [{normalize_name(name): table[name] for name in table} for table in tables]
    for key, first_column in columns_by_key[0].items():
        columns = [by_key[key] for by_key in columns_by_key if key in by_key]
        if len(columns) == len(splits) and _identifies_people(key, columns):
            yield (
                format_name_list(redact_column_names([first_column.name])),
                encode_units([*map(make_hashable, columns)]),
            )


def encode_units(columns: Sequence[Any]) -> np.ndarray:
    """Return an integer for each value of `columns`, equal for different spellings of one value."""
    codes, distinct = pd.factorize(np.concatenate([np.asarray(part, object) for part in columns]))
    keys = np.array([normalize_value(value) for value in distinct], dtype=object)
    unit_codes = np.append(pd.factorize(keys)[0], -1)[codes]
    # A record without a unit is related to no other.
    return np.where(unit_codes < 0, len(distinct) + np.arange(len(codes)), unit_codes)


def count_independent_units(rows: NDArray[np.bool_], units: np.ndarray | None) -> int:
    """Return the number of units in the mask `rows`, or of records if `units` is None."""
    return int(rows.sum()) if units is None else len(np.unique(units[rows]))


def index_sources_by_role(
    members: object, non_members: object, candidates: object
) -> dict[str, Any]:
    """Return the inputs that are not None, keyed by role."""
    return {
        role: source
        for role, source in zip(SPLIT_ROLES, (members, non_members, candidates), strict=True)
        if source is not None
    }


def validate_split_roles(roles: Collection[str]) -> None:
    """Require members or candidates, and non-members to compare any candidates with."""
    if "members" not in roles and "candidates" not in roles:
        raise InputError(
            "Give the records that the model was trained on, as --members.", code="missing-members"
        )
    if "candidates" in roles and "non-members" not in roles:
        raise InputError(
            "--candidates are compared with known non-members. Add --non-members.",
            code="missing-non-members",
        )


def build_audit_dataset[Records: Dataset[Any]](
    splits_by_role: Mapping[str, DatasetSplit],
    seed: int,
    concatenate: Callable[[Sequence[DatasetSplit], np.ndarray], Records],
) -> AuditDataset[Records]:
    """Combine and shuffle the splits, and drop records that were copied into both sets.

    Args:
        splits_by_role: The inputs, keyed by the names in `SPLIT_ROLES`.
        seed: The seed of the shuffle and of the overlap test.
        concatenate: Takes the splits and a row order, and returns their records in that order.

    Raises:
        InputError: If the sets are identical, or too few independent records remain.
    """
    rng = np.random.default_rng([seed, 0])
    splits = list(splits_by_role.values())
    role_ids = np.repeat(
        [SPLIT_ROLES.index(name) for name in splits_by_role], [len(split) for split in splits]
    )
    order = rng.permutation(len(role_ids))
    records = concatenate(splits, order)
    hashes = records.hash_rows()
    if predictions := [split.predictions for split in splits if split.predictions is not None]:
        hashes = hashes * np.uint64(31) + hash_rows(concatenate_and_reorder(predictions, order))
    is_member, is_non_member = (
        role_ids[order] == SPLIT_ROLES.index(role) for role in ("members", "non-members")
    )
    codes_by_name = {name: codes[order] for name, codes in find_identifiers(splits)}
    candidates = splits_by_role.get("candidates")
    groups = [split.groups for split in splits]
    dataset = AuditDataset(
        records=records,
        is_member=is_member,
        is_non_member=is_non_member,
        source_indices=np.concatenate([split.source_indices for split in splits])[order],
        units=_select_units(codes_by_name, is_member, is_non_member),
        groups=None if groups[0] is None else concatenate_and_reorder(groups, order),
        hashes=hashes,
        candidate_indices=np.argsort(order)[role_ids == SPLIT_ROLES.index("candidates")],
        candidate_source_indices=np.arange(0) if candidates is None else candidates.source_indices,
        overlap=SplitOverlap(),
    )
    dataset, is_kept = _resolve_overlap(dataset, rng, has_full_records=not predictions)
    _validate_split_sizes(dataset, splits_by_role)
    identifiers = tuple(
        IdentifierColumn.from_codes(name, codes[is_kept], dataset.is_member, dataset.is_non_member)
        for name, codes in codes_by_name.items()
    )
    return replace(dataset, identifiers=identifiers)


def _select_units(
    codes_by_name: Mapping[str, np.ndarray],
    is_member: NDArray[np.bool_],
    is_non_member: NDArray[np.bool_],
) -> np.ndarray | None:
    """Return the declared units, or else the identifier with the fewest values, if it repeats.

    Without units, a leak that only shows when a person's records are pooled would be missed.
    """
    if DECLARED_UNIT_NAME in codes_by_name:
        return codes_by_name[DECLARED_UNIT_NAME]
    masks = [mask for mask in (is_member, is_non_member) if mask.any()]
    usable_codes = [
        codes
        for codes in codes_by_name.values()
        if len(np.unique(codes)) < len(codes)
        and all(count_independent_units(mask, codes) >= MIN_SPLIT_RECORD_COUNT for mask in masks)
    ]
    return min(usable_codes, key=lambda codes: len(np.unique(codes)), default=None)


def _resolve_overlap(
    dataset: AuditDataset, rng: np.random.Generator, *, has_full_records: bool
) -> tuple[AuditDataset, NDArray[np.bool_]]:
    """Return `dataset` without the records copied into both sets, and the mask of kept rows."""
    record_ids = pd.factorize(dataset.hashes)[0]
    overlap, drop_mask = detect_split_overlap(
        record_ids, dataset.is_member, dataset.is_non_member, rng
    )
    is_kept = ~drop_mask
    if not has_full_records and not overlap.is_dropped:
        # Different people may share a saved prediction and a few features.
        return dataset, is_kept

    # A candidate that duplicates a known record is merged with it. Otherwise a reference model
    # that excludes one copy could be trained on the other.
    known_rows = np.flatnonzero(dataset.has_known_membership & is_kept)
    known_row_by_id = np.full(record_ids.max() + 1, -1)
    known_row_by_id[record_ids[known_rows]] = known_rows
    duplicate_rows = known_row_by_id[record_ids[dataset.candidate_indices]]
    is_kept[dataset.candidate_indices[duplicate_rows >= 0]] = False
    candidate_indices = (np.cumsum(is_kept) - 1)[
        np.where(duplicate_rows >= 0, duplicate_rows, dataset.candidate_indices)
    ]

    units = record_ids if dataset.units is None and overlap.duplicates_are_units else dataset.units
    dataset = replace(dataset, units=units, overlap=overlap, candidate_indices=candidate_indices)
    if is_kept.all():
        return dataset, is_kept
    return replace(
        dataset,
        records=dataset.records.select_rows(is_kept),
        is_member=dataset.is_member[is_kept],
        is_non_member=dataset.is_non_member[is_kept],
        source_indices=dataset.source_indices[is_kept],
        units=None if units is None else units[is_kept],
        groups=None if dataset.groups is None else dataset.groups[is_kept],
        hashes=dataset.hashes[is_kept],
    ), is_kept


def _validate_split_sizes(dataset: AuditDataset, splits: Mapping[str, DatasetSplit]) -> None:
    for role, mask in zip(SPLIT_ROLES, (dataset.is_member, dataset.is_non_member), strict=False):
        if role not in splits:
            continue
        min_count = max(MIN_SPLIT_RECORD_COUNT, 0.1 * len(splits[role]))
        if dataset.overlap.is_dropped and mask.sum() < min_count:
            raise InputError(
                f"Only {mask.sum():,} of the {len(splits[role]):,} {role} are not in both sets. "
                "Give the training records as members, and records that the model never saw as "
                "non-members.",
                code="excessive-overlap",
            )
        unit_count = count_independent_units(mask, dataset.units)
        if unit_count < MIN_SPLIT_RECORD_COUNT:
            raise InputError(
                f"The {role} have only {unit_count} independent records or units, and an audit "
                f"needs {MIN_SPLIT_RECORD_COUNT}. About 1,000 give precise estimates.",
                code="too-few-records",
            )
    if not dataset.is_member.any() and dataset.is_non_member.all():
        raise InputError(
            "Every candidate is among the non-members. Remove them from one input.",
            code="candidates-are-non-members",
        )


def _identifies_people(key: str, columns: Sequence[pd.Series]) -> bool:
    head = columns[0].head(100).dropna()
    has_addresses = (
        head.dtype.kind == "O"
        and head.astype(str).str.strip().str.fullmatch(_EMAIL_ADDRESS).mean() > 0.5
    )
    is_generic = _GENERIC_KEY_NAME.fullmatch(key)
    if not (has_addresses or is_generic or _PERSON_KEY_NAME.fullmatch(key)):
        return False
    if is_generic and all(map(_is_row_counter, columns)):
        return False
    return make_hashable(pd.concat(columns)).nunique() >= MIN_IDENTIFIER_CARDINALITY


def _is_row_counter(column: pd.Series) -> bool:
    """Whether `column` numbers its file's rows, so that equal values in two files are unrelated."""
    numbers = pd.to_numeric(column, errors="coerce")
    return bool(numbers.iloc[0] in (0, 1) and (numbers.diff().iloc[1:] == 1).all())
