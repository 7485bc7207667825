"""The defenses that perturb a trained model's outputs."""

import numpy as np
import pytest
from extraction_targets import make_classification_data, train_logistic_model
from sample_tables import make_forest
from sklearn.linear_model import LogisticRegression

from leakmeter.defenses import KeyedNoise, LabelsOnly, NoisyParameters, Rounded, TopK

pytestmark = pytest.mark.unit

X, y = make_classification_data(5, 4)
MODEL = train_logistic_model(5, 4)


def test_rounded_rounds_probabilities():
    probabilities = Rounded.around(MODEL, decimals=1).predict_proba(X)
    assert np.array_equal(probabilities, MODEL.predict_proba(X).round(1))


def test_top_k_zeroes_all_but_largest_probabilities():
    sorted_probabilities = np.sort(TopK.around(MODEL, k=2).predict_proba(X))
    assert np.array_equal(sorted_probabilities[:, 2:], np.sort(MODEL.predict_proba(X))[:, 2:])
    assert not sorted_probabilities[:, :2].any()


def test_labels_only_exposes_no_scores():
    defended = LabelsOnly.around(MODEL)
    assert not hasattr(defended, "predict_proba")
    assert not hasattr(defended, "decision_function")


def test_keyed_noise_depends_only_on_row_and_key_and_preserves_label():
    defended, rekeyed = KeyedNoise.around(MODEL), KeyedNoise.around(MODEL)
    rows = X.round()
    probabilities = defended.predict_proba(rows)
    assert defended.predict_proba(rows.astype(int)[::-1])[::-1] == pytest.approx(probabilities)
    assert np.array_equal(probabilities.argmax(axis=1), MODEL.predict(rows))
    assert np.abs(probabilities - rekeyed.predict_proba(rows)).mean() > 0.03


@pytest.mark.parametrize("model", [LogisticRegression(), make_forest(3)])
def test_noisy_parameters_neither_mutates_nor_retains_original(model):
    original_probabilities = model.fit(X, y).predict_proba(X)
    defended = NoisyParameters.around(model, scale=0.3)
    assert np.array_equal(model.predict_proba(X), original_probabilities)
    assert defended.predict_proba(X).sum(axis=1) == pytest.approx(1)
    assert not np.allclose(defended.estimator.predict_proba(X), original_probabilities)
