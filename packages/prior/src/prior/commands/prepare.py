"""`prior-prepare`: run the frozen encoders once."""

from dataclasses import replace
from pathlib import Path

from gencore import UserError
from gencore.console import say
from gencore.data import options_to_continue
from gencore.processes import on_every_rank, open_world
from prior.commands.arguments import Prepare
from prior.config import Config
from prior.data.embedding_space import EmbeddingSpace
from prior.data.pairs import EncodedPairs, open_pairs


@on_every_rank
def prepare(args: Prepare) -> None:
    args = replace(args, source=options_to_continue(args.out, args.source))
    preset = Config.from_layers({"preset": args.preset})
    space = EmbeddingSpace(
        args.text_encoder or preset.text_encoder,
        args.image_encoder or preset.image_encoder,
        args.image_size or preset.image_size,
        normalize=True,  # a cache holds raw embeddings, whatever this says
    )
    with open_world(args) as world:
        pairs = open_pairs(
            args.data, args.source, space, world, keep=args.filter, preset=args.preset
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
