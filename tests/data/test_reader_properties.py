"""For arbitrary file content, each reader returns the correct records or raises InputError."""

import csv
import io
import json
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from fuzzing import corrupt_bytes, generate_json, join_fragments, limit_examples, mutate_json
from hypothesis import example, given
from hypothesis import strategies as st
from table_loading import load_split

from leakmeter import InputError
from leakmeter.data.dataset import DataConfig, InputSchema
from leakmeter.data.images import read_image_text_pairs
from leakmeter.data.tables.layout import find_header
from leakmeter.data.tables.predictions import split_by_membership
from leakmeter.data.tables.sample import load_sample
from leakmeter.data.texts.loading import load_corpus, read_text_records

pytestmark = pytest.mark.unit


@pytest.fixture(scope="module")
def module_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def run_all_readers(path):
    named_schema = InputSchema("table", ["a"], numeric_columns=frozenset("a"), classes=[0, 1])
    for read in (
        lambda: load_split(path, named_schema, DataConfig(), "members"),
        lambda: load_split(path, InputSchema(), DataConfig("y", "a", "a"), "members"),
        lambda: load_sample(path, InputSchema("array", feature_count=1), None, "data"),
        lambda: split_by_membership(path),
        lambda: load_corpus({"members": path}, DataConfig(), read_text_records),
        lambda: read_image_text_pairs(path, "members"),
    ):
        with suppress(InputError):
            read()


CELLS = ("a", "y", "text", "member", "1", "0", "1.234", "2,5", "?", "é", "1/2/24", "Total", "1e999")


@limit_examples(40)
@given(
    st.sampled_from(["", "a,y\n", "a;y;text\n", "text\tmember\n", "file_name,text\n"]),
    join_fragments(*CELLS, *',,;\t" \n\n\n\r\0'),
)
def test_arbitrary_delimited_file_raises_only_input_error(module_directory, header, body):
    (path := module_directory / "a.csv").write_bytes((header + body).encode())
    run_all_readers(path)


FIELDS = ("a", "y", "text", "member", "data", "columns", "0", "file_name", "bytes")


@limit_examples(40)
@given(st.lists(generate_json(*FIELDS), max_size=3), st.sampled_from(["a.json", "a.jsonl"]))
@example([{"a": [1], "y": {"a": 1}, "text": "x", "member": []}] * 2, "a.json")
def test_arbitrary_json_file_raises_only_input_error(module_directory, values, name):
    (path := module_directory / name).write_text("\n".join(map(json.dumps, values)))
    run_all_readers(path)


@limit_examples(10)
@given(st.data())
@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "npz"])
def test_corrupt_binary_file_raises_only_input_error(module_directory, suffix, data):
    table, file = pd.DataFrame({"a": [1.5, 2.5], "y": [0, 1], "text": "x"}), io.BytesIO()
    writers = {"parquet": table.to_parquet, "xlsx": table.to_excel}
    writers.get(suffix, lambda file: np.savez(file, X=table[["a"]], y=table.y))(file)
    (path := module_directory / f"a.{suffix}").write_bytes(
        data.draw(corrupt_bytes(file.getvalue()[:4000]))
    )
    run_all_readers(path)


@limit_examples(40)
@given(
    st.lists(
        join_fragments(*"ab é,;|\t\"'\n=", max_size=8).map("x{}x".format), min_size=1, max_size=6
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from(["", "Export, March\n\n", "sep=;\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_table_and_text_readers_return_same_cells(
    module_directory, notes, separator, title, quoting
):
    table = pd.DataFrame({"text": notes, "y": 1})
    path = module_directory / "a.csv"
    path.write_text(title + table.to_csv(sep=separator, quoting=quoting, index=False), "utf-8")
    assert (
        load_split(path, InputSchema(), DataConfig("y"), "members").features.text.tolist() == notes
    )
    assert [text.response for text in read_text_records(path, "members")[0]] == notes


@limit_examples(60)
@given(
    st.lists(st.lists(st.sampled_from([*CELLS, "", " "]), max_size=4), max_size=6), st.booleans()
)
def test_header_has_distinct_names_and_valid_row_index(rows, has_expected_name):
    with suppress(InputError):
        start, names = find_header(rows, ["a"] if has_expected_name else [])
        assert 0 <= start <= len(rows)
        assert len(set(names)) == len(names) > 0


CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": [{"text": "Yes"}]}]
ENTRIES = [
    {"messages": CHAT},
    {"system": "s", "history": [["a", "b"]], "prompt": "p", "completion": "c"},
    {"prompt": CHAT[:1], "chosen": CHAT, "rejected": str(CHAT)},
]


@limit_examples(80)
@given(
    st.sampled_from(ENTRIES).flatmap(
        lambda entry: mutate_json(entry, ("role", "content", "[{", "-1"))
    )
)
def test_mutated_entry_is_valid_text_or_rejected(entry):
    with suppress(InputError):
        (text,), _, _ = read_text_records([entry], "members")
        assert text.is_blank or (str(text).strip() and text.to_entry())
