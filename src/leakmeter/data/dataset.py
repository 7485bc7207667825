"""Containers for input records, and row operations that work on every feature container."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched
from pathlib import Path
from typing import Any, Literal, Protocol, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from leakmeter.data.files import get_source_name
from leakmeter.data.tables.parsing import ParseOption
from leakmeter.errors import InputError
from leakmeter.runtime.storage import hash_file

Features = Any
"""A DataFrame, a CSR matrix, or an array with one record per row (texts: 1-D, dtype object)."""

MAX_CHUNK_CELL_COUNT = 4_000_000
InputLayout = Literal["table", "array", "text", "any"]


def count_rows(features: Features) -> int:
    """Return the number of rows in `features`."""
    return int(features.shape[0])


def is_text_array(features: Features) -> bool:
    """Return whether `features` has one text per row."""
    return isinstance(features, np.ndarray) and features.ndim == 1 and features.dtype == object


def to_dense(values: Any) -> Any:
    """Convert a sparse matrix to an array, and return anything else unchanged."""
    return values.toarray() if sparse.issparse(values) else values


def select_rows(features: Features, rows: np.ndarray | slice) -> Features:
    """Return the rows of `features` at the positions `rows`."""
    if isinstance(features, pd.DataFrame):
        return features.iloc[rows].reset_index(drop=True)
    return features[rows]


def iter_row_chunks(features: Features) -> Iterator[Features]:
    """Yield consecutive row chunks of about `MAX_CHUNK_CELL_COUNT` cells at most."""
    cells_per_row = max(1, features.size // max(1, count_rows(features)))
    chunk_row_count = int(np.clip(MAX_CHUNK_CELL_COUNT // cells_per_row, 1, 100_000))
    for start in range(0, count_rows(features), chunk_row_count):
        yield select_rows(features, slice(start, start + chunk_row_count))


def concatenate_and_reorder(parts: Sequence[Features], order: np.ndarray) -> Features:
    """Concatenate `parts` and select the rows at `order`, without an intermediate copy."""
    first = parts[0]
    if sparse.issparse(first):
        return sparse.vstack(parts, format="csr")[order]
    if isinstance(first, pd.DataFrame):
        columns = {
            name: select_rows(_concatenate_columns([part[name] for part in parts]), order)
            for name in first
        }
        return pd.DataFrame(columns, index=pd.RangeIndex(len(order)), copy=False)
    merged = np.empty((len(order), *first.shape[1:]), dtype=np.result_type(*parts))
    start = 0
    for part in parts:
        is_from_part = (order >= start) & (order < start + len(part))
        for positions in iter_row_chunks(np.flatnonzero(is_from_part)):
            merged[positions] = part[order[positions] - start]
        start += len(part)
    return merged


def hash_rows(features: Features) -> NDArray[np.uint64]:
    """Return a hash of each row. Rows with equal values have equal hashes."""
    return np.concatenate([_hash_chunk(chunk) for chunk in iter_row_chunks(features)])


@dataclass(frozen=True)
class InputSchema:
    """The input that a model was fitted on, as far as the model declares it.

    Attributes:
        layout: Whether it takes a DataFrame, a numeric array, a list of texts, or is unknown.
        feature_names: The columns that it uses, in order.
        feature_count: The number of columns, where they have no names.
        numeric_columns: Columns that must hold numbers, by name or position.
        categories: The values that it knows in each categorical column, by name or position.
            Empty where it does not declare them.
        requires_category_dtype: Whether those columns must have pandas' category type.
        classes: A classifier's labels, in the order of its outputs.
        is_regression: True for a regressor, False for a classifier, None if unknown.
    """

    layout: InputLayout = "any"
    feature_names: Sequence[str] | None = None
    feature_count: int | None = None
    numeric_columns: frozenset[str | int] = frozenset()
    categories: Mapping[str | int, Sequence[Any]] = field(default_factory=dict)
    requires_category_dtype: bool = False
    classes: Sequence[Any] | None = None
    is_regression: bool | None = None

    @property
    def class_array(self) -> np.ndarray | None:
        """`classes` as an array, or None if they are not declared."""
        return None if self.classes is None else np.asarray(self.classes)


@dataclass(frozen=True)
class DataConfig:
    """How to read the inputs.

    Attributes:
        label: The label column or columns, if the user named any.
        unit: A column name, or the values by role, as a mapping or a tuple in the order of roles.
        group: Like `unit`, for the groups to break the risk down by.
        encoding: The text encoding of the files, or None to detect it.
    """

    label: str | Sequence[str] | None = None
    unit: Any = None
    group: Any = None
    encoding: str | None = None


@dataclass(frozen=True)
class InputMismatch:
    """A difference between an input and what the model was trained on. It fails a validity check.

    Attributes:
        measurement: What was measured, as a lower-case clause with no full stop.
        remedy: What to do about it, as whole sentences.
    """

    measurement: str
    remedy: str


GUESSED_ENCODING_MISMATCH = InputMismatch(
    "the file is in a Latin code page, and nothing confirms which one",
    "Set --encoding to the encoding that training used, or save the data as UTF-8.",
)


@dataclass(frozen=True)
class DatasetSplit:
    """The validated records of one input: members, non-members or candidates."""

    features: Features
    labels: np.ndarray
    units: np.ndarray | None = None
    groups: np.ndarray | None = None
    unused_columns: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    table: pd.DataFrame | None = None
    """The named feature columns, also where `features` is an array without names."""
    source_table: pd.DataFrame | None = None
    """The input's columns except the label or the text, which are searched for identifiers."""
    parse_options: frozenset[ParseOption] = frozenset()
    """The options that change how this input is read."""
    mismatches: list[InputMismatch] = field(default_factory=list)
    """Evidence that the model does not get these records as training read them."""
    predictions: np.ndarray | None = None
    """The saved model outputs, in an audit without a model."""
    subset_indices: np.ndarray | None = None
    """Each record's row index in its input, if the split is a subset of that input."""
    name: str = "in memory"
    file_digest: str | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def source_indices(self) -> np.ndarray:
        """Each record's row index in its input."""
        return np.arange(len(self)) if self.subset_indices is None else self.subset_indices

    def attach_file_metadata(self, path: Path | None) -> Self:
        """Return a copy with the name and digest of `path`, or `self` if `path` is None."""
        return (
            replace(self, name=get_source_name(path), file_digest=hash_file(path)) if path else self
        )

    def compute_digest(self) -> str:
        """Return the file's SHA-256, or that of the row hashes for records in memory."""
        if self.file_digest:
            return self.file_digest
        values = np.append(hash_rows(self.features), hash_rows(self.labels))
        return hashlib.sha256(values.tobytes()).hexdigest()


