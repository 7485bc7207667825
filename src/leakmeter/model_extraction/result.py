"""The stored result of an extraction test and its presentation. Inversion shares its base."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike

from leakmeter.core.gate import GateCheck, GateLimit, evaluate_gate_limit
from leakmeter.core.metrics import IntervalEstimate, StrictBaseModel
from leakmeter.core.result import BaseAttackResult, BaseResult, Provenance
from leakmeter.errors import format_count_with_noun
from leakmeter.model_extraction.config import ExtractionConfig
from leakmeter.model_extraction.evaluation import (
    AgreementCheckpoint,
    AgreementCost,
    AgreementMetrics,
    ExtractionFinding,
    FidelityMetrics,
    RowRecoveryMetrics,
)
from leakmeter.models.surrogate.description import SurrogateFormatter
from leakmeter.models.surrogate.surrogate import OutputKind, ReconstructedRows, Surrogate
from leakmeter.report import html
from leakmeter.report.text import format_nominal_percent, format_precise_percent, label_first_row
from leakmeter.runtime.output_directory import ReportFile

RECONSTRUCTIONS_FILE = ReportFile(
    "reconstructions.npz",
    b"PK.{28}leakmeter-rows",
    "reconstructed_rows",
    write=ReconstructedRows.write_npz,
    read=ReconstructedRows.load,
)
_SURROGATE_FILE = ReportFile(
    "copy.npz",
    b"PK.{28}leakmeter-copy",
    "surrogate",
    write=Surrogate.write_npz,
    read=Surrogate.load,
)
_SURROGATE_TEXT_FILE = ReportFile(
    "copy.txt",
    b"leakmeter copy: ",
    "surrogate",
    write=lambda surrogate, file: file.write(SurrogateFormatter(surrogate).format_text().encode()),
)
_FINDING_TITLES = {
    "exact": "Exact copy",
    "close": "Close copy",
    "partial": "Partial copy",
    "none": "No copy made",
    "constant": "Constant model",
}
_MIN_RELIABLE_TEST_ROW_COUNT = 100
_NEAR_CONSTANT_BASELINE = 0.99


class QueriedModelSummary(StrictBaseModel):
    """The model, as observed through its outputs. Its probabilities are rounded to `decimals`."""

    description: str
    gives: OutputKind
    classes: int
    decimals: int | None

    @property
    def output_description(self) -> str:
        """The model's outputs, such as "probabilities to 2 decimals for 3 classes"."""
        rounding = "" if self.decimals is None else f" to {self.decimals} decimals"
        classes = f" for {self.classes:,} classes" if self.classes else ""
        return f"{self.gives}{rounding}{classes}"


class SampleSummary(StrictBaseModel):
    """The sample's row count, and the number of columns of each type in the queries."""

    rows: int
    fractions: int
    integers: int
    categories: int
    words: int
    columns_set_aside: list[str]
    notices: list[str]

    @property
    def domain_description(self) -> str:
        """The input domain of the queries, in words."""
        if self.words:
            return f"texts of the sample's {self.words:,} commonest words"
        column_counts = {
            "with any number in range": self.fractions,
            "with integers only": self.integers,
            "with known categories only": self.categories,
        }
        return ", ".join(
            f"{format_count_with_noun(count, 'column')} {column_type}"
            for column_type, count in column_counts.items()
            if count
        )


class QueryUsage(StrictBaseModel):
    """Query counts, in rows. `check_queries` only evaluate the result, outside the budget."""

    budget: int
    queries: int
    check_queries: int
    price: float | None

    def format_query_count(self, query_count: int) -> str:
        """Format `query_count`, with its cost if there is a price."""
        text = f"{query_count:,} {'query' if query_count == 1 else 'queries'}"
        if self.price is None:
            return text
        cost = query_count * self.price
        return f"{text}, costing {cost:,.2f}" if cost >= 0.1 else f"{text}, costing {cost:.2g}"


class ProbingResult(BaseResult):
    """The result of a test in which the attacker chooses the queries.

    Attributes:
        attack: The id of the attack that gave the headline metrics.
    """

    model: QueriedModelSummary
    data: SampleSummary
    spending: QueryUsage
    attack: str | None
    named: bool
    provenance: Provenance

    if TYPE_CHECKING:  # Subclasses declare this field with their own element type.
        attacks: Sequence[BaseAttackResult]

    @property
    def failed_attack_ids(self) -> list[str]:
        """The ids of the attacks that raised an error."""
        return [attack.id for attack in self.attacks if attack.status == "failed"]

    def iter_terminal_rows(self) -> Iterator[tuple[str, str]]:
        usage = self.spending
        yield (
            "Tested",
            f"{self.model.output_description}; {usage.queries:,} of {usage.budget:,} queries, and "
            f"{usage.check_queries:,} to score; {self.data.domain_description}",
        )


class ExtractionAttackResult(BaseAttackResult):
    """The outcome of one extraction attack.

    Attributes:
        queries: The queries of all attacks up to this attack's last surrogate.
        fidelity: The metrics of that surrogate.
    """

    queries: int | None = None
    fidelity: FidelityMetrics | None = None


