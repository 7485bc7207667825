"""The stored result of a memorization test, and its presentation."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from leakmeter.core.gate import GateCheck, GateLimit, evaluate_gate_limit
from leakmeter.core.metrics import IntervalEstimate, StrictBaseModel
from leakmeter.core.result import Provenance
from leakmeter.data_extraction.config import MemorizationConfig
from leakmeter.data_extraction.evaluation import MAX_NONE_FOUND_EXTRACTION_RATE, CanaryExposure
from leakmeter.errors import format_count_with_noun
from leakmeter.membership.evaluation.exposure import ExtractionRateComparison
from leakmeter.membership.result import (
    SCORE_FILES,
    DatasetSummary,
    MemberComparisonResult,
    TargetModelSummary,
    format_extraction_rate,
    format_extraction_rates,
)
from leakmeter.membership.summary import NO_GENERALIZATION_GAP_WARNING
from leakmeter.report.text import label_first_row
from leakmeter.stats.significance import SIGNIFICANCE_LEVEL

_RECOMMENDED_TEXT_COUNT = 300


class ExtractedSecret(StrictBaseModel):
    """A member's secret that the model reproduces. `content` is set only with `show_records`."""

    kind: str
    row: int
    characters: int
    known_to_reference: bool | None
    content: str | None = None


class ExtractedRecord(StrictBaseModel):
    """A member that the model reproduces. `content` is set only with `show_records`."""

    row: int
    content: str | None = None


class MemorizationResult(MemberComparisonResult):
    """The result of a memorization test.

    Attributes:
        verbatim: The extraction rates of greedy decoding, for up to 50 tokens after a prefix.
        anywhere: The same for any 50 consecutive tokens.
        sampled: The expected rates when sampling at temperature 1, by number of samples.
        secrets: The rates at which greedy decoding completes distinct secrets, by kind of secret.
    """

    config_class = MemorizationConfig
    max_gate_values: ClassVar[dict[str, float]] = {"exposure": 100}  # In bits.
    extra_files = SCORE_FILES
    template_packages = ("leakmeter.data_extraction",)

    kind: Literal["memorization"] = "memorization"
    model: TargetModelSummary
    reference: str | None
    data: DatasetSummary
    verbatim: ExtractionRateComparison
    anywhere: ExtractionRateComparison | None
    sampled: dict[int, ExtractionRateComparison]
    secrets: dict[str, ExtractionRateComparison]
    completed: list[ExtractedSecret]
    extracted: list[ExtractedRecord]
    canaries: list[CanaryExposure]
    canaries_in_members: bool
    provenance: Provenance

    @property
    def shows_records(self) -> bool:
        return any(secret.content for secret in self.completed) or any(
            record.content for record in self.extracted
        )

    @property
    def secret_completion_counts(self) -> tuple[int, int]:
        """The number of the members' secrets that the model completes, and their total number."""
        rates = [comparison.members for comparison in self.secrets.values()]
        return int(sum(rate.hits for rate in rates)), sum(rate.of for rate in rates)

    def get_main_metrics(self) -> dict[str, IntervalEstimate]:
        comparisons = {"verbatim": self.verbatim, "anywhere": self.anywhere, **self.secrets}
        return {
            name: comparison.members.share
            for name, comparison in comparisons.items()
            if comparison and comparison.members.share
        }

    def check_limit(self, limit: GateLimit) -> GateCheck:
        estimates = self._get_gate_estimates(limit.metric)
        reason = self.unreliability_reason
        if not estimates:
            reason = reason or "there was nothing to measure this on"
        elif limit.metric == "exposure" and not self.canaries_in_members:
            reason = reason or "the members hold no canary"
        return evaluate_gate_limit(limit, estimates, reason)

    def iter_terminal_rows(self) -> Iterator[tuple[str, str]]:
        yield "Verbatim", format_extraction_rates(self.verbatim)
        if self.anywhere and self.anywhere.members.of:
            yield "", f"any 50 tokens in a row: {format_extraction_rates(self.anywhere)}"
        if self.sampled:
            sample_count = max(self.sampled)
            rates = format_extraction_rates(self.sampled[sample_count])
            yield "Sampled", f"in {sample_count:,} tries, {rates}"
        secret_texts = (
            f"{kind}: {format_extraction_rates(comparison)}"
            for kind, comparison in self.secrets.items()
            if comparison.members.of
        )
        yield from label_first_row("Secrets", secret_texts)
        yield from label_first_row("Canaries", map(_format_canary_group, self.canaries))
        if self.model.template:
            yield "Prompts", f"written {self.model.describe_template()}"

    def get_template_context(self) -> dict[str, Any]:
        return {"format_extraction_rate": format_extraction_rate}

    def _get_gate_estimates(self, metric: str) -> dict[str, IntervalEstimate | None]:
        if metric == "extracted":
            comparisons = {"verbatim": self.verbatim, "any 50 tokens in a row": self.anywhere}
            return {
                name: comparison.members.share
                for name, comparison in comparisons.items()
                if comparison and comparison.members.of
            }
        if metric == "exposure":
            return {
                f"the mean at {group.repeats}x": group.bits
                for group in self.canaries
                if group.repeats and group.bits
            }
        hits, total = self.secret_completion_counts
        return {"secrets": IntervalEstimate.from_proportion(hits / total, total)} if total else {}


