"""Count the arithmetic of one step of the `original` preset, as the script takes it and as we do.

It runs on shapes alone, so it needs no accelerator and no download.
"""

import tempfile
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torchvision
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from vqvae_hpu import VQGAN


class Counter(TorchDispatchMode):
    """torch's own counter hooks into modules in a way that `autograd.grad` refuses."""

    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if count := flop_registry.get(func.overloadpacket):
            self.flops += count(*args, **kwargs or {}, out_val=result)
        return result


def as_the_script(gan: VQGAN, images: Tensor, masks: Tensor, step: int) -> None:
    """Every term at every step, two extra backward passes, and LPIPS once more for nothing."""
    assert gan.perceptual is not None
    factor = float(gan.is_adversarial(step))
    y, vq_loss, *_ = gan.vqvae(images, masks)
    nll = (images - y).abs().mean() + gan.perceptual(images, y).mean()
    g_loss = -gan.discriminator(y).mean()
    last = gan.vqvae.decoder.conv_out.weight
    of_nll, of_g = (torch.autograd.grad(x, last, retain_graph=True)[0] for x in (nll, g_loss))
    (nll + factor * 0.8 * of_nll.norm() / (of_g.norm() + 1e-4) * g_loss + vq_loss).backward()
    gan.perceptual(images, y)
    (factor * gan.discriminator_loss([images], [y], gan.disc_start).total).backward()


def as_here(gan: VQGAN, images: Tensor, masks: Tensor, step: int) -> None:
    loss = gan.generator_loss(images, masks, step)
    loss.total.backward()
    gan.discriminator_loss([images], [loss.output.reconstruction], step).total.backward()


def gigaflops(take_step: Callable[..., None], gan: VQGAN, step: int) -> float:
    images = torch.empty(1, 3, 256, 256, device="meta")
    no_autocast = mock.patch("torch.autocast")  # the meta device has none to switch off
    with no_autocast, Counter() as counter:
        take_step(gan, images, images, step)
    return counter.flops / 1e9


if __name__ == "__main__":
    with tempfile.NamedTemporaryFile() as file:
        torch.save(torchvision.models.vgg16().features.state_dict(prefix="features."), file.name)
        gan = VQGAN({"mask_mode": "residual"}, perceptual_net=f"vgg:{file.name}").to("meta")
    for name, step in [("before disc_start", 0), ("after disc_start", gan.disc_start)]:
        script, here = (gigaflops(form, gan, step) for form in (as_the_script, as_here))
        print(f"{name}: {script:,.0f} GFLOPs an image as the script, {here:,.0f} here")
