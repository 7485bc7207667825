"""The audit pipeline's interface to classifiers and regressors."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from leakmeter.core.attacks import Need
from leakmeter.core.config import JsonApiOptions, LanguageModelOptions, list_option_names
from leakmeter.core.metrics import RocMetrics, compute_roc_metrics
from leakmeter.core.result import ValidityCheck
from leakmeter.data.dataset import select_rows
from leakmeter.errors import InputError
from leakmeter.membership.classifier.attacks.learned import compute_shadow_target_scores
from leakmeter.membership.classifier.inputs import (
    ClassifierAuditInputs,
    build_classifier_signals,
    build_reference_outputs,
    create_reference_caches,
    load_classifier_audit_inputs,
)
from leakmeter.membership.classifier.model_fit import (
    describe_classifier,
    outperforms_control_models,
)
from leakmeter.membership.classifier.signals import Signals
from leakmeter.membership.classifier.validity import (
    OutputAveraging,
    average_random_outputs,
    check_classifier_attack_coverage,
    check_classifier_content_coverage,
    check_classifier_stability,
    check_fit_and_training_set,
    measure_reference_similarity,
)
from leakmeter.membership.config import AuditConfig, TextAttackOptions, TextEndpointOptions
from leakmeter.membership.evaluation.controls import (
    AttackScores,
    MembershipSplit,
    ShiftAnalysis,
    compute_neighbor_membership_scores,
)
from leakmeter.membership.evaluation.exposure import (
    ConfidenceSummary,
    ReferenceSimilarity,
    summarize_confidence,
)
from leakmeter.membership.evaluation.slices import SliceColumn
from leakmeter.membership.family import MembershipFamily, MembershipRunner
from leakmeter.membership.inputs import InputSummary
from leakmeter.membership.result import ReferenceModelSummary, TargetModelSummary
from leakmeter.models.classifier.cached_target import CachedTarget
from leakmeter.models.sources import is_url
from leakmeter.runtime.cache import OutputCache
from leakmeter.runtime.context import RunContext
from leakmeter.stats.crossfit import cross_fit_membership
from leakmeter.stats.roc import RocCurve

MAX_SLICED_OUTPUT_COUNT = 100
MAX_DISPLAYED_VALUE_COUNT = 100
MAX_DISPLAYED_CHARACTERS = 500


@dataclass
class ClassifierFamily(MembershipFamily[Signals]):
    """The audit of a classifier or regressor.

    Attributes:
        audit_inputs: The model, its trainer and its predictions.
        averaging: How the predictions of a randomized model were averaged.
        reference_similarity: Set by `prepare_attacks`, if there are reference models.
    """

    name = "classifier"
    supports_cluster = True
    attack_priority = ("learned", "proxy", "lira", "rmia", "reference", "loss", "label-only")

    audit_inputs: ClassifierAuditInputs
    averaging: OutputAveraging = field(default_factory=OutputAveraging)
    reference_similarity: ReferenceSimilarity | None = None

    def __post_init__(self) -> None:
        # The capabilities depend on the task, which is inferred from the predictions.
        self.signals = build_classifier_signals(self.audit_inputs, self.config, self.context)

    @classmethod
    def load(cls, config: AuditConfig, context: RunContext) -> Self:
        text_options = list_option_names(LanguageModelOptions, TextAttackOptions)
        config.reject_options([*text_options, "served_model"], "language models")
        if not is_url(config.model):
            config.reject_options(
                list_option_names(JsonApiOptions, TextEndpointOptions), "endpoints"
            )
        inputs = load_classifier_audit_inputs(config, context)
        inputs, averaging = average_random_outputs(inputs, context)
        return cls(config, context, inputs.dataset, inputs, averaging)

    @cached_property
    def reference_caches(self) -> tuple[OutputCache, OutputCache]:
        """The cache of reference models, and the entries that serve only to resume this run."""
        return create_reference_caches(self.audit_inputs, self.signals.cache)

    def get_capabilities(self) -> dict[Need, bool]:
        return {
            Need.CLASSES: self.signals.task.classes is not None,
            Need.SCORES: self.signals.task.output_kind != "labels",
            Need.QUERIES: self.audit_inputs.target is not None,
            Need.FEATURES: self.audit_inputs.input_summary.has_features,
            Need.RECIPE: self.audit_inputs.can_train,
            Need.OTHER_MODEL: self.config.reference is not None,
        }

    def build_signals(self, runner: MembershipRunner) -> Signals:
        if not self.dataset.is_non_member.any() and "learned" in runner.skip_reasons:
            raise InputError(
                "Add --non-members: records that the model never saw. Without them, only the "
                "learned attack can estimate the leak, and it is skipped "
                f"({runner.skip_reasons['learned'].note}).",
                code="missing-non-members",
            )
        if attacks := runner.get_pending_attacks(Need.RECIPE):
            try:
                self.signals.references = build_reference_outputs(
                    self.audit_inputs, self.signals, self.reference_caches[0], self.config
                )
            except Exception as error:  # A clone may fail in any way where the original did not.
                if self.audit_inputs.user_trainer or isinstance(error, OSError | MemoryError):
                    raise
                runner.record_failure(attacks, "training a copy of the model", error)
        return self.signals

    def compute_control_scores(self, split: MembershipSplit) -> dict[str, AttackScores]:
        """Return the signals of models other than the target, and a blind classifier's scores."""
        signals = self.signals
        scores = {"label-mix": signals.label_feature}
        if signals.features is not None:
            references = signals.references or signals.proxies
            scores["unseen-loss"] = references.outside.mean(axis=0)
            scores["unseen-gain"] = (references.inside - references.outside).mean(axis=0)
            if "confidence" in references.outputs:
                scores["unseen-confidence"] = references.get_out_signal("confidence").mean(axis=0)
        if signals.external_reference_outputs is not None:
            scores["other-model"] = signals.clip_phi(signals.external_reference_outputs["phi"])
        controls = {name: AttackScores(values) for name, values in scores.items()}
        if not split.has_enough_records:
            return controls

        columns = list(scores.values())
        if signals.features is not None:
            controls["nearest-record"] = compute_neighbor_membership_scores(
                signals.nearest.indices, split
            )
            columns.append(signals.encoded.dense)
        blind_scores = cross_fit_membership(
            columns, split.is_member, split.is_held_out, split.is_compared, signals.seed, 30
        )
        return {"blind": AttackScores(blind_scores, cross_fitted=True), **controls}

    def prepare_attacks(self, runner: MembershipRunner, shift: ShiftAnalysis | None) -> None:
        is_shifted = bool(shift and shift.is_significant)
        self.reference_similarity = measure_reference_similarity(
            self.audit_inputs, self.signals, self.config, is_shifted=is_shifted
        )
        is_pending = runner.attacks["learned"] in runner.get_pending_attacks()
        if is_pending and self.is_learned_attack_trusted():
            runner.skip_fallback_attacks()

    def run_validity_checks(self, runner: MembershipRunner) -> list[ValidityCheck]:
        with self.signals.limit_threads():
            fit_checks = list(
                check_fit_and_training_set(self.signals, self.dataset, self.reference_similarity)
            )
        return [
            *fit_checks,
            check_classifier_stability(self.audit_inputs, self.averaging, self.signals.seed),
            *check_classifier_content_coverage(self.audit_inputs),
            *check_classifier_attack_coverage(self.audit_inputs, self.signals),
        ]

    def clear_resume_caches(self, runner: MembershipRunner) -> None:
        self.reference_caches[1].clear()
        if isinstance(self.audit_inputs.model, CachedTarget):
            self.audit_inputs.model.clear_cache()

    def summarize_inputs(self) -> InputSummary:
        return self.audit_inputs.input_summary

    def find_nearest_neighbors(self) -> np.ndarray | None:
        return None if self.signals.features is None else self.signals.nearest.indices

    def get_outlier_scores(self, shift: ShiftAnalysis) -> list[np.ndarray]:
        controls = map(shift.control_scores.get, ("unseen-loss", "unseen-confidence"))
        scores = [control.values for control in controls if control]
        if self.signals.features is not None:
            scores.append(self.signals.nearest.min_distances)
        return scores

    def describe_model(self) -> TargetModelSummary:
        return describe_classifier(self.audit_inputs, self.signals)

    def describe_references(self, runner: MembershipRunner) -> ReferenceModelSummary:
        proxy_family = None
        if "proxy" in runner.outputs:
            proxy_family = next(iter(self.signals.proxy_candidates)).model_family
        if (references := self.signals.references) is None:
            return ReferenceModelSummary(proxy_family=proxy_family)
        return ReferenceModelSummary(
            count=len(references),
            recipe="train" if self.audit_inputs.user_trainer else "clone",
            trained_on=references.train_masks[0].sum(),
            resemblance=self.reference_similarity,
            proxy_family=proxy_family,
        )

    def get_slice_columns(self) -> list[SliceColumn]:
        task = self.signals.task
        if task.classes is not None:
            return [("class", task.classes[task.y_true], True)]
        output_count = task.y_true.shape[1]
        if not 1 < output_count <= MAX_SLICED_OUTPUT_COUNT:
            name = "label" if output_count == 1 else "mean label"
            return [(name, self.signals.label_feature.round(6), False)]
        columns = np.where(task.y_true, "present", "absent") if task.is_multi_label else task.y_true
        return [
            (f"label {index}", values, task.is_multi_label)
            for index, values in enumerate(columns.T)
        ]

    def format_record(self, index: int) -> str:
        record = select_rows(self.dataset.records.features, slice(index, index + 1))
        if isinstance(record, pd.DataFrame):
            values = [f"{name}: {record[name].iloc[0]}" for name in record]
        elif sparse.issparse(record):
            values = [
                f"{column}: {value:g}"
                for column, value in zip(record.indices, record.data, strict=True)
            ]
        else:
            values = [str(value) for value in record.ravel()[:MAX_DISPLAYED_VALUE_COUNT]]
        text = ", ".join(values)
        if len(text) > MAX_DISPLAYED_CHARACTERS:
            text = f"{text[:MAX_DISPLAYED_CHARACTERS]}..."
        return f"{text} (label: {self.dataset.records.labels[index]})"

    def outperforms_controls(self) -> bool:
        return outperforms_control_models(self.signals, self.dataset.is_non_member)

    def is_learned_attack_trusted(self) -> bool:
        return self.reference_similarity is not None and self.reference_similarity.alike

    def estimate_shadow_target_metrics(self, fprs: list[float]) -> RocMetrics:
        signals = self.signals
        with signals.limit_threads():
            scores, is_member, indices = compute_shadow_target_scores(
                signals, signals.trained_references
            )
        # All shadow targets score the same records, so one record's scores are not independent.
        units = indices if signals.units is None else signals.units[indices]
        return compute_roc_metrics(RocCurve(scores, is_member, units), fprs)

    def summarize_confidence(self) -> ConfidenceSummary | None:
        if (confidence := self.signals.outputs.get("confidence")) is None:
            return None
        is_known = self.dataset.has_known_membership
        return summarize_confidence(confidence[is_known], self.dataset.is_member[is_known])
