"""Parts for training image generators. Import them from the subpackage of their subject."""

from gencore.errors import RunError, Stopped, UserError

__version__ = "0.2.0"
__all__ = ["RunError", "Stopped", "UserError"]
