"""`paella-sample`: pictures for prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gencore import UserError
from gencore.console import say
from gencore.editing import Edit
from gencore.files import decode_text
from gencore.outputs import output_kind, save_grid, save_image
from gencore.overwriting import claim_samples, claim_typed
from gencore.processes import open_world
from paella.commands.arguments import Sample
from paella.commands.inpainting import starting_tokens
from paella.pipeline import TrainedPaella, build, read_paella, seeded

_MAX_SIDE = 4096


def sample(args: Sample) -> None:
    prompts, out = _prompts(args), Path(args.out).expanduser()
    each = [prompt for prompt in prompts for _ in range(args.num)]
    kind = output_kind(args.out, len(each))
    edit = Edit.open(args, shown=len(each) if kind == "grid" else 1)
    with open_world(args.machine()) as world:
        saved = read_paella(args.model, args.tokenizer, args.text_encoders, args.ema_width)
        paella = build(saved, args.model, world.device, args.cpu_kernels)
        paella.sampling = replace(paella.sampling, **args.sampling())
        if kind == "folder":
            names = (f"{n:06d}{end}" for n in range(len(each)) for end in (".png", ".txt"))
            claim_samples(
                out, names, args.overwrite, [args.init_image, args.mask, args.prompts_file]
            )
        else:
            claim_typed(out, "picture", args.overwrite, [args.init_image, args.mask])
        images = _draw(paella, each, edit, args)
        if kind == "folder":
            for index, (image, prompt) in enumerate(zip(images, each, strict=True)):
                save_image(image, out / f"{index:06d}.png", prompt or "")
        elif len(each) == 1:
            save_image(next(images), out)
        else:
            save_grid(torch.stack(list(images)), out, [prompt or "" for prompt in prompts])
    say(f"Wrote {out}.")


def _prompts(args: Sample) -> Sequence[str | None]:
    prompts = list(args.prompt)
    if args.prompts_file is not None:
        lines = decode_text(Path(args.prompts_file).expanduser().read_bytes()).splitlines()
        if not any(map(str.strip, lines)):
            raise UserError(f"{args.prompts_file} holds no prompt. Put one on each line.")
        prompts += filter(None, map(str.strip, lines))
    return prompts or [None]


def _draw(
    paella: TrainedPaella, prompts: Sequence[str | None], edit: Edit | None, args: Sample
) -> Iterator[Tensor]:
    size = _size(args)
    grid = size and paella.tokenizer().grid_for(*size)
    if args.offset and not (size and edit):
        raise UserError("--offset needs --init-image, and --size, the canvas on which to place it.")
    start = edit and starting_tokens(paella, edit, args, size)
    generator = seeded(args.seed, paella.device)
    for first in range(0, len(prompts), args.batch_size):
        batch = prompts[first : first + args.batch_size]
        options: dict[str, Any] = {"size": grid} if grid else {}
        if start:
            options = start.options(paella, len(batch), args, generator)
        images = paella.sample(batch, generator=generator, **options).cpu()
        yield from map(start.edit.finish, images) if start else images


def _size(args: Sample) -> tuple[int, int] | None:
    if not args.size:
        return None
    if len(args.size) > 2 or max(args.size) > _MAX_SIDE:
        raise UserError(f"--size takes a side, or a height and a width, of {_MAX_SIDE} at most.")
    return args.size[0], args.size[-1]
