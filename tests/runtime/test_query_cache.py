"""`QueryCache` sends each query once, also across runs, and `QueryBudget` enforces its limit."""

import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from error_codes import raises_code

from leakmeter.errors import BudgetExhaustedError
from leakmeter.runtime import query_cache
from leakmeter.runtime.cache import CACHE_DIRECTORY_NAME
from leakmeter.runtime.context import ProgressReporter
from leakmeter.runtime.query_cache import QueryBudget, QueryCache, ResponseLog

pytestmark = pytest.mark.unit
QUIET_PROGRESS = ProgressReporter(quiet=True)


def open_cache(output_directory, key="model", **options):
    return QueryCache(ResponseLog(output_directory, key), **options)


def query_keys(cache, keys, batch_size=None):
    """Look up `keys`, whose responses are their upper case. Return the batches of computed keys."""
    batches = []

    def compute_batch(indices):
        batches.append("".join(keys[index] for index in indices[:batch_size]))
        return list(batches[-1].upper())

    assert cache.get_or_compute(list(keys), compute_batch) == list(keys.upper())
    return batches


def verify_keys(cache, keys, sample_size, *, is_reproduced):
    """Verify the resumed responses among `keys`, and return the sampled indices."""
    sampled_indices = []

    def repeat_queries(indices):
        sampled_indices.extend(indices)
        return is_reproduced

    cache.verify_resumed_responses(list(keys), sample_size, repeat_queries, QUIET_PROGRESS)
    return sampled_indices


def test_cache_computes_each_distinct_key_once():
    cache = QueryCache()
    assert query_keys(cache, "abab") == ["ab"]
    assert query_keys(cache, "cba") == ["c"]
    assert query_keys(cache, "ca") == []


def test_cache_requests_batches_until_no_key_is_missing():
    assert query_keys(QueryCache(), "abcade", batch_size=2) == ["ab", "cd", "e"]


def test_batches_before_an_error_stay_in_memory_and_in_the_log(tmp_path):
    def compute_batch(indices):
        if indices[0] > 0:
            raise ConnectionError
        return ["A"]

    cache = open_cache(tmp_path)
    with pytest.raises(ConnectionError):
        cache.get_or_compute(["a", "b"], compute_batch)
    resumed_cache = open_cache(tmp_path)
    assert resumed_cache.resumed_responses == {"a": "A"}
    assert query_keys(cache, "ab") == query_keys(resumed_cache, "ab") == ["b"]


def test_integer_keys_and_encoded_batches_are_restored_from_the_log(tmp_path):
    keys = [2**64 - 1, 0]
    options = {"decode_batch": lambda batch: batch["text"].split()}
    responses = open_cache(tmp_path, **options).get_or_compute(keys, lambda _: {"text": "yes no"})
    assert responses == ["yes", "no"]
    assert open_cache(tmp_path, **options).resumed_responses == {2**64 - 1: "yes", 0: "no"}


def test_log_is_not_resumed_under_another_key_or_format_version(tmp_path, monkeypatch):
    query_keys(open_cache(tmp_path), "a")
    assert open_cache(tmp_path, "other model").resumed_responses == {}
    monkeypatch.setattr(query_cache, "LOG_FORMAT_VERSION", query_cache.LOG_FORMAT_VERSION + 1)
    assert open_cache(tmp_path).resumed_responses == {}


def test_cache_without_log_key_writes_no_file(tmp_path):
    query_keys(open_cache(tmp_path, key=None), "a")
    assert not list(tmp_path.iterdir())


def test_log_is_readable_only_by_its_owner(tmp_path):
    query_keys(open_cache(tmp_path), "a")
    (log_path,) = (tmp_path / CACHE_DIRECTORY_NAME).iterdir()
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (log_path, log_path.parent)]
    assert modes == [0o600, 0o700]


def test_log_batch_writes_to_the_log_but_not_to_memory(tmp_path):
    cache = open_cache(tmp_path)
    cache.log_batch(["a"], ["A"])
    assert open_cache(tmp_path).resumed_responses == {"a": "A"}
    assert query_keys(cache, "a") == ["a"]


def test_verification_samples_evenly_spaced_resumed_keys_once(tmp_path):
    query_keys(open_cache(tmp_path), "abcde")
    cache = open_cache(tmp_path)
    assert verify_keys(cache, "xy", 3, is_reproduced=False) == []
    assert verify_keys(cache, "xabcdey", 3, is_reproduced=True) == [1, 3, 5]
    assert verify_keys(cache, "abcde", 3, is_reproduced=False) == []
    assert query_keys(cache, "abcde") == []


def test_failed_verification_clears_the_memory_and_deletes_the_log(tmp_path):
    query_keys(open_cache(tmp_path), "ab")
    cache = open_cache(tmp_path)
    assert verify_keys(cache, "ab", 5, is_reproduced=False) == [0, 1]
    assert (cache.resumed_responses, list(tmp_path.iterdir())) == ({}, [])
    assert query_keys(cache, "ab") == ["ab"]


def test_budget_allows_exactly_its_limit_and_does_not_charge_a_rejected_count():
    budget = QueryBudget(5, "rows")
    budget.spend(3)
    with raises_code("budget-exhausted") as error_info:
        budget.spend(3)
    assert "5 rows" in str(error_info.value)
    assert (budget.used, budget.remaining) == (3, 2)
    budget.spend(2)
    assert budget.remaining == 0


def test_require_checks_the_limit_without_spending():
    budget = QueryBudget(5)
    budget.require(5)
    with raises_code("budget-exhausted"):
        budget.require(6)
    assert budget.used == 0


def test_replay_reduces_remaining_but_not_the_spendable_count():
    budget = QueryBudget(2)
    budget.record_replay()
    assert (budget.used, budget.remaining) == (1, 1)
    budget.spend(2)
    with raises_code("budget-exhausted"):
        budget.spend()


def test_concurrent_spending_stops_at_the_limit():
    budget = QueryBudget(100)
    with ThreadPoolExecutor(4) as executor:
        errors = [
            future.exception() for future in [executor.submit(budget.spend) for _ in range(150)]
        ]
    assert sum(isinstance(error, BudgetExhaustedError) for error in errors) == 50
    assert budget.used == 100
