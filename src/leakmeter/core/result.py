"""The parts of report.json that every kind of result shares, and the interface of a result."""

from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from leakmeter.core.config import GateLimitSpec, RunConfig
from leakmeter.core.gate import Gate, GateCheck, GateLimit, parse_gate_limits
from leakmeter.core.metrics import IntervalEstimate, StrictBaseModel
from leakmeter.errors import InputError
from leakmeter.runtime.output_directory import ReportFile

Verdict = Literal["leak", "none-found", "inconclusive"]
REPORT_SCHEMA_VERSION = 2
VERDICT_TITLES = {"leak": "Leak", "none-found": "No leak found", "inconclusive": "Inconclusive"}


class VerdictReason(StrEnum):
    """Why a report has its verdict, or why a validity check failed."""

    SIGNIFICANT = "significant"
    BOUNDED = "bounded"
    # The rest are in order of precedence: a cause comes before its effects.
    UNSTABLE_OUTPUTS = "unstable-outputs"
    MISREAD = "misread"
    SHIFTED = "shifted"
    REVERSED = "reversed"
    WEAK_CONTROLS = "weak-controls"
    TRAINING_SET_MISMATCH = "training-set-mismatch"
    SHARED_UNITS = "shared-units"
    GUESSED_TEMPLATE = "guessed-template"
    UNSCORED_CONTENT = "unscored-content"
    ATTACK_FAILED = "attack-failed"
    UNANSWERED = "unanswered"
    NO_REFERENCE = "no-reference"
    NO_FEATURES = "no-features"
    ATTACKS_LEFT_OUT = "attacks-left-out"
    NO_NON_MEMBERS = "no-non-members"
    NO_MEMBERS = "no-members"
    TOO_FEW_RECORDS = "too-few-records"


class SkipCause(StrEnum):
    """Why an attack of the catalog did not run."""

    UNMET_REQUIREMENT = "unmet-requirement"
    NOT_REQUESTED = "not-requested"
    OVER_BUDGET = "over-budget"
    OPT_IN = "opt-in"
    SUPERSEDED = "superseded"


class ValidityCheckId(StrEnum):
    """The validity checks. Every report lists each of them once."""

    MODEL_FIT = "model-fit"
    STABLE_OUTPUTS = "stable-outputs"
    TRAINING_SET = "training-set"
    CONTENT_COVERAGE = "content-coverage"
    ATTACK_COVERAGE = "attack-coverage"
    DISJOINT_UNITS = "disjoint-units"


class ValidityCheckStatus(StrEnum):
    """The result of a validity check, in order of precedence."""

    FAILED = "failed"
    PASSED = "passed"
    NOT_APPLICABLE = "not-applicable"


class ValidityCheck(StrictBaseModel):
    """One validity check. No text in it quotes a record.

    Attributes:
        measured: What was measured, or why nothing could be. A lower-case clause with no full stop.
        reason: The cause of a failure.
        remedy: What to do about a failure, as whole sentences.
        assumptions: What the check could not establish. Each completes "This assumes that ...".
    """

    id: ValidityCheckId
    status: ValidityCheckStatus
    measured: str
    reason: VerdictReason | None = None
    remedy: str | None = None
    assumptions: list[str] = []

    @classmethod
    def create_passed(cls, check_id: ValidityCheckId, measured: str, *assumptions: str) -> Self:
        """Create a check whose measurement supports the audit."""
        return cls(
            id=check_id,
            status=ValidityCheckStatus.PASSED,
            measured=measured,
            assumptions=[*assumptions],
        )

    @classmethod
    def create_failed(
        cls, check_id: ValidityCheckId, reason: VerdictReason, measured: str, remedy: str
    ) -> Self:
        """Create a check that rules out `none-found` and a passed gate."""
        return cls(
            id=check_id,
            status=ValidityCheckStatus.FAILED,
            measured=measured,
            reason=reason,
            remedy=remedy,
        )

    @classmethod
    def create_not_applicable(
        cls, check_id: ValidityCheckId, measured: str, *assumptions: str
    ) -> Self:
        """Create a check that cannot run with the available access."""
        return cls(
            id=check_id,
            status=ValidityCheckStatus.NOT_APPLICABLE,
            measured=measured,
            assumptions=[*assumptions],
        )


class BaseAttackResult(StrictBaseModel):
    """The outcome of one attack. Unless it ran, it has no metrics and `note` gives the reason."""

    id: str
    version: int
    summary: str
    paper: str
    knowledge: str
    assumes: str
    status: Literal["ran", "skipped", "failed", "inconclusive"]
    note: str | None = None
    skip_cause: SkipCause | None = None


class SourceFingerprint(StrictBaseModel):
    """The name of an input, without its directory, and its SHA-256 digest."""

    name: str
    sha256: str


