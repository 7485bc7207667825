"""Measure what a machine learning model discloses: membership, training data and the model.

The exports are declared in `__init__.pyi` and imported on first use, so that the command line
starts without NumPy or scikit-learn.
"""

from importlib.metadata import version

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = version("leakmeter")
