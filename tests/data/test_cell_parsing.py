"""Parsing numbers, dates and categories in any locale's format, and hashing records."""

from contextlib import suppress
from datetime import date

import numpy as np
import pandas as pd
import pytest
from fuzzing import join_fragments, limit_examples
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from leakmeter import InputError
from leakmeter.data.dataset import hash_rows
from leakmeter.data.dates import parse_date_candidates
from leakmeter.data.normalization import match_known_values
from leakmeter.data.tables.layout import parse_numeric_column

pytestmark = pytest.mark.unit


@limit_examples(60)
@given(
    join_fragments(*"0119.,-+e ()€'٣", "000", "inf", "9" * 19, max_size=6),
    st.sampled_from([".", ",", None]),
)
def test_numeric_cell_equals_python_float_or_is_rejected(cell, decimal_mark):
    with suppress(InputError):
        (number,) = parse_numeric_column(pd.Series([cell]), decimal_mark, required=True)
        with suppress(ValueError):
            expected = float(cell)
            assert number == expected or decimal_mark == "," or abs(number) > 2**53


@limit_examples(20)
@given(st.lists(st.integers(-(10**18) + 1, 10**18 - 1), min_size=1, max_size=5))
def test_large_integers_keep_every_digit(numbers):
    cells = pd.Series([f"{number:,}" for number in numbers])
    assert parse_numeric_column(cells, ".", required=True).tolist() == numbers


@limit_examples(20)
@given(
    st.lists(st.dates(date(1970, 1, 1), date(2060, 1, 1)), min_size=1, max_size=5),
    st.sampled_from(
        ["%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y %H:%M", "%d-%b-%y", "%B %d, %Y", "%Y/%m/%d"]
    ),
)
def test_date_candidates_include_original_dates(days, date_format):
    candidates = parse_date_candidates(pd.Series([day.strftime(date_format) for day in days]))
    assert days in [candidate.dt.date.tolist() for candidate in candidates]


@limit_examples(60)
@given(
    st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=20),
    st.sampled_from([("", "."), (",", "."), (".", ","), ("\u00a0", ","), ("'", "."), ("", ",")]),
)
def test_localized_numbers_round_trip(cents, separators):
    translation = str.maketrans(dict(zip(",.", separators, strict=True)))
    texts = pd.Series([f"{amount / 100:,.2f}".translate(translation) for amount in cents])
    assert parse_numeric_column(texts, None, required=True).tolist() == [
        amount / 100 for amount in cents
    ]


@pytest.mark.parametrize("cells", [["31.01.2024", "01.02.2024"], ["1/31/24", "2/1/24"]])
def test_dates_match_known_iso_dates(cells):
    known_dates = ["2024-01-31", "2024-02-01", "2024-01-02"]
    assert match_known_values(pd.Series(cells), known_dates)[0].tolist() == known_dates[:2]


def test_ambiguous_date_matches_no_known_date():
    assert match_known_values(pd.Series(["01/02/2024"]), ["2024-02-01", "2024-01-02"])[1].sum() == 1


def test_known_values_that_differ_in_case_stay_distinct():
    assert match_known_values(pd.Series(["a", "A"]), ["A", "a"])[0].tolist() == ["a", "A"]


@limit_examples(60)
@given(st.lists(st.tuples(*[st.integers(0, 2)] * 3), min_size=1, max_size=30))
@pytest.mark.parametrize("container", [np.array, pd.DataFrame, sparse.csr_matrix])
def test_row_hashes_are_equal_only_for_equal_rows(container, rows):
    hashes = hash_rows(container(np.array(rows, dtype=float)))
    assert len(set(rows)) == len(set(hashes)) == len(set(zip(rows, hashes, strict=True)))
