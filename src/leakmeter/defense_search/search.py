"""The search algorithm, and the interface through which it trains and attacks defended models.

Sweep each defense parameter from weakest to strongest until the utility loss exceeds
`max_accuracy_loss`. Run reference-model attacks on the best `MAX_FINALIST_COUNT` configurations.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from leakmeter.core.result import SourceFingerprint, ValidityCheck
from leakmeter.data.audit_dataset import AuditDataset
from leakmeter.defense_search.evaluation import PrivacyUtilityMetrics, TradeoffSplit, UtilityMetrics
from leakmeter.defense_search.result import ExtractionSummary, PrivacyAccounting
from leakmeter.defense_search.sweeps import DefenseConfig, ParameterSweep
from leakmeter.defenses.outputs import LabelsOnly
from leakmeter.errors import summarize_error
from leakmeter.membership.evaluation.slices import SliceAnalysis
from leakmeter.membership.result import DatasetSummary, TargetModelSummary
from leakmeter.runtime.cache import OutputCache
from leakmeter.runtime.context import CachedJobRunner, ExceptionCapturingCall
from leakmeter.runtime.executors import ParallelBackend
from leakmeter.runtime.fingerprint import compute_object_fingerprint

MAX_FINALIST_COUNT = 4


@dataclass(eq=False)
class DefenseTrial:
    """The evaluation of one defense.

    Attributes:
        model: The defended model, or None if the trial came from the cache, which holds no models.
        scores: The membership scores by attack id.
        is_fully_attacked: Whether `scores` include the strongest attacks.
        is_within_limit: Whether the utility loss is within `max_accuracy_loss`.
        note: Why the search did not pursue or recommend the defense.
    """

    defense: DefenseConfig
    model: Any = None
    scores: dict[str, np.ndarray] = field(default_factory=dict)
    utility: UtilityMetrics = field(default_factory=dict)
    is_fully_attacked: bool = False
    is_within_limit: bool = False
    has_failed: bool = False
    note: str | None = None

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the scores and the utility as a cache entry."""
        return {
            **{f"scores.{name}": values for name, values in self.scores.items()},
            **{f"useful.{name}": values for name, values in self.utility.items()},
            "attacked": np.array(self.is_fully_attacked),
        }

    @classmethod
    def from_arrays(cls, defense: DefenseConfig, arrays: dict[str, np.ndarray]) -> DefenseTrial:
        """Return the trial that `to_arrays` stored, without its model."""
        scores, utility = (
            {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}
            for prefix in ("scores.", "useful.")
        )
        return cls(defense, None, scores, utility, bool(arrays["attacked"]))


