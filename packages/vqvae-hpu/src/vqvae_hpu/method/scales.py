"""The sides of the token maps, coarse to fine, and how they relate to the image size."""

from collections.abc import Sequence
from itertools import pairwise

from gencore import UserError

PUBLISHED = (1, 2, 3, 4, 5, 6, 8, 10, 13, 16)
# By the latent's side. The last three are VAR's, for 256, 512 and 1024 px.
_PRESETS = {
    8: (1, 2, 4, 8),
    16: PUBLISHED,
    32: (1, 2, 3, 4, 6, 9, 13, 18, 24, 32),
    64: (1, 2, 3, 4, 5, 7, 9, 12, 16, 21, 27, 36, 48, 64),
}


def require_rising(scales: Sequence[int]) -> None:
    if not scales or any(a >= b for a, b in pairwise([0, *scales])):
        raise UserError(f"`v_patch_nums` must rise from 1 or more, as 1 2 4 8; not {list(scales)}.")


def fit_scales(
    scales: Sequence[int] | None, image_size: int | None, levels: int, usual: Sequence[int]
) -> tuple[int, ...]:
    """The scales as given, or those for the image size; `usual` if they fit or nothing is given.

    A single scale stays single.
    """
    stride = 2 ** (levels - 1)
    if scales is not None:
        require_rising(scales)
        if image_size not in (None, scales[-1] * stride):
            raise UserError(
                f"The scales {' '.join(map(str, scales))} do not fit images of {image_size} px: "
                f"with {levels} levels they need {scales[-1]} × {stride} = {scales[-1] * stride} "
                "px. Change --image-size, or leave out --v-patch-nums to have fitting ones chosen."
            )
        return tuple(scales)
    if image_size in (None, usual[-1] * stride):
        return tuple(usual)
    assert image_size is not None
    if image_size % stride:
        raise UserError(
            f"No scales fit images of {image_size} px: with {levels} levels, --image-size must be "
            f"a multiple of {stride}, such as {(image_size // stride + 1) * stride}."
        )
    side = image_size // stride
    return (side,) if len(usual) == 1 else _scales_for(side)


def _scales_for(side: int) -> tuple[int, ...]:
    if side in _PRESETS:
        return _PRESETS[side]
    scales = [side]
    while scales[-1] > 1:  # each about three quarters of the next, like VAR's
        scales.append(scales[-1] * 3 // 4)
    return tuple(reversed(scales))
