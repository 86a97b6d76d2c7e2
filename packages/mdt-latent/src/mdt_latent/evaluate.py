"""`mdt-latent-eval`: the evaluation of the training loop, on its own."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gencore import UserError
from gencore.data import DataOptions
from gencore.pictures import save_picture
from gencore.processes import on_every_rank, open_world
from gencore.settings.schema import updated
from mdt_latent.commands import Evaluate
from mdt_latent.eval_config import EvalConfig
from mdt_latent.generating import Generator
from mdt_latent.scores import Evaluator, open_reference, scale_name
from mdt_latent.trained import build, read


@on_every_rank
def evaluate(args: Evaluate) -> dict[str, Any]:
    saved = read(args.model, **args.choices())
    out = Path(args.out).expanduser() if args.out else None
    is_demo = saved.config.get("data", "") is None
    with open_world(args) as world:
        world.on_main(lambda: _require_unused(out))
        model = build(saved, args.model, world.device)
        options = _options(model.options, args)
        scales = options.scales() if model.num_classes else [1.0]
        data, source = args.data or options.reference or saved.description["images"], args.source
        if source == DataOptions() and data is not None and data == saved.config.get("data"):
            source = replace(updated(source, saved.config["source"]), max_samples=None)
        codec = model.codec()
        size = model.input_size * codec.factor
        reference = open_reference(data, source, is_demo=is_demo, image_size=size, flag="--data")
        generator = Generator(model.space, codec, options, world)
        evaluator = Evaluator(generator, model, reference, oracle=is_demo, probe=args.probe)

        scores: dict[str, Any] = {}
        for scale in scales:
            found, picture = evaluator.score(model, scale, out and out / scale_name(scale))
            scores |= found
            if out and world.is_main:
                save_picture(picture, out / f"{scale_name(scale)}.png")
    about = {"reference": data or "demo", "num_steps": options.num_steps, **saved.about()}
    return scores | about


def _options(recorded: EvalConfig, args: Evaluate) -> EvalConfig:
    given = {key: getattr(args, key, None) for key in vars(recorded)}
    if args.features not in (None, recorded.features):
        recorded = replace(recorded, feature_size=None)
    return updated(recorded, {k: v for k, v in given.items() if v not in (None, ())})


def _require_unused(out: Path | None) -> None:
    if out and out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"--out {out} is in use. Give a new folder, so that no old image is in it.")
