"""Adapters that put causal language models behind `LanguageModel`, and their text formats."""
