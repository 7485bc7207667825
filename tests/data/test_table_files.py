"""Each variant of a table file gives the original records, or an error that names the cause."""

import re
from functools import cache
from pathlib import Path

import pandas as pd
import pytest
from error_codes import raises_code
from sample_tables import (
    make_people_table,
    split_features_and_labels,
    train_people_model,
)
from table_loading import load_split

from leakmeter.data.dataset import DataConfig
from leakmeter.models.config import ModelConfig
from leakmeter.models.registry import load_model

pytestmark = [pytest.mark.unit, pytest.mark.usefixtures("empty_working_directory")]


@cache
def get_people_schema():
    return load_model(train_people_model(), ModelConfig()).target.schema


def load_people(source):
    return load_split(source, get_people_schema(), DataConfig(), "members")


def assert_equals_people_table(split):
    """Assert that the model's inputs and the labels are those of the in-memory table."""
    features, labels = split_features_and_labels(make_people_table())
    pd.testing.assert_frame_equal(split.features, features, check_dtype=False, check_exact=True)
    assert split.labels.tolist() == labels.tolist()
    assert not split.mismatches


def format_csv(table, **options):
    return table.to_csv(index=False, **options)


def convert_to_upper_case(table):
    texts = {name: table[name].astype(str).str.upper() for name in ("city", "risk", "owner")}
    return table.assign(**texts).rename(columns=lambda name: name.upper().replace(" ", "_"))


def add_thousands_separators(table):
    amounts = table["monthly income"].map("{:,.2f}".format, na_action="ignore")
    return table.assign(**{"monthly income": amounts})


def format_european_csv(table):
    amounts = add_thousands_separators(table)["monthly income"].str.translate(
        str.maketrans(",.", ".,")
    )
    return format_csv(table.assign(**{"monthly income": amounts + " €"}), sep=";")


