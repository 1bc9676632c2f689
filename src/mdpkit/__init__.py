"""Solve Markov decision processes quickly, with proven error bounds."""

import lazy_loader

from mdpkit.tables import forks as _forks  # noqa: F401  (it must see every fork from now on)

__version__ = "0.3.0"

# The public names stand in __init__.pyi. Each is imported on first use, so that `import mdpkit` loads nothing heavy.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
