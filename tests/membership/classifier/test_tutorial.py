"""The tutorial's metrics for an overfit network and for its regularized counterpart."""

import pytest

import leakmeter
from leakmeter.demos.classifier import train_overfit_network


@pytest.mark.parametrize(
    ("alpha", "accuracy", "means", "midpoint"),
    [(1e-6, 0.707, (0.999, 0.922), 0.710), (10, 0.747, (0.928, 0.833), 0.657)],
)
def test_confidence_summary_matches_tutorial_table(alpha, accuracy, means, midpoint):
    result = leakmeter.audit(*train_overfit_network(alpha), attacks=["confidence"], jobs=1).result
    confidence = result.confidence
    assert round(result.model.on_non_members, 3) == accuracy
    assert (round(confidence.mean_members, 3), round(confidence.mean_non_members, 3)) == means
    assert round(confidence.midpoint_accuracy, 3) == midpoint
    if alpha < 1:
        assert round(confidence.threshold, 3) == 0.961
        assert confidence.buckets.non_members[5:] == [8, 5, 7, 17, 113]
        assert confidence.buckets.members[5:] == [0, 0, 0, 0, 150]
