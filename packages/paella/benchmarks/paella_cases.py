"""Paella's step, its step from cached tokens and text, and its sampler, against the original's."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import paella_baseline as baseline
import torch
from torch import Tensor

from gencore.encoders import TextFeatures
from gencore.layers import swap_in_cpu_kernels
from gencore.training import Updater, distribute, fast_optimizer
from gencore_benchmarking import Bench, Case, Scale, Step
from paella.data.vqgan import GumbelVQGAN
from paella.method.objective import denoising_loss
from paella.method.sampler import sample_tokens
from paella.method.unet import DenoiseUNet

Rows = Callable[[], tuple[Tensor, TextFeatures]]
_TEXT_LENGTH = 77


@dataclass(frozen=True)
class Size:
    """The defaults are the original's."""

    batch: int
    shallower: int = 1
    """Divides the number of blocks at each level, and the layers of the text encoders."""
    width: int = 1280
    heads: int = 8
    text_width: int = 1024
    """Of each of the two encoders."""
    labels: int = 8192
    grid: int = 32
    vqgan_width: int = 128
    vqgan_blocks: int = 2

    @property
    def unet(self) -> dict[str, Any]:
        levels = [max(count // self.shallower, 1) for count in (4, 8, 16, 32)]
        sizes = {"num_labels": self.labels, "c_hidden": self.width, "c_r": self.text_width // 16}
        sizes |= {"c_clip": 2 * self.text_width, "context_dim": 2 * self.text_width}
        return {**sizes, "num_heads": self.heads, "down_levels": levels, "up_levels": levels[::-1]}

    def __str__(self) -> str:
        levels = "+".join(map(str, self.unet["down_levels"]))
        tokens = f"{self.grid}×{self.grid} tokens of {self.labels}"
        return f"width {self.width}, {levels} blocks down, {tokens}, batch {self.batch}"


# A fifth of each width. The vocabulary shrinks with width and depth, so the last layer keeps its
# share of the arithmetic. The VQGAN cannot be made narrower than 32, or much shallower, so the
# cached case keeps every block of the U-Net: the frozen parts then do 1.34 times its arithmetic,
# against 1.39 at full size.
_CPU = Size(16, 4, 256, heads=2, text_width=192, labels=512, vqgan_width=32, vqgan_blocks=1)
_TINY = replace(_CPU, batch=1, shallower=24, width=128, text_width=64, labels=32, grid=16)
# For the step, the cached step and the sampler. Training on a GPU has half the blocks, because
# three sides with all of them and their optimizers would not fit on it together.
SIZES = {
    "tiny": (_TINY, _TINY, _TINY),
    "cpu": (_CPU, replace(_CPU, batch=8, shallower=1, labels=1536), replace(_CPU, batch=2)),
    "gpu": (Size(16, 2), Size(16, 2, vqgan_blocks=1), Size(4)),
}


def cases(scale: Scale) -> Iterator[Case]:
    step, cached, sampling = SIZES[scale]
    yield Case(
        name="step",
        about=str(step),
        samples=step.batch,
        ours=partial(our_step, step, fixed_rows),
        baselines={"original": partial(original_step, step)},
        targets={"original": 1.5},
        compiles=True,
    )
    # Where these are missing, so are the original's encoders, and there is no ratio.
    reads_caches = all(map(find_spec, ("safetensors", "tqdm", "yaml")))
    yield Case(
        name="cached",
        about=f"{cached}; VQGAN, CLIP and T5 shrunk alike",
        samples=cached.batch,
        ours=partial(our_step, cached, cached_rows if reads_caches else fixed_rows),
        baselines={"original": partial(original_step_with_encoders, cached)},
        targets={"original": 3},
        compiles=True,
    )
    steps = 2 if scale == "tiny" else 12
    ours = partial(sample_tokens, steps=steps, guidance_mode="three_way")
    original = partial(baseline.sample, steps=steps)
    yield Case(
        name="sampler",
        about=f"{sampling}, {steps} steps with the fork's guidance and the typical filter",
        samples=sampling.batch,
        ours=partial(sampler, sampling, DenoiseUNet, ours),
        baselines={"original": partial(sampler, sampling, baseline.UNet, original)},
        targets={"original": 1.2},
    )


def random_rows(size: Size, count: int) -> tuple[Tensor, Tensor, Tensor]:
    seeded, width = torch.Generator().manual_seed(0), 2 * size.text_width
    return (
        torch.randint(size.labels, (count, size.grid, size.grid), generator=seeded),
        torch.randn(count, width, generator=seeded),
        torch.randn(count, _TEXT_LENGTH, width, generator=seeded),
    )


def fixed_rows(size: Size, bench: Bench) -> Rows:
    tokens, *text = (rows.to(bench.world.device) for rows in random_rows(size, size.batch))
    return lambda: (tokens, TextFeatures(*text))


def cached_rows(size: Size, bench: Bench) -> Rows:
    """Random tokens and features in a real cache, read through the loader that training uses."""
    from gencore.data import Batches, write_cache
    from gencore.demo import Scenes
    from paella.config import Config
    from paella.data.examples import Examples, pixels
    from paella.data.text import TextReader, TextRecipe
    from paella.data.tokenizer import Tokenizer

    def encode(batch: dict[str, Any]) -> dict[str, Any]:
        tokens, pooled, sequence = random_rows(size, len(batch["key"]))
        text = {"pooled": pooled[:, None].half(), "sequence": sequence[:, None].half()}
        return {"tokens": tokens.short(), "captions": batch["caption"], **text}

    world, out = bench.world, Path(tempfile.mkdtemp(dir=bench.folder), "cache")
    scenes = Scenes(count=8 * size.batch)
    cache = write_cache(out, scenes, pixels(32), encode, world, recipe={}, batch_size=size.batch)
    # With tokens and text in the cache, neither of these runs.
    tokenizer = Tokenizer("patches", {"num_tokens": size.labels, "patch_size": 1})
    examples = Examples(cache, tokenizer, TextReader(TextRecipe(["demo"]), world.device), Config())
    transform = examples.transform(training=True)
    batches = Batches(cache, transform, world, global_batch_size=size.batch, seed=0)
    return lambda: examples.encode(next(batches)[0], draw=True)


def our_step(size: Size, rows: Callable[[Size, Bench], Rows], bench: Bench) -> Step:
    """As in the preset `original`, there is no weight average."""
    world, next_rows = bench.world, rows(size, bench)
    with world.device:
        model = swap_in_cpu_kernels(DenoiseUNet(**size.unet))
    net = distribute(model, world, bench.config, blocks=model.layers())
    optimizer = fast_optimizer(torch.optim.AdamW, model.parameters(), world)
    updater = Updater(net, optimizer, world, max_grad_norm=5.0)

    def step() -> None:
        tokens, text = next_rows()
        r = torch.rand(len(tokens), device=world.device)
        uniform = torch.rand(tokens.shape, device=world.device)
        noise, drop = torch.randint_like(tokens, size.labels), torch.rand_like(r) < 0.1
        with world.autocast():
            loss, _ = denoising_loss(net, tokens, *text, r, uniform, noise, drop)
        updater.backward(loss)
        updater.step(lr=3e-4)

    return step


def original_step(size: Size, bench: Bench) -> Step:
    with bench.world.device:
        model = baseline.UNet(**size.unet)
    tokens, text = fixed_rows(size, bench)()
    return partial(baseline.trainer(model, bench.world), tokens, *text)


def original_step_with_encoders(size: Size, bench: Bench) -> Step:
    """Images are decoded and captions tokenized already, which favours this side."""
    world = bench.world
    with world.device:
        clip, t5 = _text_encoders(size)
        train = baseline.trainer(baseline.UNet(**size.unet), world)
        vqgan = GumbelVQGAN(
            size.labels, 2 * size.vqgan_width, size.vqgan_width, num_res_blocks=size.vqgan_blocks
        )
        ids = torch.randint(32_000, (size.batch, _TEXT_LENGTH))
    images = torch.rand(size.batch, 3, 8 * size.grid, 8 * size.grid)

    def step() -> object:
        with world.autocast():
            tokens = baseline.encode_images(vqgan, images.to(world.device))
            text = baseline.encode_text(clip, t5, ids, ids)
        return train(tokens, *text)

    return step


def _text_encoders(size: Size) -> tuple[Any, Any]:
    """The text tower of ViT-H-14, and the encoder of T5 v1.1 large."""
    import open_clip
    import transformers

    width, heads, layers = size.text_width, size.text_width // 64, 24 // size.shallower
    tower = {"width": width, "heads": heads, "layers": layers}
    clip = open_clip.CLIP(width, {"width": 64, "layers": 1}, tower)
    del clip.visual
    t5 = transformers.T5Config(
        d_model=width,
        d_ff=width * 11 // 4,
        num_heads=heads,
        num_layers=layers,
        feed_forward_proj="gated-gelu",
    )
    return clip.eval(), transformers.T5EncoderModel(t5).eval()


def sampler(size: Size, network: type, sample: Callable[..., Tensor], bench: Bench) -> Step:
    with bench.world.device:
        model = network(**size.unet).eval().requires_grad_(False)
    if network is DenoiseUNet:
        swap_in_cpu_kernels(model)
    _, text = fixed_rows(size, bench)()

    def step() -> Tensor:
        with bench.world.autocast():
            return sample(model, *text, size=(size.grid, size.grid), guidance=1.5)

    return step
