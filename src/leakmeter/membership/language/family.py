"""The `MembershipFamily` of language models."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from leakmeter.core.attacks import Attack, Need
from leakmeter.core.command import build_model_config
from leakmeter.core.config import JsonApiOptions, list_option_names
from leakmeter.core.result import ValidityCheck
from leakmeter.data.dataset import GUESSED_ENCODING_MISMATCH
from leakmeter.data.files import TextDecoder
from leakmeter.data.texts.loading import read_text_records
from leakmeter.membership.config import AuditConfig
from leakmeter.membership.evaluation.controls import AttackScores, MembershipSplit
from leakmeter.membership.evaluation.slices import SliceColumn
from leakmeter.membership.family import (
    MembershipRunner,
    get_shared_capabilities,
    skip_fine_tuning_attacks,
)
from leakmeter.membership.inputs import InputSummary, resolve_train_function
from leakmeter.membership.language.attacks.set_inference import compute_loss_features
from leakmeter.membership.language.attacks.thresholds import compute_perplexity
from leakmeter.membership.language.inputs import LanguageAuditInputs
from leakmeter.membership.language.signals import (
    DEFAULT_NEIGHBOR_COUNT,
    TextSignals,
    have_same_vocabulary,
)
from leakmeter.membership.language.validity import (
    check_language_reference,
    run_language_model_checks,
)
from leakmeter.membership.result import ReferenceModelSummary, TargetModelSummary
from leakmeter.membership.text_controls import (
    MAX_DISPLAYED_CHARACTERS,
    TextFamily,
    compute_blind_baseline_scores,
    compute_probe_scores,
    compute_text_statistic_scores,
)
from leakmeter.membership.validity import REPEAT_QUERY_COUNT, has_better_member_fit
from leakmeter.models.language.auxiliary import AuxiliaryModels, TextFunctionTrainer
from leakmeter.models.language.base import is_local_model
from leakmeter.models.language.endpoint import RemoteLanguageModel
from leakmeter.models.language.passage import Passage
from leakmeter.runtime.context import RunContext, format_duration
from leakmeter.runtime.fingerprint import compute_object_fingerprint

MAX_DISPLAYED_CONTEXT_CHARACTERS = 400


@dataclass
class LanguageFamily(TextFamily[TextSignals]):
    """The audit of a local or served language model."""

    name = "language"
    supports_cluster = True
    attack_priority = (
        "learned",
        "premia-pair",
        "wbc",
        "reference-ratio",
        "min-k-plus-plus",
        "loss",
    )

    audit_inputs: LanguageAuditInputs

    @classmethod
    def load(cls, config: AuditConfig, context: RunContext) -> Self:
        config.reject_options(["prompt"], "vision-language models")
        config.reject_options(list_option_names(JsonApiOptions), "a classifier's endpoint")
        inputs = LanguageAuditInputs.load(config, context)
        return cls(config, context, inputs.dataset, inputs)

    def get_capabilities(self) -> dict[Need, bool]:
        inputs, reference = self.audit_inputs, self.audit_inputs.reference
        has_local_reference = is_local_model(reference)
        if "weights" in inputs.capabilities and is_local_model(reference):
            has_same_tokens = have_same_vocabulary(inputs.model, reference)
        else:
            has_same_tokens = not inputs.response_scores or inputs.response_scores.has_same_tokens
        return get_shared_capabilities(inputs.dataset, inputs.config) | {
            Need.PROMPTS: any(text.is_prompted or text.fields for text in inputs.texts),
            Need.PREFERENCES: inputs.has_preference_pairs,
            Need.CAPITALS: any(
                passage.response != passage.response.lower() for passage in inputs.passages
            ),
            Need.LOG_PROBS: "log-probs" in inputs.capabilities,
            Need.TOP_TOKEN: "top-token" in inputs.capabilities,
            Need.WEIGHTS: "weights" in inputs.capabilities,
            Need.GENERATION: "generation" in inputs.capabilities,
            Need.RECIPE: has_local_reference or inputs.config.train is not None,
            Need.OTHER_MODEL: reference is not None,
            Need.OTHER_WEIGHTS: has_local_reference,
            Need.SAME_TOKENS: has_same_tokens,
        }

    def build_signals(self, runner: MembershipRunner) -> TextSignals:
        inputs, config = self.audit_inputs, self.config
        model_config = build_model_config(config, self.context)
        public_passages = _load_public_passages(inputs)
        train_function = resolve_train_function(config)
        if is_local_model(inputs.reference) and inputs.reference.is_offloaded:
            skip_fine_tuning_attacks(runner, config)
        inputs.score_all_records()
        self.dataset = inputs.dataset
        # Scoring determines which texts are usable, and how an endpoint tokenizes them.
        runner.skip_unmet_requirements(self.get_capabilities())
        runner.skip_opt_in_attacks()
        signals = TextSignals(
            passages=inputs.passages,
            model=inputs.model,
            reference=inputs.reference,
            response_scores=inputs.response_scores,
            record_scores=inputs.record_scores,
            rejected_scores=inputs.rejected_scores,
            public_passages=public_passages,
            shadow_model_count=config.references,
            neighbor_count=config.neighbors or DEFAULT_NEIGHBOR_COUNT,
            helpers=AuxiliaryModels(config.auxiliary_models, model_config, config.seed),
            cache=inputs.shard_runner.job_runner.cache,
            **self.get_signal_arguments(),
        )
        if train_function:
            signals.user_trainer = TextFunctionTrainer(
                train_function, inputs.model.tokenizer, model_config
            )
            # `train` may read files that its fingerprint omits, so the cache only resumes a run.
            if self.context.output_directory and (
                fingerprint := compute_object_fingerprint(train_function)
            ):
                signals.train_cache = signals.cache.with_namespace(fingerprint.digest[:32])
        _budget_costly_attacks(runner, inputs, signals)
        return signals

    def clear_resume_caches(self, runner: MembershipRunner) -> None:
        if not runner.failure_messages:
            self.audit_inputs.clear_response_caches()
            self.signals.train_cache.clear()

    def summarize_inputs(self) -> InputSummary:
        return self.audit_inputs.input_summary

    def compute_control_scores(self, split: MembershipSplit) -> dict[str, AttackScores]:
        """Return text statistics, a bag-of-words classifier, and attacks on the reference."""
        signals, compressed_sizes = self.signals, self.signals.compressed_byte_counts
        reference = signals.response_scores and signals.response_scores.reference
        controls = compute_blind_baseline_scores(self.tfidf_features, split)
        controls |= compute_text_statistic_scores(signals.scored_bytes)
        if reference:
            controls["other-model"] = AttackScores(reference.mean_log_probs)
            controls["other-model-zlib"] = AttackScores(reference.mean_log_probs / compressed_sizes)
        context_columns = _compute_context_controls(signals)
        controls |= {name: AttackScores(values) for name, values in context_columns.items()}
        if not (reference and split.has_enough_records):
            return controls
        features = np.column_stack(
            [
                signals.byte_counts,
                *compute_loss_features(reference, compressed_sizes),
                *context_columns.values(),
            ]
        )
        controls["other-model-losses"] = compute_probe_scores(features, split, reads_content=False)
        if "states" in reference:
            controls["other-model-states"] = compute_probe_scores(reference["states"], split)
        return controls

    def run_validity_checks(self, runner: MembershipRunner) -> list[ValidityCheck]:
        return [
            *run_language_model_checks(self.audit_inputs),
            check_language_reference(self.audit_inputs),
        ]

    def describe_model(self) -> TargetModelSummary:
        return describe_language_model(self.audit_inputs)

    def describe_references(self, runner: MembershipRunner) -> ReferenceModelSummary:
        description = self.signals.reference.description if self.signals.reference else None
        if "lira" not in runner.outputs:
            return ReferenceModelSummary(other_model=description)
        return ReferenceModelSummary(
            count=self.signals.shadow_model_count,
            recipe="train" if self.signals.user_trainer else "fine-tune",
            trained_on=len(self.signals) // 2,
            other_model=description,
        )

    def get_slice_columns(self) -> list[SliceColumn]:
        lengths = np.array([len(passage.response) for passage in self.signals.passages])
        return [("length in characters", lengths, False)]

    def format_record(self, index: int) -> str:
        passage = self.signals.passages[index]
        return passage.text[slice(*_get_display_range(passage))]

    def get_token_highlights(self, index: int) -> list[tuple[str, float]]:
        if self.signals.response_scores is None:
            return []
        passage, tokens = self.signals.passages[index], self.signals.record_pair.target
        offset, display_end = _get_display_range(passage)
        columns = tokens["start"], tokens["end"], self._token_evidence
        token_slice = tokens.runs.get_slice(index)
        segments = []
        for start, end, evidence in zip(*(column[token_slice] for column in columns), strict=True):
            start, end = np.clip([start, end], offset, display_end)
            segments += [(offset, start, 0.0), (start, end, round(float(evidence), 2))]
            offset = end
        return [
            (text, evidence)
            for start, end, evidence in (*segments, (offset, display_end, 0.0))
            if (text := passage.text[start:end])
        ]

    @cached_property
    def _token_evidence(self) -> np.ndarray:
        """Each token's membership evidence in [0, 1]: its rescaled gain, or its probability."""
        pair = self.signals.record_pair
        if pair.reference is None:
            return np.exp(pair.target["log_p"])
        non_member_gains = pair.gain[self.dataset.is_non_member[pair.runs.segment_ids]]
        return np.interp(pair.gain, np.quantile(non_member_gains, [0.5, 0.99]), [0, 1])


