"""An audit of a model from the Hugging Face hub, fine-tuned so that it leaks."""

import pytest
from sample_tables import get_metrics

import leakmeter
from leakmeter.demos import language
from leakmeter.runtime.context import ProgressReporter

BASE_MODEL_NAME = "distilbert/distilgpt2"


@pytest.mark.outside
def test_fine_tuned_model_leaks_and_base_model_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr(language, "DEMO_TEXT_COUNT", 48)
    paths = language.fine_tune_demo_model(tmp_path, BASE_MODEL_NAME, ProgressReporter())
    splits = paths.members_path, paths.non_members_path

    report = leakmeter.audit(paths.model_directory, *splits, reference=BASE_MODEL_NAME)
    assert (report.verdict, report.result.get_attacks_by_status("failed")) == ("leak", [])
    assert get_metrics(report).auc.low > 0.7
    assert leakmeter.audit(BASE_MODEL_NAME, *splits, attacks="loss,zlib,min-k").verdict != "leak"
