"""The stored result of a membership audit, from which every view of its report is derived."""

from collections.abc import Iterator
from functools import partial
from typing import IO, Any, Literal

import numpy as np
import pandas as pd
import pyarrow.csv
from markupsafe import Markup

from leakmeter.core.gate import GateCheck, GateLimit, evaluate_gate_limit
from leakmeter.core.metrics import (
    HEADLINE_FPR,
    STRICT_FPR,
    IntervalEstimate,
    RocMetrics,
    StrictBaseModel,
)
from leakmeter.core.result import (
    BaseAttackResult,
    BaseResult,
    Provenance,
    SkipCause,
    Verdict,
    VerdictReason,
)
from leakmeter.data.tables.reader import read_numeric_table
from leakmeter.errors import format_name_list
from leakmeter.membership.config import AuditConfig
from leakmeter.membership.evaluation.controls import ControlResult
from leakmeter.membership.evaluation.exposure import (
    ConfidenceSummary,
    EpsilonEstimate,
    ExtractionRate,
    ExtractionRateComparison,
    GroupBreakdown,
    PrecisionEstimate,
    ReferenceSimilarity,
    ScoreHistogram,
)
from leakmeter.membership.evaluation.slices import SliceAnalysis, SliceResult
from leakmeter.report import html
from leakmeter.report.text import (
    format_auc_range,
    format_nominal_percent,
    format_percent,
    format_percent_range,
    format_unresolved_rate,
)
from leakmeter.runtime.output_directory import ReportFile

MAX_SLIGHT_LEAK_TPR = 0.05
MAX_SLIGHT_LEAK_AUC = 0.65
MIN_LARGE_LEAK_TPR = 0.2
MIN_LARGE_LEAK_AUC = 0.75
CANDIDATE_SCORES_FILENAME = "candidate-scores.csv"
# Why a gate cannot pass, other than a failed validity check.
UNRELIABILITY_DESCRIPTIONS = {
    VerdictReason.SHIFTED: "the two sets differ apart from membership",
    VerdictReason.WEAK_CONTROLS: (
        "the controls are too weak to explain a difference between the sets"
    ),
    VerdictReason.NO_NON_MEMBERS: "there are no non-members",
    VerdictReason.NO_MEMBERS: "there are no known members",
}
_CONTROL_DESCRIPTIONS = {
    "blind": "A classifier that sees the records, but never the model",
    "label-mix": "The label alone",
    "nearest-record": "Whether the most similar record is a member",
    "unseen-loss": "The loss under models that never saw the record",
    "unseen-confidence": "The confidence of models that never saw the record",
    "unseen-gain": "What other models gain from seeing the record",
    "other-model": "The loss under the model given as --reference",
    "other-model-zlib": "That loss, over the text's compressed size",
    "other-model-losses": "A classifier on the reference model's losses",
    "other-model-states": "A probe on the reference model's hidden states",
    "context-length": "The length of the text outside the responses",
    "context-compressibility": "How well the text outside the responses compresses",
    "context-other-model": "The reference model's loss outside the responses",
    "record-other-model": "The reference model's loss on the whole record",
    "blind-images": "A classifier that sees the images, but never the model",
    "other-model-match": "How well the model given as --reference matches image and text",
    "other-model-embeddings": "A probe on the reference model's embeddings",
    "length": "The text's length",
    "compressibility": "How well the text compresses",
}
_TRAINER_DESCRIPTIONS = {
    "clone": "scikit-learn's clone",
    "train": "the given function",
    "fine-tune": "fine-tuning the reference",
}


def _write_scores(table: pd.DataFrame, file: IO[bytes]) -> None:
    """Write `table` as CSV with Arrow, which is faster than pandas.

    It holds only numbers under attack ids, so a spreadsheet can read no cell as a formula.
    """
    file.write((",".join(table.columns) + "\n").encode())
    pyarrow.csv.write_csv(
        pyarrow.Table.from_pandas(table, preserve_index=False),
        file,
        pyarrow.csv.WriteOptions(include_header=False),
    )


_create_score_file = partial(
    ReportFile, write=_write_scores, read=partial(read_numeric_table, needed=["row", "headline"])
)
SCORE_FILES = (
    _create_score_file("records.csv", b"member,row,headline", "scores", is_required=True),
    _create_score_file(CANDIDATE_SCORES_FILENAME, b"row,p_value,headline", "candidates"),
)


