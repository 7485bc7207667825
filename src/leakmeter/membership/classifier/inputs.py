"""The inputs of a classifier audit: the model, the records, their signals and reference models."""

import hashlib
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from leakmeter.core.command import build_model_config
from leakmeter.core.result import SourceFingerprint
from leakmeter.data.audit_dataset import (
    IDENTICAL_SPLITS_MESSAGE,
    SPLIT_ROLES,
    AuditDataset,
    build_audit_dataset,
    validate_split_roles,
)
from leakmeter.data.dataset import DatasetSplit, TabularDataset, concatenate_and_reorder
from leakmeter.data.files import TABLE_SUFFIXES
from leakmeter.data.tables.predictions import separate_predictions, split_by_membership
from leakmeter.errors import InputError, format_name_list, summarize_error, wrap_errors
from leakmeter.membership.classifier.parse_selection import load_dataset_splits
from leakmeter.membership.classifier.references import create_classifier_training_job
from leakmeter.membership.classifier.signals import Signals
from leakmeter.membership.config import AuditConfig
from leakmeter.membership.inputs import (
    InputSummary,
    build_data_config,
    build_split_sources,
    get_record_sources,
    list_unused_columns,
    resolve_train_function,
)
from leakmeter.membership.signals import MembershipLabels
from leakmeter.models.base import (
    CountingTarget,
    Predictions,
    Target,
    hash_predictions,
    select_target_output,
)
from leakmeter.models.classifier.cached_target import CachedTarget, wrap_with_prediction_cache
from leakmeter.models.classifier.task import PredictionTask, infer_task
from leakmeter.models.classifier.trainers import (
    ClassifierTrainer,
    CloneTrainer,
    FunctionTrainer,
    is_cloneable_estimator,
)
from leakmeter.models.registry import load_model
from leakmeter.models.serving.endpoint import PredictionEndpoint
from leakmeter.models.sources import is_url, resolve_model_path
from leakmeter.models.training import (
    ReferenceModelOutputs,
    ReferenceTrainingJob,
    get_threads_per_model,
    train_reference_models,
)
from leakmeter.runtime.cache import OutputCache
from leakmeter.runtime.context import RunContext
from leakmeter.runtime.executors import ParallelBackend
from leakmeter.runtime.fingerprint import compute_object_fingerprint
from leakmeter.runtime.storage import hash_file


@dataclass(frozen=True)
class ClassifierAuditInputs:
    """The loaded model and records, with the model's predictions for every record.

    Attributes:
        model: The user's model object. It and `target` are None for saved predictions.
        user_trainer: The user's `train`, if given.
    """

    model: Any
    description: str
    target: CountingTarget | None
    user_trainer: ClassifierTrainer | None
    dataset: AuditDataset[TabularDataset]
    predictions: Predictions
    input_summary: InputSummary

    @property
    def can_train(self) -> bool:
        """Whether reference models can be trained."""
        return self.user_trainer is not None or is_cloneable_estimator(self.model)

    @cached_property
    def trainer(self) -> ClassifierTrainer:
        """The user's trainer, or else one that clones the estimator."""
        return self.user_trainer or CloneTrainer(self.model)

    def infer_task(self) -> PredictionTask:
        """Return the task that `predictions`, the labels and the model's schema imply."""
        is_regression = self.target.schema.is_regression if self.target else None
        return infer_task(
            self.predictions, self.dataset.records.labels, self.dataset.is_member, is_regression
        )


def load_classifier_audit_inputs(config: AuditConfig, context: RunContext) -> ClassifierAuditInputs:
    """Load and validate the model and the records, and query the model once for every record.

    Raises:
        InputError: If the model or the records cannot be used, or the options conflict.
    """
    path = None if is_url(config.model) else resolve_model_path(config.model)
    model, record_sources = _resolve_sources(config, path)
    model, target, endpoint = _load_target(model, config, context)
    user_trainer = _create_user_trainer(model, record_sources, config)
    splits = _load_splits(record_sources, target, endpoint, config)
    split_sources = build_split_sources(splits)
    digests = [split_sources[role].sha256 for role in SPLIT_ROLES[:2] if role in split_sources]
    if len(set(digests)) < len(digests):
        raise InputError(IDENTICAL_SPLITS_MESSAGE, code="identical-splits")

    if target:
        dataset = build_audit_dataset(splits, config.seed, TabularDataset.from_splits)
        predictions = query_dataset_predictions(target, dataset, "The model")
        description = target.description
    else:
        splits, columns = separate_predictions(splits)
        dataset = build_audit_dataset(splits, config.seed, TabularDataset.from_splits)
        predictions = Predictions(
            _gather_saved_predictions(splits, dataset),
            "logits" if columns.is_logits else None,
            columns.classes,
        )
        description = "saved predictions"
        if columns.names:
            description += f" in {format_name_list(columns.names, 3)}"

    model_source = SourceFingerprint(
        name=path.name if path else "its answers to the records",
        sha256=hash_file(path) if path else hash_predictions(predictions),
    )
    input_summary = InputSummary(
        sources={"model": model_source, **split_sources},
        warnings=[
            *(model.notes if isinstance(model, PredictionEndpoint | CachedTarget) else ()),
            *(warning for split in splits.values() for warning in split.warnings),
        ],
        ignored_columns=list_unused_columns(splits),
        has_features=dataset.records.features.shape[1:] != (0,),
        mismatches=[mismatch for split in splits.values() for mismatch in split.mismatches],
    )
    return ClassifierAuditInputs(
        model, description, target, user_trainer, dataset, predictions, input_summary
    )


