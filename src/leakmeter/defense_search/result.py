"""The stored result of a defense search, and its presentation."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from markupsafe import Markup

from leakmeter.core.gate import GateCheck, GateLimit, evaluate_gate_limit
from leakmeter.core.metrics import HEADLINE_FPR, IntervalEstimate, StrictBaseModel
from leakmeter.core.result import Provenance, SourceFingerprint, Verdict, VerdictReason
from leakmeter.defense_search.config import DefenseSearchConfig
from leakmeter.defense_search.evaluation import PrivacyUtilityMetrics, find_pareto_frontier
from leakmeter.membership.evaluation.slices import SliceAnalysis
from leakmeter.membership.result import (
    UNRELIABILITY_DESCRIPTIONS,
    DatasetSummary,
    MemberComparisonResult,
    TargetModelSummary,
    collect_slice_metrics,
)
from leakmeter.membership.summary import describe_slices
from leakmeter.model_extraction.evaluation import AgreementCost, ExtractionFinding
from leakmeter.report import html
from leakmeter.report.text import format_percent, format_percent_range, label_first_row
from leakmeter.runtime.output_directory import DEFENDED_MODEL_STEM, ReportFile

_MIN_LARGE_RESIDUAL_AUC = 0.7
_MIN_LARGE_REDUCTION_FACTOR = 3


class ExtractionSummary(StrictBaseModel):
    """The outcome of `leakmeter extract` against a defended model.

    Attributes:
        doubt: Why the lack of a close copy proves nothing, such as a failed validity check.
    """

    finding: ExtractionFinding
    agreement: float | None
    queries: int
    costs: list[AgreementCost]
    doubt: str | None = None

    def format_text(self) -> str:
        """Format the best surrogate's agreement, and the queries that reached 99%."""
        if self.doubt:
            return f"inconclusive, since {self.doubt}"
        if self.agreement is None or self.finding in ("none", "constant"):
            return "no copy"
        if self.finding == "exact":
            return f"exact with {self.queries:,} queries"
        text = f"{self.agreement:.2%} with {self.queries:,} queries"
        query_count = next((cost.queries for cost in self.costs if cost.agreement == 0.99), None)
        return f"{text}, 99% with {query_count:,}" if query_count else text


class PrivacyAccounting(StrictBaseModel):
    """DP-SGD's accounted epsilon, and a 95% lower bound from one more run with canaries."""

    accounted: float
    audited: float
    delta: float

    def format_text(self) -> str:
        """Format the accounted and the audited epsilon."""
        return f"{self.accounted:.2f} accounted, at least {self.audited:.2f} by audit"


class DefenseCandidateResult(StrictBaseModel):
    """One defense, with its metrics on the selection half of the records.

    Attributes:
        status: "attacked" means that the adaptive attacks ran. The leakage of a "dropped" defense
            comes from the cheap attacks only, and so is a lower bound.
        note: Why its evaluation stopped.
        within_limit: Whether its utility loss is within the limit.
    """

    name: str
    code: str
    status: Literal["attacked", "dropped", "failed", "not tried"]
    note: str | None = None
    within_limit: bool = False
    standing: PrivacyUtilityMetrics | None = None
    privacy: PrivacyAccounting | None = None
    copied: ExtractionSummary | None = None


