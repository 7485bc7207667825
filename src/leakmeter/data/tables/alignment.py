"""Converting a later input's column to the type and spelling of the first input's column."""

from dataclasses import dataclass, replace
from functools import partial

import pandas as pd

from leakmeter.data.dates import (
    SERIAL_DATE_RANGE,
    convert_serial_dates,
    infer_date_format,
    is_iso_date_column,
    parse_date_candidates,
)
from leakmeter.data.normalization import (
    format_column_names,
    is_text_column,
    match_known_values,
    trim_cells,
)
from leakmeter.data.tables.layout import DecimalMark, parse_numeric_column
from leakmeter.data.tables.parsing import (
    PANDAS_NA_VALUES,
    PREVIEW_ROW_COUNT,
    ParseRule,
    ParseSettings,
    infer_column_type,
    map_distinct_values,
    parse_column,
)
from leakmeter.errors import InputError

MAX_TYPO_FRACTION = 0.02
"""Variant spellings in up to this fraction of rows count as typos, and are left unchanged."""
MAX_ALIGNED_CATEGORY_COUNT = 10_000


@dataclass(frozen=True)
class AlignedColumn:
    """A column in the form of its template.

    Attributes:
        is_converted: Whether the type or the spelling had to be changed.
        unmatched_count: In a respelled column, the rows whose value the template lacks.
    """

    values: pd.Series
    is_converted: bool = False
    unmatched_count: int = 0


def align_column(
    column: pd.Series,
    template: pd.Series,
    decimal_mark: DecimalMark | None,
    settings: ParseSettings,
) -> AlignedColumn:
    """Convert an untyped `column` to the form of `template`."""
    if template.isna().all():
        return AlignedColumn(parse_column(column, decimal_mark, settings))
    is_boolean = pd.api.types.infer_dtype(template) == "boolean"
    if is_boolean or template.dtype.kind in "iuf":
        return _align_numbers(column, decimal_mark, is_boolean=is_boolean)
    if isinstance(template.dtype, pd.CategoricalDtype):
        return AlignedColumn(match_known_values(column, list(template.cat.categories))[0])
    if template.dtype.kind != "M" and not is_text_column(template):
        return AlignedColumn(parse_column(column, decimal_mark, settings))
    if (dates := _align_dates(column, template)) is not None:
        return dates
    if not is_text_column(column):
        texts = column.convert_dtypes().astype("str")
        return replace(align_texts(texts, template), is_converted=True)
    has_na_words = not PANDAS_NA_VALUES.isdisjoint(column.unique())
    if has_na_words and not settings.check_rule(ParseRule.KEEP_NA_WORDS):
        categories = set(trim_cells(pd.Series(template.unique())))
        column = column.mask(column.isin(PANDAS_NA_VALUES - categories))
    return align_texts(column, template)


def align_texts(column: pd.Series, template: pd.Series) -> AlignedColumn:
    """Give `column` the padding, the case and the missing values of `template`."""
    categories = pd.Series(template.unique()).dropna()
    if (column.isin(categories) | column.isna()).all():
        return AlignedColumn(column)
    padded = map_distinct_values(column, partial(_copy_padding, categories=categories))
    if len(categories) > MAX_ALIGNED_CATEGORY_COUNT:
        return AlignedColumn(padded, is_converted=not padded.equals(column))
    respelled, unknown_counts = match_known_values(padded, list(categories))
    if not template.hasnans:
        respelled = respelled.where(respelled.notna(), padded)
    is_changed = padded.notna() & (respelled != padded)
    if is_changed.mean() <= MAX_TYPO_FRACTION:
        return AlignedColumn(padded, is_converted=not padded.equals(column))
    is_respelled = (is_changed & respelled.notna()).any()
    return AlignedColumn(
        respelled.astype("str"),
        is_converted=True,
        unmatched_count=int(unknown_counts.sum()) if is_respelled else 0,
    )


