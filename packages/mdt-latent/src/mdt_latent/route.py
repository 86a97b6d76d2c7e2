"""What a time budget buys on this machine: the pictures' size, latents or pixels, and how many."""

import math
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from gencore.console import muted, say
from gencore.data import IndexedSource, Subset, fair_order, scan
from gencore.processes import World, convolution_flops, cpu_gains_by_bf16, lap_times
from gencore.runs import Run, held_out_count
from gencore.settings import sides
from mdt_latent.config import MOST_SHOWN, Config
from mdt_latent.data.codecs import PIXELS
from mdt_latent.data.open import TrainingData
from mdt_latent.data.views import MOST_VIEWS, view

# Each side with the operations that it needs: six minutes of a core, half a day of two, and an hour
# of an H100. A step costs at least as much as the area, and a larger picture needs more steps.
_SIDES = {64: 0.0, 128: 3e13, 256: 7e15, 512: 2e18}
# sd-vae must encode about 300 pictures in half of the time, or pixels give the better model.
_FLOPS_FOR_A_PIXEL = 3e13 / 128**2
_ENCODING_SHARE, _FEWEST_BATCHES, _AT_ONCE = 0.5, 3, 32
_PREVIEW_SHARE = 0.012
_VIEWS_SHARE, _FEW_PICTURES = 0.25, 1000  # a larger set overfits less, so its share is smaller
_MOST_LATENTS = 16_000  # so many of 256 px can be served from the device


def choose_size_and_codec(run: Run[Config]) -> None:
    """Bounds for both, within which the look at the data then decides."""

    def settings() -> dict[str, Any]:
        config, world = run.config, run.world
        work = convolution_flops(world.device, _codec_type(config, world))
        work *= config.budget_seconds() * world.size
        side = max(side for side, least in _SIDES.items() if work >= least)
        area = math.prod(sides(config.image_size or side))
        pays = work >= _FLOPS_FOR_A_PIXEL * area
        return {"usual_size": side} | ({} if pays else {"largest_pixel_size": None})

    if run.config.time_budget and run.config.choose_size and not run.config.init_from:
        run.choose(settings)


def patch_and_coarsening(config: Config, data: TrainingData) -> tuple[int, int]:
    """Those that give about `most_tokens`, where the settings leave them free."""
    model = config.model
    if model.patch_size:
        return model.patch_size, model.coarsening or 1
    stride = max(math.sqrt(math.prod(sides(data.input_size)) / config.most_tokens), 2)
    # A patch with more values than the network can carry leaves noise in the samples.
    widest = max(math.isqrt(int(0.7 * model.hidden_size / data.in_channels)), 1)
    may_blend = data.space.codec == PIXELS and not data.rendering.pixel_art
    is_free = may_blend and model.architecture == "conv_dit"
    coarsening = model.coarsening or (max(round(stride / widest), 1) if is_free else 1)
    return min(max(round(stride / coarsening), 1), widest), coarsening


def _codec_type(config: Config, world: World) -> torch.dtype | None:
    takes_bf16 = world.kind == "cpu" and config.precision == "auto" and cpu_gains_by_bf16()
    return torch.bfloat16 if takes_bf16 else world.autocast_dtype