class DefenseResult(MemberComparisonResult):
    """The result of a defense search. The verdict is on the recommended model, or the original.

    Attributes:
        candidates: The original model, and then each defense.
        before: The original model's metrics on the half of the records not used for selection.
        after: The recommended model's metrics on that half.
        slices: The slices of the recommended model, or else of the original, on all records.
        over_limit: A utility metric whose loss exceeds the limit on that half.
        saved: The recommended model's file.
        models_trained: The number of models that the search trained, with reference models.
    """

    config_class = DefenseSearchConfig
    extra_files = tuple(
        ReportFile(DEFENDED_MODEL_STEM + suffix) for suffix in (".skops", ".joblib", ".pt", "")
    )
    template_packages = ("leakmeter.defense_search",)

    kind: Literal["defense"] = "defense"
    model: TargetModelSummary
    data: DatasetSummary
    limit: float
    shifted: bool
    candidates: list[DefenseCandidateResult]
    recommended: str | None
    before: PrivacyUtilityMetrics
    after: PrivacyUtilityMetrics | None
    slices: SliceAnalysis = SliceAnalysis()
    over_limit: str | None
    holds_records: bool
    saved: SourceFingerprint | None = None
    models_trained: int
    provenance: Provenance

    @property
    def title(self) -> str:
        return "Safer model found" if self.recommended else "Nothing recommended"

    @property
    def display_verdict(self) -> Verdict:
        return "inconclusive" if self.recommended else self.verdict

    @property
    def unreliability_reason(self) -> str | None:
        if self.shifted:
            return UNRELIABILITY_DESCRIPTIONS[VerdictReason.SHIFTED]
        return super().unreliability_reason

    @property
    def recommended_candidate(self) -> DefenseCandidateResult | None:
        """The candidate that `recommended` names, if any."""
        return next(
            (candidate for candidate in self.candidates if candidate.name == self.recommended), None
        )

    @property
    def main_utility_metric(self) -> str:
        """The name of the first utility metric, such as "accuracy"."""
        return next(iter(self.before.usefulness))

    def check_limit(self, limit: GateLimit) -> GateCheck:
        final = self.after or self.before
        estimates = {final.attack: limit.get_metric_interval(final.leakage)}
        return self.slices.apply_to_gate_check(
            evaluate_gate_limit(limit, estimates, self.unreliability_reason)
        )

    def get_main_metrics(self) -> dict[str, IntervalEstimate]:
        return (self.after or self.before).leakage.get_main_metrics()

    def get_slice_metrics(self) -> dict[str, IntervalEstimate]:
        return collect_slice_metrics(self.slices)

    def get_headline_attack_ids(self) -> list[str]:
        return [self.before.attack]

    def get_retained_digests(self) -> list[str]:
        return [self.saved.sha256] if self.saved else []

    def iter_terminal_rows(self) -> Iterator[tuple[str, str]]:
        for label, metrics in (("Before", self.before), ("After", self.after)):
            if metrics:
                yield label, f"{format_leakage(metrics)}; {format_utility(metrics)}"
        if self.recommended_candidate:
            yield from label_first_row("Change", self.recommended_candidate.code.splitlines())
        for candidate in self.candidates:
            if candidate.privacy and candidate.status == "attacked":
                yield "Epsilon", f"{candidate.name}: {candidate.privacy.format_text()}"
        extraction_texts = (
            f"{candidate.name}: {candidate.copied.format_text()}"
            for candidate in self.candidates
            if candidate.copied
        )
        yield from label_first_row("Extraction", extraction_texts)
        evaluated_count = sum(defense.standing is not None for defense in self.candidates[1:])
        attacked_count = sum(defense.status == "attacked" for defense in self.candidates[1:])
        yield "Tested", f"{evaluated_count} defenses, {attacked_count} of them in full"
        if self.saved:
            yield "Model", f"{self.saved.name}, beside the report"

    def get_template_context(self) -> dict[str, Any]:
        return {"render_tradeoff_chart": _render_tradeoff_chart}


def add_defense_summary(result: DefenseResult) -> DefenseResult:
    """Return a copy of `result` with its summary, warnings and next steps."""
    sentences = (
        _describe_recommendation(result, result.after)
        if result.after
        else [_explain_missing_recommendation(result)]
    )
    return result.add_summary(sentences, _iter_warnings(result), _suggest_next_steps(result))


def format_leakage(metrics: PrivacyUtilityMetrics) -> str:
    """Format the headline TPR, if it was measured, and the AUC."""
    auc_text = f"AUC {metrics.leakage.auc.value:.3f}"
    if tpr := metrics.leakage.get_tpr():
        return f"TPR {format_percent(tpr.value)} ({format_percent_range(tpr)}), {auc_text}"
    return auc_text


def format_utility(metrics: PrivacyUtilityMetrics) -> str:
    """Format the name and value of every utility metric."""
    return ", ".join(f"{name} {metric.value:.4g}" for name, metric in metrics.usefulness.items())


