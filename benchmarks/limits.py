"""Test each input limit at its value and one above, in a process with limited memory and time.

At the limit a file must be read, unless it needs more than --memory. Otherwise it must be rejected
with an InputError. The exit status is 1 if any case does not. `--tiny` lowers the limits.
"""

import json
import math
import multiprocessing
import resource
import sys
import tempfile
import time
import zipfile
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import harness
import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
from loopback_servers import JsonHandler, run_mock_server
from PIL import Image
from table_loading import load_split

from leakmeter import InputError
from leakmeter.data import files, images
from leakmeter.data.dataset import DataConfig, InputSchema
from leakmeter.data.texts.loading import load_corpus, read_text_records
from leakmeter.runtime import http

MEBIBYTE = 2**20


class LimitCase(NamedTuple):
    """The limit `module.constant_name`, and a file of a given size that tests it."""

    module: ModuleType
    constant_name: str
    suffix: str
    write_file: Callable[[Path, int], object]
    read_file: Callable[[Path], object]
    tiny_limit: int = 100


class FileHandler(JsonHandler):
    def do_GET(self):
        with suppress(ConnectionError):  # The client disconnects at its limit.
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + self.server.file_path.read_bytes())


def read_table(path):
    load_split(path, InputSchema(), DataConfig("y"), "members")


def read_texts(path):
    load_corpus({"candidates": path, "non-members": ["other"]}, DataConfig(), read_text_records)


def read_image(path):
    images.read_image_text_pairs([(path, "a caption")], "members")[0][0].decode_image()


def read_http_response(path):
    with run_mock_server(FileHandler, file_path=path) as server:
        client = http.JsonHttpClient(http.parse_url(server.root), None, http.RequestLimits())
        client.send_request("", None, len)


def write_csv_records(path, row_count):
    path.write_text("x,y\n" + "2.5,1\n" * row_count)


def write_parquet_records(path, row_count, column_count=2):
    columns = {f"x{index}": pyarrow.nulls(row_count) for index in range(column_count - 1)}
    pyarrow.parquet.write_table(pyarrow.table(columns | {"y": np.ones(row_count, np.int8)}), path)


def write_parquet_cells(path, cell_count):
    write_parquet_records(path, math.ceil(cell_count / 200), 200)


def write_wide_csv(path, column_count):
    header = ";".join([*(f"x{index}" for index in range(column_count - 1)), "y"])
    path.write_text(header + f"\n{'0,5;' * (column_count - 1)}1" * 100)


def write_sparse_file(path, byte_count):
    with path.open("wb") as file:
        file.truncate(byte_count)


def write_padded_workbook(path, byte_count):
    pd.DataFrame({"x": [1, 2], "y": [0, 1]}).to_excel(path, index=False)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        padding_bytes = byte_count - sum(entry.file_size for entry in archive.infolist())
        with archive.open("xl/media/padding", "w", force_zip64=True) as member:
            for offset in range(0, padding_bytes, MEBIBYTE):
                member.write(bytes(min(MEBIBYTE, padding_bytes - offset)))


def write_sparse_sheet(path, cell_count):
    with pd.ExcelWriter(path, engine="openpyxl") as workbook:
        pd.DataFrame({"x": [1, 2], "y": [0, 1]}).to_excel(workbook, index=False)
        workbook.sheets["Sheet1"].cell(math.ceil(cell_count / 100), 100, " ")


def write_long_line(path, character_count):
    path.write_text(f"x,y\n{'a' * (character_count - 2)},1\n")


def write_text_lines(path, text_count):
    path.write_text(('{"text": "a"}\n' if path.suffix == ".jsonl" else "a text\n") * text_count)


def write_long_text(path, character_count):
    path.write_text(f"text\n{'a' * character_count}\n")


