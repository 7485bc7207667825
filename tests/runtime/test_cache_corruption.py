"""Corrupt cache entries are recomputed, and expired ones are evicted."""

import os

import numpy as np
import pytest
from output_directories import read_files, run_audit

from leakmeter.runtime.cache import CACHE_DIRECTORY_NAME, OutputCache
from leakmeter.runtime.query_cache import ResponseLog

pytestmark = [pytest.mark.unit, pytest.mark.usefixtures("stub_html")]
OUTPUTS = {"phi": np.arange(4.0), "texts": np.array(["a", "é"])}


def iter_corruptions(content):
    """Yield every truncation of `content`, and a copy with a flipped bit for every byte."""
    for index in range(len(content)):
        yield content[:index]
        yield content[:index] + bytes([content[index] ^ 1 << index % 8]) + content[index + 1 :]


def swap_contents(first_path, second_path):
    content = first_path.read_bytes()
    first_path.write_bytes(second_path.read_bytes())
    second_path.write_bytes(content)


def rewrite_phi(entry_path, transform):
    with np.load(entry_path) as archive:
        arrays = dict(archive)
    np.savez(entry_path, **arrays | {"phi": transform(arrays["phi"])})


def test_corrupt_entry_never_loads_as_different_outputs(tmp_path):
    (cache := OutputCache(tmp_path, "key")).save(0, OUTPUTS)
    (entry_path,) = tmp_path.iterdir()
    assert repr(cache.load(0)) == repr(OUTPUTS)
    for content in iter_corruptions(entry_path.read_bytes()):
        entry_path.write_bytes(content)
        assert repr(cache.load(0)) in ("None", repr(OUTPUTS))


def test_corrupt_log_yields_no_altered_entry_and_keeps_later_entries(tmp_path):
    entries = [{"text": "Yes", "p": 0.25}, {"text": "No", "p": 0.5}, {"text": "later"}]
    log = ResponseLog(tmp_path, "key")
    for entry in entries[:2]:
        log.append(entry)
    (log_path,) = (tmp_path / CACHE_DIRECTORY_NAME).iterdir()
    original = log_path.read_bytes()
    edits = original.replace(b"0.25", b"0.75"), original + b"\n[1]"
    for content in (*iter_corruptions(original), *edits):
        log_path.write_bytes(content)
        log.append(entries[2])
        *earlier_entries, last_entry = log.read_entries()
        assert all(entry in entries[:2] for entry in earlier_entries)
        assert last_entry == entries[2]


def test_log_written_under_another_key_is_ignored(tmp_path):
    logs = [ResponseLog(tmp_path, key) for key in "ab"]
    for log in logs:
        log.append({"text": "Yes"})
    swap_contents(*(tmp_path / CACHE_DIRECTORY_NAME).iterdir())
    assert [list(log.read_entries()) for log in logs] == [[], []]


@pytest.mark.parametrize(
    "corrupt_entries",
    [
        swap_contents,
        lambda path, _: rewrite_phi(path, np.negative),
        lambda path, _: rewrite_phi(path, lambda phi: phi[1:]),
    ],
    ids=["swapped", "other-values", "other-shape"],
)
def test_audit_recomputes_well_formed_entries_with_wrong_content(corrupt_entries, tmp_path):
    expected_scores, expected_files = run_audit(tmp_path).scores, read_files(tmp_path)
    corrupt_entries(*(tmp_path / CACHE_DIRECTORY_NAME).iterdir())
    assert run_audit(tmp_path).scores.equals(expected_scores)
    assert read_files(tmp_path) == expected_files


def test_audit_evicts_expired_unused_entries_and_partial_files(tmp_path, capsys):
    cache_directory = tmp_path / CACHE_DIRECTORY_NAME
    run_audit(tmp_path)
    used_paths = set(cache_directory.iterdir())
    OutputCache(cache_directory, "old").save(0, OUTPUTS)
    ResponseLog(tmp_path, "old").append({})
    expired_paths = set(cache_directory.iterdir())
    for path in expired_paths:
        os.utime(path, (0, 0))
    OutputCache(cache_directory, "recent").save(0, OUTPUTS)
    (recent_path,) = set(cache_directory.iterdir()) - expired_paths
    (cache_directory / f".{recent_path.name}.0123456789ab.partial").touch()
    run_audit(tmp_path)
    assert set(cache_directory.iterdir()) == used_paths | {recent_path}
    assert "2 of 2" in capsys.readouterr().err


def test_expired_server_responses_are_ignored(tmp_path):
    cache = OutputCache(tmp_path, "served", has_ttl=True).with_namespace("shard")
    log = ResponseLog(tmp_path, "url")
    cache.save(0, OUTPUTS)
    log.append({})
    assert cache.load(0)
    assert list(log.read_entries()) == [{}]
    for path in tmp_path.rglob("*.*.*"):
        os.utime(path, (0, 0))
    assert (cache.load(0), list(log.read_entries())) == (None, [])
