"""Membership inference: one audit pipeline, its evaluation, and a package for each model family."""