class MembershipAttackResult(BaseAttackResult):
    """The outcome of one membership attack.

    Attributes:
        set_p_value: For a test on whole sets, its own p-value, without correction.
        inverted: Whether members scored far below non-members, so that its scores were negated.
    """

    figures: RocMetrics | None = None
    p_value: float | None = None
    set_p_value: float | None = None
    inverted: bool = False


class HeadlineResult(StrictBaseModel):
    """The attack that the report leads with: fixed in advance, or selected on the other fold."""

    attacks: list[str]
    chosen: Literal["beforehand", "cross-fitted"]
    figures: RocMetrics | None = None


class TargetModelSummary(StrictBaseModel):
    """The audited model, and its `metric` on each set. `template` is the prompt format."""

    description: str
    gives: Literal[
        "probabilities", "scores", "labels", "values", "token probabilities", "text", "embeddings"
    ]
    metric: Literal["accuracy", "mean absolute error", "perplexity", "similarity"] | None = None
    on_members: float | None = None
    on_non_members: float | None = None
    fits_members_better: bool | None = None
    queries: int
    template: str | None = None

    def describe_template(self) -> str:
        """Return a phrase that completes "Prompts were written"."""
        return "by the chat template" if self.template == "chat" else f"as {self.template!r}"


class DatasetSummary(StrictBaseModel):
    """The record counts, after any removal of records that were in both sets.

    Attributes:
        columns_sha256: A digest of the names of the feature columns, if they are named.
    """

    members: int
    non_members: int
    members_in_both: int
    non_members_in_both: int
    overlap_dropped: bool
    units: int | None
    units_in_both: int
    repeats_are_units: bool
    has_features: bool
    columns_set_aside: list[str]
    too_short: int
    notices: list[str]
    columns_sha256: str | None = None


class ControlsSummary(StrictBaseModel):
    """Whether the two sets differ apart from membership, and whether records seem grouped."""

    shifted: bool = False
    suggests_units: bool = False
    results: list[ControlResult] = []


class ReferenceModelSummary(StrictBaseModel):
    """The reference models.

    Attributes:
        recipe: How they were trained.
        estimate: The leakage of the training procedure, measured on the reference models where the
            user's split cannot measure the target's.
    """

    count: int = 0
    recipe: Literal["clone", "train", "fine-tune"] | None = None
    trained_on: int | None = None
    resemblance: ReferenceSimilarity | None = None
    estimate: RocMetrics | None = None
    proxy_family: str | None = None
    other_model: str | None = None


class ExposedRecord(StrictBaseModel):
    """A member with one of the highest scores. `content` is set only with `show_records`.

    Attributes:
        shading: The tokens of a text, each with its evidence of membership, from 0 to 1.
    """

    row: int
    score: float
    non_members_as_high: int
    content: str | None = None
    shading: list[tuple[str, float]] = []


class CandidateSetResult(StrictBaseModel):
    """Whether records of unknown membership, as a set, score above the known non-members."""

    count: int
    p_value: float
    set_p_values: dict[str, float]
    trained_on: bool
    shifted: bool
    fully_controlled: bool
    below_one_percent: int
    smallest_possible_p: float


class MemberComparisonResult(BaseResult):
    """A result that compares members with non-members, and whose `data` is a `DatasetSummary`."""

    def get_data_digests(self) -> set[str]:
        digests = super().get_data_digests()
        return digests | {self.data.columns_sha256} if self.data.columns_sha256 else digests


