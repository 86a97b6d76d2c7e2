"""The tokenizer and the training step of ControlVAR's `train_vqvae_hpu.py`, written plainly.

Two things differ, both in its favour: LPIPS has no dropout, and no other rank is waited for.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


def conv(inputs: int, outputs: int, side: int = 3) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, side, padding=side // 2)


def norm(width: int) -> nn.GroupNorm:
    return nn.GroupNorm(32, width, eps=1e-6)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = norm(inputs), conv(inputs, outputs)
        self.norm2, self.conv2 = norm(outputs), conv(outputs, outputs)
        self.nin_shortcut = nn.Identity() if inputs == outputs else conv(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x), inplace=True))
        return self.nin_shortcut(x) + self.conv2(F.silu(self.norm2(h), inplace=True))


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv = norm(width), conv(width, 3 * width, 1)
        self.proj_out = conv(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).flatten(2).chunk(3, dim=1)
        shares = (q.mT @ k * x.shape[1] ** -0.5).softmax(2)
        return x + self.proj_out((v @ shares.mT).view(x.shape))


class Resample(nn.Module):
    def __init__(self, width: int, *, up: bool) -> None:
        super().__init__()
        self.up, self.conv = up, conv(width, width) if up else nn.Conv2d(width, width, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.interpolate(x, scale_factor=2) if self.up else F.pad(x, (0, 1, 0, 1)))


class Half(nn.Module):
    """The encoder, or with `up` the decoder."""

    def __init__(self, widths: list[int], blocks: int, z_channels: int, *, up: bool) -> None:
        super().__init__()
        width, deepest = widths[-1 if up else 0], widths[-1]
        self.conv_in = conv(z_channels if up else 3, width)
        middle = [Block(deepest, deepest), Attention(deepest), Block(deepest, deepest)]
        self.mid = nn.ModuleDict(dict(zip(("block_1", "attn_1", "block_2"), middle, strict=True)))
        levels, path = nn.ModuleList(nn.Module() for _ in widths), []
        order = list(range(len(widths)))[:: -1 if up else 1]
        for index in order:
            level: Any = levels[index]
            level.block, level.attn = nn.ModuleList(), nn.ModuleList()
            for _ in range(blocks + up):
                path.append(level.block.append(Block(width, widths[index]))[-1])
                width = widths[index]
                if index == len(widths) - 1:
                    path.append(level.attn.append(Attention(width))[-1])
            if index != order[-1]:
                path.append(Resample(width, up=up))
                level.add_module("upsample" if up else "downsample", path[-1])
        self.add_module("up" if up else "down", levels)
        self.path = middle + path if up else path + middle
        self.norm_out, self.conv_out = norm(width), conv(width, 3 if up else z_channels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv_in(x)
        for layer in self.path:
            x = layer(x)
        return self.conv_out(F.silu(self.norm_out(x), inplace=True))


class Quantizer(nn.Module):
    ema_vocab_hit_SV: Tensor

    def __init__(self, size: int, width: int, sides: Sequence[int], ratio: float) -> None:
        super().__init__()
        self.size, self.sides, self.ratio, self.counted = size, sides, ratio, 0
        self.phis = [conv(width, width) for _ in range(4)]
        self.quant_resi = nn.ModuleDict({"qresi_ls": nn.ModuleList(self.phis)})
        self.embedding = nn.Embedding(size, width)
        self.register_buffer("ema_vocab_hit_SV", torch.zeros(len(sides), size))

    def forward(self, f: Tensor) -> tuple[Tensor, Tensor, list[float]]:
        f = f.float()
        rest, total, loss = f.detach().clone(), torch.zeros_like(f), f.new_zeros(())
        with torch.autocast(f.device.type, enabled=False):
            for scale in range(len(self.sides)):
                tokens = self.nearest(scale, rest)
                h = self.contribution(scale, tokens)
                total, rest = total + h, rest - h.detach()
                hits = tokens.flatten().bincount(minlength=self.size).float()
                decay = 0.0 if self.counted == 0 else 0.9 if self.counted < 100 else 0.99
                self.ema_vocab_hit_SV[scale].lerp_(hits, 1 - decay)
                self.counted += 1
                loss = loss + 0.25 * F.mse_loss(total.detach(), f) + F.mse_loss(total, f.detach())
        least = 0.08 * f[:, 0].numel() / self.size
        usage = [100 * (row >= least).float().mean().item() for row in self.ema_vocab_hit_SV]
        return (total - f).detach() + f, loss / len(self.sides), usage

    def round_trip(self, f: Tensor) -> Tensor:
        """To tokens, and then from the tokens to the latent that they stand for."""
        rest, maps = f.float(), []
        with torch.autocast(f.device.type, enabled=False):
            for scale in range(len(self.sides)):
                maps.append(self.nearest(scale, rest))
                rest = rest - self.contribution(scale, maps[-1])
            parts = [self.contribution(*pair) for pair in enumerate(maps)]
        return sum(parts[1:], parts[0])

    def nearest(self, scale: int, rest: Tensor) -> Tensor:
        side, codes = self.sides[scale], self.embedding.weight.detach()
        if side != self.sides[-1]:
            rest = F.interpolate(rest, side, mode="area")
        rows = rest.permute(0, 2, 3, 1).flatten(0, 2)
        distances = rows.square().sum(1, keepdim=True) + codes.square().sum(1)
        return distances.addmm_(rows, codes.T, alpha=-2).argmin(1).view(-1, side, side)

    def contribution(self, scale: int, tokens: Tensor) -> Tensor:
        h = self.embedding(tokens).permute(0, 3, 1, 2).contiguous()
        if self.sides[scale] != self.sides[-1]:
            h = F.interpolate(h, self.sides[-1], mode="bicubic")
        gaps = np.linspace(1 / 12, 11 / 12, 4) - scale / max(1, len(self.sides) - 1)
        return (1 - self.ratio) * h + self.ratio * self.phis[np.abs(gaps).argmin()](h)


class Tokenizer(nn.Module):
    """With `mask_mode` none or residual."""

    def __init__(
        self,
        ch: int,
        ch_mult: Sequence[int],
        num_res_blocks: int,
        vocab_size: int,
        z_channels: int,
        v_patch_nums: Sequence[int],
        mask_mode: str,
        quant_resi: float = 0.5,
        quant_conv_ks: int = 3,
    ) -> None:
        super().__init__()
        widths, self.has_masks = [ch * factor for factor in ch_mult], mask_mode == "residual"
        self.encoder = Half(widths, num_res_blocks, z_channels, up=False)
        self.decoder = Half(widths, num_res_blocks, z_channels, up=True)
        self.quant_conv = conv(z_channels, z_channels, quant_conv_ks)
        self.post_quant_conv = conv(z_channels, z_channels, quant_conv_ks)
        self.quantize = Quantizer(vocab_size, z_channels, v_patch_nums, quant_resi)
        if self.has_masks:
            self.mask_quantize = Quantizer(vocab_size, z_channels, v_patch_nums, quant_resi)

    def forward(self, images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        latent = self.quant_conv(self.encoder(images))
        if self.has_masks:
            base, base_loss, _ = self.mask_quantize(self.quant_conv(self.encoder(masks)))
            rest, loss, _ = self.quantize(latent - base)
            latent, loss = rest + base, loss + base_loss
        else:
            latent, loss, _ = self.quantize(latent)
        return self.decoder(self.post_quant_conv(latent)), loss

    @torch.no_grad()
    def reconstruct(self, images: Tensor) -> Tensor:
        """Through tokens, without masks."""
        latent = self.quantize.round_trip(self.quant_conv(self.encoder(images)))
        return self.decoder(self.post_quant_conv(latent)).clamp(-1, 1)


class Discriminator(nn.Module):
    def __init__(self, ndf: int, n_layers: int) -> None:
        super().__init__()
        self.main = nn.Sequential(nn.Conv2d(3, ndf, 4, 2, 1), nn.LeakyReLU(0.2, inplace=True))
        for k in range(n_layers):
            width, stride = ndf << k + 1, 2 if k + 1 < n_layers else 1
            self.main.append(nn.Conv2d(width // 2, width, 4, stride, 1, bias=False))
            self.main.append(nn.BatchNorm2d(width)).append(nn.LeakyReLU(0.2, inplace=True))
        self.main.append(nn.Conv2d(ndf << n_layers, 1, 4, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.main(x)


class LPIPS(nn.Module):
    """The arithmetic of `lpips.LPIPS(net="vgg")`, with random weights. VGG16's `width` is 64."""

    shift: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.stages, self.weighers, inputs = nn.ModuleList(), nn.ModuleList(), 3
        for factor, depth in [(1, 2), (2, 2), (4, 3), (8, 3), (8, 3)]:
            stage = nn.Sequential(nn.MaxPool2d(2)) if self.stages else nn.Sequential()
            for _ in range(depth):
                layer, inputs = conv(inputs, factor * width), factor * width
                nn.init.kaiming_normal_(layer.weight)
                stage.append(layer).append(nn.ReLU(inplace=True))
            self.stages.append(stage)
            self.weighers.append(nn.Conv2d(inputs, 1, 1, bias=False))
        self.register_buffer("shift", torch.tensor([-0.030, -0.088, -0.188]).view(3, 1, 1))
        self.register_buffer("scale", torch.tensor([0.458, 0.448, 0.450]).view(3, 1, 1))
        self.requires_grad_(False)

    def forward(self, images: Tensor, others: Tensor) -> Tensor:
        pair, total = [(x - self.shift) / self.scale for x in (images, others)], images.new_zeros(1)
        for stage, weigh in zip(self.stages, self.weighers, strict=True):
            pair = [stage(x) for x in pair]
            a, b = (x / ((x**2).sum(1, keepdim=True).sqrt() + 1e-10) for x in pair)
            total = total + weigh((a - b) ** 2).mean((1, 2, 3))
        return total


