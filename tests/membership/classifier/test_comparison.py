"""`compare` on the reports of classifier audits."""

import copy

import pytest
from error_codes import raises_code
from extraction_targets import make_classification_data, train_logistic_model
from sample_tables import make_forest, make_noisy_splits

import leakmeter


@pytest.fixture(scope="module")
def reports_directory(tmp_path_factory):
    """A directory with the reports `safe` and `leaky`, of two forests on the same records."""
    directory = tmp_path_factory.mktemp("reports")
    splits = make_noisy_splits(600, 3)[:2]
    for name, leaf_size in (("safe", 50), ("leaky", 1)):
        model = make_forest(min_samples_leaf=leaf_size).fit(*splits[0])
        leakmeter.audit(model, *splits, references=4, out=directory / name)
    return directory


@pytest.mark.parametrize(
    ("arguments", "expected_exit_code"), [("safe leaky", 1), ("leaky safe", 0), ("safe safe", 0)]
)
def test_fail_if_worse_fails_only_on_increased_leak(
    arguments, expected_exit_code, reports_directory, run_cli, monkeypatch
):
    monkeypatch.chdir(reports_directory)
    assert run_cli(f"compare {arguments} --fail-if-worse")[0] == expected_exit_code


def test_increased_leak_is_printed_with_p_value(reports_directory, run_cli, monkeypatch):
    monkeypatch.chdir(reports_directory)
    exit_code, output, _ = run_cli("compare safe leaky/report.json")
    assert exit_code == 0
    assert "worse (p < 0.0001)" in output


def test_comparison_with_unreliable_report_is_undecided(reports_directory):
    report = leakmeter.Report.load(reports_directory / "leaky")
    unreliable_report = copy.deepcopy(report)
    unreliable_report.result.doubts = ["attack-failed"]
    assert leakmeter.compare(report, unreliable_report).exit_code == 3


def test_reports_without_shared_metric_are_rejected(reports_directory):
    extraction_report = leakmeter.extract(train_logistic_model(), make_classification_data()[0], 20)
    with raises_code("incomparable-reports"):
        leakmeter.compare(reports_directory / "leaky", extraction_report)
