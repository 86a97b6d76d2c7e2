"""`prior-prepare`: run the frozen encoders once."""

from dataclasses import replace
from pathlib import Path

from gencore import UserError
from gencore.console import say
from gencore.processes import on_every_rank, open_world
from prior.commands import Prepare
from prior.config import Config
from prior.filters import Filter
from prior.pairs import EncodedPairs, open_pairs
from prior.space import Space


@on_every_rank
def prepare(args: Prepare) -> None:
    preset = Config.from_layers({"preset": args.preset})
    space = Space(
        args.text_encoder or preset.text_encoder,
        args.image_encoder or preset.image_encoder,
        args.image_size or preset.image_size,
        normalize=True,  # a cache holds raw embeddings, whatever this says
    )
    rules = {
        name: rule for name, rule in vars(args.filter).items() if rule != getattr(Filter, name)
    }
    with open_world(args) as world:
        pairs = open_pairs(
            args.data,
            args.source,
            space,
            world,
            keep=replace(preset.filter, **rules),
            preset=args.preset,
        )
        if not isinstance(pairs, EncodedPairs):
            raise UserError(f"{args.data} holds embeddings already. Give it to prior-train --data.")
        pairs.cached(
            Path(args.out).expanduser(),
            batch_size=args.batch_size,
            workers=args.workers,
            crops=args.crops,
            thumbnail_size=args.thumbnail_size,
            seed=args.seed,
        )
    say(f"Train on it with: prior-train --data {args.out}")
