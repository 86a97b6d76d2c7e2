"""Typed settings, resolved from a preset, then a file, then flags. Imports no torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