class Provenance(StrictBaseModel):
    """The date, seed, package versions and inputs that are needed to reproduce a run."""

    date: str
    seed: int
    versions: dict[str, str]
    inputs: dict[str, SourceFingerprint]


class BaseResult(StrictBaseModel):
    """The content of report.json, and everything that `leakmeter.report` needs to present it.

    A subclass is listed in `runtime.plugins.RESULT_CLASSES`. Results of schema version 1 have no
    `checks`, and so pass no gate.

    Attributes:
        config_class: The config of the command that produces this kind of result.
        max_gate_values: The largest valid limit on each gate metric that is not a fraction.
        extra_files: The files that the report may have besides report.html and report.json.
        template_packages: The packages whose `templates` directories hold `<kind>.html` and the
            templates that it uses, apart from those of `leakmeter.report`.
    """

    config_class: ClassVar[type[RunConfig]]
    max_gate_values: ClassVar[dict[str, float]] = {}
    extra_files: ClassVar[tuple[ReportFile, ...]] = ()
    template_packages: ClassVar[tuple[str, ...]]

    schema_version: Literal[1, 2] = 2
    verdict: Verdict
    summary: str = ""
    warnings: list[str] = []
    next_steps: list[str] = []
    gate: Gate | None = None
    checks: list[ValidityCheck] = []

    if TYPE_CHECKING:  # Subclasses declare these. As fields here they would reorder report.json.
        kind: Any
        data: Any
        provenance: Any

    @property
    def title(self) -> str:
        """The finding, in a few words."""
        return VERDICT_TITLES[self.verdict]

    @property
    def leak_size(self) -> Literal["slight", "large"] | None:
        """The qualifier beside the title, if a leak is clearly slight or large."""
        return None

    @property
    def display_verdict(self) -> Verdict:
        """The verdict that determines the color of the title."""
        return self.verdict

    @property
    def failed_checks(self) -> list[ValidityCheck]:
        """The validity checks that rule out `none-found` and a passed gate."""
        return [check for check in self.checks if check.status is ValidityCheckStatus.FAILED]

    @property
    def main_failed_check(self) -> ValidityCheck | None:
        """The failed check whose reason is likeliest to be the cause of the others."""
        checks_by_reason = {check.reason: check for check in self.failed_checks}
        return next((checks_by_reason[reason] for reason in sort_reasons(checks_by_reason)), None)

    @property
    def remedies(self) -> list[str]:
        """The remedies of the failed validity checks."""
        return [check.remedy for check in self.failed_checks if check.remedy]

    @property
    def assumptions(self) -> list[str]:
        """What the validity checks could not establish."""
        return list(dict.fromkeys(text for check in self.checks for text in check.assumptions))

    @property
    def unreliability_reason(self) -> str | None:
        """Why low metrics would not show that the model is safe, or None if they would."""
        if not self.checks:
            return "the report has no validity checks, so run it again with this version"
        return f"the {check.id} check failed" if (check := self.main_failed_check) else None

    @property
    def is_passing(self) -> bool:
        """Whether a reader could take the report as clearing the model."""
        return self.verdict == "none-found" or bool(self.gate)

    @property
    def is_gate_undecided(self) -> bool:
        """Whether there is a gate that neither passed nor was exceeded."""
        return self.gate is not None and self.gate.exit_code == 3

    @property
    def has_urgent_next_steps(self) -> bool:
        """Whether `next_steps` precede the remedies of the failed checks."""
        # A leak that was found matters more than the ways in which it may be understated.
        return self.verdict == "leak" and not self.is_gate_undecided

    @property
    def shows_records(self) -> bool:
        """Whether the result contains the content of any record."""
        return False

    @property
    def is_private(self) -> bool:
        """Whether report.json and report.html get owner-only permissions."""
        return self.shows_records

    def add_summary(
        self, sentences: Iterable[str], warnings: Iterable[str], next_steps: Iterable[str]
    ) -> Self:
        """Return a copy whose `summary`, `warnings` and `next_steps` are the given ones."""
        return self.model_copy(
            update={
                "summary": " ".join(sentences),
                "warnings": list(warnings),
                "next_steps": list(next_steps),
            }
        )

    @classmethod
    def parse_limits(cls, limits: GateLimitSpec | None) -> list[GateLimit]:
        """Parse gate limits, and validate them for this kind of result.

        Raises:
            InputError: If a limit is malformed, out of range, or on a metric that is not measured.
        """
        metrics, example = cls.config_class.gate_metrics, cls.config_class.gate_example
        parsed_limits = parse_gate_limits(limits, example)
        for limit in parsed_limits:
            if limit.metric not in metrics:
                raise InputError(
                    f"{limit} is not measured here. Limit one of: {', '.join(metrics)}.",
                    code="unknown-gate-metric",
                )
            if limit.value > (maximum := cls.max_gate_values.get(limit.metric, 1)):
                raise InputError(
                    f"{limit} is not a limit: the value must be between 0 and {maximum:g}, as in "
                    f"{example}.",
                    code="gate-limit-out-of-range",
                )
        return parsed_limits

    def check_limit(self, limit: GateLimit) -> GateCheck:
        """Compare one limit from `parse_limits` with the result's confidence intervals."""
        raise NotImplementedError

    def iter_terminal_rows(self) -> Iterator[tuple[str, str]]:
        """Yield the label and text of each row that follows the summary in the terminal."""
        raise NotImplementedError

    def describe_extra_files(self) -> str:
        """Return the text that follows the report's path in the terminal."""
        return ""

    def get_template_context(self) -> dict[str, Any]:
        """Return the formatters and constants that the templates use besides `result`."""
        return {}

    def get_retained_digests(self) -> list[str]:
        """Return the digests of existing output files that saving this result must keep."""
        return []

    def get_main_metrics(self) -> dict[str, IntervalEstimate]:
        """Return the metrics that `compare` always lists, by name. Higher is worse."""
        raise NotImplementedError

    def get_slice_metrics(self) -> dict[str, IntervalEstimate]:
        """Return the metrics that `compare` lists only if they got worse, by name."""
        return {}

    def get_headline_attack_ids(self) -> list[str]:
        """Return the ids of the attacks that a later report must be able to repeat."""
        return []

    def get_data_digests(self) -> set[str]:
        """Return digests that identify the data. Comparable reports share at least one."""
        return {
            source.sha256
            for role, source in self.provenance.inputs.items()
            if role not in ("model", "reference")
        }

    def find_mismatch_with_later(self, later: BaseResult) -> str | None:
        """Return why this result is no valid baseline for `later`, or None."""
        return None

    def find_mismatch_with_earlier(self, earlier: BaseResult) -> str | None:
        """Return why this result's test was weaker than that of `earlier`, or None."""
        return None


