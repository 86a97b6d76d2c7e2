"""`vqvae-hpu-reconstruct`: originals beside their reconstructions, coarse to fine."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from gencore import UserError
from gencore.commands import Output, evaluation_data, opened
from gencore.console import say, warn
from gencore.data import BadSample, Sample, draw_samples, read_image
from gencore.data.formats import is_image
from gencore.pictures import grid, save_picture
from vqvae_hpu.data.open import Dataset, open_dataset
from vqvae_hpu.data.transforms import PairTransform
from vqvae_hpu.flags import Reconstruct, UsingData
from vqvae_hpu.pipeline import Pipeline, load

_NAME = "reconstructions.png"
_MAX_PIXELS = 250_000_000
_SPARE_SAMPLES = 256  # tried in place of bad ones; on a stream, also what the seed chooses among


def dataset_for(model: Pipeline, args: UsingData, *, held_out: bool) -> Dataset:
    """Masks are read only if encoding needs them."""
    config, vqvae = model.saved.config, model.network
    data, options = evaluation_data(model.saved, args.data, args.source)
    layout: dict[str, Any] = {"dataset_name": args.dataset_name, "annotations": args.annotations}
    if args.data is None:
        data = config["val_data"] or data
        if data == config["data"]:
            layout = {k: config[k] if v in (None, "auto") else v for k, v in layout.items()}
    masks = vqvae.mask_mode == "residual"
    whole = open_dataset(data, options, vqvae.image_size, masks=masks, held_out=held_out, **layout)
    return whole.seen_as(vqvae.image_size, model.channels)


def reconstruct(args: Reconstruct) -> None:
    with opened(args, load) as (model, _):
        recorded = [model.saved.config.get(key) for key in ("data", "val_data")]
        output = Output(args, inputs=[args.data] if args.data else recorded)
        output.claim([_NAME])
        rows = [_in_tiles(model, one, args.batch_size) for one in _chosen(model, args)]
    height, width = (max(row.shape[axis] for row in rows) for axis in (2, 3))
    padded = [F.pad(r, (0, width - r.shape[3], 0, height - r.shape[2]), value=255) for r in rows]
    out = output.path / _NAME if output.kind == "folder" else output.path
    save_picture(picture(torch.stack(padded)), out)
    scales = " ".join(map(str, model.network.v_patch_nums))
    say(f"Wrote {out}: each original, then its reconstruction after the scales {scales}.")


def stages(model: Pipeline, *given: Tensor) -> Tensor:
    """uint8 images, any masks, and the images after each scale: (B, N, 3, S, S) on the CPU."""
    scales = model.generate(*given, by_scale=True).cpu().expand(-1, -1, 3, -1, -1)
    return torch.cat([torch.stack(given, 1).cpu(), scales], 1)


def picture(rows: Tensor) -> Image.Image:
    return grid(rows.flatten(0, 1), columns=rows.shape[1])


def _chosen(model: Pipeline, args: Reconstruct) -> list[Tensor]:
    vqvae, file = model.network, Path(args.data or "").expanduser()
    if file.is_file() and is_image(file.name):
        if vqvae.mask_mode == "residual":
            raise UserError(f"{args.model} needs masks to encode. Give a dataset that has them.")
        samples = iter([Sample(str(file), partial(read_image, file), rendering=model.rendering)])
        transform = PairTransform(vqvae.image_size, "imagenet", masks=False)
    else:
        dataset = dataset_for(model, args, held_out=True)
        samples = draw_samples(dataset.source, args.num + _SPARE_SAMPLES, args.seed)
        transform = dataset.transform

    given: list[Tensor] = []
    for pixels in itertools.islice(_pixels(samples, transform, args), args.num):
        given.append(pixels)
        height, width = (max(one.shape[axis] for one in given) for axis in (2, 3))
        if len(given) * (len(pixels) + len(vqvae.v_patch_nums)) * height * width > _MAX_PIXELS:
            raise UserError(
                f"The picture would have more than {_MAX_PIXELS:,} pixels. "
                "Lower --num, or use smaller images."
            )
    if not given:
        raise UserError(f"No image in {args.data or 'the data'} could be read. Give others.")
    return given


def _pixels(
    samples: Iterator[Sample], transform: PairTransform, args: Reconstruct
) -> Iterator[Tensor]:
    """Each usable image with any mask, uint8 (1 or 2, 3, H, W)."""
    rng = np.random.default_rng(args.seed)
    for sample in samples:
        try:
            if args.whole and transform.layout != "demo":
                pictures: list[Image.Image] = transform.pictures(sample, rng)
                arrays = [np.asarray(one).transpose(2, 0, 1) for one in pictures]
            else:
                row = transform(sample, rng)
                arrays = [row[name] for name in ("image", "mask") if name in row]
        except BadSample as error:
            warn(f"skipped {sample.key}: {error}.")
        else:
            yield torch.from_numpy(np.stack(arrays))


def _in_tiles(model: Pipeline, pixels: Tensor, batch_size: int) -> Tensor:
    """`stages` for one image of any size, (N, 3, H, W). Its edges repeat to fill the tiles."""
    size, (height, width) = model.network.image_size, pixels.shape[2:]
    padded = F.pad(pixels, (0, -width % size, 0, -height % size), mode="replicate")
    tiles = padded.unfold(2, size, size).unfold(3, size, size).permute(2, 3, 0, 1, 4, 5)
    coded = [stages(model, *some.unbind(1)) for some in tiles.flatten(0, 1).split(batch_size)]
    joined = torch.cat(coded).unflatten(0, tiles.shape[:2]).permute(2, 3, 0, 4, 1, 5)
    return joined.flatten(4).flatten(2, 3)[..., :height, :width]
