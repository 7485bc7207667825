"""Leakage in each class, in each group and over whole units, which an average can hide."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from leakmeter.core.gate import GateCheck, GateLimit
from leakmeter.core.metrics import (
    HEADLINE_FPR,
    RocMetrics,
    StrictBaseModel,
    TprAtFpr,
    compute_roc_metrics,
)
from leakmeter.data.audit_dataset import count_independent_units
from leakmeter.errors import MIN_SHARED_RECORD_COUNT
from leakmeter.membership.evaluation.controls import (
    MAX_NONE_FOUND_TPR,
    AttackScores,
    MembershipSplit,
    ShiftAnalysis,
    compute_roc_p_values,
    detect_distribution_shift,
    evaluate_attack_scores,
)
from leakmeter.membership.evaluation.exposure import (
    MAX_BREAKDOWN_GROUP_COUNT,
    OTHER_GROUPS_NAME,
    GroupMetrics,
    compute_group_metrics,
    encode_groups,
)
from leakmeter.stats.roc import DEFAULT_INTERVAL_ALPHA
from leakmeter.stats.significance import SIGNIFICANCE_LEVEL, apply_holm_correction

MAX_POINT_ESTIMATE_AUC = 0.6
"""Above this AUC, a slice that weak attacks expose passes a limit only by its upper bound."""
MIN_FLAGGED_MEMBER_COUNT = 3
MAX_LEAKING_SLICE_COUNT = 200
"""The number of significant slices that are measured. The verdict and the gate use the worst."""
MAX_LARGEST_SLICE_COUNT = 2 * MAX_BREAKDOWN_GROUP_COUNT
"""The number of largest slices that are measured whether or not they are significant."""
_OUTCOME_ORDER = ("exceeded", "undecided", "passed")

type SliceColumn = tuple[str, np.ndarray, bool]
"""A column's name, its value for each record, and whether the values are categorical."""


class SliceResult(StrictBaseModel):
    """The leakage in one slice, at FPRs that are measured on the slice's non-members.

    Attributes:
        by: The column that defines the slice, such as "class".
        name: The slice's value in that column.
        members: The number of members; with `pools_units`, of their units.
        pools_units: Whether this covers all records, with each unit scored by its mean score.
        attack: The attack that `figures` are from, or "headline".
        figures: The metrics, with simultaneous 95% intervals over all slices and no curve.
        p_value: Corrected for the number of slices, attacks and tests.
    """

    by: str
    name: str
    members: int
    non_members: int
    pools_units: bool = False
    attack: str
    figures: RocMetrics
    p_value: float

    @property
    def title(self) -> str:
        """The name of the slice in messages."""
        return self.name if self.pools_units else f"{self.by} {self.name}"

    @property
    def is_leaking(self) -> bool:
        """Whether an attack is significant in this slice."""
        return self.p_value < SIGNIFICANCE_LEVEL

    @property
    def lowest_fpr_rate(self) -> TprAtFpr | None:
        """The rate at 1% FPR, or else at the lowest FPR that the non-members can resolve."""
        rates = (rate for rate in self.figures.rates if rate.fpr >= HEADLINE_FPR and rate.found)
        return next(rates, None)

    @property
    def excess_tpr(self) -> float:
        """The TPR of `lowest_fpr_rate` minus its FPR, which is the TPR of random guessing."""
        rate = self.lowest_fpr_rate
        return rate.found.value - rate.fpr if rate and rate.found else 0.0


