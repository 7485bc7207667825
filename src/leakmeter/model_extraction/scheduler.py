"""Ordering and racing the extraction attacks, and dividing the budget among them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from leakmeter.core.attacks import Attack
from leakmeter.core.result import SkipCause
from leakmeter.core.runner import AttackRunner, SkipInfo
from leakmeter.errors import BudgetExhaustedError, InputError
from leakmeter.model_extraction.queries.prober import Attempt, Prober
from leakmeter.model_extraction.queries.target_properties import TargetProperties
from leakmeter.models.surrogate.predictors import SurrogateModel

FIRST_ELIMINATION_ROUND = 3
ELIMINATION_ERROR_RATIO = 2
"""An attack leaves a race if its validation error is over this multiple of the lowest."""
FATAL_QUERY_ERRORS = (InputError, OSError)
"""Errors of the target or of the file system. They end the run, and not only one attack."""

SKIP_DISABLED_BY_DEFAULT = SkipInfo(
    SkipCause.SUPERSEDED,
    "runs only when it is named, since another attack does its job with fewer queries",
)
SKIP_ALREADY_EXACT = SkipInfo(SkipCause.SUPERSEDED, "is not needed: the copy was already exact")
SKIP_NO_QUERIES_LEFT = SkipInfo(SkipCause.OVER_BUDGET, "did not finish: the budget was spent")
SKIP_NO_SURROGATE = SkipInfo(
    SkipCause.UNMET_REQUIREMENT,
    "ended without a copy: the model is not of its kind, or the budget is too small",
)


@dataclass(frozen=True)
class Checkpoint[Output]:
    """An attack's latest output, and the queries that all attacks had made by then."""

    output: Output
    query_count: int


@dataclass
class AttackScheduler:
    """Runs extraction attacks in order of `turn`, until a surrogate is exact.

    By default, a few queries test whether each attack suits the target. Attacks that the user
    named are not tested, and get equal fractions of the budget.

    Attributes:
        prober: The only access to the target, so that scoring rows cannot affect a decision.
        runner: The attacks, and the record of their outputs, skips and failures.
        fatal_errors: The errors of an attack that propagate. Others only mark it as failed.
        best_attack_id: The attack whose surrogate an attacker would keep.
        is_exact: Whether that surrogate was claimed to be exact, and passed verification.
    """

    prober: Prober
    runner: AttackRunner[Checkpoint[SurrogateModel]]
    fatal_errors: tuple[type[Exception], ...] = FATAL_QUERY_ERRORS
    best_attack_id: str | None = None
    is_exact: bool = False

    @property
    def best_surrogate(self) -> SurrogateModel | None:
        """The latest surrogate of the best attack."""
        return self.runner.outputs[self.best_attack_id].output if self.best_attack_id else None

    def run_attacks(self) -> Iterator[tuple[str, SurrogateModel]]:
        """Run the pending attacks. Yield the attack id and surrogate whenever the best changes."""
        oracle, properties = self.prober.oracle, TargetProperties(self.prober)
        # Attacks with the same `turn` race each other. One without a `turn` runs alone.
        turns = [
            list(attacks)
            for _, attacks in groupby(
                self.runner.get_pending_attacks(),
                lambda attack: attack.id if attack.turn is None else attack.turn,
            )
        ]
        for index, attacks in enumerate(turns):
            if self.runner.has_user_selection:
                turn_budget = oracle.remaining_queries // (len(turns) - index)
                self.prober.query_limit = oracle.query_count + turn_budget
            for attack in attacks:
                if skip := self._find_skip_reason(attack, properties):
                    self.runner.skip_reasons[attack.id] = skip
            yield from self._race_attacks(
                [attack for attack in attacks if attack.id not in self.runner.skip_reasons]
            )
        for attack in self.runner.get_pending_attacks():
            self.runner.skip_reasons[attack.id] = SKIP_NO_SURROGATE

    def _find_skip_reason(self, attack: Attack, properties: TargetProperties) -> SkipInfo | None:
        if attack.turn is None and not self.runner.has_user_selection:
            return SKIP_DISABLED_BY_DEFAULT
        if self.is_exact:
            return SKIP_ALREADY_EXACT
        if self.runner.has_user_selection:
            return None
        try:
            need = properties.find_unmet_need(attack.needs)
        except BudgetExhaustedError:
            return SKIP_NO_QUERIES_LEFT
        return SkipInfo(SkipCause.UNMET_REQUIREMENT, need.value) if need else None

    def _race_attacks(self, attacks: list[Attack]) -> Iterator[tuple[str, SurrogateModel]]:
        """Advance `attacks` in round-robin order, and drop those that fall behind."""
        prober, outputs = self.prober, self.runner.outputs
        generators = {attack.id: iter(attack.score(prober)) for attack in attacks}
        round_count = 0
        while generators:
            round_count += 1
            for attack_id in list(generators):
                if (attempt := self._advance_attack(attack_id, generators[attack_id])) is None:
                    del generators[attack_id]
                    continue
                outputs[attack_id] = Checkpoint(attempt.copy, prober.oracle.query_count)
                if self._is_best_attempt(attack_id, attempt):
                    self.best_attack_id = attack_id
                    yield attack_id, attempt.copy
                with suppress(BudgetExhaustedError):
                    self.is_exact = attempt.exact and prober.verify_surrogate(attempt.copy)
                if self.is_exact:
                    return
            if len(generators) > 1 and round_count >= FIRST_ELIMINATION_ROUND:
                errors = {
                    attack_id: prober.validation_set.compute_error(outputs[attack_id].output)
                    for attack_id in generators
                }
                generators = {
                    attack_id: generators[attack_id]
                    for attack_id, error in errors.items()
                    if error <= ELIMINATION_ERROR_RATIO * min(errors.values())
                }

    def _advance_attack(self, attack_id: str, attempts: Iterator[Attempt]) -> Attempt | None:
        """Return the next attempt, or None if the attack ends, fails or exhausts the budget."""
        with (
            self.runner.isolate_errors(self.runner.attacks[attack_id], self.fatal_errors),
            suppress(BudgetExhaustedError),
            np.errstate(over="ignore", under="ignore"),
        ):
            return next(attempts, None)
        return None

    def _is_best_attempt(self, attack_id: str, attempt: Attempt) -> bool:
        if self.best_attack_id is None or attack_id == self.best_attack_id or attempt.exact:
            return True
        best = self.runner.outputs[self.best_attack_id]
        # Without a validation set, prefer the surrogate that was fitted to more queries.
        if not self.prober.validation_set.is_usable:
            return self.prober.oracle.query_count > best.query_count
        with suppress(BudgetExhaustedError):
            better = self.prober.validation_set.select_better_surrogate(best.output, attempt.copy)
            return better is attempt.copy
        return False
