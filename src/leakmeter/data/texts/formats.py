"""Detecting an entry's format (text, completion, chat or preference pair) and parsing it.

Text in the columns that the format does not use, such as `choices`, is attached to the record.
"""

import json
import operator
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from leakmeter.data.dataset import DatasetSplit
from leakmeter.data.files import iter_strings
from leakmeter.data.normalization import normalize_name
from leakmeter.data.texts.messages import (
    parse_container,
    parse_messages,
    parse_string,
    parse_system_prompt,
    parse_tools,
    to_json_value,
)
from leakmeter.data.texts.reader import RawEntry
from leakmeter.data.texts.record import Text
from leakmeter.data.texts.secrets import find_secrets
from leakmeter.errors import InputError, format_name_list

TEXT_FIELD_ALIASES = {
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "messages": ("messages", "conversations", "conversation", "contents"),
    "text": ("text",),
    "prompt": ("prompt", "instruction", "question", "query", "input", "inputs"),
    "completion": ("completion", "response", "output", "answer", "target", "targets"),
    "context": ("input", "context"),
    "system": ("system", "systemprompt", "systeminstruction"),
    "tools": ("tools", "functions"),
    "history": ("history",),
    "document": ("content", "document", "passage", "body"),
}
_PROMPT_CONTEXT_ROLES = ("context", "system", "history", "tools")
# The required and the optional field roles of each format. The first match is used.
_RECORD_FORMATS = (
    (("chosen", "rejected", "messages"), ("system", "tools")),
    (("chosen", "rejected"), ("prompt", *_PROMPT_CONTEXT_ROLES)),
    (("messages",), ("system", "tools")),
    (("text",), ()),
    (("prompt", "completion"), _PROMPT_CONTEXT_ROLES),
)
KNOWN_TEXT_FIELD_NAMES = [name for names in TEXT_FIELD_ALIASES.values() for name in names]

FieldMapping = dict[str, str]
"""The name of the entry's field for each role in `TEXT_FIELD_ALIASES`."""

MIN_TEXT_FIELD_CARDINALITY = 20
"""A field with fewer distinct values is a category, unless one of them is a sentence."""
MIN_SENTENCE_WORD_COUNT = 8

FlattenedRow = dict[str, str | list[str]]
"""The strings of one record by field name. The keys of a nested dict are joined with dots."""


def build_field_mapping(
    text_column: str | None, prompt_column: str | None = None, completion_column: str | None = None
) -> FieldMapping:
    """Return the columns that the user named, keyed by role."""
    if text_column is not None and (prompt_column is not None or completion_column is not None):
        raise InputError(
            "Give either --text-column, or --prompt-column and --completion-column.",
            code="conflicting-text-columns",
        )
    completion_key = normalize_name(completion_column or "")
    if prompt_column is not None and normalize_name(prompt_column) == completion_key:
        raise InputError(
            "--prompt-column and --completion-column must name different columns.",
            code="same-prompt-and-completion-column",
        )
    columns = {"text": text_column, "prompt": prompt_column, "completion": completion_column}
    return {role: name for role, name in columns.items() if name is not None}


def find_field_mapping(fields: Collection[str], named_columns: FieldMapping) -> FieldMapping | None:
    """Return the mapping of the first format that fits `fields` and `named_columns`, or None."""
    by_key = {normalize_name(field): field for field in fields}
    if any(normalize_name(name) not in by_key for name in named_columns.values()):
        return None
    field_by_role = {role: by_key[normalize_name(name)] for role, name in named_columns.items()}
    for role, names in TEXT_FIELD_ALIASES.items():
        unassigned = (
            by_key[name]
            for name in names
            if name in by_key and by_key[name] not in field_by_role.values()
        )
        if (field := next(unassigned, None)) is not None:
            field_by_role.setdefault(role, field)
    for required, optional in _RECORD_FORMATS:
        if named_columns.keys() <= set(required) <= field_by_role.keys():
            return {
                role: field_by_role[role]
                for role in (*required, *optional)
                if role in field_by_role
            }
    is_document = "document" in field_by_role and not named_columns
    return {"text": field_by_role["document"]} if is_document else None