class SliceAnalysis(StrictBaseModel):
    """The slices of an audit.

    Attributes:
        tested_count: The number of slices that were tested.
        results: The slices that leak and the largest others, the worst first.
        too_small_count: The number of groups with too few members or non-members to test.
        too_small: The titles of those groups, except titles that could identify a person.
        suspected: The untested groups whose members are often flagged at the overall threshold,
            the worst first. They have too few non-members to confirm a leak, but block a pass.
    """

    tested_count: int = 0
    results: list[SliceResult] = []
    too_small_count: int = 0
    too_small: list[str] = []
    suspected: list[GroupMetrics] = []

    @property
    def worst_slice(self) -> SliceResult | None:
        """The slice that leaks most."""
        return next(iter(self.results), None)

    @property
    def leaking_slices(self) -> list[SliceResult]:
        """The slices in which an attack is significant, the worst first."""
        return [result for result in self.results if result.is_leaking]

    @property
    def unit_level_slice(self) -> SliceResult | None:
        """The slice that scores whole units, if records have units."""
        return next((result for result in self.results if result.pools_units), None)

    def apply_to_gate_check(
        self, overall_check: GateCheck, *, requires_bound: bool = False
    ) -> GateCheck:
        """Return the worst of `overall_check` and the slices' outcomes for the same limit.

        Args:
            overall_check: The outcome on all records.
            requires_bound: Whether a slice that clearly leaks needs its upper bound below the
                limit, and not only its estimate, because the attacks understate a leak.
        """
        slice_checks = (
            _check_slice(overall_check.limit, result, requires_bound) for result in self.results
        )
        checks = [overall_check, *filter(None, slice_checks)]
        checks += [
            GateCheck(
                limit=overall_check.limit,
                outcome="undecided",
                detail=f"{group.name} may leak at {group.found.value:.3f} but is too small to test",
            )
            for group in self.suspected
            if group.found.value > overall_check.limit.value
        ]
        return min(checks, key=lambda check: _OUTCOME_ORDER.index(check.outcome))


@dataclass(frozen=True)
class _SliceSelection:
    """The records of one slice. `select_scores` maps the scores of all records to `split`."""

    by: str
    name: str
    split: MembershipSplit
    select_scores: Callable[[np.ndarray], np.ndarray]
    pools_units: bool = False

    def select_attacks(self, attacks: Mapping[str, AttackScores]) -> dict[str, AttackScores]:
        """Return the scores of `attacks` on this slice."""
        return {
            attack_id: replace(scores, values=self.select_scores(scores.values))
            for attack_id, scores in attacks.items()
        }

    def compute_p_values(self, attacks: Mapping[str, AttackScores]) -> dict[str, float]:
        """Return each attack's smallest p-value, Holm-adjusted over all attacks and tests."""
        raw_p_values = [
            compute_roc_p_values(self.split.compute_testable_curve(scores))
            for scores in self.select_attacks(attacks).values()
        ]
        min_p_values = apply_holm_correction(np.array(raw_p_values)).min(axis=1)
        return dict(zip(attacks, min_p_values.tolist(), strict=True))


