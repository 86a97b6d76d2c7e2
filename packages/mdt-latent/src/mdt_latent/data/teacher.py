"""The frozen vision transformer whose patch features REPA aligns the network to."""

import math
import os

import torch
import torch.nn.functional as F
from torch import Tensor

from gencore.hub import fetching, require, split_revision
from gencore.pictures import with_channels


class Teacher:
    """A transformers model such as DINOv2, which reads images at one patch for each token."""

    def __init__(self, name: str, grid: tuple[int, int], device: torch.device) -> None:
        transformers = require("transformers", "transformers")
        place, revision = split_revision(os.path.expanduser(name))
        options = {"revision": revision, "trust_remote_code": False}
        with fetching(name, "REPA teacher"):
            model, report = transformers.AutoModel.from_pretrained(
                place, dtype=torch.float32, output_loading_info=True, **options
            )
            if not model.config.model_type.startswith("dinov"):
                raise ValueError(f"it is a {model.config.model_type} model, not a DINOv2 or DINOv3")
            if report["missing_keys"]:
                raise ValueError(f"its file lacks weights, such as {min(report['missing_keys'])}")
        self._model = model.to(device).eval().requires_grad_(False)
        self._grid, self.width = grid, model.config.hidden_size
        imagenet = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=device)
        self._mean, self._deviation = imagenet[..., None, None]

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """(B, L, width) from uint8 images."""
        size = [tokens * self._model.config.patch_size for tokens in self._grid]
        pixels = F.interpolate(with_channels(images / 255, 3), size, mode="bicubic", antialias=True)
        tokens = self._model((pixels - self._mean) / self._deviation).last_hidden_state
        return tokens[:, -math.prod(self._grid) :].float()  # no class or register tokens
