"""Training data extraction: verbatim memorization, completion of secrets, and canary exposure."""
