"""An installed plug-in adapter makes its file format a model for every command."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from error_codes import raises_code
from sample_tables import make_noisy_splits

import leakmeter

MEMBERS, NON_MEMBERS = make_noisy_splits(300)
MODEL_FILE_NAME = "model.knn.json"


@pytest.fixture(autouse=True)
def change_directory(site_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_knn_model(neighbor_count, split=MEMBERS):
    fields = {"k": neighbor_count, "points": split[0].tolist(), "labels": split[1].tolist()}
    Path(MODEL_FILE_NAME).write_text(json.dumps(fields))
    return MODEL_FILE_NAME


@pytest.mark.parametrize(("neighbor_count", "has_leak"), [(1, True), (150, False)])
def test_audit_finds_leak_only_in_memorizing_model(neighbor_count, has_leak):
    model_path = save_knn_model(neighbor_count)
    options = {"attacks": ["loss", "lira"], "references": 4, "jobs": 1}
    report = leakmeter.audit(model_path, MEMBERS, NON_MEMBERS, **options)
    assert (report.verdict == "leak") == has_leak
    assert (report.result.references.recipe, report.result.references.count) == ("clone", 4)
    assert report.result.provenance.inputs["model"].name == MODEL_FILE_NAME


def test_cli_audit_writes_loadable_report(run_cli):
    for file_name, (X, y) in {"train.csv": MEMBERS, "test.csv": NON_MEMBERS}.items():
        pd.DataFrame(X).add_prefix("x").assign(label=y).to_csv(file_name, index=False)
    command = f"audit {save_knn_model(1)} --members train.csv --non-members test.csv --label label"
    assert run_cli(f"{command} --attacks loss --fail-above auc=0.55 --jobs 1")[0] == 1
    assert leakmeter.Report.load("leakmeter-report").verdict == "leak"
    assert "KNeighborsClassifier" in Path("leakmeter-report/report.html").read_text("utf-8")


def test_extract_loads_model_through_adapter():
    # The decision boundary between two points is linear.
    model_path = save_knn_model(1, (np.eye(10)[:2], np.arange(2)))
    report = leakmeter.extract(model_path, MEMBERS[0], 1000, answers="labels", attacks="lowd-meek")
    assert report.verdict == "leak"
    assert report.result.fidelity.uniform.share.value > 0.99


def test_adapter_error_keeps_its_code():
    Path(MODEL_FILE_NAME).write_text("{}")
    with raises_code("invalid-knn-file"):
        leakmeter.audit(MODEL_FILE_NAME, MEMBERS, NON_MEMBERS)


def test_two_matching_adapters_are_rejected(site_directory):
    (metadata_directory := site_directory / "second-1.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text("Name: second\nVersion: 1\n")
    entry_points = "[leakmeter.adapters]\nsecond = knn_adapter:ADAPTER\n"
    (metadata_directory / "entry_points.txt").write_text(entry_points)
    for run_command in (leakmeter.audit, leakmeter.extract):
        with raises_code("ambiguous-adapter") as error_info:
            run_command(save_knn_model(1), MEMBERS, budget=10)
        assert "leakmeter-example" in str(error_info.value)
        assert "second" in str(error_info.value)