def infer_field_mapping(entry: RawEntry, named_columns: FieldMapping) -> FieldMapping:
    """Return the field mapping of `entry`, given the columns that the user named.

    Non-empty fields take precedence, since a table gives every record all of its columns.

    Raises:
        InputError: If a named column is missing, or no format matches.
    """
    nonempty_fields = [
        name for name, value in entry.items() if not isinstance(value, str | None) or value
    ]
    # "contents" is Gemini's list of messages, but in retrieval corpora it is a document's text.
    contents = next((name for name in nonempty_fields if normalize_name(name) == "contents"), None)
    if contents and isinstance(parse_container(entry[contents]), str) and not named_columns:
        other_fields = [name for name in nonempty_fields if name != contents]
        return find_field_mapping(other_fields, {}) or {"text": contents}
    for fields in (nonempty_fields, entry):
        if mapping := find_field_mapping(fields, named_columns):
            return mapping
    by_key = {normalize_name(name): name for name in entry}
    if not named_columns and by_key.keys() == {"input", "label"}:  # WikiMIA
        return {"text": by_key["input"]}
    for role, name in named_columns.items():
        if normalize_name(name) not in by_key:
            raise InputError(
                f"there is no {name!r} for --{role}-column in {format_name_list(entry)}.",
                code="missing-column",
            )
    if named_columns:
        raise InputError(
            "--prompt-column and --completion-column must be set together.",
            code="incomplete-completion-columns",
        )
    raise InputError(
        f"none of {format_name_list(entry)} is known to hold a text. Name one with --text-column, "
        "or two with --prompt-column and --completion-column; or use text; prompt and completion; "
        "messages; or prompt, chosen and rejected.",
        code="unknown-text-format",
    )


def parse_text_record(entry: RawEntry, mapping: FieldMapping) -> Text:
    """Return the record in the fields of `entry` that `mapping` names."""
    values = {role: entry[field] for role, field in mapping.items()}
    tools = parse_tools(values.get("tools"))
    text = _build_text(values, is_chat=bool(tools))
    return _replace_on_both_sides(text, tools=json.dumps(tools)) if tools else text


def parse_string_or_messages(value: Any) -> Any:
    """Parse a field as a string or as messages, which a table cell stores serialized."""
    if isinstance(value, Mapping | list | np.ndarray):
        return parse_messages([value] if isinstance(value, Mapping) else value)
    if isinstance(value, str) and re.match(r"""\[\s*\{\s*['"](role|content|from)['"]""", value):
        with suppress(InputError):
            return parse_messages(value)
    return parse_string(value)


def attach_text_fields(
    inputs: Mapping[str, DatasetSplit],
) -> tuple[dict[str, DatasetSplit], list[str]]:
    """Add the text fields that all `inputs` have to their records.

    Fields are selected on the inputs together, so the selection does not depend on membership.

    Returns:
        The inputs, and the names of the text fields that only some have. Those cannot be scored,
        since their presence alone would separate the sets.
    """
    rows_by_role = {role: _read_rows(split) for role, split in inputs.items()}
    rows = [*chain.from_iterable(rows_by_role.values())]
    text_names = [name for name in dict.fromkeys(chain(*rows)) if _is_text_field(name, rows)]
    names_by_role = {role: set(chain(*rows_by_role[role])) for role in inputs}
    shared_names = [
        name for name in text_names if all(name in names for names in names_by_role.values())
    ]
    unscored_names = [
        name
        for name in text_names
        if name not in shared_names and name in names_by_role.get("members", ())
    ]
    used_columns = {*shared_names, *(name.partition(".")[0] for name in shared_names)}
    attached = {}
    for role, split in inputs.items():
        texts = [
            _add_fields(text, row, shared_names)
            for text, row in zip(split.features, rows_by_role[role], strict=True)
        ]
        attached[role] = replace(
            split,
            features=np.array(texts, object),
            unused_columns=[name for name in split.unused_columns if name not in used_columns],
        )
    return attached, unscored_names


