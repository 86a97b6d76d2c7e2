"""Seconds and FLOPs of one whole training step, in each mode, on the same backbone."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from gencore.processes import World, open_world
from gencore.settings import MachineConfig, parse_flags
from gencore.training import EMA, Updater, fast_optimizer
from mdt_latent import DiT, edm_loss, training_sigmas
from mdt_latent.shapes import backbone_sizes, default_route
from mdt_latent.tokens import TokenDropping


@dataclass(frozen=True, kw_only=True)
class Benchmark(MachineConfig):
    """Times a step of each mode in turn, and prints the medians."""

    backbone: str = "DiT-S/2"
    input_size: int = 32
    batch_size: int = 8
    ratio: float = 0.5
    decoder_depth: int = 2
    """With the width below. MaskDiT's own 8 × 512 costs more than all of DiT-S."""
    decoder_hidden_size: int = 256
    decoder_num_heads: int = 4
    repeats: int = 3


def loss_of(model: DiT, dropping: TokenDropping, batch_size: int) -> torch.Tensor:
    device, side = model.pos_embed.device, model.input_size
    latents = torch.randn(batch_size, model.in_channels, side, side, device=device)
    return edm_loss(
        model,
        latents,
        torch.randint(model.num_classes, (batch_size,), device=device),
        sigma=training_sigmas(torch.randn(batch_size, device=device)),
        noise=torch.randn_like(latents),
        **dropping.draw(batch_size, device),
    ).total.mean()


def count_flops(model: DiT, dropping: TokenDropping) -> int:
    """For one sample, forward and backward. The counter cannot see into fused CPU attention."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        loss_of(model, dropping, 1).backward()
    model.zero_grad()
    return counter.get_total_flops()


def timer(model: DiT, dropping: TokenDropping, size: int, world: World) -> Callable[[], float]:
    ema = EMA(model, 0.9999)
    updater = Updater(model, fast_optimizer(torch.optim.AdamW, model.parameters(), world), world)

    def step() -> float:
        start = time.perf_counter()
        with world.autocast():
            loss = loss_of(model, dropping, size)
        updater.backward(loss)
        updater.step(lr=1e-4)
        ema.update()
        model.final_layer.linear.bias.cpu()  # waits for an accelerator
        return time.perf_counter() - start

    return step


def main(args: Benchmark, world: World) -> None:
    sizes: dict[str, Any] = backbone_sizes(args.backbone) | {"input_size": args.input_size}
    length = (args.input_size // sizes["patch_size"]) ** 2
    routes = [default_route(sizes["depth"])._replace(selection_ratio=args.ratio)]
    decoder = {key: value for key, value in vars(args).items() if key.startswith("decoder_")}
    modes = {
        "plain": (DiT(**sizes), TokenDropping(length)),
        "masked": (DiT(**sizes, **decoder), TokenDropping(length, mask_ratio=args.ratio)),
        "routed": (DiT(**sizes, routes=routes), TokenDropping(length, routes=routes)),
    }
    flops, steps = {}, {}
    for name, (model, dropping) in modes.items():
        flops[name] = args.batch_size * count_flops(model.to(world.device), dropping)
        steps[name] = timer(model, dropping, args.batch_size, world)
    rounds = [{name: step() for name, step in steps.items()} for _ in range(1 + args.repeats)]
    seconds = {name: statistics.median(times[name] for times in rounds[1:]) for name in modes}

    print("| mode | GFLOPs a step | seconds a step | FLOPs saved | time saved | time ÷ FLOPs |")
    print("| --- " * 6 + "|")
    for name in modes:
        work, wait = 1 - flops[name] / flops["plain"], 1 - seconds[name] / seconds["plain"]
        saved = f"{work:.1%} | {wait:.1%} | {wait / work:.2f}" if work else " | | "
        print(f"| {name} | {flops[name] / 1e9:.1f} | {seconds[name]:.2f} | {saved} |")


if __name__ == "__main__":
    arguments = parse_flags(Benchmark, "modes.py")
    with open_world(arguments) as opened:
        main(arguments, opened)
