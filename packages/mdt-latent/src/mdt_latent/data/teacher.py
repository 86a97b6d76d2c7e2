"""The frozen vision transformer whose patch features REPA aligns the network to."""

import os

import torch
import torch.nn.functional as F
from torch import Tensor

from gencore.hub import fetching, require, split_revision


class Teacher:
    """A transformers model such as DINOv2, which reads images at one patch for each token."""

    def __init__(self, name: str, tokens_per_side: int, device: torch.device) -> None:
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
        self._tokens_per_side, self.width = tokens_per_side, model.config.hidden_size
        imagenet = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=device)
        self._mean, self._deviation = imagenet[..., None, None]

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """(B, L, width) from uint8 images."""
        size = self._tokens_per_side * self._model.config.patch_size
        pixels = F.interpolate(images / 255, size, mode="bicubic", antialias=True)
        tokens = self._model((pixels - self._mean) / self._deviation).last_hidden_state
        return tokens[:, -(self._tokens_per_side**2) :].float()  # no class or register tokens
