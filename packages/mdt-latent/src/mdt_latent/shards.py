"""Our shards: tars of `latent.npy` and `cls`, without pickles, beside a manifest."""

import io
import os
import re
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from gencore import UserError
from gencore.data import Layout, load_manifest
from mdt_latent.latent_files import PLAIN

MANIFEST = "latents.json"
Batch = dict[str, Any]


def layout(stored: Callable[[Batch], Tensor]) -> Layout:
    """`stored` gives a batch's arrays."""
    return Layout(MANIFEST, "latents-{:06d}.tar", partial(_open_shard, stored))


@contextmanager
def _open_shard(stored: Callable[[Batch], Tensor], path: Path) -> Iterator[Callable[[Batch], None]]:
    count = 0

    def add_file(suffix: str, content: bytes) -> None:
        info = tarfile.TarInfo(f"{count:07d}.{suffix}")
        info.size = len(content)
        tar.addfile(info, io.BytesIO(content))

    def add(batch: Batch) -> None:
        nonlocal count
        labels = batch["label"].tolist() if "label" in batch else None
        for row, array in enumerate(stored(batch).cpu().contiguous().numpy()):
            if not np.isfinite(array).all():
                raise UserError(f"The codec gives NaN for {batch['key'][row]}. Check its weights.")
            np.save(file := io.BytesIO(), array)
            add_file(PLAIN, file.getvalue())
            if labels is not None:
                add_file("cls", str(labels[row]).encode())
            count += 1

    with tarfile.open(path, "w") as tar:
        yield add


def find_manifest(data: str, split: str | None = None) -> dict[str, Any] | None:
    """That of the folder which `data` is, lies in, or holds as its split or only content."""
    path = Path(os.path.expanduser(data))
    if os.path.isdir(path):
        inside = [entry for entry in path.iterdir() if not entry.name.startswith(".")]
        folders = [path, path / (split or "train"), *(inside if len(inside) == 1 else [])]
    else:
        folders = [Path(re.split(r"[*?\[{]", str(path))[0] + "x").parent]
    folder = next((f for f in folders if os.path.isfile(f / MANIFEST)), None)
    if folder is None or not (os.path.isdir(path) or re.search(r"\.tar$|\*$", data)):
        return None
    manifest = load_manifest(folder / MANIFEST)
    if not manifest["finished"]:
        raise UserError(f"{folder} is unfinished. Run its mdt-latent-prepare command again.")
    for part in manifest["parts"] if os.path.isdir(path) else ():
        shard = folder / part["name"]
        if not shard.is_file() or shard.stat().st_size != part["bytes"][part["name"]]:
            raise UserError(
                f"{shard} is missing or cut short. Copy it again, prepare the data anew, or train "
                f"on what is there with --data '{folder}/*.tar'."
            )
    return manifest