@dataclass
class SliceEvaluator:
    """Evaluates the slices of one audit.

    Attributes:
        attack_scores: The few attacks that are tested in each slice.
        headline_scores: The scores that measure a slice, unless a significant attack is stronger.
        shift: The controls on all records.
        needs_controls: Whether a significant slice must also be tested against the controls.
        has_weak_controls: Whether the model is far more accurate than the controls' models.
        is_confounded: Set if a control explains a significant attack in some slice.
    """

    attack_scores: Mapping[str, AttackScores]
    headline_scores: np.ndarray
    shift: ShiftAnalysis
    fprs: Sequence[float]
    needs_controls: bool = True
    has_weak_controls: bool = False
    is_confounded: bool = False

    def evaluate_slices(self, columns: Iterable[SliceColumn]) -> SliceAnalysis:
        """Test the groups of `columns` and whole units, at a family-wise `SIGNIFICANCE_LEVEL`."""
        analysis = SliceAnalysis()
        selections = [*_select_whole_units(self.shift.split)]
        for column in columns:
            groups, untested_rows_by_title = _select_groups(column, self.shift.split, analysis)
            selections += groups
            analysis.suspected += self._find_suspected_groups(untested_rows_by_title)
        analysis.suspected.sort(key=lambda group: -group.found.low)
        analysis.tested_count = slice_count = len(selections)
        p_values_by_slice = [
            selection.compute_p_values(self.attack_scores) for selection in selections
        ]
        min_p_values = np.array([min(p_values.values()) for p_values in p_values_by_slice])
        adjusted_p_values = min_p_values * slice_count
        leaking_count = min(np.sum(adjusted_p_values < SIGNIFICANCE_LEVEL), MAX_LEAKING_SLICE_COUNT)
        leaking_indices = np.argsort(adjusted_p_values)[:leaking_count]
        row_counts = [
            np.inf if selection.pools_units else len(selection.split.is_member)
            for selection in selections
        ]
        size_order = np.argsort(np.negative(row_counts), kind="stable")
        results = [
            self._measure_slice(selections[index], p_values_by_slice[index], slice_count)
            for index in np.union1d(leaking_indices, size_order[:MAX_LARGEST_SLICE_COUNT])
        ]
        analysis.results = sorted(results, key=_get_severity, reverse=True)
        return analysis

    def _find_suspected_groups(
        self, rows_by_title: Mapping[str, np.ndarray]
    ) -> Iterator[GroupMetrics]:
        """Yield the untested groups whose members are flagged far more often than non-members."""
        if not rows_by_title:
            return
        split = self.shift.split
        overall_curve = split.compute_roc_curve(self.headline_scores)
        flags = np.zeros(len(split.is_member))
        flags[split.is_compared] = overall_curve.compute_flag_probabilities(HEADLINE_FPR)
        alpha = SIGNIFICANCE_LEVEL / len(rows_by_title)
        for title, rows in rows_by_title.items():
            if flags[rows][split.is_member[rows]].sum() < MIN_FLAGGED_MEMBER_COUNT:
                continue
            roc_curve = split.select_rows(rows).compute_roc_curve(self.headline_scores[rows])
            mask = np.ones(len(rows), dtype=bool)
            group = compute_group_metrics(title, mask, flags[rows], roc_curve, alpha)
            if group.found.low > max(MAX_NONE_FOUND_TPR, group.false_positives or 0):
                yield group

    def _measure_slice(
        self, selection: _SliceSelection, attack_p_values: dict[str, float], slice_count: int
    ) -> SliceResult:
        """Return the worst result of the headline and the significant attacks on one slice."""
        level = SIGNIFICANCE_LEVEL / slice_count
        if min(attack_p_values.values()) < level and self.needs_controls:
            attack_p_values = self._control_for_shift(selection)
            self.is_confounded |= min(attack_p_values.values()) >= level
        scores_by_attack = {"headline": self.headline_scores} | {
            attack_id: attack.values
            for attack_id, attack in self.attack_scores.items()
            if attack_p_values[attack_id] < level and attack.values is not self.headline_scores
        }
        results = []
        for attack_id, scores in scores_by_attack.items():
            roc_curve = selection.split.compute_roc_curve(selection.select_scores(scores))
            metrics = compute_roc_metrics(
                roc_curve, self.fprs, DEFAULT_INTERVAL_ALPHA / slice_count
            )
            results.append(
                SliceResult(
                    by=selection.by,
                    name=selection.name,
                    members=roc_curve.member_count,
                    non_members=roc_curve.non_member_count,
                    pools_units=selection.pools_units,
                    attack=attack_id,
                    figures=metrics.model_copy(update={"curve": []}),
                    p_value=min(1, min(attack_p_values.values()) * slice_count),
                )
            )
        return max(results, key=_get_severity)

    def _control_for_shift(self, selection: _SliceSelection) -> dict[str, float]:
        """Return each attack's p-value on one slice, after testing it against the controls."""
        shift = detect_distribution_shift(
            selection.select_attacks(self.shift.control_scores), selection.split
        )
        # A shift on all records is assumed in each slice, even one too small to show it.
        shift = replace(shift, controls=[*self.shift.controls, *shift.controls])
        evaluation = evaluate_attack_scores(
            selection.select_attacks(self.attack_scores),
            shift,
            has_weak_controls=self.has_weak_controls,
        )
        if evaluation.is_unattributed:
            return dict.fromkeys(self.attack_scores, 1.0)
        return evaluation.p_values