class Trainer:
    """`model` maps images and masks to a reconstruction and a quantizer's loss."""

    def __init__(self, model: Any, discriminator: nn.Module, lpips: nn.Module) -> None:
        self.model, self.discriminator, self.lpips = model, discriminator, lpips
        self.g_optimizer, self.d_optimizer = (
            torch.optim.AdamW(net.parameters(), lr=1e-4, weight_decay=1e-4)
            for net in (model, discriminator)
        )

    def step(
        self, images: Tensor, masks: Tensor, factor: float, autocast: Callable[[], Any]
    ) -> None:
        """`factor` is 0 before `disc_start`, and then 1."""
        with autocast():
            y, vq_loss = self.model(images, masks)
            loss = self.generator_loss(images, y, factor) + vq_loss
        loss.backward()
        self.g_optimizer.step()
        self.g_optimizer.zero_grad()
        with autocast():
            loss = self.discriminator_loss(images, y, factor)
        loss.backward()
        self.d_optimizer.step()
        self.d_optimizer.zero_grad()

    def nll(self, images: Tensor, y: Tensor) -> Tensor:
        return (images - y).abs().mean() + self.lpips(images, y).mean()

    def generator_loss(self, images: Tensor, y: Tensor, factor: float) -> Tensor:
        nll, g_loss = self.nll(images, y), -self.discriminator(y).mean()
        last = self.model.decoder.conv_out.weight
        of_nll, of_g = (torch.autograd.grad(x, last, retain_graph=True)[0] for x in (nll, g_loss))
        d_weight = 0.8 * (of_nll.norm() / (of_g.norm() + 1e-4)).clamp(0, 1e4)
        return nll + factor * d_weight * g_loss

    def discriminator_loss(self, images: Tensor, y: Tensor, factor: float) -> Tensor:
        self.nll(images, y)  # one function computes both losses, and begins with this each time
        real, fake = self.discriminator(images), self.discriminator(y.detach())
        return factor * (F.relu(1 - real).mean() + F.relu(1 + fake).mean()) / 2
