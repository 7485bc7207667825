"""Numeric encodings of arbitrary features, and the nearest neighbors of records in them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import MaxAbsScaler, OneHotEncoder, OrdinalEncoder, StandardScaler

from leakmeter.data.dataset import Features, count_rows, iter_row_chunks, select_rows
from leakmeter.models.classifier.task import PredictionTask

ENCODER_SAMPLE_CELLS = 20_000_000
MAX_ENCODED_CATEGORIES = 40
MAX_DENSE_COLUMNS = 256
MAX_TREE_COLUMNS = 128
MAX_FIT_ROWS = 50_000
MAX_Z_SCORE = 10
MAX_MAGNITUDE = 1e150
"""Numbers are clipped to this, so that their squares do not overflow."""
MAX_EXACT_SEARCH_ROWS = 20_000
LARGE_DATASET_ROWS = 200_000
_TIME_DTYPES: list[Any] = ["datetime", "datetimetz", "timedelta"]


class EncodedFeatures:
    """Standardized numbers, one-hot categories and TF-IDF text, fitted without the labels.

    Attributes:
        matrix: Sparse if the input is sparse or has text, otherwise the same as `dense`.
    """

    def __init__(self, features: Features, seed: int) -> None:
        self._features = features
        self._seed = seed
        sample_size = ENCODER_SAMPLE_CELLS * count_rows(features) // max(1, features.size)
        self._sample = select_rows(features, slice(int(np.clip(sample_size, 200, MAX_FIT_ROWS))))
        self.matrix, self._unreduced_column_count = self._encode_features(one_hot=True)

    @cached_property
    def tree_features(self) -> np.ndarray:
        """`dense`, or ordinal codes if one-hot columns would be too many for fast boosting."""
        if sparse.issparse(self.matrix) or self._unreduced_column_count <= MAX_TREE_COLUMNS:
            return self.dense
        return self._encode_features(one_hot=False)[0]

    @cached_property
    def dense(self) -> np.ndarray:
        """A dense matrix of at most `MAX_DENSE_COLUMNS` columns."""
        if not sparse.issparse(self.matrix):
            return self.matrix
        reduced = self._fit_reducer(self.matrix[:MAX_FIT_ROWS])(self.matrix)
        return reduced.toarray() if sparse.issparse(reduced) else reduced

    def _encode_features(self, *, one_hot: bool) -> tuple[Any, int]:
        """Return the encoded matrix, and its column count before dimensionality reduction."""
        encode = _fit_encoder(self._sample, one_hot)
        encoded_sample = encode(self._sample)
        if sparse.issparse(encoded_sample):
            chunks = list(map(encode, iter_row_chunks(self._features)))
            return sparse.vstack(chunks, "csr", np.float32), encoded_sample.shape[1]
        reduce = self._fit_reducer(encoded_sample)
        shape = count_rows(self._features), reduce(encoded_sample[:1]).shape[1]
        matrix = np.empty(shape, dtype=np.float32)
        start = 0
        for chunk in iter_row_chunks(self._features):
            matrix[start : start + count_rows(chunk)] = reduce(encode(chunk))
            start += count_rows(chunk)
        return matrix, encoded_sample.shape[1]

    def _fit_reducer(self, sample: Any) -> Callable[[Any], Any]:
        """Return a truncated SVD, or the identity for at most `MAX_DENSE_COLUMNS` columns."""
        if sample.shape[1] <= MAX_DENSE_COLUMNS:
            return lambda rows: rows
        component_count = min(96, sample.shape[0] - 1)
        svd = TruncatedSVD(component_count, n_iter=2, random_state=self._seed)
        return svd.fit(sample).transform


@dataclass(frozen=True)
class NeighborIndex:
    """Each record's nearest neighbors, closest first, and its distance to the closest."""

    indices: np.ndarray
    min_distances: np.ndarray


