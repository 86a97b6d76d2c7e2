"""Scenes that need no download, and an oracle that says whether a picture shows what was asked."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
