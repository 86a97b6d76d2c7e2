"""`vqvae-hpu-reconstruct`: originals beside their reconstructions, coarse to fine."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from gencore import UserError
from gencore.console import say, warn
from gencore.data import BadSample, Sample, decode_image, draw_samples
from gencore.data.formats import is_image
from gencore.outputs import output_kind
from gencore.overwriting import claim_samples, claim_typed
from gencore.pictures import save_picture
from gencore.processes import open_world
from vqvae_hpu.commands.arguments import Reconstruct
from vqvae_hpu.commands.inputs import dataset_for, open_model
from vqvae_hpu.data.transforms import PairTransform
from vqvae_hpu.method.vqvae import VQVAE
from vqvae_hpu.scores.evaluator import picture, stages

_NAME = "reconstructions.png"
_MAX_PIXELS = 250_000_000
_SPARE_SAMPLES = 256  # tried in place of bad ones; on a stream, also what the seed chooses among


def reconstruct(args: Reconstruct) -> None:
    out = Path(args.out).expanduser()
    vqvae, saved = open_model(args)
    inputs = [args.data] if args.data else [saved.config.get(key) for key in ("data", "val_data")]
    if output_kind(args.out) == "folder":
        claim_samples(out, [_NAME], args.overwrite, inputs)
        out /= _NAME
    else:
        claim_typed(out, "picture", args.overwrite, inputs)
    file = Path(args.data or "").expanduser()
    if file.is_file() and is_image(file.name):
        if vqvae.mask_mode == "residual":
            raise UserError(f"{args.model} needs masks to encode. Give a dataset that has them.")
        samples = iter([Sample(str(file), partial(decode_image, file))])
        transform = PairTransform(vqvae.image_size, "imagenet", masks=False)
    else:
        dataset = dataset_for(vqvae, saved, args, held_out=True)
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
    with open_world(args.machine()) as world:
        rows = [_in_tiles(vqvae.to(world.device), one, args.batch_size) for one in given]
    padded = [F.pad(r, (0, width - r.shape[3], 0, height - r.shape[2]), value=255) for r in rows]
    save_picture(picture(torch.stack(padded)), out)
    scales = " ".join(map(str, vqvae.v_patch_nums))
    say(f"Wrote {out}: each original, then its reconstruction after the scales {scales}.")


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


def _in_tiles(vqvae: VQVAE, pixels: Tensor, batch_size: int) -> Tensor:
    """`stages` for one image of any size, (N, 3, H, W). Its edges repeat to fill the tiles."""
    size, (height, width) = vqvae.image_size, pixels.shape[2:]
    padded = F.pad(pixels, (0, -width % size, 0, -height % size), mode="replicate")
    tiles = padded.unfold(2, size, size).unfold(3, size, size).permute(2, 3, 0, 1, 4, 5)
    device = vqvae.quant_conv.weight.device
    coded = [
        stages(vqvae, dict(zip(("image", "mask"), some.to(device).unbind(1), strict=False))).cpu()
        for some in tiles.flatten(0, 1).split(batch_size)
    ]
    joined = torch.cat(coded).unflatten(0, tiles.shape[:2]).permute(2, 3, 0, 4, 1, 5)
    return joined.flatten(4).flatten(2, 3)[..., :height, :width]
