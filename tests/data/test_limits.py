"""Input over a size limit is rejected before it is read. benchmarks/limits.py uses real sizes."""

import json
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from error_codes import raises_code
from PIL import Image
from table_loading import load_split

from leakmeter.data import files, images
from leakmeter.data.dataset import DataConfig, InputSchema
from leakmeter.data.texts.loading import read_text_records
from leakmeter.models.serving.request_templates import parse_request_template
from leakmeter.runtime import http

pytestmark = pytest.mark.unit

TABLE = pd.DataFrame({"text": ["some words"] * 10, "x": 1.5, "y": [0, 1] * 5})
WRITERS = {
    "csv": lambda path: TABLE.to_csv(path, index=False),
    "xlsx": lambda path: TABLE.to_excel(path, index=False),
    "parquet": TABLE.to_parquet,
    "jsonl": lambda path: TABLE.to_json(path, orient="records", lines=True),
    "json": lambda path: TABLE.to_json(path, orient="records"),
}


def read_table(path):
    return load_split(path, InputSchema(), DataConfig("y"), "members")


def read_texts(path):
    return read_text_records(path, "members")[0]


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    ("read_file", "limit_name", "actual_size", "code"),
    [
        (read_table, "MAX_RECORDS", 10, "too-many-records"),
        (read_texts, "MAX_TEXTS", 10, "too-many-records"),
        (read_texts, "MAX_TEXT_CHARACTERS", 10, "text-too-long"),
        *(
            (read_file, "MAX_COLUMNS", 3, "too-many-columns")
            for read_file in (read_table, read_texts)
        ),
        *((read_file, "MAX_CELLS", 30, "too-many-cells") for read_file in (read_table, read_texts)),
    ],
)
def test_each_format_is_accepted_at_limit_and_rejected_above(
    suffix, read_file, limit_name, actual_size, code, tmp_path, monkeypatch
):
    WRITERS[suffix](path := tmp_path / f"a.{suffix}")
    monkeypatch.setattr(files, limit_name, actual_size)
    assert len(read_file(path)) == 10
    monkeypatch.setattr(files, limit_name, actual_size - 1)
    with raises_code(code) as error_info:
        read_file(path)
    error_info.match(f"over {actual_size - 1} ")


def write_oversized_sparse_file(path):
    with path.open("wb") as file:
        file.truncate(files.MAX_FILE_BYTES + 1)


def write_archive_with_inflated_size(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("X.npy", "")
        archive.infolist()[0].file_size = 2**40


def write_huge_array_header(path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("X.npy", "w") as member:
        header = {"descr": "<f8", "fortran_order": False, "shape": (2**28, 2**28)}
        np.lib.format.write_array_header_1_0(member, header)


def write_workbook_with_last_cell(path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active["XFD1048576"] = "x"
    workbook.save(path)


def create_text_writer(content):
    return lambda path: path.write_text(content)


@pytest.mark.parametrize(
    ("name", "write_file", "code", "pattern"),
    [
        ("a.csv", write_oversized_sparse_file, "file-too-large", "16 GiB"),
        ("a.npz", write_archive_with_inflated_size, "file-too-large", "16 GiB"),
        ("a.xlsx", write_archive_with_inflated_size, "file-too-large", "2 GiB"),
        ("a.npz", write_huge_array_header, "out-of-memory", r"a\.npz"),
        ("a.xlsx", write_workbook_with_last_cell, "sheet-too-large", "'Sheet'"),
        (
            "a.csv",
            lambda path: path.write_text("x" * (files.MAX_LINE_CHARACTERS + 1)),
            "line-too-long",
            "line 1 ",
        ),
        (
            "a.jsonl",
            create_text_writer('{"y": 1}\n' + "[" * 101 + "]" * 101),
            "nesting-too-deep",
            "line 2 ",
        ),
        ("a.json", create_text_writer("[" * 100_000), "nesting-too-deep", "line 1 "),
        ("a.csv.gz", create_text_writer(""), "compressed-file", r"a\.csv\.gz"),
    ],
)
def test_oversized_or_compressed_file_is_rejected(name, write_file, code, pattern, tmp_path):
    write_file(tmp_path / name)
    with raises_code(code) as error_info:
        read_table(tmp_path / name)
    error_info.match(pattern)


def test_oversized_document_in_directory_is_rejected_before_reading(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(2**33)
    with raises_code("text-too-long") as error_info:
        read_texts(tmp_path)
    error_info.match(r"a\.txt.*2,000,000")


def test_config_file_and_request_template_have_size_limits(run_cli, tmp_path):
    write_oversized_sparse_file(path := tmp_path / "a.toml")
    _, _, stderr = run_cli(["audit", "--config", str(path)])
    assert "1 MiB" in stderr
    assert stderr.endswith("[file-too-large]\n")
    with raises_code("file-too-large") as error_info:
        parse_request_template(path)
    error_info.match("1 MiB")
    with raises_code("request-template-too-deep"):
        parse_request_template("[" * 101 + json.dumps("$rows") + "]" * 101)


def test_pixel_limit_applies_to_embedded_image(tmp_path, monkeypatch):
    Image.new("RGB", (8, 8)).save(path := tmp_path / "a.png")
    entries = [{"image": {"bytes": path.read_bytes()}, "text": "black"}]
    assert images.read_image_text_pairs(entries, "members")[0][0].decode_image().size == (8, 8)
    monkeypatch.setattr(images, "MAX_PIXELS", 63)
    with raises_code("image-too-large") as error_info:
        images.read_image_text_pairs(entries, "members")
    error_info.match("record 1")


def test_guide_documents_each_limit():
    guide = (Path(__file__).parents[2] / "docs" / "guide.md").read_text("utf-8")
    for module in (files, images, http):
        for name, limit in vars(module).items():
            if name.startswith("MAX_"):
                formatted_bytes = f"{limit >> 30} GiB" if limit >> 30 else f"{limit >> 20} MiB"
                assert (formatted_bytes if "BYTES" in name else f"{limit:,}") in guide, name
