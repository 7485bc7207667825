"""The auxiliary models of costly attacks: text perturbers, embedders and shadow model trainers."""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from leakmeter.data.dataset import RecordDataset
from leakmeter.data.texts.record import Text
from leakmeter.models.config import ModelConfig
from leakmeter.models.language.base import LanguageModel, SamplingConfig
from leakmeter.models.language.loading import load_language_model, require_language_extra
from leakmeter.models.language.passage import Passage
from leakmeter.models.language.template import list_candidate_templates
from leakmeter.models.training import call_train_function

if TYPE_CHECKING:
    from leakmeter.models.language.encoders import TextEdit, TextEmbedder, TokenSubstituter
    from leakmeter.models.language.local import LocalLanguageModel

DEFAULT_AUXILIARY_MODELS = {
    "mask": "distilbert/distilbert-base-uncased",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "paraphrase": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "match": "google/siglip-base-patch16-224",
}
PARAPHRASE_PROMPT = "Rewrite this text in other words, keeping its meaning and length:\n\n"
MASK_FILL_FRACTION = 0.3


@dataclass
class AuxiliaryModels:
    """A masked language model, an embedder and a paraphraser, each loaded on first use.

    Attributes:
        model_overrides: By role, the models that replace those of `DEFAULT_AUXILIARY_MODELS`.
        model_config: The device and executor of the models.
        seed: The seed of all perturbations.
    """

    model_overrides: Mapping[Any, str] = field(default_factory=dict)
    model_config: ModelConfig = field(default_factory=ModelConfig)
    seed: int = 0

    @property
    def model_names(self) -> dict[str, str]:
        return DEFAULT_AUXILIARY_MODELS | dict(self.model_overrides)

    @cached_property
    def _substituter(self) -> TokenSubstituter:
        require_language_extra()
        from leakmeter.models.language.encoders import TokenSubstituter

        return TokenSubstituter(self.model_names["mask"], self.model_config)

    @cached_property
    def embedder(self) -> TextEmbedder:
        require_language_extra()
        from leakmeter.models.language.encoders import TextEmbedder

        return TextEmbedder(self.model_names["embed"], self.model_config)

    @cached_property
    def _paraphraser(self) -> LanguageModel:
        return load_language_model(
            self.model_names["paraphrase"],
            ModelConfig(self.model_config.device, executor=self.model_config.executor),
        )

    def preload_model(self, role: str) -> None:
        """Load the model for `role` now, so that workers receive it: they may lack its files."""
        attribute = {"mask": "_substituter", "embed": "embedder", "paraphrase": "_paraphraser"}
        getattr(self, attribute[role])  # Fills the cached property.

    def _create_rng(self, passage: Passage) -> np.random.Generator:
        return np.random.default_rng([self.seed, 7, zlib.crc32(passage.text.encode())])

    def generate_neighbors(self, passage: Passage, count: int) -> list[Passage]:
        """Return `count` variants with one token replaced, with repeats if too few edits exist."""
        edits = self._substituter.propose_substitutions(
            passage.response, count, self._create_rng(passage)
        )
        return _build_variants(passage, [[edit] for edit in edits], count)

    def generate_mask_filled_variants(self, passage: Passage, count: int) -> list[Passage]:
        """Return `count` variants in which `MASK_FILL_FRACTION` of the tokens are resampled."""
        edit_lists = self._substituter.sample_mask_fills(
            passage.response, count, MASK_FILL_FRACTION, self._create_rng(passage)
        )
        return _build_variants(passage, edit_lists, count)

    def generate_paraphrases(self, texts: Sequence[str]) -> list[str]:
        """Return a paraphrase of each text, or the text itself if the reply is empty."""
        max_token_count = max(len(self._paraphraser.tokenizer.tokenize(text)) for text in texts)
        replies = self.generate_responses(
            [PARAPHRASE_PROMPT + text for text in texts], max_token_count + 8, temperature=0.7
        )
        return [reply or text for reply, text in zip(replies, texts, strict=True)]

    def generate_responses(
        self, prompts: Sequence[str], max_tokens: int, temperature: float
    ) -> list[str]:
        """Return the paraphrase model's reply to each prompt, at most `max_tokens` long."""
        if not (requests := [Text("-", prompt) for prompt in prompts]):
            return []
        template = list_candidate_templates(requests, None, self._paraphraser.tokenizer)[0]
        generation_prompts = [
            passage.build_generation_prompt(passage.longest_span[0])
            for passage in map(template.render_passage, requests)
        ]
        replies = self._paraphraser.generate(
            generation_prompts, SamplingConfig(max_tokens, 1, temperature, self.seed)
        )
        return [reply.strip() for (reply,) in replies]


def _build_variants(
    passage: Passage, edit_lists: Iterable[Sequence[TextEdit]], count: int
) -> list[Passage]:
    """Apply each of `edit_lists` to `passage`, and repeat the results until there are `count`."""
    variants = [_apply_edits(passage, edits) for edits in edit_lists] or [passage]
    return [variants[index % len(variants)] for index in range(count)]


def _apply_edits(passage: Passage, edits: Sequence[TextEdit]) -> Passage:
    offset = passage.longest_span[0]
    for start, end, replacement in sorted(edits, reverse=True):
        passage = passage.replace_range(offset + start, offset + end, replacement)
    return passage


@dataclass(frozen=True)
class FineTuningTrainer:
    """A `Trainer` that fine-tunes a copy of the local model `base_model`."""

    base_model: LocalLanguageModel

    def train_model(
        self, dataset: RecordDataset[Passage], *, seed: int, thread_count: int | None
    ) -> LanguageModel:
        from leakmeter.models.language.fine_tuning import fine_tune_language_model

        return fine_tune_language_model(self.base_model, list(dataset), seed)


@dataclass(frozen=True)
class TextFunctionTrainer:
    """A `Trainer` that calls the user's `train(texts, seed)`.

    Attributes:
        tokenizer: The target's tokenizer, for a trained model that comes without one.
    """

    train_function: Callable[..., Any]
    tokenizer: Any
    model_config: ModelConfig

    def train_model(
        self, dataset: RecordDataset[Passage], *, seed: int, thread_count: int | None
    ) -> LanguageModel:
        entries = [passage.source.to_entry() for passage in dataset if passage.source]
        model = call_train_function(self.train_function, entries, seed, parameter_name="texts")
        return load_language_model(model, self.model_config, [model, self.tokenizer])