def write_nested_json(path, depth):
    path.write_text('{"text": "a", "more": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}")


def write_image(path, pixel_count):
    Image.new("RGB", (10_000, math.ceil(pixel_count / 10_000))).save(path, compress_level=1)


def write_toml_comment(path, byte_count):
    path.write_text("#" * byte_count)


def write_json_string(path, byte_count):
    path.write_text(json.dumps("a" * (byte_count - 2)))


CASES = {
    "records-csv": LimitCase(files, "MAX_RECORDS", "csv", write_csv_records, read_table),
    "records-parquet": LimitCase(
        files, "MAX_RECORDS", "parquet", write_parquet_records, read_table
    ),
    "columns": LimitCase(files, "MAX_COLUMNS", "csv", write_wide_csv, read_table),
    "cells": LimitCase(files, "MAX_CELLS", "parquet", write_parquet_cells, read_table),
    "file": LimitCase(files, "MAX_FILE_BYTES", "csv", write_sparse_file, read_table),
    "workbook": LimitCase(
        files, "MAX_WORKBOOK_BYTES", "xlsx", write_padded_workbook, read_table, 100_000
    ),
    "sheet": LimitCase(files, "MAX_SHEET_CELLS", "xlsx", write_sparse_sheet, read_table, 1000),
    "line": LimitCase(files, "MAX_LINE_CHARACTERS", "csv", write_long_line, read_table),
    "texts-txt": LimitCase(files, "MAX_TEXTS", "txt", write_text_lines, read_texts),
    "texts-jsonl": LimitCase(files, "MAX_TEXTS", "jsonl", write_text_lines, read_texts),
    "characters": LimitCase(files, "MAX_TEXT_CHARACTERS", "csv", write_long_text, read_texts),
    "nesting": LimitCase(files, "MAX_NESTING_DEPTH", "jsonl", write_nested_json, read_texts),
    "pixels": LimitCase(images, "MAX_PIXELS", "png", write_image, read_image, 20_000),
    "settings": LimitCase(
        files, "MAX_SETTINGS_BYTES", "toml", write_toml_comment, files.read_settings_file
    ),
    "response": LimitCase(
        http, "MAX_RESPONSE_BYTES", "json", write_json_string, read_http_response
    ),
}
OVER_MEMORY_CASES = ("cells", "file")
FULL_DEFAULTS = {"start_method": "spawn"}
TINY_DEFAULTS = {
    "start_method": "forkserver",  # Imports the libraries only once.
    "cases": [name for name in CASES if name not in OVER_MEMORY_CASES],
}


def read_in_child(name: str, path: Path, limit: int, max_memory_bytes: int, results) -> None:
    """Put the outcome, CPU seconds and peak GiB of reading `path` into the queue `results`."""
    case = CASES[name]
    setattr(case.module, case.constant_name, limit)
    resource.setrlimit(resource.RLIMIT_AS, (max_memory_bytes, max_memory_bytes))
    start_time = time.process_time()
    try:
        case.read_file(path)
        outcome = "read"
    except InputError as error:
        cause = str(error).replace(f"{path.parent}/", "").rpartition(": ")[2]
        outcome = f"rejected: {cause} [{error.code}]"
    peak_kibibytes = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    results.put((outcome, time.process_time() - start_time, peak_kibibytes / 2**20))


def measure_read(name: str, size: int, limit: int, arguments: Namespace) -> tuple:
    context = multiprocessing.get_context(arguments.start_method)
    with tempfile.TemporaryDirectory() as directory:
        CASES[name].write_file(path := Path(directory, f"input.{CASES[name].suffix}"), size)
        results = context.SimpleQueue()
        process = context.Process(
            target=read_in_child, args=(name, path, limit, arguments.memory * 2**30, results)
        )
        process.start()
        process.join(arguments.timeout)
        process.kill()
        return ("crashed or timed out", np.nan, np.nan) if results.empty() else results.get()


def main() -> None:
    parser = harness.create_parser(__doc__, reads_data=False)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--memory", type=int, default=6, help="GiB of address space")
    parser.add_argument("--timeout", type=float, default=180, help="seconds for each file")
    arguments = harness.parse_arguments(parser, FULL_DEFAULTS, TINY_DEFAULTS)
    failure_count = 0
    print("| Limit | Size | CPU time | Peak memory | Outcome |\n|---|---|---|---|---|")
    for name in arguments.cases:
        case = CASES[name]
        limit = getattr(case.module, case.constant_name)
        if arguments.tiny:
            limit = min(limit, case.tiny_limit)
        for size in (limit, limit + 1):
            outcome, seconds, gibibytes = measure_read(name, size, limit, arguments)
            expected = "rejected" if size > limit or name in OVER_MEMORY_CASES else "read"
            failure_count += not outcome.startswith(expected)
            cells = name, f"{size:,}", f"{seconds:.1f} s", f"{gibibytes:.1f} GiB", outcome
            print(f"| {' | '.join(cells)} |", flush=True)
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main()
