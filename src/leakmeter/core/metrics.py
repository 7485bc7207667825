"""The stored ROC metrics of one attack score, with their confidence intervals."""

import math
from collections.abc import Iterable
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from leakmeter.stats.roc import (
    DEFAULT_INTERVAL_ALPHA,
    RocCurve,
    compute_auc_interval,
    compute_effective_split_sizes,
    compute_proportion_interval,
    compute_tpr_interval,
)

HEADLINE_FPR = 0.01
STRICT_FPR = 0.001
DEFAULT_FPRS = (STRICT_FPR, HEADLINE_FPR, 0.05, 0.1)
# An FPR is resolved if it allows one false positive, less a tolerance for rounding.
_MIN_FALSE_POSITIVE_COUNT = 0.999


class StrictBaseModel(BaseModel):
    """A part of report.json. It rejects unknown fields, and NaN, which JSON cannot represent."""

    model_config = ConfigDict(allow_inf_nan=False, extra="forbid")


class IntervalEstimate(StrictBaseModel):
    """A point estimate and its 95% confidence interval."""

    value: float
    low: float
    high: float

    @classmethod
    def from_bounds(cls, value: float, bounds: tuple[float, float]) -> Self:
        """Create an estimate from `value` and its `(low, high)` bounds."""
        return cls(value=value, low=bounds[0], high=bounds[1])

    @classmethod
    def from_proportion(cls, proportion: float, count: float) -> Self:
        """Create the estimate of a `proportion` of `count` independent records."""
        return cls.from_bounds(proportion, compute_proportion_interval(proportion, count))


class TprAtFpr(StrictBaseModel):
    """The true-positive rate (TPR) at one false-positive rate (FPR).

    Attributes:
        found: The TPR, or None if there are too few non-members to resolve `fpr`.
        needed: In that case, the number of non-members that would resolve it.
    """

    fpr: float
    found: IntervalEstimate | None = None
    needed: int | None = None


class RocMetrics(StrictBaseModel):
    """The AUC, the TPR at several FPRs, and the ROC curve as (FPR, TPR) pairs."""

    auc: IntervalEstimate
    rates: list[TprAtFpr]
    curve: list[tuple[float, float]]

    def get_rate(self, fpr: float) -> TprAtFpr | None:
        """Return the entry of `rates` for `fpr`, or None if that FPR was not requested."""
        return next((rate for rate in self.rates if math.isclose(rate.fpr, fpr)), None)

    def get_tpr(self, fpr: float = HEADLINE_FPR) -> IntervalEstimate | None:
        """Return the TPR at `fpr`, or None if it was not measured."""
        rate = self.get_rate(fpr)
        return rate.found if rate else None

    def get_main_metrics(self) -> dict[str, IntervalEstimate]:
        """Return the headline TPRs that were measured, and the AUC, by display name."""
        return {
            f"TPR at {fpr * 100:g}% FPR": tpr
            for fpr in (HEADLINE_FPR, STRICT_FPR)
            if (tpr := self.get_tpr(fpr))
        } | {"AUC": self.auc}


def compute_roc_metrics(
    roc: RocCurve, fprs: Iterable[float] = DEFAULT_FPRS, alpha: float = DEFAULT_INTERVAL_ALPHA
) -> RocMetrics:
    """Compute the stored metrics of one score.

    Args:
        roc: The score's ROC curve.
        fprs: The FPRs at which to measure the TPR.
        alpha: The intervals have confidence 1 - `alpha`.

    Returns:
        The metrics. The curve is sampled on a logarithmic grid, to four significant digits.
    """
    fpr_grid = np.geomspace(1 / roc.non_member_count, 1, 60)
    fpr_grid = np.unique(np.append(fpr_grid, DEFAULT_FPRS))
    fpr_grid = fpr_grid[fpr_grid * roc.non_member_count > _MIN_FALSE_POSITIVE_COUNT]
    tprs = roc.interpolate_tpr((fpr_grid * roc.non_member_count).round(9))
    return RocMetrics(
        auc=IntervalEstimate.from_bounds(roc.auc, compute_auc_interval(roc, alpha)),
        rates=[_compute_tpr_at_fpr(roc, fpr, alpha) for fpr in sorted(set(fprs))],
        curve=[(float(f"{x:.4g}"), float(f"{y:.4g}")) for x, y in zip(fpr_grid, tprs, strict=True)],
    )


def _compute_tpr_at_fpr(roc: RocCurve, fpr: float, alpha: float) -> TprAtFpr:
    effective_members, effective_non_members = compute_effective_split_sizes(roc, fpr)
    if effective_non_members * fpr < _MIN_FALSE_POSITIVE_COUNT:
        required_count = roc.non_member_count / effective_non_members / fpr
        return TprAtFpr(fpr=fpr, needed=math.ceil(round(required_count, 6)))
    bounds = compute_tpr_interval(roc, fpr, effective_members, effective_non_members, alpha)
    return TprAtFpr(
        fpr=fpr, found=IntervalEstimate.from_bounds(roc.compute_tpr_at_fpr(fpr), bounds)
    )
