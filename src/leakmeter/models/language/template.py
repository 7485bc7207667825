"""Rendering records with a prompt or chat template, and locating their content in the result."""

import json
import os
import re
from dataclasses import dataclass, field
from typing import Any

from leakmeter.data.texts.messages import (
    ChatMessage,
    get_content_keys,
    list_content_strings,
    list_message_strings,
    map_content_strings,
    parse_container,
)
from leakmeter.data.texts.record import Text, tokenize_terms
from leakmeter.errors import InputError, format_name_list, wrap_errors
from leakmeter.models.language.passage import Passage

_SENTINEL = "\ue000"  # A private-use character, which no content begins or ends with.
MAX_MISSING_TERM_FRACTION = 0.1
"""Templates remove markers such as </think> from content that they otherwise keep."""

CHAT_TEMPLATE_NAME = "chat"
PROMPT_PLACEHOLDER = "{prompt}"
CONCATENATION_TEMPLATES = (
    PROMPT_PLACEHOLDER,
    PROMPT_PLACEHOLDER + "\n",
    PROMPT_PLACEHOLDER + " ",
    PROMPT_PLACEHOLDER + "\n\n",
)
_ALPACA_TEMPLATE = f"### Instruction:\n{PROMPT_PLACEHOLDER}\n\n### Response:\n"
# The prompt formats of common tutorials and datasets.
INSTRUCTION_TEMPLATES = (
    _ALPACA_TEMPLATE,
    "Below is an instruction that describes a task. Write a response that appropriately completes "
    f"the request.\n\n{_ALPACA_TEMPLATE}",
    f"### Question: {PROMPT_PLACEHOLDER}\n### Answer: ",
    f"### Human: {PROMPT_PLACEHOLDER}\n### Assistant: ",
    f"Question: {PROMPT_PLACEHOLDER}\nAnswer: ",
    f"Q: {PROMPT_PLACEHOLDER}\nA: ",
    f"User: {PROMPT_PLACEHOLDER}\nAssistant: ",
    f"[INST] {PROMPT_PLACEHOLDER} [/INST] ",
)
_PLACEHOLDER_PATTERN = re.compile(r"\{([\w.]+)\}")


@dataclass
class PassageBuilder:
    """A rendered record under construction.

    Attributes:
        segments: The start and end of each piece of content, and the index of its message if any.
        dropped_keys: The kinds of content that the template omitted.
    """

    text: str = ""
    has_chat_template: bool = False
    segments: list[tuple[int, int, int | None]] = field(default_factory=list)
    dropped_keys: set[str] = field(default_factory=set)

    def append_content(self, content: str, turn_index: int | None = None, prefix: str = "") -> None:
        """Append `prefix`, which is not scored, and then `content`."""
        start = len(self.text) + len(prefix)
        self.text += prefix + content
        if content.strip():
            self.segments.append((start, len(self.text), turn_index))

    def append_dropped(self, key: str, strings: list[str]) -> None:
        """Append content that the template omitted, so that a leak in it can still be found."""
        if strings:
            self.dropped_keys.add(key)
            self.append_content("\n".join(strings), prefix="\n")

    def to_passage(self, source: Text, *, is_template_guessed: bool) -> Passage:
        """Build the passage. In a record without a response, all content is scored."""
        response_turns = set(source.scored_turn_indices)
        response_spans = sorted(
            (start, end, turn)
            for start, end, turn in self.segments
            if turn is not None and turn in response_turns
        )
        spans = tuple((start, end) for start, end, _ in response_spans)
        context_spans = tuple(sorted({(start, end) for start, end, _ in self.segments} - {*spans}))
        return Passage(
            self.text,
            spans or context_spans,
            self.has_chat_template,
            source,
            tuple(response_spans),
            is_template_guessed,
            context_spans if spans else (),
            frozenset(self.dropped_keys),
        )


def render_chat(tokenizer: Any, text: Text) -> PassageBuilder:
    """Apply the chat template of `tokenizer`, and locate each message's content and the tools.

    Templates trim and escape content, so it is located by what changes when it is replaced.
    """
    messages, tools = text.messages, json.loads(text.tools or "null")
    try:
        rendered = _apply_template(tokenizer, messages, tools)
    except InputError:  # OpenAI's format has arguments as JSON, and some templates need a dict.
        messages = [*map(_parse_arguments, messages)]
        rendered = _apply_template(tokenizer, messages, tools)
    builder = PassageBuilder(rendered, has_chat_template=True)

    def locate_content(key: str, value: Any, turn: int | None, replaced: str) -> None:
        strings = list_content_strings(value)
        start = _count_shared_prefix(rendered, replaced)
        end = len(rendered) - _count_shared_prefix(rendered[start:][::-1], replaced[start:][::-1])
        if start < end:
            builder.segments.append((start, end, turn))
            strings = [string for string in strings if not _is_rendered(string, rendered)]
        builder.append_dropped(key, strings)

    for turn, message in enumerate(messages):
        for key in get_content_keys(message):
            masked = message | {key: map_content_strings(message[key], lambda _: _SENTINEL)}
            variant = [*messages[:turn], masked, *messages[turn + 1 :]]
            locate_content(key, message[key], turn, _apply_template(tokenizer, variant, tools))
    if tools:
        # Templates abridge JSON schemas, so only a tool that is absent altogether is dropped.
        names = [tool.get("function", tool).get("name", tool) for tool in tools]
        replaced = _apply_template(
            tokenizer, messages, map_content_strings(tools, lambda _: _SENTINEL)
        )
        locate_content("tools", tools if replaced == rendered else names, None, replaced)
    return builder


