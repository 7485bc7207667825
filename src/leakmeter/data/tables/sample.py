"""Loading a sample of a model's inputs, with or without labels."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from leakmeter.data.dataset import (
    GUESSED_ENCODING_MISMATCH,
    DataConfig,
    DatasetSplit,
    Features,
    InputSchema,
    count_rows,
    select_rows,
)
from leakmeter.data.files import TextDecoder, format_source_location, get_source_path
from leakmeter.data.normalization import normalize_name, redact_column_names
from leakmeter.data.tables.columns import (
    LABEL_COLUMN_NAMES,
    CoercionContext,
    coerce_columns,
    infer_label_column,
    list_label_candidates,
    prepare_table,
    require_column,
    select_feature_columns,
    to_feature_container,
    to_model_layout,
    to_numpy_array,
    validate_feature_count,
    validate_row_count,
)
from leakmeter.data.tables.loading import (
    get_expected_column_names,
    has_unvalidated_non_ascii_text,
)
from leakmeter.data.tables.parsing import MODEL_FREE_PARSE_OPTIONS, ParseSettings
from leakmeter.data.tables.reader import RawTable, read_data_file
from leakmeter.errors import InputError, prefix_errors, wrap_errors


def load_sample(
    source: object,
    schema: InputSchema,
    label: str | None,
    role: str,
    *,
    encoding: str | None = None,
) -> DatasetSplit:
    """Load a sample. If it has no labels, every label of the result is None.

    Args:
        source: A path, features alone, or a pair `(X, y)`.
        schema: The input that the model expects.
        label: The label column, if the user named one.
        role: The input's name in messages.
        encoding: The encoding of a delimited file, or None to detect it.
    """
    path = get_source_path(source)
    decoder = TextDecoder(encoding)
    with prefix_errors(format_source_location(role, source)), decoder.explain_mismatches():
        if path:
            names = get_expected_column_names(schema, DataConfig(label), None)
            source = read_data_file(path, names, decoder, has_labels=False)
        split = _convert_source(source, schema, label, role)
        if (row_count := count_rows(split.features)) != len(split.labels):
            raise InputError(
                f"X has {row_count:,} rows, but y has {len(split.labels):,}.",
                code="label-count-mismatch",
            )
        validate_row_count(len(split))
        if decoder.is_guessed and has_unvalidated_non_ascii_text(split, schema):
            raise InputError(
                f"{GUESSED_ENCODING_MISMATCH.measurement}. {GUESSED_ENCODING_MISMATCH.remedy}",
                code="ambiguous-encoding",
            )
    warnings = [*decoder.get_warnings(role), *split.warnings]
    return replace(split, warnings=warnings).attach_file_metadata(path)


def flatten_images(features: Features, schema: InputSchema) -> Features:
    """Flatten each image to one row if the model declares a feature count."""
    if schema.feature_count and not sparse.issparse(features) and features.ndim > 2:
        return features.reshape(len(features), -1)
    return features


def _convert_source(
    source: object, schema: InputSchema, label: str | None, role: str
) -> DatasetSplit:
    if isinstance(source, RawTable):
        return _convert_table(source, None, schema, label, role)
    source, labels = source if isinstance(source, tuple) and len(source) == 2 else (source, None)
    with wrap_errors(
        "they are not a table or an array", "Give X, or (X, y).", code="invalid-arrays", redact=True
    ):
        features = to_feature_container(source, schema)
        labels = None if labels is None else _to_class_labels(labels)
        row_count = count_rows(features)
    if isinstance(features, pd.DataFrame):
        return _convert_table(RawTable(features), labels, schema, label, role)
    validate_feature_count(features, schema)
    return DatasetSplit(features, np.full(row_count, None) if labels is None else labels)


def _to_class_labels(labels: object) -> np.ndarray:
    """Return `labels` as a 1-D array, with one-hot rows converted to class indices."""
    array = to_numpy_array(labels)
    return array.argmax(axis=1) if array.ndim == 2 and array.shape[1] > 1 else array.ravel()


def _convert_table(
    table: RawTable, labels: np.ndarray | None, schema: InputSchema, label: str | None, role: str
) -> DatasetSplit:
    table = prepare_table(table, schema)
    frame = table.frame
    if labels is None and (name := _find_label_column(frame, schema, label)) is not None:
        labels, frame = frame[name].to_numpy(), frame.drop(columns=name)
    feature_names = select_feature_columns(frame, schema, None, None, features_only=False)
    context = CoercionContext(schema, role, ParseSettings(MODEL_FREE_PARSE_OPTIONS))
    features = coerce_columns(table, feature_names, context)
    if not table.is_typed and _starts_with_units(features):
        features = select_rows(features, slice(1, None)).infer_objects()
        labels = None if labels is None else labels[1:]
    return DatasetSplit(
        to_model_layout(
            features if table.is_typed else features.apply(_downcast_to_integers), schema
        ),
        np.full(len(features), None) if labels is None else labels,
        unused_columns=redact_column_names(
            [name for name in frame if name not in feature_names], frame
        ),
        warnings=context.warnings,
        table=features,
    )


def _find_label_column(
    frame: pd.DataFrame, schema: InputSchema, label: str | None
) -> Hashable | None:
    """Return the column named `label`, or else one that the model does not read, or None."""
    if label is not None:
        return require_column(label, frame, "--label")
    extra_names = list_label_candidates(frame, schema)
    feature_count = 1 if schema.layout == "text" else schema.feature_count
    if feature_count and len(extra_names) == feature_count + 1:
        return infer_label_column(frame, schema)
    if schema.feature_names and len(extra_names) == 1:
        return extra_names[0]
    conventional_names = [
        name for name in extra_names if normalize_name(name) in LABEL_COLUMN_NAMES
    ]
    return (
        conventional_names[0]
        if len(conventional_names) == 1 and len(extra_names) != feature_count
        else None
    )


def _starts_with_units(features: pd.DataFrame) -> bool:
    """Return whether the first row has no number, like a row of measurement units."""
    numbers = features.select_dtypes("number")
    return len(numbers) > 5 and not numbers.empty and numbers.iloc[0].isna().all()


def _downcast_to_integers(column: pd.Series) -> pd.Series:
    """Convert a column of whole floats to integers: in a text file, 39.0 is 39."""
    is_integer = (
        column.dtype.kind == "f" and (column.abs() < 2**53).all() and not (column % 1).any()
    )
    return column.astype(np.int64) if is_integer else column
