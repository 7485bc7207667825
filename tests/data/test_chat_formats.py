"""Parsing chat formats, named columns and additional text fields."""

import json

import pandas as pd
import pytest
from error_codes import raises_code

import leakmeter
from leakmeter.data.dataset import DataConfig
from leakmeter.data.texts.loading import load_corpus, read_text_records
from leakmeter.data.texts.record import Text
from leakmeter.data_extraction.canaries import CanaryManifest

pytestmark = pytest.mark.unit

FUNCTION = {"name": "lookup", "description": "Finds an order."}
CALL = {"name": "lookup", "arguments": {"order": "blue kettle"}}
RESULT = {"status": "sent"}
EXPECTED_MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Where is it?"},
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": json.dumps(RESULT)},
    {"role": "assistant", "content": "On its way."},
]
TOOLS = [{"type": "function", "function": FUNCTION}]


def build_typed_message(role, kind, **fields):
    return {"role": role, "content": [{"type": kind, **fields}]}


FORMATS = {
    "openai": {
        "messages": [
            {key: value for key, value in message.items() if value} for message in EXPECTED_MESSAGES
        ],
        "tools": TOOLS,
    },
    "sharegpt": {
        "system": "Be brief.",
        "conversations": [
            {"from": "human", "value": "Where is it?"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": json.dumps(RESULT)},
            {"from": "gpt", "value": "On its way."},
        ],
        "tools": json.dumps(TOOLS),
    },
    "parts with value": {
        "messages": [
            build_typed_message("system", "text", value="Be brief."),
            build_typed_message("user", "text", value="Where is it?"),
            build_typed_message("assistant", "tool_call", value=json.dumps(CALL)),
            build_typed_message("tool", "text", value=json.dumps(RESULT)),
            build_typed_message("assistant", "text", value="On its way."),
        ],
        "tools": TOOLS,
    },
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            {"role": "user", "content": "Where is it?"},
            build_typed_message("assistant", "tool_use", name="lookup", input=CALL["arguments"]),
            build_typed_message("user", "tool_result", content=json.dumps(RESULT)),
            build_typed_message("assistant", "text", text="On its way."),
        ],
        "tools": TOOLS,
    },
    "gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
        "contents": [
            {"role": "user", "parts": [{"text": "Where is it?"}]},
            {
                "role": "model",
                "parts": [{"functionCall": {"name": "lookup", "args": CALL["arguments"]}}],
            },
            {"parts": [{"functionResponse": {"name": "lookup", "response": RESULT}}]},
            {"role": "model", "parts": [{"text": "On its way."}]},
        ],
        "tools": [{"functionDeclarations": [FUNCTION]}],
    },
}


def read_texts(source, **columns):
    return read_text_records(source, "members", **columns)[0]


@pytest.mark.parametrize("name", FORMATS)
def test_chat_formats_give_the_same_messages_and_tools(name, tmp_path):
    frame = pd.DataFrame([FORMATS[name]])
    frame.to_csv(tmp_path / "chat.csv", index=False)
    if name != "anthropic":  # Parquet cannot hold both strings and lists in one field.
        frame.to_parquet(tmp_path / "chat.parquet")
    for source in ([FORMATS[name]], *tmp_path.iterdir()):
        (text,) = read_texts(source)
        messages = [
            {key: value for key, value in message.items() if key != "name"}
            for message in text.messages
        ]
        assert (messages, json.loads(text.tools)) == (EXPECTED_MESSAGES, TOOLS)
        assert text.scored_turn_indices == [2, 4]


@pytest.mark.parametrize("name", FORMATS)
def test_canaries_are_inserted_in_each_chat_format(name, tmp_path):
    (path := tmp_path / "chats.jsonl").write_text(json.dumps(FORMATS[name]))
    files = leakmeter.canaries(path, out=tmp_path / "out", repeats=1, count=1)
    assert CanaryManifest.load(files.canaries).texts[1] in read_texts(files.data)
    assert name != "gemini" or '"content"' not in files.data.read_text()


def test_string_contents_field_is_plain_text():
    assert read_texts([{"id": "1", "contents": "A document."}]) == [Text("A document.")]


COMPLETION_ENTRY = {"Ticket": "q", "Reply": "r", "text": "other"}


def test_named_prompt_and_completion_columns_take_precedence():
    expected = [Text("r", "q")]
    assert (
        read_texts([COMPLETION_ENTRY], prompt_column="ticket", completion_column="reply")
        == expected
    )
    assert read_texts([{"question": "q", "reply": "r"}], completion_column="reply") == expected


@pytest.mark.parametrize(
    ("columns", "code"),
    [
        ({}, "incomplete-completion-columns"),
        ({"completion_column": "absent"}, "missing-column"),
        ({"completion_column": "Ticket"}, "same-prompt-and-completion-column"),
        ({"text_column": "text"}, "conflicting-text-columns"),
    ],
)
def test_invalid_column_options_are_rejected(columns, code):
    with raises_code(code):
        read_texts([COMPLETION_ENTRY], prompt_column="ticket", **columns)


def test_text_fields_are_attached_and_metadata_is_unused():
    rows = [
        {
            "question": f"Which city is number {index}?",
            "answer": "A",
            "choices": {
                "text": [f"{word} {index}" for word in ("north", "south")],
                "label": ["A", "B"],
            },
            "phone": f"212-555-{1000 + index}",
            "id": f"row-{index}",
            "url": f"https://example.org/{index}",
            "created": f"2026-01-01 10:{index:02}",
            "subject": "World history",
        }
        for index in range(40)
    ]
    sources = {"members": rows[:20], "non-members": rows[20:]}
    corpus = load_corpus(sources, DataConfig(), read_text_records, include_fields=True)
    assert {tuple(dict(text.fields)) for text in corpus.texts} == {("choices.text", "phone")}
    assert corpus.splits["members"].unused_columns == ["id", "url", "created", "subject"]