class DefenseEvaluator(ABC):
    """Trains and attacks the models of one family. Arrays have an entry for each `dataset` record.

    Attributes:
        strata: The class of each record.
        job_runner: Runs the training jobs. Its cache serves only to resume a search.
        baseline_trial: The trial of the original model.
        trained_model_count: The models trained so far, including those that a resumed search loads
            from the cache.
    """

    dataset: AuditDataset
    strata: np.ndarray
    has_distribution_shift: bool
    job_runner: CachedJobRunner
    baseline_trial: DefenseTrial
    trained_model_count: int = 0

    @abstractmethod
    def get_parameter_sweeps(self) -> list[ParameterSweep]:
        """Return the defenses to try."""

    @abstractmethod
    def get_train_function(
        self, defenses: Sequence[DefenseConfig]
    ) -> tuple[Callable[[DefenseConfig], Any], ParallelBackend]:
        """Prepare to train defended models on the members.

        Args:
            defenses: The defenses that will be trained together.

        Returns:
            A picklable function from one of `defenses` to its model, and how it may run in
            parallel.
        """

    @abstractmethod
    def evaluate_model(self, defense: DefenseConfig, model: Any) -> DefenseTrial:
        """Measure utility, and run the attacks that need no reference models with `defense`.

        Args:
            defense: The defense that `model` has.
            model: The trained model.

        Returns:
            A trial with `scores` and `utility`.

        Raises:
            InputError: If `model` cannot be queried.
        """

    @abstractmethod
    def describe_inputs(
        self,
    ) -> tuple[TargetModelSummary, DatasetSummary, dict[str, SourceFingerprint]]:
        """Return the report's summaries of the original model, the data and the input files."""

    @abstractmethod
    def run_validity_checks(self, trial: DefenseTrial) -> list[ValidityCheck]:
        """Return the validity checks of a fully attacked trial."""

    @abstractmethod
    def evaluate_slices(self, trial: DefenseTrial, headline_scores: np.ndarray) -> SliceAnalysis:
        """Measure the leakage of each class and group, on all records.

        Args:
            trial: A fully attacked trial.
            headline_scores: The membership scores of its strongest attack.

        Returns:
            The slices that the verdict and the gate cover.
        """

    def run_next_attack_stage(self, trial: DefenseTrial) -> None:
        """Add to `trial` the next stage of the adaptive attacks, which know the defense.

        An early stage may already rule the defense out. The last sets `trial.is_fully_attacked`,
        and it is the only stage of a post-training defense.
        """
        trial.is_fully_attacked = True

    def needs_model(self, trial: DefenseTrial) -> bool:
        """Return whether the report needs `trial.model` even if it is not recommended."""
        return False

    def audit_differential_privacy(self, trial: DefenseTrial) -> PrivacyAccounting | None:
        """Return the accounted and audited epsilon, or None if the defense is not DP-SGD."""
        return None

    def evaluate_extraction(self, trial: DefenseTrial) -> ExtractionSummary | None:
        """Return the result of model extraction, or None if it was not requested."""
        return None

    def finalize_trial(self, best_trial: DefenseTrial) -> DefenseTrial:
        """Return a trial with the model to recommend, and with the metrics of that very model."""
        if best_trial.model is None:
            return self.retrain_and_evaluate(best_trial.defense)
        return best_trial

    def retrain_and_evaluate(self, defense: DefenseConfig) -> DefenseTrial:
        """Train and evaluate a model again, since the user's training may be nondeterministic."""
        ((_, model),) = self.job_runner.executor.map(
            self.get_train_function([defense])[0], {0: defense}, ParallelBackend.SEQUENTIAL
        )
        return self.evaluate_model(defense, model)

    def screen_defenses(self, defenses: Sequence[DefenseConfig]) -> list[DefenseTrial]:
        """Return a trial for each defense, from the cache or by training in parallel."""
        # `CachedJobRunner.run` caches what a job returns. These jobs return models, which cannot
        # be cached, and which are evaluated in this process and kept in their trials.
        self.trained_model_count += len(defenses)
        caches = [self.get_defense_cache(defense, "trial") for defense in defenses]
        trials = [
            DefenseTrial.from_arrays(defense, arrays)
            if (arrays := cache.load(0))
            else DefenseTrial(defense)
            for defense, cache in zip(defenses, caches, strict=True)
        ]
        jobs = {index: trial.defense for index, trial in enumerate(trials) if not trial.scores}
        train, backend = self.get_train_function(list(jobs.values()))
        for index, model in self.job_runner.executor.map(
            ExceptionCapturingCall(train), jobs, backend
        ):
            with self.catch_trial_errors(trials[index]):
                if isinstance(model, Exception):
                    raise model
                trials[index] = self.evaluate_model(defenses[index], model)
                if not self.needs_model(trials[index]):
                    caches[index].save(0, trials[index].to_arrays())
        return trials

    def get_defense_cache(self, defense: DefenseConfig, namespace: str) -> OutputCache:
        """Return a cache for `defense`. It stores nothing if `defense` has no fingerprint."""
        if self.job_runner.cache.directory and (fingerprint := compute_object_fingerprint(defense)):
            return self.job_runner.cache.with_namespace(f"{fingerprint.digest[:16]}-{namespace}")
        return OutputCache()

    @contextmanager
    def catch_trial_errors(self, trial: DefenseTrial) -> Iterator[None]:
        """Mark `trial` as failed if the block raises, so that the other trials continue.

        The note omits the error's message, which may quote a record.
        """
        try:
            yield
        except OSError, MemoryError:
            raise
        except Exception as error:
            self.job_runner.progress.log_message(
                f"The defense {trial.defense.name} failed ({summarize_error(error)})."
            )
            trial.has_failed, trial.is_within_limit = True, False
            trial.scores = {}
            trial.note = f"it raised {type(error).__name__}."


