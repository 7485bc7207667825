"""By default, a CSV file is parsed as `pandas.read_csv` parses it."""

import pandas as pd
import pytest
from fuzzing import limit_examples
from hypothesis import given
from hypothesis import strategies as st
from table_loading import load_split

from leakmeter.data.dataset import DataConfig, InputSchema

pytestmark = pytest.mark.unit


@limit_examples(60)
@given(
    st.lists(
        st.tuples(st.floats(-1e9, 1e9), st.from_regex(r'x[a-zé ,;"\n]{0,8}x', fullmatch=True)),
        min_size=1,
        max_size=30,
    ),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "cp1252", "utf-16"]),
)
def test_table_round_trips_in_any_separator_and_encoding(
    tmp_path_factory, rows, separator, encoding
):
    table = pd.DataFrame(rows, columns=["amount", "note"]).assign(fraction=0.5)
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    table.assign(y=1).to_csv(path, sep=separator, encoding=encoding, index=False)
    split = load_split(path, InputSchema("table", list(table)), DataConfig(), "members")
    pd.testing.assert_frame_equal(split.features, table, check_exact=True)


CELLS_BY_KIND = {
    "integer": ["1", "-20", "007", "+3", "45000", "9" * 18],
    "float": ["0.1", "2.50", "1e3", "-.5", "7.", "inf", "1.234"],
    "boolean": ["True", "FALSE", "true", "yes", "WAHR"],
    "word": ["Oslo", "oslo", "New York", "Oslo ", '"a; b"', "$5", "12%"],
    "date": ["2024-01-31", "31/01/2024", "2024-02-01 10:00:00"],
}
MISSING_CELLS = ["", "?", "NA", "None", "none", "N/A", "null", "-", "nan", " ", "#N/A"]


@st.composite
def draw_csv(draw):
    columns = []
    for _ in range(3):
        cells = CELLS_BY_KIND[draw(st.sampled_from(list(CELLS_BY_KIND)))]
        cells = draw(st.lists(st.sampled_from(cells), min_size=1, max_size=3))
        cells += draw(st.lists(st.sampled_from(MISSING_CELLS), max_size=1))
        columns.append(draw(st.lists(st.sampled_from(cells), min_size=6, max_size=6)))
    separator = draw(st.sampled_from([",", ", ", " , "]))
    header = draw(st.sampled_from([",", separator])).join(["Age", "b c", "d", "weight", "y"])
    rows = (separator.join([*row, "0.5", "1"]) for row in zip(*columns, strict=True))
    return "\n".join([header, *rows])


@limit_examples(60)
@given(draw_csv())
def test_default_parse_equals_read_csv(tmp_path_factory, content):
    (path := tmp_path_factory.getbasetemp() / "parity.csv").write_text(content)
    features = load_split(path, InputSchema(), DataConfig("y"), "members").features
    pd.testing.assert_frame_equal(features, pd.read_csv(path).iloc[:, :-1], check_exact=True)
