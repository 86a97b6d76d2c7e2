"""Adds gencore to the dependencies. It is not on PyPI, so it is taken from this repository."""

import os
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class GencoreHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        name = f"gencore[{','.join(self.config['gencore-extras'])}]"
        folder = Path(self.root, "../../shared/gencore").resolve()
        # Wheels for distribution must not point at a folder of the machine that built them.
        if (folder / "pyproject.toml").is_file() and not os.environ.get("GENCORE_RELEASE"):
            gencore = f"{name} @ {folder.as_uri()}"
        else:
            gencore = name + self.config["gencore-version"]
        metadata["dependencies"] = [gencore, *self.config["dependencies"]]
