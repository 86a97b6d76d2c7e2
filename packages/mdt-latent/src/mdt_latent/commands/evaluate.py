"""`mdt-latent-eval`: the evaluation of the training loop, on its own."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gencore import UserError
from gencore.data import DataOptions
from gencore.pictures import save_picture
from gencore.processes import on_every_rank, open_world
from gencore.runs import recorded_options
from mdt_latent.commands.arguments import Evaluate
from mdt_latent.config import EvalConfig
from mdt_latent.pipeline import ImageGenerator, build, read
from mdt_latent.scores.evaluator import Evaluator, open_reference, scale_name


@on_every_rank
def evaluate(args: Evaluate) -> dict[str, Any]:
    saved = read(args.model, **args.choices())
    out = Path(args.out).expanduser() if args.out else None
    is_demo = saved.config.get("data", "") is None
    with open_world(args) as world:
        world.on_main(lambda: _require_unused(out))
        model = build(saved, args.model, world.device)
        options = _options(model.options, args)
        scales = options.scales() if model.num_classes or args.guidance else [1.0]
        data, source = args.data or options.reference or saved.description["images"], args.source
        if source == DataOptions() and data is not None and data == saved.config.get("data"):
            source = replace(recorded_options(saved, source), max_samples=None)
        codec = model.codec()
        size = model.input_size * codec.factor
        reference = open_reference(data, source, is_demo=is_demo, image_size=size, flag="--data")
        generator = ImageGenerator(model.space, codec, options, world)
        evaluator = Evaluator(generator, model, reference, oracle=is_demo, probe=args.probe)

        scores: dict[str, Any] = {}
        for scale in scales:
            found, picture = evaluator.score(model, scale, out and out / scale_name(scale))
            scores |= found
            if out and world.is_main:
                save_picture(picture, out / f"{scale_name(scale)}.png")
    about: dict[str, Any] = {"model": args.model, "reference": data or "demo"}
    about |= {"sampler": options.sampler, "num_steps": options.num_steps}
    return scores | about | {"precision": world.precision} | saved.about()


def _options(recorded: EvalConfig, args: Evaluate) -> EvalConfig:
    if args.seed is not None and args.seeds:
        raise UserError("--seed and --seeds both choose the seeds. Give one of them.")
    if args.features not in (None, recorded.features):
        recorded = replace(recorded, feature_size=None)
    last = (args.seed or 0) + (args.num or recorded.num_samples) - 1
    same = ("class_idx", "reference_count", "features", "feature_size")
    return args.options(recorded).changed(
        cfg_scales=args.guidance or None,
        num_samples=args.num,
        seeds=args.seeds if args.seed is None else f"{args.seed}-{last}",
        **{key: getattr(args, key) for key in same},
    )


def _require_unused(out: Path | None) -> None:
    if out and out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"--out {out} is in use. Give a new folder, so that no old image is in it.")
