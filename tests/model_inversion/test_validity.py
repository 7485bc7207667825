"""A correct inversion passes every validity check, and a faulty one cannot pass the gate."""

import numpy as np
import pytest
from extraction_targets import make_face_images, redeploy_after_two_calls, shuffle_rows
from sklearn.linear_model import LogisticRegression
from validity_checks import assert_undecided, get_failures

import leakmeter
from leakmeter.model_extraction.attacks import equations

pytestmark = pytest.mark.unit

IMAGES, IMAGE_LABELS = make_face_images()
FACE_MODEL = LogisticRegression().fit(IMAGES, IMAGE_LABELS)


def run_inversion(model, data=(IMAGES, IMAGE_LABELS), **options):
    return leakmeter.invert(model, data, 200, fail_above="matched=0.9", **options)


def test_inversion_passes_every_check_on_a_stable_model():
    report = run_inversion(FACE_MODEL.predict_proba)
    assert (report.verdict, get_failures(report), len(report.result.checks)) == ("leak", {}, 6)


@pytest.mark.parametrize("fault", [shuffle_rows, redeploy_after_two_calls])
def test_unstable_service_fails_inversion(fault):
    report = run_inversion(fault(FACE_MODEL.predict_proba))
    assert_undecided(report, "stable-outputs", "unstable-outputs")


def test_misordered_columns_fail_inversion():
    order = np.r_[:16, 63:15:-1]
    report = run_inversion(lambda rows: FACE_MODEL.predict_proba(rows[:, order]))
    assert get_failures(report)["model-fit"] == "misread"
    assert report.result.gate.exit_code == 3


def test_class_without_sample_rows_fails_content_coverage():
    report = run_inversion(FACE_MODEL, (IMAGES[IMAGE_LABELS > 0], IMAGE_LABELS[IMAGE_LABELS > 0]))
    assert get_failures(report) == {"content-coverage": "unscored-content"}


def test_error_inside_extract_first_fails_attack_coverage(monkeypatch):
    def raise_error(*_):
        raise np.linalg.LinAlgError

    monkeypatch.setattr(equations, "AxisProbe", raise_error)
    report = run_inversion(FACE_MODEL.predict_proba)
    statuses = {attack.id: attack.status for attack in report.result.attacks}
    assert get_failures(report) == {"attack-coverage": "attack-failed"}
    assert (statuses["extract-first"], statuses["black-box"]) == ("failed", "ran")
    assert report.check(matched=1).exit_code == 3


def test_wrong_labels_fail_model_fit():
    report = run_inversion(FACE_MODEL, (IMAGES, (IMAGE_LABELS + 1) % 8))
    assert_undecided(report, "model-fit", "misread")
