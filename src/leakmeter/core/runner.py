"""Selecting the attacks that the available access allows, running them, and recording outcomes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from leakmeter.core.attacks import (
    LAST_TURN,
    Attack,
    Need,
    UnmetRequirementError,
    load_attack_catalog,
)
from leakmeter.core.result import BaseAttackResult, SkipCause
from leakmeter.errors import BudgetExhaustedError, InputError, format_name_list, summarize_error
from leakmeter.runtime.context import ProgressReporter
from leakmeter.runtime.executors import ClusterError
from leakmeter.runtime.storage import FileWriteError


@dataclass(frozen=True)
class SkipInfo:
    """Why an attack did not run. Control flow reads `cause`; `note` is only displayed."""

    cause: SkipCause
    note: str


SKIP_NOT_REQUESTED = SkipInfo(SkipCause.NOT_REQUESTED, "not named in --attacks")
SKIP_OPT_IN = SkipInfo(
    SkipCause.OPT_IN, "too costly to run by default: pass --attacks all, or name it"
)
SKIP_SUPERSEDED = SkipInfo(
    SkipCause.SUPERSEDED, "not needed, since retraining the model gives stronger attacks"
)
SKIP_BUDGET_EXHAUSTED = SkipInfo(SkipCause.OVER_BUDGET, "needs more queries: raise --budget")


class QuerySession(Protocol):
    """A connection to the target that all attacks share."""

    @property
    def first_error(self) -> BaseException | None:
        """The error that made the target unusable, if any."""


@dataclass
class AttackRunner[Output]:
    """The state of one family's attacks. Each is pending, skipped, failed or completed.

    Attributes:
        attacks: The family's attacks, by id.
        requested_ids: The ids that the user named, or None for the default selection.
        skip_reasons: Why each skipped attack did not run.
        failure_messages: The type of the error that each failed attack raised. One that yields
            intermediate results may also have an output.
        outputs: The output of each completed attack.
        inconclusive_notes: For a completed attack, why low scores would prove nothing.
    """

    attacks: dict[str, Attack]
    requested_ids: list[str] | None
    progress: ProgressReporter = field(default_factory=ProgressReporter)
    skip_reasons: dict[str, SkipInfo] = field(default_factory=dict)
    failure_messages: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, Output] = field(default_factory=dict)
    inconclusive_notes: dict[str, str] = field(default_factory=dict)

    @property
    def has_user_selection(self) -> bool:
        """Whether the user named particular attacks, as opposed to none or "all"."""
        return bool(self.requested_ids) and "all" not in (self.requested_ids or ())

    def get_pending_attacks(self, need: Need | None = None) -> list[Attack]:
        """Return the attacks that are yet to run, in order; only those with `need`, if given."""
        finished_ids = {*self.skip_reasons, *self.failure_messages, *self.outputs}
        attacks = (
            attack
            for attack in self.attacks.values()
            if attack.id not in finished_ids and (need is None or need in attack.needs)
        )
        return sorted(attacks, key=lambda attack: attack.turn or 0)

    def get_skipped_ids(self, *causes: SkipCause) -> list[str]:
        """Return the ids of the attacks that were skipped for one of `causes`."""
        return [attack_id for attack_id, skip in self.skip_reasons.items() if skip.cause in causes]

    def skip_attack(
        self, attack: Attack, note: str, cause: SkipCause = SkipCause.UNMET_REQUIREMENT
    ) -> None:
        """Skip an attack that cannot run, or raise InputError if the user named it."""
        if attack.id in (self.requested_ids or ()):
            raise InputError(f"The attack {attack.id} {note}.", code="attack-unavailable")
        self.skip_reasons[attack.id] = SkipInfo(cause, note)

    def skip_unmet_requirements(self, capabilities: Mapping[Need, bool]) -> None:
        """Skip the attacks with a need that `capabilities` lacks, and those not requested."""
        for attack in self.attacks.values():
            needs = attack.needs | ({Need.REFERENCES} if Need.RECIPE in attack.needs else set())
            if unmet := [need for need in Need if need in needs and not capabilities.get(need)]:
                self.skip_attack(attack, unmet[0].value)
            elif self.has_user_selection and attack.id not in (self.requested_ids or ()):
                is_opt_in = attack.passes and not attack.fallback
                self.skip_reasons[attack.id] = SKIP_OPT_IN if is_opt_in else SKIP_NOT_REQUESTED

    def skip_opt_in_attacks(self) -> None:
        """Skip the costly attacks by default. Fallbacks stay if no cheap attack is pending."""
        if self.requested_ids:
            return
        pending = self.get_pending_attacks()
        has_cheap_attack = any(not attack.passes for attack in pending)
        for attack in pending:
            if attack.passes and (has_cheap_attack or not attack.fallback):
                self.skip_reasons[attack.id] = SKIP_OPT_IN

    def skip_fallback_attacks(self) -> None:
        """Skip the fallbacks by default. Call it once a stronger attack is sure to run."""
        for attack in self.get_pending_attacks():
            if attack.fallback and not self.requested_ids:
                self.skip_reasons[attack.id] = SKIP_SUPERSEDED

    def allocate_query_budget(
        self,
        budget: float,
        count_queries: Callable[[Sequence[Attack]], int],
        attacks: Iterable[Attack] | None = None,
    ) -> None:
        """Admit attacks one by one while `budget` covers them, and skip the others.

        Args:
            budget: The number of queries that remain.
            count_queries: Returns the queries that some attacks make together. Attacks may share
                queries, so this can be less than the sum.
            attacks: The attacks in order of priority. By default, all pending ones.
        """
        admitted: list[Attack] = []
        for attack in self.get_pending_attacks() if attacks is None else attacks:
            if (shortfall := count_queries([*admitted, attack]) - budget) > 0:
                self.skip_attack(
                    attack,
                    f"needs {shortfall:,.0f} more queries: raise --budget",
                    SkipCause.OVER_BUDGET,
                )
            else:
                admitted.append(attack)

    def record_failure(self, attacks: Iterable[Attack], step: str, error: Exception) -> None:
        """Mark `attacks` as failed in `step`. Reports omit the message, which may be private."""
        self.progress.log_message(f"{step[0].upper()}{step[1:]} failed ({summarize_error(error)}).")
        self.failure_messages |= {
            attack.id: f"{step} raised {type(error).__name__}" for attack in attacks
        }

    @contextmanager
    def isolate_errors(
        self,
        attack: Attack,
        fatal_errors: tuple[type[Exception], ...] = (ClusterError, FileWriteError),
        budget_skip: SkipInfo | None = None,
        session: QuerySession | None = None,
    ) -> Iterator[None]:
        """Record an error in the block as a skip or a failure of `attack`, and suppress it.

        Args:
            attack: The attack that the block runs.
            fatal_errors: The errors that are not the attack's fault. They propagate.
            budget_skip: What to record for a BudgetExhaustedError, if that is not a failure.
            session: The attacks' shared connection. If that fails, its error is raised.
        """
        try:
            yield
        except UnmetRequirementError as error:
            self.skip_attack(attack, str(error))
        except Exception as error:
            if budget_skip and isinstance(error, BudgetExhaustedError):
                self.skip_reasons[attack.id] = budget_skip
            elif isinstance(error, fatal_errors):
                raise
            elif session and session.first_error:
                raise session.first_error from None
            else:
                self.record_failure([attack], f"the attack {attack.id}", error)

    def run(
        self, run_attack: Callable[[Attack], Output], session: QuerySession | None = None
    ) -> None:
        """Run each pending attack. One attack's error is recorded, and the others still run.

        Args:
            run_attack: Returns the output of one attack.
            session: The attacks' shared connection. If that fails, its error is raised.
        """
        pending = self.get_pending_attacks()
        with self.progress.show_bar("Running attacks", len(pending)) as advance:
            for attack in pending:
                # Retries can exhaust a budget that was sufficient when it was allocated.
                budget_skip = SKIP_BUDGET_EXHAUSTED if session and self.outputs else None
                with self.isolate_errors(attack, budget_skip=budget_skip, session=session):
                    self.outputs[attack.id] = run_attack(attack)
                advance()

    def build_attack_result(self, attack_id: str) -> BaseAttackResult:
        """Return the report entry of an attack that is no longer pending, without its figures."""
        fields = self.attacks[attack_id].get_report_fields()
        if attack_id in self.failure_messages:
            fields |= {"status": "failed", "note": self.failure_messages[attack_id]}
        elif attack_id in self.outputs:
            fields |= {"status": "ran"}
        else:
            skip = self.skip_reasons[attack_id]
            fields |= {"status": "skipped", "note": skip.note, "skip_cause": skip.cause}
        return BaseAttackResult(**fields)

    def require_output(self) -> None:
        """Raise InputError if no attack completed."""
        if not self.outputs:
            skip_notes = [skip.note for skip in self.skip_reasons.values()]
            reasons = "; ".join(dict.fromkeys(self.failure_messages.values() or skip_notes))
            raise InputError(f"No attack gave a result: {reasons}.", code="no-attack-result")


def create_attack_runner(
    family: str, requested: str | Sequence[str] | None, progress: ProgressReporter
) -> AttackRunner[Any]:
    """Return a runner for the attacks of `family`.

    Args:
        family: The name of an attack family.
        requested: The `attacks` option: ids in any letter case, as a list or separated by commas.
        progress: Where failures and the progress bar are shown.

    Raises:
        InputError: If a requested attack does not exist.
    """
    attacks = load_attack_catalog(family)
    names = requested.split(",") if isinstance(requested, str) else requested or ()
    requested_ids = [name.strip().lower().replace("_", "-") for name in names]
    if unknown_ids := [name for name in requested_ids if name not in (*attacks, "all")]:
        raise InputError(
            f"There is no attack {format_name_list(unknown_ids)}. "
            f"Choose from: {', '.join(attacks)}.",
            code="unknown-attack",
        )
    # A fusion attack needs the scores of the others.
    only_fusions = all(
        name in attacks and attacks[name].turn == LAST_TURN for name in requested_ids
    )
    return AttackRunner(attacks, None if only_fusions else requested_ids, progress)
