"""Membership inference on classifiers and regressors."""
