"""Testing whether the metrics of two reports differ."""

import os
from typing import Any, Literal

import numpy as np
from scipy.special import ndtr

from leakmeter.core.metrics import IntervalEstimate, StrictBaseModel
from leakmeter.core.result import BaseResult
from leakmeter.errors import InputError
from leakmeter.report.report import Report
from leakmeter.stats.significance import SIGNIFICANCE_LEVEL, apply_holm_correction

MetricChange = Literal["worse", "better", "no clear change", "undecided"]
_Z_95_PERCENT = 1.96


class MetricDifference(StrictBaseModel):
    """One metric in both reports. Higher is worse, and `p_value` tests the observed direction."""

    name: str
    before: IntervalEstimate
    after: IntervalEstimate
    change: MetricChange
    p_value: float


class ReportComparison(StrictBaseModel):
    """The outcome of `compare`.

    Attributes:
        doubt: Why the second report could hide a worsening. If it is set, no metric is "better".
    """

    titles: tuple[str, str]
    differences: list[MetricDifference]
    doubt: str | None

    @property
    def exit_code(self) -> int:
        """1 if a metric is significantly worse, otherwise 3 if `doubt` is set, otherwise 0."""
        if any(difference.change == "worse" for difference in self.differences):
            return 1
        return 3 if self.doubt else 0


def compare(
    before: Report[Any] | str | os.PathLike[str], after: Report[Any] | str | os.PathLike[str]
) -> ReportComparison:
    """Test each metric that two reports share for a change.

    The reports are treated as independent, which is conservative if they share records. The tests
    are one-sided and Holm-corrected, at the 1% level.

    Args:
        before: The earlier report, or its directory.
        after: The later report, or its directory.

    Returns:
        The differences in the main metrics, and in each slice metric that got worse.

    Raises:
        InputError: If a report cannot be read, or the two are of kinds that share no metric.
    """
    earlier, later = (
        (report if isinstance(report, Report) else Report.load(report)).result
        for report in (before, after)
    )
    main_names = earlier.get_main_metrics().keys()
    if earlier.kind != later.kind and main_names.isdisjoint(later.get_main_metrics()):
        raise InputError(
            f"A report on {earlier.kind} cannot be compared with one on {later.kind}: they share "
            "no metric.",
            code="incomparable-reports",
        )
    doubt = later.unreliability_reason or _find_mismatch(earlier, later)
    old_metrics = earlier.get_main_metrics() | earlier.get_slice_metrics()
    new_metrics = later.get_main_metrics() | later.get_slice_metrics()
    names = [name for name in old_metrics if name in new_metrics]
    z_scores = np.array([_compute_z_score(old_metrics[name], new_metrics[name]) for name in names])
    p_values = apply_holm_correction(ndtr(-np.abs(z_scores)))
    differences = [
        MetricDifference(
            name=name,
            before=old_metrics[name],
            after=new_metrics[name],
            change=change,
            p_value=p_value,
        )
        for name, z_score, p_value in zip(names, z_scores, p_values, strict=True)
        if (change := _classify_change(z_score, p_value, doubt)) == "worse" or name in main_names
    ]
    return ReportComparison(
        titles=(earlier.title, later.title), differences=differences, doubt=doubt
    )


def _find_mismatch(earlier: BaseResult, later: BaseResult) -> str | None:
    """Return why lower metrics in `later` could come from the test and not from the model."""
    metric_names = earlier.get_main_metrics().keys()
    if not metric_names or metric_names - later.get_main_metrics().keys():
        return "it lacks figures that the first has"
    if earlier.get_data_digests().isdisjoint(later.get_data_digests()):
        return "it shares neither an input nor its column names with the first"
    return earlier.find_mismatch_with_later(later) or later.find_mismatch_with_earlier(earlier)


def _compute_z_score(before: IntervalEstimate, after: IntervalEstimate) -> float:
    """Return the increase in standard errors, from the interval halves that face each other."""
    lower, upper = sorted((before, after), key=lambda estimate: estimate.value)
    standard_error = np.hypot(lower.high - lower.value, upper.value - upper.low) / _Z_95_PERCENT
    return (after.value - before.value) / max(standard_error, 1e-9)


def _classify_change(z_score: float, p_value: float, doubt: str | None) -> MetricChange:
    if p_value < SIGNIFICANCE_LEVEL and z_score > 0:
        return "worse"
    if doubt:
        return "undecided"
    return "better" if p_value < SIGNIFICANCE_LEVEL else "no clear change"
