"""Spreadsheet conventions: title rows, headers, totals and localized numbers."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Literal

import numpy as np
import pandas as pd

from leakmeter.data import files
from leakmeter.data.normalization import (
    BOOLEAN_LITERALS,
    MISSING_VALUE_MARKERS,
    YES_NO_LITERALS,
    format_column_names,
    normalize_name,
    normalize_value,
)
from leakmeter.errors import InputError, format_redacted_cells

DecimalMark = Literal[".", ","]

# 1,234 and 1.234 are each either about 1000 or about 1, depending on the locale.
AMBIGUOUS_NUMBER_PATTERN = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
_NUMBER_TEMPLATE = (
    r"[+-]?(([0-9]+|[1-9][0-9]{0,2}(GROUP[0-9]{2,3})*GROUP[0-9]{3})(MARK[0-9]*)?|MARK[0-9]+)"
    r"(e[+-]?[0-9]+)?|[+-]?inf(inity)?"
)
_NUMBER_PATTERN_BY_MARK: dict[DecimalMark, str] = {
    ".": _NUMBER_TEMPLATE.replace("GROUP", ",").replace("MARK", r"\."),
    ",": _NUMBER_TEMPLATE.replace("GROUP", r"\.").replace("MARK", ","),
}
_MAX_MARK_SAMPLE_COLUMN_COUNT = 1000
MAX_HEADER_SEARCH_ROWS = 100
StringRows = Sequence[Sequence[str]]
_TOTAL_LABEL_PATTERN = r"(?i)\s*((grand |sub)?total\w*|sum\w{0,3}|gesamt\w*)\W*"


def infer_decimal_mark(columns: Iterable[Sequence[str]]) -> DecimalMark | None:
    """Return the decimal mark that the unambiguous numeric columns agree on, or None."""
    punctuated_columns = (cells for cells in columns if re.search("[.,]", "".join(cells)))
    distinct_cells = [
        list(set(cells)) for cells in islice(punctuated_columns, _MAX_MARK_SAMPLE_COLUMN_COUNT)
    ]
    stripped = _strip_number_formatting(pd.Series(distinct_cells, dtype=object).explode())
    stripped = stripped[~stripped.isin(MISSING_VALUE_MARKERS)]
    fits_point, fits_comma = (
        stripped.str.fullmatch(pattern).groupby(level=0).all()
        for pattern in _NUMBER_PATTERN_BY_MARK.values()
    )
    point_votes = set(fits_point[fits_point != fits_comma])
    return ("." if point_votes.pop() else ",") if len(point_votes) == 1 else None


def parse_numeric_column(
    texts: pd.Series, file_mark: DecimalMark | None, *, required: bool
) -> pd.Series:
    """Parse a column as numbers. Unless `required`, a non-numeric one is returned unchanged.

    Args:
        texts: The column, of any type.
        file_mark: The decimal mark of the rest of its file, for a column that fits either.
        required: Whether a non-numeric value raises InputError.
    """
    if pd.api.types.is_numeric_dtype(texts):
        return texts
    codes, distinct = pd.factorize(texts.astype("str"))
    stripped = _strip_number_formatting(pd.Series(distinct))
    is_blank = stripped.isin(MISSING_VALUE_MARKERS)
    booleans = stripped.map(BOOLEAN_LITERALS | YES_NO_LITERALS if required else BOOLEAN_LITERALS)
    digits = stripped[~is_blank & booleans.isna()]
    matches_by_mark = {
        mark: digits.str.fullmatch(pattern) for mark, pattern in _NUMBER_PATTERN_BY_MARK.items()
    }
    marks = [mark for mark, matches in matches_by_mark.items() if matches.all()]
    if not marks:
        if not required:
            return texts
        best_matches = max(matches_by_mark.values(), key=lambda matches: matches.sum())
        is_invalid = codes == best_matches.index[~best_matches][0]
        raise InputError(
            f"column {format_column_names([texts.name])} must hold numbers, but record "
            f"{texts.index[is_invalid][0] + 1:,} has {format_redacted_cells(texts[is_invalid])}. "
            "Write plain numbers there, such as 1234.5.",
            code="non-numeric-value",
        )
    ambiguous_codes = digits.index[digits.str.fullmatch(AMBIGUOUS_NUMBER_PATTERN)]
    if len(marks) == 2 and len(ambiguous_codes) and file_mark is None:
        is_ambiguous = codes == ambiguous_codes[0]
        raise InputError(
            f"in column {format_column_names([texts.name])}, record "
            f"{texts.index[is_ambiguous][0] + 1:,}, {format_redacted_cells(texts[is_ambiguous])} "
            "could have a decimal mark or a thousands separator. Save it with commas between "
            "columns, a decimal point and no thousands separators, or as Excel or Parquet.",
            code="ambiguous-decimal-mark",
        )
    mark = file_mark if file_mark in marks else marks[0]
    canonical = digits.str.replace("," if mark == "." else ".", "").str.replace(",", ".")
    is_integer = (
        not is_blank.any()
        and (codes >= 0).all()
        and canonical.str.fullmatch(r"[+-]?\d{1,18}").all()
    )
    # A float would round integers of over 15 digits.
    numbers = np.where(booleans.isna(), 0 if is_integer else np.nan, booleans).astype(
        int if is_integer else float
    )
    numbers[canonical.index] = canonical.to_numpy(object).astype(numbers.dtype)
    values = numbers[codes] if is_integer else np.append(numbers, np.nan)[codes]
    values = values.astype(bool) if is_integer and booleans.notna().all() else values
    return pd.Series(values, index=texts.index, name=texts.name)


def match_header_row(rows: StringRows, expected_names: Sequence[str]) -> tuple[int, int] | None:
    """Return the index of the row with the most `expected_names` and their count, or None."""
    expected_keys = set(map(normalize_name, expected_names))
    keys = [tuple(map(normalize_name, row)) for row in rows[:MAX_HEADER_SEARCH_ROWS]]
    # A word such as "question" may also be a category, but then it recurs down its column.
    occurrence_counts = Counter(
        cell for row in set(keys) for cell in enumerate(row) if cell[1] in expected_keys
    )

    if not occurrence_counts:
        return None

    def score_row(index: int) -> tuple[bool, int, bool]:
        matches = {cell for cell in enumerate(keys[index]) if cell in occurrence_counts}
        unique_count = sum(index == 0 or occurrence_counts[cell] == 1 for cell in matches)
        return bool(matches), unique_count, any(keys[index][1:])  # A title fills only one cell.

    best_index = max(range(len(keys)), key=score_row)
    return best_index, len(expected_keys & set(keys[best_index]))


def find_header(rows: StringRows, expected_names: Sequence[str]) -> tuple[int, list[str]]:
    """Return the row index of the first record, and the column names with their padding.

    Without a header, the columns are named 1, 2, 3 and so on.
    """
    files.validate_table_shape(1, max(map(len, rows), default=0))
    trimmed_rows = [[cell.strip() for cell in row] for row in rows[:MAX_HEADER_SEARCH_ROWS]]
    filled_counts = [sum(map(bool, row)) for row in trimmed_rows]
    if not any(filled_counts):
        raise InputError("it is empty.", code="empty-file")
    if match := match_header_row(rows, expected_names):
        start = match[0]
    else:
        modal_count = Counter(count for count in filled_counts if count).most_common(1)[0][0]
        # pandas leaves the cell above its index empty.
        start = next(
            index
            for index, count in enumerate(filled_counts)
            if count >= max(min(modal_count, 2), modal_count - 1)
        )
        if _is_record(trimmed_rows[start], trimmed_rows[start + 1 :]):
            return start, [str(index + 1) for index in range(len(rows[start]))]
    names = [
        name if name.strip() else f"Unnamed: {index}" for index, name in enumerate(rows[start])
    ]
    if duplicates := [name for name, count in Counter(map(str.strip, names)).items() if count > 1]:
        raise InputError(
            f"more than one column is called {format_column_names(duplicates, None, names)}. "
            "Rename the others.",
            code="duplicate-column",
        )
    return start + 1, names


def drop_non_data_cells(frame: pd.DataFrame, decimal_mark: DecimalMark | None) -> pd.DataFrame:
    """Drop empty rows and margin columns, repeated headers, and trailing notes or totals."""
    is_filled = frame.notna().to_numpy(copy=True)
    for index in np.flatnonzero([dtype.kind == "O" for dtype in frame.dtypes]):
        texts = frame.iloc[:, index].astype("str")
        is_filled[:, index] &= ~(texts.str.isspace() | (texts == ""))
    is_unnamed = frame.columns.astype(str).str.startswith("Unnamed")
    frame = frame.loc[:, ~is_unnamed | is_filled.any(axis=0)]
    filled_counts = is_filled.sum(axis=1)
    is_kept = filled_counts > 0
    if frame.shape[1]:
        for index in np.flatnonzero(frame.iloc[:, -1].isin([frame.columns[-1]])):
            is_kept[index] &= (frame.iloc[index] == frame.columns).mean() <= 0.5
    if frame.shape[1] > 2 and (filled_counts > 1).any():
        is_kept[np.flatnonzero(filled_counts > 1)[-1] + 1 :] = False
    frame = (frame if is_kept.all() else frame[is_kept]).reset_index(drop=True)
    return frame[:-1] if len(frame) > 5 and _ends_in_totals(frame, decimal_mark or ",") else frame


def _strip_number_formatting(texts: pd.Series) -> pd.Series:
    """Remove currency signs and digit-grouping spaces, and rewrite (1) and 1- as -1."""
    return (
        texts.astype("str")
        .str.normalize("NFKC")
        .str.lower()
        .str.replace("\u2212", "-")
        .str.replace('[$€£¥"]', "", regex=True)
        .str.strip()
        .str.replace("[ '\u2019]([0-9]{3})", r"\1", regex=True)
        .str.replace(r"^\( *(.+?) *\)$|^([\d.,]+)-$|^- +(.+)$", r"-\1\2\3", regex=True)
    )


def _is_record(row: Sequence[str], following_rows: StringRows) -> bool:
    """Return whether `row` is a record rather than a header."""
    numbers = [key for cell in row if isinstance(key := normalize_value(cell), float)]
    if len(numbers) > 1 and numbers == list(range(len(numbers))):
        return False  # pandas' names for the columns of an array.
    # A header has a word above a column of numbers, or else is short and does not recur below.
    columns = [
        [
            following_row[index]
            for following_row in following_rows
            if index < len(following_row)
            and following_row[index].lower() not in MISSING_VALUE_MARKERS
        ]
        for index in range(len(row))
    ]
    for cell, column in zip(row, columns, strict=True):
        is_word = cell.lower() not in MISSING_VALUE_MARKERS and not _is_numeric(cell)
        if is_word and column and all(map(_is_numeric, column)):
            return False
    recurs = any(cell in column for cell, column in zip(row, columns, strict=True))
    return recurs or any(map(_is_numeric, row)) or all(len(cell.split()) > 5 for cell in row)


def _is_numeric(cell: str) -> bool:
    return any(map(str.isdigit, cell)) and not cell.strip("0123456789+-.,eE ")


def _ends_in_totals(frame: pd.DataFrame, decimal_mark: DecimalMark) -> bool:
    """Return whether the last row holds the sums of the numeric columns."""
    last_row = frame.iloc[-1].astype("str")
    if last_row.notna().all() and not last_row.str.fullmatch(_TOTAL_LABEL_PATTERN).any():
        return False
    sum_matches = []
    for name in last_row.index[last_row.str.contains(r"\d")]:
        column = parse_numeric_column(frame[name], decimal_mark, required=False)
        summands = column[:-1]
        # Unless the sum exceeds every summand, any record could equal it.
        if column.dtype.kind in "if" and abs(summands.sum()) > summands.abs().max():
            sum_matches.append(np.isclose(column.iloc[-1], summands.sum(), rtol=1e-4))
        if not all(sum_matches):
            return False
    return bool(sum_matches)
