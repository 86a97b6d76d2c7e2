"""A picture and a mask as tokens: the start of inpainting, outpainting and redrawing."""

import math
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional

from gencore import UserError
from gencore.data import BadSample, decode_image
from paella.commands.arguments import Sample
from paella.pipeline import TrainedPaella


def starting_tokens(
    paella: TrainedPaella, args: Sample, size: tuple[int, int] | None
) -> tuple[Tensor, Tensor | None]:
    """Tokens (1, H, W), and a mask that is True where to generate; None to redraw all of it."""
    tokenizer, picture = paella.tokenizer(), _read(str(args.image))
    stride = tokenizer.stride
    # Scaled as in training, then trimmed to sides that are padded no more than they were there.
    unit = math.gcd(paella.grid_unit * stride, paella.side())
    scale = paella.side() / min(picture.size)
    width, height = (round(side * scale) // unit * unit for side in picture.size)
    tokens = tokenizer.encode(_fit(picture, width, height).to(paella.device))

    mask = torch.zeros_like(tokens, dtype=torch.bool)
    if args.mask is not None:
        drawn = _read(args.mask)
        if abs(drawn.width * picture.height / (drawn.height * picture.width) - 1) > 0.02:
            raise UserError(
                f"The mask is {drawn.width} × {drawn.height}, but the image {picture.width} × "
                f"{picture.height}. Give a mask of the image's shape."
            )
        white = (_fit(drawn, width, height).mean(1) > 0.5).float()
        mask = functional.max_pool2d(white, stride).bool().to(paella.device)
        if not mask.any():
            raise UserError(f"{args.mask} has no white area. Paint white what is to be repainted.")
    if size in (None, (height, width)) and not any(args.offset or ()):
        return tokens, None if args.mask is None else mask

    assert size is not None
    spare_y, spare_x = (size[0] - height) // stride, (size[1] - width) // stride
    top, left = (n // stride for n in args.offset) if args.offset else (spare_y // 2, spare_x // 2)
    if not (0 <= top <= spare_y and 0 <= left <= spare_x):
        raise UserError(
            f"The image takes {height} × {width} pixels and does not fit there on a canvas of "
            f"{size[0]} × {size[1]}. Raise --size, or lower --offset."
        )
    margins = (left, spare_x - left, top, spare_y - top)
    return functional.pad(tokens, margins), functional.pad(mask, margins, value=True)


def _read(name: str) -> Image.Image:
    try:
        return decode_image(Path(name).expanduser())
    except BadSample as error:
        raise UserError(f"Cannot use the picture {name}: {error}.") from None


def _fit(picture: Image.Image, width: int, height: int) -> Tensor:
    fitted = ImageOps.fit(picture, (width, height), Image.Resampling.LANCZOS)
    return torch.tensor(np.asarray(fitted)).permute(2, 0, 1)[None] / 255
