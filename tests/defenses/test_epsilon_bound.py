"""The lower bound on epsilon that the audit of `PrivateClassifier` derives from one run."""

import pytest
from scipy.special import logit

from leakmeter.stats.significance import compute_epsilon_lower_bound

pytestmark = pytest.mark.unit


def test_bound_matches_closed_form_if_all_guesses_are_correct():
    # With delta = 0, r correct guesses of r reject epsilon while sigmoid(epsilon)^r < 0.05.
    assert compute_epsilon_lower_bound(100, 100, 100, 0) == pytest.approx(logit(0.05 ** (1 / 100)))


def test_bound_is_zero_at_chance_accuracy():
    assert compute_epsilon_lower_bound(100, 100, 55, 0) == 0


def test_positive_delta_lowers_bound():
    bound_without_delta = compute_epsilon_lower_bound(1000, 100, 90, 0)
    assert 0 < compute_epsilon_lower_bound(1000, 100, 90, 1e-4) < bound_without_delta
