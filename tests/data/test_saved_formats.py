"""The layouts and conventions that spreadsheets, pandas and NumPy give a file."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from error_codes import raises_code
from scipy import sparse
from table_loading import load_split

from leakmeter.data.dataset import DataConfig, InputSchema
from leakmeter.data.tables.reader import read_numeric_table
from leakmeter.data.tables.sample import load_sample
from leakmeter.data.texts.loading import load_corpus, read_text_records

pytestmark = [pytest.mark.unit, pytest.mark.usefixtures("empty_working_directory")]

NUMBERS = pd.DataFrame({"a": np.arange(12) * 1.5, "b": np.arange(12) % 5, "y": np.arange(12) % 2})
TEXTS = ["one, two", "three; four", "five"]


def write_file(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read_responses(source):
    return [text.response for text in read_text_records(source, "members")[0]]


def load_members(path, schema=None, label="y", template=None):
    return load_split(path, schema or InputSchema(), DataConfig(label), "members", template)


def test_thousands_separator_after_sampled_rows_is_not_decimal_point():
    rows = "".join(f"{index // 60};0,5;1\n" for index in range(40_000))
    assert (
        load_members(write_file("a.csv", f"a;b;y\n{rows}1.234;0,5;1\n")).features.a.iloc[-1] == 1234
    )
    with raises_code("ambiguous-decimal-mark") as error_info:
        load_members(write_file("b.csv", f"a;b;y\n{rows.replace('0,5', '5')}1.234;5;1\n"))
    error_info.match("record 40,001")


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table", "list"])
def test_json_is_read_in_each_pandas_orient(orient):
    def format_json(frame):
        if orient == "list":
            return json.dumps(frame.to_dict("list"))
        return frame.to_json(orient=orient, indent=2)

    split = load_members(write_file("a.json", format_json(NUMBERS)))
    pd.testing.assert_frame_equal(split.features, NUMBERS[["a", "b"]])
    assert read_responses(write_file("b.json", format_json(pd.DataFrame({"text": TEXTS})))) == TEXTS


def test_json_columns_may_be_keyed_by_string_index():
    texts = [f"Text number {index}." for index in range(12)]
    frame = pd.DataFrame({"text": texts}).rename(index="patient-{}".format)
    assert read_responses(write_file("a.json", frame.to_json())) == texts


def test_json_lines_objects_may_span_lines():
    indented = [json.dumps({"text": text, "tags": [{"n": 1}]}, indent=2) for text in TEXTS]
    assert read_responses(write_file("a.jsonl", "\n".join(indented))) == TEXTS
    assert read_responses(write_file("one.json", indented[0])) == TEXTS[:1]


@pytest.mark.parametrize("indent", [None, 0, 2])
@pytest.mark.parametrize("separator", ["", "\r", "\n\n  ", "\n\ufeff"])
def test_json_documents_are_not_split_inside_strings(indent, separator):
    texts = ['a}{"b": 1}', "}{", '] [{ "c', "} {", "null\n"]
    documents = (json.dumps({"text": text, "tags": [None, 1]}, indent=indent) for text in texts)
    assert read_responses(write_file("a.jsonl", separator.join(documents))) == texts


def test_json_lines_may_be_scalars():
    assert read_responses(write_file("a.jsonl", '"a"\nnull\n42\nNaN\n"b"\n')) == [
        "a",
        "",
        "42",
        "",
        "b",
    ]


def test_truncated_json_line_is_named():
    with raises_code("invalid-json") as error_info:
        read_responses(write_file("a.jsonl", '"a"\n[{"role": "user"}\n"b"\n"c"\n'))
    error_info.match("line 2 ")


def test_padded_quoted_cell_with_separator_is_read_as_with_skipinitialspace():
    path = write_file("a.csv", 'a, "b", y\n1, "p, q", 0\n2, r, 1\n')
    expected = pd.read_csv(path, skipinitialspace=True).drop(columns="y")
    pd.testing.assert_frame_equal(load_members(path).features, expected)


def test_padded_quoted_cell_after_sampled_rows_is_one_cell():
    path = write_file("a.csv", "a, b, y\n" + "1, r, 0\n" * 40_000 + '2, "p, q", 1\n')
    assert load_members(path).features.iloc[-1].tolist() == [2, "p, q"]


def test_savetxt_sparse_and_embedding_files_give_original_array():
    X, schema = (
        NUMBERS[["a", "b"]].to_numpy(),
        InputSchema("array", feature_count=2, classes=[0, 1]),
    )
    np.savetxt("a.txt", NUMBERS)
    embedded = pd.DataFrame({"embedding": X.tolist(), "y": NUMBERS.y})
    embedded.to_parquet("a.parquet")
    embedded.to_json("a.jsonl", orient="records", lines=True)
    for name in ("a.txt", "a.parquet", "a.jsonl"):
        np.testing.assert_array_equal(load_members(name, schema, None).features, X)
    sparse.save_npz("a.npz", sparse.csr_matrix(X))
    np.testing.assert_array_equal(load_sample("a.npz", schema, None, "data").features.toarray(), X)


def test_totals_row_is_dropped_for_regression_label():
    table = NUMBERS.to_csv() + "Total," + ",".join(map(str, NUMBERS.sum()))
    assert (
        len(
            load_members(
                write_file("a.csv", table),
                InputSchema(feature_names=["a", "b"], is_regression=True),
            )
        )
        == 12
    )


def test_first_record_with_missing_value_is_not_header():
    table = "?,0,0\n" + NUMBERS.to_csv(header=False, index=False)
    assert len(load_members(write_file("a.data", table), label="3")) == 13


def test_unclosed_quote_never_merges_records():
    rows = [("note", "y"), ('"Hello', 0), ("there", 1), ('he said" and left', 0)]
    tsv_content, csv_content = (
        "".join(f"{note}{separator}{label}\n" for note, label in rows) for separator in "\t,"
    )
    assert load_members(write_file("a.tsv", tsv_content)).features.note.tolist() == [
        note for note, _ in rows[1:]
    ]
    with raises_code("invalid-quoting") as error_info:
        load_members(write_file("a.csv", csv_content))
    error_info.match("line 2 ")


def test_cell_may_exceed_default_csv_field_limit():
    table = pd.DataFrame({"note": ["word, " * 40_000, "short"], "y": [0, 1]})
    assert load_members(write_file("a.csv", table.to_csv(index=False))).features.note.equals(
        table.note
    )


def test_duplicate_columns_in_unused_sheet_are_ignored():
    with pd.ExcelWriter("a.xlsx") as writer:
        pd.DataFrame([["Sum", "Sum"], [1, 2]]).to_excel(writer, header=False, index=False)
        NUMBERS.to_excel(writer, sheet_name="Data", index=False)
    assert len(load_members("a.xlsx")) == 12


@pytest.mark.parametrize(
    "content",
    [
        "Text\nid,text\n1,a\n2,b\n",
        "Text,\n,\nid,text\n1,a\n2,b\n",
        "text,asked,kind\na,question,answer\nb,question,answer\n",
        "\ufefftext\na\n\ufefftext\nb\n",
    ],
    ids=["title", "padded-title", "categories", "concatenated"],
)
def test_header_is_found_if_other_rows_contain_column_names(content):
    assert read_responses(write_file("a.csv", content)) == ["a", "b"]


def test_directory_reader_skips_system_files_and_rejects_pdf():
    Path("docs/__MACOSX").mkdir(parents=True)
    for name in ("a.txt", "desktop.ini", "Thumbs.db", "~$a.docx", "__MACOSX/a.txt"):
        write_file(f"docs/{name}", name)
    assert read_responses("docs") == ["a.txt"]
    write_file("docs/b.pdf", "%PDF-1.4 with no zero byte")
    with raises_code("not-plain-text") as error_info:
        read_responses("docs")
    error_info.match(r"b\.pdf")


def test_numeric_group_column_of_text_csv_is_parsed():
    table = pd.DataFrame({"text": TEXTS, "age": [9, 10, 11], "member": [1, 1, 0]})
    sources = {"members": write_file("a.csv", table.to_csv(index=False))}
    corpus = load_corpus(sources, DataConfig(group="age"), read_text_records)
    assert corpus.splits["members"].groups.tolist() == [9, 10]


def test_ambiguous_date_order_is_rejected():
    template = load_members(write_file("a.csv", "day,y\n2024-01-02,1\n2024-03-04,0\n"))
    with raises_code("ambiguous-date-order"):
        load_members(write_file("b.csv", "day,y\n01/02/2024,1\n03/04/2024,0\n"), template=template)


def test_scores_resaved_by_spreadsheet_are_unchanged():
    scores = pd.DataFrame({"member": [True, False], "row": [0, 1], "headline": [0.25, -1.5]})
    scores["Remarks"] = "checked"
    content = "Scores\n" + scores.to_csv(sep=";", decimal=",", index=False).replace("True", "WAHR")
    pd.testing.assert_frame_equal(
        read_numeric_table(Path(write_file("a.csv", content)), ["row"]), scores
    )
