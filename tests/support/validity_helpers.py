"""Data and assertions that the tests of validity checks and slices share."""

import numpy as np
from scipy.special import expit

import leakmeter

LENIENT_GATE = "auc=0.99"
"""No AUC in these tests reaches this limit, so only a failed check prevents a pass."""


def create_splits(row_count=600, split_count=2, seed=0):
    """Return splits with a linear signal, label noise, and features far from unit scale."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(split_count, row_count, 6))
    labels = rng.random((split_count, row_count)) < expit(features[..., :3].sum(axis=2) - 0.8)
    return [(50 + 10 * rows, classes * 1) for rows, classes in zip(features, labels, strict=True)]


def run_audit(model, *splits, **options):
    defaults = {"references": 4, "jobs": 1, "quiet": True, "fail_above": LENIENT_GATE}
    return leakmeter.audit(model, *splits, **defaults | options).result


def wrap_in_function(predict):
    return lambda rows: predict(rows)


def get_check(result, check_id):
    return next(check for check in result.checks if check.id == check_id)


def assert_blocked_by(result, check_id, reason):
    check = get_check(result, check_id)
    assert (check.status, check.reason) == ("failed", reason), check.measured
    assert result.verdict != "none-found"
    assert result.gate.exit_code == 3
    assert check.remedy in result.next_steps