class RecoveredParameters(StrictBaseModel):
    """The surrogate's form and its first parameters. copy.txt has all of them.

    Attributes:
        outputs: The name of each column of `weights`.
        edges: The bin edges, by input column.
    """

    form: str
    outputs: list[str] = []
    weights: list[tuple[str, list[float]]] = []
    tree: list[str] = []
    edges: dict[str, list[float]] = {}


class ExtractionResult(ProbingResult):
    """The result of an extraction test.

    Attributes:
        stopped_early: Whether the attack stopped because it judged its surrogate to be exact.
        other_labels: Whether the model's `predict` differs from its most probable class.
    """

    config_class = ExtractionConfig
    extra_files = (_SURROGATE_FILE, _SURROGATE_TEXT_FILE, RECONSTRUCTIONS_FILE)
    template_packages = ("leakmeter.model_extraction",)

    kind: Literal["extraction"] = "extraction"
    finding: ExtractionFinding
    stopped_early: bool
    other_labels: bool
    fidelity: FidelityMetrics | None
    curve: list[AgreementCheckpoint]
    costs: list[AgreementCost]
    recovered: RecoveredParameters | None
    stored_rows: RowRecoveryMetrics | None
    attacks: list[ExtractionAttackResult]

    @property
    def title(self) -> str:
        return _FINDING_TITLES[self.finding]

    @property
    def is_private(self) -> bool:
        parameters = self.recovered
        return bool(parameters and (parameters.weights or parameters.tree or parameters.edges))

    @property
    def informative_fidelity(self) -> FidelityMetrics | None:
        """`fidelity`, or None for a constant model, with which agreement means nothing."""
        return None if self.finding == "constant" else self.fidelity

    @property
    def distance_name(self) -> str:
        """The name of the distance between the surrogate's scores and the model's."""
        is_unbounded = self.model.gives in ("scores", "values")
        return "normalized error" if is_unbounded else "total variation"

    def get_main_metrics(self) -> dict[str, IntervalEstimate]:
        fidelity = self.informative_fidelity
        agreements = fidelity.agreements_by_split if fidelity else {}
        return {f"{split} agreement": agreement.share for split, agreement in agreements.items()}

    def check_limit(self, limit: GateLimit) -> GateCheck:
        """Compare `limit` with every surrogate, on each split where a constant stays below it."""
        estimates: dict[str, IntervalEstimate | None] = {}
        reason = self.unreliability_reason
        for attack in self.attacks:
            agreements = attack.fidelity.agreements_by_split if attack.fidelity else {}
            is_exact = self.finding == "exact" and attack.id == self.attack
            for split, agreement in agreements.items():
                if agreement.beats_baseline or is_exact or agreement.baseline.value < limit.value:
                    estimates[f"{attack.id} on {split} rows"] = agreement.share
                elif attack.id == self.attack:
                    reason = reason or f"a constant answer already reaches this on {split} rows"
        return evaluate_gate_limit(limit, estimates, reason)

    def format_cost(self, cost: AgreementCost) -> str:
        """Format the number of queries that reached one level of agreement."""
        if cost.queries is None:
            return "not reached"
        caveat = "" if cost.resolved else " (too few rows to be sure)"
        return self.spending.format_query_count(cost.queries) + caveat

    def describe_extra_files(self) -> str:
        return "" if self.attack is None else f", with the copy in {_SURROGATE_FILE.name}"

    def iter_terminal_rows(self) -> Iterator[tuple[str, str]]:
        if fidelity := self.informative_fidelity:
            yield "Agreement", _format_agreement(fidelity.test, "held-out")
            yield "", _format_agreement(fidelity.uniform, "uniform")
            if distances := [
                f"{agreement.distance.value:.2g}"
                for agreement in fidelity.agreements_by_split.values()
                if agreement.distance
            ]:
                yield "Distance", f"{self.distance_name}: {' and '.join(distances)}"
            cost_texts = (
                f"{format_nominal_percent(cost.agreement)} agreement: {self.format_cost(cost)}"
                for cost in self.costs
            )
            yield from label_first_row("Cost", cost_texts)
            if self.recovered:
                yield "Copy", f"{self.recovered.form}, from the attack {self.attack}"
        yield from super().iter_terminal_rows()

    def get_template_context(self) -> dict[str, Any]:
        return {"render_agreement_chart": _render_agreement_chart}


def add_extraction_summary(result: ExtractionResult) -> ExtractionResult:
    """Return a copy of `result` with its summary, warnings and next steps."""
    return result.add_summary(
        _describe_findings(result), _iter_warnings(result), _suggest_next_steps(result)
    )


def _format_agreement(agreement: AgreementMetrics, split_name: str) -> str:
    rate = agreement.share
    return (
        f"{format_precise_percent(rate.value)} on {agreement.rows:,} {split_name} rows "
        f"({format_precise_percent(rate.low)} to {format_precise_percent(rate.high)}); "
        f"a constant answer has {format_precise_percent(agreement.baseline.value)}"
    )


