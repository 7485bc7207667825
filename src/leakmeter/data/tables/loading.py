"""Loading one labeled tabular input into a validated `DatasetSplit`."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from leakmeter.data.dataset import (
    GUESSED_ENCODING_MISMATCH,
    DataConfig,
    DatasetSplit,
    Features,
    InputSchema,
    count_rows,
)
from leakmeter.data.files import TextDecoder, format_source_location, get_source_path
from leakmeter.data.normalization import (
    find_columns,
    format_column_names,
    normalize_name,
    redact_column_names,
    trim_cells,
)
from leakmeter.data.tables.columns import (
    CoercionContext,
    coerce_columns,
    coerce_labels,
    find_unit_and_group_columns,
    infer_label_column,
    is_identifier_column,
    prepare_table,
    read_units_and_groups,
    require_column,
    resolve_row_values,
    select_feature_columns,
    to_feature_container,
    to_model_layout,
    to_numpy_array,
    validate_feature_count,
    validate_row_count,
)
from leakmeter.data.tables.parsing import ParseCache, ParseOption, ParseRule, ParseSettings
from leakmeter.data.tables.reader import RawTable, read_data_file
from leakmeter.errors import InputError, prefix_errors, wrap_errors


@dataclass
class InputLoader:
    """Loads one input under any parse options, and reads its file only once.

    Attributes:
        source: A path, a DataFrame with its label column, or a pair of features and labels.
        schema: What the model expects.
        config: The label, unit and group columns, and the encoding.
        role: "members", "non-members" or "candidates".
        header_hints: Further names that may mark a file's header.
    """

    source: object
    schema: InputSchema
    config: DataConfig
    role: str
    header_hints: Sequence[str] = ()
    _content: object = field(default=None, init=False)
    _cache: ParseCache = field(default_factory=ParseCache, init=False)
    _decoder: TextDecoder = field(init=False)

    def __post_init__(self) -> None:
        decoder = self.source.decoder if isinstance(self.source, RawTable) else None
        self._decoder = decoder or TextDecoder(self.config.encoding)

    def load(
        self, options: frozenset[ParseOption] = frozenset(), template: DatasetSplit | None = None
    ) -> DatasetSplit:
        """Convert and validate the input.

        Args:
            options: The non-default parse options.
            template: An input read earlier, whose columns and spellings this one must share.
        """
        context = CoercionContext(self.schema, self.role, ParseSettings(options), cache=self._cache)
        location = format_source_location(self.role, self.source)
        with prefix_errors(location), self._decoder.explain_mismatches():
            if self._content is None:
                names = [
                    *get_expected_column_names(self.schema, self.config, template),
                    *self.header_hints,
                ]
                path = get_source_path(self.source)
                self._content = read_data_file(path, names, self._decoder) if path else self.source
            split = _convert_source(self._content, context, self.config, template)
            if template is not None:
                _validate_same_container(split.features, template.features)
        # Only a model's declared categories can confirm a guessed encoding.
        if self._decoder.is_guessed and has_unvalidated_non_ascii_text(split, self.schema):
            context.mismatches.append(GUESSED_ENCODING_MISMATCH)
        return replace(
            split,
            warnings=[*self._decoder.get_warnings(self.role), *context.warnings],
            mismatches=context.mismatches,
            parse_options=frozenset(context.settings.applicable),
        )


def has_unvalidated_non_ascii_text(split: DatasetSplit, schema: InputSchema) -> bool:
    """Return whether a name, label or feature value that `schema` does not list is not ASCII."""
    table = pd.DataFrame() if split.table is None else split.table
    parts = [
        column
        for index, (name, column) in enumerate(table.items())
        if not len(schema.categories.get(index if schema.feature_names is None else name, ()))
    ]
    if schema.feature_names is None:
        parts.append(table.columns)
    if schema.classes is None:
        parts.append(split.labels)
    return any(
        not str(value).isascii()
        for part in parts
        if part.dtype.kind in "OU"
        for value in pd.unique(part)
    )


def get_expected_column_names(
    schema: InputSchema, config: DataConfig, template: DatasetSplit | None
) -> list[str]:
    """Return the column names that identify a file's header row."""
    template_names = [] if template is None or template.table is None else list(template.table)
    names = [
        *(schema.feature_names or template_names),
        *(name for name in (config.label, config.unit, config.group) if isinstance(name, str)),
    ]
    return [name for name in names if not str(name).isdigit()]


