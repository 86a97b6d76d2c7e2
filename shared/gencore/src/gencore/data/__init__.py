"""Data as people have it: sources of samples, image transforms, batches and caches."""

import lazy_loader

# At once, since a command's flags need it, and `--help` must import no reader.
from gencore.settings.data_options import DataOptions as DataOptions

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
