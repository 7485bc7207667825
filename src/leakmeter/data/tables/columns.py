"""Selecting a table's label and feature columns, and converting them to the model's schema.

A misread value makes a member look like a non-member and the model look safe, so a value that
cannot be matched is rejected or reported.
"""

import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from leakmeter.data import files
from leakmeter.data.dataset import DataConfig, Features, InputMismatch, InputSchema, to_dense
from leakmeter.data.normalization import (
    find_column,
    find_columns,
    format_column_names,
    is_text_column,
    make_hashable,
    match_known_values,
    normalize_name,
    normalize_value,
    trim_cells,
)
from leakmeter.data.tables.alignment import AlignedColumn, align_column, align_texts
from leakmeter.data.tables.layout import parse_numeric_column
from leakmeter.data.tables.parsing import ParseCache, ParseRule, ParseSettings, map_distinct_values
from leakmeter.data.tables.reader import RawTable
from leakmeter.errors import (
    MIN_SHARED_RECORD_COUNT,
    InputError,
    format_count_with_noun,
    format_name_list,
    format_redacted_cells,
)

# The model was fitted on the members' categories, except rare ones that preprocessing dropped.
MAX_UNKNOWN_MEMBER_CATEGORY_FRACTION = 0.02
MAX_UNKNOWN_LABEL_FRACTION = 0.4
# After a random split, a few rare categories occur only among the non-members.
MAX_RARE_CATEGORY_FRACTION = 0.01
LABEL_COLUMN_NAMES = ("label", "labels", "target", "y", "class", "ytrue", "truelabel", "outcome")
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|index|idx|row)$|^unnamed: \d+$)|[a-z](ID|Id)$")


@dataclass
class CoercionContext:
    """The settings of one input's conversion, and its warnings and mismatches.

    Attributes:
        role: "members", "non-members", "candidates" or "data".
        units: Each record's unit, so that one person's value is never quoted.
    """

    schema: InputSchema
    role: str
    settings: ParseSettings
    units: np.ndarray | None = None
    warnings: list[str] = field(default_factory=list)
    mismatches: list[InputMismatch] = field(default_factory=list)
    cache: ParseCache = field(default_factory=ParseCache)

    def add_mismatch(self, row_count: int, problem: str) -> None:
        """Record that `row_count` records have `problem`, which is a noun phrase."""
        self.mismatches.append(
            InputMismatch(
                f"{format_count_with_noun(row_count, 'record')} of the {self.role} "
                f"{'has' if row_count == 1 else 'have'} {problem}",
                f"Give the {self.role} with the spelling and the cleaning that training used.",
            )
        )


def find_unit_and_group_columns(
    frame: pd.DataFrame, config: DataConfig
) -> tuple[Hashable | None, Hashable | None]:
    """Return the unit and group columns that `config` names, each None if it names none."""
    unit, group = (
        require_column(name, frame, option) if isinstance(name, str) else None
        for name, option in ((config.unit, "--unit"), (config.group, "--group-by"))
    )
    return unit, group


