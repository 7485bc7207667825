"""Speeding up extractions in tests whose assertions do not depend on the quality of a fit."""

from leakmeter.model_extraction.fitting import hidden_layer, rbf


def limit_optimizer_steps(monkeypatch):
    """Make each fit of a network or of RBF centers take its minimum number of steps."""
    monkeypatch.setattr(hidden_layer, "MAX_STUDENT_TRAINING_OPERATIONS", 0)
    monkeypatch.setattr(rbf, "MAX_RBF_TRAINING_OPERATIONS", 0)
    monkeypatch.setattr(rbf, "MAX_RBF_REFINEMENT_OPERATIONS", 0)
