"""The query budget and the verdict of `invert`."""

import numpy as np
import pytest
from extraction_targets import RecordingFunction, make_face_images
from sklearn.linear_model import LogisticRegression

import leakmeter
from leakmeter.attacks import load_attack_catalog
from leakmeter.model_extraction.inputs import MAX_REPEAT_QUERIES

pytestmark = pytest.mark.unit
ATTACKS = load_attack_catalog("inversion")
SAMPLE = make_face_images()


def run_inversion(attack_id, training_data):
    model = LogisticRegression().fit(*training_data)
    model = model if attack_id == "white-box" else RecordingFunction(model.predict_proba)
    return leakmeter.invert(model, SAMPLE, 300, attacks=[attack_id]).result


@pytest.mark.parametrize("attack_id", ATTACKS)
def test_invert_reports_leak_on_training_classes(attack_id):
    result = run_inversion(attack_id, SAMPLE)
    assert (result.verdict, result.likeness.hits) == ("leak", 8)


@pytest.mark.parametrize("attack_id", ATTACKS)
def test_invert_is_inconclusive_on_model_of_other_classes(attack_id):
    results = [run_inversion(attack_id, make_face_images(seed)) for seed in range(1, 6)]
    assert {result.verdict for result in results} == {"inconclusive"}
    assert np.mean([result.likeness.hits for result in results]) < 2.5


@pytest.mark.parametrize("budget", [1, 50, 70, 300])
def test_invert_stays_within_budget(budget):
    model = RecordingFunction(LogisticRegression().fit(*SAMPLE).predict_proba)
    result = leakmeter.invert(model, SAMPLE, budget).result
    assert sum(map(len, model.batches)) <= budget + len(SAMPLE[0]) + MAX_REPEAT_QUERIES
    assert "failed" not in {attack.status for attack in result.attacks}