def read_units_and_groups(
    table: RawTable, config: DataConfig, role: str
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Return each record's unit and group, from columns of `table` or arrays in `config`."""
    frame = table.frame
    unit, group = find_unit_and_group_columns(frame, config)
    return (
        resolve_row_values(config.unit if unit is None else frame[unit], role, len(frame)),
        resolve_row_values(
            config.group if group is None else frame[group], role, len(frame), table
        ),
    )


def resolve_row_values(
    setting: Any, role: str, row_count: int, table: RawTable | None = None
) -> np.ndarray | None:
    """Return a unit or group value for each row, or None if `setting` is None.

    Args:
        setting: The values, or the values by role, as a dict or a tuple in the order of roles.
        role: The role of the input.
        row_count: The required number of values.
        table: The source table, if numbers that it stores as text are to be parsed.
    """
    if setting is None:
        return None
    if isinstance(setting, tuple):
        setting = dict(zip(("members", "non_members", "candidates"), setting, strict=False))
    if isinstance(setting, dict):
        setting = setting.get(role.replace("-", "_"), ())
    if isinstance(setting, str | tuple) or np.ndim(setting) != 1 or len(setting) != row_count:
        raise InputError(
            "--unit and --group-by must name a column, or give a value for each record as "
            '{"members": [...], "non_members": [...]}.',
            code="invalid-row-values",
        )
    values = make_hashable(pd.Series(setting))
    if table is not None and not table.is_typed:
        values = parse_numeric_column(trim_cells(values), table.decimal_mark or ".", required=False)
    return values.to_numpy()


def require_column(name: str, frame: pd.DataFrame, option: str) -> Hashable:
    """Return the column of `frame` that the command-line `option` names as `name`."""
    if (column := find_column(name, frame.columns)) is None:
        raise InputError(
            f"there is no column {name!r} for {option}. The columns are "
            f"{format_column_names(frame, frame)}.",
            code="missing-column",
        )
    return column


def is_identifier_column(column: pd.Series) -> bool:
    """Return whether `column` has an id-like name and unique values."""
    return bool(_ID_NAME.search(str(column.name).strip())) and make_hashable(column).is_unique


def list_label_candidates(
    frame: pd.DataFrame, schema: InputSchema, unit: Hashable | None = None
) -> list[Hashable]:
    """Return the columns that are neither named features, identifiers nor the `unit` column."""
    used_names = {*find_columns(schema.feature_names or (), frame.columns).values(), unit}
    return [
        name for name in frame if name not in used_names and not is_identifier_column(frame[name])
    ]


def infer_label_column(
    frame: pd.DataFrame, schema: InputSchema, unit: Hashable | None = None
) -> Hashable:
    """Return the only column that can be the label, given the model's features and classes."""
    if not (candidates := list_label_candidates(frame, schema, unit)):
        raise InputError(
            "there is no column of labels. Add the true label of each record.",
            code="missing-label-column",
        )
    if schema.classes is not None:
        unknown_fractions = {
            name: _compute_unknown_fraction(frame[name], schema.classes) for name in candidates
        }
        shortlists = (
            [name for name in candidates if unknown_fractions[name] <= limit]
            for limit in (0, 0.1, 1)
        )
        candidates = next(filter(None, shortlists))
    conventional_names = [name for name in candidates if normalize_name(name) in LABEL_COLUMN_NAMES]
    for shortlist in (candidates, conventional_names):
        if len(shortlist) == 1:
            return shortlist[0]
    raise InputError(
        f"the label could be any of {format_column_names(candidates, frame)}. Name it with "
        "--label.",
        code="ambiguous-label-column",
    )


def expand_vector_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Expand each column of numeric lists, such as embeddings, to one column per element."""
    for name in frame.select_dtypes(object, exclude="str"):
        if isinstance(frame[name].iloc[0], list | np.ndarray):
            with suppress(ValueError, TypeError):
                vectors = np.array(frame[name].tolist(), dtype=float).reshape(len(frame), -1)
                expanded = pd.DataFrame(vectors, frame.index).add_prefix(f"{name}.")
                index = frame.columns.get_loc(name)
                frame = pd.concat(
                    [frame.iloc[:, :index], expanded, frame.iloc[:, index + 1 :]], axis=1
                )
    return frame


def select_feature_columns(
    frame: pd.DataFrame,
    schema: InputSchema,
    unit: Hashable | None,
    group: Hashable | None,
    *,
    features_only: bool,
) -> dict[Hashable, Hashable]:
    """Map the table's feature columns, in the model's order, to the names that the model uses.

    Args:
        frame: The table without its label.
        schema: What the model expects.
        unit: The column of units, which is a feature only if the model needs it.
        group: The column to group by, which is a feature unless that exceeds the feature count.
        features_only: Whether the caller passed only features, so id columns are kept.
    """
    if schema.feature_names is not None:
        matches = find_columns(schema.feature_names, frame.columns)
        if missing_names := [name for name, column in matches.items() if column is None]:
            raise InputError(
                "the model needs the columns "
                f"{format_column_names(missing_names, frame, schema.feature_names)}, but "
                f"there are only {format_column_names(frame, frame, schema.feature_names)}. Check "
                "the header row.",
                code="missing-feature-column",
            )
        return {column: name for name, column in matches.items()}

    identifiers = [name for name in frame if is_identifier_column(frame[name])]
    if schema.layout == "text":
        word_counts = {
            name: frame[name].astype("str").str.count(r"\S+").mean()
            for name in frame
            if name not in (*identifiers, unit, group)
        }
        text_names = [
            name for name, count in word_counts.items() if count * 2 > max(word_counts.values())
        ]
        if len(text_names) != 1:
            raise InputError(
                f"the model reads one column of text, which could be any of "
                f"{format_column_names(text_names or frame, frame)}. Remove the others.",
                code="ambiguous-text-column",
            )
        return {text_names[0]: text_names[0]}
    if schema.feature_count is None:
        excluded = [unit] if features_only else [unit, *identifiers]
        return {name: name for name in frame if name not in excluded}
    for excluded in ([], identifiers, [unit], [*identifiers, unit], [*identifiers, unit, group]):
        selected = {name: name for name in frame if name not in excluded}
        if len(selected) == schema.feature_count:
            return selected
    raise InputError(
        f"the model takes {schema.feature_count} unnamed features, but there are {frame.shape[1]} "
        f"columns besides the label: {format_column_names(frame, frame)}. Keep only its features, "
        "in training order.",
        code="feature-count-mismatch",
    )


def to_numpy_array(values: Any) -> np.ndarray:
    """Convert a tensor, a sparse matrix or a list to a NumPy array."""
    if hasattr(values, "detach"):
        return values.detach().cpu().numpy()
    if isinstance(values, list | tuple) and values and isinstance(values[0], str):
        return np.array(values, dtype=object)  # Not padded to the longest text.
    return np.asarray(to_dense(values))


def to_feature_container(features: Any, schema: InputSchema) -> Features:
    """Convert in-memory features to a DataFrame, a CSR matrix or an array."""
    if sparse.issparse(features):
        return sparse.csr_matrix(features)
    if hasattr(features, "to_pandas"):  # polars and Arrow
        features = features.to_pandas()
    if isinstance(features, pd.DataFrame):
        if schema.feature_names and list(features) == list(range(len(schema.feature_names))):
            features = features.set_axis(schema.feature_names, axis=1)
        return features.reset_index(drop=True)
    array = to_numpy_array(features)
    if array.ndim == 2 and schema.feature_names and array.shape[1] == len(schema.feature_names):
        return pd.DataFrame(array, columns=schema.feature_names, copy=False).infer_objects()
    if array.ndim == 2 and schema.categories:
        return pd.DataFrame(array).infer_objects()
    return array.astype(object) if array.dtype.kind in "UST" else array


def to_model_layout(frame: pd.DataFrame, schema: InputSchema) -> Features:
    """Convert `frame` to the container that `schema.layout` requires."""
    if schema.layout == "text":
        return frame.iloc[:, 0].to_numpy(dtype=object)
    if schema.layout == "array" and schema.feature_names is None:
        return frame.to_numpy(dtype=np.result_type(np.float32, *frame.head(0).to_numpy().T))
    return frame


def prepare_table(table: RawTable, schema: InputSchema) -> RawTable:
    """Validate the size and names of `table`, and expand its vectors for an array model."""
    frame = table.frame
    validate_row_count(len(frame))
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()]
        raise InputError(
            f"columns repeat: {format_column_names(repeated, frame)}.", code="duplicate-column"
        )
    takes_array = schema.layout == "array" and schema.feature_names is None
    return replace(table, frame=expand_vector_columns(frame)) if takes_array else table


def validate_row_count(row_count: int) -> None:
    """Reject a `row_count` of zero or above `MAX_RECORDS`."""
    if not row_count:
        raise InputError("there are no records.", code="no-records")
    files.validate_table_shape(row_count)


def validate_feature_count(features: Features, schema: InputSchema) -> None:
    """Reject an array whose size per row differs from the model's feature count."""
    expected_count = len(schema.feature_names) if schema.feature_names else schema.feature_count
    if expected_count and (actual_count := int(np.prod(features.shape[1:]))) != expected_count:
        raise InputError(
            f"the model takes {expected_count:,} features, but X has {actual_count:,}.",
            code="feature-count-mismatch",
        )


def coerce_columns(
    table: RawTable,
    feature_names: dict[Hashable, Any],
    context: CoercionContext,
    template: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """Return the columns in `feature_names`, renamed and in the form that the model declares.

    Where it declares none, a column takes the form of the same one in `template`, which was read
    earlier, or else pandas' reading.
    """
    schema = context.schema
    columns, unknown_notes = {}, []
    for index, (source_name, name) in enumerate(feature_names.items()):
        column = table.frame[source_name].rename(name)
        key = index if schema.feature_names is None else name
        if len(schema.categories.get(key, ())):
            column, notes = _match_categories(column, schema.categories[key], context)
            unknown_notes += notes
            if schema.requires_category_dtype:
                categories = [value for value in schema.categories[key] if not pd.isna(value)]
                column = column.where(column.isin(categories)).astype(
                    pd.CategoricalDtype(categories)
                )
        elif schema.layout == "text":
            column = column.fillna("").astype("str")
        elif key not in schema.categories and (
            key in schema.numeric_columns or schema.layout == "array"
        ):
            column = parse_numeric_column(column, table.decimal_mark, required=True)
        else:
            if template is not None:
                column = _match_template(column, template[name], table, context)
            elif not table.is_typed:
                column = context.cache.parse_column(column, table.decimal_mark, context.settings)
            column = column.astype("category") if key in schema.categories else column
        columns[name] = column
    if unknown_notes:
        context.warnings.append(
            f"The model does not know some categories in the {context.role}, so check their "
            f"spelling: {'; '.join(unknown_notes)}."
        )
    return pd.DataFrame(columns, index=table.frame.index, copy=False)


def coerce_labels(
    table: RawTable, context: CoercionContext, template_labels: np.ndarray | None
) -> np.ndarray:
    """Return the labels in the model's spelling, or else in that of `template_labels`."""
    frame = table.frame
    schema, role = context.schema, context.role
    if frame.shape[1] > 1 or schema.is_regression:
        frame = frame.rename(columns=lambda name: name if isinstance(name, str) else f"y[{name}]")
        numbers = frame.apply(parse_numeric_column, file_mark=table.decimal_mark, required=True)
        _validate_labels_present(np.isfinite(numbers.to_numpy(float)).all(axis=1))
        return numbers.squeeze(axis=1).to_numpy()
    column = make_hashable(frame.iloc[:, 0])
    if schema.classes is None:
        return _coerce_undeclared_labels(column, table, template_labels, context.settings)

    labels, unknown_counts = match_known_values(column, schema.classes)
    _validate_labels_present(labels.notna().to_numpy())
    if unknown_counts.empty:
        return labels.to_numpy()
    if role == "members" or unknown_counts.sum() > MAX_UNKNOWN_LABEL_FRACTION * len(labels):
        is_unknown = labels.isin(unknown_counts.index)
        raise InputError(
            f"the model does not know the labels {format_redacted_cells(labels[is_unknown])} "
            f"(first in record {np.argmax(is_unknown) + 1:,}). Its classes are "
            f"{format_name_list(schema.classes)}. Check --label, and give the labels as the model "
            "was trained on them.",
            code="unknown-labels",
        )
    if pd.api.types.is_numeric_dtype(pd.Series(schema.classes)):
        labels = parse_numeric_column(labels.rename(column.name), table.decimal_mark, required=True)
    common_values = _select_common_values(labels, unknown_counts, context.units)
    if len(common_values):
        context.add_mismatch(
            int(unknown_counts[common_values].sum()), "a label that the model does not know"
        )
    examples = f" ({format_name_list(common_values, 3)})" if len(common_values) else ""
    context.warnings.append(
        f"{unknown_counts.sum():,} of the {role} have a label that the model does not "
        f"know{examples}. It counts as a class of its own, so check its spelling."
    )
    return labels.to_numpy()


def _compute_unknown_fraction(column: pd.Series, classes: Sequence[Any]) -> float:
    """Return the fraction of the first 2,000 values that match none of `classes`."""
    matched, unknown_counts = match_known_values(column.head(2000), classes)
    return float((unknown_counts.sum() + matched.isna().sum()) / len(matched))


def _match_template(
    column: pd.Series, template: pd.Series, table: RawTable, context: CoercionContext
) -> pd.Series:
    if not table.is_typed:
        aligned = align_column(column, template, table.decimal_mark, context.settings)
    elif is_text_column(column) and is_text_column(template):
        aligned = align_texts(column, template)
    else:
        # A typed column is never converted. A differing dtype means that the template should be.
        aligned = AlignedColumn(column, is_converted=column.dtype.kind != template.dtype.kind)
    if aligned.is_converted:
        context.settings.check_rule(ParseRule.MATCH_SECOND_INPUT)
    name = format_column_names([column.name])
    if template.isna().all() and column.count() >= max(MIN_SHARED_RECORD_COUNT, len(column) / 2):
        context.add_mismatch(
            int(column.count()), f"a value in column {name}, which the other input leaves empty"
        )
    if aligned.unmatched_count and context.role == "members":
        context.add_mismatch(
            aligned.unmatched_count, f"a value in column {name} whose spelling is unknown"
        )
    return aligned.values


def _match_categories(
    column: pd.Series, categories: Sequence[Any], context: CoercionContext
) -> tuple[pd.Series, list[str]]:
    """Return `column` in the spelling of `categories`, and a note on any unknown values."""
    is_members = context.role == "members"
    name = format_column_names([column.name])
    matched, unknown_counts = match_known_values(column, categories)
    if column.dtype != matched.dtype and matched.equals(column.astype(object).infer_objects()):
        matched = column
    if is_members and column.isna().all() and pd.Series(categories, dtype=object).nunique() > 1:
        raise InputError(
            f"column {name} is empty, but the model was trained on its values. If it "
            "holds formulas, open the file in a spreadsheet and save it again.",
            code="empty-feature-column",
        )
    if not (unknown_count := unknown_counts.sum()):
        return matched, []
    if is_members and unknown_count > MAX_UNKNOWN_MEMBER_CATEGORY_FRACTION * len(column):
        is_unknown = matched.isin(unknown_counts.index)
        # The model's categories are values from training records too.
        common = _select_common_values(matched, matched[~is_unknown].value_counts(), context.units)
        hint = f"It knows {format_name_list(common)}. " if len(common) else ""
        raise InputError(
            f"column {name} has values that the model does not know: "
            f"{format_redacted_cells(matched[is_unknown])}, in {unknown_count:,} records (first in "
            f"record {np.argmax(is_unknown) + 1:,}). {hint}"
            "Give the records as the model was trained on them.",
            code="unknown-categories",
        )
    common_values = _select_common_values(matched, unknown_counts, context.units)
    # A random split explains rare unknown categories among non-members, but not frequent ones.
    if mismatch_count := unknown_count if is_members else unknown_counts[common_values].sum():
        context.add_mismatch(
            int(mismatch_count), f"a category in column {name} that the model does not know"
        )
    elif unknown_count <= MAX_RARE_CATEGORY_FRACTION * len(column):
        return matched, []
    examples = f", such as {format_name_list(common_values, 3)}" if len(common_values) else ""
    return matched, [f"{unknown_count:,} in column {name}{examples}"]


def _select_common_values(
    values: pd.Series, counts: pd.Series, units: np.ndarray | None
) -> pd.Index:
    """Return the values in `counts` that enough records or units share to be quoted."""
    if units is not None:
        counts = pd.Series(units).groupby(values.to_numpy()).nunique().reindex(counts.index)
    return counts.index[counts >= MIN_SHARED_RECORD_COUNT]


def _coerce_undeclared_labels(
    column: pd.Series, table: RawTable, template_labels: np.ndarray | None, settings: ParseSettings
) -> np.ndarray:
    if not table.is_typed:
        column = map_distinct_values(
            column, lambda labels: parse_numeric_column(labels, table.decimal_mark, required=False)
        )
    if not pd.api.types.is_numeric_dtype(column):
        # The most frequent spelling of each label is used, unless the template has another.
        template_classes = [] if template_labels is None else list(pd.unique(template_labels))
        spellings = list(dict.fromkeys([*template_classes, *column.value_counts().index]))
        classes = list({normalize_value(label): label for label in reversed(spellings)}.values())
        if len(classes) < len(spellings) and settings.check_rule(ParseRule.DISTINCT_LABELS):
            classes = template_classes or spellings
        column = map_distinct_values(column, lambda labels: match_known_values(labels, classes)[0])
    _validate_labels_present(column.notna().to_numpy())
    return column.to_numpy()


def _validate_labels_present(is_present: np.ndarray) -> None:
    if not is_present.all():
        raise InputError(
            f"record {np.argmin(is_present) + 1} has no label ({np.sum(~is_present):,} in all). "
            "Fill the labels in, or remove such rows, and any rows of totals or units.",
            code="missing-labels",
        )