CSV_VARIANTS = {
    "clean": lambda table: format_csv(table).encode(),
    "with-index": lambda table: table.to_csv().encode(),
    "row-names": lambda table: table.to_csv(index_label=False).encode(),
    "semicolons": lambda table: format_csv(table, sep=";").encode(),
    "decimal-commas": lambda table: format_csv(table, sep=";", decimal=",").encode(),
    "quoted-decimal-commas": lambda table: format_csv(table, decimal=",").encode(),
    "thousands": lambda table: format_csv(add_thousands_separators(table)).encode(),
    "european-money": lambda table: format_european_csv(table).encode("cp1252"),
    "windows-1252": lambda table: format_csv(table, lineterminator="\r\n").encode("cp1252"),
    "byte-order-mark": lambda table: format_csv(table.iloc[:, 1:]).encode("utf-8-sig"),
    "utf-16-tabs": lambda table: format_csv(table, sep="\t").encode("utf-16"),
    "title": lambda table: f"Customers, as of March\n\n{format_csv(table, sep=';')}".encode(),
    "padded-title": lambda table: f"Customers,,,,,\n,,,,,\n{format_csv(table)}".encode(),
    "footer": lambda table: f"{format_csv(table)}\nExported on Monday\n".encode(),
    "empty-rows": lambda table: format_csv(table).replace("\n", "\n\n,,,,,\n", 20).encode(),
    "two-headers": lambda table: (format_csv(table[:250]) + format_csv(table[250:])).encode(),
    "letter-case": lambda table: format_csv(convert_to_upper_case(table)).encode(),
    "spaces": lambda table: format_csv(table).replace(",", " , ").encode(),
    "trailing-periods": lambda table: format_csv(table.assign(risk=table.risk + ".")).encode(),
    "missing-value-markers": lambda table: format_csv(table, na_rep="N/A").encode(),
    "reversed-columns": lambda table: format_csv(table.iloc[:, ::-1]).encode(),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_gives_original_records(variant):
    Path("a.csv").write_bytes(CSV_VARIANTS[variant](make_people_table()))
    assert_equals_people_table(load_people("a.csv"))


def write_workbook_with_title(table, path):
    with pd.ExcelWriter(path, engine="openpyxl") as writer:
        pd.DataFrame({"About": ["Customers", "March"], "By": "Sales"}).to_excel(writer, index=False)
        convert_to_upper_case(table).to_excel(
            writer, sheet_name="Data", startrow=2, startcol=1, index=False
        )
        writer.sheets["Data"]["A1"] = "Customers"


WRITERS = {
    "tsv": lambda table, path: table.to_csv(path, sep="\t", index=False),
    "xlsx": lambda table, path: table.to_excel(path, index=False),
    "XLSX": write_workbook_with_title,
    "parquet": lambda table, path: table.set_index("id").to_parquet(path),
    "jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "json": lambda table, path: table.to_json(path, orient="records"),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_file_format_gives_original_records(suffix):
    WRITERS[suffix](make_people_table(), path := Path(f"a.{suffix}"))
    assert_equals_people_table(load_people(path))


# The error code, a pattern for what the message must name, and a function that formats the file.
INVALID_FILES = [
    (
        "unknown-categories",
        "'city'.*'Munich'",
        lambda table: format_csv(table.replace("München", "Munich")),
    ),
    ("unknown-labels", "'H'", lambda table: format_csv(table.replace("High", "H"))),
    ("missing-feature-column", "'age'", lambda table: format_csv(table.drop(columns="age"))),
    (
        "missing-feature-column",
        "'age', 'monthly income'",
        lambda table: format_csv(table, header=False),
    ),
    (
        "non-numeric-value",
        "'age'.*record 4 .*'xxxxx'",
        lambda table: format_csv(
            table.assign(age=table.age.astype(str).mask(table.index == 3, "forty"))
        ),
    ),
    (
        "missing-labels",
        "record 3 ",
        lambda table: format_csv(table.assign(risk=table.risk.mask(table.index == 2))),
    ),
    (
        "ambiguous-label-column",
        "'risk', 'guess'",
        lambda table: format_csv(table.assign(guess=table.risk)),
    ),
    ("duplicate-column", "'age'", lambda table: format_csv(table.rename(columns={"id": "age"}))),
    (
        "ambiguous-decimal-mark",
        r"'1\.500'",
        lambda table: format_csv(table.assign(**{"monthly income": "1.500"}), sep=";"),
    ),
    (
        "unreadable-file",
        "line 18002",
        lambda table: format_csv(pd.concat([table] * 60)) + "1,2,3,4,5,6,7,8\n",
    ),
    (
        "too-many-cells-in-record",
        "record 5 ",
        lambda table: (
            format_csv(table[:4]) + "4,30,1,5,Oslo,True,Low\n" + format_csv(table, header=False)
        ),
    ),
    ("no-records", "", lambda table: format_csv(table[:0])),
    ("empty-file", "", lambda table: "\n\n"),
]


@pytest.mark.parametrize(("code", "pattern", "format_file"), INVALID_FILES)
def test_invalid_csv_error_names_file_and_cause(code, pattern, format_file):
    Path("invalid.csv").write_text(format_file(make_people_table()), "utf-8")
    with raises_code(code) as error_info:
        load_people("invalid.csv")
    error_info.match(rf"members in invalid\.csv.*{pattern}")


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("a.xlsx", "unreadable-file"),
        ("a.parquet", "unreadable-file"),
        ("a.jsonl", "invalid-json"),
        ("a.npz", "unreadable-file"),
        ("a.docx", "unknown-file-type"),
    ],
)
def test_corrupt_file_error_names_file(name, code):
    Path(name).write_bytes(b"PK\x03\x04 truncated")
    with raises_code(code) as error_info:
        load_people(name)
    error_info.match(f"members in {name}")


@pytest.mark.parametrize(
    ("role", "column", "row_count", "expected"),
    [
        ("members", "city", 2, ["2 .* members .*'city'"]),
        ("non-members", "city", 5, []),
        ("non-members", "city", 30, ["30 .* non-members .*'city'"]),
        ("non-members", "risk", 3, []),
        ("non-members", "risk", 30, ["30 .* non-members .*label"]),
    ],
)
def test_unknown_values_are_mismatches_unless_rare_in_non_members(
    role, column, row_count, expected
):
    table = make_people_table()
    table.loc[: row_count - 1, column] = "Other"
    split = load_split(table, get_people_schema(), DataConfig("risk"), role)
    assert len(split.mismatches) == len(expected)
    for mismatch, pattern in zip(split.mismatches, expected, strict=True):
        assert re.match(pattern, mismatch.measurement)


def test_list_column_is_unused():
    make_people_table(30).assign(tags=[["x", "y"]] * 30).to_json(
        "a.jsonl", orient="records", lines=True
    )
    assert load_people("a.jsonl").unused_columns == ["id", "tags"]


def test_column_of_uncomputed_formulas_is_rejected():
    make_people_table(30).assign(city="=A1").to_excel("a.xlsx", index=False)
    with raises_code("empty-feature-column") as error_info:
        load_people("a.xlsx")
    error_info.match("'city'")
