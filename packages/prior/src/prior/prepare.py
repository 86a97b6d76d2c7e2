"""`prior-prepare`: run the frozen encoders once."""

from pathlib import Path

from gencore import UserError
from gencore.commands import preparing
from gencore.console import say
from gencore.processes import on_every_rank
from prior.config import Config
from prior.data.embedding_space import EmbeddingSpace
from prior.data.pairs import EncodedPairs, open_pairs
from prior.flags import Prepare


@on_every_rank
def prepare(args: Prepare) -> None:
    preset = Config.from_layers({"preset": args.preset})
    space = EmbeddingSpace(
        args.text_encoder or preset.text_encoder,
        args.image_encoder or preset.image_encoder,
        args.image_size or preset.image_size,
        normalize=True,  # a cache holds raw embeddings, whatever this says
    )
    with preparing(args) as (args, world):
        pairs = open_pairs(
            args.data,
            args.source,
            space,
            world,
            keep=args.filter,
            demo_encoders=preset.demo_encoders,
        )
        if not isinstance(pairs, EncodedPairs):
            raise UserError(f"{args.data} holds embeddings already. Give it to prior-train --data.")
        encoding = args.given("batch_size", "workers", "crops", "thumbnail_size", "seed")
        pairs.cached(Path(args.out).expanduser(), **encoding)
    say(f"Train on it with: prior-train --data {args.out}")