def find_nearest_neighbors(encoded: EncodedFeatures) -> NeighborIndex:
    """Search exactly up to `MAX_EXACT_SEARCH_ROWS`, and beyond within partitions in linear time."""
    row_count = encoded.matrix.shape[0]
    neighbor_count = min(24 if row_count <= LARGE_DATASET_ROWS else 8, row_count - 1)
    indices = np.empty((row_count, neighbor_count), dtype=np.int32)
    min_distances = np.empty(row_count, dtype=np.float32)
    for rows in _partition_rows(encoded):
        search = NearestNeighbors(n_neighbors=neighbor_count, algorithm="brute")
        distances, local_indices = search.fit(encoded.matrix[rows]).kneighbors()
        indices[rows], min_distances[rows] = rows[local_indices], distances[:, 0]
    return NeighborIndex(indices, min_distances)


def find_leaf_neighbors(encoded: EncodedFeatures, task: PredictionTask, seed: int) -> np.ndarray:
    """Return, for each record, the indices of others that share its leaves in a small forest.

    The forest is fitted on the true labels, so it groups records by the predictive features.
    """
    row_count = len(task.y_true)
    if row_count <= MAX_EXACT_SEARCH_ROWS:
        tree_count, neighbors_per_tree = 24, 4
    else:
        tree_count, neighbors_per_tree = 12 if row_count <= LARGE_DATASET_ROWS else 4, 2
    forest_class = RandomForestRegressor if task.classes is None else RandomForestClassifier
    forest = forest_class(tree_count, min_samples_leaf=6, max_features="sqrt", random_state=seed)
    # At most 100 classes bound the forest's memory.
    labels = task.y_true[:, 0] if task.classes is None else task.y_true % 100
    forest.fit(encoded.matrix[:MAX_EXACT_SEARCH_ROWS], labels[:MAX_EXACT_SEARCH_ROWS])

    rng = np.random.default_rng([seed, 3])
    neighbors = np.empty((row_count, tree_count, neighbors_per_tree), dtype=np.int32)
    for tree_index, tree in enumerate(forest.estimators_):
        # Shuffle the rows of each leaf. A row's neighbors are its cyclic successors there.
        leaves = tree.apply(encoded.matrix)
        order = np.argsort(leaves + rng.random(row_count))
        leaf_sizes = np.bincount(leaves)
        starts = (np.cumsum(leaf_sizes) - leaf_sizes)[leaves[order]]
        lengths = leaf_sizes[leaves[order]]
        for neighbor_index in range(neighbors_per_tree):
            steps = 1 + neighbor_index % np.maximum(lengths - 1, 1)
            positions = starts + (np.arange(row_count) - starts + steps) % lengths
            neighbors[order, tree_index, neighbor_index] = order[positions]
    return neighbors.reshape(row_count, -1)


