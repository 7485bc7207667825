"""Rendered records: the strings that a language model scores or continues."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from leakmeter.data.texts.record import WORD_PATTERN, Text


@dataclass(frozen=True)
class Passage:
    """A record rendered as in training, with the character ranges to score.

    Attributes:
        text: The rendered string.
        spans: The start and end offset of each scored range.
        has_chat_template: Whether a chat template rendered `text`, including its special tokens.
        source: The record that was rendered.
        response_spans: The start and end offset of each response as originally rendered, and the
            index of its message.
        is_template_guessed: Whether the record is a conversation whose template is unknown.
        context_spans: The ranges of the record's other content: other turns, tools and fields.
        dropped_keys: The kinds of content that the template omits. It is appended to `text`.
    """

    text: str
    spans: tuple[tuple[int, int], ...]
    has_chat_template: bool = False
    source: Text | None = None
    response_spans: tuple[tuple[int, int, int], ...] = ()
    is_template_guessed: bool = False
    context_spans: tuple[tuple[int, int], ...] = ()
    dropped_keys: frozenset[str] = frozenset()

    @classmethod
    def from_text(cls, text: str, context: str = "") -> Passage:
        """Return a passage in which `text` is scored, after an unscored `context`."""
        return cls(context + text, ((len(context), len(context) + len(text)),))

    @property
    def longest_span(self) -> tuple[int, int]:
        """The longest scored range, which attacks perturb or continue."""
        return max(self.spans, key=lambda span: span[1] - span[0])

    @property
    def response(self) -> str:
        """The text of `longest_span`."""
        return self.text[slice(*self.longest_span)]

    @property
    def word_matches(self) -> list[re.Match[str]]:
        """The words and punctuation of `response`, with their offsets in `text`."""
        return list(WORD_PATTERN.finditer(self.text, *self.longest_span))

    @property
    def midpoint_offset(self) -> int:
        """The offset at which the first half of the response's words ends."""
        words = self.word_matches
        return words[len(words) // 2 - 1].end() if len(words) > 1 else self.longest_span[0]

    def include_context(self) -> Passage:
        """Return the passage with the whole record scored, and not only the responses."""
        return replace(
            self, spans=tuple(sorted({*self.spans, *self.context_spans})), context_spans=()
        )

    def replace_range(self, start: int, end: int, replacement: str) -> Passage:
        """Return the passage with `text[start:end]`, within one scored range, replaced."""
        shift = len(replacement) - (end - start)
        return replace(
            self,
            text=self.text[:start] + replacement + self.text[end:],
            spans=tuple(
                (left + shift if left > start else left, right + shift if right >= end else right)
                for left, right in self.spans
            ),
        )

    def restrict_scored_range(self, start: int, end: int | None = None) -> Passage:
        """Return the passage truncated at `end`, with nothing before `start` scored."""
        end = len(self.text) if end is None else end
        return replace(
            self,
            text=self.text[:end],
            spans=tuple(
                (max(left, start), min(right, end))
                for left, right in self.spans
                if right > start and left < end
            ),
        )

    def prepend_text(self, prefix: str) -> Passage:
        """Return the passage after an unscored `prefix`."""
        return self._shift_to_text(prefix + self.text)

    def truncate_left(self, character_count: int) -> Passage:
        """Return the passage with only its last `character_count` characters."""
        return self._shift_to_text(self.text[-character_count:])

    def _shift_to_text(self, text: str) -> Passage:
        """Return the passage with `text`, which differs from the current text only at its start."""
        shift = len(text) - len(self.text)
        return replace(
            self,
            text=text,
            spans=tuple((start + shift, end + shift) for start, end in self.spans),
            response_spans=tuple(
                (start + shift, end + shift, turn) for start, end, turn in self.response_spans
            ),
        )

    def compute_scored_mask(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return which tokens overlap a scored range, given their start and end offsets.

        A token that spans the end of a prompt and the start of its response is scored.
        """
        # A tokenizer may trim the offsets of a whitespace token to zero width.
        overlaps = [
            np.where(starts == ends, starts <= right, starts < right) & (ends > left)
            for left, right in self.spans
        ]
        return np.any(overlaps, axis=0) if overlaps else np.zeros(len(starts), dtype=bool)

    def build_generation_prompt(self, end: int) -> GenerationPrompt:
        """Return `text[:end]` as a prompt for the model to continue."""
        for start, stop, turn in self.response_spans:
            if self.source and start <= end < stop:
                return GenerationPrompt(
                    self.text[:end],
                    self.has_chat_template,
                    self.source.messages[:turn],
                    end - start,
                    self.is_template_guessed,
                )
        return GenerationPrompt(self.text[:end], self.has_chat_template, [])


@dataclass(frozen=True)
class GenerationPrompt:
    """A text for a model to continue.

    Attributes:
        text: The rendered prompt.
        has_chat_template: Whether a chat template rendered `text`, including its special tokens.
        previous_messages: If `text` ends within a response, the messages before that response.
        response_prefix_length: The number of characters of that response in `text`.
        is_template_guessed: Whether `text` uses a guessed chat template.
    """

    text: str
    has_chat_template: bool
    previous_messages: list[dict[str, Any]]
    response_prefix_length: int = 0
    is_template_guessed: bool = False
