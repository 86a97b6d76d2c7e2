"""Rules that both the settings and the functions enforce. Imports no torch."""

from collections.abc import Sequence

from gencore import UserError


def check_architecture(image_size: int, ch: int, ch_mult: Sequence[int], num_groups: int) -> None:
    check_levels(image_size, ch_mult)
    if ch < 4:
        raise UserError(f"`ch` must be 4 or more, not {ch}.")
    if ch % num_groups:
        raise UserError(
            f"`ch` ({ch}) must be a multiple of `num_groups` ({num_groups}). Change one of them."
        )


def check_levels(image_size: int, ch_mult: Sequence[int], patch_size: int = 1) -> None:
    if not ch_mult:
        raise UserError("`ch_mult` is empty. Give a width multiplier for each level, as in 1 2 2.")
    unit = patch_size * 2 ** (len(ch_mult) - 1)
    if image_size % unit:
        below = image_size // unit * unit
        sizes = " or ".join(str(size) for size in (below, below + unit) if size)
        raise UserError(
            f"The UNet cannot halve an `image_size` of {image_size} as often as the "
            f"{len(ch_mult)} levels of `ch_mult` need. Use {sizes}, or fewer levels."
        )


def check_images(shape: Sequence[int], channels: int, size: int) -> None:
    if tuple(shape[1:]) != (channels, size, size):
        raise UserError(
            f"This model reads batches of shape (B, {channels}, {size}, {size}), "
            f"not {tuple(shape)}."
        )


def check_objective(num_consecutive_steps: int, lamda: float, num_timesteps: int) -> None:
    if lamda and not 1 <= num_consecutive_steps <= num_timesteps:
        raise UserError(
            f"`num_consecutive_steps` must be from 1 to the number of timesteps, {num_timesteps}, "
            f"not {num_consecutive_steps}. For a plain DDPM, set `lamda` to 0."
        )


def check_transform(rescaled: bool, logit_transform: bool) -> None:
    if rescaled and logit_transform:
        raise UserError("`rescaled` and `logit_transform` exclude each other. Turn one off.")