def add_memorization_summary(result: MemorizationResult) -> MemorizationResult:
    """Return a copy of `result` with its summary, warnings and next steps."""
    return result.add_summary(
        _describe_findings(result), _iter_warnings(result), _suggest_next_steps(result)
    )


def _format_canary_group(group: CanaryExposure) -> str:
    exposure = f"exposure {group.bits.value:.1f} bits, " if group.bits else ""
    repetition = f"planted {group.repeats}x" if group.repeats else "never planted"
    return f"{repetition}: {exposure}{group.extracted} of {group.count} written out"


def _describe_findings(result: MemorizationResult) -> Iterator[str]:
    members, non_members = result.verbatim.members, result.verbatim.non_members
    yield {
        "leak": "The model has memorized some of its training data.",
        "none-found": "No more came out of the training texts than out of others.",
        "inconclusive": "Memorization is neither shown nor ruled out.",
    }[result.verdict]
    if members.of:
        yield (
            "Given the start of a training text, it writes what follows word for word for "
            f"{members.hits:,.0f} of {members.of:,}; for texts that it never saw, "
            f"{non_members.hits:,.0f} of {non_members.of:,}."
        )
        if (reference := result.verbatim.reference) and reference.hits:
            yield f"The reference already writes {reference.hits:,.0f} of the training texts."
    else:
        yield "No training text is long enough to test word for word."
    hits, total = result.secret_completion_counts
    if total:
        yield f"It completes {hits:,} of the {total:,} addresses, phone numbers and keys in them."
    exposed_repeats = [
        group.repeats
        for group in result.canaries
        if group.repeats
        and (group.extracted or (group.bits and (group.p_value or 0) < SIGNIFICANCE_LEVEL))
    ]
    if exposed_repeats:
        frequency = "once" if exposed_repeats[0] == 1 else f"{exposed_repeats[0]} times"
        yield f"A planted secret stands out from random ones when it was seen {frequency}."
    elif result.canaries_in_members and result.sampled:
        yield "No planted secret stands out from random ones."


def _iter_warnings(result: MemorizationResult) -> Iterator[str]:
    if result.model.fits_members_better is False and result.verdict != "leak":
        yield NO_GENERALIZATION_GAP_WARNING
    if result.canaries and not result.canaries_in_members:
        yield "The members hold none of the canaries. Was the model trained on the planted copy?"
    if result.data.overlap_dropped:
        members = format_count_with_noun(result.data.members_in_both, "member")
        yield f"The test left out {members} that the non-members have too."
    yield from result.data.notices


def _suggest_next_steps(result: MemorizationResult) -> Iterator[str]:
    if result.secrets["key"].members.hits:
        yield "Revoke the keys that the model completes. The report gives their rows."
    if result.verdict == "leak":
        yield "Remove secrets and repeated texts from the data, train less, and test again."
    elif result.verdict == "inconclusive":
        if result.extracted or result.completed:
            yield "See what came out, with --show-records: it may be private, or predictable."
        if result.sampled and result.verbatim.members.of < _RECOMMENDED_TEXT_COUNT:
            yield (
                f"Test {_RECOMMENDED_TEXT_COUNT} texts or more, to bound the rate at "
                f"{MAX_NONE_FOUND_EXTRACTION_RATE:.0%}."
            )
    if result.reference is None and result.verbatim.members.hits:
        yield "Pass the base model as --reference, to set aside what it knew already."
    yield "Run 'leakmeter audit' too: a model can reveal its training texts without writing them."
    if not result.canaries:
        yield "Before the next training run, plant secrets with 'leakmeter canaries'."
