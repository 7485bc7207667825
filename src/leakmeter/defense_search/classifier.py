"""The defense evaluator for classifiers and regressors, which attacks in stages."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from leakmeter.core.attacks import Need
from leakmeter.core.config import LanguageModelOptions, list_option_names
from leakmeter.core.gate import list_measured_fprs
from leakmeter.core.result import SourceFingerprint, ValidityCheck, merge_validity_checks
from leakmeter.core.runner import create_attack_runner
from leakmeter.data.dataset import select_rows
from leakmeter.defense_search.classifier_training import (
    CachingTrainer,
    DefendedTrainingJob,
    build_defended_trainer,
    wrap_with_defense,
)
from leakmeter.defense_search.result import ExtractionSummary, PrivacyAccounting
from leakmeter.defense_search.search import DefenseEvaluator, DefenseTrial
from leakmeter.defense_search.sweeps import (
    NO_DEFENSE,
    DefenseConfig,
    ParameterSweep,
    build_output_sweeps,
    build_training_sweeps,
    supports_dp_sgd,
)
from leakmeter.defenses.private import PrivateClassifier, estimate_empirical_epsilon
from leakmeter.defenses.training import find_unique_row_indices
from leakmeter.errors import InputError
from leakmeter.membership.classifier.family import ClassifierFamily
from leakmeter.membership.classifier.inputs import (
    build_classifier_signals,
    build_training_job,
    load_classifier_audit_inputs,
    query_dataset_predictions,
    requires_sequential_training,
)
from leakmeter.membership.classifier.model_fit import describe_classifier
from leakmeter.membership.classifier.references import select_parallel_backend
from leakmeter.membership.classifier.signals import Signals
from leakmeter.membership.classifier.validity import measure_reference_similarity
from leakmeter.membership.conclusions import collect_check_parts, select_strongest_attacks
from leakmeter.membership.config import AuditConfig
from leakmeter.membership.evaluation.slices import SliceAnalysis, SliceEvaluator
from leakmeter.membership.family import MembershipRunner, get_shared_capabilities
from leakmeter.membership.pipeline import run_attacks, summarize_dataset
from leakmeter.membership.result import DatasetSummary, TargetModelSummary
from leakmeter.model_extraction.pipeline import extract
from leakmeter.models.base import CountingTarget
from leakmeter.models.classifier.estimator import (
    EstimatorTarget,
    get_final_estimator,
    get_training_row_count,
)
from leakmeter.models.classifier.trainers import ClassifierTrainer, CloneTrainer
from leakmeter.models.config import ModelConfig
from leakmeter.models.registry import load_model
from leakmeter.models.training import (
    ReferenceModelOutputs,
    ReferenceTrainingResult,
    configure_training_environment,
    get_threads_per_model,
    train_reference_models,
)
from leakmeter.runtime import extras
from leakmeter.runtime.context import CachedJobRunner, ProgressReporter, RunContext
from leakmeter.runtime.executors import ParallelBackend

FULL_EVALUATION_ATTACK_IDS = ("learned", "lira", "rmia", "loss", "label-only")
SCREENING_ATTACK_IDS = ("lira", "rmia")
SCREENING_REFERENCE_COUNT = 2
MODEL_INDEPENDENT_SIGNAL_NAMES = ("encoded", "nearest", "leaf_neighbors", "linear_smoother")
MIN_LOG_PROBABILITY = np.log(1e-4)
"""The floor of a record's log-probability in the log-loss."""