def _render_tradeoff_chart(result: DefenseResult) -> Markup:
    """Draw leakage against utility loss, with the Pareto frontier of fully attacked defenses."""
    utility_name = result.main_utility_metric
    evaluated = [
        (candidate, candidate.standing) for candidate in result.candidates if candidate.standing
    ]
    uses_tpr = all(metrics.leakage.get_tpr() for _, metrics in evaluated)
    # The loss in accuracy is absolute. For other metrics, it is the relative increase.
    scale = -1 if utility_name == "accuracy" else 1 / result.before.usefulness[utility_name].value
    y_label = "TPR at 1% FPR" if uses_tpr else "AUC"
    with html.create_chart(f"Loss in {utility_name}", y_label) as axes:
        attacked_points = []
        for candidate, metrics in evaluated:
            leakage = (metrics.leakage.get_tpr() if uses_tpr else None) or metrics.leakage.auc
            change = metrics.change[utility_name]
            point = scale * change.value, leakage.value
            if candidate.status != "attacked":
                axes.plot(*point, "^", color=html.MUTED_COLOR, markerfacecolor="none", markersize=4)
                continue
            attacked_points.append(point)
            is_recommended = candidate.name == result.recommended
            axes.errorbar(
                *point,
                yerr=[[leakage.value - leakage.low], [leakage.high - leakage.value]],
                xerr=abs(scale) * (change.high - change.value),
                fmt="o",
                color=html.PRIMARY_COLOR if is_recommended else html.SECONDARY_COLOR,
                lw=0.8,
                markersize=5,
            )
            if is_recommended or candidate is result.candidates[0]:
                axes.annotate(
                    "Recommended" if is_recommended else "Original",
                    point,
                    (5, 5),
                    textcoords="offset points",
                )
        points = np.array(attacked_points)
        color = html.FOREGROUND_COLOR
        axes.plot(*points[find_pareto_frontier(points)].T, color=color, lw=1, zorder=1)
        axes.axvline(result.limit, color=color, ls="--", lw=0.8, label="The limit")
        axes.set_xlim(right=min(axes.get_xlim()[1], max(0.05, 5 * result.limit)))
        html.set_percent_ticks(axes.xaxis)
        if uses_tpr:
            html.set_percent_ticks(axes.yaxis)
        axes.locator_params(nbins=5)
        axes.legend(loc="upper right")
        return html.render_svg(axes, "tradeoff", "Leakage against utility loss, for each defense")


def _explain_missing_recommendation(result: DefenseResult) -> str:
    if result.failed_checks:
        return "No defense can be recommended, since a validity check failed."
    if result.verdict != "leak":
        return "No attack clearly told the members from the others, so there is no leak to cut."
    if not any(defense.within_limit for defense in result.candidates[1:]):
        return "Every defense costs more utility than the limit allows."
    return "No defense within the limit leaks significantly less than the model does."


def _describe_recommendation(result: DefenseResult, after: PrivacyUtilityMetrics) -> Iterator[str]:
    before, utility_name = result.before, result.main_utility_metric
    if (old := before.leakage.get_tpr()) and (new := after.leakage.get_tpr()):
        chance_level = HEADLINE_FPR
        change = (
            f"members found at 1% false alarms go from {format_percent(old.value)} to "
            f"{format_percent(new.value)}"
        )
    else:
        old, new = before.leakage.auc, after.leakage.auc
        chance_level = 0.5
        change = f"the AUC goes from {old.value:.3f} to {new.value:.3f}"
    yield (
        f"With {result.recommended}, {change}, and the {utility_name} from "
        f"{before.usefulness[utility_name].value:.4g} to "
        f"{after.usefulness[utility_name].value:.4g}."
    )
    if result.verdict == "leak":
        is_large = after.leakage.auc.value > _MIN_LARGE_RESIDUAL_AUC
        yield "A large leak remains." if is_large else "Some leak remains."
        yield from describe_slices(result.slices)
    else:
        yield "A smaller leak is not ruled out."
    if (new.value - chance_level) * _MIN_LARGE_REDUCTION_FACTOR > old.value - chance_level:
        if any(defense.standing and not defense.within_limit for defense in result.candidates):
            yield "The cut is small, since stronger settings cost more than the limit allows."
        else:
            yield "The cut is small, but none of the settings that were tried does better."


def _iter_warnings(result: DefenseResult) -> Iterator[str]:
    yield from result.data.notices
    if result.shifted:
        yield "The two sets differ apart from membership. No defense can remove that part."
    if result.over_limit:
        yield (
            f"The {result.over_limit} was within its limit on the records that chose the defense, "
            "but is not on the others. Test it on more before you use it."
        )
    change = result.after.change.get("accuracy") if result.after else None
    # Warn if the interval extends more than three times the limit to each side.
    if change and change.high - change.low > 6 * max(result.limit, 0.01):
        yield (
            f"The change in accuracy is known only to ±{50 * (change.high - change.low):.0f} "
            "points. Give more non-members."
        )
    if result.holds_records:
        yield "This kind of model holds training records outright. Never share its file."
    for defense in result.candidates:
        if defense.privacy and defense.privacy.audited > defense.privacy.accounted:
            yield f"{defense.name}: the audit's epsilon exceeds the accounted one. Do not use it."
    if names := [defense.name for defense in result.candidates if defense.status == "failed"]:
        yield f"These defenses could not be tried: {'; '.join(names)}."


def _suggest_next_steps(result: DefenseResult) -> Iterator[str]:
    if result.recommended:
        yield "Run 'leakmeter audit' on the new model, with non-members that this search never saw."
        yield "Put the change into your training code, so that the next model has it too."
    elif not result.failed_checks:
        yield (
            "Raise --max-accuracy-loss, or train on more records."
            if result.verdict == "leak"
            else "Run 'leakmeter audit' to see whether there are enough records to rule a leak out."
        )
