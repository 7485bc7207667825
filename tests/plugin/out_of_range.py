import numpy as np

from leakmeter.attacks import Need, Signals, attack


@attack("out-of-range", paper="your paper", needs=[Need.RECIPE], cost="the shared reference models")
def out_of_range(signals: Signals) -> np.ndarray:
    """How far phi is above that of every model that never saw the record."""
    return signals.phi - signals.references.outside.max(axis=0)
