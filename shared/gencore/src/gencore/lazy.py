"""Kept for packages written against 0.1.0. New ones call `lazy_loader.attach_stub`."""

import sys
from collections.abc import Mapping, Sequence

import lazy_loader

__all__ = ["export_lazily"]


def export_lazily(package: str, names_by_module: Mapping[str, Sequence[str]]) -> None:
    """Make each name an attribute of `package`, taken from its submodule when first read."""
    get, listing, _ = lazy_loader.attach(package, submod_attrs=names_by_module)
    namespace = vars(sys.modules[package])
    namespace.update(__getattr__=get, __dir__=lambda: sorted({*namespace, *listing()}))