class MembershipResult(MemberComparisonResult):
    """The result of a membership audit.

    Attributes:
        family: The name of a built-in or plug-in membership family.
        doubts: Why low metrics would not show that the model is safe.
    """

    config_class = AuditConfig
    extra_files = SCORE_FILES
    template_packages = ("leakmeter.membership",)

    kind: Literal["membership"] = "membership"
    family: str
    reason: VerdictReason
    doubts: list[VerdictReason]
    headline: HeadlineResult
    model: TargetModelSummary
    data: DatasetSummary
    controls: ControlsSummary
    references: ReferenceModelSummary
    slices: SliceAnalysis = SliceAnalysis()
    attacks: list[MembershipAttackResult]
    candidates: CandidateSetResult | None = None
    epsilon: EpsilonEstimate | None = None
    precision: list[PrecisionEstimate] = []
    distribution: ScoreHistogram | None = None
    confidence: ConfidenceSummary | None = None
    verbatim: ExtractionRateComparison | None = None
    breakdowns: list[GroupBreakdown] = []
    most_exposed: list[ExposedRecord] = []
    provenance: Provenance

    @property
    def is_slight_leak(self) -> bool:
        """Whether every attack is bounded near chance, and no slice leaks more than that."""
        attack_metrics = [attack.figures for attack in self.attacks if attack.figures]
        return (
            bool(attack_metrics)
            and not self.slices.suspected
            and all(map(_is_near_chance, attack_metrics))
            and all(
                (tpr := slice_result.figures.get_tpr()) and tpr.value < MAX_SLIGHT_LEAK_TPR
                for slice_result in self.slices.leaking_slices
            )
        )

    @property
    def is_large_leak(self) -> bool:
        """Whether the headline attack exposes many members, overall or in a leaking slice."""
        if (metrics := self.headline.figures) is None:
            return False
        tpr = metrics.get_tpr()
        is_large_overall = (
            tpr.value >= MIN_LARGE_LEAK_TPR if tpr else metrics.auc.value >= MIN_LARGE_LEAK_AUC
        )
        return is_large_overall or any(
            slice_result.excess_tpr >= MIN_LARGE_LEAK_TPR
            for slice_result in self.slices.leaking_slices
        )

    @property
    def leak_size(self) -> Literal["slight", "large"] | None:
        if self.verdict != "leak":
            return None
        if self.is_large_leak:
            return "large"
        return "slight" if self.is_slight_leak and not self.unreliability_reason else None

    @property
    def display_verdict(self) -> Verdict:
        is_tolerated = bool(self.gate) or (self.gate is None and self.leak_size == "slight")
        return "inconclusive" if self.verdict == "leak" and is_tolerated else self.verdict

    @property
    def unreliability_reason(self) -> str | None:
        if self.doubts and self.doubts[0] in UNRELIABILITY_DESCRIPTIONS:
            return UNRELIABILITY_DESCRIPTIONS[self.doubts[0]]
        return super().unreliability_reason or next(iter(self.doubts), None)

    @property
    def has_urgent_next_steps(self) -> bool:
        # A distribution shift also fails checks, so its own remedy comes first.
        return super().has_urgent_next_steps or self.controls.shifted

    @property
    def shows_records(self) -> bool:
        return any(record.content for record in self.most_exposed)

    def get_attacks_by_status(self, status: str) -> list[MembershipAttackResult]:
        """Return the attacks with `status`: "ran", "skipped", "failed" or "inconclusive"."""
        return [attack for attack in self.attacks if attack.status == status]

    def check_limit(self, limit: GateLimit) -> GateCheck:
        """Compare `limit` with the interval of every attack and of every slice."""
        metrics = {attack.id: attack.figures for attack in self.attacks if attack.figures}
        if self.headline.figures and len(self.headline.attacks) > 1:
            metrics["headline"] = self.headline.figures
        estimates = {name: limit.get_metric_interval(metrics[name]) for name in metrics}
        has_only_proxies = self.family == "classifier" and not self.references.count
        check = self.slices.apply_to_gate_check(
            evaluate_gate_limit(limit, estimates, self.unreliability_reason),
            requires_bound=has_only_proxies,
        )
        if check.outcome == "exceeded" and self.verdict == "inconclusive":
            # The metric is not shown to come from the model, so it cannot fail the model.
            return GateCheck(
                limit=limit,
                outcome="undecided",
                detail=self.unreliability_reason or "there are too few records to show a leak",
            )
        return check

    def get_main_metrics(self) -> dict[str, IntervalEstimate]:
        return self.headline.figures.get_main_metrics() if self.headline.figures else {}

    def get_slice_metrics(self) -> dict[str, IntervalEstimate]:
        return collect_slice_metrics(self.slices)

    def get_headline_attack_ids(self) -> list[str]:
        return self.headline.attacks

    def find_mismatch_with_later(self, later: BaseResult) -> str | None:
        if isinstance(later, MembershipResult) and self.model.metric != later.model.metric:
            return "it is about another kind of model than the first"
        if self.controls.shifted:
            return "the first report's figures include a difference between its sets"
        return None

    def find_mismatch_with_earlier(self, earlier: BaseResult) -> str | None:
        # Releasing only labels is itself a defense, against the attacks that need more.
        is_labels_defense = self.model.gives == "labels" and self.references.count > 0
        lost_ids = [
            attack.id
            for attack in self.get_attacks_by_status("skipped")
            if attack.id in earlier.get_headline_attack_ids()
            and attack.skip_cause is not SkipCause.SUPERSEDED
        ]
        if lost_ids and not is_labels_defense:
            return f"it had too little access for {format_name_list(lost_ids)}, which led the first"
        return None

    def describe_headline_method(self) -> str:
        """Return the phrase after the headline attack's id: its selection or its references."""
        if self.headline.chosen == "cross-fitted":
            return ", picked on one half of the records and scored on the other"
        if self.references.other_model:
            return f", with {self.references.other_model} as the reference"
        return f", with {self.references.count} reference models" if self.references.count else ""

    def describe_extra_files(self) -> str:
        return f", with p-values in {CANDIDATE_SCORES_FILENAME}" if self.candidates else ""

    def iter_terminal_rows(self) -> Iterator[tuple[str, str]]:
        if metrics := self.headline.figures:
            yield "TPR", _format_tpr(metrics, HEADLINE_FPR)
            yield "", _format_tpr(metrics, STRICT_FPR)
            if unit_slice := self.slices.unit_level_slice:
                yield "People", _format_slice(unit_slice, "people")
            auc = metrics.auc
            yield "AUC", f"{auc.value:.3f} ({format_auc_range(auc)}); guessing has 0.5"
        if self.verbatim and self.verbatim.members.of:
            yield "Verbatim", f"10 words in a row, {format_extraction_rates(self.verbatim)}"
        if attack_ids := [attack.id for attack in self.get_attacks_by_status("inconclusive")]:
            yield "Unanswered", f"{', '.join(attack_ids)}: the replies were unusable"
        if worst := self.slices.worst_slice:
            noun = "people" if worst.pools_units else "members"
            yield "Worst slice", f"{worst.title}: {_format_slice(worst, noun)}"
        record_counts = {
            "members": self.data.members,
            "non-members": self.data.non_members,
            "candidates": self.candidates.count if self.candidates else 0,
        }
        records = ", ".join(f"{count:,} {name}" for name, count in record_counts.items() if count)
        attacks = f"{len(self.get_attacks_by_status('ran'))} of {len(self.attacks)} attacks"
        headline = " and ".join(self.headline.attacks) + self.describe_headline_method()
        yield "Tested", f"{records}, {attacks}. Headline: {headline}."
        if self.model.template:
            yield "Prompts", f"written {self.model.describe_template()}"

    def get_template_context(self) -> dict[str, Any]:
        return {
            "control_descriptions": _CONTROL_DESCRIPTIONS,
            "trainer_descriptions": _TRAINER_DESCRIPTIONS,
            "format_extraction_rate": format_extraction_rate,
            "render_roc_chart": _render_roc_chart,
            "render_distribution_chart": _render_distribution_chart,
        }


