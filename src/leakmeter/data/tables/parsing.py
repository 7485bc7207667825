"""Inferring column types as `pandas.read_csv` does, with options that training may have used."""

import csv
import io
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import IntEnum, auto

import numpy as np
import pandas as pd
from pandas._libs.parsers import STR_NA_VALUES

from leakmeter.data.dates import (
    all_match_pattern,
    convert_serial_dates,
    could_be_serial_dates,
    is_iso_date_column,
    parse_date_candidates,
)
from leakmeter.data.normalization import (
    BOOLEAN_LITERALS,
    MISSING_VALUE_MARKERS,
    is_text_column,
    normalize_name,
    trim_cells,
)
from leakmeter.data.tables.layout import DecimalMark, parse_numeric_column

PANDAS_NA_VALUES = frozenset(STR_NA_VALUES)
PREVIEW_ROW_COUNT = 100
_NUMBER_WORDS = frozenset({*MISSING_VALUE_MARKERS, *BOOLEAN_LITERALS, "inf", "infinity"})


class ParseRule(IntEnum):
    """A departure from pandas' defaults, in the order in which an audit tries them."""

    MATCH_SECOND_INPUT = auto()
    """The second input, not the first, has the columns and the spelling that training read."""
    KEEP_COLUMN = auto()
    """An id or unit column is a feature."""
    TRIM_NAMES = auto()
    TRIM_CELLS = auto()
    PARSE_NUMBERS = auto()
    """Numbers with thousands separators, currency signs or missing markers are numbers."""
    MISSING_MARKER = auto()
    """A marker such as "?" is a missing value, as with `na_values`."""
    KEEP_NA_WORDS = auto()
    """Words such as "None" and "NA" are categories, as with `keep_default_na=False`."""
    PARSE_DATES = auto()
    ISO_DATES = auto()
    CODES_AS_TEXT = auto()
    """Digits with leading zeros are text, as with `dtype=str`."""
    DECIMAL_COMMAS_AS_TEXT = auto()
    UNIFY_SPELLING = auto()
    """Values that differ only in case or spacing are one category."""
    DISTINCT_LABELS = auto()
    """Labels that differ only in case or spacing are different classes."""
    SERIAL_DATES = auto()
    """Numbers are a spreadsheet's day counts."""


@dataclass(frozen=True, order=True)
class ParseOption:
    """A rule, with the normalized column name or the marker that it is limited to, if any."""

    rule: ParseRule
    argument: str = ""


@dataclass
class ParseSettings:
    """The options enabled for one parse, and those that would have changed its result."""

    enabled: frozenset[ParseOption] = frozenset()
    applicable: set[ParseOption] = field(default_factory=set)

    def check_rule(self, rule: ParseRule, argument: str = "") -> bool:
        """Record that the option applies to the table, and return whether it is enabled."""
        self.applicable.add(option := ParseOption(rule, argument))
        return option in self.enabled


MODEL_FREE_PARSE_OPTIONS = frozenset({ParseOption(ParseRule.PARSE_NUMBERS)})
"""The options for inputs that no model query can validate: saved predictions and samples."""


class ParseCache:
    """One table's parsed columns, so that new options reparse only the columns they affect."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, list[tuple[ParseSettings, pd.Series]]] = defaultdict(list)

    def parse_column(
        self, column: pd.Series, decimal_mark: DecimalMark | None, settings: ParseSettings
    ) -> pd.Series:
        """Return the result of `parse_column`, from an earlier call if that is equivalent."""
        for column_settings, parsed in self._entries[column.name]:
            if column_settings.applicable.isdisjoint(column_settings.enabled ^ settings.enabled):
                settings.applicable |= column_settings.applicable
                return parsed
        column_settings = ParseSettings(settings.enabled)
        parsed = parse_column(column, decimal_mark, column_settings)
        self._entries[column.name].append((column_settings, parsed))
        settings.applicable |= column_settings.applicable
        return parsed


def parse_column(
    column: pd.Series, decimal_mark: DecimalMark | None, settings: ParseSettings
) -> pd.Series:
    """Return `column` with pandas' types and missing values, except as `settings` enables."""
    if is_text_column(column):
        parsed = map_distinct_values(
            column, lambda texts: _parse_texts(texts, decimal_mark, settings)
        )
        is_unified = ParseOption(ParseRule.UNIFY_SPELLING) in settings.enabled & settings.applicable
        return _unify_spelling(parsed) if is_unified and is_text_column(parsed) else parsed
    if column.dtype == object:  # A column of mixed types, from a workbook or JSON.
        column = column.mask(column.astype("str").isin(PANDAS_NA_VALUES)).infer_objects()
        numbers = _convert_numbers(column, decimal_mark)
        if numbers is not None and settings.check_rule(ParseRule.PARSE_NUMBERS):
            column = numbers
    return _parse_dates(column, settings)