class Dataset[Batch](Protocol):
    """An ordered collection of records of any kind. Shared code uses only these methods."""

    def __len__(self) -> int:
        """Return the number of records."""

    def select_rows(self, indices: np.ndarray) -> Self:
        """Return the records at `indices`, which are integer positions or a boolean mask."""

    def iter_batches(self, batch_size: int) -> Iterator[Batch]:
        """Yield the records in order, `batch_size` at a time."""

    def hash_rows(self) -> NDArray[np.uint64]:
        """Return a hash of each record. Equal records of this dataset have equal hashes."""


@dataclass(frozen=True)
class TabularDataset:
    """Features with labels. A batch is a `TabularDataset` too."""

    features: Features
    labels: np.ndarray

    @classmethod
    def from_splits(cls, splits: Sequence[DatasetSplit], order: np.ndarray) -> Self:
        """Concatenate `splits`, and select the rows at `order`."""
        if len({split.labels.dtype.kind in "biuf" for split in splits}) > 1:
            raise InputError(
                "One input has numeric labels and another has text labels. Use the same type.",
                code="label-type-mismatch",
            )
        return cls(
            concatenate_and_reorder([split.features for split in splits], order),
            concatenate_and_reorder([split.labels for split in splits], order),
        )

    def __len__(self) -> int:
        return len(self.labels)

    def select_rows(self, indices: np.ndarray | slice) -> Self:
        return replace(
            self, features=select_rows(self.features, indices), labels=self.labels[indices]
        )

    def iter_batches(self, batch_size: int) -> Iterator[Self]:
        for start in range(0, len(self), batch_size):
            yield self.select_rows(slice(start, start + batch_size))

    def hash_rows(self) -> NDArray[np.uint64]:
        return hash_rows(self.features) * np.uint64(31) + hash_rows(self.labels)


@dataclass(frozen=True)
class RecordDataset[Record]:
    """Records that are Python objects, such as texts or image-text pairs. A batch is a list.

    Attributes:
        distinct_records: Each record once, so that a model scores duplicates only once.
        indices: The index in `distinct_records` of each row.
    """

    distinct_records: Sequence[Record]
    indices: np.ndarray

    @classmethod
    def from_records(cls, records: Sequence[Record]) -> Self:
        """Return `records` as a dataset in which every row counts as distinct."""
        return cls(records, np.arange(len(records)))

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Record]:
        return (self.distinct_records[index] for index in self.indices)

    def select_rows(self, indices: np.ndarray) -> Self:
        return replace(self, indices=self.indices[indices])

    def iter_batches(self, batch_size: int) -> Iterator[list[Record]]:
        return map(list, batched(self, batch_size, strict=False))

    def hash_rows(self) -> NDArray[np.uint64]:
        return self.indices.astype(np.uint64)


def _concatenate_columns(columns: list[pd.Series]) -> Any:
    """Concatenate `columns`, extending the first one's categories if it is categorical."""
    combined = pd.concat(columns, ignore_index=True)
    if isinstance(dtype := columns[0].dtype, pd.CategoricalDtype) and combined.dtype != dtype:
        categories = dtype.categories
        new_categories = pd.Index(combined.dropna().unique()).difference(categories, sort=False)
        return pd.Categorical(combined, categories.append(new_categories), ordered=dtype.ordered)
    return combined.array


def _hash_chunk(features: Features) -> NDArray[np.uint64]:
    if sparse.issparse(features):
        cells = features.tocoo()
        pairs = pd.DataFrame({"column": cells.col.astype(int), "value": cells.data.astype(float)})
        hashes = np.zeros(count_rows(features), dtype=np.uint64)
        np.add.at(hashes, cells.row, _hash_chunk(pairs) * (cells.data != 0))
        return hashes
    if isinstance(features, np.ndarray):
        features = features.reshape(len(features), -1)
        if features.dtype.kind in "biuf":  # Vectorized: images have too many columns for a loop.
            cells = pd.util.hash_array(features.ravel()).reshape(features.shape)
            return cells @ (pd.util.hash_array(np.arange(features.shape[1])) | np.uint64(1))
        features = pd.DataFrame(features)
    if not features.shape[1]:
        return np.zeros(len(features), dtype=np.uint64)
    return pd.util.hash_pandas_object(features, index=False, categorize=False).to_numpy()
