"""Inserting canaries into a copy of the training data, and the stored manifest."""

from pathlib import Path

import pandas as pd
import pytest
from error_codes import raises_code

import leakmeter
from leakmeter.data.texts.loading import read_text_records
from leakmeter.data_extraction.canaries import CanaryManifest

pytestmark = pytest.mark.unit

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures/memorization-v1"
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
WRITERS_BY_SUFFIX = {
    ".jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    ".json": lambda frame, path: frame.to_json(path, orient="records"),
    ".csv": lambda frame, path: frame.to_csv(path, index=False),
    ".parquet": lambda frame, path: frame.to_parquet(path),
}


@pytest.mark.parametrize(
    ("filename", "content", "expected_ending"),
    [
        ("a.txt", "one\n\ntwo\n", "."),
        ("a.csv", "text;split\none;test\ntwo;train\n", ";train"),
        ("a.jsonl", '"one"\n"two"\n', '"'),
    ],
)
def test_copy_preserves_original_lines_and_dialect(filename, content, expected_ending, tmp_path):
    (tmp_path / filename).write_text(content)
    files = leakmeter.canaries(tmp_path / filename, out=tmp_path / "out", repeats=1, count=1)
    lines = files.data.read_text().splitlines()
    (canary,) = (line for line in lines if "access code" in line)
    assert [line for line in lines if line != canary] == content.splitlines()
    assert canary.endswith(expected_ending)


@pytest.mark.parametrize("suffix", WRITERS_BY_SUFFIX)
@pytest.mark.parametrize(
    "entry",
    [
        {"Text": 'One, "two"\nthree'},
        {"instruction": "Add", "input": "1 1", "output": "2"},
        {"messages": CHAT},
        {"messages": CHAT[:1], "chosen": "Hello", "rejected": "Go"},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]},
        {"prompt": "Hi", "chosen": "Hello", "rejected": "Go"},
        {"chosen": CHAT, "rejected": [CHAT[0], CHAT[1] | {"content": "Go"}]},
    ],
)
def test_canaries_have_record_format_of_source(tmp_path, entry, suffix):
    frame = pd.DataFrame([entry | {"id": f"p{index}"} for index in range(5)])
    WRITERS_BY_SUFFIX[suffix](frame, source_path := tmp_path / f"a{suffix}")
    files = leakmeter.canaries(source_path, out=tmp_path / "out", repeats=[2], count=1)
    source_texts, copy_texts = (
        read_text_records(path, "texts")[0] for path in (source_path, files.data)
    )
    control, canary = CanaryManifest.load(files.canaries).texts
    assert [text for text in copy_texts if text != canary] == source_texts
    assert (copy_texts.count(canary), copy_texts.count(control)) == (2, 0)
    expected_roles = [message["role"] for message in source_texts[0].messages]
    assert [message["role"] for message in canary.messages] == expected_roles
    assert (canary.chat is None) == (source_texts[0].chat is None)


@pytest.mark.parametrize(
    ("source_name", "filename", "header"),
    [("a.txt", "a.txt", ""), ("a.csv", "a.csv", "text\n"), ("documents", "documents/a.txt", "")],
)
def test_latin_code_page_requires_encoding(source_name, filename, header, tmp_path):
    (tmp_path / "documents").mkdir()
    (tmp_path / filename).write_text(f"{header}The code is ń.", "cp1250")
    source, out = tmp_path / source_name, tmp_path / "out"
    with raises_code("ambiguous-encoding") as error_info:
        leakmeter.canaries(source, out=out)
    error_info.match(f"{source_name}.* encoding")
    assert not out.exists()
    files = leakmeter.canaries(source, out=out, encoding="cp1250")
    assert "The code is ń." in map(str, read_text_records(files.data, "texts")[0])


def test_cli_writes_private_manifest_and_refuses_to_overwrite(run_cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("\n".join(f"This is note {index}." for index in range(80)))
    assert run_cli("canaries notes.txt --count 1 --repeats 2")[0] == 0
    assert len(Path("leakmeter-canaries/notes.txt").read_text().splitlines()) == 82
    assert Path("leakmeter-canaries/canaries.json").stat().st_mode & 0o077 == 0
    exit_code, _, error = run_cli("canaries notes.txt")
    assert (exit_code, error.split()[-1]) == (2, "[canary-output-exists]")


def test_version_1_manifest_loads_and_its_report_renders_canaries():
    manifest = CanaryManifest.load(FIXTURE_DIRECTORY / "canaries.json")
    assert manifest.canaries
    for canary, text in zip(manifest.canaries, manifest.texts, strict=True):
        assert canary.secret in str(text)
    assert 'id="canaries"' in leakmeter.Report.load(FIXTURE_DIRECTORY).to_html()
