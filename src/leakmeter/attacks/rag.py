"""The plug-in API for membership attacks on RAG systems."""

from leakmeter.membership.rag.attacks import rag_attack
from leakmeter.membership.rag.signals import RagSignals

__all__ = ["RagSignals", "rag_attack"]
