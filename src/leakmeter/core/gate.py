"""The release gate: upper limits on metrics, compared with their confidence intervals."""

import math
import re
from collections.abc import Mapping
from typing import Literal

from leakmeter.core.config import GateLimitSpec, list_limit_strings
from leakmeter.core.metrics import DEFAULT_FPRS, IntervalEstimate, RocMetrics, StrictBaseModel
from leakmeter.errors import InputError

GateOutcome = Literal["passed", "exceeded", "undecided"]
_NUMBER_PATTERN = r"\d*\.?\d+(?:e-\d+)?%?"
_LIMIT_PATTERN = re.compile(rf"([a-z-]+)(?:@({_NUMBER_PATTERN}))?=({_NUMBER_PATTERN})")


class GateLimit(StrictBaseModel):
    """An upper limit on a metric. `fpr` is the false-positive rate of a limit on "tpr"."""

    metric: str
    fpr: float | None
    value: float

    def __str__(self) -> str:
        return f"{self.metric}{'' if self.fpr is None else f'@{self.fpr:g}'}={self.value:g}"

    def get_metric_interval(self, metrics: RocMetrics) -> IntervalEstimate | None:
        """Return the limited AUC or TPR, or None if there are too few records to measure it.

        Raises:
            InputError: If `metrics` has no entry for this limit's FPR.
        """
        if self.fpr is None:
            return metrics.auc
        if (rate := metrics.get_rate(self.fpr)) is None:
            measured_fprs = ", ".join(f"{rate.fpr:g}" for rate in metrics.rates)
            raise InputError(
                f"This report has the TPR at the FPRs {measured_fprs} only. To check {self}, run "
                "the audit again with it as `fail_above`.",
                code="fpr-not-measured",
            )
        return rate.found


class GateCheck(StrictBaseModel):
    """One limit, its outcome, and an explanation of the outcome."""

    limit: GateLimit
    outcome: GateOutcome
    detail: str


class Gate(StrictBaseModel):
    """The outcomes of a set of limits. It is truthy only if all of them passed."""

    checks: list[GateCheck]

    @property
    def exit_code(self) -> int:
        """1 if a limit is exceeded, otherwise 3 if one is undecided, otherwise 0."""
        outcomes = {check.outcome for check in self.checks}
        return 1 if "exceeded" in outcomes else 3 if "undecided" in outcomes else 0

    @property
    def passed(self) -> bool:
        """Whether every limit passed."""
        return self.exit_code == 0

    def __bool__(self) -> bool:
        return self.passed


def parse_gate_limits(
    limits: GateLimitSpec | None, example: str = "auc=0.6 or tpr@0.01=0.05"
) -> list[GateLimit]:
    """Parse the syntax of `limits`. `BaseResult.parse_limits` also checks metrics and ranges.

    Args:
        limits: Strings of the form METRIC=VALUE or tpr@FPR=VALUE, or a mapping of metric to value.
        example: Valid limits, for the error message.

    Raises:
        InputError: If a limit is malformed.
    """
    return [_parse_limit(text, example) for text in list_limit_strings(limits)]


def list_measured_fprs(limits: GateLimitSpec | None) -> list[float]:
    """Return the FPRs to measure a TPR at: the default ones, and those that `limits` name."""
    return [*DEFAULT_FPRS, *(limit.fpr for limit in parse_gate_limits(limits) if limit.fpr)]


def evaluate_gate_limit(
    limit: GateLimit,
    estimates: Mapping[str, IntervalEstimate | None],
    unreliability_reason: str | None,
) -> GateCheck:
    """Compare a limit with the confidence intervals of its metric.

    Args:
        limit: The limit.
        estimates: The metric by name of attack or subset; None where it could not be measured.
        unreliability_reason: Why low estimates would not show that the model is safe, if so.

    Returns:
        "exceeded" if any lower bound is above the limit, "passed" if the estimates are reliable and
        every upper bound is below it, and otherwise "undecided".
    """
    measured = {name: estimate for name, estimate in estimates.items() if estimate}

    def create_check(outcome: GateOutcome, detail: str) -> GateCheck:
        return GateCheck(limit=limit, outcome=outcome, detail=detail)

    if any(estimate.low > limit.value for estimate in measured.values()):
        name, worst = max(measured.items(), key=lambda item: item[1].low)
        caveat = f", though {unreliability_reason}" if unreliability_reason else ""
        return create_check("exceeded", f"{name} reaches at least {worst.low:.3f}{caveat}")
    if unreliability_reason:
        return create_check("undecided", unreliability_reason)
    if not measured or len(measured) < len(estimates):
        return create_check("undecided", "there are too few non-members to measure this rate")
    name, worst = max(measured.items(), key=lambda item: item[1].high)
    if worst.high < limit.value:
        return create_check("passed", f"nothing goes above {worst.high:.3f}")
    return create_check("undecided", f"{name} lies between {worst.low:.3f} and {worst.high:.3f}")


def _parse_limit(text: str, example: str) -> GateLimit:
    if match := _LIMIT_PATTERN.fullmatch(text.lower().replace(" ", "")):
        metric, fpr_text, value_text = match.groups()
        fpr = _parse_number(fpr_text) if fpr_text else None
        value = _parse_number(value_text)
        has_valid_fpr = 0 < (fpr or 0) < 1 if metric == "tpr" else fpr is None
        if has_valid_fpr and math.isfinite(value):
            return GateLimit(metric=metric, fpr=fpr, value=value)
    raise InputError(
        f"{text!r} is not a limit. Write METRIC=VALUE, such as {example}. Rates are fractions "
        "between 0 and 1.",
        code="malformed-gate-limit",
    )


def _parse_number(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)
