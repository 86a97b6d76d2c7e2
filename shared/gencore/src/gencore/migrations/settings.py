"""Settings of format 1, as files, checkpoints and plans hold them, in today's terms."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from gencore.errors import UserError

# Each package had its own names for the optimizer's settings.
_RENAMED = {
    **{f"optim.{name}": name for name in ("optimizer", "lr", "warmup_steps", "cooldown_share")},
    **{f"optim.{name}": name for name in ("eps", "amsgrad", "weight_decay")},
    "optim.beta1": "betas.0",
    "optim.beta2": "betas.1",
    "beta2": "betas.1",
    "optim.grad_clip": "max_grad_norm",
    "warmup_updates": "warmup_steps",
    "lr_warmup_steps": "warmup_steps",
    "ema_rate": "ema_decay",
    "model.image_size": "image_size",
    "num_epochs": "epochs",
}
# The first release did not record what was typed. These are the keys that it let a resume change.
_TYPED_AT_FIRST = (
    *("data", "max_steps", "epochs", "device", "cpu_kernels", "precision", "nproc", "nnodes"),
    *("node_rank", "master_address", "master_port", "collective_timeout", "workers"),
    *("deterministic", "tf32"),
)
_PLAIN_IMAGES = {"source.plain_images": True, "source.ground": "white", "source.pixel_art": False}
_PLAIN_IMAGES |= {"source.pure_ground": False}


def upgraded_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Values by dotted key."""
    return {_RENAMED.get(k, k): value for k, value in values.items() if k != "source.reader"}


def upgraded_source(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A model's or cache's record of its data. The first two releases took no look at pictures."""
    return {"plain_images": True, **stored}


def upgraded_file(
    values: Mapping[str, Any], is_usual: Callable[[str, Any], bool]
) -> dict[str, Any]:
    """`--print-config` showed some settings under both names. The one that was edited counts."""
    upgraded = upgraded_values(values)
    for old, new in _RENAMED.items():
        if old in values and new in values:
            edited = {str(v): v for v in (values[old], values[new]) if not is_usual(new, v)}
            if len(edited) > 1:
                raise UserError(f"`{new}` and `{old}` are one setting. Give only one of them.")
            upgraded[new] = next(iter(edited.values()), values[new])
    return upgraded


def upgraded_record(
    state: Mapping[str, Any], asked: Mapping[str, Any], used: Mapping[str, Any]
) -> tuple[Mapping[str, Any], Mapping[str, Any], list[str]]:
    """A checkpoint's settings as requested and as used, by dotted key, and the typed keys."""
    if "settings_format" in state:
        return asked, used, state["typed"]
    added = _implied_by_name(state["package"], used["preset"]) | _PLAIN_IMAGES
    typed = _TYPED_AT_FIRST if state.get("typed") is None else state["typed"]
    keys = [re.sub(r"\.\d$", "", key) for key in upgraded_values(dict.fromkeys(typed))]
    if state["package"] == "mdt-latent":  # only the network's sizes recorded it
        used = {**used, "dropout": state["description"]["sizes"].get("dropout", 0.0)}
    if state["package"] == "vqvae-hpu":  # these counted as typed once they were derived
        keys = [key for key in keys if key not in ("image_size", "v_patch_nums")]
    if state["package"] == "seqaware-ddpm":
        added["channels"] = used["model.channels"]
    if any(isinstance(part, dict) and part.get("streamed") for part in state["parts"].values()):
        used = {**used, "val_share": 0.0}  # nothing was held out of a stream
    return added | upgraded_values(asked), added | upgraded_values(used), keys


def _implied_by_name(package: str, preset: str) -> dict[str, Any]:
    """The settings that were added for what a preset's name used to decide."""
    is_demo, is_modern = preset == "demo", preset == "modern"
    in_modern = {"largest_pixel_size": 64, "pixel_scale": 2.0, "cache_images": True}
    own: dict[str, dict[str, Any]] = {
        "prior": {"demo_encoders": is_demo},
        "mdt-latent": {"demo_encoders": is_demo, "channels": 3, **(in_modern if is_modern else {})},
        "vqvae-hpu": {"channels": 3, "random_flip": True},
        "paella": {
            "channels": 3,
            "drop_levels": False,  # the stored levels are the ones that were left
            "init_from_codes": is_modern,
            "eval_features": "inception" if preset == "original" else "dinov2",
        },
    }
    # Training went on without a broken shard.
    common = {"source.skip_broken_shards": True}
    return common | {"needs_data": not is_demo, "choose_size": is_modern, **own.get(package, {})}
