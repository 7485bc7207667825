"""A summary's AUC evidence does not contradict the headline metrics."""

from pathlib import Path

import pytest

from leakmeter import Report
from leakmeter.core.metrics import HEADLINE_FPR, IntervalEstimate
from leakmeter.membership.summary import add_membership_summary

pytestmark = pytest.mark.unit


def build_summary(headline_auc, other_auc):
    """Summarize a leak with no TPR at 1% FPR, whose lowest p-value is not the headline's."""
    result = Report.load(Path(__file__).parents[1] / "fixtures" / "report-v1").result
    other_attack = next(
        attack
        for attack in result.get_attacks_by_status("ran")
        if attack.id not in result.headline.attacks
    )
    for attack in result.get_attacks_by_status("ran"):
        attack.p_value = 0 if attack is other_attack else 0.001
    result.headline.figures.get_rate(HEADLINE_FPR).found = None
    for metrics, auc in (
        (result.headline.figures, headline_auc),
        (other_attack.figures, other_auc),
    ):
        metrics.auc = IntervalEstimate(value=auc, low=auc - 0.05, high=auc + 0.05)
    return add_membership_summary(result).summary


@pytest.mark.parametrize(
    ("headline_auc", "other_auc", "expected"),
    [(0.87, 0.823, "has an AUC of 0.870"), (0.52, 0.823, "not the headline but")],
)
def test_summary_cites_other_attack_only_if_its_auc_is_higher(headline_auc, other_auc, expected):
    text = build_summary(headline_auc, other_auc)
    assert expected in text
    assert ("0.823" in text) == (other_auc > headline_auc)
