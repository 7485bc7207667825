"""The query budget and the verdict of `extract`, with each attack run alone."""

import numpy as np
import pytest
from extraction_effort import limit_optimizer_steps
from extraction_targets import RecordingFunction, make_classification_data, train_regression_tree
from scipy.special import softmax

import leakmeter
from leakmeter.attacks import Need, load_attack_catalog
from leakmeter.model_extraction.inputs import MAX_REPEAT_QUERIES
from leakmeter.testing.scenarios import create_default_scenarios

ATTACKS = load_attack_catalog("extraction")
X = make_classification_data()[0]
CHECK_QUERY_COUNT = 400


@pytest.fixture(autouse=True)
def short_fits(monkeypatch):
    limit_optimizer_steps(monkeypatch)


def run_extraction(attack_id, predict, budget):
    """Return the result, and the number of rows that `predict` or the default target received."""
    [scenario] = create_default_scenarios(ATTACKS[attack_id])
    model = RecordingFunction(predict or scenario.model)
    options = scenario.options | {"budget": budget, "check_queries": CHECK_QUERY_COUNT}
    result = leakmeter.extract(model, scenario.members, attacks=[attack_id], **options).result
    assert [attack.id for attack in result.attacks if attack.status == "failed"] == []
    return result, sum(map(len, model.batches))


@pytest.mark.parametrize("budget", [1, 7, 45])
@pytest.mark.parametrize("attack_id", sorted(ATTACKS.keys() - {"top-down"}))
def test_attack_stays_within_insufficient_budget(attack_id, budget):
    result, row_count = run_extraction(attack_id, None, budget)
    assert row_count == result.spending.queries + CHECK_QUERY_COUNT <= budget + CHECK_QUERY_COUNT


def predict_noise(rows):
    """Return probabilities that depend on a row's least significant digits."""
    return softmax(np.sin(np.nan_to_num(rows) @ np.arange(1.0, 6) * 1e9 + [[0], [2], [4]]).T, 1)


@pytest.mark.parametrize("attack_id", ATTACKS)
def test_extract_reports_no_finding_on_noise(attack_id):
    is_binary = Need.TWO_CLASSES in ATTACKS[attack_id].needs
    predict = (lambda rows: predict_noise(rows)[:, 0] > 0.3) if is_binary else predict_noise
    result, row_count = run_extraction(attack_id, predict, 200)
    assert (result.finding, result.verdict) == ("none", "inconclusive")
    assert row_count <= 200 + CHECK_QUERY_COUNT


def test_attack_queries_are_independent_of_scoring_rows():
    attack_queries = []
    for check_query_count in (700, 900):  # Both hold out the same half of the sample.
        model = RecordingFunction(train_regression_tree().predict)
        leakmeter.extract(model, X, 300, check_queries=check_query_count)
        rows = np.vstack(model.batches)
        attack_queries.append(rows[check_query_count - MAX_REPEAT_QUERIES : -MAX_REPEAT_QUERIES])
    assert np.array_equal(*attack_queries)
    held_out_rows = {row.tobytes() for row in model.batches[0]}
    assert not held_out_rows & {row.tobytes() for row in attack_queries[0]}