def plan_encoding(run: Run[Config], data: TrainingData, may_vary: bool) -> float | None:
    """Choose how many pictures to encode and to preview. Returns the seconds of that encoding."""
    config, codec, world = run.config, data.codec, run.world
    if not (codec and data.remembered and run.is_new and (config.time_budget or config.dry_run)):
        return None
    each = world.on_main(lambda: _seconds_for_a_picture(data))
    decoding, each = each * codec.decode_flops / codec.encode_flops, each / world.size
    total = data.source.unit_count()
    count = min(config.max_pictures or total, total)
    is_free = config.time_budget is not None and config.max_pictures is None
    if is_free and (affordable := _ENCODING_SHARE * run.seconds_left() / each) < 0.85 * total:
        count = min(max(int(affordable) // _AT_ONCE, _FEWEST_BATCHES) * _AT_ONCE, total)
    looked_at, known = world.on_main(lambda: _encoded_already(data))
    if is_free and count < total and looked_at >= 0.75 * count:  # training has more use for time
        count = min(looked_at, total)
    new = count - round(known * min(count / max(looked_at, 1), 1))
    views = had = 1
    if may_vary and data.has_pixels:
        had = world.on_main(lambda: _views_encoded(data)) if known else 1
        views = _choose_views(run, count, each, at_least=1 if new else had)
    further = (views - 1) * count - (min(views, had) - 1) * (count - new)
    seconds = (new + further) * each
    if config.time_budget:
        run.require_time(1.3 * seconds, f"encoding {new + further:,} pictures and some training")
        shown = max(int(_PREVIEW_SHARE * config.budget_seconds() / decoding), 1)
        settings = {"max_pictures": count, "val_samples": held_out_count(count)}
        run.follow((settings if count < total else {}) | {"preview_count": min(shown, MOST_SHOWN)})
    line = f"{codec.name} encodes {new:,} new pictures in about {new * each / 60:.1f} min."
    if count < total:
        line += f" The run takes {count:,} of {total:,}, from every class."
    if count < total and is_free:
        line += f" A budget of {math.ceil(total * each / _ENCODING_SHARE / 60)}m would take all."
    if views > 1:
        minutes = further * each / 60
        line += f" Taking {views} views of each, against overfitting, adds {minutes:.1f} min."
    say(line)
    return seconds


def _choose_views(run: Run[Config], count: int, each: float, at_least: int = 1) -> int:
    """Pictures that are all encoded in so little of the time would get hundreds of epochs."""
    config = run.config
    if config.time_budget and config.latent_views is None and config.augment_latents is not False:
        share = _VIEWS_SHARE * min(_FEW_PICTURES / count, 1)
        affordable = max(1 + int(share * run.seconds_left() / (count * each)), at_least)
        if (views := min(affordable, MOST_VIEWS, _MOST_LATENTS // count)) > 1:
            run.follow({"latent_views": views})
    return run.config.latent_views or 1


@muted()
def _encoded_already(data: TrainingData) -> tuple[int, int]:
    """How far into the order of choice most pictures are in the cache, and how many of those."""
    total, looked_at, known = data.source.unit_count(), 0, 0
    for images in _in_order(data):
        if 2 * (found := _known(data, images)) < len(images):
            return looked_at, known
        looked_at, known = looked_at + len(images), known + found
    return total, known + total - looked_at


@muted()
def _views_encoded(data: TrainingData) -> int:
    """How many views of the first pictures are in the cache, counting the plain one."""
    images = next(_in_order(data))
    lacking = (n for n in range(1, MOST_VIEWS) if 2 * _known(data, view(images, n)) < len(images))
    return next(lacking, MOST_VIEWS)


def _in_order(data: TrainingData) -> Iterator[torch.Tensor]:
    assert isinstance(data.source, IndexedSource)
    in_order = Subset(data.source, fair_order(data.source))
    return (batch["image"] for batch in scan(in_order, data.transform, batch_size=_AT_ONCE))


def _known(data: TrainingData, images: torch.Tensor) -> int:
    assert data.codec and data.remembered
    return sum(data.remembered.knows(data.codec.prepared(images)))


def _seconds_for_a_picture(data: TrainingData) -> float:
    assert data.codec and data.remembered and data.image_size
    count = 1 if data.world.kind == "cpu" else _AT_ONCE
    shape = count, 3, *sides(data.image_size)
    images = data.codec.prepared(torch.zeros(shape, dtype=torch.uint8, device=data.world.device))
    return statistics.fmean(lap_times(partial(data.remembered.encode, images), 1)) / count
