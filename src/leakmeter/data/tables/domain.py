"""Encoding records as numeric points, and the domain of points that a model may be queried on."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer

from leakmeter.data.dataset import Features, InputSchema, count_rows, is_text_array, to_dense
from leakmeter.data.normalization import encode_known_values, find_columns, format_column_names
from leakmeter.errors import InputError, wrap_errors

MAX_LEVEL_COUNT = 2000
MAX_DOMAIN_FEATURE_COUNT = 200_000
MAX_INTEGER_CODE_COUNT = 12
RELATIVE_RESOLUTION = 2.0**-18
"""The fraction of a column's range below which two values count as adjacent."""


class FeatureCodec(BaseModel):
    """Converts features to and from points: rows of floats, with categories as level indices.

    Attributes:
        container: The model's input type. A text is encoded by which of `names` occur in it.
        names: A table's column names, or the most frequent words.
        dtypes: The dtype of each column of a table, or the one dtype of an array.
        shape: The shape of one record of an array.
        levels: The values of each categorical column, by column index. None is a missing value.
    """

    container: Literal["table", "array", "sparse", "text"]
    names: list[Any] = []
    dtypes: list[str] = []
    shape: tuple[int, ...] = ()
    levels: dict[int, list[Any]] = {}

    @classmethod
    def from_features(cls, features: Features, schema: InputSchema) -> Self:
        """Fit a codec to `features` and the categories in `schema`."""
        if is_text_array(features):
            vectorizer = CountVectorizer(max_features=1000).fit(features)
            return cls(container="text", names=list(vectorizer.get_feature_names_out()))
        if sparse.issparse(features) or (
            isinstance(features, np.ndarray) and features.dtype.kind in "biuf"
        ):
            return cls(
                container="sparse" if sparse.issparse(features) else "array",
                dtypes=[str(features.dtype)],
                shape=features.shape[1:],
            )
        frame, levels = pd.DataFrame(features).infer_objects(), {}
        for index, (name, column) in enumerate(frame.items()):
            categories = schema.categories.get(index if schema.feature_names is None else name)
            if categories is not None or column.dtype.kind not in "iufMm":
                levels[index] = _collect_levels(column, () if categories is None else categories)
        return cls(
            container="table",
            names=frame.columns.tolist(),
            dtypes=[str(dtype) for dtype in frame.dtypes],
            levels=levels,
        )

    @property
    def feature_count(self) -> int:
        return len(self.names) or int(np.prod(self.shape))

    def get_column_name(self, column: int) -> str:
        return str(self.names[column]) if self.names else f"x{column}"

    def encode_features(self, features: Features) -> np.ndarray:
        """Return `features` as points. Missing numbers and unknown categories become NaN."""
        if self.container == "text":
            vectorizer = CountVectorizer(vocabulary=self.names, binary=True)
            return vectorizer.transform(np.ravel(features)).toarray().astype(float)
        with wrap_errors(
            "The rows cannot be read",
            "Give them in the form of the sample.",
            code="unreadable-rows",
            redact=True,
        ):
            if self.container == "table":
                return self._encode_table(pd.DataFrame(features))
            values = np.asarray(to_dense(features))
            return values.reshape(count_rows(values), self.feature_count).astype(float)

    def _encode_table(self, frame: pd.DataFrame) -> np.ndarray:
        matches = list(find_columns(self.names, frame.columns).values())
        if list(frame) == list(range(self.feature_count)):
            matches = list(frame)
        if missing_names := [
            name for name, match in zip(self.names, matches, strict=True) if match is None
        ]:
            raise InputError(
                "The rows lack the columns "
                f"{format_column_names(missing_names, None, self.names)}.",
                code="missing-feature-column",
            )
        points = np.empty((len(frame), self.feature_count))
        for index, name in enumerate(matches):
            column = frame[name]
            if index in self.levels:
                codes = encode_known_values(column.astype(object), self._get_typed_levels(index))
                points[:, index] = np.where(codes < 0, np.nan, codes)
            else:
                is_temporal = self.dtypes[index].startswith(("datetime", "timedelta"))
                numbers = pd.to_numeric(
                    column.astype(self.dtypes[index]) if is_temporal else column
                )
                points[:, index] = numbers.mask(column.isna()).to_numpy(float, na_value=np.nan)
        return points

    def decode_points(self, points: np.ndarray) -> Features:
        """Return `points` in the model's input type. NaN becomes a missing value."""
        if self.container == "text":
            vocabulary = np.array(self.names, dtype=object)
            return np.array([" ".join(vocabulary[row > 0]) for row in points], dtype=object)
        if self.container == "table":
            return pd.DataFrame(
                {
                    name: self._decode_column(index, points[:, index])
                    for index, name in enumerate(self.names)
                }
            )
        values = points if np.isnan(points).any() else points.astype(self.dtypes[0])
        if self.container == "sparse":
            return sparse.csr_matrix(values)
        return values.reshape(len(points), *self.shape)

    def _decode_column(self, index: int, values: np.ndarray) -> Any:
        is_missing, dtype = np.isnan(values), self.dtypes[index]
        if index in self.levels:
            codes = np.where(is_missing, -1, values).astype(int)
            return self._get_typed_levels(index).array.take(codes, allow_fill=True)
        if is_missing.any():
            return values
        is_temporal = dtype.startswith(("datetime", "timedelta"))
        return pd.Series(values.astype(np.int64) if is_temporal else values).astype(dtype)

    def _get_typed_levels(self, index: int) -> pd.Series:
        levels = pd.Series(self.levels[index], dtype=object).fillna(np.nan)
        if self.dtypes[index] == "category":
            return levels.astype(pd.CategoricalDtype(levels.dropna().infer_objects()))
        with suppress(ValueError, TypeError):  # The dtype may not allow a missing level.
            return levels.astype(self.dtypes[index])
        return levels