class ClassifierDefenseEvaluator(DefenseEvaluator):
    """Sweeps the estimator's own parameters, or the user's `sweeps` if there is a `train`."""

    def __init__(
        self, sweeps: list[ParameterSweep], config: AuditConfig, context: RunContext
    ) -> None:
        config.reject_options(list_option_names(LanguageModelOptions), "language models")
        self._user_sweeps, self._config, self._context = sweeps, config, context
        self._inputs = inputs = load_classifier_audit_inputs(config, context)
        self.dataset = inputs.dataset
        if not inputs.can_train:
            raise InputError(
                "A defense is tested by training the model again. Pass --train module:function, "
                "and with --try the settings that it takes.",
                code="model-not-trainable",
            )
        self._baseline_trainer = CachingTrainer(inputs.trainer)
        self._reference_results: dict[tuple[str, int], ReferenceTrainingResult] = {}
        self._family = ClassifierFamily(config, context, self.dataset, inputs)
        self._baseline_signals = signals = self._family.signals

        # Defended models train on the members in the user's order.
        rows = np.flatnonzero(self.dataset.is_member)
        rows = rows[np.argsort(self.dataset.source_indices[rows])]
        self._member_features = features = select_rows(self.dataset.records.features, rows)
        self._member_labels = labels = self.dataset.records.labels[rows]
        if inputs.user_trainer is None:
            features = EstimatorTarget(inputs.model).restore_unused_columns(features)
        self._training_job = DefendedTrainingJob(
            inputs.trainer, features, labels, config.seed, get_threads_per_model(config.references)
        )
        self.job_runner = signals.create_job_runner(self._family.reference_caches[0])
        for shared_object in (features, labels, self._baseline_trainer.models_by_seed):
            self.job_runner.executor.share_object(shared_object)

        self._screening_signals: dict[DefenseTrial, Signals] = {}
        self._attack_runs: dict[DefenseTrial, tuple[Signals, MembershipRunner]] = {}
        self._attach_references(signals, NO_DEFENSE, config.references)
        self._shift = self._family.detect_distribution_shift()
        self.has_distribution_shift = self._shift.is_significant
        self.strata = signals.task.strata
        self._family.reference_similarity = measure_reference_similarity(
            inputs, signals, config, is_shifted=self.has_distribution_shift
        )
        self.baseline_trial = self.evaluate_model(NO_DEFENSE, inputs.model)
        self._run_full_attacks(self.baseline_trial)

    def get_parameter_sweeps(self) -> list[ParameterSweep]:
        sweeps = self._user_sweeps
        if isinstance(trainer := self._inputs.trainer, CloneTrainer):
            row_count = len(self._member_labels)
            unique_rows = find_unique_row_indices(self._member_features, self._member_labels)
            sweeps = build_training_sweeps(
                trainer.unfitted_estimator, row_count, has_duplicates=len(unique_rows) < row_count
            )
        return sweeps + build_output_sweeps(
            self._inputs.model,
            self._baseline_signals.task.model_class_count,
            for_extraction=self._config.budget is not None,
        )

    def get_train_function(
        self, defenses: Sequence[DefenseConfig]
    ) -> tuple[Callable[[DefenseConfig], Any], ParallelBackend]:
        trainers = []
        for defense in defenses:
            with suppress(Exception):  # Training raises the same error, which is reported then.
                trainers.append(build_defended_trainer(self._inputs.trainer, defense))
        backend = select_parallel_backend(trainers, self.dataset.records.features)
        if backend is not ParallelBackend.THREADS:
            backend = ParallelBackend.SEQUENTIAL  # Not every model can be pickled by a subprocess.
        return self._training_job.run, backend

    def screen_defenses(self, defenses: Sequence[DefenseConfig]) -> list[DefenseTrial]:
        training_defenses = [defense for defense in defenses if not defense.is_post_training]
        with configure_training_environment(self._training_job.thread_count):
            trials = iter(super().screen_defenses(training_defenses))
            return [
                self._screen_post_training_defense(defense)
                if defense.is_post_training
                else next(trials)
                for defense in defenses
            ]

    def evaluate_model(self, defense: DefenseConfig, model: Any) -> DefenseTrial:
        signals = self._build_signals(model)
        outputs = signals.task.compute_signals(signals.predictions)
        if signals.task.classes is None:
            residuals = signals.task.compute_residuals(signals.predictions)
            utility = {"mean absolute error": np.abs(residuals).mean(axis=1)}
        else:
            utility = {"accuracy": outputs["correct"]}
            if self._baseline_signals.task.output_kind in ("probabilities", "logits"):
                # A model that gives only labels gets probability 1 if correct, else the minimum.
                log_p = outputs.get("log_p", np.where(outputs["correct"], 0, MIN_LOG_PROBABILITY))
                utility["log-loss"] = -log_p.clip(MIN_LOG_PROBABILITY)
        # Calibration removes what the original's reference models predict: a record's difficulty.
        assert self._baseline_signals.references is not None
        mean_out_phi = self._baseline_signals.references.outside.mean(axis=0)
        phi = calibrated_phi = outputs["phi"].clip(-50, 50)
        if np.ptp(mean_out_phi):
            calibrated_phi = phi - np.polyval(np.polyfit(mean_out_phi, phi, 1), mean_out_phi)
        return DefenseTrial(
            defense, model, {"loss": phi, "calibrated loss": calibrated_phi}, utility
        )

    def run_next_attack_stage(self, trial: DefenseTrial) -> None:
        """Attack with one pair of reference models first, if the defense needs its own."""
        if trial.defense.is_post_training or trial in self._screening_signals:
            self._run_full_attacks(trial)
            return
        self._screening_signals[trial] = signals = self._build_trial_signals(trial)
        with suppress(Exception):  # The full attack gets the same error, but can drop a pair.
            self._run_attacks(trial, signals, SCREENING_REFERENCE_COUNT, SCREENING_ATTACK_IDS)

    def needs_model(self, trial: DefenseTrial) -> bool:
        return isinstance(get_final_estimator(trial.model), PrivateClassifier)

    def finalize_trial(self, best_trial: DefenseTrial) -> DefenseTrial:
        """Refit a randomized defense without a seed, since knowing the seed reveals the noise."""
        if not (defense := best_trial.defense).is_randomized:
            return best_trial
        if defense.is_post_training:
            model = wrap_with_defense(self._inputs.model, defense, None)
        else:
            model = replace(self._training_job, seed=None).run(defense)
            self.trained_model_count += 1
        self._run_full_attacks(trial := self.evaluate_model(defense, model))
        return trial

    def run_validity_checks(self, trial: DefenseTrial) -> list[ValidityCheck]:
        # A defended model has the original's training set, so `reference_similarity` carries over.
        family = copy(self._family)
        family.signals, runner = self._attack_runs[trial]
        family.audit_inputs = replace(
            self._inputs,
            model=trial.model,
            target=self._load_target(trial.model),
            predictions=family.signals.predictions,
        )
        return merge_validity_checks(collect_check_parts(family, runner))

    def evaluate_slices(self, trial: DefenseTrial, headline_scores: np.ndarray) -> SliceAnalysis:
        # A search has no `weak-controls` doubt, so a slice that a control explained would pass.
        return SliceEvaluator(
            select_strongest_attacks(
                FULL_EVALUATION_ATTACK_IDS, self._attack_runs[trial][1].outputs
            ),
            headline_scores,
            self._shift,
            list_measured_fprs(self._config.fail_above),
            needs_controls=self.has_distribution_shift,
        ).evaluate_slices(self._family.get_slice_columns())

    def audit_differential_privacy(self, trial: DefenseTrial) -> PrivacyAccounting | None:
        if not isinstance(estimator := get_final_estimator(trial.model), PrivateClassifier):
            return None
        features = self._member_features
        if isinstance(trial.model, Pipeline):
            features = trial.model[:-1].transform(
                EstimatorTarget(trial.model).restore_unused_columns(features)
            )
        self.trained_model_count += 2  # One run with canaries, and one without.
        return PrivacyAccounting(
            accounted=estimator.epsilon_,
            audited=estimate_empirical_epsilon(
                estimator, features, self._member_labels, self._config.seed
            ),
            delta=estimator.delta,
        )

    def evaluate_extraction(self, trial: DefenseTrial) -> ExtractionSummary | None:
        if (budget := self._config.budget) is None:
            return None
        sample = select_rows(self.dataset.records.features, self.dataset.is_non_member)
        result = extract(trial.model, sample, budget, seed=self._config.seed, quiet=True).result
        return ExtractionSummary(
            finding=result.finding,
            doubt=None if result.verdict == "leak" else result.unreliability_reason,
            agreement=result.fidelity.min_agreement if result.fidelity else None,
            queries=result.curve[-1].queries if result.curve else result.spending.queries,
            costs=result.costs,
        )

    def describe_inputs(
        self,
    ) -> tuple[TargetModelSummary, DatasetSummary, dict[str, SourceFingerprint]]:
        inputs = self._inputs
        data_summary = summarize_dataset(self.dataset, inputs.input_summary)
        training_row_count = get_training_row_count(inputs.model)
        if training_row_count not in (None, len(self._member_labels)):
            data_summary.notices.append(
                f"The model learned from {training_row_count:,} records, "
                f"the defended ones from {len(self._member_labels):,}."
            )
        if supports_dp_sgd(inputs.model) and extras.find_missing_packages("private"):
            command = extras.build_install_command("private", portable=True)
            data_summary.notices.append(f"DP-SGD was not tried. To include it, run: {command}")
        return (
            describe_classifier(inputs, self._baseline_signals),
            data_summary,
            inputs.input_summary.sources,
        )

    def _screen_post_training_defense(self, defense: DefenseConfig) -> DefenseTrial:
        with self.catch_trial_errors(failed_trial := DefenseTrial(defense)):
            return self.evaluate_model(
                defense, wrap_with_defense(self._inputs.model, defense, self._config.seed)
            )
        return failed_trial

    def _load_target(self, model: Any) -> CountingTarget:
        return CountingTarget(load_model(model, ModelConfig(self._config.device)).target)

    def _build_signals(self, model: Any) -> Signals:
        """Return the signals of `model`, reusing those that depend only on the records."""
        if model is self._inputs.model:
            return self._baseline_signals
        target = self._load_target(model)
        inputs = replace(
            self._inputs,
            target=target,
            predictions=query_dataset_predictions(target, self.dataset, "The defended model"),
        )
        signals = build_classifier_signals(inputs, self._config, self._context.without_output())
        # Copy the cached properties that the baseline has already computed.
        vars(signals).update(
            (name, value)
            for name, value in vars(self._baseline_signals).items()
            if name in MODEL_INDEPENDENT_SIGNAL_NAMES
        )
        return signals

    def _build_trial_signals(self, trial: DefenseTrial) -> Signals:
        """Return the signals of `trial.model`, which is retrained if the trial was cached."""
        if trial.model is None:
            fresh = self.retrain_and_evaluate(trial.defense)
            trial.model, trial.scores, trial.utility = fresh.model, fresh.scores, fresh.utility
        return self._build_signals(trial.model)

    def _attach_references(
        self, signals: Signals, defense: DefenseConfig, model_count: int
    ) -> None:
        """Set `signals.references` to the outputs of `model_count` models with `defense`.

        Each model is trained only once: the pair that was trained for screening is reused.
        """
        results = self._reference_results
        if (key := (defense.name, model_count)) not in results:
            trainer, backend = self._select_reference_trainer(defense)
            cache = self.get_defense_cache(defense, f"{self._config.references}-references")
            screening_result = results.get((defense.name, SCREENING_REFERENCE_COUNT))
            precomputed_outputs = screening_result.outputs if screening_result else []
            results[key] = train_reference_models(
                build_training_job(self._inputs, signals, trainer, self._config, backend),
                signals.create_train_masks(model_count),
                self._config.seed,
                CachedJobRunner(self.job_runner.executor, cache, ProgressReporter(quiet=True)),
                precomputed_outputs=precomputed_outputs,
            )
            if not defense.is_post_training:  # Wrapping a model does not count as training.
                self.trained_model_count += model_count - len(precomputed_outputs)
        signals.references = ReferenceModelOutputs.from_model_outputs(
            results[key].train_masks, results[key].outputs, signals.phi_limit
        )

    def _select_reference_trainer(
        self, defense: DefenseConfig
    ) -> tuple[ClassifierTrainer, ParallelBackend | None]:
        """Return the trainer for `defense`, and its backend if it cannot run in parallel."""
        if defense is NO_DEFENSE or defense.is_post_training:
            trainer: ClassifierTrainer = replace(
                self._baseline_trainer, defense=defense if defense.wrapper else None
            )
            # The models must stay in this process to be reused, so threads are the only option.
            is_sequential = not self._inputs.trainer.is_thread_safe
        else:
            trainer = build_defended_trainer(self._inputs.trainer, defense)
            is_sequential = requires_sequential_training(self._inputs, self._config)
        return trainer, ParallelBackend.SEQUENTIAL if is_sequential else None

    def _run_full_attacks(self, trial: DefenseTrial) -> None:
        """Add the scores of all adaptive attacks, with all reference models, to `trial`."""
        if (signals := self._screening_signals.pop(trial, None)) is None:
            signals = self._build_trial_signals(trial)
        self._run_attacks(trial, signals, self._config.references, FULL_EVALUATION_ATTACK_IDS)
        trial.is_fully_attacked = True

    def _run_attacks(
        self, trial: DefenseTrial, signals: Signals, model_count: int, attack_ids: Sequence[str]
    ) -> None:
        """Add the scores of `attack_ids` to `trial`. Raise RuntimeError if any of them fails."""
        self._attach_references(signals, trial.defense, model_count)
        runner = create_attack_runner("classifier", None, ProgressReporter(quiet=True))
        runner.attacks = {attack_id: runner.attacks[attack_id] for attack_id in attack_ids}
        runner.skip_unmet_requirements(
            get_shared_capabilities(self.dataset, self._config)
            | self._family.get_capabilities()
            | {Need.SCORES: signals.task.output_kind != "labels"}
        )
        signals.progress = replace(signals.progress, quiet=True)
        run_attacks(runner, signals)
        if runner.failure_messages:
            raise RuntimeError("; ".join(runner.failure_messages.values()))
        trial.scores |= {attack_id: output.values for attack_id, output in runner.outputs.items()}
        self._attack_runs[trial] = signals, runner
