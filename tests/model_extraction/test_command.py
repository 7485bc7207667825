"""The `extract` and `demo extraction` commands."""

from functools import cache
from pathlib import Path

import pandas as pd
import pytest
import skops.io
from sample_tables import make_people_pipeline, make_people_table, split_features_and_labels
from sklearn.linear_model import LogisticRegression

import leakmeter


@cache
def serialize_logistic_pipeline():
    model = make_people_pipeline(LogisticRegression())
    return skops.io.dumps(model.fit(*split_features_and_labels(make_people_table())))


@pytest.fixture
def input_files(working_directory):
    Path("model.skops").write_bytes(serialize_logistic_pipeline())
    make_people_table(1000, seed=2).to_csv("sample.csv", index=False)


@pytest.mark.parametrize(
    ("options", "expected_exit_code"),
    [
        ("--budget 30 --fail-above agreement=0.99", 1),
        ("--budget 3 --fail-above agreement=0.99", 0),
        ("--budget 30 --fail-above agreement=0.99999", 3),
        ("--budget 3 --fail-above agreement=0.99 --attacks distillation", 3),
    ],
)
def test_gate_sets_exit_code(options, expected_exit_code, input_files, run_cli):
    assert run_cli(f"extract model.skops --data sample.csv {options}")[0] == expected_exit_code


def test_spreadsheet_export_gives_same_surrogate_as_plain_csv(input_files, run_cli):
    table = pd.read_csv("sample.csv", keep_default_na=False, na_values=[""])
    content = table.rename(columns=str.upper).to_csv(index=False, sep=";", decimal=",")
    Path("export.csv").write_text(
        f"Export\n\n{content};{table.age.sum()};;Total;;\n" + ";;;;;\n" * 2, "cp1252"
    )
    results = []
    for filename in ("sample.csv", "export.csv"):
        assert run_cli(f"extract model.skops --data {filename} --budget 30")[0] == 0
        results.append(leakmeter.Report.load("leakmeter-extraction").result)
    assert results[0].fidelity == results[1].fidelity
    assert results[0].recovered == results[1].recovered


@pytest.mark.parametrize(
    ("arguments", "code", "expected_name"),
    [
        ("model.skops --data sample.csv", "missing-budget", "--budget"),
        ("model.skops --budget 9", "missing-data", "--data"),
        ("model.skops --data missing.csv --budget 9", "file-not-found", "missing.csv"),
        ("model.skops --data single-row.csv --budget 9", "constant-sample", "--data"),
        ("model.joblib --data sample.csv --budget 9", "untrusted-pickle", "--trust-pickle"),
    ],
)
def test_invalid_input_is_rejected(arguments, code, expected_name, input_files, run_cli):
    make_people_table().head(1).to_csv("single-row.csv", index=False)
    exit_code, _, error = run_cli(f"extract {arguments}")
    assert (exit_code, error.split()[-1]) == (2, f"[{code}]")
    assert expected_name in error


@pytest.mark.parametrize(
    ("option", "code", "expected_name"),
    [
        ("--rate 3", "option-not-applicable", "--rate"),
        ("--answers votes", "invalid-option", "--answers"),
        ("--attacks lira", "unknown-attack", "lira"),
        ("--attacks lowd-meek", "attack-unavailable", "--answers labels"),
        ("--fail-above auc=0.6", "unknown-gate-metric", "auc"),
    ],
)
def test_invalid_option_is_rejected(option, code, expected_name, input_files, run_cli):
    exit_code, _, error = run_cli(f"extract model.skops --data sample.csv --budget 9 {option}")
    assert (exit_code, error.split()[-1]) == (2, f"[{code}]")
    assert expected_name in error


def test_demo_extracts_model_from_probabilities_and_from_labels(tmp_path, run_cli):
    exit_code, output, _ = run_cli(f"demo extraction --out {tmp_path}")
    assert exit_code == 0
    results = {path.name: leakmeter.Report.load(path).result for path in tmp_path.iterdir()}
    assert {name: result.finding for name, result in results.items()} == {
        "extraction-labels": "close",
        "extraction-probabilities": "exact",
    }
    assert [output.count(result.title.upper()) for result in results.values()] == [1, 1]