def _build_text(values: dict[str, Any], *, is_chat: bool) -> Text:
    if "text" in values:
        return Text(parse_string(values["text"]))
    prompt = parse_string_or_messages(values.get("prompt"))
    if isinstance(prompt, str) and (context := parse_string(values.get("context"))):
        prompt = f"{prompt}\n\n{context}"
    if "messages" in values:
        prompt = parse_messages(values["messages"])
    preamble = _to_messages("system", parse_system_prompt(values.get("system")))
    for user_turn, assistant_turn in parse_container(values.get("history")):
        preamble += _to_messages("user", parse_string(user_turn))
        preamble += _to_messages("assistant", parse_string(assistant_turn))
    if preamble or is_chat:
        prompt = preamble + _to_messages("user", prompt)
    if "completion" in values:
        return _build_completion(prompt, parse_string_or_messages(values["completion"]))
    if "chosen" not in values:
        return Text(chat=json.dumps(prompt))
    chosen, rejected = (parse_string_or_messages(values[role]) for role in ("chosen", "rejected"))
    if type(chosen) is type(rejected) and (not prompt or isinstance(chosen, list)):
        # Each side may repeat the prompt.
        prefix_length = _get_common_prefix_length(chosen, rejected)
        prompt = chosen[:prefix_length] or prompt
        chosen, rejected = chosen[prefix_length:], rejected[prefix_length:]
    return replace(_build_completion(prompt, chosen), rejected=_build_completion(prompt, rejected))


def _to_messages(role: str, content: Any) -> Any:
    if not isinstance(content, str):
        return content
    return [{"role": role, "content": content}] if content else []


def _get_common_prefix_length(first: Any, second: Any) -> int:
    if isinstance(first, str):
        return max(0, os.path.commonprefix([first, second]).rfind(" "))  # noqa: RUF071
    is_equal = map(operator.eq, first[:-1], second[:-1], strict=False)
    return [*is_equal, False].index(False)


def _build_completion(prompt: Any, response: Any) -> Text:
    if isinstance(prompt, str) and isinstance(response, str):
        return Text(response, prompt or None)
    prompt_messages = _to_messages("user", prompt)
    messages = prompt_messages + _to_messages("assistant", response)
    return Text(chat=json.dumps(messages), context=len(prompt_messages))


def _read_rows(split: DatasetSplit) -> list[FlattenedRow]:
    table = pd.DataFrame(split.source_table)[split.unused_columns]
    return [
        dict(chain.from_iterable(map(_flatten_cell, split.unused_columns, cells, strict=True)))
        for cells in table.to_numpy(dtype=object)
    ]


def _flatten_cell(name: str, cell: Any) -> Iterator[tuple[str, str | list[str]]]:
    value = to_json_value(parse_container(cell))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten_cell(f"{name}.{key}", item)
    elif strings := [*iter_strings(value)]:
        yield name, strings if isinstance(value, list) else strings[0]


def _is_text_field(name: str, rows: list[FlattenedRow]) -> bool:
    distinct: set[str] = set()
    required_count = min(MIN_TEXT_FIELD_CARDINALITY, max(2, len(rows) // 2))
    for value in (row[name] for row in rows if name in row):
        strings = value if isinstance(value, list) else [*filter(_is_prose, [value])]
        distinct.update(strings)
        has_sentence = any(len(string.split()) >= MIN_SENTENCE_WORD_COUNT for string in strings)
        if has_sentence or len(distinct) >= required_count:
            return True
    return False


def _is_prose(value: str) -> bool:
    """Whether `value` is words or contact details, and not an id, a number, a date or a URL."""
    has_words = re.search(r"[^\W\d_]{2}", value) or len(re.findall(r"(?<!\S)[^\W\d_]", value)) > 1
    # Scripts without spaces make a whole sentence look like one token.
    is_identifier = value.isascii() and len(value.split()) == 1 and re.search(r"[\d/_]", value)
    if has_words and not is_identifier:
        return True
    return not value.isdigit() and any(
        secret.kind != "key" and secret.end - secret.start == len(value.strip())
        for secret in find_secrets(value)
    )


def _add_fields(text: Text, row: FlattenedRow, names: list[str]) -> Text:
    fields = tuple((name, "\n".join(iter_strings(row[name]))) for name in names if name in row)
    return _replace_on_both_sides(text, fields=fields)


def _replace_on_both_sides(text: Text, **changes: Any) -> Text:
    """Apply `changes` to `text`, and to its rejected side if it is a preference pair."""
    return replace(text, rejected=text.rejected and replace(text.rejected, **changes), **changes)