def _check_slice(limit: GateLimit, result: SliceResult, requires_bound: bool) -> GateCheck | None:
    """Return the outcome of one slice for `limit`, or None if the slice passes."""
    interval = limit.get_metric_interval(result.figures)
    if interval and interval.low > limit.value:
        return GateCheck(
            limit=limit,
            outcome="exceeded",
            detail=f"{result.title} reaches at least {interval.low:.3f}",
        )
    if not result.is_leaking:
        return None
    is_understated = requires_bound and result.figures.auc.value > MAX_POINT_ESTIMATE_AUC
    if interval is None:
        detail = f"{result.title} leaks, and has too few non-members to measure this rate"
    elif (interval.high if is_understated else interval.value) > limit.value:
        detail = (
            f"{result.title} leaks at {interval.value:.3f} "
            f"({interval.low:.3f} to {interval.high:.3f})"
        )
    else:
        return None
    return GateCheck(limit=limit, outcome="undecided", detail=detail)


def _get_severity(result: SliceResult) -> tuple[bool, bool, float]:
    # Otherwise the smallest slice would rank first by noise alone, if none is significant.
    is_reliable = result.is_leaking or result.figures.get_tpr() is not None
    return result.is_leaking, is_reliable, result.excess_tpr


def _select_whole_units(split: MembershipSplit) -> Iterator[_SliceSelection]:
    """Yield a slice with one mean score per unit and set, if any unit has several records."""
    if split.units is None:
        return
    rows = np.flatnonzero(split.is_compared)
    _, first_offsets, unit_indices, unit_sizes = np.unique(
        split.units[rows] * 2 + split.is_member[rows],
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    unit_split = replace(split.select_rows(rows[first_offsets]), units=None)

    def average_by_unit(scores: np.ndarray) -> np.ndarray:
        return np.bincount(unit_indices, scores[rows]) / unit_sizes

    if unit_sizes.max() > 1 and unit_split.has_enough_records:
        yield _SliceSelection("unit", "whole units", unit_split, average_by_unit, pools_units=True)


def _select_groups(
    column: SliceColumn, split: MembershipSplit, analysis: SliceAnalysis
) -> tuple[list[_SliceSelection], dict[str, np.ndarray]]:
    """Split the compared records by `column`, and record the untestable groups in `analysis`.

    Returns:
        The testable groups, with the others pooled as one if that is testable. Then the rows of
        each group that is not tested alone, by a title that identifies no person.
    """
    column_name, values, is_categorical = column
    rows = np.flatnonzero(split.is_compared)
    codes, names = encode_groups(values[rows], is_categorical)
    offsets_by_code = pd.Series(codes).groupby(codes).indices
    if len(offsets_by_code) < 2:
        return [], {}

    def select_rows(name: str, indices: np.ndarray) -> _SliceSelection:
        return _SliceSelection(
            column_name, name, split.select_rows(indices), lambda scores: scores[indices]
        )

    selections, small_groups, unnamed_groups = [], [], []
    untested_rows_by_title = {}
    for code, offsets in offsets_by_code.items():
        selection = select_rows(names[code], rows[offsets])
        if _is_testable(selection.split):
            selections.append(selection)
            continue
        small_groups.append(rows[offsets])
        member_count = count_independent_units(selection.split.is_member, selection.split.units)
        if member_count:
            analysis.too_small_count += 1
        if member_count >= MIN_SHARED_RECORD_COUNT:
            untested_rows_by_title[f"{column_name} {names[code]}"] = rows[offsets]
        else:
            unnamed_groups.append(rows[offsets])
    analysis.too_small = [*analysis.too_small, *untested_rows_by_title][:MAX_BREAKDOWN_GROUP_COUNT]
    if small_groups and selections:
        remainder = select_rows(OTHER_GROUPS_NAME, np.concatenate(small_groups))
        if _is_testable(remainder.split):
            selections.append(remainder)
        elif unnamed_groups:
            untested_rows_by_title[f"{column_name} {OTHER_GROUPS_NAME}"] = np.concatenate(
                unnamed_groups
            )
    return selections, untested_rows_by_title


def _is_testable(split: MembershipSplit) -> bool:
    """Return whether `split` has enough records, with both sets in the held-out fold."""
    return split.has_enough_records and len(np.unique(split.is_member[split.is_held_out])) == 2