def _align_numbers(
    column: pd.Series, decimal_mark: DecimalMark | None, *, is_boolean: bool
) -> AlignedColumn:
    if is_text_column(column):
        column = column.mask(column.isin(PANDAS_NA_VALUES))
        column = map_distinct_values(column, infer_column_type) if decimal_mark == "." else column
    numbers = parse_numeric_column(column, decimal_mark, required=True)
    if is_boolean and numbers.dropna().isin([0, 1]).all():
        numbers = numbers.astype(float).map({0.0: False, 1.0: True})
    elif numbers.dtype.kind == "b":
        numbers = numbers.astype(int)
    return AlignedColumn(numbers, is_converted=numbers.dtype.kind != column.dtype.kind)


def _copy_padding(texts: pd.Series, categories: pd.Series) -> pd.Series:
    """Add or remove the space after a separator, if only one of two files has it throughout."""
    is_padded, template_is_padded = (
        part.dropna().str.startswith(" ") for part in (texts, categories)
    )
    if template_is_padded.all() and not is_padded.any():
        return " " + texts
    if is_padded.all() and not template_is_padded.any():
        return (trimmed := trim_cells(texts)).mask(trimmed == "")
    return texts


def _align_dates(column: pd.Series, template: pd.Series) -> AlignedColumn | None:
    """Convert dates to the format of `template`, or return None if no conversion applies."""
    preview = template.loc[template.first_valid_index() :].head(PREVIEW_ROW_COUNT)
    if not parse_date_candidates(trim_cells(preview)):
        return None
    is_typed = template.dtype.kind == "M"
    template = trim_cells(template.drop_duplicates().dropna())
    if column.dtype.kind == "O":
        column = trim_cells(column)
        column = column.mask(column.astype("str").isin(PANDAS_NA_VALUES)).infer_objects()
    are_both_iso = is_iso_date_column(template) and is_iso_date_column(column)
    if are_both_iso or not (template_candidates := parse_date_candidates(template)):
        return None
    if column.isna().all():
        return AlignedColumn(column.astype(object).astype(template.dtype))
    if column.dtype.kind in "if" and column.dropna().between(*SERIAL_DATE_RANGE).all():
        candidates = [convert_serial_dates(column)]
    else:
        candidates = parse_date_candidates(column)
    are_texts = not is_typed and is_text_column(column)
    if are_texts and (
        not candidates or _share_date_format(column, candidates, template, template_candidates)
    ):
        return None
    name = format_column_names([column.name])
    if len(candidates) > 1:
        raise InputError(
            f"column {name} never shows whether the day or the month comes first. Write its dates "
            "as 2024-01-31.",
            code="ambiguous-date-order",
        )
    if candidates and is_typed:
        return AlignedColumn(candidates[0], is_converted=column.dtype.kind != "M")
    date_format = None if is_typed else infer_date_format(template, template_candidates[0])
    if candidates and date_format and len(template_candidates) == 1:
        return AlignedColumn(candidates[0].dt.strftime(date_format), is_converted=True)
    raise InputError(
        f"column {name} does not have the date format of the other input. Write the dates of both "
        "in the format that training read.",
        code="date-format-mismatch",
    )


def _share_date_format(
    texts: pd.Series,
    candidates: list[pd.Series],
    template: pd.Series,
    template_candidates: list[pd.Series],
) -> bool:
    """Whether two columns have the same separators, and can have the same order of fields."""
    shapes, template_shapes = (
        set(part.dropna().head(PREVIEW_ROW_COUNT).str.replace(r"\d{1,2}|[^\W\d]+", "0", regex=True))
        for part in (texts, template)
    )
    is_order_ambiguous = len(candidates) > 1 or len(template_candidates) > 1
    return not shapes.isdisjoint(template_shapes) and (
        is_order_ambiguous
        or _starts_with_day(texts, candidates[0])
        == _starts_with_day(template, template_candidates[0])
    )


def _starts_with_day(texts: pd.Series, dates: pd.Series) -> bool:
    first_fields = pd.to_numeric(texts.str.extract(r"^(\d+)")[0])
    return bool((first_fields == dates.dt.day)[texts.notna()].all())
