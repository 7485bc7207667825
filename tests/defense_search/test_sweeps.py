"""The regularization sweeps of linear models, and their code snippets."""

import warnings

import numpy as np
import pytest
from extraction_targets import make_classification_data
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from leakmeter.defense_search.sweeps import build_training_sweeps
from leakmeter.defenses import unfitted
from leakmeter.models.classifier.estimator import get_final_estimator

pytestmark = pytest.mark.unit

X, y = make_classification_data()


def find_sweeps(model, parameter):
    sweeps = build_training_sweeps(unfitted(model), len(y), has_duplicates=False)
    return [sweep for sweep in sweeps if sweep[0].name.startswith(f"{parameter}=")]


@pytest.mark.parametrize(
    "model",
    [LogisticRegression(C=0.5), make_pipeline(StandardScaler(), LogisticRegression(C=0.5))],
    ids=["estimator", "pipeline"],
)
def test_logistic_regression_with_c_gets_alpha_sweep_without_deprecation_warning(model):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        model.fit(X, y)
    (sweep,) = find_sweeps(model, "alpha")
    assert len(sweep) == 5
    assert not find_sweeps(model, "C")
    weight_norms = [np.linalg.norm(get_final_estimator(model).coef_)]
    for defense in sweep:
        namespace = {"model": model, "X_train": X, "y_train": y}
        with warnings.catch_warnings(action="error"):
            exec(defense.format_code(has_user_trainer=False), namespace)
            evaluated_model = defense.build_estimator(unfitted(model)).fit(X, y)
        estimator = get_final_estimator(namespace["model"])
        assert defense.name == f"alpha={estimator.alpha}"
        assert np.array_equal(estimator.coef_, get_final_estimator(evaluated_model).coef_)
        weight_norms.append(np.linalg.norm(estimator.coef_))
    assert (np.diff(weight_norms) < 0).all()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_alpha_sweep_has_same_strengths_as_dividing_c():
    (sweep,) = find_sweeps(LogisticRegression(C=0.5), "alpha")
    for defense, factor in zip(sweep, (3, 10, 30, 100, 1000), strict=True):
        expected = LogisticRegression(C=0.5 / factor).fit(X, y).coef_
        defended = defense.build_estimator(LogisticRegression(C=0.5)).fit(X, y)
        assert defended.coef_ == pytest.approx(expected, rel=0.05)


def test_default_logistic_regression_gets_alpha_sweep():
    (sweep,) = find_sweeps(LogisticRegression(), "alpha")
    alphas = [defense.settings["alpha"] for defense in sweep]
    assert (np.diff([LogisticRegression().alpha, *alphas]) > 0).all()


def test_svm_gets_c_sweep():
    (sweep,) = find_sweeps(LinearSVC(C=3.0), "C")
    assert [defense.settings["C"] for defense in sweep] == [1, 0.3, 0.1, 0.03, 0.003]