@dataclass(frozen=True)
class PromptTemplate:
    """A format in which records are rendered as passages.

    Attributes:
        prompt: "chat", or the text before a completion, containing {prompt} and any {field}.
        tokenizer: The tokenizer whose chat template is used, if there is one.
    """

    prompt: str
    tokenizer: Any = field(default=None, hash=False)

    @property
    def is_guessed(self) -> bool:
        """Whether conversations are rendered in a generic format, for lack of a chat template."""
        return self.prompt == CHAT_TEMPLATE_NAME and self.tokenizer is None

    def render_passage(self, text: Text) -> Passage:
        """Render all of `text`. Content that the template omits is appended after the last turn.

        There a causal model scores it in the same pass, with no effect on the responses' scores.
        """
        if text.chat is None and (text.prompt is None or self.prompt != CHAT_TEMPLATE_NAME):
            builder = PassageBuilder()
            if text.prompt is not None:
                self._append_prompt(builder, text.prompt, text)
            builder.append_content(text.response, turn_index=len(text.messages) - 1)
        elif self.tokenizer is None:
            builder = self._render_without_chat_template(text)
        else:
            builder = render_chat(self.tokenizer, text)
        for _, value in text.fields:
            if value not in builder.text:
                builder.append_content(value, prefix="\n")
        return builder.to_passage(text, is_template_guessed=self.is_guessed and text.is_prompted)

    def _append_prompt(self, builder: PassageBuilder, prompt: str, text: Text) -> None:
        values = dict(text.fields) | {"prompt": prompt}
        for index, piece in enumerate(_PLACEHOLDER_PATTERN.split(self.prompt)):
            if index % 2:
                builder.append_content(values.get(piece, ""))
            else:
                builder.text += piece

    def _render_without_chat_template(self, text: Text) -> PassageBuilder:
        builder = PassageBuilder()
        for turn, message in enumerate(text.messages):
            content = "\n".join(list_message_strings(message))
            if self.prompt == CHAT_TEMPLATE_NAME:
                builder.append_content(
                    content, turn, prefix=("\n" if turn else "") + f"{message['role']}: "
                )
            elif message["role"] == "user":
                self._append_prompt(builder, content, text)
            else:
                builder.append_content(content, turn)
                builder.text += "\n"
        builder.append_dropped("tools", list_content_strings(json.loads(text.tools or "[]")))
        return builder


def list_candidate_templates(
    texts: list[Text], requested_template: str | None, tokenizer: Any
) -> list[PromptTemplate]:
    """List the formats in which training may have rendered the records.

    Args:
        texts: The records.
        requested_template: The value of `--template`, which is then the only candidate.
        tokenizer: The model's tokenizer, or None.

    Returns:
        At least one template. `INSTRUCTION_TEMPLATES` are not included.

    Raises:
        InputError: If `requested_template` lacks {prompt} or has an unknown placeholder.
    """
    chat_tokenizer = tokenizer if getattr(tokenizer, "chat_template", None) else None
    chat_template = PromptTemplate(CHAT_TEMPLATE_NAME, chat_tokenizer)
    field_names = [*dict.fromkeys(name for text in texts for name, _ in text.fields)]
    if requested_template not in (None, CHAT_TEMPLATE_NAME):
        prefix = re.split(r"\{(?:completion|response|output|answer)\}", str(requested_template))[0]
        if set(_PLACEHOLDER_PATTERN.findall(prefix)) - set(field_names) != {"prompt"}:
            exceptions = f", apart from the text fields {format_name_list(field_names)}"
            raise InputError(
                "--template must be chat, or the text before a completion, with "
                f"{PROMPT_PLACEHOLDER} as its only placeholder{exceptions if field_names else ''}.",
                code="invalid-template",
            )
        return [PromptTemplate(prefix.replace("\\n", "\n"))]
    if requested_template == CHAT_TEMPLATE_NAME or any(text.chat is not None for text in texts):
        return [chat_template]
    if all(text.prompt is None for text in texts):
        return [PromptTemplate(PROMPT_PLACEHOLDER)]
    has_separators = all(
        text.prompt[-1].isspace() or text.response[:1].isspace() for text in texts if text.prompt
    )
    formats = list(CONCATENATION_TEMPLATES[:1] if has_separators else CONCATENATION_TEMPLATES)
    field_placeholders = (f"{{{name}}}" for name in field_names)
    if field_lines := "\n".join(filter(_PLACEHOLDER_PATTERN.fullmatch, field_placeholders)):
        formats += [
            f"{PROMPT_PLACEHOLDER}\n{field_lines}\n",
            f"{field_lines}\n{PROMPT_PLACEHOLDER}\n",
        ]
    templates = [*map(PromptTemplate, formats)]
    return templates if chat_tokenizer is None else [chat_template, *templates]


def _apply_template(tokenizer: Any, messages: list[ChatMessage], tools: Any) -> str:
    with wrap_errors(
        "The model's chat template rejects a conversation",
        "Check the order and the roles of its messages.",
        code="chat-template-failed",
        redact=True,
    ):
        return str(tokenizer.apply_chat_template(messages, tools=tools, tokenize=False))


def _parse_arguments(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_parse_arguments, value)]
    if not isinstance(value, dict):
        return value
    return {
        key: parse_container(item) if key == "arguments" else _parse_arguments(item)
        for key, item in value.items()
    }


def _count_shared_prefix(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _is_rendered(content: str, rendered: str) -> bool:
    if content.strip() in rendered or json.dumps(content)[1:-1] in rendered:
        return True
    content_terms, lowercase = tokenize_terms(content), rendered.lower()
    missing_count = sum(term not in lowercase for term in content_terms)
    return missing_count <= MAX_MISSING_TERM_FRACTION * len(content_terms)
