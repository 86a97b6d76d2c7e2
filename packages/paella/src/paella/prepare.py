"""`paella-prepare`: run the tokenizer and the text encoders once."""

from dataclasses import replace
from pathlib import Path

from gencore import UserError
from gencore.commands import preparing
from gencore.console import say
from gencore.data import Cache
from gencore.processes import on_every_rank
from paella.config import Config
from paella.data.examples import Examples, for_uncaptioned, new_tokenizer, open_captioned
from paella.data.text import TextReader
from paella.flags import Prepare
from paella.pipeline import text_recipe


@on_every_rank
def prepare(args: Prepare) -> None:
    out = Path(args.out).expanduser()
    with preparing(args) as (args, world):
        names = (*Config.ENCODING, "preset", "data", "seed", "workers")
        config = replace(Config.create(**args.given(*names)), source=args.source).resolved()
        source = open_captioned(args.data, config.source, config.image_size)
        if isinstance(source, Cache):
            raise UserError(f"{args.data} holds tokens already. Give it to paella-train --data.")
        config = for_uncaptioned(config, source)
        read_text = TextReader(text_recipe(config), world.device)
        tokenizer = new_tokenizer(config, source).to(world.device)
        examples = Examples(source, tokenizer, read_text, config)
        examples.cached(out, world, **args.given("batch_size", "crops", "max_text_gb"))
        world.on_main(lambda: examples.save_tokenizer(out))
    say(f"Train on it with: paella-train --data {args.out}")
