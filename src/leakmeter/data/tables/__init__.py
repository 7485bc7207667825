"""Tabular inputs: reading them and converting them to the form that a model expects."""
