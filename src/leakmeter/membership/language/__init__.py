"""The membership audit of language models: inputs, signals, validity checks and attacks."""
