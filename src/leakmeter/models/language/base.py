"""The `LanguageModel` protocol, and its sampling settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeIs, runtime_checkable

import numpy as np

from leakmeter.models.language.passage import GenerationPrompt, Passage
from leakmeter.models.token_scores import TokenScorer

if TYPE_CHECKING:
    from leakmeter.models.language.local import LocalLanguageModel

ModelCapability = Literal["generation", "log-probs", "top-token", "weights"]


@dataclass(frozen=True)
class SamplingConfig:
    """How to generate text.

    Attributes:
        max_tokens: The maximum length of a continuation.
        sample_count: The number of continuations per prompt.
        temperature: The sampling temperature. 0 is greedy.
        seed: The seed of the sampling.
    """

    max_tokens: int
    sample_count: int = 1
    temperature: float = 0
    seed: int = 0


@runtime_checkable
class LanguageModel(TokenScorer[Sequence[Passage]], Protocol):
    """A local or remote model that scores and continues text.

    A passage may exceed `context_length`.

    Attributes:
        description: A short name for reports.
        capabilities: What the model exposes. Scoring requires "log-probs", and `generate` requires
            "generation".
        tokenizer: The Hugging Face tokenizer, or None for an endpoint.
        context_length: The maximum number of tokens in one forward pass or request.
        query_count: The number of passages scored and continuations generated so far.
    """

    description: str
    capabilities: frozenset[ModelCapability]
    tokenizer: Any
    context_length: int
    query_count: int

    @property
    def fingerprint(self) -> str:
        """The SHA-256 of everything known to determine the outputs. Caches are keyed by it."""

    def likelihoods(
        self,
        passages: Sequence[Passage],
        shared_prefix: Passage | None = None,
        *,
        return_sum: bool = False,
    ) -> np.ndarray:
        """Compute the log-likelihood of each passage's scored tokens.

        Args:
            passages: The texts, with the spans to score.
            shared_prefix: A passage with which most of `passages` share a prefix. The model may
                process that prefix only once.
            return_sum: Whether to return the sum of the log-probabilities instead of their mean.

        Returns:
            One value per passage, or NaN for a passage with no scored token.
        """

    def generate(
        self, generation_prompts: Sequence[GenerationPrompt], sampling: SamplingConfig
    ) -> list[list[str]]:
        """Continue each prompt.

        Args:
            generation_prompts: The texts to continue.
            sampling: The length, number and temperature of the continuations.

        Returns:
            For each prompt, `sampling.sample_count` continuations, without the prompt.
        """


def is_local_model(model: LanguageModel | None) -> TypeIs[LocalLanguageModel]:
    """Return whether the weights of `model` are in this process, without importing torch."""
    return model is not None and "weights" in model.capabilities