def query_dataset_predictions(target: Target, dataset: AuditDataset, name: str) -> Predictions:
    """Return the predictions of `target` for every record of `dataset`.

    Raises:
        InputError: If `target` raises. The message starts with `name`.
    """
    with wrap_errors(
        f"{name} cannot make predictions for these records",
        "Check that it is fitted, and that the records have the format that it was trained on.",
        code="prediction-failed",
        redact=True,
    ):
        select_target_output(target, dataset.records.features, dataset.records.labels)
        return target.answer(dataset.records.features)


def build_classifier_signals(
    inputs: ClassifierAuditInputs, config: AuditConfig, context: RunContext
) -> Signals:
    """Return the signals of `inputs` and of --reference. No reference model is trained yet."""
    dataset = inputs.dataset
    is_member = dataset.is_member
    signals = Signals(
        task=inputs.infer_task(),
        predictions=inputs.predictions,
        target=inputs.target,
        features=dataset.records.features if inputs.input_summary.has_features else None,
        units=dataset.units,
        known=MembershipLabels.from_dataset(dataset, config.seed),
        member_fraction=is_member[dataset.has_known_membership].mean() if is_member.any() else None,
        seed=config.seed,
        executor=context.executor,
        progress=context.progress,
        cache=_open_audit_cache(inputs, context),
    )
    if config.reference is not None:
        model_config = build_model_config(config, context)
        if is_url(config.reference):
            reference: Target = PredictionEndpoint(config.reference, model_config)
        else:
            reference = load_model(config.reference, model_config).target
        signals.external_reference_outputs = signals.task.compute_signals(
            query_dataset_predictions(reference, dataset, "The --reference model")
        )
    return signals


def create_reference_caches(
    inputs: ClassifierAuditInputs, cache: OutputCache
) -> tuple[OutputCache, OutputCache]:
    """Return the cache of the reference models, and the cache to clear when the run ends.

    The user's code may read files that no fingerprint covers, so the models that it trains are
    cached only to resume an interrupted run.
    """
    fingerprint = None
    if cache.directory and inputs.can_train:
        with suppress(Exception):  # A model that cannot be cloned is reported when it is trained.
            fingerprint = compute_object_fingerprint(inputs.trainer)
    if fingerprint is None:
        return OutputCache(), OutputCache()
    is_persistent = fingerprint.is_complete and not inputs.user_trainer
    return cache.with_namespace(fingerprint.digest[:32]), OutputCache() if is_persistent else cache


def build_reference_outputs(
    inputs: ClassifierAuditInputs, signals: Signals, cache: OutputCache, config: AuditConfig
) -> ReferenceModelOutputs:
    """Train the reference models, or load them from `cache`. Warn in `inputs` if some fail.

    Raises:
        InputError: If the user's `train` function fails. Errors of a clone are not wrapped.
    """
    backend = ParallelBackend.SEQUENTIAL if requires_sequential_training(inputs, config) else None
    error_context = wrap_errors(
        "The train function failed",
        "It is called as train(X, y, seed).",
        code="train-function-failed",
        redact=True,
    )
    with error_context if inputs.user_trainer else nullcontext():
        result = train_reference_models(
            build_training_job(inputs, signals, inputs.trainer, config, backend),
            signals.create_train_masks(config.references),
            config.seed,
            signals.create_job_runner(cache),
        )
    if error := result.first_error:
        signals.progress.log_message(
            f"A reference model failed to train ({summarize_error(error)})."
        )
        inputs.input_summary.warnings.append(
            f"Only {len(result.train_masks)} of {config.references} reference models were used, "
            f"since training raised {type(error).__name__}. This weakens the attacks slightly."
        )
    return ReferenceModelOutputs.from_model_outputs(
        result.train_masks, result.outputs, signals.phi_limit
    )