def describe_language_model(inputs: LanguageAuditInputs) -> TargetModelSummary:
    """Return the model's output type, and its perplexity on the members and the non-members."""
    dataset, scores = inputs.dataset, inputs.response_scores
    member_perplexity, non_member_perplexity = (
        float(compute_perplexity(scores.target.mean_log_probs[mask].mean()))
        if scores and mask.any()
        else None
        for mask in (dataset.is_member, dataset.is_non_member)
    )
    fit = None
    if scores:
        fit = scores.runs.mean(scores.gain) if scores.reference else scores.target.mean_log_probs
    return TargetModelSummary(
        description=inputs.model.description,
        gives="token probabilities" if scores else "text",
        metric="perplexity",
        on_members=member_perplexity,
        on_non_members=non_member_perplexity,
        fits_members_better=None if fit is None else has_better_member_fit(dataset, fit),
        queries=inputs.model.query_count,
        template=inputs.prompt_template,
    )


def _compute_context_controls(signals: TextSignals) -> dict[str, np.ndarray]:
    """Return the control scores of the content outside the responses, if there is any."""
    if signals.record_scores is None or not signals.record_scores.has_context:
        return {}
    contexts = [
        "".join(passage.text[start:end] for start, end in passage.context_spans).encode() or b" "
        for passage in signals.passages
    ]
    columns = {
        f"context-{name}": scores.values
        for name, scores in compute_text_statistic_scores(contexts).items()
    }
    if tokens := signals.record_scores.reference:
        columns["context-other-model"] = tokens.runs.mean(tokens["log_p"], ~tokens["response"])
        columns["record-other-model"] = tokens.mean_log_probs
    return columns


