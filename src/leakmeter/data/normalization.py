"""Normalizing, matching and redacting column names and cell values."""

import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from datetime import date
from typing import Any

import numpy as np
import pandas as pd

from leakmeter.data.dates import ISO_DATE_PATTERN, parse_day_and_month_first
from leakmeter.errors import (
    MIN_SHARED_RECORD_COUNT,
    InputError,
    format_name_list,
    format_redacted_cells,
    is_debug_enabled,
    mask_characters,
)

MISSING_VALUE_MARKERS = frozenset(
    {"", "?", "-", "na", "n/a", "#n/a", "#na", "<na>", "nan", "nat", "null", "none"}
)
BOOLEAN_LITERALS = {"true": 1.0, "false": 0.0, "wahr": 1.0, "falsch": 0.0, "vrai": 1.0, "faux": 0.0}
YES_NO_LITERALS = {"yes": 1.0, "no": 0.0, "y": 1.0, "n": 0.0}
_PLAIN_NUMBER = re.compile(r"[+-]?\d{1,15}([.,]\d+)?")
MIN_ONE_HOT_COLUMN_COUNT = 5
"""Without data to inspect, this many names with one prefix count as a one-hot encoding."""
MEMBERSHIP_COLUMN_NAMES = ("member", "ismember", "membership", "intraining", "split")
MEMBERSHIP_VALUE_ALIASES = {
    True: (1.0, "yes", "y", "member", "in", "train", "training"),
    False: (0.0, "no", "n", "non-member", "non_member", "nonmember", "out",
            "test", "holdout", "held-out", "validation", "valid", "val", "eval"),
}  # fmt: skip
_PREFIX = re.compile(r".+?[_=:]+")
_PERSONAL_VALUE = re.compile(r"\S@\S|\d{7}|\d{3}\W\d{2,3}\W\d{4}")


def normalize_name(name: object) -> str:
    """Return `name` case-folded, without spaces, hyphens, underscores, dots and quotes."""
    return re.sub(r'[\s_."\-]+', "", unicodedata.normalize("NFKC", str(name)).casefold())


def find_column[Name: Hashable](name: Name, columns: Iterable[Name]) -> Name | None:
    """Return the column equal to `name`, or else the only normalized match, or else None."""
    return find_columns([name], columns)[name]


def find_columns[Name: Hashable](
    names: Iterable[Name], columns: Iterable[Name]
) -> dict[Name, Name | None]:
    """Return the result of `find_column` for each of `names`."""
    key_by_column = {column: normalize_name(column) for column in columns}
    key_counts = Counter(key_by_column.values())
    unique_matches = {key: column for column, key in key_by_column.items() if key_counts[key] == 1}
    return {
        name: name if name in key_by_column else unique_matches.get(normalize_name(name))
        for name in names
    }


def normalize_value(value: object) -> Hashable:
    """Return a key for `value` that ignores case, spacing and type (1, 1.0 and TRUE are equal)."""
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return None
    if isinstance(value, date):
        return pd.Timestamp(value).isoformat().removesuffix("T00:00:00")
    text = " ".join(unicodedata.normalize("NFKC", str(value)).casefold().split())
    text = text[1:-1] if len(text) > 1 and text[0] == text[-1] == '"' else text
    text = text.replace("\u2019", "'").removesuffix(".").removesuffix(" 00:00:00")
    if _PLAIN_NUMBER.fullmatch(text):
        return float(text.replace(",", "."))
    return BOOLEAN_LITERALS.get(text, text)


def make_hashable(values: pd.Series) -> pd.Series:
    """Return `values` with each unhashable cell, such as a list, converted to a string."""
    if values.dtype != object or pd.api.types.infer_dtype(values) == "string":
        return values
    return values.map(lambda cell: cell if isinstance(cell, Hashable) else str(cell))


def is_text_column(column: pd.Series) -> bool:
    """Whether every value of `column` that is not missing is a string."""
    return column.dtype.kind == "O" and pd.api.types.infer_dtype(column) == "string"


def trim_cells(column: pd.Series) -> pd.Series:
    """Remove the spaces around each string, and the quotes that a leading space made literal."""
    if not is_text_column(column):
        return column
    if column.str.startswith(' "', na=False).any():
        unquoted = column.str.extract(r'(?s)^ +"(.*)"\s*$')[0].str.replace('""', '"')
        column = column.where(unquoted.isna(), unquoted)
    return column.str.strip()


def match_known_values(
    values: pd.Series, known_values: Sequence[Any]
) -> tuple[pd.Series, pd.Series]:
    """Replace each value with the one of `known_values` that it equals after normalization.

    Returns:
        The values, and the row count of each value without a match, in descending order.
    """
    codes, distinct = pd.factorize(make_hashable(values), use_na_sentinel=False)
    by_value = {value: value for value in known_values if not pd.isna(value)}
    key_counts = Counter(normalize_value(value) for value in known_values)
    by_key = {
        normalize_value(value): value
        for value in known_values
        if key_counts[normalize_value(value)] == 1
    }
    by_key |= {word: by_key[key] for word, key in YES_NO_LITERALS.items() if set(by_key) == {0, 1}}
    by_key = _match_date_formats(distinct, by_key) | by_key

    matched, unknown_codes = np.empty(len(distinct), dtype=object), []
    for code, value in enumerate(distinct):
        key = normalize_value(value)
        if key is not None and value in by_value:
            matched[code] = by_value[value]
        elif key in by_key:
            matched[code] = by_key[key]
        elif key is None or key in MISSING_VALUE_MARKERS:
            matched[code] = by_key.get(None, np.nan)
        else:
            matched[code] = value
            unknown_codes.append(code)
    counts = pd.Series(np.bincount(codes)[unknown_codes], index=matched[unknown_codes], dtype=int)
    result = pd.Series(matched, dtype=object).infer_objects().take(codes).set_axis(values.index)
    return result, counts.sort_values(ascending=False)


