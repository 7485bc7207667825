"""The clauses that every attack must satisfy, whatever its family."""

import numpy as np

from leakmeter.core.attacks import Attack
from leakmeter.stats.significance import SIGNIFICANCE_LEVEL
from leakmeter.testing.scenarios import Scenario, create_default_scenarios
from leakmeter.testing.trials import require_clause, run_trial

MAX_CHANCE_Z_SCORE = 3.5
"""An attack that is at chance exceeds this in about 1 of 2,000 checks."""
MIN_CHANCE_P_VALUE = 0.0005
"""The p-value of an attack that is at chance is this low in at most 1 of 2,000 checks."""
MIN_LEAK_Z_SCORE = 5.5


def check_attack(attack: Attack, scenario: Scenario | None = None) -> None:
    """Check that an attack satisfies each clause of the contract.

    - `declares-itself`: It has a docstring, a paper, assumptions, a cost and a stage.
    - `hides-membership`: It reads the true membership only if it declares `cross_fitted`.
    - `repeats`: Two runs with one seed give identical outputs, with 1 and with 2 `jobs`.
    - `finds-leak`: On a planted leak, it is at least 5.5 standard errors above chance. An
      extracted surrogate must also agree with its target on 98% of the inputs. A membership
      attack's p-value must be below 0.01, and so must its set p-value if it declares `whole_set`.
    - `stays-at-chance`: On records that the model never saw, or outputs without a pattern, it is
      within 3.5 standard errors of chance, and those p-values are above 0.0005.
    - `keeps-budget`: It makes at most its `extra_queries` per record, or the run's `budget`.
    - `preserves-inputs`: It modifies neither the records, the model nor the shared signals.

    An exception from a membership or inversion attack propagates, with its traceback.

    Args:
        attack: The result of an `attack` decorator. It need not be installed.
        scenario: The model and records to run on. By default they are synthetic, and are built
            once per process. The language and multimodal ones need the `vision` extra.

    Raises:
        AssertionError: If a clause is broken. The message names it in square brackets.
        InputError: If `scenario` cannot be loaded, or does not meet the attack's `needs`.
        ValueError: If a plug-in family has no `scenario`, or it has too few records.

    Example:
        >>> from leakmeter.attacks import attack
        >>> from leakmeter.testing import check_attack
        >>> @attack("phi", paper="none")
        ... def score_phi(signals):
        ...     '''The log-odds of the true class.'''
        ...     return signals.phi
        >>> check_attack(score_phi)
    """
    missing = [
        name
        for name in ("summary", "paper", "assumes", "cost", "stage")
        if not getattr(attack, name)
    ]
    require_clause(not missing, attack, "declares-itself", f"it has no {', '.join(missing)}")
    for selected_scenario in [scenario] if scenario else create_default_scenarios(attack):
        _check_scenario(attack, selected_scenario)


def _check_scenario(attack: Attack, scenario: Scenario) -> None:
    leak, repeat = (run_trial(attack, scenario, has_leak=True, jobs=jobs) for jobs in (1, 2))
    require_clause(
        np.array_equal(leak.output, repeat.output, equal_nan=True),
        attack,
        "repeats",
        "two runs with one seed gave different outputs",
    )

    threshold = max(leak.min_leak_value, leak.chance_value + MIN_LEAK_Z_SCORE * leak.standard_error)
    if threshold >= 1:
        raise ValueError(f"scenario needs more records: {leak.metric} must reach {threshold:.3f}.")
    require_clause(
        leak.value >= threshold,
        attack,
        "finds-leak",
        f"{leak.metric} is {leak.value:.3f}, expected at least {threshold:.3f}",
    )

    control = run_trial(attack, scenario, has_leak=False, jobs=1)
    require_clause(
        abs(control.value - control.chance_value) <= MAX_CHANCE_Z_SCORE * control.standard_error,
        attack,
        "stays-at-chance",
        f"{control.metric} is {control.value:.3f} without a leak, expected "
        f"{control.chance_value:.3f} with a standard error of {control.standard_error:.3f}",
    )
    for name, p_value in leak.p_values.items():
        require_clause(
            p_value < SIGNIFICANCE_LEVEL,
            attack,
            "finds-leak",
            f"its {name} is {p_value:.2g}, expected below {SIGNIFICANCE_LEVEL}",
        )
        require_clause(
            control.p_values[name] > MIN_CHANCE_P_VALUE,
            attack,
            "stays-at-chance",
            f"its {name} is {control.p_values[name]:.2g} without a leak, "
            f"expected above {MIN_CHANCE_P_VALUE}",
        )
    for trial in (leak, control):
        require_clause(
            trial.query_count <= trial.query_limit,
            attack,
            "keeps-budget",
            f"it made {trial.query_count:,} queries, expected at most {trial.query_limit:,}",
        )
        require_clause(
            not trial.modified_paths,
            attack,
            "preserves-inputs",
            f"it modified {', '.join(trial.modified_paths[:3])}",
        )