def _get_display_range(passage: Passage) -> tuple[int, int]:
    """Return the start and end offsets of the part of `passage.text` that a report shows."""
    start, end = passage.spans[0][0], passage.include_context().spans[-1][1]
    return (
        max(0, start - MAX_DISPLAYED_CONTEXT_CHARACTERS),
        min(end, start + MAX_DISPLAYED_CHARACTERS),
    )


def _load_public_passages(inputs: LanguageAuditInputs) -> list[Passage] | None:
    """Return the texts of the `corpus` option, rendered with the audit's template.

    An encoding that is not Unicode is named in `inputs.warnings`.
    """
    if inputs.config.corpus is None:
        return None
    decoder = TextDecoder(inputs.config.encoding)
    texts, _, _ = read_text_records(inputs.config.corpus, "corpus", decoder=decoder)
    inputs.warnings += decoder.get_warnings("corpus texts")
    if decoder.is_guessed:  # Misdecoded texts would weaken the attacks that they calibrate.
        inputs.mismatches.append(GUESSED_ENCODING_MISMATCH)
    return [inputs.template.render_passage(text) for text in texts if not text.is_blank]


def _budget_costly_attacks(
    runner: MembershipRunner, inputs: LanguageAuditInputs, signals: TextSignals
) -> None:
    """Log the cost of attacks with extra passes, and skip those over an endpoint's budget."""
    costly_attacks = sorted(
        (attack for attack in runner.get_pending_attacks() if attack.passes),
        key=lambda attack: attack.passes,
    )

    def count_requests(attacks: Sequence[Attack]) -> int:
        return len(signals) * sum(
            signals.neighbor_count if "neighbors" in attack.wants else attack.extra_queries
            for attack in attacks
        )

    if isinstance(inputs.model, RemoteLanguageModel):
        runner.allocate_query_budget(
            inputs.model.client.budget.remaining - REPEAT_QUERY_COUNT,
            count_requests,
            costly_attacks,
        )
        for attack in costly_attacks:
            if attack.id not in runner.skip_reasons:
                signals.progress.log_message(
                    f"The attack {attack.id} will make up to {count_requests([attack]):,} requests."
                )
    elif costly_attacks:
        pass_count = (2 if inputs.reference else 1) * (2 if inputs.rejected_scores else 1)
        seconds = {
            attack.id: attack.passes * inputs.shard_runner.elapsed_seconds / pass_count
            for attack in costly_attacks
        }
        estimates = (f"{name} {format_duration(value)}" for name, value in seconds.items())
        signals.progress.log_message(
            f"The costly attacks will take about {format_duration(sum(seconds.values()))}, "
            f"and finished ones are cached: {', '.join(estimates)}."
        )