@dataclass
class DefenseSearch:
    """Selects a defense from the records of `selection_split` only."""

    evaluator: DefenseEvaluator
    selection_split: TradeoffSplit
    max_accuracy_loss: float

    def run(self) -> tuple[list[DefenseTrial], DefenseTrial | None]:
        """Return all trials, and the best one if it reduces leakage significantly."""
        trials_by_sweep = self._run_sweeps()
        strongest_trials = [
            acceptable[-1]
            for sweep_trials in trials_by_sweep
            if (acceptable := [trial for trial in sweep_trials if trial.is_within_limit])
        ]
        self._attack_finalists(sorted(strongest_trials, key=self.compute_leakage))
        trials = [trial for sweep_trials in trials_by_sweep for trial in sweep_trials]
        for trial in trials:
            # LabelsOnly bounds the leakage of every defense that preserves the predicted labels.
            if trial.defense.wrapper is LabelsOnly and trial.scores and not trial.is_fully_attacked:
                with self.evaluator.catch_trial_errors(trial):
                    self.evaluator.run_next_attack_stage(trial)
        eligible = [trial for trial in trials if trial.is_fully_attacked and trial.is_within_limit]
        best_trial = min(eligible, key=self.compute_leakage, default=None)
        is_improvement = best_trial and self.selection_split.is_leakage_reduced(
            self.get_strongest_scores(best_trial),
            self.get_strongest_scores(self.evaluator.baseline_trial),
            len(eligible),
        )
        return trials, best_trial if is_improvement else None

    def compute_leakage(self, trial: DefenseTrial) -> float:
        """Return the leakage score of the strongest attack on `trial`."""
        return self.selection_split.compute_leakage_score(self.get_strongest_scores(trial))

    def get_strongest_scores(self, trial: DefenseTrial) -> np.ndarray:
        """Return the membership scores of the strongest attack on `trial`."""
        return trial.scores[self.selection_split.select_strongest_attack(trial.scores)]

    def compute_metrics(self, trial: DefenseTrial, split: TradeoffSplit) -> PrivacyUtilityMetrics:
        """Return the metrics of `trial` on `split`, for the attack that the search selects."""
        attack_id = self.selection_split.select_strongest_attack(trial.scores)
        return split.compute_metrics(
            attack_id, trial.scores[attack_id], trial.utility, self.evaluator.baseline_trial.utility
        )

    def _run_sweeps(self) -> list[list[DefenseTrial]]:
        """Return each sweep's trials. The sweeps advance in lockstep, to keep the workers busy."""
        # Each of these placeholders is replaced if its defense is tried.
        note = "a weaker setting may already exceed the utility limit."
        sweeps = [
            [DefenseTrial(defense, note=note) for defense in sweep]
            for sweep in self.evaluator.get_parameter_sweeps()
        ]
        with self.evaluator.job_runner.progress.show_bar(
            "Trying defenses", sum(map(len, sweeps))
        ) as advance:
            for step in range(max(map(len, sweeps), default=0)):
                self._run_sweep_step(step, [sweep for sweep in sweeps if step < len(sweep)])
                advance(sum(step < len(sweep) for sweep in sweeps))
        return sweeps

    def _run_sweep_step(self, step: int, sweeps: list[list[DefenseTrial]]) -> None:
        """Try each sweep's defense at index `step`, unless a weaker one costs too much utility."""
        pending_sweeps = [
            sweep
            for sweep in sweeps
            if step == 0
            or sweep[step].defense.is_post_training  # It is cheap, so it is always tried.
            or sweep[step - 1].is_within_limit
            or sweep[step - 1].has_failed
        ]
        trials = self.evaluator.screen_defenses([sweep[step].defense for sweep in pending_sweeps])
        for sweep, trial in zip(pending_sweeps, trials, strict=True):
            sweep[step] = trial
            if not trial.has_failed:
                self._check_utility(trial, weaker_trials=sweep[:step])

    def _check_utility(self, trial: DefenseTrial, weaker_trials: Sequence[DefenseTrial]) -> None:
        """Set `trial.is_within_limit`, and the notes of it and of the trials that it supersedes."""
        find_exceeded_metric = partial(
            self.selection_split.find_exceeded_utility_metric,
            trial.utility,
            self.evaluator.baseline_trial.utility,
            self.max_accuracy_loss,
        )
        if metric := find_exceeded_metric(margin_standard_errors=0):
            trial.note = f"Its {metric} is too poor."
        elif metric := find_exceeded_metric():
            trial.note = f"There are too few non-members to be sure of its {metric}."
        else:
            trial.is_within_limit = True
            for weaker_trial in weaker_trials:
                if weaker_trial.is_within_limit and not weaker_trial.is_fully_attacked:
                    weaker_trial.note = "A stronger setting is within the limit too."

    def _attack_finalists(self, ranked_trials: Sequence[DefenseTrial]) -> None:
        """Run the next attack stage on the least leaky finalist until that one is fully attacked.

        A weaker attack gives a lower bound on leakage, so no other finalist can then be better.
        """
        finalists = ranked_trials[:MAX_FINALIST_COUNT]
        with self.evaluator.job_runner.progress.show_bar(
            "Attacking the best", len(finalists)
        ) as advance:
            while remaining := [trial for trial in finalists if not trial.has_failed]:
                if (best_trial := min(remaining, key=self.compute_leakage)).is_fully_attacked:
                    break
                with self.evaluator.catch_trial_errors(best_trial):
                    self.evaluator.run_next_attack_stage(best_trial)
                advance(1 if best_trial.is_fully_attacked or best_trial.has_failed else 0)
        for trial in ranked_trials:
            if not trial.is_fully_attacked and not trial.has_failed:
                trial.note = "Other defenses leak less."
