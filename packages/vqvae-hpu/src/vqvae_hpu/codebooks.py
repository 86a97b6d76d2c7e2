"""The codebooks during training: how much of them is in use, and reviving what is not."""

from collections.abc import Mapping

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from gencore.processes import World
from gencore.training.parallel import full_tensor, shard_like
from vqvae_hpu.model import VQVAE
from vqvae_hpu.quantizer import MultiScaleQuantizer


def quantizers(vqvae: VQVAE) -> dict[str, MultiScaleQuantizer]:
    """By the prefix that their figures have in logs: "" and "mask_"."""
    masks = {} if vqvae.mask_mode == "none" else {"mask_": vqvae.mask_quantize}
    return {"": vqvae.quantize, **masks}


class Codebooks:
    """Also saves the counters that VAR's state dict has no keys for. All ranks hold the same."""

    def __init__(self, vqvae: VQVAE, world: World) -> None:
        self._quantizers, self._world = quantizers(vqvae), world

    def usage(self, device_batch_size: int) -> dict[str, Tensor]:
        """VAR's percentage for each scale, by the scale's side."""
        figures: dict[str, Tensor] = {}
        for prefix, quantizer in self._quantizers.items():
            sides = quantizer.v_patch_nums
            usage = quantizer.usage(device_batch_size * self._world.size * sides[-1] ** 2)
            figures |= {f"{prefix}usage/{side}": usage[s] for s, side in enumerate(sides)}
        return figures

    @torch.no_grad()
    def revive(self, seed: int, step: int) -> Tensor:
        """Move each code unused since the last call onto a vector of the last batch.

        Returns how many moved. All ranks call it together, and end with the same codes.
        """
        world, moved = self._world, []
        rng = np.random.default_rng([seed, step])  # on the host, so every device draws alike
        for quantizer in self._quantizers.values():
            queries, size = quantizer.recent_queries, quantizer.vocab_size
            picks = np.resize(rng.permutation(len(queries) * world.size), size)
            rows, owners = (torch.from_numpy(x).to(world.device) for x in divmod(picks, world.size))
            fresh = torch.where((owners == world.rank)[:, None], queries[rows], 0)
            if world.size > 1:
                dist.all_reduce(fresh)
            weight = quantizer.embedding.weight
            dead = (quantizer.recent_hits == 0) & fresh.isfinite().all(1)
            weight.copy_(shard_like(torch.where(dead[:, None], fresh, full_tensor(weight)), weight))
            quantizer.recent_hits.zero_()
            moved.append(dead.sum())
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
