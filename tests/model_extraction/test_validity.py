"""A correct extraction passes every validity check, and a faulty one cannot pass the gate."""

import numpy as np
import pytest
from extraction_effort import limit_optimizer_steps
from extraction_targets import (
    RecordingFunction,
    make_classification_data,
    redeploy_after_two_calls,
    shuffle_rows,
    train_logistic_model,
)
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.neighbors import NearestCentroid
from validity_checks import assert_undecided, get_assumptions

import leakmeter
from leakmeter.model_extraction.validity import _predict_by_centroid

pytestmark = pytest.mark.unit

X, y = make_classification_data()


@pytest.fixture(autouse=True)
def short_fits(monkeypatch):
    limit_optimizer_steps(monkeypatch)


def run_extraction(model, data=X, budget=100, **options):
    return leakmeter.extract(model, data, budget, fail_above="agreement=0.99", **options)


def test_extraction_passes_when_the_budget_is_too_small():
    model = RecordingFunction(train_logistic_model().predict_proba)
    report = run_extraction(model, (X, y), 3)
    assert (report.result.gate.exit_code, len(report.result.checks)) == (0, 6)
    assert model.rows == 3 + report.result.spending.check_queries == 2003
    assert "3 rows" in get_assumptions(report)
    skipped = [attack for attack in report.result.attacks if attack.status == "skipped"]
    causes = {attack.skip_cause for attack in skipped}
    assert causes == {"unmet-requirement", "superseded", "over-budget"}


def replace_some_outputs(predict):
    """Return a function that gives 4% of the rows a rotated output, resampled in each call."""
    rng = np.random.default_rng(0)

    def predict_noisily(rows):
        outputs = predict(rows)
        return np.where(rng.random((len(rows), 1)) < 0.04, np.roll(outputs, 1, axis=1), outputs)

    return predict_noisily


@pytest.mark.parametrize("fault", [shuffle_rows, replace_some_outputs, redeploy_after_two_calls])
def test_unstable_service_fails_extraction(fault):
    report = run_extraction(fault(train_logistic_model().predict_proba))
    assert_undecided(report, "stable-outputs", "unstable-outputs")


def test_regressor_with_slight_noise_fails_stable_outputs():
    rng = np.random.default_rng(0)
    noise_scale = 0.01 * X.sum(axis=1).std()
    report = run_extraction(lambda rows: rows.sum(axis=1) + rng.normal(0, noise_scale, len(rows)))
    assert_undecided(report, "stable-outputs", "unstable-outputs")


def test_outage_during_the_attacks_fails_stable_outputs():
    def predict(rows):
        is_down = 2000 - 24 < model.rows <= 2000 + 40
        return (
            np.full((len(rows), 2), 0.5) if is_down else train_logistic_model().predict_proba(rows)
        )

    report = run_extraction(model := RecordingFunction(predict))
    assert_undecided(report, "stable-outputs", "unstable-outputs")


def test_repeated_queries_bypass_the_query_cache(tmp_path):
    report = run_extraction(NoisyService(), out=tmp_path)
    assert_undecided(report, "stable-outputs", "unstable-outputs")


class NoisyService:
    """A picklable target, so its responses are cached under `out`."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, rows):
        return train_logistic_model().predict_proba(rows + self.rng.normal(0, 0.5, rows.shape))


def test_integer_values_inferred_as_labels_fail_model_fit():
    report = run_extraction(lambda rows: (6 * rows[:, 0] + 10).round().clip(0), budget=30)
    assert_undecided(report, "model-fit", "misread")


def test_too_few_check_queries_fail_stable_outputs():
    report = run_extraction(train_logistic_model().predict_proba, budget=3, check_queries=3)
    assert_undecided(report, "stable-outputs", "attacks-left-out")


def test_report_without_checks_cannot_pass():
    report = run_extraction(train_logistic_model().predict_proba, budget=3)
    assert report.check(agreement=0.99).exit_code == 0
    report.result.checks = []
    assert report.check(agreement=0.99).exit_code == 3


def test_centroid_proxy_equals_leave_one_out_refitting():
    rng = np.random.default_rng(0)
    design, labels = rng.normal(size=(30, 4)), np.arange(30) % 3
    expected = cross_val_predict(NearestCentroid(), design, labels, cv=LeaveOneOut())
    assert np.array_equal(_predict_by_centroid(design, labels), expected)
