"""The auxiliary encoders of some attacks: a masked language model and a text embedder."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from leakmeter.errors import wrap_errors
from leakmeter.models.config import ModelConfig
from leakmeter.models.networks.devices import get_execution_device, use_onednn_matmul
from leakmeter.models.networks.loading import (
    load_with_auto_class,
    move_to_device,
    suppress_transformers_logging,
)

EMBEDDING_DROPOUT_RATE = 0.7
# Tokens this far apart barely affect each other, so they are perturbed in the same forward pass.
SUBSTITUTION_STRIDE_TOKENS = 8
SUBSTITUTION_TOP_K = 8

TextEdit = tuple[int, int, str]
"""A start offset, an end offset, and the text that replaces the characters between them."""


class AuxiliaryEncoder:
    """A frozen bidirectional model with its tokenizer."""

    auto_class = "AutoModel"

    def __init__(self, name: str, config: ModelConfig) -> None:
        with (
            wrap_errors(
                f"The auxiliary model {name} cannot be loaded",
                "Name another with --helper.",
                code="unreadable-auxiliary-model",
            ),
            suppress_transformers_logging(),
        ):
            self.module = move_to_device(
                load_with_auto_class(self.auto_class, name).requires_grad_(False), config
            )
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False
            )
        self.max_length = min(
            self.tokenizer.model_max_length, self.module.config.max_position_embeddings - 2
        )

    @property
    def device(self) -> torch.device:
        return get_execution_device(self.module)

    def tokenize_texts(self, texts: Sequence[str], **kwargs: Any) -> Any:
        """Return `texts` as a padded batch, truncated to `max_length` tokens."""
        return self.tokenizer(
            list(texts),
            padding=True,
            truncation=True,
            max_length=self.max_length,
            return_tensors="pt",
            **kwargs,
        )


class TextEmbedder(AuxiliaryEncoder):
    """Embeds texts as the normalized mean of their last hidden states."""

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return one unit vector per text."""
        inputs = self.tokenize_texts(texts).to(self.device)
        with use_onednn_matmul(self.device, self.module.parameters()):
            states = self.module(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
        return torch.nn.functional.normalize(states.sum(1)).cpu().numpy()


class TokenSubstituter(AuxiliaryEncoder):
    """A masked language model that proposes replacements for words."""

    auto_class = "AutoModelForMaskedLM"

    def propose_substitutions(
        self, text: str, count: int, rng: np.random.Generator
    ) -> list[TextEdit]:
        """Return the best `count` single-token edits, by p(replacement) / (1 - p(original)).

        Each token's embedding gets dropout instead of a mask, which preserves its meaning.
        """
        ids, positions, offsets = self._tokenize(text)
        candidates = []
        for remainder in range(SUBSTITUTION_STRIDE_TOKENS):
            if len(selected := positions[positions % SUBSTITUTION_STRIDE_TOKENS == remainder]):
                probabilities = self._compute_logits(ids, selected, rng).softmax(1)
                other_mass = 1 - probabilities.gather(1, ids[selected, None])
                scores, tokens = (probabilities / other_mass.clamp(min=1e-6)).topk(
                    SUBSTITUTION_TOP_K + 1
                )
                candidates += [
                    (score, edit)
                    for position, row_scores, row_tokens in zip(
                        selected, scores.tolist(), tokens.tolist(), strict=True
                    )
                    for score, token in zip(row_scores, row_tokens, strict=True)
                    if (edit := self._build_edit(text, offsets[position], token))
                ]
        edits = list(dict.fromkeys(edit for _, edit in sorted(candidates, reverse=True)))
        # An uncertain model proposes a period for any token, so word-for-word edits come first.
        edits.sort(key=lambda edit: not (text[edit[0] : edit[1]] + edit[2]).isalnum())
        return edits[:count]

    def sample_mask_fills(
        self, text: str, count: int, fraction: float, rng: np.random.Generator
    ) -> Iterator[list[TextEdit]]:
        """Yield `count` lists of edits that each resample `fraction` of the tokens, in pairs."""
        ids, positions, offsets = self._tokenize(text)
        pair_count = max(1, round(fraction * len(positions) / 2))
        for _ in range(count if len(positions) else 0):
            starts = rng.choice(len(positions), pair_count, replace=False)
            selected = positions[np.unique(np.minimum([starts, starts + 1], len(positions) - 1))]
            masked_ids = ids.clone()
            masked_ids[selected] = self.tokenizer.mask_token_id
            logits, tokens = self._compute_logits(masked_ids, selected).topk(SUBSTITUTION_TOP_K)
            ranks = (logits.cpu().numpy() + rng.gumbel(size=logits.shape)).argmax(axis=1)
            sampled_tokens = tokens.cpu().numpy()[np.arange(len(selected)), ranks].tolist()
            yield [
                edit
                for position, token in zip(selected, sampled_tokens, strict=True)
                if (edit := self._build_edit(text, offsets[position], token))
            ]

    def _tokenize(self, text: str) -> tuple[torch.Tensor, np.ndarray, list[list[int]]]:
        """Return the token ids, the positions of non-whitespace tokens, and all offsets."""
        encoding = self.tokenize_texts([text], return_offsets_mapping=True)
        offsets = encoding["offset_mapping"][0].tolist()
        positions = np.flatnonzero([bool(text[start:end].strip()) for start, end in offsets])
        return encoding["input_ids"][0].to(self.device), positions, offsets

    def _compute_logits(
        self,
        ids: torch.Tensor,
        positions: np.ndarray,
        dropout_rng: np.random.Generator | None = None,
    ) -> torch.Tensor:
        """Return the logits at `positions`, with embedding dropout if `dropout_rng` is set."""
        embeddings = self.module.get_input_embeddings()(ids)
        if dropout_rng is not None:
            keep_mask = (
                dropout_rng.random((len(positions), embeddings.shape[1])) > EMBEDDING_DROPOUT_RATE
            )
            embeddings[positions] *= (
                torch.from_numpy(keep_mask / (1 - EMBEDDING_DROPOUT_RATE)).float().to(embeddings)
            )
        position_hook = self.module.get_output_embeddings().register_forward_pre_hook(
            lambda _, args: args[0][:, positions]
        )
        with position_hook, use_onednn_matmul(self.device, self.module.parameters()):
            return self.module(inputs_embeds=embeddings[None]).logits[0]

    def _build_edit(self, text: str, offsets: list[int], token: int) -> TextEdit | None:
        start, end = offsets
        original = text[start:end].lstrip()
        replacement = re.sub(
            "^##", "", self.tokenizer.decode([token], skip_special_tokens=True).strip()
        )
        if not replacement or replacement.casefold() == original.casefold():
            return None
        # An uncased model would otherwise change the case as well.
        return (
            end - len(original),
            end,
            replacement[0].upper() + replacement[1:] if original[0].isupper() else replacement,
        )
