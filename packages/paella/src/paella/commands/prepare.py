"""`paella-prepare`: run the tokenizer and the text encoders once."""

from dataclasses import replace
from pathlib import Path

from gencore import UserError
from gencore.console import say
from gencore.data import Cache, options_to_continue
from gencore.processes import on_every_rank, open_world
from paella.commands.arguments import Prepare
from paella.config import Config
from paella.data.examples import Examples, for_uncaptioned, new_tokenizer, open_captioned
from paella.data.text import TextReader
from paella.pipeline import text_recipe


@on_every_rank
def prepare(args: Prepare) -> None:
    args = replace(args, source=options_to_continue(args.out, args.source))
    names = (*Config.ENCODING, "preset", "data", "source", "seed", "workers")
    given = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    config = Config.create(**given)
    out = Path(args.out).expanduser()
    with open_world(args) as world:
        source = open_captioned(args.data, config.source, config.image_size)
        if isinstance(source, Cache):
            raise UserError(f"{args.data} holds tokens already. Give it to paella-train --data.")
        config = for_uncaptioned(config, source)
        read_text = TextReader(text_recipe(config), world.device)
        examples = Examples(
            source, new_tokenizer(config, source).to(world.device), read_text, config
        )
        examples.cached(
            out, world, batch_size=args.batch_size, crops=args.crops, max_text_gb=args.max_text_gb
        )
        world.on_main(lambda: examples.save_tokenizer(out))
    say(f"Train on it with: paella-train --data {args.out}")
