"""Extracting and validating saved predictions, for an audit without a model."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import entr, expit, softmax
from scipy.stats import rankdata

from leakmeter.data.dataset import DatasetSplit
from leakmeter.data.files import TextDecoder, format_source_location
from leakmeter.data.normalization import (
    MEMBERSHIP_COLUMN_NAMES,
    encode_known_values,
    format_column_names,
    make_hashable,
    match_known_values,
    normalize_name,
    normalize_value,
    parse_membership_column,
    redact_column_names,
)
from leakmeter.data.tables.columns import LABEL_COLUMN_NAMES
from leakmeter.data.tables.layout import parse_numeric_column
from leakmeter.data.tables.reader import RawTable, read_data_file
from leakmeter.errors import InputError, format_name_list, prefix_errors

PROBABILITY_COLUMN_NAMES = ("probability", "proba", "prob", "yprob", "yproba")
AMBIGUOUS_SCORE_COLUMN_NAMES = ("p", "score", "yscore")
PREDICTION_COLUMN_NAMES = ("prediction", "predicted", "pred", "ypred", "predictedlabel", "yhat")
_CLASS_COLUMN_NAME = re.compile(r"(?i)(probability|proba|prob|logit|p)(?:[_ :.(]|(?=\d))(.+?)\)?")
PREDICTION_TABLE_HEADER_NAMES = [
    *MEMBERSHIP_COLUMN_NAMES,
    *LABEL_COLUMN_NAMES,
    *PROBABILITY_COLUMN_NAMES,
    *PREDICTION_COLUMN_NAMES,
]

PROBABILITY_TOLERANCE = 0.02
MAX_DERIVED_CHECK_ROW_COUNT = 5000
DERIVED_PRECHECK_ROW_COUNT = 200
MAX_DERIVED_CHECK_CLASS_COUNT = 20
MAX_DERIVED_CHECK_LEVEL_COUNT = 50
MIN_EXPLAINED_VARIANCE = 0.9
MIN_RANK_CORRELATION = 0.999
_PREDICTED_LABEL_NAME = re.compile(r"y?pred(ict(ed|ion)?)?(label|class)?|yhat")


def split_by_membership(
    source: Path | pd.DataFrame, *, encoding: str | None = None
) -> dict[str, RawTable]:
    """Split one table into its members and non-members, by its `member` column."""
    decoder = TextDecoder(encoding)
    with prefix_errors(format_source_location("predictions", source)):
        table = (
            read_data_file(source, PREDICTION_TABLE_HEADER_NAMES, decoder)
            if isinstance(source, Path)
            else RawTable(source)
        )
        columns = table.frame if isinstance(table, RawTable) else ()
        names = [name for name in columns if normalize_name(name) in MEMBERSHIP_COLUMN_NAMES]
        if not isinstance(table, RawTable) or len(names) != 1:
            raise InputError(
                "a table of predictions needs one column called 'member', of 1 and 0. Or leave the "
                "model out, and give two tables as --members and --non-members.",
                code="missing-membership-column",
            )
        is_member = parse_membership_column(table.frame[names[0]])
    frame = table.frame.drop(columns=names)
    return {
        role: replace(table, frame=frame[is_member == flag].reset_index(drop=True), decoder=decoder)
        for role, flag in (("members", True), ("non-members", False))
    }


@dataclass(frozen=True)
class PredictionColumns:
    """The columns of a table that hold the model's output."""

    names: list[Hashable]
    classes: np.ndarray | None = None
    is_logits: bool = False

    @property
    def is_unambiguous(self) -> bool:
        """Whether the names cannot belong to features, as `score` or `p1` can."""
        return all(re.match(r"(?i)\s*y?_?(prob|logit)", str(name)) for name in self.names)

    @property
    def is_probabilities(self) -> bool:
        """Whether the column names imply probabilities."""
        return not self.is_logits and (self.is_unambiguous or len(self.names) > 1)


