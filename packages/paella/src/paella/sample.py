"""`paella-sample`: pictures for prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from torch import Tensor

from gencore import UserError
from gencore.commands import Output, opened
from gencore.files import decode_text
from gencore.runs import in_batches
from paella.flags import Sample
from paella.pipeline import load, seeded


def sample(args: Sample) -> None:
    prompts = _prompts(args)
    num, seeds = args.choose_seeds(len(prompts), 1)
    output = Output(args, len(seeds), [args.prompts_file])
    each = [prompt for prompt in prompts for _ in range(num)]
    if len(args.size) > 2:
        raise UserError("--size takes a side, or a height and a width.")
    if len(each) != len(seeds) and not args.frames:
        raise UserError(f"--seeds must list as many seeds for each of {len(prompts)} prompts.")
    is_alone = bool(args.seeds or args.frames)
    with opened(args, load) as (paella, world):
        options = args.sampling() | args.given("batch_size", "offset", "frames")
        options |= {"size": (args.size[0], args.size[-1])} if args.size else {}
        generator = seeded(args.seed, paella.device)

        def batches() -> Iterator[Tensor]:
            if is_alone:
                yield paella.generate(each, seed=seeds, init_image=output.edit, **options)
            for some in () if is_alone else in_batches(each, args.batch_size):
                yield paella.generate(some, seed=generator, init_image=output.edit, **options)

        rows = (
            {"file_name": f"{n:06d}.png", "seed": seeds[n % len(seeds)] if is_alone else args.seed}
            | {"prompt": each[n % len(each)] or ""}
            for n in range(max(len(each), len(seeds)))
        )
        names, settings = [prompt or "" for prompt in prompts], asdict(paella.sampling) | options
        output.write(
            batches(), rows, world, settings=settings, labels=names, framed=False, text_files=True
        )


def _prompts(args: Sample) -> Sequence[str | None]:
    prompts = list(args.prompt)
    if args.prompts_file is not None:
        lines = decode_text(Path(args.prompts_file).expanduser().read_bytes()).splitlines()
        if not any(map(str.strip, lines)):
            raise UserError(f"{args.prompts_file} holds no prompt. Put one on each line.")
        prompts += filter(None, map(str.strip, lines))
    return prompts or [None]
