"""A step in each mode, and the sampler, against the originals and diffusers' DiT."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import mdt_latent_baseline as baseline
import torch
from torch import Tensor

from gencore.training import EMA, Updater, distribute
from gencore_benchmarking import Bench, Case, Scale, Side, Step
from mdt_latent import Config, DiT, edm_loss, heun_sample, sample_latents, training_sigmas
from mdt_latent.build import optimizer_for
from mdt_latent.method.sizes import default_route
from mdt_latent.method.token_dropping import TokenDropping

_GUIDANCE, _HEUN_STEPS = 1.5, 2


@dataclass(frozen=True)
class Size:
    side: int
    depth: int
    width: int
    heads: int
    decoder: tuple[int, int, int]
    """Depth, width and heads."""
    batch: int

    def model(self, mode: str) -> dict[str, Any]:
        """The arguments of our DiT, and of the baseline's."""
        sizes: dict[str, Any] = {"input_size": self.side, "hidden_size": self.width}
        sizes |= {"depth": self.depth, "num_heads": self.heads}
        if mode == "masked":
            names = ("decoder_depth", "decoder_hidden_size", "decoder_num_heads")
            sizes |= dict(zip(names, self.decoder, strict=True))
        return sizes | {"routes": [default_route(self.depth)] if mode == "routed" else []}

    def __str__(self) -> str:
        return f"DiT of {self.depth} × {self.width}, {(self.side // 2) ** 2} tokens"


# cpu is DiT-XL/2 at an eighth of its width. It keeps the depth, which decides what a route saves.
# gpu is DiT-XL/2, whose weights, gradients, moments and average take 13.5 GB on each side.
SIZES = {
    "tiny": Size(8, 3, 16, 2, (1, 8, 2), batch=2),
    "cpu": Size(16, 28, 144, 2, (8, 64, 2), batch=16),
    "gpu": Size(32, 28, 1152, 16, (8, 512, 16), batch=8),
}


def cases(scale: Scale) -> Iterator[Case]:
    size = SIZES[scale]
    for mode, target in (("plain", 1.2), ("masked", 1.8), ("routed", 1.8)):
        baselines: dict[str, Side] = {"original": partial(_original, size, mode, False)}
        if mode == "plain" and scale != "tiny":
            baselines["original compiled"] = partial(_original, size, mode, True)
            if scale == "gpu":  # which has room for four sides
                del baselines["original"]
        yield Case(
            name=mode,
            about=f"{size}, batch {size.batch}; the original is {mode} too, diffusers plain",
            samples=size.batch,
            ours=partial(_ours, size, mode),
            baselines=baselines | {"diffusers": partial(_diffusers, size)},
            targets={"diffusers": target},
            compiles=True,
        )
    yield Case(
        name="sampler",
        about=f"{size}, {size.batch} latents, {_HEUN_STEPS} guided Heun steps",
        samples=size.batch,
        ours=partial(_sampler, size, True),
        baselines={"original": partial(_sampler, size, False)},
        targets={"original": 1.2},
    )
    if scale == "gpu":
        yield Case(
            name="utilisation",
            about=f"{size}, plain, at a batch of 48, which leaves no room for a baseline",
            samples=48,
            ours=partial(_ours, replace(size, batch=48), "plain"),
            baselines={},
            compiles=True,
        )


def peer(size: Size) -> Any:
    """diffusers' DiT. Each of its blocks embeds the time and the class, and drops classes."""
    from diffusers import DiTTransformer2DModel

    return DiTTransformer2DModel(
        num_attention_heads=size.heads,
        attention_head_dim=size.width // size.heads,
        num_layers=size.depth,
        sample_size=size.side,
        norm_eps=1e-6,
    )


def _batch(size: Size, bench: Bench) -> tuple[Tensor, Tensor]:
    generators = torch.Generator().manual_seed(0)
    moments = torch.randn(size.batch, 8, size.side, size.side, generator=generators)
    labels = torch.randint(1000, (size.batch,), generator=generators)
    return moments.to(bench.world.device), labels.to(bench.world.device)


def _ours(size: Size, mode: str, bench: Bench) -> Step:
    world, config = bench.world, Config.from_layers({"preset": "original"})
    with world.device:
        model = DiT(**size.model(mode), zero_init=False)  # zeros would make light work of it
    dropping = TokenDropping(model.pos_embed.shape[1], 0.5 * (mode == "masked"), model.routes)
    ema = EMA(model, config.ema_decay)
    net = distribute(model, world, bench.config, blocks=[*model.blocks, *model.decoder_blocks])
    updater = Updater(net, optimizer_for(model, config, world), world)
    moments, labels = _batch(size, bench)

    def step() -> None:
        latents = sample_latents(moments, torch.randn_like(moments[:, :4]))
        normal = torch.randn(size.batch, device=world.device)
        with world.autocast():
            losses = edm_loss(
                net,
                latents,
                labels,
                sigma=training_sigmas(normal),
                noise=torch.randn_like(latents),
                drop=torch.rand_like(normal) < config.class_drop_prob,
                **dropping.draw(size.batch, world.device),
            )
        updater.backward(losses.total.mean())
        if updater.step(lr=config.lr):
            ema.update()

    return step


def _original(size: Size, mode: str, compile_blocks: bool, bench: Bench) -> Step:
    with bench.world.device:
        model = baseline.DiT(**size.model(mode))
    step = baseline.trainer(model, bench.world.autocast, compile_blocks)
    return partial(step, *_batch(size, bench))


def _diffusers(size: Size, bench: Bench) -> Step:
    from diffusers.training_utils import EMAModel

    with bench.world.device:
        model = peer(size).to(bench.world.device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0)
    average = EMAModel(model.parameters())
    moments, labels = _batch(size, bench)

    def step() -> float:
        latents, sigma, noise = baseline.draw(moments)
        with bench.world.autocast():
            loss = baseline.loss(
                lambda x, t, y, _: model(x, t, y).sample, latents, labels, sigma, noise
            )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        average.step(model.parameters())
        return loss.item()

    return step


def _sampler(size: Size, is_ours: bool, bench: Bench) -> Step:
    with bench.world.device:
        model = baseline.DiT(**size.model("plain")).eval()
        if is_ours:
            ours = DiT(**size.model("plain")).eval()
            ours.load_state_dict(model.state_dict())
            sample = partial(heun_sample, ours, num_steps=_HEUN_STEPS, cfg_scale=_GUIDANCE)
        else:
            sample = partial(baseline.sample, model, steps=_HEUN_STEPS, cfg_scale=_GUIDANCE)
    moments, labels = _batch(size, bench)

    def step() -> Tensor:
        with bench.world.autocast():
            return sample(moments[:, :4], labels)

    return step
