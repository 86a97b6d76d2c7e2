"""A trained model with its space, read from our files or the originals'."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gencore import UserError
from gencore.processes import World
from gencore.runs import SavedModel, load_weights, read_model
from gencore.runs.models.saved_model import without_commands
from gencore.settings.schema import updated
from mdt_latent.codecs import Codec, codec_name, load_codec
from mdt_latent.config import Config
from mdt_latent.eval_config import EvalConfig
from mdt_latent.generating import Generator
from mdt_latent.model import DiT
from mdt_latent.original_files import Checkpoint, read_checkpoint
from mdt_latent.presets import SD_VAE
from mdt_latent.shapes import SIZES
from mdt_latent.space import Space

_HEADS = {width: heads for _, width, heads in SIZES.values()}
_DECODER_HEADS = {512: 16}


class TrainedDiT(DiT):
    """The network, which also knows its classes and how to make images."""

    space = Space()
    options = EvalConfig()
    _codec: tuple[torch.device, Codec] | None = None

    def sample(
        self, classes: Sequence[int | str] | int, *, cfg_scale: float | None = None, seed: int = 0
    ) -> Tensor:
        """uint8 images: one for each class given by number or name, or that many at random."""
        world = World(device=self.pos_embed.device, kind=self.pos_embed.device.type)
        if isinstance(classes, int):
            count, labels = classes, None
        else:
            count, labels = len(classes), [self.space.label(c, self.num_classes) for c in classes]
        generator = Generator(self.space, self.codec(), self.options, world)
        batches = generator.batches(self, range(seed, seed + count), labels, cfg_scale)
        return torch.cat([batch.images for batch in batches])

    def codec(self) -> Codec:
        """Loaded on first use."""
        device = self.pos_embed.device
        if self.space.codec is None:
            raise UserError("This model does not record its codec. Name it with --codec.")
        if self._codec is None or self._codec[0] != device:
            self._codec = device, load_codec(self.space.codec, device, self.in_channels)
        return self._codec[1]


def load(
    model: str | Path,
    device: str | torch.device = "cpu",
    *,
    codec: str | None = None,
    num_heads: int | None = None,
    decoder_num_heads: int | None = None,
    sigma_data: float | None = None,
    ema_width: float | None = None,
) -> TrainedDiT:
    """The averaged weights of a run, an export, a Hub repository, or a file of TREAD or MaskDiT.

    The first four keywords supply what those files do not record, where it is not the usual.
    """
    saved = read(model, codec, num_heads, decoder_num_heads, sigma_data, ema_width)
    return build(saved, model, device)


def read(
    model: str | Path,
    codec: str | None = None,
    num_heads: int | None = None,
    decoder_num_heads: int | None = None,
    sigma_data: float | None = None,
    ema_width: float | None = None,
) -> SavedModel:
    saved = read_model(model, Config.PACKAGE, ema_width)
    if saved is None:
        found = read_checkpoint(latest_in(model))
        description = found.description or guess_description(
            found, model, num_heads, decoder_num_heads
        )
        saved = SavedModel(Config.PACKAGE, found.average, description, step=found.updates)
    named = {"codec": codec and codec_name(codec), "sigma_data": sigma_data}
    space = saved.description["space"] | {key: value for key, value in named.items() if value}
    images = without_commands(saved.description["images"])
    return replace(saved, description=saved.description | {"space": space, "images": images})


def latest_in(model: str | Path) -> Path:
    """A run folder of the original stands for its latest.pt."""
    path = Path(model).expanduser()
    return path / "latest.pt" if (path / "latest.pt").is_file() else path


def build(saved: SavedModel, origin: str | Path, device: str | torch.device) -> TrainedDiT:
    with torch.device("meta"):
        model = TrainedDiT(**saved.description["sizes"])
    load_weights(model.to_empty(device=device), saved.tensors, origin)
    model.space = Space(**saved.description["space"])
    original = Config.PRESETS["original"]["eval"]
    model.options = updated(EvalConfig(), saved.config.get("eval", original))
    return model.eval().requires_grad_(False)


def describe(sizes: Mapping[str, Any], space: Space, images: str | None = None) -> dict[str, Any]:
    return {"sizes": dict(sizes), "space": asdict(space), "images": images}


def usual_heads(sizes: Mapping[str, Any]) -> dict[str, int | None]:
    """By the width, where that is one of the published ones."""
    heads = {"num_heads": _HEADS.get(sizes["hidden_size"])}
    if sizes["decoder_depth"]:
        heads["decoder_num_heads"] = _DECODER_HEADS.get(sizes["decoder_hidden_size"])
    return heads


def guess_description(
    found: Checkpoint, path: str | Path, num_heads: int | None, decoder_num_heads: int | None
) -> dict[str, Any]:
    given = {"num_heads": num_heads, "decoder_num_heads": decoder_num_heads}
    heads = {key: given[key] or usual for key, usual in usual_heads(found.sizes).items()}
    if unknown := [f"--{key.replace('_', '-')}" for key, count in heads.items() if count is None]:
        raise UserError(
            f"{path} does not record its attention heads, and its width is not one of DiT's "
            f"sizes. Give {' and '.join(unknown)} (in Python, as keywords of `load`)."
        )
    space = Space(SD_VAE if found.sizes["in_channels"] == 4 else None)
    return describe(found.sizes | heads, space)
