"""Adapters that put classifiers and regressors behind `Target`, and trainers for them."""
