"""Selecting the prompt template that a language model was trained with."""

from dataclasses import dataclass
from functools import partial

from leakmeter.data.texts.record import Text
from leakmeter.errors import InputError
from leakmeter.membership.config import AuditConfig
from leakmeter.membership.language.shards import ShardRunner
from leakmeter.membership.language.signals import PairedTokenScores
from leakmeter.models.language.base import LanguageModel
from leakmeter.models.language.endpoint import RemoteLanguageModel
from leakmeter.models.language.loading import load_tokenizer
from leakmeter.models.language.template import (
    CHAT_TEMPLATE_NAME,
    INSTRUCTION_TEMPLATES,
    PromptTemplate,
    list_candidate_templates,
)

TEMPLATE_SAMPLE_SIZE = 32
MIN_TEMPLATE_GAIN_NATS = 0.5  # Per response.


def select_prompt_template(
    texts: list[Text],
    model: LanguageModel,
    reference: LanguageModel | None,
    config: AuditConfig,
    shard_runner: ShardRunner,
) -> PromptTemplate:
    """Return the template that the user gave, or else the candidate that fits `model` best.

    Args:
        texts: The records, in an order independent of membership, so that neither set is favored.
        model: The target model.
        reference: The reference model, if there is one.
        config: Provides the `template` and `tokenizer` options.
        shard_runner: Runs and caches the queries.

    Raises:
        InputError: If `texts` are conversations, and a local model has no chat template.
    """
    tokenizers = (
        model.tokenizer or load_tokenizer(config.tokenizer),
        reference and reference.tokenizer,
    )
    chat_tokenizer = next(
        (tokenizer for tokenizer in tokenizers if getattr(tokenizer, "chat_template", None)), None
    )
    candidates = list_candidate_templates(texts, config.template, chat_tokenizer)
    if candidates[0].is_guessed and "weights" in model.capabilities:
        raise InputError(
            "The texts are conversations, but the tokenizer has no chat template. Give the "
            "tokenizer that training used as --tokenizer, or give the template: "
            '--template "User: {prompt}\\nAssistant: "',
            code="missing-chat-template",
        )
    is_known = config.template is not None or any(text.chat is not None for text in texts)
    if is_known or not (prompted_texts := [text for text in texts if text.prompt]):
        return candidates[0]
    if "log-probs" not in model.capabilities:
        use_chat = (
            isinstance(model, RemoteLanguageModel) and model.supports_chat and len(candidates) > 1
        )
        return PromptTemplate(CHAT_TEMPLATE_NAME, chat_tokenizer) if use_chat else candidates[0]
    step = max(1, len(prompted_texts) // TEMPLATE_SAMPLE_SIZE)
    sample = prompted_texts[::step][:TEMPLATE_SAMPLE_SIZE]
    scorer = _TemplateScorer(sample, model, reference, shard_runner)
    if not all(text.rejected for text in sample):
        return scorer.select_template(candidates)
    # After preference tuning, likelihood is too weak a signal to select an instruction template.
    key = scorer.compute_reward_margin if reference else partial(scorer.compute_likelihood, model)
    return max(candidates, key=key) if len(candidates) > 1 else candidates[0]


@dataclass
class _TemplateScorer:
    """Scores templates on a sample of texts."""

    texts: list[Text]
    model: LanguageModel
    reference: LanguageModel | None
    shard_runner: ShardRunner

    def compute_likelihood(self, model: LanguageModel, template: PromptTemplate) -> float:
        """Return the total log-probability of the responses under `model` and `template`."""
        passages = [template.render_passage(text) for text in self.texts]
        return float(self.shard_runner.score_passages([model], passages)[0]["log_p"].sum())

    def compute_reward_margin(self, template: PromptTemplate) -> float:
        """Return the total margin, which alignment raises even if it lowers both likelihoods."""
        chosen, rejected = (
            PairedTokenScores.from_responses(
                self.model,
                self.reference,
                [template.render_passage(text) for text in texts],
                self.shard_runner,
            )
            for texts in (self.texts, [text.rejected for text in self.texts if text.rejected])
        )
        return float(chosen.gain.sum() - rejected.gain.sum())

    def select_template(self, candidates: list[PromptTemplate]) -> PromptTemplate:
        """Return the best of `candidates`, unless an instruction template is clearly better.

        Some instruction templates help any model, so the reference's improvement is subtracted.
        """
        instruction_templates = [PromptTemplate(prompt) for prompt in INSTRUCTION_TEMPLATES]
        likelihoods = {
            template: self.compute_likelihood(self.model, template)
            for template in (*candidates, *instruction_templates)
        }
        plain = max(candidates, key=likelihoods.__getitem__)
        instructed = max(instruction_templates, key=likelihoods.__getitem__)
        gain = likelihoods[instructed] - likelihoods[plain]
        if gain > 0 and self.reference is not None:
            score_reference = partial(self.compute_likelihood, self.reference)
            gain -= max(0, score_reference(instructed) - score_reference(plain))
        return instructed if gain > MIN_TEMPLATE_GAIN_NATS * len(self.texts) else plain