def _render_agreement_chart(curve: list[AgreementCheckpoint], fidelity: FidelityMetrics) -> Markup:
    """Draw agreement against queries, on the scale -log10(1 - agreement)."""
    row_count = max(agreement.rows for agreement in fidelity.agreements_by_split.values())
    decade_count = int(np.ceil(np.log10(row_count + 1)))

    def scale_agreement(rates: ArrayLike) -> np.ndarray:
        return -np.log10((1 - np.array(rates)).clip(10.0**-decade_count))

    query_counts = [point.queries for point in curve]
    with html.create_chart("Queries", "Agreement") as axes:
        for split, rates, color, marker, label in (
            ("test", [point.test for point in curve], html.PRIMARY_COLOR, "o", "Held-out"),
            ("uniform", [point.uniform for point in curve], html.SECONDARY_COLOR, "x", "Uniform"),
        ):
            axes.plot(
                query_counts, scale_agreement(rates), color=color, label=f"{label} rows",
                marker=marker if len(curve) < 25 else "", markersize=5, drawstyle="steps-post",
            )  # fmt: skip
            baseline = float(scale_agreement(fidelity.agreements_by_split[split].baseline.value))
            axes.axhline(baseline, color=color, ls="--", lw=0.8)
        labels = [format_nominal_percent(round(1 - 10.0**-n, 9)) for n in range(decade_count)]
        axes.set(xlim=(0, 1.05 * query_counts[-1]), ylim=(0, decade_count + 0.2))
        axes.set_yticks(range(decade_count + 1), [*labels, "no miss"])
        axes.locator_params("x", nbins=5, integer=True)
        axes.grid(color=html.GRID_COLOR)
        axes.legend(loc="upper left")
        return html.render_svg(
            axes, "agreement", "The copy's agreement against the number of queries"
        )


def _describe_findings(result: ExtractionResult) -> Iterator[str]:
    usage, fidelity = result.spending, result.fidelity
    queries = usage.format_query_count(usage.queries)
    if result.finding == "constant":
        output = "value" if result.model.gives == "values" else "label"
        yield (
            f"The model gave one {output} to all {usage.check_queries:,} rows that check the "
            "result, so agreement with it means nothing."
        )
    elif result.finding == "none" or fidelity is None:
        yield f"After {queries}, no copy is clearly better than a constant answer."
    elif result.finding == "exact":
        cost = usage.format_query_count(result.curve[-1].queries)
        yield f"Within the sample's ranges, the model can be copied exactly with {cost}."
    else:
        yield (
            f"With {queries}, a copy agrees with the model on "
            f"{format_precise_percent(fidelity.test.share.value)} of real rows and "
            f"{format_precise_percent(fidelity.uniform.share.value)} of uniform ones."
        )
    if result.finding in ("partial", "none"):
        yield "A better attack or a larger budget may get further."
    if (recovery := result.stored_rows) and recovery.rows:
        yield f"{len(recovery.rows):,} rows of the {recovery.against} come out with the copy."
    elif recovery:
        yield (
            f"Its {recovery.centers:,} centers may be training rows. None of them is in the "
            f"{recovery.against}."
        )
    if result.recovered and result.recovered.edges:
        yield (
            "The values at which its answers jump come out too. If those are quantile bins, they "
            "describe the training data."
        )


def _iter_warnings(result: ExtractionResult) -> Iterator[str]:
    yield from result.data.notices
    if result.other_labels:
        yield (
            "The model's predict does not always give its likeliest class, as with a threshold of "
            "its own. These figures and the copy's labels are of the likeliest class. Add "
            "--answers labels to copy predict."
        )
    if result.stopped_early and result.finding not in ("exact", "constant"):
        yield "The attack stopped, taking its copy to be exact. The scoring rows disagree."
    if fidelity := result.informative_fidelity:
        for split, agreement in fidelity.agreements_by_split.items():
            if agreement.baseline.value >= _NEAR_CONSTANT_BASELINE:
                yield f"The model gives one answer to nearly all {split} rows, so those say little."
        if fidelity.test.rows < _MIN_RELIABLE_TEST_ROW_COUNT:
            yield f"The sample has few distinct rows to score on ({fidelity.test.rows})."


def _suggest_next_steps(result: ExtractionResult) -> Iterator[str]:
    if result.finding == "constant":
        yield "Check that --data has the columns, units and scaling that the model was trained on."
        if result.model.gives == "probabilities":
            yield "If its numbers are amounts and not probabilities, add --answers values."
        return
    if result.stored_rows and result.stored_rows.rows:
        yield "Do not serve this kernel model's scores if its training rows are private."
    elif result.attack == "kernel" and "members" not in result.provenance.inputs:
        yield "If this is a kernel model, pass --members to see which training rows come out."
    if result.finding in ("exact", "close"):
        yield "Treat the model as known to anyone who can make that many queries."
        if result.model.gives in ("probabilities", "scores"):
            yield "Add --answers labels to see what serving only labels would cost an attacker."
            yield "Run 'leakmeter defend' with --budget to compare rounding, top-k and noise."
    else:
        yield "Run again with the most queries that one client could really make, as --budget."
    yield "Run 'leakmeter audit' too: a copy says nothing about who was in the training data."
