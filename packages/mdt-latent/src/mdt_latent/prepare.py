"""`mdt-latent-prepare`: run the codec and any encoder of the condition once."""

import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from gencore.commands import preparing
from gencore.console import say
from gencore.data import IndexedSource, Subset, write_parts
from gencore.processes import on_every_rank
from mdt_latent.config import Config
from mdt_latent.data.encode_once import encoding
from mdt_latent.data.latent_shards import MANIFEST, layout
from mdt_latent.data.latent_space import STATISTICS
from mdt_latent.data.open import check_image_size, open_data
from mdt_latent.flags import Prepare


@on_every_rank
def prepare(args: Prepare) -> None:
    with preparing(args, MANIFEST) as (args, world):
        encoders = ("codec", "condition", "text_encoder", "image_encoder", "image_encoder_size")
        settings = args.given("preset", "data", "image_size", *encoders)
        config = Config.from_layers(settings | {"num_classes": args.num_classes})
        config = replace(config, source=args.source)
        data = open_data(config, world)
        check_image_size(config, data)
        recipe: dict[str, Any] = {
            "package": Config.PACKAGE,
            "codec": data.space.codec,
            "fingerprint": data.codec and data.codec.fingerprint,
            "scale": data.codec.space().latent_scale if data.codec else data.space.latent_scale,
            "shift": data.space.latent_shift,
            "channels": data.in_channels,
            "side": data.input_size,
            "num_classes": data.transform.num_classes,
            "from_images": data.images == config.data,
        }
        recipe |= {key: list(values) for key in STATISTICS if (values := getattr(data.space, key))}
        if data.conditioner.condition.encoder:
            recipe["condition"] = asdict(data.conditioner.condition)
        transform, encode = encoding(data)
        # Large sets of shards are read in order, and folders are sorted by class. So mix them.
        if isinstance(source := data.source, IndexedSource):
            source = Subset(source, np.random.RandomState(0).permutation(len(source)))
        write_parts(
            Path(args.out).expanduser(),
            source,
            transform,
            layout(encode),
            world,
            recipe=recipe,
            batch_size=args.batch_size,
            workers=args.workers,
        )
    say(f"Train on it with: mdt-latent-train --data {shlex.quote(args.out)}")