def encode_known_values(values: Any, known_values: Any) -> np.ndarray:
    """Return the index in `known_values` of each value's normalized match, or -1 for none."""
    matched, _ = match_known_values(pd.Series(values), list(known_values))
    return pd.Index(known_values, dtype=object).get_indexer(matched.astype(object))


def redact_column_names(
    names: Iterable[Hashable], frame: pd.DataFrame | None = None, siblings: Iterable[Hashable] = ()
) -> list[str]:
    """Return `names`, masking the characters that may be one person's value.

    One-hot encoding puts a record's value into a column name.

    Args:
        names: The column names to show.
        frame: The table that has some of the columns, whose values identify indicator columns.
        siblings: Other names from the same table or model.
    """
    frame, names = pd.DataFrame() if frame is None else frame, list(names)
    prefix_counts = Counter(map(_get_prefix, {*names, *frame, *siblings}))

    def redact(name: Hashable) -> str:
        text, prefix = str(name).strip(), _get_prefix(name)
        sibling_count = prefix_counts[prefix] if prefix else 0
        is_one_hot = sibling_count >= MIN_ONE_HOT_COLUMN_COUNT and not re.fullmatch(
            r"\d{1,3}", text.removeprefix(prefix)
        )
        if name in frame and frame.columns.is_unique:
            is_one_hot = _is_indicator(frame[name]) and (is_one_hot or _is_rare(frame[name]))
        if is_debug_enabled() or not (is_one_hot or _PERSONAL_VALUE.search(text)):
            return text
        prefix = prefix if sibling_count > 1 and not _PERSONAL_VALUE.search(prefix) else ""
        return prefix + mask_characters(text.removeprefix(prefix))

    return list(map(redact, names))


def format_column_names(
    names: Iterable[Hashable], frame: pd.DataFrame | None = None, siblings: Iterable[Hashable] = ()
) -> str:
    """Quote the first 20 of `redact_column_names`' results for a message."""
    return format_name_list(redact_column_names(names, frame, siblings), 20)


def parse_membership_column(column: pd.Series) -> pd.Series:
    """Return the mask of members, and reject a value that is not in `MEMBERSHIP_VALUE_ALIASES`."""
    column = make_hashable(column)
    numbers = pd.to_numeric(column, errors="coerce")
    keys = column.astype(object).where(numbers.isna(), numbers).map(normalize_value)
    is_member = keys.map(
        {alias: flag for flag, aliases in MEMBERSHIP_VALUE_ALIASES.items() for alias in aliases}
    )
    if (is_invalid := is_member.isna()).any():
        raise InputError(
            f"column {column.name!r} must be 1 for a member and 0 for a non-member, but record "
            f"{is_invalid.argmax() + 1:,} has {format_redacted_cells(column[is_invalid], 3)}.",
            code="invalid-membership-value",
        )
    return is_member.astype(bool)


def _match_date_formats(
    values: Iterable[object], known_by_key: dict[Hashable, Any]
) -> dict[Hashable, Any]:
    """Map `values` to known ISO dates by the day/month order with more matches, if any."""
    if not any(
        isinstance(key, str) and re.fullmatch(ISO_DATE_PATTERN, key) for key in known_by_key
    ):
        return {}
    texts = pd.Series([value for value in values if isinstance(value, str)], dtype="str")
    day_first, month_first = (
        {
            normalize_value(text): known_by_key[key]
            for text, day in zip(texts, days, strict=True)
            if (key := normalize_value(day)) is not None and key in known_by_key
        }
        for days in parse_day_and_month_first(texts)
    )
    if len(day_first) == len(month_first) and day_first != month_first:
        return {}
    return max(day_first, month_first, key=len)


def _get_prefix(name: Hashable) -> str:
    match = _PREFIX.match(str(name).strip())
    return match[0] if match else ""


def _normalize_flags(column: pd.Series) -> pd.Series:
    return column.dropna().astype("str").str.strip().str.lower().str.removesuffix(".0")


def _is_indicator(column: pd.Series) -> bool:
    flags = _normalize_flags(column.head(1000))
    return not flags.empty and bool(flags.isin(["0", "1", "false", "true"]).all())


def _is_rare(column: pd.Series) -> bool:
    """Whether an indicator is set in too few records to be named."""
    set_count = _normalize_flags(column).isin(["1", "true"]).sum()
    return bool(set_count < min(MIN_SHARED_RECORD_COUNT, len(column) / 4))