def _partition_rows(encoded: EncodedFeatures) -> Iterator[np.ndarray]:
    """Yield partitions of nearby rows, from recursive median splits on principal components."""
    row_count = encoded.matrix.shape[0]
    pending = [np.arange(row_count)]
    if row_count <= MAX_EXACT_SEARCH_ROWS:
        yield from pending
        return
    sample = encoded.dense[:MAX_EXACT_SEARCH_ROWS]
    pca = PCA(min(16, sample.shape[1]), svd_solver="covariance_eigh").fit(sample)
    projected = encoded.dense @ pca.components_.T
    while pending:
        rows = pending.pop()
        if len(rows) <= max(512, MAX_EXACT_SEARCH_ROWS**2 // row_count):
            yield rows
        else:
            axis = projected[rows[:: len(rows) // 256]].var(axis=0).argmax()
            pending += np.array_split(rows[np.argsort(projected[rows, axis], kind="stable")], 2)


def _fit_encoder(sample: Features, one_hot: bool) -> Callable[[Features], Any]:
    """Return a function, fitted on `sample`, from features to a dense or sparse matrix."""
    if sparse.issparse(sample):
        scaler = MaxAbsScaler().fit(_replace_non_finite(sample))
        return lambda rows: scaler.transform(_replace_non_finite(rows))
    if isinstance(sample, np.ndarray) and sample.dtype.kind in "biuf":
        standardize = _fit_standardizer(sample.reshape(len(sample), -1))
        return lambda rows: standardize(rows.reshape(len(rows), -1))

    sample_frame = pd.DataFrame(sample).infer_objects()
    numeric_names = list(sample_frame.select_dtypes(["number", "bool", *_TIME_DTYPES]))
    string_encoders = {
        name: _fit_string_encoder(sample_frame[name], one_hot)
        for name in sample_frame
        if name not in numeric_names
    }
    standardize = _fit_standardizer(_convert_to_floats(sample_frame[numeric_names]))

    def encode_rows(rows: Features) -> Any:
        frame = pd.DataFrame(rows).infer_objects()
        blocks = [standardize(_convert_to_floats(frame[numeric_names]))]
        blocks += [encode(frame[name]) for name, encode in string_encoders.items()]
        if any(map(sparse.issparse, blocks)):
            return sparse.hstack([sparse.csr_matrix(block) for block in blocks], "csr")
        return np.hstack(blocks)

    return encode_rows


def _fit_standardizer(sample: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from numbers to z-scores that are clipped to `MAX_Z_SCORE`.

    A missing value becomes 0. Each column that is not finite in all of `sample` gets a
    missing-value indicator.
    """
    if not sample.shape[1]:
        return lambda rows: rows.astype(np.float32)
    is_finite = np.isfinite(sample)
    has_indicator = ~is_finite.all(axis=0)
    # StandardScaler ignores NaN, but rejects infinity and cannot fit a column of only NaN.
    fill_values = np.where(is_finite.any(axis=0), np.nan, 0)
    scaler = StandardScaler(copy=False)
    scaler.fit(np.where(is_finite, _clip_magnitude(sample), fill_values))

    def standardize(rows: np.ndarray) -> np.ndarray:
        z_scores = scaler.transform(_clip_magnitude(rows))
        z_scores = z_scores.clip(-MAX_Z_SCORE, MAX_Z_SCORE).astype(np.float32)
        is_missing = np.isnan(z_scores)
        z_scores[is_missing] = 0
        return np.hstack([z_scores, is_missing[:, has_indicator]])

    return standardize


def _fit_string_encoder(sample: pd.Series, one_hot: bool) -> Callable[[pd.Series], Any]:
    """Return an encoder of one column: TF-IDF for free text, or else one-hot or ordinal codes.

    Categories are ordered by frequency. All beyond the first `MAX_ENCODED_CATEGORIES` share one
    encoding.
    """
    counts = _convert_to_strings(sample).value_counts()
    has_many_values = len(counts) > MAX_ENCODED_CATEGORIES
    if has_many_values and counts.index.str.count(r"\S+").to_numpy().mean() > 2:
        vectorizer = TfidfVectorizer(token_pattern=r"\w+|\S", max_features=50_000)
        vectorizer.fit(_convert_to_strings(sample))
        return lambda column: vectorizer.transform(_convert_to_strings(column))
    categories = counts.index[:MAX_ENCODED_CATEGORIES].to_numpy(dtype=object)
    if one_hot:
        encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False, dtype=bool)
    else:
        encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=len(categories))
    encoder.set_params(categories=[categories]).fit(categories[:, None])

    def encode_column(column: pd.Series) -> np.ndarray:
        # The encoders loop over strings in Python, so they get each distinct value only once.
        codes, values = pd.factorize(_convert_to_strings(column))
        return encoder.transform(values.to_numpy(dtype=object)[:, None])[codes]

    return encode_column


def _clip_magnitude(values: np.ndarray) -> np.ndarray:
    return np.clip(values, -MAX_MAGNITUDE, MAX_MAGNITUDE, dtype=float)


def _replace_non_finite(matrix: sparse.csr_matrix) -> sparse.csr_matrix:
    return sparse.csr_matrix(
        (np.nan_to_num(matrix.data), matrix.indices, matrix.indptr), matrix.shape
    )


def _convert_to_strings(column: pd.Series) -> pd.Series:
    return column.astype("str").fillna("")


def _convert_to_floats(frame: pd.DataFrame) -> np.ndarray:
    """Return `frame` as floats, with times as numbers and NaN for every missing value."""
    frame = frame.copy(deep=False)
    for name, times in frame.select_dtypes(_TIME_DTYPES).items():
        frame[name] = pd.to_numeric(times).mask(times.isna())
    return frame.to_numpy(dtype=float, na_value=np.nan)
