"""The plug-in API for membership attacks on classifiers and regressors."""

from leakmeter.core.attacks import Attack, Need, attack, load_attack_catalog
from leakmeter.membership.classifier.signals import Signals

__all__ = ["Attack", "Need", "Signals", "attack", "load_attack_catalog"]
