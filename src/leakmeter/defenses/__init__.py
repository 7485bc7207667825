"""Defenses as scikit-learn estimators.

`Rounded.around(model, decimals=2)` wraps a fitted model. Saved models refer to the module paths,
class names, constructor parameters and fitted attributes in this package, so those must not change.
"""

from leakmeter.defenses.outputs import KeyedNoise, LabelsOnly, NoisyParameters, Rounded, TopK
from leakmeter.defenses.private import PrivateClassifier
from leakmeter.defenses.training import Deduplicated, Sharded, unfitted

__all__ = [
    "Deduplicated", "KeyedNoise", "LabelsOnly", "NoisyParameters", "PrivateClassifier", "Rounded",
    "Sharded", "TopK", "unfitted",
]  # fmt: skip
