"""Reading text records from each file format, container and record format."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
from error_codes import raises_code
from fuzzing import limit_examples
from hypothesis import given
from hypothesis import strategies as st

from leakmeter import InputError
from leakmeter.data.texts.loading import read_text_records
from leakmeter.data.texts.record import Text

pytestmark = pytest.mark.unit

EDGE_CASE_TEXTS = [
    ' She said, "no"; then left.\nA second line.',
    "Grüße aus München, für 1,50 €",
    "007",
    "NA",
    "=SUM(A1)\ttab",
]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "yes or no?"},
    {"role": "assistant", "content": " yes "},
    {"role": "user", "content": "Sure?"},
    {"role": "assistant", "content": "Quite sure."},
]


def read_texts(source, **columns):
    return read_text_records(source, "members", **columns)[0]


def write_csv(path, rows, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("has_id_column", [True, False])
def test_csv_preserves_texts_exactly(tmp_path, encoding, separator, has_id_column):
    rows = [["ID", "Text"], *([index, text] for index, text in enumerate(EDGE_CASE_TEXTS))]
    rows = [
        ["Support tickets, 2026"],
        [],
        *(row if has_id_column else row[1:] for row in rows),
        [],
        [],
    ]
    path = write_csv(tmp_path / "a.csv", rows, encoding, delimiter=separator)
    assert read_texts(path) == [Text(text) for text in EDGE_CASE_TEXTS]


@limit_examples(60)
@given(
    st.lists(st.text(st.sampled_from("ab é,;|\t\"'\n"), min_size=1).filter(str.strip), min_size=1)
)
def test_arbitrary_texts_round_trip_through_csv_and_json_lines(tmp_path_factory, texts):
    directory = tmp_path_factory.mktemp("texts")
    csv_path = write_csv(directory / "a.csv", [["id", "text"], *enumerate(texts)])
    assert (
        read_texts(csv_path)
        == read_texts(write_jsonl(directory / "a.jsonl", texts))
        == list(map(Text, texts))
    )


def test_space_after_each_separator_is_skipped(tmp_path):
    (tmp_path / "a.csv").write_text('id, text\n1, "one, two"\n')
    assert read_texts(tmp_path / "a.csv") == [Text("one, two")]


def test_unquoted_tsv_keeps_literal_quotes(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"Hello\n2\tthere" he said\n')
    assert read_texts(tmp_path / "a.tsv") == [Text('"Hello'), Text('there" he said')]


def test_record_format_is_inferred_per_row(tmp_path):
    rows = [
        ["text", "input", "target", "document"],
        ["a b", "", "", "x.pdf"],
        ["", "q", "r", "y.pdf"],
    ]
    assert read_texts(write_csv(tmp_path / "a.csv", rows)) == [Text("a b"), Text("r", "q")]
    with raises_code("unknown-text-format"):
        read_texts([{"input": "q", "reply": "r"}])
    assert read_texts([{"prompt": "q", "completion": '[{"role": "admin"}]'}])[0].chat is None


def test_system_prompt_and_history_are_not_scored():
    history = [[CHAT[1]["content"], CHAT[2]["content"]]]
    entries = [
        {
            "system": "Be brief.",
            "history": history,
            "instruction": "Sure?",
            "output": "Quite sure.",
        },
        {"conversations": CHAT[:-1], "chosen": CHAT[-1], "rejected": "No."},
    ]
    assert [(text.messages, text.scored_turn_indices) for text in read_texts(entries)] == [
        (CHAT, [4])
    ] * 2


def test_file_formats_and_in_memory_containers_give_same_texts(tmp_path):
    expected, frame = (
        [Text(text) for text in EDGE_CASE_TEXTS[:4]],
        pd.DataFrame({"Content": EDGE_CASE_TEXTS[:4]}),
    )
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    frame.to_json(tmp_path / "a.json", orient="records", indent=2)
    (tmp_path / "strings.jsonl").write_text("\n".join(map(json.dumps, EDGE_CASE_TEXTS[:4])))
    for source in (
        *tmp_path.iterdir(),
        frame,
        frame["Content"],
        np.array(EDGE_CASE_TEXTS[:4]),
        iter(EDGE_CASE_TEXTS[:4]),
    ):
        assert read_texts(source) == expected, source
    assert read_texts(frame.set_axis(["note"], axis=1), text_column="Note") == expected


def test_text_file_is_split_by_line_and_directory_by_file(tmp_path):
    (tmp_path / "a.txt").write_bytes(b" one two\r\n\r\nthree\r\n")
    assert read_texts(tmp_path / "a.txt") == [Text(" one two"), Text("three")]
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep" / "b.md").write_text("# Four")
    (tmp_path / ".DS_Store").write_bytes(b"\0\1")
    assert read_texts(tmp_path) == [Text(" one two\n\nthree\n"), Text("# Four")]
    (tmp_path / "c.png").write_bytes(b"\x89PNG\0\0")
    with pytest.raises(InputError, match=r"c\.png") as error_info:
        read_texts(tmp_path)
    assert error_info.value.code in ("not-plain-text", "undecodable-file")


def test_directory_of_shards_is_concatenated_unless_mixed_with_documents(tmp_path):
    (shards := tmp_path / "shards").mkdir()
    (shards / "_SUCCESS").touch()
    (shards / "README.md").write_text("A data set.")
    for index in (0, 1):
        write_jsonl(shards / f"{index}.jsonl", [f"text {index}"])
    assert read_texts(shards) == [Text("text 0"), Text("text 1")]
    (shards / "notes.txt").touch()
    with raises_code("mixed-directory"):
        read_texts(shards)


def test_conversation_serializations_give_same_messages(tmp_path):
    sharegpt_roles = {"system": "system", "user": "human", "assistant": "gpt"}
    share_gpt = [
        {"from": sharegpt_roles[message["role"]], "value": message["content"]} for message in CHAT
    ]
    parts = [
        message | {"content": [{"type": "text", "text": message["content"]}]} for message in CHAT
    ]
    frame = pd.DataFrame({"messages": [CHAT]})
    frame.to_csv(tmp_path / "a.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    pd.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "b.csv")
    for source in (
        [{"conversations": share_gpt}],
        [parts],
        *tmp_path.iterdir(),
        pd.read_parquet(tmp_path / "a.parquet"),
    ):
        assert read_texts(source)[0].messages == CHAT


def test_preference_prompt_may_be_explicit_or_implicit():
    question, chosen, rejected = (
        {"role": role, "content": content}
        for role, content in [("user", "Q"), ("assistant", "y"), ("assistant", "n")]
    )
    entries = [
        {"prompt": [question], "chosen": [chosen], "rejected": [rejected]},
        {"chosen": [question, chosen], "rejected": [question, rejected]},
        {"prompt": "Q", "chosen": [question, chosen], "rejected": [question, rejected]},
    ]
    assert [text.to_entry() for text in read_texts(entries)] == [entries[0]] * 3
    (implicit,) = read_texts([{"chosen": "The sky is blue", "rejected": "The sky is black"}])
    assert implicit.to_entry() == {"prompt": "The sky is", "chosen": " blue", "rejected": " black"}


def test_roles_are_normalized():
    chat = [{"role": "Human:", "content": "Hi"}, {"role": " AI ", "content": "Hello"}]
    assert read_text_records([chat], "members")[0][0].scored_turn_indices == [1]


@pytest.mark.parametrize(
    ("name", "content", "code", "location"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": ', "invalid-json", "line 2 "),
        ("a.jsonl", '{"text": "a"}\n{"title": "b"}', "unknown-text-format", "record 2.*'title'"),
        ("a.jsonl", '{"text": ["a"]}', "non-string-text", "record 1"),
        ("a.jsonl", '{"messages": [{"speaker": "a"}]}', "incomplete-message", "record 1"),
        ("a.jsonl", "", "no-records", ""),
        ("a.csv", "id,text\n1,one, two\n", "too-many-cells-in-record", "record 1"),
        ("a.csv", 'id,text\n1,"one\n2,two\n', "invalid-quoting", "line 2 "),
        ("a.csv", "one\ntwo\n", "missing-text-header", ""),
        ("a.pdf", "%PDF", "unknown-file-type", ""),
    ],
)
def test_invalid_text_file_error_names_cause_and_location(tmp_path, name, content, code, location):
    (tmp_path / name).write_text(content)
    with raises_code(code) as error_info:
        read_texts(tmp_path / name)
    error_info.match(f"{name}.*{location}")
