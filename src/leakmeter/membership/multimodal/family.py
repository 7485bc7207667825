"""The `MembershipFamily` of dual encoders and vision-language models."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from leakmeter.core.attacks import Attack, Need
from leakmeter.core.result import ValidityCheck
from leakmeter.data.images import read_image_text_pairs
from leakmeter.data.texts.loading import Corpus
from leakmeter.errors import InputError
from leakmeter.membership.chat_checks import build_response_source, describe_chat_system
from leakmeter.membership.config import AuditConfig
from leakmeter.membership.evaluation.controls import AttackScores, MembershipSplit
from leakmeter.membership.evaluation.slices import SliceColumn
from leakmeter.membership.family import MembershipRunner, skip_fine_tuning_attacks
from leakmeter.membership.inputs import InputSummary, build_model_sources, summarize_corpus_inputs
from leakmeter.membership.multimodal.attacks.learned import build_embedding_views
from leakmeter.membership.multimodal.extractors import get_sampling_specs
from leakmeter.membership.multimodal.inputs import MultimodalModels
from leakmeter.membership.multimodal.signal_builder import MultimodalSignalBuilder
from leakmeter.membership.multimodal.signals import PairSignals
from leakmeter.membership.multimodal.validity import (
    MultimodalOutputChecker,
    check_multimodal_reference,
    check_pair_content,
    check_shared_images,
)
from leakmeter.membership.result import ReferenceModelSummary, TargetModelSummary
from leakmeter.membership.text_controls import (
    MAX_DISPLAYED_CHARACTERS,
    TextFamily,
    check_text_fields,
    compute_blind_baseline_scores,
    compute_probe_scores,
    compute_text_statistic_scores,
    load_single_text_corpus,
)
from leakmeter.membership.validity import has_better_member_fit
from leakmeter.runtime.context import RunContext


@dataclass
class MultimodalFamily(TextFamily[PairSignals]):
    """The audit of a model of images and texts.

    Attributes:
        corpus: The pairs as they were read.
        is_usable: Whether each pair of `corpus` has a non-blank text.
        models: The target and its reference.
        signal_builder: Queries the models, for the attacks and again for the validity checks.
        image_features: Each image's output of `extract_appearance_features`.
    """

    name = "multimodal"
    attack_priority = ("learned", "reference", "loss", "cosine", "reference-inference")

    corpus: Corpus
    is_usable: np.ndarray
    models: MultimodalModels
    signal_builder: MultimodalSignalBuilder = field(init=False)
    image_features: np.ndarray = field(init=False)

    @classmethod
    def load(cls, config: AuditConfig, context: RunContext) -> Self:
        corpus = load_single_text_corpus(config, read_image_text_pairs)
        is_usable = np.array([bool(pair.text.strip()) for pair in corpus.texts])
        if config.unit is None:
            corpus = _group_by_image(corpus)
        return cls(
            config,
            context,
            corpus.build_dataset(is_usable, config.seed),
            corpus,
            is_usable,
            MultimodalModels.load(config, context),
        )

    def get_capabilities(self) -> dict[Need, bool]:
        models = self.models
        return {
            Need.EMBEDDINGS: not models.is_generative,
            Need.CAPTIONS: models.is_generative,
            Need.WEIGHTS: models.local_model is not None,
            Need.OTHER_MODEL: models.reference is not None,
            Need.SHADOW: models.reference is not None or self.config.train is not None,
        }

    def build_signals(self, runner: MembershipRunner) -> PairSignals:
        if self.models.reference and self.models.reference.is_offloaded:
            skip_fine_tuning_attacks(runner, self.config)
        runner.skip_opt_in_attacks()
        self.chat_session = self.models.chat_session
        if self.chat_session:
            runner.allocate_query_budget(self.chat_session.remaining_queries, self._count_queries)
            if not _get_requested_signals(runner.get_pending_attacks()):
                raise InputError(
                    f"The budget covers no attack on {len(self.dataset):,} images. Raise --budget.",
                    code="budget-too-small",
                )
        self.signal_builder = MultimodalSignalBuilder(self.models, self.dataset)
        signals, self.image_features = self.signal_builder.build_signals(
            _get_requested_signals(runner.get_pending_attacks()), self.get_signal_arguments()
        )
        return signals

    def clear_resume_caches(self, runner: MembershipRunner) -> None:
        self.signal_builder.clear_resume_caches()

    def summarize_inputs(self) -> InputSummary:
        sources = {"model": build_response_source(self.chat_session)} if self.chat_session else {}
        sources |= build_model_sources(self.models.local_model, self.models.reference)
        return summarize_corpus_inputs(self.corpus, self.is_usable, sources, self.models.warnings)

    def compute_control_scores(self, split: MembershipSplit) -> dict[str, AttackScores]:
        controls = (
            compute_blind_baseline_scores(self.tfidf_features, split)
            | compute_blind_baseline_scores(self.image_features, split, "blind-images")
            | compute_text_statistic_scores([pair.text.encode() for pair in self.signals.pairs])
        )
        if (reference := self.signals.reference_reading) is None:
            return controls
        controls["other-model-match"] = AttackScores(reference["fit"])
        views = {
            "other-model-states": reference.outputs.get("states"),
            "other-model-embeddings": (
                build_embedding_views(reference) if "image" in reference.outputs else None
            ),
        }
        return controls | {
            name: compute_probe_scores(features, split)
            for name, features in views.items()
            if features is not None and split.has_enough_records
        }

    def run_validity_checks(self, runner: MembershipRunner) -> list[ValidityCheck]:
        output_checker = MultimodalOutputChecker(
            self.signal_builder, self.signals, self.dataset, self.image_features
        )
        return [
            *output_checker.run_checks(),
            *check_pair_content(self.models, self.signals.pairs),
            check_text_fields(self.corpus),
            check_multimodal_reference(self.models),
            check_shared_images(self.dataset, self.signals.pairs, self.image_features),
        ]

    def describe_model(self) -> TargetModelSummary:
        if self.models.chat_session:
            return describe_chat_system(self.models.chat_session)
        assert self.models.local_model is not None
        fit, reference = self.signals.target_reading["fit"], self.signals.reference_reading
        return TargetModelSummary(
            description=self.models.local_model.description,
            gives="token probabilities" if self.models.is_generative else "embeddings",
            metric="perplexity" if self.models.is_generative else "similarity",
            on_members=self._summarize_fit(fit[self.dataset.is_member]),
            on_non_members=self._summarize_fit(fit[self.dataset.is_non_member]),
            fits_members_better=has_better_member_fit(
                self.dataset, fit - reference["fit"] if reference else fit
            ),
            queries=self.models.local_model.encoded_image_count,
        )

    def describe_references(self, runner: MembershipRunner) -> ReferenceModelSummary:
        description = self.models.reference.description if self.models.reference else None
        if self.signals.shadow_reading is None:
            return ReferenceModelSummary(other_model=description)
        return ReferenceModelSummary(
            count=1,
            recipe="train" if self.config.train else "fine-tune",
            trained_on=len(self.dataset) // 2,
            other_model=description,
        )

    def get_slice_columns(self) -> list[SliceColumn]:
        lengths = np.array([len(pair.text) for pair in self.signals.pairs])
        return [("length of the text", lengths, False)]

    def format_record(self, index: int) -> str:
        pair = self.signals.pairs[index]
        text = str(pair)[:MAX_DISPLAYED_CHARACTERS]
        return f"{pair.source.name}: {text}" if isinstance(pair.source, Path) else text

    def _count_queries(self, attacks: Sequence[Attack]) -> int:
        """Return the number of captions that `attacks` need together."""
        return len(self.dataset) * len(get_sampling_specs(_get_requested_signals(attacks)))

    def _summarize_fit(self, fit: np.ndarray) -> float | None:
        """Return the mean cosine, or the perplexity, capped to stay finite. None without pairs."""
        if not len(fit):
            return None
        return float(np.exp(min(700, -fit.mean())) if self.models.is_generative else fit.mean())


def _get_requested_signals(attacks: Sequence[Attack]) -> set[str]:
    return {name for attack in attacks for name in attack.wants}


def _group_by_image(corpus: Corpus) -> Corpus:
    """Return `corpus` with each image as a unit, if several pairs of a split share an image."""
    splits = {
        role: replace(split, units=np.array([pair.digest for pair in split.features]))
        for role, split in corpus.splits.items()
    }
    has_shared_images = any(
        len({pair.digest for pair in split.features}) < len(split.features)
        for split in splits.values()
    )
    return replace(corpus, splits=splits) if has_shared_images else corpus