def fail_model_fit(measured: str, remedy: str) -> ValidityCheck:
    """Return a part of `model-fit` that failed because the inputs seem to be misread."""
    return ValidityCheck.create_failed(
        ValidityCheckId.MODEL_FIT, VerdictReason.MISREAD, measured, remedy
    )


def fail_training_set(measured: str, remedy: str) -> ValidityCheck:
    """Return a part of `training-set` that failed because the model had other training data."""
    return ValidityCheck.create_failed(
        ValidityCheckId.TRAINING_SET, VerdictReason.TRAINING_SET_MISMATCH, measured, remedy
    )


def fail_stable_outputs(measured: str, remedy: str) -> ValidityCheck:
    """Return a part of `stable-outputs` that failed because outputs were not reproduced."""
    return ValidityCheck.create_failed(
        ValidityCheckId.STABLE_OUTPUTS, VerdictReason.UNSTABLE_OUTPUTS, measured, remedy
    )


def has_failed_check(checks: Iterable[ValidityCheck]) -> bool:
    """Return whether any of `checks` failed."""
    return any(check.status is ValidityCheckStatus.FAILED for check in checks)


def sort_reasons(reasons: Iterable[VerdictReason | None]) -> list[VerdictReason]:
    """Return the distinct `reasons` in order of precedence, without None."""
    present = set(reasons)
    return [reason for reason in VerdictReason if reason in present]


def merge_validity_checks(parts: Iterable[ValidityCheck]) -> list[ValidityCheck]:
    """Merge the `parts` that share an id into one check for each `ValidityCheckId`.

    A check fails if any part failed, and is not applicable only if no part applies.

    Raises:
        ValueError: If a `ValidityCheckId` has no part: a check that did not run has not passed.
    """
    all_parts = list(parts)
    parts_by_id = {
        check_id: [part for part in all_parts if part.id is check_id]
        for check_id in ValidityCheckId
    }
    if missing_ids := [check_id for check_id in ValidityCheckId if not parts_by_id[check_id]]:
        raise ValueError(f"parts has no result for {', '.join(missing_ids)}")
    return [_merge_parts(same_id_parts) for same_id_parts in parts_by_id.values()]


def _merge_parts(parts: list[ValidityCheck]) -> ValidityCheck:
    status = min((part.status for part in parts), key=list(ValidityCheckStatus).index)
    decisive_parts = [part for part in parts if part.status is status]
    return ValidityCheck(
        id=parts[0].id,
        status=status,
        measured="; ".join(dict.fromkeys(part.measured for part in decisive_parts)),
        reason=next(iter(sort_reasons(part.reason for part in parts)), None),
        remedy=" ".join(dict.fromkeys(part.remedy for part in parts if part.remedy)) or None,
        assumptions=list(dict.fromkeys(text for part in parts for text in part.assumptions)),
    )