@dataclass(frozen=True, eq=False)
class InputDomain:
    """The bounding box of valid points.

    The design matrix of some points has their numeric columns scaled to [-1, 1], followed by their
    categorical columns in one-hot encoding.

    Attributes:
        coding: The codec between features and points.
        low: Each column's minimum.
        high: Each column's maximum.
        whole: The mask of integer columns, which includes the categorical ones.
        center: Each column's mean or most frequent level, which also imputes missing values.
        spread: Each column's standard deviation.
        codes: The allowed values of integer columns that look like codes, such as 10, 20 and 50.
    """

    coding: FeatureCodec
    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray
    center: np.ndarray
    spread: np.ndarray
    codes: dict[int, list[float]]

    @classmethod
    def from_points(
        cls, codec: FeatureCodec, points: np.ndarray, *, is_image: bool = False
    ) -> Self:
        """Estimate the domain from a sample. With `is_image`, all columns share one range."""
        if codec.feature_count > MAX_DOMAIN_FEATURE_COUNT:
            raise InputError(
                f"The model takes over {MAX_DOMAIN_FEATURE_COUNT:,} features, which is too many.",
                code="too-many-features",
            )
        finite_points = points if np.isfinite(points).all() else np.ma.masked_invalid(points)
        low, high, center, std = (
            np.ma.filled(statistic(finite_points, axis=0), 0)
            for statistic in (np.min, np.max, np.mean, np.std)
        )
        has_integer_dtype = [
            pd.api.types.pandas_dtype(name).kind != "f" for name in codec.dtypes
        ] or [True]
        # pandas turns a column of integers into floats if a value is missing.
        is_integer = has_integer_dtype | (
            np.isnan(points).any(axis=0) & _find_integer_columns(points)
        )
        for index, levels in codec.levels.items():
            low[index], high[index], is_integer[index] = 0, len(levels) - 1, True
            center[index] = np.bincount(np.nan_to_num(points[:, index]).astype(int)).argmax()
        if is_image:
            low[:], high[:] = low.min(), high.max()
        _widen_constant_columns(low, high, ~is_integer)
        return cls(codec, low, high, is_integer, center, std, {})._detect_integer_codes(points)

    def restrict_integer_columns(self, points: np.ndarray) -> Self:
        """Return the domain restricted to integers in each column where `points` has only those."""
        return replace(
            self, whole=self.whole | _find_integer_columns(points)
        )._detect_integer_codes(points)

    def _detect_integer_codes(self, points: np.ndarray) -> Self:
        codes = {}
        integer_indices = self.numeric_indices[self.whole[self.numeric_indices]]
        for index in integer_indices if self.coding.names else ():
            counts = pd.Series(points[:, index]).value_counts().sort_index()
            # A value that occurs once suggests that there are others.
            if (
                len(counts) <= min(MAX_INTEGER_CODE_COUNT, self.high[index] - self.low[index])
                and counts.min() > 1
            ):
                codes[int(index)] = counts.index.tolist()
        domain = replace(self, codes=codes)
        return replace(domain, center=domain.project_points(self.center[None])[0])

    @cached_property
    def is_categorical(self) -> np.ndarray:
        return np.isin(np.arange(len(self.low)), list(self.coding.levels))

    @cached_property
    def numeric_indices(self) -> np.ndarray:
        """The indices of the non-constant numeric columns."""
        return np.flatnonzero(~self.is_categorical & (self.high > self.low))

    @cached_property
    def source_column_indices(self) -> np.ndarray:
        """The point column that each design matrix column encodes."""
        blocks = (np.full(len(levels), index) for index, levels in self.coding.levels.items())
        return np.concatenate([self.numeric_indices, *blocks])

    @cached_property
    def one_hot_blocks(self) -> dict[int, np.ndarray]:
        """The design matrix columns of each categorical column."""
        return {
            index: np.flatnonzero(self.source_column_indices == index)
            for index in self.coding.levels
        }

    @property
    def linear_parameter_count(self) -> int:
        """The number of parameters of an affine function on the domain."""
        return len(self.source_column_indices) - len(self.one_hot_blocks) + 1

    @property
    def is_continuous(self) -> bool:
        return not self.whole[self.high > self.low].any()

    @cached_property
    def step_sizes(self) -> np.ndarray:
        """The distance between adjacent values in each column."""
        span = self.high - self.low
        # Outliers extend the range far beyond most records, and so beyond split thresholds.
        resolution = RELATIVE_RESOLUTION * np.clip(8 * self.spread, span / 8, span)
        step = np.maximum(
            resolution, 2 * np.spacing(np.maximum(-self.low, self.high).astype(self._float_dtype))
        )
        return np.where(self.whole, np.ceil(resolution / 64).clip(1), step)

    @cached_property
    def _float_dtype(self) -> type[np.floating]:
        return np.float32 if "float32" in self.coding.dtypes else np.float64

    def features_to_points(self, features: Features) -> np.ndarray:
        """Encode `features`, and impute non-finite values with `center`."""
        points = self.coding.encode_features(features)
        return np.where(np.isfinite(points), points, self.center)

    def project_points(self, points: np.ndarray) -> np.ndarray:
        """Return the nearest valid points."""
        points = points.clip(self.low, self.high)
        if self.whole.any():
            points = np.where(self.whole, points.round(), points.astype(self._float_dtype))
        elif self._float_dtype is np.float32:
            points = points.astype(np.float32).astype(float)
        for index, values in self.codes.items():
            points[:, index] = np.take(values, np.abs(points[:, [index]] - values).argmin(axis=1))
        return points

    def sample_uniform(self, point_count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw `point_count` valid points uniformly."""
        margin = self.whole / 2
        points = rng.uniform(self.low - margin, self.high + margin, (point_count, len(self.low)))
        for index, values in self.codes.items():
            points[:, index] = rng.choice(values, point_count)
        return self.project_points(points)

    def encode_points(self, points: np.ndarray) -> np.ndarray:
        """Return the design matrix of `points`."""
        low, high = self.low[self.numeric_indices], self.high[self.numeric_indices]
        numbers = points[:, self.numeric_indices]
        numbers -= (low + high) / 2
        numbers /= (high - low) / 2
        levels = [
            points[:, [index]] == np.arange(len(block))
            for index, block in self.one_hot_blocks.items()
        ]
        return np.hstack([numbers, *levels]) if levels else numbers

    def decode_unprojected(self, design: np.ndarray) -> np.ndarray:
        """Return the points that the matrix `design` encodes, which may be invalid."""
        low, high = self.low[self.numeric_indices], self.high[self.numeric_indices]
        points = np.tile(self.low, (len(design), 1))
        offsets = design[:, : len(low)] * (high - low) / 2
        points[:, self.numeric_indices] = (low + high) / 2 + offsets
        for index, block in self.one_hot_blocks.items():
            points[:, index] = design[:, block].argmax(axis=1)
        return points

    def decode_design(self, design: np.ndarray) -> np.ndarray:
        """Return the valid points nearest to those that the matrix `design` encodes."""
        return self.project_points(self.decode_unprojected(design))

    @cached_property
    def design_lower_bounds(self) -> np.ndarray:
        """The lower bound of each design matrix column. Every upper bound is 1."""
        return np.where(self.is_categorical[self.source_column_indices], 0.0, -1.0)


def _find_integer_columns(points: np.ndarray) -> np.ndarray:
    return ~(np.nan_to_num(points) % 1).any(axis=0)


def _widen_constant_columns(low: np.ndarray, high: np.ndarray, is_real: np.ndarray) -> None:
    """Give columns that are constant in a small sample the most common range, in place."""
    is_varying = is_real & (high > low)
    ranges, counts = np.unique(np.column_stack([low, high])[is_varying], axis=0, return_counts=True)
    if counts.max(initial=0) >= 3:
        common_low, common_high = ranges[counts.argmax()]
        is_widened = is_real & ~is_varying & (common_low <= low) & (low <= common_high)
        low[is_widened], high[is_widened] = common_low, common_high


def _collect_levels(column: pd.Series, categories: Any) -> list[Any]:
    """Return the declared categories, followed by the most frequent values of `column`."""
    declared = (
        column.dtype.categories if isinstance(column.dtype, pd.CategoricalDtype) else categories
    )
    observed = column.value_counts(dropna=False).index[:MAX_LEVEL_COUNT]
    values = pd.Series([*declared, *observed], dtype=object).dropna().drop_duplicates()
    levels = list(map(_to_json_scalar, values))
    return [*levels, None] if column.isna().any() else levels


def _to_json_scalar(value: object) -> bool | int | float | str:
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, bool | int | float | str) else str(value)
