"""Rules that both the settings and the functions enforce. Imports no torch."""

from collections.abc import Sequence

from gencore import UserError


def check_architecture(ch: int, ch_mult: Sequence[int], num_groups: int) -> None:
    check_levels(ch_mult)
    if ch < 4:
        raise UserError(f"`ch` must be 4 or more, not {ch}.")
    if ch % num_groups:
        raise UserError(
            f"`ch` ({ch}) must be a multiple of `num_groups` ({num_groups}). Change one of them."
        )


def check_levels(ch_mult: Sequence[int]) -> None:
    if not ch_mult:
        raise UserError("`ch_mult` is empty. Give a width multiplier for each level, as in 1 2 2.")


def check_images(shape: Sequence[int], expected: tuple[int, int, int]) -> None:
    if tuple(shape[1:]) != expected:
        wanted = ", ".join(map(str, expected))
        raise UserError(f"This model reads batches of shape (B, {wanted}), not {tuple(shape)}.")


def check_objective(num_consecutive_steps: int, lamda: float, num_timesteps: int) -> None:
    if lamda and not 1 <= num_consecutive_steps <= num_timesteps:
        raise UserError(
            f"`num_consecutive_steps` must be from 1 to the number of timesteps, {num_timesteps}, "
            f"not {num_consecutive_steps}. For a plain DDPM, set `lamda` to 0."
        )


def check_transform(rescaled: bool, logit_transform: bool) -> None:
    if rescaled and logit_transform:
        raise UserError("`rescaled` and `logit_transform` exclude each other. Turn one off.")
