"""The prior's step, its step from cached embeddings, and its sampler, against the original's."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import prior_baseline as baseline
import torch
from torch import Tensor

from gencore.training import EMA, Updater, distribute, fast_optimizer
from gencore_benchmarking import Bench, Case, Scale, Step
from prior.data.embedding_space import EmbeddingSpace
from prior.method.model import PriorModel
from prior.method.objective import prior_loss
from prior.method.sampler import sample_embeddings

Pair = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Size:
    """The original's widths and depths, each divided: the prior's and the encoders' alike."""

    narrower: int
    shallower: int
    batch: int

    @property
    def prior(self) -> dict[str, int]:
        widths = {"image_dim": 1024, "hidden_dim": 1280, "time_dim": 64}
        sizes = {name: max(width // self.narrower, 4) for name, width in widths.items()}
        return {**sizes, "num_blocks": 48 // self.shallower}

    def __str__(self) -> str:
        return "width {hidden_dim} × {num_blocks} blocks".format(**self.prior) + (
            f", batch {self.batch}"
        )


# For the step, the cached step and the sampler. Training on a GPU has half the blocks, because
# three sides with all 48 and their optimizers would not fit on it together.
SIZES = {
    "tiny": (Size(16, 16, 4), Size(16, 16, 2), Size(16, 48, 2)),
    "cpu": (Size(4, 1, 128), Size(4, 8, 64), Size(4, 4, 16)),
    "gpu": (Size(1, 2, 512), Size(1, 2, 512), Size(1, 1, 16)),
}


def cases(scale: Scale) -> Iterator[Case]:
    step, cached, sampling = SIZES[scale]
    yield Case(
        name="step",
        about=str(step),
        samples=step.batch,
        ours=partial(our_step, step, fixed_rows),
        baselines={"original": partial(original_step, step)},
        targets={"original": 1.2},
        compiles=True,
    )
    # Reading a cache takes tqdm. Where that is missing, so is open_clip, and there is no ratio.
    rows = cached_rows if find_spec("tqdm") else fixed_rows
    yield Case(
        name="cached",
        about=f"{cached}; ViT-H-14 at 224 px, shrunk alike",
        samples=cached.batch,
        ours=partial(our_step, cached, rows),
        baselines={"original": partial(original_step_with_clip, cached)},
        targets={"original": 20},
        compiles=True,
    )
    yield Case(
        name="sampler",
        about=f"{sampling}, 60 DDPM steps with guidance",
        samples=sampling.batch,
        ours=partial(sampler, sampling, PriorModel, sample_embeddings),
        baselines={"original": partial(sampler, sampling, baseline.Prior, baseline.sample)},
        targets={"original": 1.2},
    )


def fixed_rows(size: Size, bench: Bench) -> Callable[[], Pair]:
    seeded = torch.Generator().manual_seed(0)
    rows = torch.randn(2, size.batch, size.prior["image_dim"], generator=seeded)
    image, text = rows.to(bench.world.device)
    return lambda: (image, text)


def cached_rows(size: Size, bench: Bench) -> Callable[[], Pair]:
    """Random embeddings in a real cache, read through the loader that training uses."""
    from gencore.data import Batches, ImageTransform, write_cache
    from gencore.demo import Scenes
    from prior.data.pairs import Pairs

    def encode(batch: dict[str, Any]) -> dict[str, Any]:
        image, text = torch.randn(2, len(batch["key"]), size.prior["image_dim"]).half()
        return {"image": image, "text": text[:, None], "captions": batch["caption"]}

    cache = write_cache(
        Path(tempfile.mkdtemp(dir=bench.folder), "cache"),
        Scenes(count=8 * size.batch),
        ImageTransform(32, captions=True),
        encode,
        bench.world,
        recipe={},
        batch_size=size.batch,
    )
    pairs = Pairs(cache, EmbeddingSpace())
    transform = pairs.training_transform()
    batches = Batches(cache, transform, bench.world, global_batch_size=size.batch, seed=0)
    return lambda: pairs.embed(next(batches)[0])


def our_step(size: Size, rows: Callable[[Size, Bench], Callable[[], Pair]], bench: Bench) -> Step:
    world, next_rows = bench.world, rows(size, bench)
    with world.device:
        model = PriorModel(**size.prior)
    ema = EMA(model, 0.999)
    net = distribute(model, world, bench.config, blocks=model.blocks)
    optimizer = fast_optimizer(torch.optim.AdamW, model.parameters(), world)
    updater = Updater(net, optimizer, world, max_grad_norm=5.0)

    def step() -> None:
        image, text = map(EmbeddingSpace().to_model, next_rows())
        t = 1 - torch.rand(len(image), device=world.device)
        drop_text = torch.rand(len(image), device=world.device) < 0.1
        with world.autocast():
            loss = prior_loss(net, image, text, t, torch.randn_like(image), drop_text).loss
        updater.backward(loss)
        if updater.step(lr=3e-4):
            ema.update()

    return step


def original_step(size: Size, bench: Bench) -> Step:
    return partial(_original_trainer(size, bench), *fixed_rows(size, bench)())


def original_step_with_clip(size: Size, bench: Bench) -> Step:
    """The images are decoded already, as if the loader's workers always kept up."""
    import open_clip

    config = open_clip.get_model_config("ViT-H-14")
    config["embed_dim"] //= size.narrower
    config["text_cfg"]["heads"] //= size.narrower
    for tower in (config["vision_cfg"], config["text_cfg"]):
        tower["width"] //= size.narrower
        tower["layers"] //= size.shallower
    world, train = bench.world, _original_trainer(size, bench)
    with world.device:
        clip = open_clip.CLIP(**config).eval().requires_grad_(False)
    tokenize = open_clip.get_tokenizer("ViT-H-14")
    images = torch.randn(size.batch, 3, 224, 224, pin_memory=world.kind == "cuda")
    captions = [f"a photograph of {count} red circles" for count in range(size.batch)]

    def step() -> object:
        inputs = images.to(world.device), tokenize(captions).to(world.device)
        return train(*baseline.encode(clip, *inputs, world))

    return step


def _original_trainer(size: Size, bench: Bench) -> Callable[[Tensor, Tensor], object]:
    with bench.world.device:
        model, average = baseline.Prior(**size.prior), baseline.Prior(**size.prior)
    return baseline.trainer(model, average, bench.world)


def sampler(size: Size, network: type, sample: Callable[..., Tensor], bench: Bench) -> Step:
    with bench.world.device:
        model = network(**size.prior).eval().requires_grad_(False)
    noise, text = fixed_rows(size, bench)()

    def step() -> Tensor:
        with bench.world.autocast():
            return sample(model, text, noise, steps=60, guidance=3.0)

    return step
