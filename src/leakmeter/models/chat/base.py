"""The request, response and target types that all chat adapters share."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from pydantic import BaseModel, TypeAdapter, ValidationError, field_validator

ZERO_PROBABILITY_LOG_PROB = -9999.0
MAX_ABSOLUTE_LOG_PROB = 50


@dataclass(frozen=True)
class ChatRequest:
    """A prompt and its sampling settings. A target ignores the settings that it does not support.

    Attributes:
        sample_index: Distinguishes repeated samples for the same prompt.
        image_id: Identifies the image in cache keys.
        image_url: The image as a data URL.
    """

    text: str
    max_tokens: int = 16
    temperature: float = 0
    sample_index: int = 0
    image_id: str = ""
    image_url: str | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class ChatResponse:
    """A target's response to one request.

    Attributes:
        refusal_reason: Why there is no text: a filter's status, or a function's exception.
        yes_log_odds: The log-odds of Yes against No at the first word. None without
            log-probabilities.
        mean_log_prob: The tokens' mean log-probability. None without log-probabilities.
        source_text: Any other text in the response, such as retrieved sources.
    """

    text: str = ""
    refusal_reason: str | None = None
    yes_log_odds: float | None = None
    mean_log_prob: float | None = None
    source_text: str = ""

    @property
    def visible_text(self) -> str:
        """All text that the client receives."""
        return f"{self.text} {self.source_text}"

    @classmethod
    def from_completion(cls, text: Any, logprobs: Any = None) -> ChatResponse:
        """Build a response from a completion, without its `<think>` section.

        Args:
            text: The generated text, or None.
            logprobs: Entries with `token`, `logprob` and `top_logprobs`, as in OpenAI's API.
                Any other format is ignored, and the text is still used.
        """
        text = str(text or "").rpartition("</think>")[2]
        try:
            entries = logprobs.get("content") if isinstance(logprobs, dict) else logprobs
            tokens = _TOKEN_LIST_ADAPTER.validate_python(entries or [])
        except ValidationError:
            tokens = []
        if not tokens:
            return cls(text)
        mean_log_prob = np.mean([max(token.logprob, -MAX_ABSOLUTE_LOG_PROB) for token in tokens])
        return cls(
            text, yes_log_odds=_compute_yes_log_odds(tokens), mean_log_prob=float(mean_log_prob)
        )


class ChatTarget(Protocol):
    """A system that answers text requests.

    Attributes:
        description: Its name in reports.
        jobs: The maximum number of threads that may call `get_response` concurrently.
    """

    description: str
    jobs: int

    def get_response(self, request: ChatRequest) -> ChatResponse:
        """Send `request`. If it is refused, return a response with a `refusal_reason`."""


class _TokenLogProb(BaseModel):
    token: str
    logprob: float
    top_logprobs: list[_TokenLogProb] | None = None

    @field_validator("logprob", mode="wrap")
    @classmethod
    def _clip_log_prob(cls, value: Any, parse_float: Callable[[Any], float]) -> float:
        """Return a finite log-probability. JSON has no -inf, so some servers write null."""
        logprob = ZERO_PROBABILITY_LOG_PROB if value is None else parse_float(value)
        return min(logprob, 0) if logprob > ZERO_PROBABILITY_LOG_PROB else ZERO_PROBABILITY_LOG_PROB


_TOKEN_LIST_ADAPTER = TypeAdapter(list[_TokenLogProb])


def _compute_yes_log_odds(tokens: list[_TokenLogProb]) -> float:
    # An empty token or a quotation mark may precede the first word.
    first = next((entry for entry in tokens if re.search(r"\w", entry.token)), tokens[0])
    log_probs = {entry.token: entry.logprob for entry in (first, *(first.top_logprobs or ()))}
    # An upper bound on the log-probability of a token that is not listed.
    unlisted_log_prob = (
        min(log_probs.values()) if len(log_probs) > 1 else np.log(1e-6 - np.expm1(first.logprob))
    )
    yes_log_prob, no_log_prob = (
        np.logaddexp.reduce(
            [p for token, p in log_probs.items() if re.sub("[^a-z]", "", token.lower()) == word]
            or [unlisted_log_prob]
        )
        for word in ("yes", "no")
    )
    return float(np.clip(yes_log_prob - no_log_prob, -MAX_ABSOLUTE_LOG_PROB, MAX_ABSOLUTE_LOG_PROB))
