"""The record type of language model data, and word tokenization."""

import json
import re
from dataclasses import dataclass
from typing import Any

from leakmeter.data.texts.messages import (
    ChatMessage,
    get_content_keys,
    list_content_strings,
    list_message_strings,
)

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
WORD_PATTERN = re.compile(r"[^\W\u2e80-\u9fff]+|\S")
TERM_PATTERN = re.compile(r"[^\W\u2e80-\u9fff]+|[\u2e80-\u9fff]")


def tokenize_terms(text: str) -> list[str]:
    """Return the lower-case words of `text`, without punctuation."""
    return TERM_PATTERN.findall(text.lower())


@dataclass(frozen=True)
class Text:
    """A plain text, a prompt with its completion, or a conversation.

    Attributes:
        response: The plain text, or the completion.
        prompt: The prompt of a completion.
        chat: A conversation's messages, as JSON so that equal records compare equal.
        context: The number of leading messages that are not scored, whatever their role.
        rejected: In a preference pair, the same record with the rejected response.
        tools: A conversation's tool definitions, as JSON.
        fields: The name and the text of each other text field of the row.
    """

    response: str = ""
    prompt: str | None = None
    chat: str | None = None
    context: int = 0
    rejected: Text | None = None
    tools: str | None = None
    fields: tuple[tuple[str, str], ...] = ()

    @property
    def messages(self) -> list[ChatMessage]:
        """The record as a conversation."""
        if self.chat is not None:
            return json.loads(self.chat)
        prompt_messages = [] if self.prompt is None else [{"role": "user", "content": self.prompt}]
        return [*prompt_messages, {"role": "assistant", "content": self.response}]

    @property
    def scored_turn_indices(self) -> list[int]:
        """The indices of the assistant messages that training computes a loss on."""
        return [
            index
            for index, message in enumerate(self.messages)
            if index >= self.context
            and message["role"] == "assistant"
            and get_content_keys(message)
        ]

    @property
    def is_prompted(self) -> bool:
        """Whether the record has a prompt or turns, and so needs a template."""
        return self.prompt is not None or self.chat is not None

    @property
    def is_blank(self) -> bool:
        return not str(self).strip() or bool(self.rejected and self.rejected.is_blank)

    def to_entry(self) -> str | dict[str, Any]:
        """Return the record as a training script takes it: a string, or a dict in TRL's format."""
        if not self.is_prompted and self.rejected is None:
            return self.response
        entry = dict(self.fields) | ({"tools": json.loads(self.tools)} if self.tools else {})
        if self.chat is not None and not self.context:
            return entry | {"messages": self.messages}
        prompt, response = self._split_prompt_and_response()
        if self.rejected is None:
            return entry | {"prompt": prompt, "completion": response}
        _, rejected = self.rejected._split_prompt_and_response()
        return entry | {"prompt": prompt, "chosen": response, "rejected": rejected}

    def _split_prompt_and_response(self) -> tuple[str | list[ChatMessage], str | list[ChatMessage]]:
        if self.chat is None:
            return self.prompt or "", self.response
        return self.messages[: self.context], self.messages[self.context :]

    def __str__(self) -> str:
        if self.chat is None:
            strings = [message["content"] for message in self.messages]
        else:
            strings = [text for message in self.messages for text in list_message_strings(message)]
        strings += [value for _, value in self.fields]
        if self.rejected:
            strings.append(str(self.rejected))
        # Tool definitions come last: they are long, and controls read only a prefix.
        return "\n".join(strings + list_content_strings(json.loads(self.tools or "[]")))
