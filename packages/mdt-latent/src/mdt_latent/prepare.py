"""`mdt-latent-prepare`: run the codec and any encoder of the condition once."""

import shlex
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from gencore.commands import preparing
from gencore.console import say
from gencore.data import IndexedSource, Sample, write_parts
from gencore.processes import on_every_rank
from gencore.settings import to_plain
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
        settings |= {"source": to_plain(args.source), "num_classes": args.num_classes}
        config = Config.from_layers(settings)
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
        write_parts(
            Path(args.out).expanduser(),
            Shuffled(data.source) if isinstance(data.source, IndexedSource) else data.source,
            transform,
            layout(encode),
            world,
            recipe=recipe,
            batch_size=args.batch_size,
            workers=args.workers,
        )
    say(f"Train on it with: mdt-latent-train --data {shlex.quote(args.out)}")


class Shuffled(IndexedSource):
    """Large sets of shards are read in order, and folders are sorted by class. So mix them."""

    def __init__(self, source: IndexedSource) -> None:
        self._source, self._order = source, np.random.RandomState(0).permutation(len(source))
        self.name, self.kind, self.fingerprint = source.name, source.kind, source.fingerprint
        self.classes, self.split = source.classes, source.split
        self.inventory = source.inventory

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Sample:
        return self._source[int(self._order[index])]

    def files(self, indices: Iterable[int] | None = None) -> Iterable[Path]:
        return self._source.files(None if indices is None else self._order[list(indices)])

    def key(self, index: int) -> str:
        return self._source.key(int(self._order[index]))