def separate_predictions(
    inputs: Mapping[str, DatasetSplit],
) -> tuple[dict[str, DatasetSplit], PredictionColumns]:
    """Move each input's saved predictions out of its features."""
    first = next(iter(inputs.values()))
    if not isinstance(first.features, pd.DataFrame):
        return {
            role: replace(
                split, features=np.empty((len(split), 0)), predictions=np.asarray(split.features)
            )
            for role, split in inputs.items()
        }, PredictionColumns([])
    labels = np.concatenate([split.labels for split in inputs.values()])
    output_columns = _find_output_columns(first.features, labels)
    predictions = {
        role: _read_predictions(role, split, output_columns) for role, split in inputs.items()
    }
    values = np.concatenate(list(predictions.values()))
    if output_columns.is_probabilities and labels.ndim == 1:
        validate_probabilities(values, output_columns.names)
        if values.shape[1] == 1 and values.max() > 1 + PROBABILITY_TOLERANCE:
            predictions = {role: percentages / 100 for role, percentages in predictions.items()}
            values = values / 100
    feature_frame = pd.concat(
        [split.features.drop(columns=output_columns.names) for split in inputs.values()]
    )
    # Left among the features, a column derived from the outputs would make the model-free
    # controls report the model's leak as distribution shift.
    statistics = PredictionStatistics.from_predictions(
        values, output_columns.classes, labels, is_logits=output_columns.is_logits
    )
    derived_names = find_derived_columns(feature_frame, statistics)

    return {
        role: replace(
            split,
            features=split.features.drop(columns=[*output_columns.names, *derived_names]),
            predictions=predictions[role],
            unused_columns=[
                *split.unused_columns,
                *redact_column_names(derived_names, feature_frame),
            ],
        )
        for role, split in inputs.items()
    }, output_columns


def validate_probabilities(values: np.ndarray, names: list[Hashable]) -> None:
    """Reject `values` unless they are probabilities or percentages, up to their rounding."""
    values = values.astype(float)
    are_percentages = (
        values.max() > 1 + PROBABILITY_TOLERANCE
        if values.shape[1] == 1
        else np.median(values.sum(axis=1)) > 1.5
    )
    total = 100 if are_percentages else 1
    steps = (step for step in (1, 0.1, 0.01) if np.allclose(values / step, np.round(values / step)))
    rounding_error = min(next(steps, 0.001) / total, 0.1) * values.shape[1] / 2
    fractions = values / total
    is_invalid = (np.abs(fractions - 0.5) > 0.5 + PROBABILITY_TOLERANCE).any(axis=1)
    problem = "lie outside the range of probabilities"
    if values.shape[1] > 1 and not is_invalid.any():
        is_invalid = np.abs(fractions.sum(axis=1) - 1) > max(PROBABILITY_TOLERANCE, rounding_error)
        problem = "do not sum to 1"
    if is_invalid.any():
        raise InputError(
            f"The saved predictions in {format_column_names(names)} {problem} in "
            f"{is_invalid.sum():,} of {len(values):,} records. Give a column for every class, from "
            "one run of one model. Name logit or score columns logit_<class>.",
            code="invalid-probabilities",
        )


@dataclass(frozen=True)
class PredictionStatistics:
    """The statistics of saved predictions and the true labels.

    Attributes:
        scores: Quantities such as the confidence, of which a column may be a monotone function.
        decisions: Quantities such as the predicted class, with -1 where classes tie.
        probabilities: A column for each of `classes`, or None for labels and regression values.
        label_indices: Each label's index in `classes`.
    """

    scores: list[np.ndarray]
    decisions: list[np.ndarray]
    probabilities: np.ndarray | None = None
    classes: np.ndarray | None = None
    label_indices: np.ndarray | None = None

    @classmethod
    def from_predictions(
        cls, values: np.ndarray, classes: np.ndarray | None, labels: np.ndarray, *, is_logits: bool
    ) -> Self:
        """Interpret `values`, whose columns belong to `classes` or else to the sorted labels."""
        are_numbers = values.dtype.kind in "iuf"
        if labels.ndim > 1:
            errors = np.abs(values - labels).mean(axis=1) if values.shape == labels.shape else None
            return cls([*values.T, *([] if errors is None else [errors])], [])
        classes = np.unique(labels) if classes is None else classes
        if values.shape[1] == 1 and are_numbers and len(classes) > 2 and labels.dtype.kind in "iuf":
            errors = values[:, 0] - labels
            if (values % 1).any() or len(classes) > MAX_DERIVED_CHECK_LEVEL_COUNT:
                return cls([values[:, 0], errors, np.abs(errors)], [])
        label_indices = encode_known_values(labels, classes)
        if values.shape[1] == 1 and (not are_numbers or np.isin(values, classes).all()):
            predicted = encode_known_values(values[:, 0], classes)
            return cls([], [predicted, (predicted == label_indices).astype(int)])

        values = values.astype(float)
        if values.shape[1] == 1:
            values = expit(values) if is_logits or np.abs(values - 0.5).max() > 0.51 else values
            values = np.hstack([1 - values, values])
        elif is_logits:
            values = softmax(values, axis=1)
        ordered = np.sort(values, axis=1)
        margin = ordered[:, -1] - ordered[:, -2]
        entropy = entr(values.clip(0) / values.sum(axis=1, keepdims=True)).sum(axis=1)
        scores = [*values.T[:MAX_DERIVED_CHECK_CLASS_COUNT], ordered[:, -1], margin, entropy]
        predicted = np.where(margin > 1e-9, values.argmax(axis=1), -1)
        if values.shape[1] != len(classes):
            return cls(scores, [predicted])
        scores.append(
            np.where(label_indices < 0, 0, values[np.arange(len(label_indices)), label_indices])
        )
        is_correct = np.where(predicted < 0, -1, predicted == label_indices)
        return cls(scores, [predicted, is_correct], values, classes, label_indices)


