"""Stands where Intel's plugin would. The recorder makes its submodules."""

import recorder  # noqa: F401
