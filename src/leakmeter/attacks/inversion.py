"""The plug-in API for model inversion attacks."""

from leakmeter.model_inversion.attacks import inversion_attack

__all__ = ["inversion_attack"]
