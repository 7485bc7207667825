"""The plug-in API for model extraction attacks."""

from leakmeter.model_extraction.attacks import copying_attack
from leakmeter.model_extraction.queries.prober import Attempt, Prober

__all__ = ["Attempt", "Prober", "copying_attack"]
