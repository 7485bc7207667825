"""The defense evaluator for language models, which fine-tunes and audits each setting."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from leakmeter.core.attacks import load_attack_catalog
from leakmeter.core.result import SourceFingerprint, ValidityCheck
from leakmeter.core.runner import create_attack_runner
from leakmeter.defense_search.search import DefenseEvaluator, DefenseTrial
from leakmeter.defense_search.sweeps import NO_DEFENSE, DefenseConfig, ParameterSweep
from leakmeter.errors import InputError
from leakmeter.membership.config import AuditConfig
from leakmeter.membership.evaluation.slices import SliceAnalysis, SliceResult
from leakmeter.membership.inputs import resolve_train_function
from leakmeter.membership.language.family import LanguageFamily
from leakmeter.membership.language.inputs import LanguageAuditInputs
from leakmeter.membership.pipeline import run_audit
from leakmeter.membership.result import DatasetSummary, MembershipResult, TargetModelSummary
from leakmeter.models.config import ModelConfig
from leakmeter.models.language.loading import load_language_model
from leakmeter.runtime.cache import OutputCache
from leakmeter.runtime.context import ProgressReporter, RunContext
from leakmeter.runtime.executors import ParallelBackend
from leakmeter.runtime.fingerprint import compute_object_fingerprint


class LanguageDefenseEvaluator(DefenseEvaluator):
    """Runs the full audit on every defended model, since that audit trains no further models."""

    def __init__(
        self, sweeps: list[ParameterSweep], config: AuditConfig, context: RunContext
    ) -> None:
        if config.train is None or not sweeps:
            raise InputError(
                "For a language model, pass --train module:function, and with --try the settings "
                "that train(texts, seed, ...) takes.",
                code="missing-train-settings",
            )
        config.reject_options(["budget"], "classifiers")
        train = resolve_train_function(config)
        self._sweeps = sweeps
        self._context = replace(context, progress=ProgressReporter(quiet=True))
        inputs = LanguageAuditInputs.load(replace(config, train=None), self._context)
        if inputs.reference is None:
            raise InputError(
                "Pass the model that it was fine-tuned from as --reference.",
                code="missing-reference-model",
            )
        self._config = replace(inputs.config, reference=inputs.reference)
        self._audit_results: dict[DefenseTrial, MembershipResult] = {}
        self.dataset = inputs.dataset
        self.strata = np.zeros(len(self.dataset), dtype=int)
        self.baseline_trial = self._audit_model(NO_DEFENSE, config.model, inputs)
        baseline = self._audit_results[self.baseline_trial]
        self.has_distribution_shift = baseline.controls.shifted

        texts = [text.to_entry() for text in inputs.corpus.splits["members"].features]
        context.executor.share_object(texts)
        self._train = partial(
            _fine_tune_model, train, texts, config.seed, context.executor.is_remote
        )
        cache = OutputCache()
        if context.output_directory and (fingerprint := compute_object_fingerprint(train)):
            cache_key = repr(
                [fingerprint.digest, baseline.provenance.inputs, config.seed, config.unit]
            )
            cache = inputs.shard_runner.job_runner.cache.with_namespace(
                hashlib.sha256(cache_key.encode()).hexdigest()[:32]
            )
        self.job_runner = replace(
            inputs.shard_runner.job_runner, cache=cache, progress=context.progress
        )

    def get_parameter_sweeps(self) -> list[ParameterSweep]:
        return self._sweeps

    def get_train_function(
        self, defenses: Sequence[DefenseConfig]
    ) -> tuple[Callable[[DefenseConfig], Any], ParallelBackend]:
        return self._train, ParallelBackend.SEQUENTIAL

    def evaluate_model(self, defense: DefenseConfig, model: Any) -> DefenseTrial:
        with self.job_runner.executor.open_sharing_scope():
            inputs = LanguageAuditInputs.load(replace(self._config, model=model), self._context)
            return self._audit_model(defense, model, inputs)

    def run_validity_checks(self, trial: DefenseTrial) -> list[ValidityCheck]:
        return self._audit_results[trial].checks

    def evaluate_slices(self, trial: DefenseTrial, headline_scores: np.ndarray) -> SliceAnalysis:
        """Add a slice of all records, so that the gate covers `learned`, which trials omit."""
        result = self._audit_results[trial]
        assert result.headline.figures is not None
        all_records = SliceResult(
            by="all",
            name="records",
            members=result.data.members,
            non_members=result.data.non_members,
            attack="headline",
            figures=result.headline.figures.model_copy(update={"curve": []}),
            p_value=min(attack.p_value or 0 for attack in result.get_attacks_by_status("ran")),
        )
        return result.slices.model_copy(update={"results": [*result.slices.results, all_records]})

    def describe_inputs(
        self,
    ) -> tuple[TargetModelSummary, DatasetSummary, dict[str, SourceFingerprint]]:
        result = self._audit_results[self.baseline_trial]
        return result.model, result.data, result.provenance.inputs

    def _audit_model(
        self, defense: DefenseConfig, model: Any, inputs: LanguageAuditInputs
    ) -> DefenseTrial:
        """Audit `model`, which `inputs` has loaded, and keep the result for the checks."""
        family = LanguageFamily(self._config, self._context, inputs.dataset, inputs)
        report = run_audit(family, create_attack_runner(family.name, None, self._context.progress))
        record_keys = list(zip(self.dataset.is_member, self.dataset.source_indices, strict=True))
        table = report.scores.set_index(["member", "row"]).loc[record_keys]
        # A cross-fitted score would leak membership between the selection and test splits.
        catalog = load_attack_catalog("language")
        scores = {
            name: table[name].to_numpy()
            for name in table
            if name in catalog and not catalog[name].cross_fitted
        }
        # The score is the negative loss, unless the audit found it inverted and negated it.
        is_inverted = any(
            attack.inverted for attack in report.result.attacks if attack.id == "loss"
        )
        utility = {"loss a token": scores["loss"] if is_inverted else -scores["loss"]}
        trial = DefenseTrial(defense, model, scores, utility, is_fully_attacked=True)
        self._audit_results[trial] = report.result
        return trial


def _fine_tune_model(
    train: Callable[..., Any], texts: list[Any], seed: int, is_remote: bool, defense: DefenseConfig
) -> Any:
    """Call the user's `train` with the settings of `defense`, possibly on a remote worker."""
    model = train(texts, seed, **defense.settings)
    if is_remote and isinstance(model, str | os.PathLike):  # The client cannot read this path.
        loaded_model: Any = load_language_model(model, ModelConfig("cpu"))
        return loaded_model.network.module, loaded_model.tokenizer
    return model
