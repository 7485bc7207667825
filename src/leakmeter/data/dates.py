"""Parsing dates in the formats that spreadsheets write."""

import re
import warnings

import pandas as pd
from pandas.tseries.api import guess_datetime_format

ISO_DATE_PATTERN = r"\d{4}-\d\d-\d\d"
_MONTH_NAME = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[A-Za-z]*"
_DAY_AND_MONTH = rf"(?:\d\d?[-./ ]+(?:\d\d?|{_MONTH_NAME})|{_MONTH_NAME}[-./ ]+\d\d?)"
# dateutil also makes dates of strings such as "1.2.3", so only these shapes are passed to it.
_DATE_PATTERN = (
    rf"\s*(?:\d{{4}}[-./ ]+\d\d?[-./ ]+\d\d?|{_DAY_AND_MONTH}[-./, ]+(?:\d\d){{1,2}})"
    r"(?: +\d\d?:[\d:]+(?: ?[AaPp][Mm])?)?\s*"
)
# Spreadsheets count days from this date. The ranges are 1901 to 2099, and 1954 to 2050.
_SERIAL_EPOCH = "1899-12-30"
SERIAL_DATE_RANGE = (367, 73_050)
_TYPICAL_SERIAL_DATE_RANGE = (20_000, 55_000)
_DATE_COLUMN_NAME = re.compile(r"(?i)date|datum|fecha|dob|birth|timestamp|_(at|on)\s*$")


def could_be_serial_dates(column: pd.Series) -> bool:
    """Return whether the range and name of a numeric column fit spreadsheet serial dates."""
    if column.dtype.kind not in "if":
        return False
    has_date_name = _DATE_COLUMN_NAME.search(str(column.name)) and column.max() > 10_000
    low, high = SERIAL_DATE_RANGE if has_date_name else _TYPICAL_SERIAL_DATE_RANGE
    return bool(low <= column.min() <= column.max() <= high)


def convert_serial_dates(column: pd.Series) -> pd.Series:
    """Convert a spreadsheet's day counts to dates, to the nearest second."""
    return pd.to_datetime(column, unit="D", origin=_SERIAL_EPOCH).dt.round("s").dt.as_unit("us")


def infer_date_format(texts: pd.Series, dates: pd.Series) -> str | None:
    """Return the `strftime` format that turns `dates` into `texts`, if there is one."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        formats = [guess_datetime_format(texts.iloc[0], dayfirst) for dayfirst in (False, True)]
    matching_formats = (
        date_format
        for date_format in formats
        if date_format and (dates.dt.strftime(date_format) == texts).all()
    )
    return next(matching_formats, None)


def parse_day_and_month_first(texts: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Return `texts` as dates with the day first, and with the month first. Failures are NaT."""
    texts = texts.astype("str")
    texts = texts.where(texts.str.fullmatch(_DATE_PATTERN)).str.strip()
    texts = texts.str.replace(r"[-./, ]+", " ", regex=True)
    # Two-digit years follow strptime. dateutil's century would depend on the current date.
    texts = texts.str.replace(
        r"^((?:\d\d?|[A-Za-z]+) \w+ )(\d\d)\b",
        lambda match: f"{match[1]}{19 if match[2] >= '69' else 20}{match[2]}",
        regex=True,
    )
    # `dayfirst` is only a preference, so the order is enforced by rewriting to ISO 8601.
    day_first, month_first = (
        pd.to_datetime(
            texts.str.replace(r"^(\d\d?) (\d\d?) (\d{4})", iso_order, regex=True),
            format="mixed",
            errors="coerce",
        ).dt.as_unit("us")
        for iso_order in (r"\3-\2-\1", r"\3-\1-\2")
    )
    return day_first, month_first


def parse_date_candidates(column: pd.Series) -> list[pd.Series]:
    """Return each parse under which every value of `column` is a date.

    There are two if no value shows whether the day or the month comes first.
    """
    if column.dtype.kind == "M":
        return [column]
    texts = column.dropna()
    if column.dtype.kind != "O" or texts.empty or not pd.api.types.is_string_dtype(texts):
        return []
    if is_iso_date_column(texts):
        try:
            return [pd.to_datetime(column, format="ISO8601")]
        except ValueError:
            return []
    if not texts.head(100).str.fullmatch(_DATE_PATTERN).all():
        return []
    codes, distinct = pd.factorize(column)
    candidates = [
        dates for dates in parse_day_and_month_first(pd.Series(distinct)) if dates.notna().all()
    ]
    if len(candidates) == 2 and candidates[0].equals(candidates[1]):
        candidates.pop()
    return [
        pd.Series(dates.array.take(codes, allow_fill=True), column.index) for dates in candidates
    ]


def is_iso_date_column(column: pd.Series) -> bool:
    """Return whether every value of `column` is a string that starts with YYYY-MM-DD."""
    texts = column.dropna()
    return (
        pd.api.types.is_string_dtype(texts)
        and not texts.empty
        and all_match_pattern(texts, rf"{ISO_DATE_PATTERN}[\s\S]*")
    )


def all_match_pattern(texts: pd.Series, pattern: str) -> bool:
    """Return whether `pattern` fully matches every text. The first 100 are tested first."""
    return all(part.str.fullmatch(pattern).all() for part in (texts.head(100), texts))
