"""DP-SGD's accounted epsilon, and its empirical audit."""

from sklearn.base import clone
from sklearn.datasets import make_classification

from leakmeter.defenses import PrivateClassifier, private

X, y = make_classification(300, 1000, random_state=0)
MODEL = PrivateClassifier(1, epochs=8)


def test_accounted_and_empirical_epsilon_are_within_target():
    assert 0.95 < clone(MODEL).fit(X, y).epsilon_ <= 1
    assert max(private.estimate_empirical_epsilon(MODEL, X, y, seed) for seed in range(2)) < 1


def test_empirical_epsilon_exceeds_target_without_noise(monkeypatch):
    monkeypatch.setattr(private, "compute_noise_multiplier", lambda epsilon, *_: (0, epsilon))
    assert private.estimate_empirical_epsilon(MODEL, X, y, 0) > 2