def find_derived_columns(frame: pd.DataFrame, statistics: PredictionStatistics) -> list[Hashable]:
    """Return the columns of `frame` that are functions of the predictions and the labels.

    Raises:
        InputError: If a column of predicted labels contradicts the probabilities.
    """
    rows = np.random.default_rng(0).permutation(len(frame))[:MAX_DERIVED_CHECK_ROW_COUNT]
    scores = [score[rows].astype(float).round(9) for score in statistics.scores]
    derived = []
    for name, column in frame.items():
        sample = make_hashable(column.iloc[rows])
        is_derived = sample.nunique() > 1 and (
            any(_is_determined_by(sample, decision[rows]) for decision in statistics.decisions)
            or any(_is_monotone_in(sample, score) for score in scores)
        )
        is_named = bool(_PREDICTED_LABEL_NAME.fullmatch(normalize_name(name)))
        if is_derived or is_named:
            _validate_consistent_labels(make_hashable(column), statistics, is_named=is_named)
            derived.append(name)
    return derived


def _read_predictions(
    role: str, split: DatasetSplit, output_columns: PredictionColumns
) -> np.ndarray:
    values = split.features[output_columns.names]
    with prefix_errors(f"The {role}"):
        if normalize_name(output_columns.names[0]) not in PREDICTION_COLUMN_NAMES:
            values = values.apply(_parse_output_numbers)
        if (is_missing := values.isna().any(axis=1)).any():
            raise InputError(
                f"record {is_missing.argmax() + 1:,} has no prediction ({is_missing.sum():,} in "
                "all). Fill them in, or remove such rows.",
                code="incomplete-predictions",
            )
    return values.to_numpy()


def _iter_output_candidates(frame: pd.DataFrame, labels: np.ndarray) -> Iterator[PredictionColumns]:
    """Yield each set of columns that could be the model's output."""
    known_labels = list(pd.unique(labels.ravel()))
    columns_by_prefix: dict[str, dict[Hashable, Hashable]] = defaultdict(dict)
    for name in frame:
        if match := _CLASS_COLUMN_NAME.fullmatch(str(name).strip()):
            columns_by_prefix[match[1].lower()][name] = match[2]
        elif normalize_name(name) in (
            *PROBABILITY_COLUMN_NAMES,
            *AMBIGUOUS_SCORE_COLUMN_NAMES,
            *PREDICTION_COLUMN_NAMES,
        ):
            yield PredictionColumns([name])
    if len(known_labels) < 10_000:
        keys = set(map(normalize_value, known_labels))
        columns_by_prefix[""] = {name: name for name in frame if normalize_value(name) in keys}
    for prefix, class_by_column in columns_by_prefix.items():
        classes, unknown_counts = match_known_values(
            pd.Series(list(class_by_column.values()), dtype=object), known_labels
        )
        names, is_logits = list(class_by_column), prefix == "logit"
        if len(names) == 1 and len(known_labels) == 2 and unknown_counts.empty:
            other_labels = [label for label in known_labels if label != classes[0]]
            yield PredictionColumns(names, np.array([*other_labels, *classes]), is_logits)
        elif len(names) > 1 and len(unknown_counts) < len(names) - 1:
            yield PredictionColumns(names, classes.to_numpy(), is_logits)
        elif len(names) > 1 and list(class_by_column.values()) == list(map(str, range(len(names)))):
            yield PredictionColumns(names, None, is_logits)


def _find_output_columns(frame: pd.DataFrame, labels: np.ndarray) -> PredictionColumns:
    candidates = list(_iter_output_candidates(frame, labels))
    confirmed = [
        candidate
        for candidate in candidates
        if candidate.is_unambiguous or _is_distribution(frame[candidate.names])
    ]
    multi_column = [candidate for candidate in confirmed if len(candidate.names) > 1]
    candidates = multi_column or confirmed or candidates
    if not candidates:
        raise InputError(
            "There is no model, and no predictions among the columns "
            f"{format_column_names(frame, frame)}. Give a model, or add a column prob_<class> for "
            "each class, or one called 'prediction'.",
            code="missing-predictions",
        )
    if len(candidates) > 1:
        raise InputError(
            "The model's output could be "
            f"{format_name_list(candidate.names[0] for candidate in candidates)}. Call it "
            "'probability' or prob_<class> if it is one, and rename or remove the others.",
            code="ambiguous-prediction-columns",
        )
    return candidates[0]


