"""`paella-sample`: pictures for prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from gencore import UserError
from gencore.commands import Output, opened
from gencore.files import decode_text
from gencore.runs import in_batches
from paella.flags import Sample
from paella.inpainting import starting_tokens
from paella.pipeline import load, seeded

_MAX_SIDE = 4096


def sample(args: Sample) -> None:
    prompts = _prompts(args)
    output = Output(args, len(prompts) * args.num, [args.prompts_file])
    each = [prompt for prompt in prompts for _ in range(args.num)]
    if len(args.size) > 2 or max(args.size, default=0) > _MAX_SIDE:
        raise UserError(f"--size takes a side, or a height and a width, of {_MAX_SIDE} at most.")
    size = (args.size[0], args.size[-1]) if args.size else None
    if args.offset and not (size and output.edit):
        raise UserError("--offset needs --init-image, and --size, the canvas on which to place it.")
    with opened(args, load) as (paella, world):
        paella.sampling = replace(paella.sampling, **args.sampling())
        grid = {"size": paella.tokenizer().grid_for(*size)} if size else {}
        start = output.edit and starting_tokens(paella, output.edit, args, size)
        output.edit, generator = start.edit if start else None, seeded(args.seed, paella.device)

        def batches() -> Iterator[Tensor]:
            for some in in_batches(each, args.batch_size):
                options = start.options(paella, len(some), args, generator) if start else grid
                yield paella.generate(some, seed=generator, batch_size=len(some), **options)

        stems = (f"{number:06d}" for number in range(len(each)))
        labels, captions = ([prompt or "" for prompt in some] for some in (prompts, each))
        output.write(batches(), stems, world, labels=labels, captions=captions, framed=False)


def _prompts(args: Sample) -> Sequence[str | None]:
    prompts = list(args.prompt)
    if args.prompts_file is not None:
        lines = decode_text(Path(args.prompts_file).expanduser().read_bytes()).splitlines()
        if not any(map(str.strip, lines)):
            raise UserError(f"{args.prompts_file} holds no prompt. Put one on each line.")
        prompts += filter(None, map(str.strip, lines))
    return prompts or [None]
