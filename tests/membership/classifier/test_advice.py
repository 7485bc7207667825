"""The warnings and next steps that are given where the metrics alone would mislead."""

import pytest
from loopback_servers import JsonHandler, run_mock_server
from sample_tables import (
    make_forest,
    make_noisy_splits,
    make_people_table,
    split_features_and_labels,
    train_people_model,
)

import leakmeter

pytestmark = pytest.mark.usefixtures("shared_fits")

SPLITS = make_noisy_splits(200)


@pytest.mark.parametrize(("max_auc", "expected_exit_code"), [(0.99, 0), (0.5, 1)])
def test_publication_is_discouraged_only_if_leak_exceeds_gate(max_auc, expected_exit_code):
    model = make_forest(max_depth=6).fit(*SPLITS[0])
    result = leakmeter.audit(model, *SPLITS, references=4, fail_above=f"auc={max_auc}").result
    assert (result.verdict, result.gate.exit_code) == ("leak", expected_exit_code)
    assert ("within your limits" in result.next_steps[0]) == (expected_exit_code == 0)
    assert ("not publish" in " ".join(result.next_steps)) == (expected_exit_code == 1)


def test_label_only_output_is_named_in_summary():
    predict = make_forest().fit(*SPLITS[0]).predict
    report = leakmeter.audit(predict, *SPLITS, attacks="correctness", jobs=1)
    assert report.result.model.gives == "labels"
    assert "only labels" in str(report)


@pytest.mark.parametrize(("row_count", "expects_warning"), [(2, False), (20, True)])
def test_unknown_non_member_category_warns_only_if_frequent(row_count, expects_warning):
    non_members = make_people_table(seed=1)
    non_members.loc[: row_count - 1, "city"] = "Lima"
    report = leakmeter.audit(
        train_people_model(),
        split_features_and_labels(make_people_table()),
        split_features_and_labels(non_members),
        attacks="lira",
        references=2,
    )
    assert ("'city'" in " ".join(report.result.warnings)) == expects_warning


def test_unknown_endpoint_protocol_requires_request_template(working_directory):
    with run_mock_server(JsonHandler) as server, pytest.raises(leakmeter.InputError) as error_info:
        leakmeter.audit(f"{server.root}/predict", "train.csv", "test.csv", label="risk")
    assert "`request`" in str(error_info.value)
    assert "--request" in error_info.value.cli_message
