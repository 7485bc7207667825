"""Loading a classifier's inputs, and selecting the parse options that the model was fitted with.

The default is `pandas.read_csv`'s parse. Another one replaces it only if the model rejects the
default, or predicts the other significantly better in trial queries.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, combinations

import numpy as np
import pandas as pd

from leakmeter.data.dataset import DataConfig, DatasetSplit, InputSchema, hash_rows, select_rows
from leakmeter.data.dates import parse_date_candidates
from leakmeter.data.files import get_source_path
from leakmeter.data.tables.loading import InputLoader
from leakmeter.data.tables.parsing import MODEL_FREE_PARSE_OPTIONS, ParseOption, ParseRule
from leakmeter.data.tables.predictions import PREDICTION_TABLE_HEADER_NAMES
from leakmeter.errors import BudgetExhaustedError, InputError
from leakmeter.models.base import Target, select_target_output
from leakmeter.models.classifier.task import infer_task
from leakmeter.models.serving.endpoint import is_model_error
from leakmeter.runtime.http import RetriesExhaustedError

LOCAL_TRIAL_ROW_COUNT = 500
REMOTE_TRIAL_ROW_COUNT = 32
MIN_IMPROVEMENT_Z_SCORE = 2
MIN_IMPROVED_ROW_COUNT = 2
MATCH_SECOND_INPUT = ParseOption(ParseRule.MATCH_SECOND_INPUT)
TRIM_OPTIONS = {ParseOption(ParseRule.TRIM_NAMES), ParseOption(ParseRule.TRIM_CELLS)}
ParseOptionSet = frozenset[ParseOption]


def load_dataset_splits(
    sources: Mapping[str, object],
    target: Target | None,
    config: DataConfig,
    *,
    is_remote: bool = False,
) -> dict[str, DatasetSplit]:
    """Return the inputs by role, all with the same columns, types and spellings.

    Args:
        sources: The paths or in-memory records by role.
        target: The model, or None for saved predictions.
        config: The label, unit and group columns, and the encoding.
        is_remote: Whether the model is an endpoint, which gets fewer and smaller trial queries.
    """
    schema = target.schema if target else InputSchema()
    hints = [] if target else PREDICTION_TABLE_HEADER_NAMES
    loaders = [InputLoader(source, schema, config, role, hints) for role, source in sources.items()]
    if target is None:
        first = loaders[0].load(MODEL_FREE_PARSE_OPTIONS)
        inputs = [first, *(loader.load(MODEL_FREE_PARSE_OPTIONS, first) for loader in loaders[1:])]
    else:
        inputs = _ParseOptionSearch(loaders, ParseScorer(target, is_remote)).load_best()
    return {
        loader.role: split.attach_file_metadata(get_source_path(loader.source))
        for loader, split in zip(loaders, inputs, strict=True)
    }


class ParseScorer:
    """Queries `target` with a few rows of each parse, and never repeats a batch."""

    def __init__(self, target: Target, is_remote: bool) -> None:
        self.target, self.is_remote = target, is_remote
        self.row_count = REMOTE_TRIAL_ROW_COUNT if is_remote else LOCAL_TRIAL_ROW_COUNT
        self.max_parse_count = 12 if is_remote else 64
        self._scores: dict[tuple[str, bytes], np.ndarray | None] = {}

    def sample_rows(self, split: DatasetSplit) -> np.ndarray:
        """Return the indices of a fixed random sample of `split`."""
        return _shuffle_indices(len(split))[: self.row_count]

    def select_differing_rows(self, first: DatasetSplit, second: DatasetSplit) -> np.ndarray:
        """Return rows that two parses of one input disagree on, with rare differences first."""
        masks = [first.labels != second.labels]
        if first.table is not None and second.table is not None:
            if list(first.table) != list(second.table):
                return self.sample_rows(first)
            for name, column in first.table.items():
                if not column.equals(other := second.table[name]):
                    masks += _compare_columns(column, other)
        masks = [mask.reshape(len(first), -1).any(axis=1) for mask in masks]
        priority = np.sum([mask / max(1, mask.sum()) for mask in masks], axis=0)
        order = _shuffle_indices(len(first))
        order = order[np.argsort(-priority[order], kind="stable")[: self.row_count]]
        return order[priority[order] > 0]

    def compute_negative_loss(self, split: DatasetSplit, rows: np.ndarray) -> np.ndarray | None:
        """Return minus the loss of each of `rows`, or None if the model rejects them."""
        features = select_rows(split.features, rows)
        header = repr(features.dtypes.to_dict()) if isinstance(features, pd.DataFrame) else ""
        key = header, np.append(hash_rows(features), hash_rows(split.labels[rows])).tobytes()
        if key not in self._scores:
            try:
                self._scores[key] = self._query_negative_loss(split, rows)
            except Exception as error:  # A user's model may raise anything.
                is_outage = isinstance(error, RetriesExhaustedError) and not is_model_error(error)
                if is_outage or isinstance(error, BudgetExhaustedError | MemoryError):
                    raise
                self._scores[key] = None
        return self._scores[key]

    def _query_negative_loss(self, split: DatasetSplit, rows: np.ndarray) -> np.ndarray:
        predictions = self.target.answer(select_rows(split.features, rows))
        is_member = np.ones(len(rows), dtype=bool)
        task = infer_task(
            predictions,
            split.labels[rows],
            is_member,
            self.target.schema.is_regression,
            split.labels,
        )
        phi = task.compute_signals(predictions)["phi"]
        if task.classes is None:
            return phi * task.error_scale
        return -(np.expm1(task.compute_log_probability(phi)) ** 2)


def _is_significantly_better(scores: np.ndarray, baseline: np.ndarray) -> bool:
    """Whether `scores` pass a paired one-sided z-test, or improve some rows and harm none."""
    gain = (scores - baseline).round(9)
    dominates = gain.min() >= 0 and np.count_nonzero(gain) >= MIN_IMPROVED_ROW_COUNT
    return bool(dominates or gain.sum() > MIN_IMPROVEMENT_Z_SCORE * np.linalg.norm(gain))


@dataclass(frozen=True)
class _ParseCandidate:
    """The first input, as read with `options`."""

    options: ParseOptionSet
    split: DatasetSplit


class _ParseOptionSearch:
    """A greedy search over the parse options that apply to the inputs."""

    def __init__(self, loaders: list[InputLoader], scorer: ParseScorer) -> None:
        self._loaders, self._scorer = loaders, scorer
        self._applicable: set[ParseOption] = set()
        self._tried: set[ParseOptionSet] = set()

    def load_best(self) -> list[DatasetSplit]:
        """Return every input in the best-scoring parse options."""
        initial = self._read_first(frozenset())
        select_target_output(self._scorer.target, initial.split.features, initial.split.labels)
        try:
            inputs = self._read_all(initial)
        except InputError:
            if (fallback := self._load_with_second_input_schema(initial.split)) is None:
                raise
            inputs = fallback
            initial = _ParseCandidate(frozenset({MATCH_SECOND_INPUT}), inputs[0])
        if len(inputs) > 1:
            self._applicable |= {MATCH_SECOND_INPUT} & (inputs[1].parse_options | initial.options)
        best = initial
        while (improved := self._find_better_candidate(best)) is not None:
            best = improved
        inputs = inputs if best is initial else self._read_all(best)
        if MATCH_SECOND_INPUT in self._applicable - best.options:
            self._validate_first_input(best, inputs[1])
        return inputs

    def _validate_first_input(self, best: _ParseCandidate, second: DatasetSplit) -> None:
        """Reject a first input that cannot take the second one's form, if the model needs that."""
        try:
            self._read_first(best.options | {MATCH_SECOND_INPUT})
        except InputError:
            rows = self._scorer.sample_rows(best.split)
            is_rejected = self._scorer.compute_negative_loss(best.split, rows) is None
            if is_rejected or self._uses_surplus_columns(best.options, second):
                raise

    def _uses_surplus_columns(self, options: ParseOptionSet, second: DatasetSplit) -> bool:
        """Whether the outputs depend on the columns that only the second input has."""
        try:
            full_split = self._loaders[1].load(options)
        except InputError:
            return False
        if full_split.features.shape == second.features.shape:
            return False
        rows = self._scorer.sample_rows(second)
        scores, full_scores = (
            self._scorer.compute_negative_loss(split, rows) for split in (second, full_split)
        )
        return full_scores is not None and (scores is None or not np.allclose(scores, full_scores))

    def _read_first(self, options: ParseOptionSet) -> _ParseCandidate:
        self._tried.add(options)
        if MATCH_SECOND_INPUT in options:
            template = self._loaders[1].load(options)
            split = self._loaders[0].load(options, template)
            split = replace(split, parse_options=split.parse_options | template.parse_options)
        else:
            split = self._loaders[0].load(options)
        self._applicable |= split.parse_options
        return _ParseCandidate(options, split)

    def _read_all(self, candidate: _ParseCandidate) -> list[DatasetSplit]:
        other_splits = (
            loader.load(candidate.options, candidate.split) for loader in self._loaders[1:]
        )
        return [candidate.split, *other_splits]

    def _load_with_second_input_schema(self, first: DatasetSplit) -> list[DatasetSplit] | None:
        """Read the inputs in the second one's form, in case the first has an extra column."""
        with suppress(InputError):
            inputs = self._read_all(self._read_first(frozenset({MATCH_SECOND_INPUT})))
            if not _coerces_numeric_column_to_string(first, inputs[0]):
                self._tried.remove(frozenset())
                return inputs
        return None

    def _read_untried(self, option_sets: Iterator[ParseOptionSet]) -> Iterator[_ParseCandidate]:
        for options in option_sets:
            if len(self._tried) >= self._scorer.max_parse_count:
                return
            if options not in self._tried:
                with suppress(InputError):
                    yield self._read_first(options)

    def _find_better_candidate(self, best: _ParseCandidate) -> _ParseCandidate | None:
        """Return a candidate that is better than `best`, if there is one."""
        options = sorted(self._applicable)
        id_options = [option for option in options if option.rule is ParseRule.KEEP_COLUMN]
        if self._scorer.is_remote and id_options:
            # A server's rejection of an extra column may be retried for seconds.
            rows = self._scorer.sample_rows(best.split)[:1]
            if self._scorer.compute_negative_loss(best.split, rows) is None:
                return self._find_accepted_candidate(best, rows)
            options = [option for option in options if option not in id_options]
        changes = [{option} for option in options]
        if TRIM_OPTIONS.issubset(options):  # Each alone may not improve the fit.
            changes.append(TRIM_OPTIONS)
        for candidate in self._read_untried(best.options ^ change for change in changes):
            rows = self._scorer.select_differing_rows(best.split, candidate.split)
            if not len(rows):
                continue
            best_scores = self._scorer.compute_negative_loss(best.split, rows)
            scores = self._scorer.compute_negative_loss(candidate.split, rows)
            if best_scores is None:
                return (
                    candidate if scores is not None else self._find_accepted_candidate(best, rows)
                )
            if scores is not None and _is_significantly_better(scores, best_scores):
                return candidate
        return None

    def _find_accepted_candidate(
        self, rejected: _ParseCandidate, rows: np.ndarray
    ) -> _ParseCandidate | None:
        """Return the nearest candidate whose `rows` the model accepts."""
        options = sorted(self._applicable)
        changes = chain.from_iterable(
            combinations(options, change_count) for change_count in (1, 2, 3)
        )
        option_sets = (rejected.options ^ set(change) for change in changes)
        accepted = (
            candidate
            for candidate in self._read_untried(option_sets)
            if self._scorer.compute_negative_loss(candidate.split, rows) is not None
        )
        # If there is none, the audit's own first query reports the model's error.
        return next(accepted, None)


def _coerces_numeric_column_to_string(before: DatasetSplit, after: DatasetSplit) -> bool:
    """Whether a stray word in the second input made text of a numeric column that is no date."""
    if before.table is None or after.table is None:
        return False
    return any(
        name in before.table
        and before.table[name].dtype.kind != "O"
        and not parse_date_candidates(column)
        for name, column in after.table.items()
        if column.dtype.kind == "O"
    )


def _shuffle_indices(row_count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(row_count)


def _compare_columns(first: pd.Series, second: pd.Series) -> list[np.ndarray]:
    """Return the masks of the rows that are missing in just one, and of all rows that differ."""
    is_missing_in_one = (first.isna() != second.isna()).to_numpy()
    differs = first != second if first.dtype == second.dtype != "category" else True
    return [is_missing_in_one, is_missing_in_one | (first.notna() & differs).to_numpy()]