def _parse_output_numbers(column: pd.Series) -> pd.Series:
    """Parse `column` as numbers, including percentages such as 63.7% for 0.637."""
    if pd.api.types.is_string_dtype(column) and column.str.endswith("%").all():
        percentages = column.str.removesuffix("%").str.replace(",", ".")
        return parse_numeric_column(percentages, ".", required=True) / 100
    return parse_numeric_column(column, ".", required=True)


def _is_distribution(frame: pd.DataFrame) -> bool:
    """Whether `frame` has several columns, whose numbers sum to about 1 in every row."""
    return frame.shape[1] > 1 and np.allclose(
        frame.select_dtypes("number").sum(axis=1), 1, atol=0.05
    )


def _is_determined_by(column: pd.Series, decision: np.ndarray) -> bool:
    """Whether `column` has one value for each value of `decision`, and more than one in all."""
    codes, decision = pd.factorize(column)[0][decision >= 0], decision[decision >= 0]
    decision_count = len(np.unique(decision))
    pair_count = len(np.unique(decision * (codes.max(initial=0) + 2) + codes))
    return pair_count == decision_count <= len(codes) / 2 and len(np.unique(codes)) > 1


def _is_monotone_in(column: pd.Series, score: np.ndarray) -> bool:
    """Whether `column` is a monotone function of `score`, if either may have been rounded."""
    if column.dtype.kind in "biuf":
        values = column.to_numpy(float, na_value=np.nan)
    elif column.nunique() <= min(MAX_DERIVED_CHECK_LEVEL_COUNT, len(column) / 10):
        values = pd.Series(score).groupby(pd.factorize(column)[0]).transform("mean").to_numpy()
    else:
        return False
    if np.isnan(values).any() or np.ptp(score) == 0:
        return False
    # The first rows rule out nearly every feature.
    if not _has_same_order(values[:DERIVED_PRECHECK_ROW_COUNT], score[:DERIVED_PRECHECK_ROW_COUNT]):
        return False
    # Ties in `score` permit any order, so the column must also have little variance within ties.
    ranks = pd.Series(values).rank()
    residuals = ranks - ranks.groupby(score).transform("mean")
    is_explained = residuals.var() < (1 - MIN_EXPLAINED_VARIANCE) * ranks.var()
    return bool(is_explained and _has_same_order(values, score))


def _has_same_order(values: np.ndarray, score: np.ndarray) -> bool:
    for signed in (values, -values):
        ordered = signed[np.lexsort((signed, score))]
        if (ordered[1:] >= ordered[:-1]).all():
            return True
    ranks = [rankdata(part) for part in (values, score)]
    return bool(np.ptp(ranks[1]) and abs(np.corrcoef(ranks)[0, 1]) > MIN_RANK_CORRELATION)


def _validate_consistent_labels(
    column: pd.Series, statistics: PredictionStatistics, *, is_named: bool
) -> None:
    """Reject a column of predicted labels that contradicts the probabilities."""
    if (probabilities := statistics.probabilities) is None:
        return
    if ((predicted := encode_known_values(column, statistics.classes)) < 0).any():
        return
    predicted_probabilities = probabilities[np.arange(len(predicted)), predicted]
    is_not_argmax = predicted_probabilities < probabilities.max(axis=1) - 1e-9
    if probabilities.shape[1] == 2:  # H2O, for one, predicts with a tuned threshold.
        negatives, positives = (probabilities[predicted == index, 1] for index in (0, 1))
        if negatives.max(initial=-np.inf) <= positives.min(initial=np.inf):
            return
    # A column with another name may be a flag such as `is_negative`. It counts as a predicted label
    # only if it is more accurate than the argmax.
    argmax_accuracy = np.mean(probabilities.argmax(axis=1) == statistics.label_indices)
    is_reversed = (
        is_not_argmax.mean() > 0.5
        and np.mean(predicted == statistics.label_indices) > argmax_accuracy
    )
    if is_not_argmax.any() and (is_named or is_reversed):
        raise InputError(
            f"The predicted label in column {format_column_names([column.name])} is not the most "
            f"probable class in {is_not_argmax.sum():,} of {len(column):,} records. Check that the "
            "probability columns are not swapped, and that all columns come from one run of one "
            "model. If the label has a custom threshold, remove its column.",
            code="inconsistent-predicted-label",
        )
