"""The API for plug-in attacks. Each family's decorator is in the submodule of its name.

The exports are declared in `__init__.pyi` and imported on first use, so that a plug-in imports
only its own family.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
