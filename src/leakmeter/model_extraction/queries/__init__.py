"""Budgeted access to the target, and the query strategies that attacks share."""