def map_distinct_values(column: pd.Series, convert: Callable[[pd.Series], pd.Series]) -> pd.Series:
    """Apply `convert` to the distinct values of `column`, indexed by the first row of each."""
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    first_rows = np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))
    converted = convert(values := pd.Series(distinct, first_rows, name=column.name))
    return column if converted.equals(values) else converted.take(codes).set_axis(column.index)


def infer_column_type(texts: pd.Series) -> pd.Series:
    """Return the numbers or booleans that pandas parses `texts` as, or else `texts` itself."""
    if _has_words(texts):
        return texts
    for part in (texts.head(PREVIEW_ROW_COUNT), texts):
        content = part.to_csv(index=False, header=False, quoting=csv.QUOTE_ALL)
        frame = pd.read_csv(
            io.StringIO(content), header=None, skip_blank_lines=False, low_memory=False
        )
        if is_text_column(parsed := frame[0]):
            return texts
    return parsed.set_axis(texts.index).rename(texts.name)


def _has_words(texts: pd.Series) -> bool:
    """Return whether the first values include a word, which cheaply rules out numbers."""
    cells = (str(cell).strip(' \t"+-').lower() for cell in texts.iloc[:PREVIEW_ROW_COUNT].tolist())
    return any(cell[:2].isalpha() and cell not in _NUMBER_WORDS for cell in cells)


def _convert_numbers(texts: pd.Series, decimal_mark: DecimalMark | None) -> pd.Series | None:
    """Return `texts` parsed as numbers in any spreadsheet format, or None if some are words."""
    preview = texts.head(PREVIEW_ROW_COUNT)
    if (
        _has_words(texts)
        or parse_numeric_column(preview, decimal_mark or ".", required=False).dtype.kind == "O"
    ):
        return None
    numbers = parse_numeric_column(texts, decimal_mark, required=False)
    return None if numbers.dtype.kind == "O" else numbers


def _parse_texts(
    texts: pd.Series, decimal_mark: DecimalMark | None, settings: ParseSettings
) -> pd.Series:
    trimmed = trim_cells(texts)
    is_marker = trimmed.str.lower().isin(MISSING_VALUE_MARKERS) & ~texts.isin(PANDAS_NA_VALUES)
    masked = texts.mask(texts.isin(PANDAS_NA_VALUES))
    # pandas' defaults cannot have read a file with decimal commas as numbers.
    has_local_numbers = (
        decimal_mark != "." and not is_marker.any() and texts.str.contains("[.,]").any()
    )
    if has_local_numbers and (numbers := _convert_numbers(masked, decimal_mark)) is not None:
        return masked if settings.check_rule(ParseRule.DECIMAL_COMMAS_AS_TEXT) else numbers

    digits = trimmed[masked.notna()]
    are_codes = all_match_pattern(digits, r"\d+") and digits.str.match(r"0\d").any()
    if are_codes and settings.check_rule(ParseRule.CODES_AS_TEXT, normalize_name(texts.name)):
        return trimmed.where(masked.notna())
    if not is_text_column(parsed := infer_column_type(masked)):
        return _parse_dates(parsed, settings)
    numbers = _convert_numbers(masked, decimal_mark)
    if numbers is not None and settings.check_rule(ParseRule.PARSE_NUMBERS):
        return numbers

    if not trimmed.equals(texts) and settings.check_rule(ParseRule.TRIM_CELLS):
        texts = trimmed.mask(trimmed == "")
    is_missing = texts.isin(PANDAS_NA_VALUES)
    if is_missing.any() and numbers is None and settings.check_rule(ParseRule.KEEP_NA_WORDS):
        is_missing[:] = False
    for marker in trimmed[is_marker].unique():
        if settings.check_rule(ParseRule.MISSING_MARKER, marker):
            is_missing |= trimmed == marker
    texts = texts.mask(is_missing)
    if texts.nunique() > trimmed[~is_missing].str.lower().nunique():
        settings.check_rule(ParseRule.UNIFY_SPELLING)  # `parse_column` has the counts to apply it.
    return _parse_dates(infer_column_type(texts), settings)


def _unify_spelling(column: pd.Series) -> pd.Series:
    """Give values that differ only in case or spacing their most frequent spelling."""
    spellings = column.value_counts().index.to_series()
    keys = trim_cells(spellings).str.lower()
    return column.map(spellings.groupby(keys.to_numpy()).transform("first"))


def _parse_dates(column: pd.Series, settings: ParseSettings) -> pd.Series:
    key = normalize_name(column.name)
    if could_be_serial_dates(column) and settings.check_rule(ParseRule.SERIAL_DATES, key):
        column = convert_serial_dates(column).astype("str")
    candidates = parse_date_candidates(trim_cells(column))
    if len(candidates) != 1:
        return column
    if column.dtype.kind != "M" and settings.check_rule(ParseRule.PARSE_DATES):
        return candidates[0]
    if not is_iso_date_column(column) and settings.check_rule(ParseRule.ISO_DATES):
        return candidates[0].astype("str")
    return column