def collect_slice_metrics(slices: SliceAnalysis) -> dict[str, IntervalEstimate]:
    """Return the main metrics of every slice, under names that begin with the slice's title."""
    return {
        f"{slice_result.title}: {name}": estimate
        for slice_result in slices.results
        for name, estimate in slice_result.figures.get_main_metrics().items()
    }


def format_extraction_rate(rate: ExtractionRate) -> str:
    """Format `rate` with its counts, such as "3 of 200 (1.5%)"."""
    if rate.share is None:
        return "none to try"
    return f"{round(rate.hits, 1):,g} of {rate.of:,} ({format_percent(rate.share.value)})"


def format_extraction_rates(comparison: ExtractionRateComparison) -> str:
    """Format the extraction rate of the members, and then that of the non-members."""
    return (
        f"{format_extraction_rate(comparison.members)}; "
        f"non-members {format_extraction_rate(comparison.non_members)}"
    )


def _is_near_chance(metrics: RocMetrics) -> bool:
    tpr, strict_tpr = metrics.get_tpr(), metrics.get_tpr(STRICT_FPR)
    return (
        metrics.auc.high < MAX_SLIGHT_LEAK_AUC
        and tpr is not None
        and tpr.high < MAX_SLIGHT_LEAK_TPR
        and (strict_tpr is None or strict_tpr.low <= MAX_SLIGHT_LEAK_TPR / 10)
    )


