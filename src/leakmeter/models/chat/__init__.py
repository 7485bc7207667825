"""Adapters for systems that answer a text request with text: chat servers and RAG functions."""
