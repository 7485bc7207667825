"""The plug-in API for membership attacks on language models."""

from leakmeter.membership.language.attacks import text_attack
from leakmeter.membership.language.signals import TextSignals

__all__ = ["TextSignals", "text_attack"]
