"""Parsing cell values and chat formats into what Hugging Face chat templates take."""

import ast
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from leakmeter.data.files import iter_strings, validate_text_length
from leakmeter.data.normalization import normalize_name
from leakmeter.errors import InputError

ChatMessage = dict[str, Any]
MEDIA_COUNT_KEY = "media_part_count"
"""The key under which a message counts its parts that are not text, such as images."""
_CALL_ROLES = ("function_call", "tool_call")
_ROLE_ALIASES = (
    dict.fromkeys(("human", "prompter"), "user")
    | dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", *_CALL_ROLES), "assistant")
    | dict.fromkeys(("observation", "function_response", "tool_response"), "tool")
)
_BODY_KEYS = ("content", "value", "parts")
_CONTENT_KEYS = ("content", "reasoning_content", "reasoning", "thinking", "tool_calls", "refusal")
_STRUCTURAL_KEYS = ("type", "id", "index")
_MIN_PROSE_WORD_COUNT = 5


def parse_string(value: Any) -> str:
    """Return a scalar `value` as a string, which is empty if the value is missing."""
    if not pd.api.types.is_scalar(value) or isinstance(value, bytes):
        raise InputError(
            f"a text must be a string, not {type(value).__name__}.", code="non-string-text"
        )
    text = "" if pd.isna(value) else str(value)
    validate_text_length(len(text))
    return re.sub("[\ud800-\udfff]", "\ufffd", text)  # Tokenizers reject lone surrogates.


def parse_container(value: Any) -> Any:
    """Parse a list or dict that a cell holds as JSON or as a repr. Other values are unchanged."""
    if isinstance(value, str) and value.lstrip()[:1] in ("", "[", "{"):
        for parse in (json.loads, lambda text: ast.literal_eval(text.replace("}\n {", "}, {"))):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value or "[]")
    return [] if value is None else value


