"""A reader for each kind of data. Public are the parts that a package's own reader needs."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
