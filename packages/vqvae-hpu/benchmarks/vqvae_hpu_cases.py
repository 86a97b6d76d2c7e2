"""The step before and after `disc_start`, a single-scale step, and reconstruction."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import vqvae_hpu_baseline as plain
from torch import Tensor, nn

from gencore.training import Updater, distribute, fast_optimizer
from gencore_benchmarking import Bench, Case, Scale, Step
from vqvae_hpu.method.code_revival import Codebooks
from vqvae_hpu.method.discriminator import DiscriminatorPass
from vqvae_hpu.method.layers import blocks_of
from vqvae_hpu.method.objective import reals_and_fakes
from vqvae_hpu.method.scales import PUBLISHED
from vqvae_hpu.method.vqvae import VQVAE
from vqvae_hpu.original.diffusers import vq_model_config
from vqvae_hpu.vqgan import VQGAN


@dataclass(frozen=True)
class Sizes:
    """The tokenizer's arguments, and the widths of VGG and the discriminator, which are equal."""

    shape: dict[str, Any]
    loss_width: int
    batch: int = 4
    disc_layers: int = 3

    @property
    def side(self) -> int:
        return self.shape["v_patch_nums"][-1] * 2 ** (len(self.shape["ch_mult"]) - 1)

    def but(self, **changes: Any) -> "Sizes":
        return replace(self, shape=self.shape | changes)

    def single_scale(self) -> "Sizes":
        finest = self.shape["v_patch_nums"][-1:]
        return self.but(mask_mode="none", v_patch_nums=finest, quant_resi=0, quant_conv_ks=1)

    def pictures(self, device: torch.device) -> tuple[Tensor, Tensor]:
        shape, generator = (2, self.batch, 3, self.side, self.side), torch.Generator()
        images, masks = torch.rand(shape, generator=generator.manual_seed(0)).to(device) * 2 - 1
        return images, masks


_ORIGINAL = {"ch": 160, "ch_mult": (1, 1, 2, 2, 4), "num_res_blocks": 2, "vocab_size": 4096}
_ORIGINAL |= {"z_channels": 32, "v_patch_nums": PUBLISHED, "mask_mode": "residual"}
SIZES = {
    "gpu": Sizes(_ORIGINAL, 64),
    # The losses' networks shrink with the tokenizer, so that each keeps its share of a step.
    "cpu": Sizes(_ORIGINAL, 24).but(ch=64, v_patch_nums=(1, 2, 3, 4)),
    "tiny": Sizes(_ORIGINAL, 8, batch=2, disc_layers=1).but(
        ch=32, ch_mult=(1, 1, 2), num_res_blocks=1, vocab_size=32, v_patch_nums=(1, 2, 3, 4)
    ),
}


def cases(scale: Scale) -> Iterator[Case]:
    sizes = SIZES[scale]
    single, no_masks = sizes.single_scale(), sizes.but(mask_mode="none")
    about = f"width {sizes.shape['ch']}, {sizes.side} px, batch {sizes.batch}"
    for name, t, target in [("before-disc-start", 0, 1.5), ("after-disc-start", 1, 1.2)]:
        yield Case(
            name=name,
            about=f"{about}, with masks and LPIPS",
            samples=sizes.batch,
            ours=partial(our_step, sizes, t),
            baselines={"original": partial(plain_step, sizes, t, plain.Tokenizer)},
            targets={"original": target},
            compiles=True,
        )
    yield Case(
        name="single-scale",
        about=f"{about}, with LPIPS and the discriminator",
        samples=sizes.batch,
        ours=partial(our_step, single, 1),
        baselines={
            "original": partial(plain_step, single, 1, plain.Tokenizer),
            "diffusers": partial(plain_step, single, 1, Peer),
        },
        targets={"original": 1.2, "diffusers": 1.2},
        compiles=True,
    )
    yield Case(
        name="reconstruct",
        about=f"{about}, to tokens and back",
        samples=sizes.batch,
        ours=partial(our_reconstruction, no_masks),
        baselines={"original": partial(plain_reconstruction, no_masks)},
        targets={"original": 1.2},
    )


def make_gan(sizes: Sizes) -> VQGAN:
    """Its discriminator joins at step 1. LPIPS is a library's, so both sides get the same one."""
    widths: dict[str, Any] = {"disc_ndf": sizes.loss_width, "disc_num_layers": sizes.disc_layers}
    return VQGAN(sizes.shape, disc_start=1, perceptual_net=plain.LPIPS(sizes.loss_width), **widths)


def our_step(sizes: Sizes, t: int, bench: Bench) -> Step:
    world = bench.world
    gan, (images, masks) = make_gan(sizes).to(world.device), sizes.pictures(world.device)
    codebooks = Codebooks(gan.vqvae)
    g_net = distribute(gan.vqvae, world, bench.config, blocks=blocks_of(gan.vqvae))
    d_net = distribute(DiscriminatorPass(gan.discriminator), world, bench.config)
    adamw = partial(fast_optimizer, torch.optim.AdamW, world=world, weight_decay=1e-4)
    g_updater, d_updater = (Updater(n, adamw(n.parameters()), world) for n in (g_net, d_net))

    def step() -> object:
        with world.autocast():
            g = gan.generator_loss(images, masks, t, net=g_net)
        g_updater.backward(g.total)
        g_updater.step(lr=1e-4)
        if gan.is_adversarial(t):
            with world.autocast():
                d = gan.discriminator_loss(*reals_and_fakes(images, masks, g.output), t, net=d_net)
            d_updater.backward(d.total)
            d_updater.step(lr=1e-4)
        return codebooks.usage(len(images))

    return step


def plain_step(sizes: Sizes, t: int, make_model: type[nn.Module], bench: Bench) -> Step:
    device = bench.world.device
    trainer = plain.Trainer(
        make_model(**sizes.shape).to(device),
        plain.Discriminator(sizes.loss_width, sizes.disc_layers).to(device),
        plain.LPIPS(sizes.loss_width).to(device),
    )
    return partial(trainer.step, *sizes.pictures(device), float(t), bench.world.autocast)


class Peer(nn.Module):
    """diffusers' VQModel in the place of the original's tokenizer."""

    def __init__(self, **shape: Any) -> None:
        import diffusers

        super().__init__()
        self.model: Any = diffusers.VQModel.from_config(vq_model_config(shape))
        self.model.quantize.legacy = False  # by default, beta is on the other term
        self.decoder = self.model.decoder

    def forward(self, images: Tensor, _masks: Tensor) -> tuple[Tensor, Tensor]:
        return self.model(images, return_dict=False)


def our_reconstruction(sizes: Sizes, bench: Bench) -> Step:
    model = VQVAE(**sizes.shape).to(bench.world.device).eval().requires_grad_(False)
    images, _ = sizes.pictures(bench.world.device)

    def step() -> Tensor:
        with bench.world.autocast():
            return model.decode(*model.encode(images))

    return step


def plain_reconstruction(sizes: Sizes, bench: Bench) -> Step:
    model = plain.Tokenizer(**sizes.shape).to(bench.world.device).eval()
    images, _ = sizes.pictures(bench.world.device)

    def step() -> Tensor:
        with bench.world.autocast():
            return model.reconstruct(images)

    return step
