"""The models and texts of a language audit, and the token scores that all attacks share."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from importlib.metadata import version
from typing import TYPE_CHECKING

import numpy as np

from leakmeter.core.command import build_model_config
from leakmeter.data.audit_dataset import AuditDataset
from leakmeter.data.dataset import InputMismatch, RecordDataset
from leakmeter.data.texts.loading import Corpus, load_corpus, read_text_records
from leakmeter.data.texts.record import Text
from leakmeter.errors import InputError
from leakmeter.membership.config import AuditConfig
from leakmeter.membership.inputs import (
    REFERENCE_IS_TARGET_WARNING,
    InputSummary,
    build_data_config,
    build_model_sources,
    get_record_sources,
    summarize_corpus_inputs,
)
from leakmeter.membership.language.reproduction import ReproductionResult, measure_reproduction
from leakmeter.membership.language.shards import ShardRunner, select_servers
from leakmeter.membership.language.signals import PairedTokenScores, have_same_vocabulary
from leakmeter.membership.language.stability import has_server_changed
from leakmeter.membership.language.template_selection import select_prompt_template
from leakmeter.models.language.base import LanguageModel, ModelCapability, is_local_model
from leakmeter.models.language.endpoint import RemoteLanguageModel
from leakmeter.models.language.loading import load_language_model, load_tokenizer
from leakmeter.models.language.passage import Passage
from leakmeter.models.language.template import PromptTemplate
from leakmeter.models.serving.request_templates import REQUEST_TEMPLATE_EXAMPLE
from leakmeter.models.sources import is_url
from leakmeter.runtime.context import CachedJobRunner, RunContext
from leakmeter.runtime.query_cache import QueryCache, ResponseLog

if TYPE_CHECKING:
    from leakmeter.models.language.local import LocalLanguageModel

EMPTY_PASSAGE = Passage("", ())


@dataclass
class LanguageAuditInputs:
    """The models, texts and shared token scores of an audit or a memorization test.

    Attributes:
        is_usable: A mask of the corpus's texts that can be scored. `score_all_records` narrows it.
        dataset: The usable texts, in random order.
        mismatches: Evidence that an input other than the records was misread.
        response_scores: After `score_all_records`, the scores of each record's response tokens.
        record_scores: The scores of whole records, from the same pass.
        rejected_scores: The scores of the rejected responses, if all records are preference pairs.
    """

    corpus: Corpus
    is_usable: np.ndarray
    dataset: AuditDataset[RecordDataset[Text]]
    model: LanguageModel
    reference: LanguageModel | None
    config: AuditConfig
    context: RunContext
    warnings: list[str] = field(default_factory=list)
    mismatches: list[InputMismatch] = field(default_factory=list)
    response_scores: PairedTokenScores | None = None
    record_scores: PairedTokenScores | None = None
    rejected_scores: PairedTokenScores | None = None

    @classmethod
    def load(cls, config: AuditConfig, context: RunContext) -> LanguageAuditInputs:
        """Read the texts, and only then load the models, which may take minutes.

        Args:
            config: The user's options, with the models and the sources of the texts.
            context: The run's resources.

        Raises:
            InputError: If the texts, a model or an option cannot be used.
        """
        if is_url(config.model) or is_url(config.reference):
            # The request budget and the API key must stay in this process.
            config.reject_options(["scheduler"], "local models")
        corpus = _load_texts(config)
        is_usable = np.array([not text.is_blank for text in corpus.texts])
        dataset = corpus.build_dataset(is_usable, config.seed)
        model_config = build_model_config(config, context)
        tokenizer_sources = [load_tokenizer(config.tokenizer), config.model, config.reference]
        model = load_language_model(config.model, model_config, tokenizer_sources)
        inputs = cls(corpus, is_usable, dataset, model, None, config, context)
        if config.reference is not None:
            reference = load_language_model(
                config.reference,
                model_config.to_reference_config(),
                [config.reference, model.tokenizer],
            )
            inputs._set_reference(reference)
        elif is_local_model(model):
            inputs._use_adapter_base_as_reference(model)
        inputs._open_response_caches()
        return inputs

    @cached_property
    def shard_runner(self) -> ShardRunner:
        """The runner of the shared passes. A server's cached outputs expire."""
        prefix = "served" if self.servers else "text"
        output_cache = self.context.open_cache(
            f"{prefix}-{version('leakmeter')}", has_ttl=bool(self.servers)
        )
        return ShardRunner(
            CachedJobRunner(self.context.executor, output_cache, self.context.progress),
            self.model,
            self.reference,
        )

    @property
    def servers(self) -> list[RemoteLanguageModel]:
        """Those of the model and the reference that are behind a URL."""
        return select_servers(self.model, self.reference)

    @property
    def texts(self) -> list[Text]:
        """The dataset's records, in its order."""
        return list(self.dataset.records)

    @cached_property
    def passages(self) -> list[Passage]:
        """The dataset's records, rendered with the prompt template."""
        return [*map(self._render_passage, self.texts)]

    @property
    def passage_sets(self) -> list[list[Passage]]:
        """`passages`, followed for preference pairs by the rejected passages."""
        rejected = [self._render_passage(text.rejected) for text in self.texts if text.rejected]
        return [self.passages, rejected] if self.has_preference_pairs else [self.passages]

    @cached_property
    def template(self) -> PromptTemplate:
        """The template with which prompts and responses are rendered."""
        texts = [self.corpus.texts[index] for index in np.unique(self.dataset.records.indices)]
        return select_prompt_template(
            texts, self.model, self.reference, self.config, self.shard_runner
        )

    @property
    def prompt_template(self) -> str | None:
        """The template's text for the report, or None if no record has a prompt."""
        has_prompts = any(text.prompt or text.chat for text in self.texts)
        return self.template.prompt if has_prompts else None

    @property
    def capabilities(self) -> frozenset[ModelCapability]:
        """The model's capabilities that the audit may use.

        Under a guessed template, log-probabilities would make members look like non-members.
        """
        if self.template.is_guessed:
            return self.model.capabilities & {"generation"}
        return self.model.capabilities

    @property
    def has_preference_pairs(self) -> bool:
        """Whether every record has a rejected response."""
        return all(text.rejected for text in self.texts)

    @property
    def input_summary(self) -> InputSummary:
        """The fingerprints of the models and the texts, and the warnings from loading them."""
        return summarize_corpus_inputs(
            self.corpus,
            self.is_usable,
            build_model_sources(self.model, self.reference),
            self.warnings,
            self.mismatches,
        )

    def score_all_records(self) -> None:
        """Score every text with each model, and drop the texts that have no token to score."""
        corpus_scores = []
        if "log-probs" in self.capabilities:
            corpus_scores.append(self._score_corpus(self.corpus.texts))
            if self.has_preference_pairs:
                rejected_texts = [text.rejected for text in self.corpus.texts]
                corpus_scores.append(self._score_corpus(rejected_texts))
            self.is_usable &= np.all([scores.is_scored for scores in corpus_scores], axis=0)
        else:
            self.is_usable &= [
                bool(text.prompt or text.chat)
                or len(Passage.from_text(text.response).word_matches) > 1
                for text in self.corpus.texts
            ]
        self.dataset = self.corpus.build_dataset(self.is_usable, self.config.seed)
        vars(self).pop("passages", None)  # The cached property is for the previous dataset.
        if corpus_scores:
            indices = self.dataset.records.indices
            self.record_scores = corpus_scores[0].select_rows(indices)
            self.response_scores = self.record_scores.select_responses()
            if len(corpus_scores) > 1:
                self.rejected_scores = corpus_scores[1].select_rows(indices).select_responses()

    def measure_reproduction(
        self, passages: Sequence[Passage], *, include_reference: bool = True
    ) -> list[ReproductionResult]:
        """Test whether the models generate the scored part of each of `passages`.

        Args:
            passages: The passages to test.
            include_reference: Whether to test the reference too, if there is one.

        Returns:
            The model's result, followed by the reference's.
        """
        models = (
            [self.model, self.reference] if self.reference and include_reference else [self.model]
        )
        return [
            measure_reproduction(
                model,
                passages,
                self.shard_runner,
                use_token_scores="top-token" in self.capabilities & model.capabilities,
            )
            for model in models
        ]

    def clear_response_caches(self) -> None:
        """Delete the servers' cached outputs, since a URL may serve another model next time."""
        for server in self.servers:
            self.shard_runner.job_runner.cache.clear()
            if server.client.cache:
                server.client.cache.clear()

    @cached_property
    def _render_passage(self) -> Callable[[Text], Passage]:
        """Memoized, because rendering applies the chat template once for each turn."""
        return cache(self.template.render_passage)

    def _set_reference(self, reference: LanguageModel) -> None:
        if "log-probs" not in reference.capabilities:
            raise InputError(
                "The --reference server gives no log-probabilities. Give a local model.",
                code="reference-without-log-probs",
            )
        if have_same_vocabulary(self.model, reference):
            self.model.context_length = reference.context_length = min(
                self.model.context_length, reference.context_length
            )
        if reference.fingerprint == self.model.fingerprint:
            self.warnings.append(REFERENCE_IS_TARGET_WARNING)
        else:
            self.reference = reference

    def _use_adapter_base_as_reference(self, model: LocalLanguageModel) -> None:
        """Use an adapter's base as the reference, reloading it if the adapter modified it."""
        if (base_name := model.rewritten_base_name) is None:
            self.reference = model.get_base_model()
            return
        model_config = build_model_config(self.config, self.context).to_reference_config()
        with suppress(InputError):
            if base_name:
                self._set_reference(load_language_model(base_name, model_config, [model.tokenizer]))
                return
        self.warnings.append(
            "The adapter changed the weights of its base, and the original cannot be loaded. "
            "Give that as --reference."
        )

    def _open_response_caches(self) -> None:
        """Resume from each server's logged responses, unless its model has changed."""
        for server in self.servers:
            log = ResponseLog(self.context.output_directory, server.fingerprint)
            texts = [self.corpus.texts[index] for index in np.flatnonzero(self.is_usable)]
            if has_server_changed(server, texts, self.shard_runner.job_runner.cache):
                self.context.progress.log_message(
                    "The server's model has changed, so its cached responses are discarded."
                )
                log.discard()
            server.client.cache = QueryCache(log)

    def _score_corpus(self, texts: Sequence[Text | None]) -> PairedTokenScores:
        """Score `texts`, which align with the corpus. Unusable ones get no tokens."""
        passages = [
            self._render_passage(text) if is_usable and text else EMPTY_PASSAGE
            for text, is_usable in zip(texts, self.is_usable, strict=True)
        ]
        request_count = self.is_usable.sum()
        for server in self.servers:
            if server.client.budget.remaining < request_count:
                raise InputError(
                    f"The texts need {request_count:,} requests, and the budget leaves "
                    f"{server.client.budget.remaining:,}. Raise --budget, or audit a random "
                    "sample.",
                    code="budget-too-small",
                )
        return PairedTokenScores.from_whole_records(
            self.model, self.reference, passages, self.shard_runner
        )


def _load_texts(config: AuditConfig) -> Corpus:
    """Read the records. If that fails for a URL that may be a classifier's, the error says so."""
    sources = get_record_sources(config)
    read_records = partial(
        read_text_records,
        text_column=config.text_column,
        prompt_column=config.prompt_column,
        completion_column=config.completion_column,
    )
    try:
        return load_corpus(sources, build_data_config(config), read_records, include_fields=True)
    except InputError as error:
        if not is_url(config.model) or "/v1" in config.model:
            raise
        raise InputError(
            "The URL was taken for a language model's. For a classifier, describe its API with "
            f"--request and --reply, {REQUEST_TEMPLATE_EXAMPLE}. Otherwise: {error}",
            code=error.code,
        ) from None
