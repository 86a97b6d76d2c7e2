"""Training data as latents, whether it is images, our shards or the original's."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from gencore import UserError
from gencore.data import Source, open_source
from gencore.demo import Scenes
from gencore.processes import World
from mdt_latent.codecs import PIXELS, Codec, codec_name, load_codec
from mdt_latent.config import Config
from mdt_latent.latent_files import PLAIN
from mdt_latent.objective import SD_SCALE
from mdt_latent.presets import SD_VAE
from mdt_latent.rows import CentreCrop, DrawnRows, Form, Rows
from mdt_latent.shards import find_manifest
from mdt_latent.space import Space
from mdt_latent.survey import count_classes, usual_form

_DEMO_SCENES = 4 * 648  # four tints of each training caption


@dataclass(frozen=True)
class Data:
    source: Source
    rows: Rows
    input_size: int
    in_channels: int
    space: Space
    codec: Codec | None
    """Loaded only if the data needed it."""
    images: str | None = None
    """Where the real images are, if that is known and they are not the demo's."""

    def stored(self, batch: dict[str, Any]) -> Tensor:
        if "latent" in batch:
            return batch["latent"]
        assert self.codec is not None
        return self.codec.encode(batch["image"])

    def latents(self, batch: dict[str, Any]) -> Tensor:
        """(B, C, S, S), scaled; from moments, a new draw each time."""
        return self.space.to_model(self.stored(batch), self.in_channels)


def open_data(config: Config, world: World) -> Data:
    """All that can be wrong with the data as a whole shows here, before the first step."""
    if config.data is None:
        if config.preset != "demo":
            raise UserError(
                f"The preset {config.preset} needs --data or dataset.train_path=PATH. "
                "Without data, use --preset demo."
            )
        data = _from_images(None, config, world)
    else:
        manifest = find_manifest(config.data, config.source.split)
        source = open_source(config.data, config.source, need=())
        if "latent" in source.fields:
            data = _from_shards(source, manifest, config, world)
        elif "image" in source.fields:
            data = _from_images(source, config, world)
        else:
            raise UserError(
                f"{config.data} ({source.kind}) has neither images nor latents. Its samples hold: "
                f"{', '.join(sorted(source.fields)[:30]) or 'nothing readable'}. Give shards with "
                "`latent` or `latent.npy`, or name the images with --source.image-column."
            )
    space = replace(
        data.space,
        latent_scale=config.latent_scale or data.space.latent_scale,
        sigma_data=config.sigma_data,
        sigma_min=max(config.sigma_min, Space.sigma_min),
        sigma_max=min(config.sigma_max or Space.sigma_max, Space.sigma_max),
        classes=list(data.space.classes) if data.rows.num_classes else [],
    )
    return replace(data, space=space)


def _from_images(source: Source | None, config: Config, world: World) -> Data:
    codec = load_codec(config.codec or PIXELS, world.device, config.in_channels)
    size = config.input_size * codec.factor if config.input_size else config.image_size
    if size % codec.factor:
        raise UserError(
            f"--image-size {size} must be a multiple of {codec.factor} for {codec.name}."
        )
    source = Scenes(size, count=_DEMO_SCENES) if source is None else source
    num_classes = count_classes(source, len(source.classes), config.num_classes, world)
    space = Space(codec.name, codec.scale, codec.shift, classes=source.classes)
    rows = Rows(CentreCrop(size), num_classes)
    if isinstance(source, Scenes):
        rows = DrawnRows(rows.content, num_classes, source)
    return Data(source, rows, size // codec.factor, codec.channels, space, codec, config.data)


def _from_shards(
    source: Source, manifest: dict[str, Any] | None, config: Config, world: World
) -> Data:
    form = usual_form(source, world)
    recipe = manifest["recipe"] if manifest else {}
    name = config.codec and codec_name(config.codec)
    codec = None
    # The default codec is known well enough to train on its latents without downloading it.
    if name and name != recipe.get("codec") and (recipe or name != SD_VAE):
        codec = load_codec(name, world.device)
        if recipe.get("fingerprint") not in (None, codec.fingerprint):
            raise UserError(
                f"{source.name} was prepared with the codec {recipe['codec']}, which encodes "
                f"otherwise than {name}. Give that one as --codec, or prepare the data again."
            )
    channels = codec.channels if codec else recipe.get("channels") or (4 if name else None)
    channels = config.in_channels or channels or _likely_channels(form, source)
    side = config.input_size or form.side
    if side != form.side or form.channels not in (channels, 2 * channels):
        raise UserError(
            f"The latents in {source.name} have shape {form}, but `in_channels` {channels} and "
            f"`input_size` {side} call for ({channels}, {side}, {side}), or moments with "
            f"{2 * channels} channels. Change those settings (in Hydra's tree, "
            "dataset.num_channels and dataset.resolution), the codec or --init-from, or give "
            "other data."
        )

    if codec:
        space = Space(codec.name, codec.scale, codec.shift)
    elif recipe:
        space = Space(recipe["codec"], recipe["scale"], recipe["shift"])
    elif form.is_pixels:
        space = Space(PIXELS, 1.0)
    else:
        space = Space(SD_VAE if channels == 4 else None, SD_SCALE)
    classes = manifest["source"]["classes"] if manifest else []
    known = recipe.get("num_classes", 0)
    wanted = config.num_classes if config.num_classes is not None else known or None
    num_classes = count_classes(source, len(classes) if known else 0, wanted, world)
    rows, images = Rows(form, num_classes), recipe.get("from_images") and manifest
    origin = images["source"]["name"] if images else None
    return Data(source, rows, side, channels, replace(space, classes=classes), codec, origin)


def _likely_channels(form: Form, source: Source) -> int:
    """sd-vae's if that fits. Otherwise pickles are moments, and plain arrays are latents."""
    if form.channels in (4, 8):
        return 4
    return form.channels if PLAIN in source.fields or form.channels % 2 else form.channels // 2
