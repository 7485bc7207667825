"""Membership inference against the retrieval store of a RAG system."""