def _convert_source(
    source: object, context: CoercionContext, config: DataConfig, template: DatasetSplit | None
) -> DatasetSplit:
    if isinstance(source, pd.DataFrame):
        source = RawTable(source.reset_index(drop=True))
    if isinstance(source, RawTable):
        return _convert_table(source, None, context, config, template)
    if not isinstance(source, tuple | list) or len(source) != 2:
        raise InputError(
            f"expected a path, a DataFrame or a pair (X, y), but got {type(source).__name__}.",
            code="unsupported-input-type",
        )
    with wrap_errors(
        "X and y cannot be converted to arrays",
        "Give (X, y), with a row for each record.",
        code="invalid-arrays",
        redact=True,
    ):
        features = to_feature_container(source[0], context.schema)
        labels = pd.DataFrame(to_numpy_array(source[1])).infer_objects()
    if count_rows(features) != len(labels):
        raise InputError(
            f"there are {count_rows(features):,} records but {len(labels):,} labels.",
            code="label-count-mismatch",
        )
    if isinstance(features, pd.DataFrame):
        return _convert_table(RawTable(features), RawTable(labels), context, config, template)

    validate_row_count(len(labels))
    if features.ndim == 2:
        validate_feature_count(features, context.schema)
    context.units, groups = (
        resolve_row_values(setting, context.role, len(labels))
        for setting in (config.unit, config.group)
    )
    label_values = coerce_labels(
        RawTable(labels), context, None if template is None else template.labels
    )
    return DatasetSplit(features, label_values, context.units, groups)


def _convert_table(
    table: RawTable,
    labels: RawTable | None,
    context: CoercionContext,
    config: DataConfig,
    template: DatasetSplit | None,
) -> DatasetSplit:
    schema = context.schema
    has_separate_labels = labels is not None
    table = prepare_table(table, schema)
    frame = table.frame
    unit, group = find_unit_and_group_columns(frame, config)
    context.units, groups = read_units_and_groups(table, config, context.role)
    if labels is None:
        names = _find_label_columns(frame, schema, config, unit)
        labels, frame = replace(table, frame=frame[names]), frame.drop(columns=names)

    template_table = None if template is None else template.table
    if schema.feature_names is None and template_table is not None:
        feature_names = _match_template_columns(frame, template_table)
        standalone_names = [
            name
            for name in frame
            if name in feature_names or not (name == unit or is_identifier_column(frame[name]))
        ]
        if standalone_names != list(template_table):
            context.settings.check_rule(ParseRule.MATCH_SECOND_INPUT)
    else:
        feature_names = select_feature_columns(
            frame, schema, unit, group, features_only=has_separate_labels
        )
        if schema.layout == "any" and schema.feature_count is None and schema.feature_names is None:
            feature_names = _apply_column_options(frame, feature_names, context.settings)
    label_values = coerce_labels(labels, context, None if template is None else template.labels)
    features = coerce_columns(table, feature_names, context, template_table)
    unused_names = [
        name for name in frame if name not in feature_names and name not in (unit, group)
    ]
    if template is not None and template.table is None and schema.layout == "any":
        schema = replace(schema, layout="array")
    return DatasetSplit(
        to_model_layout(features, schema),
        label_values,
        context.units,
        groups,
        unused_columns=redact_column_names(unused_names, frame),
        table=features,
        source_table=frame,
    )


def _match_template_columns(
    frame: pd.DataFrame, template: pd.DataFrame
) -> dict[Hashable, Hashable]:
    """Map the columns of `frame` to their names in `template`, in the order of `template`."""
    matches = find_columns(template.columns, frame.columns)
    if missing_names := [name for name, column in matches.items() if column is None]:
        raise InputError(
            f"the other input has the columns {format_column_names(missing_names, template)}, but "
            f"here there are only {format_column_names(frame, frame, template)}. Give both the "
            "columns that the model was trained on.",
            code="missing-column",
        )
    return {column: name for name, column in matches.items()}


def _apply_column_options(
    frame: pd.DataFrame, feature_names: dict[Hashable, Hashable], settings: ParseSettings
) -> dict[Hashable, Hashable]:
    """Restore id columns and trim names, as enabled for a model that declares no columns."""
    selected_names = [
        name
        for name in frame
        if name in feature_names or settings.check_rule(ParseRule.KEEP_COLUMN, normalize_name(name))
    ]
    trimmed = list(trim_cells(pd.Series(selected_names, dtype=object)))
    can_trim = trimmed != selected_names and len(set(trimmed)) == len(selected_names)
    names = trimmed if can_trim and settings.check_rule(ParseRule.TRIM_NAMES) else selected_names
    return dict(zip(selected_names, names, strict=True))


def _find_label_columns(
    frame: pd.DataFrame, schema: InputSchema, config: DataConfig, unit: Hashable | None
) -> list[Hashable]:
    if config.label is None:
        if schema.feature_names:  # A missing feature explains more than an ambiguous label would.
            select_feature_columns(frame, schema, None, None, features_only=True)
        return [infer_label_column(frame, schema, unit)]
    names = config.label
    if isinstance(names, str):
        names = [names] if names in frame else names.split(",")
    return [require_column(name, frame, "--label") for name in names]


def _validate_same_container(features: Features, template_features: Features) -> None:
    actual, expected = (
        f"{type(part).__name__} of {part.shape[1:]}" for part in (features, template_features)
    )
    if actual != expected:
        raise InputError(
            f"they are a {actual}, but the other records are a {expected}. Give all in one form.",
            code="container-mismatch",
        )
