"""The codebooks during training: how much of them is in use, and reviving what is not."""

from collections.abc import Mapping

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from vqvae_hpu.method.quantizer import MultiScaleQuantizer
from vqvae_hpu.method.vqvae import VQVAE

# Without it, codes that land on equal vectors tie, and rounding decides which of them is trained.
_JITTER = 0.05


def quantizers(vqvae: VQVAE) -> dict[str, MultiScaleQuantizer]:
    """By the prefix that their figures have in logs: "" and "mask_". A KL model has none."""
    masks = {} if vqvae.mask_mode == "none" else {"mask_": vqvae.mask_quantize}
    return {"": vqvae.quantize, **masks} if isinstance(vqvae.quantize, MultiScaleQuantizer) else {}


class Codebooks:
    """Also saves the counters that VAR's state dict has no keys for. All ranks hold the same."""

    def __init__(self, vqvae: VQVAE, rank: int = 0, ranks: int = 1) -> None:
        self._quantizers, self._rank, self._ranks = quantizers(vqvae), rank, ranks

    def usage(self, device_batch_size: int) -> dict[str, Tensor]:
        """VAR's percentage for each scale, by the scale's side."""
        figures: dict[str, Tensor] = {}
        for prefix, quantizer in self._quantizers.items():
            sides = quantizer.v_patch_nums
            usage = quantizer.usage(device_batch_size * self._ranks * sides[-1] ** 2)
            figures |= {f"{prefix}usage/{side}": usage[s] for s, side in enumerate(sides)}
        return figures

    @torch.no_grad()
    def revive(self, seed: int, step: int) -> Tensor:
        """Move each code unused since the last call close to a vector of the last batch.

        Returns how many moved. All ranks call it together, and end with the same codes.
        """
        moved = []
        rng = np.random.default_rng([seed, step])  # on the host, so every device draws alike
        for quantizer in self._quantizers.values():
            queries, codes = quantizer.recent_queries, quantizer.embedding.weight
            picks = np.resize(rng.permutation(len(queries) * self._ranks), len(codes))
            factors = rng.normal(1, _JITTER, codes.shape).astype(np.float32)
            rows, owners, jitter = (
                torch.from_numpy(x).to(queries.device, non_blocking=queries.is_cuda)
                for x in (*divmod(picks, self._ranks), factors)
            )
            fresh = torch.where((owners == self._rank)[:, None], queries[rows] * jitter, 0)
            if self._ranks > 1:
                dist.all_reduce(fresh)
            dead = ((quantizer.recent_hits == 0) & fresh.isfinite().all(1))[:, None]
            moved.append(dead.sum())
            if isinstance(codes, DTensor):  # under FSDP, each rank holds some of the rows
                dead, fresh = (
                    distribute_tensor(x, codes.device_mesh, codes.placements, src_data_rank=None)
                    for x in (dead, fresh)
                )
            codes.copy_(torch.where(dead, fresh, codes))
            quantizer.recent_hits.zero_()
        return torch.stack(moved).sum()

    def state_dict(self) -> dict[str, Tensor]:
        return {
            prefix + name: quantizer.get_buffer(name)
            for prefix, quantizer in self._quantizers.items()
            for name in ("scales_counted", "recent_hits")
        }

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        for name, buffer in self.state_dict().items():
            buffer.copy_(saved[name])
