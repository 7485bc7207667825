"""Metrics, significance tests and verdicts from attack scores. No module here sees a model."""
