"""Multi-scale residual quantization (Tian et al., 2024, algorithms 1 and 2)."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from gencore import UserError
from vqvae_hpu.method.layers import no_autocast
from vqvae_hpu.method.scales import PUBLISHED, require_rising

_ENTROPY_TEMPERATURE = 0.01


class Quantized(NamedTuple):
    quantized: Tensor
    loss: Tensor
    tokens: list[Tensor]


class Resize(nn.Module):
    """`F.interpolate` between two square sizes, as a product with a fixed matrix on each side.

    Unlike the kernels for it, this exists on every device and has a repeatable gradient on CUDA.
    """

    matrix: Tensor

    def __init__(self, source: int, target: int, mode: str) -> None:
        super().__init__()
        matrix = F.interpolate(torch.eye(source)[None, None], (target, source), mode=mode)
        self.register_buffer("matrix", matrix[0, 0], persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        matrix = self.matrix.to(x.dtype)
        return matrix @ x @ matrix.T


class Phi(nn.Conv2d):
    """Mixes enlarged codes with their convolution."""

    def __init__(self, width: int, ratio: float) -> None:
        super().__init__(width, width, 3, padding=1)
        self.ratio = abs(ratio)

    def forward(self, h: Tensor) -> Tensor:
        h = h.to(self.weight.dtype)
        return ((1 - self.ratio) * h + self.ratio * super().forward(h)).float()


class MultiScaleQuantizer(nn.Module):
    """Codes a latent (B, C, P, P) as token maps, each for what the coarser ones left over.

    Tokens are a list, coarse to fine, of int64 (B, p²). In training, all ranks call it together.
    """

    ema_vocab_hit_SV: Tensor
    scales_counted: Tensor
    recent_hits: Tensor
    """Uses of each code in training, over all ranks, since someone last zeroed them."""
    recent_queries: Tensor
    """The vectors that this rank looked up in its last training call, (N, C)."""

    def __init__(
        self,
        vocab_size: int = 4096,
        z_channels: int = 32,
        v_patch_nums: Sequence[int] = PUBLISHED,
        beta: float = 0.25,
        using_znorm: bool = False,
        quant_resi: float = 0.5,
        share_quant_resi: int = 4,
        entropy_weight: float = 0.0,
    ) -> None:
        super().__init__()
        require_rising(v_patch_nums)
        self.vocab_size, self.v_patch_nums = vocab_size, tuple(v_patch_nums)
        self.beta, self.using_znorm, self.entropy_weight = beta, using_znorm, entropy_weight
        *coarse, side = self.v_patch_nums
        self.shrink = nn.ModuleList([*(Resize(side, p, "area") for p in coarse), nn.Identity()])
        self.enlarge = nn.ModuleList([*(Resize(p, side, "bicubic") for p in coarse), nn.Identity()])

        phis = [Phi(z_channels, quant_resi) for _ in range(share_quant_resi or len(v_patch_nums))]
        self.quant_resi = _under_original_names(phis, share_quant_resi)
        self._phi_of_scale = [phis[index] for index in _nearest_ticks(len(v_patch_nums), len(phis))]
        self.has_unused_phi = len(set(self._phi_of_scale)) < len(phis)
        self.embedding = nn.Embedding(vocab_size, z_channels)

        self.register_buffer("ema_vocab_hit_SV", torch.zeros(len(v_patch_nums), vocab_size))
        self.register_buffer("scales_counted", torch.tensor(0), persistent=False)
        self.register_buffer("recent_hits", torch.zeros(vocab_size), persistent=False)

    def forward(self, f: Tensor, *, count: bool = True) -> Quantized:
        """Without `count`, a call in training mode leaves the usage counts alone."""
        side = self.v_patch_nums[-1]
        if f.shape[1:] != (self.embedding.embedding_dim, side, side):
            raise UserError(
                f"The quantizer takes latents of shape (B, {self.embedding.embedding_dim}, {side}, "
                f"{side}), not {tuple(f.shape)}. The last of `v_patch_nums` must be their side."
            )
        dtype, f = f.dtype, f.float().contiguous()
        with no_autocast(f):
            rest, total = f.detach(), torch.zeros_like(f)
            tokens, queries, losses = [], [], []
            for scale, shrink in enumerate(self.shrink):
                queries.append(_as_rows(shrink(rest)))
                tokens.append(self._nearest(queries[-1]).view(len(f), -1))
                entropy = (
                    self._entropy_loss(shrink, f - total.detach()) if self.entropy_weight else 0
                )
                h = self._contribution(scale, tokens[-1])
                total, rest = total + h, rest - h.detach()
                commitment = self.beta * F.mse_loss(total.detach(), f)
                losses.append(commitment + F.mse_loss(total, f.detach()) + entropy)
            if self.training and count and not f.is_meta:
                self._count(tokens)
                self.recent_queries = torch.cat(queries)
            straight_through = (total - f).detach() + f
            return Quantized(straight_through.to(dtype), torch.stack(losses).mean(), tokens)

    def embed(self, tokens: Sequence[Tensor]) -> Tensor:
        """The latent that the tokens stand for, (B, C, P, P)."""
        return self.embed_scales(tokens)[-1]

    def embed_scales(self, tokens: Sequence[Tensor]) -> list[Tensor]:
        """The latent after each scale."""
        lengths = [side**2 for side in self.v_patch_nums]
        if [maps.shape[1:] for maps in tokens] != [(length,) for length in lengths]:
            raise UserError(
                f"Tokens must be a list of (B, n) tensors with n = {lengths}, not of shapes "
                f"{[tuple(maps.shape) for maps in tokens]}. Split joined ones with `split(n, 1)`."
            )
        with no_autocast(tokens[0]):
            return list(accumulate(self._contribution(*pair) for pair in enumerate(tokens)))

    def teacher_inputs(self, tokens: Sequence[Tensor]) -> Tensor:
        """What VAR reads to predict each scale but the first, (B, Σ p², C)."""
        latents = self.embed_scales(tokens)
        with no_autocast(latents[0]):
            maps = [shrink(f) for shrink, f in zip(self.shrink[1:], latents[:-1], strict=True)]
        return torch.cat([f.flatten(2) for f in maps or [latents[0][..., :0]]], dim=2).mT

    def usage(self, positions: int) -> Tensor:
        """Percent of codes in use at each scale, by VAR's rule. `positions`: global batch · P²."""
        return 100 * (self.ema_vocab_hit_SV >= 0.08 * positions / self.vocab_size).float().mean(1)

    def _contribution(self, scale: int, tokens: Tensor) -> Tensor:
        side = self.v_patch_nums[scale]
        codes = self.embedding(tokens.long()).float().mT.unflatten(2, (side, side))
        return self._phi_of_scale[scale](self.enlarge[scale](codes).contiguous())

    def _nearest(self, rows: Tensor) -> Tensor:
        return self._distances(rows, grad=False).argmin(1)

    def _distances(self, rows: Tensor, *, grad: bool) -> Tensor:
        codes = self.embedding.weight.float()
        codes = codes if grad else codes.detach()
        if self.using_znorm:
            return -F.normalize(rows, dim=1) @ F.normalize(codes, dim=1).T
        norms = rows.square().sum(1, keepdim=True) + codes.square().sum(1)
        return torch.addmm(norms, rows, codes.T, alpha=-2)

    def _entropy_loss(self, shrink: nn.Module, rest: Tensor) -> Tensor:
        """MaskGIT's: each position should be sure of its code, and the batch use them all."""
        distances = self._distances(_as_rows(shrink(rest)), grad=True)
        log_p = (-distances / _ENTROPY_TEMPERATURE).log_softmax(1)
        mean_p = log_p.exp().mean(0)
        each, batch = -(log_p.exp() * log_p).sum(1).mean(), -(mean_p * (mean_p + 1e-8).log()).sum()
        return self.entropy_weight * (each - batch)

    def _count(self, tokens: Sequence[Tensor]) -> None:
        """Fixed shapes and one exchange for all scales; `bincount` would wait for the device."""
        hits = self.ema_vocab_hit_SV
        cells = torch.cat([maps.flatten() + s * self.vocab_size for s, maps in enumerate(tokens)])
        counts = hits.new_zeros(hits.numel()).scatter_add_(0, cells, hits.new_ones(len(cells)))
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(counts)
        counts = counts.view_as(hits)
        # As in VAR, the counter that sets the decay rises with every scale, not every step.
        counter = self.scales_counted + torch.arange(len(hits), device=hits.device)[:, None]
        decay = torch.where(counter < 100, 0.9, 0.99) * (counter > 0)
        hits.copy_(decay * hits + (1 - decay) * counts)
        self.scales_counted.add_(len(hits))
        self.recent_hits.add_(counts.sum(0))


def _as_rows(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).flatten(0, 2)


def _under_original_names(phis: list[Phi], share_quant_resi: int) -> nn.Module:
    if share_quant_resi == 0:
        return nn.ModuleList(phis)
    if share_quant_resi == 1:
        return nn.ModuleDict({"qresi": phis[0]})
    return nn.ModuleDict({"qresi_ls": nn.ModuleList(phis)})


def _nearest_ticks(scales: int, count: int) -> list[int]:
    # Some scales lie midway between two ticks, and float64's rounding decides, as it does in VAR.
    margin = 1 / 3 / count if count == 4 else 1 / 2 / count
    ticks = np.linspace(margin, 1 - margin, count)
    return [int(np.abs(ticks - scale / max(scales - 1, 1)).argmin()) for scale in range(scales)]