def to_json_value(value: Any) -> Any:
    """Convert `value` to JSON types, without the null entries that Parquet adds to structs."""
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple | np.ndarray):
        return [to_json_value(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, bytes):  # Embedded images and audio are not text.
        return None
    return parse_string(value) if isinstance(value, str) else str(value)


def parse_messages(value: Any) -> list[ChatMessage]:
    """Parse a conversation in OpenAI's, ShareGPT's, Anthropic's or Gemini's format."""
    value = parse_container(value)
    if not isinstance(value, list | np.ndarray) or not all(
        isinstance(item, Mapping) for item in value
    ):
        raise InputError(
            'messages must be a list of {"role": ..., "content": ...}.', code="invalid-messages"
        )
    return [message for item in to_json_value(value) for message in _parse_message(item)]


def parse_system_prompt(value: Any) -> str:
    """Parse a string, a list of text parts, or Gemini's `systemInstruction`."""
    parsed = to_json_value(parse_container(value))
    parts = parsed.get("parts") if isinstance(parsed, dict) else parsed
    if isinstance(parts, list) and all(isinstance(part, dict) and "text" in part for part in parts):
        return "".join(parse_string(part["text"]) for part in parts)
    return parse_string(value)


def parse_tools(value: Any) -> list[Any]:
    """Parse tool definitions. Gemini's `functionDeclarations` become OpenAI's function tools."""
    parsed = to_json_value(parse_container(value))
    tools: list[Any] = []
    for tool in parsed if isinstance(parsed, list) else [parsed]:
        if isinstance(tool, dict):
            declarations = _normalize_keys(tool).get("functiondeclarations")
            tools += [*map(_wrap_function, declarations)] if declarations else [tool]
        else:
            tools += [{"description": text} for text in iter_strings(tool)]
    return tools


def get_content_keys(message: ChatMessage) -> list[str]:
    """Return the keys of `message` that hold text, as opposed to its role, ids and weights."""
    return [
        key
        for key, value in message.items()
        if any(
            key in _CONTENT_KEYS or len(text.split()) >= _MIN_PROSE_WORD_COUNT
            for text in list_content_strings(value)
        )
    ]


def map_content_strings(
    value: Any, convert: Callable[[str], Any], *, is_tool_arguments: bool = False
) -> Any:
    """Apply `convert` to each string in a JSON `value`, except those that templates branch on.

    Within a tool call's arguments (`is_tool_arguments`), every key and every number is content.
    """
    if isinstance(value, list):
        return [
            map_content_strings(item, convert, is_tool_arguments=is_tool_arguments)
            for item in value
        ]
    if isinstance(value, dict):
        return {
            key: item
            if key in _STRUCTURAL_KEYS and not is_tool_arguments
            else map_content_strings(
                item, convert, is_tool_arguments=is_tool_arguments or key == "arguments"
            )
            for key, item in value.items()
        }
    is_content = isinstance(value, str) or (is_tool_arguments and type(value) in (int, float))
    return convert(str(value)) if is_content else value


def list_content_strings(value: Any) -> list[str]:
    """Return the non-blank strings that `map_content_strings` would convert."""
    strings: list[str] = []
    map_content_strings(value, strings.append)
    return [text for text in strings if text.strip()]


def list_message_strings(message: ChatMessage) -> list[str]:
    """Return the non-blank strings under the content keys of `message`."""
    return list_content_strings([message[key] for key in get_content_keys(message)])


def _parse_message(fields: ChatMessage) -> list[ChatMessage]:
    """Return one message, preceded by a tool message for each tool result among its parts."""
    fields = {key.strip().lower(): value for key, value in fields.items()}
    # Gemini's role is optional, and defaults to the user.
    role = fields.pop("role", None) or fields.pop("from", "user" if "parts" in fields else None)
    if role is None or not fields.keys() & {*_BODY_KEYS, *_CONTENT_KEYS, "function_call"}:
        raise InputError('each message needs a "role" and a "content".', code="incomplete-message")
    role = str(role).lower().strip(" .:")
    bodies = [fields.pop(key) for key in _BODY_KEYS if key in fields]
    body = next((body for body in bodies if body not in ("", [])), "")
    message = {"role": _ROLE_ALIASES.get(role, role), "content": "", **fields}
    if "function_call" in message:
        _add_tool_calls(message, message.pop("function_call"))
    if role in _CALL_ROLES:
        _add_tool_calls(message, body)
        return [message]
    if message["role"] == "tool" and isinstance(body, dict):
        body = _serialize_tool_result(body)
    parts = body if isinstance(body, list) else [body]
    results = [result for part in parts if (result := _add_part(message, part))]
    is_empty = not get_content_keys(message) and MEDIA_COUNT_KEY not in message
    return results if results and is_empty else [*results, message]


def _add_part(message: ChatMessage, part: Any) -> ChatMessage | None:
    """Merge `part` into `message`, or return it as a tool message if it is a tool result."""
    if not isinstance(part, dict):
        message["content"] += parse_string(part)
        return None
    fields = _normalize_keys(part)
    part_type = fields.get("type")
    text = next((fields[key] for key in ("text", "value", "thinking") if key in fields), None)
    if response := fields.get("functionresponse"):
        return {
            "role": "tool",
            "content": _serialize_tool_result(response.get("response", "")),
            "name": response.get("name", ""),
        }
    if part_type == "tool_result":
        return _parse_message({"role": "tool", "content": fields.get("content", "")})[-1]
    if "functioncall" in fields or part_type in ("tool_use", *_CALL_ROLES):
        _add_tool_calls(message, fields.get("functioncall") or text or part)
    elif text is not None and (part_type in ("reasoning", "thinking") or fields.get("thought")):
        message["reasoning_content"] = message.get("reasoning_content", "") + parse_string(text)
    elif text is not None and part_type in (None, "text", "input_text", "output_text"):
        message["content"] += parse_string(text)
    elif message["role"] == "tool":
        message["content"] += _serialize_tool_result(part)
    else:
        message[MEDIA_COUNT_KEY] = message.get(MEDIA_COUNT_KEY, 0) + 1
    return None


def _add_tool_calls(message: ChatMessage, value: Any) -> None:
    """Add `value` to the tool calls of `message`, or to its content if it names no function."""
    parsed = to_json_value(parse_container(value))
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        message["content"] += _serialize_tool_result(value)
        return
    for call in calls:
        keys = (key for key in ("arguments", "args", "input", "parameters") if key in call)
        function = {"name": call["name"], "arguments": call.get(next(keys, "arguments"), {})}
        message.setdefault("tool_calls", []).append(_wrap_function(function))


def _wrap_function(function: Any) -> dict[str, Any]:
    return {"type": "function", "function": function}


def _serialize_tool_result(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _normalize_keys(fields: dict[str, Any]) -> dict[str, Any]:
    """Normalize the keys of `fields`, since Gemini accepts both camelCase and snake_case."""
    return {normalize_name(key): value for key, value in fields.items()}
