"""The plug-in API for membership attacks on image-text models."""

from leakmeter.membership.multimodal.attacks import pair_attack
from leakmeter.membership.multimodal.signals import PairSignals, Reading

__all__ = ["PairSignals", "Reading", "pair_attack"]
