"""Reading delimited files, workbooks, JSON, Parquet and NumPy files into raw tables."""

import csv
import re
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import islice, zip_longest
from pathlib import Path
from typing import Literal, Self

import numpy as np
import pandas as pd
import pyarrow
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook
from scipy import sparse

from leakmeter.data import files
from leakmeter.data.json_records import read_json_records
from leakmeter.data.tables.layout import (
    MAX_HEADER_SEARCH_ROWS,
    DecimalMark,
    StringRows,
    drop_non_data_cells,
    find_header,
    infer_decimal_mark,
    match_header_row,
    parse_numeric_column,
)
from leakmeter.errors import InputError, format_name_list, prefix_errors

SEPARATORS = (",", ";", "\t", "|")
NO_SEPARATOR = "\x1f"
MAX_SNIFFED_LINE_COUNT = 20
MAX_SNIFFED_CHARACTER_COUNT = 20_000
MAX_SAMPLED_CELL_COUNT = 100_000
# Unambiguous numbers, whose column pandas' fast parser may convert.
_PLAIN_NUMBER_PATTERN = r" *[+-]?(0|[1-9]\d{0,17})(MARK\d+)?([eE][+-]?\d+)?|"


@dataclass(frozen=True)
class DelimitedFile:
    """A delimited text file and its dialect.

    `iter_rows` reads headers and texts, because pandas drops stray quotation marks and needs rows
    of equal length. `read_frame` reads tables, at twice the speed and in half the memory.

    Attributes:
        separator: The delimiter, or `NO_SEPARATOR` for a single column.
        quoting: `csv.QUOTE_MINIMAL` or `csv.QUOTE_NONE`.
        skip_initial_space: Whether spaces after a separator are excluded from the cell.
    """

    path: Path
    encoding: str
    separator: str = NO_SEPARATOR
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL
    skip_initial_space: bool = True

    @classmethod
    def from_path(
        cls,
        path: Path,
        expected_names: Sequence[str],
        decoder: files.TextDecoder,
        *,
        is_prose: bool,
    ) -> Self:
        """Detect the encoding and the dialect of `path`.

        Args:
            path: The file.
            expected_names: Column names that identify the header row.
            decoder: Chooses the encoding.
            is_prose: Whether to require such a header, since prose has commas in any dialect.
        """
        file = cls(path, decoder.resolve_encoding(path))
        # CleverCSV alone would split a single column of prose at its commas.
        candidates = [
            separator
            for separator in (*SEPARATORS, NO_SEPARATOR)
            if replace(file, separator=separator).has_header(expected_names)
        ]
        if is_prose and not candidates:
            raise InputError(
                "it has no header that names a text. Call the column 'text', or name it with "
                "--text-column. A file with just one text on each line should end in .txt.",
                code="missing-text-header",
            )
        lines = list(islice(files.iter_file_lines(path, file.encoding), 2 * MAX_HEADER_SEARCH_ROWS))
        file = replace(file, separator=_detect_separator(lines, candidates))
        # Many TSV files are unquoted, so a cell may begin with a literal quotation mark.
        if file.separator == "\t" and '"' not in lines[0]:
            try:
                file.validate_quotes()
            except InputError:
                return replace(file, quoting=csv.QUOTE_NONE)
        return file

    def has_header(self, expected_names: Sequence[str]) -> bool:
        """Return whether `separator` splits a row into cells that include an expected name."""
        rows = self.read_preview()
        files.validate_table_shape(1, max(map(len, rows), default=0) if len(rows) > 1 else 1)
        match = match_header_row(rows, expected_names)
        return match is not None and (len(rows[match[0]]) > 1 or self.separator == NO_SEPARATOR)

    def iter_rows(self, *, strict: bool = False) -> Iterator[list[str]]:
        """Yield each row's cells. With `strict`, a stray quotation mark raises InputError."""
        csv.field_size_limit(max(csv.field_size_limit(), files.MAX_LINE_CHARACTERS))
        reader = csv.reader(
            files.iter_file_lines(self.path, self.encoding),
            delimiter=self.separator,
            quoting=self.quoting,
            skipinitialspace=self.skip_initial_space,
            strict=strict,
        )
        line_number = 1
        try:
            for row in reader:
                yield row
                line_number = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"line {line_number:,} cannot be read ({error}). Put quotes around any cell that "
                "holds a quotation mark, and write the mark twice.",
                code="invalid-quoting",
            ) from error

    def validate_quotes(self) -> None:
        """Reject a quotation mark that opens a cell and does not close it."""
        deque(self.iter_rows(strict=True), maxlen=0)

    def read_preview(self, row_count: int = MAX_HEADER_SEARCH_ROWS) -> list[list[str]]:
        """Return the first rows, among which the header must be."""
        return list(islice(self.iter_rows(), row_count))

    def read_text_records(self, expected_names: Sequence[str]) -> list[dict[str, str]]:
        """Return each non-blank row as a dict by column name, with its cells unconverted."""
        start, names = find_header(self.read_preview(), expected_names)
        names = [name.strip() for name in names]
        # A text's leading space is content, so it is skipped only if the header has one too.
        header = replace(self, skip_initial_space=False).read_preview()[start - 1]
        file = replace(self, skip_initial_space=any(name.startswith(" ") for name in header[1:]))
        rows = islice(file.iter_rows(strict=True), start, None)
        data_rows = (row for row in rows if any(map(str.strip, row)) and row != header)
        records = list(islice(data_rows, files.MAX_TEXTS + 1))
        files.validate_table_shape(len(records), len(names), files.MAX_TEXTS)
        _reject_extra_cells(records, len(names))
        return [dict(zip(names, row + [""] * len(names), strict=False)) for row in records]

    def read_frame(
        self, start: int, names: list[str], numeric_names: set[str], decimal_mark: DecimalMark
    ) -> pd.DataFrame:
        """Read the rows from index `start`. Columns outside `numeric_names` stay text."""
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            return pd.read_csv(
                self.path,
                encoding=self.encoding,
                sep=self.separator,
                quoting=self.quoting,
                skipinitialspace=self.skip_initial_space,
                skiprows=start,
                nrows=min(files.MAX_RECORDS, files.MAX_CELLS // len(names)) + 1,
                names=names,
                index_col=False,
                dtype={name: "str" for name in names if name not in numeric_names},
                decimal=decimal_mark,
                keep_default_na=False,
                na_values=[""],
            )


@dataclass(frozen=True)
class RawTable:
    """A table before its columns are converted.

    Attributes:
        frame: The records.
        is_typed: Whether the source stores types. If not, text columns may hold numbers.
        decimal_mark: The decimal mark of numbers stored as text, or None if it is unknown.
        decoder: The decoder of a table that was read before it reached an `InputLoader`.
    """

    frame: pd.DataFrame
    is_typed: bool = True
    decimal_mark: DecimalMark | None = "."
    decoder: files.TextDecoder | None = None


def read_data_file(
    path: Path,
    expected_names: Sequence[str],
    decoder: files.TextDecoder,
    *,
    has_labels: bool = True,
) -> RawTable | tuple[np.ndarray | sparse.spmatrix, np.ndarray | None]:
    """Read a table, or the features and labels of a NumPy file.

    Args:
        path: The file, whose suffix gives its format.
        expected_names: Column names that identify the header row.
        decoder: Chooses the encoding of a delimited file.
        has_labels: Whether a NumPy file must include labels.
    """
    with files.guard_file_read(path) as suffix:
        if suffix == ".npz":
            return _read_arrays(path, has_labels)
        if suffix == ".npy" and not has_labels:
            return np.load(path, allow_pickle=False), None
        if suffix in files.PARQUET_SUFFIXES:
            files.validate_parquet_size(path, files.MAX_RECORDS)
            frame = pd.read_parquet(path)
            pyarrow.default_memory_pool().release_unused()  # Arrow retains a second copy.
            return RawTable(frame.reset_index(drop=frame.index.names == [None]))
        if suffix in files.JSON_SUFFIXES:
            return _read_json(path, expected_names)
        if suffix in files.WORKBOOK_SUFFIXES:
            return _build_untyped_table(read_sheet(path, expected_names, 2))
        if suffix in files.DELIMITED_SUFFIXES:
            file = DelimitedFile.from_path(path, expected_names, decoder, is_prose=False)
            return _read_delimited(file, expected_names)
    raise InputError(
        "its type is unknown. Use .csv, .tsv, .xlsx, .parquet, .jsonl or .npz.",
        code="unknown-file-type",
    )


def read_numeric_table(path: Path, needed: Sequence[str]) -> pd.DataFrame:
    """Read a table that leakmeter wrote, whose `needed` columns must be numeric.

    A spreadsheet may have saved it again in another dialect.
    """
    with prefix_errors(str(path)):
        table = read_data_file(path, needed, files.TextDecoder())
        if isinstance(table, RawTable):
            table = replace(table, frame=table.frame.rename(columns=str.strip))
        if not isinstance(table, RawTable) or set(needed) - set(table.frame):
            raise InputError(
                f"it lacks one of the columns {format_name_list(needed)}. Restore it.",
                code="missing-column",
            )
        return table.frame.apply(
            lambda column: parse_numeric_column(
                column, table.decimal_mark, required=column.name in needed
            )
        )


def read_sheet(path: Path, expected_names: Sequence[str], min_column_count: int) -> pd.DataFrame:
    """Return the cells of the one sheet whose header best matches `expected_names`."""
    files.validate_uncompressed_size(path, files.MAX_WORKBOOK_BYTES, "Save it as CSV or Parquet.")
    with CalamineWorkbook.from_path(path) as workbook:
        sheets = {title: _load_sheet(workbook, title) for title in workbook.sheet_names}
    previews = {
        title: [
            [str(cell).strip() for cell in row]
            for row in islice(_iter_nonempty_rows(sheet), MAX_HEADER_SEARCH_ROWS)
        ]
        for title, sheet in sheets.items()
        if sheet.height > 1 and sheet.width >= min_column_count
    }
    if not previews:
        raise InputError("there are no records.", code="no-records")
    match_counts = {
        title: (match_header_row(preview, expected_names) or (0, 0))[1]
        for title, preview in previews.items()
    }
    best_titles = [
        title for title, count in match_counts.items() if count == max(match_counts.values())
    ]
    if len(best_titles) != 1:
        raise InputError(
            f"it has {len(best_titles)} sheets that could hold the records "
            f"({format_name_list(best_titles)}). Save the one that you mean as a file of its own.",
            code="ambiguous-sheet",
        )
    start, names = find_header(previews[best_titles[0]], expected_names)
    rows = list(islice(_iter_nonempty_rows(sheets[best_titles[0]]), start, None))
    frame = pd.DataFrame(rows, columns=names, dtype=object)
    return frame.mask(frame == "")


def _reject_extra_cells(records: StringRows, column_count: int) -> None:
    """Reject a record with a non-blank cell after the first `column_count`."""
    for record_number, record in enumerate(records, start=1):
        if any(map(str.strip, record[column_count:])):
            raise InputError(
                f"record {record_number:,} has more cells than the header. Put quotes around any "
                "value that holds the separator.",
                code="too-many-cells-in-record",
            )


def _detect_separator(lines: Sequence[str], candidates: Sequence[str]) -> str:
    """Detect the separator of `lines` among `candidates`, or among all if that is empty."""
    # A title in the first lines would mislead the detection.
    lines = [line for line in lines if line.strip()][-MAX_SNIFFED_LINE_COUNT:]
    sample = "".join(lines)
    candidates = candidates or [separator for separator in SEPARATORS if separator in sample]
    if not candidates:  # NumPy's savetxt separates with spaces.
        return " " if len({len(line.split()) for line in lines[1:]}) == 1 else NO_SEPARATOR
    if len(candidates) == 1:
        return candidates[0]
    import clevercsv

    dialect = clevercsv.Sniffer().sniff(sample[-MAX_SNIFFED_CHARACTER_COUNT:], candidates)
    detected = (dialect.delimiter or NO_SEPARATOR) if dialect else candidates[0]
    return detected if detected in candidates else candidates[0]


def _load_sheet(workbook: CalamineWorkbook, title: str) -> CalamineSheet:
    try:
        sheet = workbook.get_sheet_by_name(title, load_merged_cells=False)
        if sheet.height * sheet.width <= files.MAX_SHEET_CELLS:
            return sheet
    except CalamineError as error:
        if "limit exceeded" not in str(error):
            raise
    raise InputError(
        f"the sheet {title!r} spans over {files.MAX_SHEET_CELLS:,} cells. Clear any stray cell "
        "far from the records, or save them as CSV or Parquet.",
        code="sheet-too-large",
    )


def _iter_nonempty_rows(sheet: CalamineSheet) -> Iterator[list[object]]:
    return (
        list(map(_restore_cell_type, row)) for row in sheet.iter_rows() if row.count("") < len(row)
    )


def _restore_cell_type(cell: object) -> object:
    """Convert whole floats to int, since workbooks store only floats, and dates to Timestamp."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return int(cell)
    return pd.Timestamp(cell) if isinstance(cell, date) else cell


def _read_delimited(file: DelimitedFile, expected_names: Sequence[str]) -> RawTable:
    """Read a table. Its first rows give the header, the decimal mark and the numeric columns."""
    column_count = max([1, *map(len, file.read_preview())])
    end = max(MAX_HEADER_SEARCH_ROWS, MAX_SAMPLED_CELL_COUNT // column_count)
    # pandas keeps the space after a separator. It is skipped only where `1, "a, b"` needs that.
    row_lengths, padded_lengths = (
        [len(row) for row in islice(replace(file, skip_initial_space=skip).iter_rows(), end)]
        for skip in (True, False)
    )
    file = replace(file, skip_initial_space=file.separator == " " or padded_lengths != row_lengths)
    rows = file.read_preview(end)
    start, names = find_header(rows, expected_names)
    records = [row for row in rows[start:] if any(map(str.strip, row))]
    names = _extend_header(names, records)
    sample = dict(zip(names, zip_longest(*records, fillvalue=""), strict=False))
    decimal_mark = infer_decimal_mark(sample.values()) or (None if file.separator == ";" else ".")
    # In a comma-separated file pandas reads a quoted "1,5" as text, which training may have used.
    mark_pattern = "(?!)" if decimal_mark == file.separator else re.escape(decimal_mark or ".")
    numeric_names = _select_matching_columns(
        sample, _PLAIN_NUMBER_PATTERN.replace("MARK", mark_pattern)
    )
    try:
        frame = file.read_frame(start, names, numeric_names, decimal_mark or ".")
    except pd.errors.ParserError:  # The first `1, "a, b"` may come after the sample.
        file = replace(file, skip_initial_space=True)
        frame = file.read_frame(start, names, numeric_names, decimal_mark or ".")
    files.validate_table_shape(*frame.shape)
    # Rows after the sample may hold a word, or a 1.234 while the decimal mark is unknown.
    numeric_kinds = "if" if decimal_mark else "i"
    confirmed_names = {name for name, dtype in frame.dtypes.items() if dtype.kind in numeric_kinds}
    if confirmed_names != numeric_names:
        frame = file.read_frame(start, names, confirmed_names, decimal_mark or ".")
    texts = (frame[name].drop_duplicates() for name in names if name not in confirmed_names)
    if any(cells.str.contains("\n", regex=False).any() for cells in texts):
        file.validate_quotes()  # An unclosed quote merges records.
    table = drop_non_data_cells(frame, decimal_mark)
    if len(table) < len(frame):  # Empty cells in the dropped rows made pandas read ints as floats.
        integer_names = _select_matching_columns(sample, r" *([+-]?\d{1,15})?")
        for name in integer_names & confirmed_names & set(table):
            if (table[name] % 1 == 0).all():
                table[name] = table[name].astype(int)
    return RawTable(table, is_typed=False, decimal_mark=decimal_mark)


def _select_matching_columns(cells_by_name: Mapping[str, Sequence[str]], pattern: str) -> set[str]:
    matches = re.compile(pattern).fullmatch
    return {
        name
        for name, cells in cells_by_name.items()
        if any(cells) and all(map(matches, set(cells)))
    }


def _extend_header(names: list[str], records: list[list[str]]) -> list[str]:
    """Add names for cells that the header omits: R's row names, or empty trailing cells."""
    if records and all(len(row) == len(names) + 1 and row[-1].strip() for row in records):
        return ["Unnamed: 0", *names]
    _reject_extra_cells(records, len(names))
    max_width = max(map(len, records), default=0)
    return names + [f"Unnamed: {index}" for index in range(len(names), max_width)]


def _read_json(path: Path, expected_names: Sequence[str]) -> RawTable:
    objects = read_json_records(path, expected_names, files.MAX_RECORDS)
    if not objects or not all(isinstance(entry, dict) for entry in objects):
        raise InputError(
            'it must hold an object for each record, such as {"age": 39, "y": 1}.',
            code="invalid-json-records",
        )
    files.validate_table_shape(len(objects), len(set().union(*objects)))
    return _build_untyped_table(pd.json_normalize(objects))


def _build_untyped_table(frame: pd.DataFrame) -> RawTable:
    files.validate_table_shape(*frame.shape)
    sample_size = max(MAX_HEADER_SEARCH_ROWS, MAX_SAMPLED_CELL_COUNT // max(1, frame.shape[1]))
    texts_by_column = (
        [cell for cell in cells if isinstance(cell, str)]
        for cells in frame.head(sample_size).to_numpy(object).T
    )
    decimal_mark = infer_decimal_mark(texts_by_column) or "."
    return RawTable(
        drop_non_data_cells(frame, decimal_mark).infer_objects(),
        is_typed=False,
        decimal_mark=decimal_mark,
    )


def _read_arrays(
    path: Path, has_labels: bool
) -> tuple[np.ndarray | sparse.spmatrix, np.ndarray | None]:
    files.validate_uncompressed_size(path)
    with np.load(path, allow_pickle=False) as archive:
        arrays = {name: archive[name] for name in archive.files}
    if {"format", "shape", "data"} <= arrays.keys() and not has_labels:
        return sparse.load_npz(path), None
    label_names = [name for name in arrays if re.match("(y|labels?|targets?)($|_)", name.lower())]
    if not label_names and len(arrays) == 2:
        label_names = [min(reversed(arrays), key=lambda name: arrays[name].ndim)]
    feature_names = [name for name in arrays if name not in label_names]
    if len(feature_names) > 1:
        feature_names = [name for name in feature_names if name.lower() in ("x", "images", "data")]
    if len(feature_names) == 1 and not label_names and not has_labels:
        return arrays[feature_names[0]], None
    if len(feature_names) != 1 or len(label_names) != 1:
        raise InputError(
            f"it holds {format_name_list(arrays)}. Save it with np.savez(path, X=..., y=...).",
            code="ambiguous-npz-arrays",
        )
    return arrays[feature_names[0]], arrays[label_names[0]]
