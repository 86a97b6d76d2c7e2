"""Frozen text and image encoders by name: open_clip, transformers, or a weight-free demo pair."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
