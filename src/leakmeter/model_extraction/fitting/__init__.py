"""Fitting surrogate models to query results. Nothing in this package queries the target."""