def build_training_job(
    inputs: ClassifierAuditInputs,
    signals: Signals,
    trainer: ClassifierTrainer,
    config: AuditConfig,
    backend: ParallelBackend | None = None,
) -> ReferenceTrainingJob[TabularDataset, Target]:
    """Return the job that runs `trainer` on subsets of the audited records."""
    return create_classifier_training_job(
        trainer,
        inputs.dataset.records,
        signals.task,
        config.seed,
        get_threads_per_model(config.references),
        backend,
    )


def requires_sequential_training(inputs: ClassifierAuditInputs, config: AuditConfig) -> bool:
    """Return whether models would compete for an accelerator's memory, unless --jobs is set."""
    get_parameters = getattr(inputs.model, "parameters", None)
    parameters = get_parameters() if callable(get_parameters) else ()
    devices = {str(getattr(parameter, "device", "cpu")) for parameter in parameters}
    return not config.jobs and {config.device or "cpu", *devices} != {"cpu"}


def _resolve_sources(config: AuditConfig, path: Path | None) -> tuple[Any, dict[str, Any]]:
    """Return the model's source, which is None for saved predictions, and the records' by role."""
    model = config.model
    record_sources = get_record_sources(config)
    is_table = path is not None and path.suffix.lower() in TABLE_SUFFIXES and config.members is None
    if is_table or isinstance(model, pd.DataFrame):
        if config.members is not None or config.non_members is not None:
            raise InputError(
                "A table of predictions holds both sets, so omit --members and --non-members.",
                code="splits-with-prediction-table",
            )
        record_sources = {
            **split_by_membership(path or model, encoding=config.encoding),
            **record_sources,
        }
        model = None
    validate_split_roles(record_sources)
    if model is None and (config.train or config.reference is not None):
        raise InputError(
            "--train and --reference need the model itself, not saved predictions.",
            code="option-requires-model",
        )
    return model, record_sources


def _load_target(
    source: Any, config: AuditConfig, context: RunContext
) -> tuple[Any, CountingTarget | None, PredictionEndpoint | None]:
    """Return the model object, its target and, for a URL, the endpoint without its cache."""
    model_config = build_model_config(config, context)
    if source is None:
        return None, None, None
    endpoint = PredictionEndpoint(source, model_config) if is_url(source) else None
    if endpoint:
        source = wrap_with_prediction_cache(endpoint, source, model_config, context)
    loaded = load_model(source, model_config)
    return loaded.model, CountingTarget(loaded.target), endpoint


def _load_splits(
    record_sources: dict[str, Any],
    target: CountingTarget | None,
    endpoint: PredictionEndpoint | None,
    config: AuditConfig,
) -> dict[str, DatasetSplit]:
    """Read the records. Queries that select the parse options are counted in `target`."""
    # Those queries bypass the prediction cache, whose keys do not cover column names.
    trial_target = CountingTarget(endpoint) if endpoint else target
    splits = load_dataset_splits(
        record_sources, trial_target, build_data_config(config), is_remote=endpoint is not None
    )
    if target and trial_target:
        target.query_count = trial_target.query_count
    return splits


def _create_user_trainer(
    model: Any, record_sources: dict[str, Any], config: AuditConfig
) -> ClassifierTrainer | None:
    """Wrap --train, if given. It receives tensors if the user gave the features as a tensor."""
    if config.train is None:
        return None
    source = next(iter(record_sources.values()))
    uses_tensors = isinstance(source, tuple | list) and any(
        hasattr(features, "detach") for features in source[:1]
    )
    return FunctionTrainer(resolve_train_function(config), id(model), uses_tensors, config.device)


def _gather_saved_predictions(splits: dict[str, DatasetSplit], dataset: AuditDataset) -> np.ndarray:
    """Return the saved predictions of `splits` in the row order of `dataset`."""
    start_by_role = dict(zip(splits, np.cumsum([0, *map(len, splits.values())]), strict=False))
    offsets = np.select(
        [dataset.is_member, dataset.is_non_member, True],
        [start_by_role.get(role, 0) for role in SPLIT_ROLES],
    )
    return concatenate_and_reorder(
        [split.predictions for split in splits.values()], dataset.source_indices + offsets
    )


def _open_audit_cache(inputs: ClassifierAuditInputs, context: RunContext) -> OutputCache:
    """Open a cache keyed by the predictions, the ordered records, the seed and the versions."""
    if context.output_directory is None:
        return OutputCache()
    dataset = inputs.dataset
    versions = [version(name) for name in ("leakmeter", "numpy", "scikit-learn")]
    digest = hashlib.sha256(
        repr([versions, context.seed, hash_predictions(inputs.predictions)]).encode()
    )
    for values in (dataset.hashes, np.empty(0) if dataset.units is None else dataset.units):
        digest.update(values.tobytes())
    return context.open_cache(digest.hexdigest()[:32])
