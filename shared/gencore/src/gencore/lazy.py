"""Public names that import their module on first use, so that `--help` never waits for torch."""

import importlib
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

__all__ = ["export_lazily"]


def export_lazily(package: str, names_by_module: Mapping[str, Sequence[str]]) -> None:
    """Make each name an attribute of `package`, taken from its submodule when first read."""
    home = {name: module for module, names in names_by_module.items() for name in names}

    class LazyPackage(ModuleType):
        def __getattr__(self, name: str) -> Any:
            if name not in home:
                raise AttributeError(f"module {package!r} has no attribute {name!r}")
            value = getattr(importlib.import_module(f"{package}.{home[name]}"), name)
            setattr(self, name, value)
            return value

        def __setattr__(self, name: str, value: Any) -> None:
            # Importing the module `train` would otherwise hide the function `train`.
            if not (name in home and isinstance(value, ModuleType)):
                super().__setattr__(name, value)

        def __dir__(self) -> list[str]:
            return sorted({*super().__dir__(), *home})

    sys.modules[package].__class__ = LazyPackage
