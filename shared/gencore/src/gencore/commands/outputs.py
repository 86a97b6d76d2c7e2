"""What `--out` of the sampling commands means: a grid, an array, or a folder of pictures."""

import mimetypes
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gencore.commands.flags import EditFlags, SampleFlags, Writing
from gencore.commands.opening import opened
from gencore.console import say
from gencore.editing import Edit
from gencore.errors import UserError
from gencore.files import replacing
from gencore.overwriting import ARRAY_MARK, claim_samples, claim_typed
from gencore.pictures import save_grid, save_image, to_uint8
from gencore.processes import World
from gencore.runs import in_batches

T = TypeVar("T")

_GRID_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
_MAX_IN_GRID = 1024
_MAX_SAMPLES = 10_000_000


class Output:
    """Where `count` samples go. Make it early, so that a bad name shows before any is drawn.

    `inputs` are files that the command reads, beside those of an edit. `arrays` allows x.npy.
    """

    def __init__(
        self, args: Writing, count: int = 1, inputs: Iterable[Any] = (), *, arrays: bool = False
    ) -> None:
        if count > _MAX_SAMPLES:
            raise UserError(f"At most {_MAX_SAMPLES:,} samples can be made at once. Lower --num.")
        self.path, self.kind = Path(args.out).expanduser(), output_kind(args.out, count, arrays)
        self.inputs, self._overwrite, self._count = list(inputs), args.overwrite, count
        self.edit: Edit | None = None
        if isinstance(args, EditFlags):
            shown = count if self.kind == "grid" else 1
            self.edit = Edit.open(args.init_image, args.mask, args.strength, shown)
            self.inputs += [args.init_image, args.mask]

    def claim(self, names: Iterable[str] = ()) -> None:
        """Refuses to replace what is not ours: the file, or these `names` in a folder."""
        if self.kind == "folder":
            claim_samples(self.path, names, self._overwrite, self.inputs)
        else:
            is_array = self.kind == "array"
            claim_typed(self.path, "array" if is_array else "picture", self._overwrite, self.inputs)

    def write(
        self,
        batches: Iterable[Tensor],
        stems: Iterable[str],
        world: World,
        *,
        labels: Sequence[str] = (),
        captions: Sequence[str] | None = None,
        framed: bool = True,
        score: Callable[[Iterable[Tensor]], T] | None = None,
    ) -> T | None:
        """Saves the batches of this rank's `share_of` the samples. Collective.

        A folder gets STEM.png for each sample, and with `captions` STEM.txt. A grid gets a row for
        each of the `labels`; a single image is saved as it is if edited, or unless `framed`.
        `score` reads the batches as they are saved, and its result is returned.
        """
        stems = list(stems) if self.kind == "folder" else []
        ends = (".png",) if captions is None else (".png", ".txt")
        world.on_main(lambda: self.claim(stem + end for stem in stems for end in ends))
        if self.kind == "folder":
            saved = self._to_folder(batches, share_of(range(self._count), world), stems, captions)
        else:
            saved = self._to_file(batches, world, labels, framed and self.edit is None)
        result = score(saved) if score else None
        deque(saved, maxlen=0)  # without a score, nothing has drawn them yet
        say(f"Wrote {self._count:,} sample(s) to {self.path}.")
        return result

    def _to_folder(
        self,
        batches: Iterable[Tensor],
        own: Sequence[int],
        stems: Sequence[str],
        captions: Sequence[str] | None,
    ) -> Iterator[Tensor]:
        places = iter(own)
        for batch in batches:
            for image, place in zip(batch.cpu(), places, strict=False):
                caption = captions[place] if captions else None
                save_image(self._finished(image), self.path / f"{stems[place]}.png", caption)
            yield batch

    def _to_file(
        self, batches: Iterable[Tensor], world: World, labels: Sequence[str], framed: bool
    ) -> Iterator[Tensor]:
        own = []
        for batch in batches:
            own.append(batch.cpu())
            yield batch
        samples = gathered(own, world)
        if self.kind == "array":
            world.on_main(lambda: save_array(samples, self.path))
        else:
            images = torch.stack([self._finished(image) for image in to_uint8(samples)])
            world.on_main(lambda: save_grid(images, self.path, labels, framed=framed))

    def _finished(self, image: Tensor) -> Tensor:
        return self.edit.finish(image) if self.edit else image


def sample_images(args: SampleFlags, load: Callable[..., Any]) -> None:
    """A whole `-sample` command, for a pipeline with `generate(num=, steps=, seed=)`."""
    output, seeds = Output(args, args.num), range(args.seed, args.seed + args.num)
    with opened(args, load) as (pipeline, world):
        parts, options = in_batches(share_of(seeds, world), args.batch_size), args.given("steps")
        batches = (pipeline.generate(num=len(part), seed=part[0], **options) for part in parts)
        output.write(batches, (f"{seed:06d}" for seed in seeds), world)


def output_kind(
    out: str, count: int = 1, arrays: bool = False
) -> Literal["grid", "array", "folder"]:
    path = Path(out).expanduser()
    suffix = "" if path.is_dir() or out.endswith(os.sep) else path.suffix.lower()
    if suffix in _GRID_SUFFIXES and count > _MAX_IN_GRID:
        raise UserError(f"A grid holds at most {_MAX_IN_GRID} images. Give a folder as --out.")
    if suffix in _GRID_SUFFIXES:
        return "grid"
    if suffix == ".npy" and arrays:
        return "array"
    # Any other suffix is part of a folder's name, as in eta0.5.
    if suffix in (".npy", *Image.registered_extensions(), *mimetypes.types_map):
        endings = ".png, .jpg, .webp or .npy" if arrays else ".png, .jpg or .webp"
        raise UserError(f"--out {out} must end in {endings}, or be a folder.")
    return "folder"


def save_array(array: Tensor, path: Path) -> None:
    with replacing(path) as aside, aside.open("wb") as file:
        np.save(file, array.cpu().numpy())
        np.save(file, np.array(ARRAY_MARK))


def share_of(items: Sequence[T], world: World) -> Sequence[T]:
    """This rank's stretch of the items."""
    start, stop = (len(items) * rank // world.size for rank in (world.rank, world.rank + 1))
    return items[start:stop]


def gathered(own: Sequence[Tensor], world: World) -> Tensor:
    """The batches of all ranks joined, in rank order and on the CPU. A rank may have none."""
    kinds = world.gather([str(own[0].dtype), own[0].shape[1:]] if own else None)
    dtype, shape = next(filter(None, kinds))
    none = torch.empty(0, *shape, dtype=getattr(torch, dtype.removeprefix("torch.")))
    return world.concatenate(torch.cat([none, *(batch.cpu() for batch in own)]))
