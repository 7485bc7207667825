"""`AttackRunner.allocate_query_budget` admits attacks in order while the budget covers them."""

from dataclasses import replace

import pytest
from error_codes import raises_code

from leakmeter.core.attacks import load_attack_catalog
from leakmeter.core.result import SkipCause
from leakmeter.core.runner import AttackRunner

pytestmark = pytest.mark.unit

# The queries of each attack, in the order of `turn`. "shared" repeats those of "first".
QUERIES = {
    "first": set(range(10)),
    "costly": set(range(100, 150)),
    "shared": set(range(10)),
    "cheap": set(range(200, 205)),
}


def create_runner(requested_ids=None):
    prototype = load_attack_catalog("classifier")["loss"]
    attacks = [replace(prototype, id=name, turn=turn) for turn, name in enumerate(QUERIES)]
    return AttackRunner({attack.id: attack for attack in reversed(attacks)}, requested_ids)


def count_queries(attacks):
    return len(set().union(*(QUERIES[attack.id] for attack in attacks)))


def get_pending_ids(runner):
    return [attack.id for attack in runner.get_pending_attacks()]


@pytest.mark.parametrize(
    ("budget", "expected_ids"),
    [
        (float("inf"), ["first", "costly", "shared", "cheap"]),
        (65, ["first", "costly", "shared", "cheap"]),
        (64, ["first", "costly", "shared"]),
        (59, ["first", "shared", "cheap"]),
        (10, ["first", "shared"]),
        (9, ["cheap"]),
        (0, []),
    ],
)
def test_attacks_are_admitted_in_turn_order_and_shared_queries_count_once(budget, expected_ids):
    runner = create_runner()
    runner.allocate_query_budget(budget, count_queries)
    assert get_pending_ids(runner) == expected_ids
    assert set(runner.get_skipped_ids(SkipCause.OVER_BUDGET)) == QUERIES.keys() - expected_ids


def test_skipped_attack_reports_cause_and_shortfall():
    runner = create_runner()
    runner.allocate_query_budget(23, count_queries)
    result = runner.build_attack_result("costly")
    assert (result.status, result.skip_cause) == ("skipped", SkipCause.OVER_BUDGET)
    assert " 37 " in result.note


def test_explicit_attacks_set_priority_and_leave_others_pending():
    runner = create_runner()
    priority = [runner.attacks["cheap"], runner.attacks["first"]]
    runner.allocate_query_budget(10, count_queries, priority)
    assert get_pending_ids(runner) == ["costly", "shared", "cheap"]


def test_already_skipped_attack_uses_no_budget():
    runner = create_runner()
    runner.skip_attack(runner.attacks["costly"], "needs weights")
    runner.allocate_query_budget(60, count_queries)
    assert get_pending_ids(runner) == ["first", "shared", "cheap"]
    assert runner.skip_reasons["costly"].cause is SkipCause.UNMET_REQUIREMENT


def test_requested_attack_over_budget_is_error():
    with raises_code("attack-unavailable") as error_info:
        create_runner(["costly"]).allocate_query_budget(20, count_queries)
    error_info.match("costly")


def test_attack_over_budget_is_skipped_if_all_are_requested():
    runner = create_runner(["all"])
    runner.allocate_query_budget(20, count_queries)
    assert runner.get_skipped_ids(SkipCause.OVER_BUDGET) == ["costly"]
