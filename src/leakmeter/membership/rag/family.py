"""The membership family for the documents in a RAG system's retrieval store."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from leakmeter.core.attacks import Attack, Need
from leakmeter.core.command import build_model_config
from leakmeter.core.result import ValidityCheck
from leakmeter.data.texts.loading import Corpus, read_text_records
from leakmeter.errors import InputError
from leakmeter.membership.chat_checks import build_response_source, describe_chat_system
from leakmeter.membership.config import AuditConfig
from leakmeter.membership.evaluation.controls import AttackScores, MembershipSplit
from leakmeter.membership.evaluation.exposure import (
    ExtractionRateComparison,
    compare_extraction_rates,
)
from leakmeter.membership.evaluation.slices import SliceColumn
from leakmeter.membership.family import MembershipRunner
from leakmeter.membership.inputs import InputSummary, summarize_corpus_inputs
from leakmeter.membership.rag.documents import has_enough_terms
from leakmeter.membership.rag.signals import RagSignals
from leakmeter.membership.rag.validity import run_rag_checks
from leakmeter.membership.result import TargetModelSummary
from leakmeter.membership.text_controls import (
    MAX_DISPLAYED_CHARACTERS,
    TextFamily,
    check_text_fields,
    compute_blind_baseline_scores,
    compute_text_statistic_scores,
    load_single_text_corpus,
)
from leakmeter.models.chat.base import ChatRequest
from leakmeter.models.chat.session import open_chat_session
from leakmeter.models.config import ModelConfig
from leakmeter.models.language.auxiliary import AuxiliaryModels
from leakmeter.models.sources import import_object, is_import_name, is_url
from leakmeter.runtime.context import RunContext
from leakmeter.runtime.extras import require_extra

MIN_VERBATIM_WORDS = 10


@dataclass(frozen=True)
class QuestionGenerator:
    """The auxiliary model that writes the interrogation attack's questions.

    Attributes:
        generate: Takes prompts and a token limit, and returns the text for each prompt.
        clear_cache: Deletes the cached texts, which serve only to resume a run.
    """

    generate: Callable[[Sequence[str], int], list[str]]
    clear_cache: Callable[[], None]


def create_question_generator(
    source: Any, model_config: ModelConfig, context: RunContext
) -> QuestionGenerator:
    """Create the generator that `--helper questions=` names.

    Args:
        source: A URL, a function, `module:function`, or a local model's name or directory.
        model_config: The target's config. Its template, served model and budget are not inherited.
        context: Its output directory holds the cache.
    """
    source = import_object(source) if is_import_name(source) else source
    if is_url(source) or callable(source):
        generator_config = replace(model_config, request=None, served_model=None, budget=None)
        session = open_chat_session(source, generator_config, context)

        def query_session(prompts: Sequence[str], max_tokens: int) -> list[str]:
            requests = [ChatRequest(prompt, max_tokens) for prompt in prompts]
            return [response.text for response in session.get_responses(requests, "Writing")]

        return QuestionGenerator(query_session, session.clear_cache)

    require_extra("language", "a local model that writes questions")
    cache = context.open_cache("questions", has_ttl=True)
    models = AuxiliaryModels({"paraphrase": source}, model_config)

    def generate_locally(prompts: Sequence[str], max_tokens: int) -> list[str]:
        generate = partial(models.generate_responses, max_tokens=max_tokens, temperature=0)
        return cache.get_or_transform_texts([models.model_names, max_tokens], prompts, generate)

    return QuestionGenerator(generate_locally, cache.clear)


@dataclass
class RagFamily(TextFamily[RagSignals]):
    """An audit of a RAG system.

    Attributes:
        corpus: All documents that were read.
        is_usable: A mask of the documents that are long enough to ask about.
        question_generator: The model that `--helper questions=` names, if any.
    """

    name = "rag"
    attack_priority = ("learned", "mba-single", "interrogation", "s2mia")

    corpus: Corpus
    is_usable: np.ndarray
    question_generator: QuestionGenerator | None = None

    @classmethod
    def load(cls, config: AuditConfig, context: RunContext) -> Self:
        config.reject_options(["train", "reference"], "trained models")
        corpus = load_single_text_corpus(config, read_text_records)
        is_usable = np.array([has_enough_terms(str(text)) for text in corpus.texts])
        return cls(config, context, corpus.build_dataset(is_usable, config.seed), corpus, is_usable)

    def get_capabilities(self) -> dict[Need, bool]:
        return {Need.WRITER: self.config.auxiliary_models.get("questions") is not None}

    def build_signals(self, runner: MembershipRunner) -> RagSignals:
        runner.skip_opt_in_attacks()
        model_config = build_model_config(self.config, self.context)
        self.chat_session = session = open_chat_session(
            self.config.model, model_config, self.context
        )
        runner.allocate_query_budget(session.remaining_queries, self._count_queries)
        if not self._count_queries(runner.get_pending_attacks()):
            raise InputError(
                f"The budget covers no attack on {len(self.dataset):,} records. Raise --budget.",
                code="budget-too-small",
            )
        session.discard_stale_responses()
        if (source := self.config.auxiliary_models.get("questions")) is not None:
            self.question_generator = create_question_generator(source, model_config, self.context)
        return RagSignals(
            documents=[*map(str, self.dataset.records)],
            response_collector=session,
            generate_texts=self.question_generator.generate if self.question_generator else None,
            **self.get_signal_arguments(),
        )

    def _count_queries(self, attacks: Sequence[Attack]) -> int:
        """Return the query count of `attacks`. One that `shares` another's queries adds none."""
        attack_ids = {attack.id for attack in attacks}
        unshared = (attack for attack in attacks if attack.shares not in attack_ids)
        return len(self.dataset) * sum(attack.extra_queries for attack in unshared)

    def clear_resume_caches(self, runner: MembershipRunner) -> None:
        self.signals.response_collector.clear_cache()
        if self.question_generator:
            self.question_generator.clear_cache()

    def summarize_inputs(self) -> InputSummary:
        return summarize_corpus_inputs(
            self.corpus,
            self.is_usable,
            {"model": build_response_source(self.signals.response_collector)},
        )

    def compute_control_scores(self, split: MembershipSplit) -> dict[str, AttackScores]:
        controls = compute_blind_baseline_scores(self.tfidf_features, split)
        return controls | compute_text_statistic_scores([*map(str.encode, self.signals.documents)])

    def run_validity_checks(self, runner: MembershipRunner) -> list[ValidityCheck]:
        return [*run_rag_checks(self.signals, self.dataset), check_text_fields(self.corpus)]

    def describe_model(self) -> TargetModelSummary:
        return describe_chat_system(self.signals.response_collector)

    def get_slice_columns(self) -> list[SliceColumn]:
        return [("length in characters", np.array([*map(len, self.signals.documents)]), False)]

    def format_record(self, index: int) -> str:
        return self.signals.documents[index][:MAX_DISPLAYED_CHARACTERS]

    def compute_verbatim_rates(self) -> ExtractionRateComparison | None:
        indices = np.flatnonzero(self.dataset.has_known_membership)
        quote_lengths = [self.signals.longest_quote_lengths.get(i, 0) for i in indices.tolist()]
        return compare_extraction_rates(
            np.array(quote_lengths) >= MIN_VERBATIM_WORDS,
            None,
            self.dataset.is_member[indices],
            self.dataset.cluster_ids[indices],
            self.signals.seed,
        )
