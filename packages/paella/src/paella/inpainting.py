"""A picture and a mask as tokens: the start of inpainting, outpainting and redrawing."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from gencore import UserError
from gencore.editing import Edit
from gencore.pictures import to_picture
from paella.data.tokenizer import Tokenizer
from paella.method.objective import add_noise
from paella.method.sampler import Generators, draw_rows


@dataclass(frozen=True)
class Start:
    edit: Edit
    tokens: Tensor
    """(1, H, W)."""
    mask: Tensor | None
    """True where to generate; None to redraw all of it."""

    def options(
        self, count: int, steps: int, vocabulary: int, generator: Generators
    ) -> dict[str, Any]:
        """For `sample_tokens`: join part of the way, with tokens as noisy as they are there."""
        tokens = self.tokens.expand(count, -1, -1)
        first = self.edit.skipped_steps(steps)
        if self.mask is not None and not first:
            return {"tokens": tokens, "mask": self.mask}
        r = torch.full((count,), first / steps, device=tokens.device)
        uniform, noise = (
            draw_rows(function, tokens.shape, generator).to(tokens.device)
            for function in (torch.rand, partial(torch.randint, vocabulary))
        )
        noised = add_noise(tokens, r, uniform, noise).tokens
        joining = {"start_step": first, "renoise_mode": "prev"}
        if self.mask is None:
            return {"tokens": noised, **joining}
        return {"tokens": tokens, "mask": self.mask, "start_tokens": noised, **joining}


def starting_tokens(
    edit: Edit,
    tokenizer: Tokenizer,
    trained_side: int,
    grid_unit: int,
    size: tuple[int, int] | None,
    offset: tuple[int, int] | None,
    device: torch.device,
) -> Start:
    picture, stride = edit.picture, tokenizer.stride
    # Scaled as in training, then trimmed to sides that are padded no more than they were there.
    unit, scale = math.gcd(grid_unit * stride, trained_side), trained_side / min(picture.size)
    width, height = (round(side * scale) // unit * unit for side in picture.size)
    pixels = edit.pixels(height, width)
    margins = (0, 0, 0, 0)
    if size and (size != (height, width) or edit.mask or any(offset or ())):
        edit, margins = _on_canvas(edit, pixels[0], offset, size, stride)
    tokens = functional.pad(tokenizer.encode(pixels.to(device)), margins)
    mask = edit.region(*tokens.shape[1:])[0].to(device) if edit.mask else None
    return Start(edit, tokens, mask)


def _on_canvas(
    edit: Edit, pixels: Tensor, offset: tuple[int, int] | None, size: tuple[int, int], stride: int
) -> tuple[Edit, tuple[int, int, int, int]]:
    """The scaled picture on a canvas whose rest is to be painted, and its margins in tokens."""
    height, width = pixels.shape[1:]
    spare_y, spare_x = (size[0] - height) // stride, (size[1] - width) // stride
    top, left = (n // stride for n in offset) if offset else (spare_y // 2, spare_x // 2)
    if not (0 <= top <= spare_y and 0 <= left <= spare_x):
        raise UserError(
            f"The image takes {height} × {width} pixels and does not fit there on a canvas of "
            f"{size[0]} × {size[1]}. Raise --size, or lower --offset."
        )
    is_larger = bool(spare_x or spare_y)
    if is_larger and edit.is_strength_given:
        raise UserError("A larger --size is painted from nothing. Leave out --strength.")
    canvas, mask = Image.new(edit.picture.mode, size[::-1]), Image.new("L", size[::-1], 255)
    corner = left * stride, top * stride
    canvas.paste(to_picture(pixels), corner)
    inside = edit.region(height, width)[0, 0] & (edit.mask is not None)
    mask.paste(Image.fromarray(inside.numpy()), corner)
    edit = replace(edit, decoded=canvas, mask=mask, strength=1 if is_larger else edit.strength)
    return edit, (left, spare_x - left, top, spare_y - top)