def _format_tpr(metrics: RocMetrics, fpr: float) -> str:
    rate = metrics.get_rate(fpr)
    assert rate is not None
    fpr_text = f"at {format_nominal_percent(fpr)} FPR"
    if (tpr := rate.found) is None:
        return f"not measurable {fpr_text}: {format_unresolved_rate(rate)}"
    return f"{format_percent(tpr.value)} {fpr_text} ({format_percent_range(tpr)})"


def _format_slice(slice_result: SliceResult, noun: str) -> str:
    text = f"AUC {slice_result.figures.auc.value:.3f}"
    if (rate := slice_result.lowest_fpr_rate) and (tpr := rate.found):
        text = (
            f"{format_percent(tpr.value)} of {slice_result.members:,} {noun} at "
            f"{format_nominal_percent(rate.fpr)} FPR ({format_percent_range(tpr)})"
        )
    return text if slice_result.is_leaking else f"{text}, not significant"


def _render_roc_chart(headline: RocMetrics, attack_metrics: list[RocMetrics]) -> Markup:
    """Draw the ROC curves on logarithmic axes, which make the low FPRs visible."""
    with html.create_chart("FPR (non-members flagged)", "TPR (members found)") as axes:
        min_rate = 10 ** np.floor(np.log10(headline.curve[0][0]))
        diagonal = [min_rate, 1]
        axes.plot(diagonal, diagonal, "--", color=html.FOREGROUND_COLOR, lw=0.8, label="Guessing")
        for index, metrics in enumerate(attack_metrics):
            axes.plot(
                *np.array(metrics.curve).T,
                color=html.MUTED_COLOR,
                lw=0.8,
                label=None if index else "Other attacks",
            )
        color = html.PRIMARY_COLOR
        axes.plot(*np.array(headline.curve).T, color=color, lw=2.2, label="Headline attack")
        ticks = 10.0 ** np.arange(round(np.log10(min_rate)), 1)
        axes.set(xscale="log", yscale="log", xlim=(min_rate, 1), ylim=(min_rate, 1.15))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_ticks(ticks, [format_nominal_percent(tick) for tick in ticks])
        axes.minorticks_off()
        if tpr := headline.get_tpr():
            errors = [[tpr.value - tpr.low], [tpr.high - tpr.value]]
            axes.errorbar(HEADLINE_FPR, tpr.value, errors, fmt="o", color=color, markersize=5)
            axes.annotate(
                format_percent(tpr.value), (HEADLINE_FPR, tpr.value), (-6, 6),
                textcoords="offset points", ha="right", color=color, weight="bold",
            )  # fmt: skip
        axes.grid(color=html.GRID_COLOR)
        axes.legend(loc="lower right")
        return html.render_svg(axes, "roc", "TPR against FPR, on logarithmic axes")


def _render_distribution_chart(histogram: ScoreHistogram) -> Markup:
    """Draw the histogram of the headline attack's scores in each set."""
    with html.create_chart("Score (higher: more like a member)", "Fraction of the set") as axes:
        for label, counts, color in (
            ("Non-members", histogram.non_members, html.SECONDARY_COLOR),
            ("Members", histogram.members, html.PRIMARY_COLOR),
        ):
            fractions = np.array(counts) / sum(counts)
            axes.stairs(fractions, histogram.edges, fill=True, color=color, alpha=0.25)
            axes.stairs(fractions, histogram.edges, color=color, linewidth=1.3, label=label)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.15)
        axes.locator_params(nbins=6)
        html.set_percent_ticks(axes.yaxis, decimals=0)
        axes.legend(loc="upper center", ncols=2)
        return html.render_svg(axes, "scores", "The scores of members and of non-members")
