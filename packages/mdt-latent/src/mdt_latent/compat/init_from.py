"""The earlier model that a run starts from, ours or an original's, and the settings it dictates."""

from dataclasses import replace
from typing import Any

from gencore.console import say, warn
from gencore.runs import Run, read_model
from mdt_latent.compat.checkpoints import Checkpoint, latest_in, read_checkpoint, usual_heads
from mdt_latent.config import Config
from mdt_latent.data.latent_space import LatentSpace
from mdt_latent.presets import SD_VAE

GEOMETRY = ("input_size", "in_channels", "num_classes")


def find_start(run: Run[Config]) -> tuple[Checkpoint | None, str]:
    latest, origin = run.home / "latest.pt", run.config.init_from
    if run.config.load_ckpt and latest.is_file():
        say(f"Going on from {latest}. The order of the data starts anew.")
        return read_checkpoint(latest), str(latest)
    if latest.is_file():
        warn(f"{latest} is not used. To go on from it, start with --load-ckpt.")
    if origin is None:
        return None, ""
    say(f"Starting from {origin}, with its sizes.")
    saved = read_model(origin, Config.PACKAGE)
    if saved is None:
        return replace(read_checkpoint(latest_in(origin)), updates=0, optimizer_state={}), origin
    return Checkpoint(saved.tensors, saved.tensors, {}, 0, {}, saved.description), origin


def adopt_settings(config: Config, start: Checkpoint, origin: str) -> Config:
    """The settings, with the sizes of the earlier model and the meaning of its latents."""
    if start.description is None:
        sizes: dict[str, Any] = start.sizes | _heads(start.sizes, config, origin)
        sigma_data = config.sigma_data if config.is_typed("sigma_data") else LatentSpace.sigma_data
    else:
        sizes, space = start.description["sizes"], start.description["space"]
        # Left unset, the default codec is assumed again and need not be at hand.
        is_assumed = space["codec"] == SD_VAE and start.description["images"] is None
        config = replace(
            config,
            codec=config.codec or (None if is_assumed else space["codec"]),
            latent_scale=config.latent_scale or space["latent_scale"],
        )
        sigma_data = space["sigma_data"]
    values = {f"model.{key}": sizes[key] for key in vars(config.model) if key in sizes}
    architecture = (start.description or {}).get("architecture", "dit")
    values["model.architecture"] = architecture
    if architecture == "conv_dit" and any(config.token_dropping()):
        values["mode"] = "plain"
    if not (sizes.get("decoder_depth") or config.token_dropping()[0]):  # its sizes play no part
        values = {key: value for key, value in values.items() if "decoder" not in key}
    values |= {key: sizes[key] for key in GEOMETRY}
    return config.adopt(values | {"sigma_data": sigma_data}, origin)


def _heads(sizes: dict[str, Any], config: Config, origin: str) -> dict[str, int]:
    heads = {}
    for key, usual in usual_heads(sizes).items():
        width = key.replace("num_heads", "hidden_size")
        is_known = config.is_typed(f"model.{key}") or getattr(config.model, width) == sizes[width]
        heads[key] = usual if usual and not is_known else getattr(config.model, key)
        if not (usual or is_known):
            warn(
                f"{origin} does not record its attention heads, so `model.{key}` ({heads[key]}) is "
                "used. Any other number than it was trained with spoils it."
            )
    return heads
