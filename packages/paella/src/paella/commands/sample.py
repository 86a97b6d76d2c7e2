"""`paella-sample`: pictures for prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gencore import UserError
from gencore.console import say
from gencore.files import decode_text
from gencore.outputs import output_kind, save_grid, save_image
from gencore.overwriting import claim_samples, claim_typed
from gencore.processes import open_world
from paella.commands.arguments import Sample
from paella.commands.inpainting import starting_tokens
from paella.method.objective import add_noise
from paella.pipeline import TrainedPaella, build, read_paella, seeded

_MAX_SIDE = 4096


def sample(args: Sample) -> None:
    prompts, out = _prompts(args), Path(args.out).expanduser()
    each = [prompt for prompt in prompts for _ in range(args.num)]
    kind = output_kind(args.out, len(each))
    with open_world(args.machine()) as world:
        saved = read_paella(args.model, args.tokenizer, args.text_encoders, args.ema_width)
        paella = build(saved, args.model, world.device, args.cpu_kernels)
        paella.sampling = replace(paella.sampling, **args.sampling())
        if kind == "folder":
            names = (f"{n:06d}{end}" for n in range(len(each)) for end in (".png", ".txt"))
            claim_samples(out, names, args.overwrite, [args.image, args.mask, args.prompts_file])
        else:
            claim_typed(out, "picture", args.overwrite, [args.image, args.mask])
        images = _draw(paella, each, args)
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


def _draw(paella: TrainedPaella, prompts: Sequence[str | None], args: Sample) -> Iterator[Tensor]:
    size = _size(args)
    grid = size and paella.tokenizer().grid_for(*size)
    if args.image is None and (args.mask or args.offset):
        raise UserError("--mask and --offset need --image, the picture to change.")
    if args.offset and not size:
        raise UserError("--offset needs --size, the canvas on which to place --image.")
    tokens, mask = starting_tokens(paella, args, size) if args.image else (None, None)
    if args.strength is not None and (tokens is None or mask is not None):
        raise UserError("--strength needs --image alone, without --mask or a larger --size.")
    generator = seeded(args.seed, paella.device)
    for start in range(0, len(prompts), args.batch_size):
        batch = prompts[start : start + args.batch_size]
        options: dict[str, Any] = {"size": grid} if grid else {}
        if tokens is not None:
            options = {"tokens": tokens.expand(len(batch), -1, -1), "mask": mask}
            if mask is None:
                options = _redrawing(paella, options["tokens"], args, generator)
        yield from paella.sample(batch, generator=generator, **options).cpu()


def _redrawing(
    paella: TrainedPaella, tokens: Tensor, args: Sample, generator: torch.Generator
) -> dict[str, Any]:
    """Join the sampler part of the way, with tokens as noisy as they would be there."""
    steps = paella.sampling.steps
    first = round(steps * (1 - (2 / 3 if args.strength is None else args.strength)))
    r = torch.full((len(tokens),), first / steps, device=tokens.device)
    drawing: dict[str, Any] = {"generator": generator, "device": generator.device}
    uniform = torch.rand(tokens.shape, **drawing).to(tokens.device)
    noise = torch.randint(paella.num_labels, tokens.shape, **drawing).to(tokens.device)
    noised = add_noise(tokens, r, uniform, noise).tokens
    return {"tokens": noised, "start_step": first, "renoise_mode": args.renoise_mode or "prev"}


def _size(args: Sample) -> tuple[int, int] | None:
    if not args.size:
        return None
    if len(args.size) > 2 or max(args.size) > _MAX_SIDE:
        raise UserError(f"--size takes a side, or a height and a width, of {_MAX_SIDE} at most.")
    return args.size[0], args.size[-1]
