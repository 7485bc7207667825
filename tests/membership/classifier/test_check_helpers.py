"""The error statistic of the `model-fit` check, and the merging of check results."""

import numpy as np
import pytest

from leakmeter.core.result import (
    ValidityCheck,
    ValidityCheckId,
    VerdictReason,
    merge_validity_checks,
)
from leakmeter.membership.classifier.model_fit import compute_relative_errors
from leakmeter.models.classifier.task import PredictionTask

pytestmark = pytest.mark.unit


@pytest.mark.parametrize("kind", ["probabilities", "labels"])
def test_gain_of_random_outputs_over_constant_has_standard_z_score(kind):
    rng, rows = np.random.default_rng(0), np.ones(1000, dtype=bool)
    task = PredictionTask(kind, (np.arange(1000) < 200) * 1, np.arange(2), 2)
    signs, z_scores = 2 * task.y_true - 1, []
    for scores in rng.normal(size=(300, 1000)):
        outputs = {"phi": signs * scores, "correct": signs * scores > 0}
        errors = compute_relative_errors(task, outputs, rows)
        gains = compute_relative_errors(task, None, rows) - errors
        z_scores.append(gains.mean() / gains.std() * np.sqrt(1000))
    assert np.mean(z_scores) == pytest.approx(0, abs=0.15)
    assert np.std(z_scores) == pytest.approx(1, abs=0.15)


def test_merge_checks_requires_every_check_and_keeps_any_failure():
    parts = [
        ValidityCheck.create_not_applicable(check_id, "none", "a") for check_id in ValidityCheckId
    ]
    with pytest.raises(ValueError, match="model-fit"):
        merge_validity_checks(parts[1:])
    parts += [
        ValidityCheck.create_passed(ValidityCheckId.MODEL_FIT, "good"),
        ValidityCheck.create_passed(ValidityCheckId.STABLE_OUTPUTS, "good"),
        ValidityCheck.create_failed(
            ValidityCheckId.MODEL_FIT, VerdictReason.MISREAD, "bad", "Fix it."
        ),
    ]
    assert [(check.status, check.measured) for check in merge_validity_checks(parts)[:3]] == [
        ("failed", "bad"),
        ("passed", "good"),
        ("not-applicable", "none"),
    ]
