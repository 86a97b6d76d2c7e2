"""`mdt-latent-eval`: the evaluation of the training loop, on its own."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gencore import UserError
from gencore.data import DataOptions, Source, open_source
from gencore.demo import Scenes
from gencore.evaluation import CopySearch
from gencore.pictures import save_picture
from gencore.processes import World, on_every_rank, open_world
from gencore.runs import SavedModel, copy_scores, record_evaluation, recorded_options
from mdt_latent.commands.arguments import Evaluate
from mdt_latent.config import EvalConfig
from mdt_latent.data.open import DEMO_SCENES
from mdt_latent.data.transforms import CentreCrop
from mdt_latent.pipeline import build, read
from mdt_latent.scores.evaluator import Evaluator, open_reference, scale_name
from mdt_latent.scores.generator import ImageGenerator
from mdt_latent.scores.prompts import demo_prompts, read_prompts

# These settings of an evaluation make its scores no less comparable.
_INCIDENTAL = ("every", "seeds", "batch_size", "feature_batch_size", "save_images", "subdirs")


@on_every_rank
def evaluate(args: Evaluate) -> dict[str, Any]:
    saved = read(args.model, **args.choices())
    out = Path(args.out).expanduser() if args.out else None
    is_demo = saved.config.get("data", "") is None
    with open_world(args) as world:
        world.on_main(lambda: _require_unused(out))
        model = build(saved, args.model, world.device)
        options = _options(model.options, args)
        scales = (
            options.scales()
            if model.num_classes or model.condition_width or args.guidance
            else [1.0]
        )
        data, source = args.data or options.reference or saved.description["images"], args.source
        if source == DataOptions() and data is not None and data == saved.config.get("data"):
            source = replace(recorded_options(saved, source), max_samples=None)
        codec = model.codec()
        size = model.input_size * codec.factor
        reference = open_reference(data, source, is_demo=is_demo, image_size=size, flag="--data")
        generator = ImageGenerator(model.space, codec, options, world)
        prompts = unseen = None
        if model.condition_width and is_demo and args.data is None:
            prompts, unseen = demo_prompts(model.conditioner(), options.num_samples)
        elif model.condition_width:
            held_out = _source_of_prompts(
                saved, data if isinstance(reference, Source) else None, source
            )
            prompts = read_prompts(held_out, model.conditioner(), options.num_samples)
        judges: dict[str, Any] = {
            "oracle": is_demo and (not prompts or bool(unseen)),
            "probe": args.probe,
        }
        evaluator = Evaluator(generator, model, reference, prompts=prompts, unseen=unseen, **judges)

        scores: dict[str, Any] = {}
        for scale in scales:
            search = CopySearch(world)  # the last scale's counts, which sampling uses
            found, picture = evaluator.score(model, scale, out and out / scale_name(scale), search)
            scores |= found
            if out and world.is_main:
                save_picture(picture, out / f"{scale_name(scale)}.png")
        if args.copies:
            scores |= _copy_scores(search, saved, args.model, size, world)
    how: dict[str, Any] = {"reference": data or "demo", "precision": world.precision}
    how = {k: v for k, v in vars(options).items() if k not in _INCIDENTAL} | how
    return record_evaluation(args.model, saved, scores, how)


def _source_of_prompts(saved: SavedModel, real: str | None, options: DataOptions) -> Source:
    """The held-out split of the real images or, without any, of the model's own data."""
    data = real or saved.description["images"] or saved.config.get("data")
    if data is None:
        raise UserError("This model needs images or captions to draw for. Name them with --data.")
    return open_source(data, options, need=(), split="held_out")


def _copy_scores(
    search: CopySearch, saved: SavedModel, model: str, size: int, world: World
) -> dict[str, float]:
    def open_images(data: str | None, options: DataOptions, held_out: bool) -> Source:
        split: Any = "held_out" if held_out else "train"
        if data is None:
            return Scenes(size, count=DEMO_SCENES, split=split)
        return open_source(data, options, split=split)

    images = saved.description["images"]
    if saved.config and images and "://" not in images:  # the data itself may be their latents
        saved = replace(saved, config=saved.config | {"data": images})
    return copy_scores(search, saved, model, open_images, CentreCrop(size), world)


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
