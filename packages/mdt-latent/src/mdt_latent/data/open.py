"""Training data as latents, whether it is images, our shards or the original's."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from gencore import UserError
from gencore.console import say
from gencore.data import Look, Remembered, Rendering, Source, look_of, open_source, some_captions
from gencore.demo import Scenes
from gencore.pictures import premultiplied, straight, to_uint8
from gencore.processes import World
from gencore.settings import Size, as_size, sides
from gencore.training import augment
from mdt_latent.config import Config
from mdt_latent.data.codecs import PIXELS, Codec, codec_name, load_codec
from mdt_latent.data.conditions import CAPTION, VECTORS, Condition, Conditioner
from mdt_latent.data.crop import CentreCrop
from mdt_latent.data.infer import choose_conditioner, classes_for, usual_shape
from mdt_latent.data.latent_shards import PLAIN, Manifest, find_manifest
from mdt_latent.data.latent_space import LatentSpace
from mdt_latent.data.pairs import PARTNER
from mdt_latent.data.teacher import Teacher
from mdt_latent.data.transforms import LatentShape, LatentTransform
from mdt_latent.data.views import VIEWS, varied
from mdt_latent.method.objective import SD_SCALE
from mdt_latent.method.sizes import rows_and_columns
from mdt_latent.presets import SD_VAE

DEMO_SCENES = 4 * 648  # four tints of each training caption
_FACTORS: dict[str | None, int] = {PIXELS: 1, SD_VAE: 8}


class NoUsualCodec(UserError):
    """The autoencoder that nobody named cannot be had, as on a machine without a network."""


@dataclass(frozen=True)
class TrainingData:
    source: Source
    transform: LatentTransform
    input_size: Size
    in_channels: int
    space: LatentSpace
    codec: Codec | None
    """Loaded only if the data needed it."""
    conditioner: Conditioner
    images: str | None = None
    """Where the real images are, if that is known and they are not the demo's."""
    rendering: Rendering = field(default_factory=Rendering)
    remembered: Remembered | None = None
    """Stands for the codec's encoder in a run that has a cache."""
    augments: bool = False
    augments_latents: bool = False
    teacher: Teacher | None = None
    world: World = field(default_factory=World)
    """Its precision is that of the codec, the condition's encoder and the teacher."""

    @property
    def condition(self) -> Condition:
        return self.conditioner.condition

    @property
    def has_pixels(self) -> bool:
        content = self.transform.content
        return isinstance(content, CentreCrop) or content.is_pixels

    @property
    def image_size(self) -> Size | None:
        """The size that the latents stand for, if their codec is at hand or well known."""
        factor = self.codec.factor if self.codec else _FACTORS.get(self.space.codec)
        return self.space.image_size or (factor and scaled(self.input_size, factor))

    def stored(self, batch: dict[str, Any]) -> Tensor:
        if "latent" in batch:
            return batch["latent"]
        assert self.codec is not None
        with self.world.autocast():
            return (self.remembered or self.codec.encode)(self.codec.prepared(batch["image"]))

    def latents(self, batch: dict[str, Any]) -> Tensor:
        """(B, C, H, W), scaled; from moments, a new draw each time."""
        latents = self.space.to_model(self.stored(batch), self.in_channels)
        pair = self.condition.pair
        return pair.rest(latents, pair.for_network(batch[PARTNER])) if pair else latents

    def labels(self, batch: dict[str, Any]) -> Tensor | None:
        with self.world.autocast():
            return self.conditioner(batch)

    def examples(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The keywords of the objective."""
        name, examples = "latent" if "latent" in batch else "image", dict[str, Any]()
        if self.augments:
            batch, examples["augment_labels"] = self._augmented(batch, name)
        examples["labels"] = self.labels(batch)
        if self.teacher:
            with self.world.autocast():
                examples["teacher_features"] = self.teacher(batch[name])
        if self.augments_latents or VIEWS in batch:
            stored, labels = varied(self.stored(batch), batch.get(VIEWS), self.augments_latents)
            batch, examples["augment_labels"] = {"latent": stored}, labels
        return examples | {"latents": self.latents(batch)}

    def _augmented(self, batch: dict[str, Any], name: str) -> tuple[dict[str, Any], Tensor]:
        """A picture and its condition move together. Hidden colours must not seep in."""
        pair = self.condition.pair
        pictures = {key: batch[key] for key in (name, PARTNER) if key in batch}
        levels = [
            255 * premultiplied(one / 255) if one.shape[1] == 4 else one.float()
            for one in pictures.values()
        ]
        kept = pair.channels if pair and pair.is_label_map else 0
        moved, labels = augment(torch.cat(levels, dim=1), label_channels=kept)
        parts = zip(pictures, moved.split([one.shape[1] for one in levels], dim=1), strict=True)
        rounded = {
            key: to_uint8(straight(one / 255)) if one.shape[1] == 4 else one.round().byte()
            for key, one in parts
        }
        return batch | rounded, labels


def open_data(
    config: Config, world: World, codec: Codec | None = None, may_reshape: bool = False
) -> TrainingData:
    """All that can be wrong with the data as a whole shows here, before the first step.

    `codec` is the one that a checkpoint or an earlier model holds, which needs no folder.
    With `may_reshape`, the size in `config` is an earlier model's, and gives way to the data.
    """
    config.require_data()
    manifest = find_manifest(config.data, config.source.split) if config.data else None
    source = open_source(config.data, config.source, need=()) if config.data else None
    if source is not None and "latent" in source.fields:
        data = _from_shards(source, manifest, config, world, codec)
    elif source is None or "image" in source.fields:
        data = _from_images(source, config, world, codec, may_reshape)
    else:
        raise UserError(
            f"{source.name} ({source.kind}) has neither images nor latents. Its samples hold: "
            f"{', '.join(sorted(source.fields)[:30]) or 'nothing readable'}. Give shards with "
            "`latent` or `latent.npy`, or name the images with --source.image-column."
        )
    usual = (data.space.codec == PIXELS and config.pixel_scale) or data.space.latent_scale
    space = replace(
        data.space,
        latent_scale=config.latent_scale or usual,
        pure_ground=data.rendering.pure_ground,
        classes=list(data.space.classes) if data.transform.num_classes else [],
    )
    return replace(data, space=space, world=world)


def scaled(size: Size, factor: int) -> Size:
    return as_size(*(side * factor for side in sides(size)))


def demo_scenes(size: Size, condition: Condition, **options: Any) -> Scenes:
    """An image encoder gets them as sharp as prior's demo does, and the crop then shrinks them."""
    return Scenes(max(*sides(size), condition.image_size or 0), **options)


def check_new_data(config: Config, data: TrainingData) -> None:
    """Its captions must be legible, and a typed size must be that of shards or --input-size."""
    if config.data and data.condition.kind == CAPTION and VECTORS not in data.source.fields:
        data.conditioner.check_captions(some_captions(data.source), config.source.max_bad_share)
    if config.image_size is None or not config.is_typed("image_size"):
        return
    size = data.image_size
    if size is None and data.space.codec:
        size = scaled(data.input_size, load_codec(data.space.codec, "cpu").factor)
    if size != config.image_size and not (size is None and config.is_typed("input_size")):
        raise UserError(
            f"--image-size {config.image_size} cannot be obeyed: the shards, --input-size or "
            f"--load-ckpt give latents of size {data.input_size}, which stand for "
            f"{size or 'an unknown number of'} px. Leave it out."
        )


def _from_images(
    source: Source | None, config: Config, world: World, codec: Codec | None, may_reshape: bool
) -> TrainingData:
    look = look_of(source)
    codec = codec or _codec_for(look, config, world)
    size, model = _image_size(look, config, codec, may_reshape), f"the model on {codec.name}"
    channels = look.channels_for(config.channels, codec.image_channels, model)
    look.announce(size, channels)
    if codec.is_own and codec.trained_size not in (None, size):
        say(f"note: {codec.name} was trained at {codec.trained_size} px, and this run uses {size}.")
    conditioner = choose_conditioner(config, source, {}, world)
    condition = conditioner.condition
    source = demo_scenes(size, condition, count=DEMO_SCENES) if source is None else source
    num_classes = classes_for(condition, config, source, len(source.classes), 0, world)
    space = replace(codec.space(), classes=source.classes, channels=channels)
    if any(side % codec.factor for side in sides(size)):
        space = replace(space, image_size=size)
    crop, input_size = CentreCrop(size, channels=channels), _latent_size(size, codec)
    transform = LatentTransform(crop, num_classes, condition=condition)
    data = TrainingData(source, transform, input_size, codec.channels, space, codec, conditioner)
    return replace(data, images=config.data, rendering=look.rendering)


def _codec_for(look: Look, config: Config, world: World) -> Codec:
    name, channels = config.codec, look.channels_for(config.channels)
    area = math.prod(sides(config.image_size or look.size_near(config.usual_size)))
    is_large = area > (config.largest_pixel_size or math.inf) ** 2
    if name is None and is_large and look.is_photographic and channels != 4:
        try:
            return load_codec(SD_VAE, world.device, config.in_channels)
        except UserError as error:
            raise NoUsualCodec(f"{error} Or train without it, with --codec pixels.") from None
    if name is None and config.in_channels == 4 != channels:
        raise UserError("The latents have 4 channels, unlike these pixels. Name their --codec.")
    if codec_name(name or PIXELS) == PIXELS:
        return load_codec(PIXELS, world.device, config.in_channels or channels)
    return load_codec(str(name), world.device, config.in_channels)


def _image_size(look: Look, config: Config, codec: Codec, may_reshape: bool) -> Size:
    size, latents = config.image_size, config.input_size
    multiple = codec.factor * (config.model.patch_size or (4 if codec.name == PIXELS else 2))
    if latents and not (size and _latent_size(size, codec) == latents):
        size = scaled(latents, codec.factor)
    if size is None:
        return look.size_near(config.usual_size, multiple)
    return look.size_like(size, multiple) if may_reshape else size


def _latent_size(size: Size, codec: Codec) -> Size:
    return as_size(*rows_and_columns(sides(size), codec.factor))


def _from_shards(
    source: Source, manifest: Manifest | None, config: Config, world: World, codec: Codec | None
) -> TrainingData:
    shape = usual_shape(source, world)
    recipe = manifest["recipe"] if manifest else {}
    name = config.codec and codec_name(config.codec)
    # The default codec is known well enough to train on its latents without downloading it.
    if codec is None and name and name != recipe.get("codec") and (recipe or name != SD_VAE):
        codec = load_codec(name, world.device, shape.channels if shape.is_pixels else None)
    if codec and recipe.get("fingerprint") not in (None, codec.fingerprint):
        raise UserError(
            f"{source.name} was prepared with the codec {recipe['codec']}, which encodes "
            f"otherwise than {codec.name}. Give that one as --codec, or prepare the data again."
        )
    channels = codec.channels if codec else recipe.get("channels") or (4 if name else None)
    channels = config.in_channels or channels or _likely_channels(shape, source)
    size = config.input_size or shape.size
    if size != shape.size or shape.channels not in (channels, 2 * channels):
        raise UserError(
            f"The latents in {source.name} have shape {shape}, but `in_channels` {channels} and "
            f"`input_size` {size} call for {(channels, *sides(size))}, or moments with "
            f"{2 * channels} channels. Change those settings (in Hydra's tree, "
            "dataset.num_channels and dataset.resolution), the codec or --init-from, or give "
            "other data."
        )

    if codec:
        space = codec.space()
    elif recipe:
        space = LatentSpace(recipe["codec"], recipe["scale"], recipe["shift"])
    elif shape.is_pixels:
        space = Codec().space()
    else:
        space = LatentSpace(SD_VAE if channels == 4 else None, SD_SCALE)
    if recipe:
        space = space.with_statistics_of(recipe)
    classes = manifest["source"]["classes"] if manifest else []
    drawn = recipe.get("image_channels", shape.channels if shape.is_pixels else 3)
    if config.channels not in ("auto", drawn):
        raise UserError(f"{source.name} was prepared with --channels {drawn}. Leave that flag out.")
    space = replace(space, classes=classes, image_size=recipe.get("image_size"), channels=drawn)
    known = recipe.get("num_classes", 0)
    conditioner = choose_conditioner(config, source, recipe, world)
    condition = conditioner.condition
    num_classes = classes_for(condition, config, source, len(classes) if known else 0, known, world)
    transform = LatentTransform(shape, num_classes, condition=condition)
    data = TrainingData(source, transform, size, channels, space, codec, conditioner)
    images = manifest["source"]["name"] if manifest and recipe.get("from_images") else None
    rendering = Rendering.of(recipe.get("rendering", vars(config.source)))
    return replace(data, images=images, rendering=rendering)


def _likely_channels(shape: LatentShape, source: Source) -> int:
    """sd-vae's if that fits. Otherwise pickles are moments, and plain arrays are latents."""
    if shape.channels in (4, 8):
        return 4
    return shape.channels if PLAIN in source.fields or shape.channels % 2 else shape.channels // 2
