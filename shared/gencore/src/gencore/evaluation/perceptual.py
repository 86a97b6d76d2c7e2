"""Perceptual distances: LPIPS (Zhang et al., 2018), or its unweighted form on a timm backbone."""

import os
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gencore.errors import UserError
from gencore.hub import fetching, require

_VGG_WAY_OUT = "Download torchvision's vgg16-397923af.pth elsewhere and name it as vgg:PATH."
_WAYS_OUT = "Or use --perceptual-net timm/resnet18.a1_in1k, or none."


class Perceptual:
    """A frozen distance for each pair of images in [-1, 1], (B,).

    It is no module, so that its owner's `train()`, optimizer and state dict never reach it.
    `name` is vgg, vgg:PATH, a timm model's name or folder, or a network of two images.
    """

    def __init__(self, name: str | nn.Module, ways_out: str = _WAYS_OUT) -> None:
        is_lpips = isinstance(name, str) and name.partition(":")[0] == "vgg"
        self.label = "lpips" if is_lpips else "perceptual_distance"
        try:
            net = (_lpips if is_lpips else _TimmDistance)(name) if isinstance(name, str) else name
        except UserError as error:
            raise UserError(f"{error} {ways_out}") from None
        self._net = net.eval().requires_grad_(False)

    def __call__(self, images: Tensor, others: Tensor) -> Tensor:
        if min(images.shape[2:]) < 16:
            raise UserError("Perceptual networks need images of 16 px or more. Go without one.")
        if next(self._net.parameters()).device != images.device:
            self._net.to(images.device)
        return self._net(images, others).flatten().float()


def _lpips(name: str) -> nn.Module:
    lpips = require("lpips", "lpips")
    path = name.partition(":")[2]
    # lpips calls torchvision in a way that it warns about.
    quiet = warnings.catch_warnings(action="ignore", category=UserWarning)
    with fetching(name, "LPIPS backbone", way_out=_VGG_WAY_OUT), quiet:
        net = lpips.LPIPS(net="vgg", pnet_rand=bool(path), verbose=False)
        if path:
            weights = torch.load(os.path.expanduser(path), "cpu", weights_only=True)
            # Its features.N are lpips's sliceK.N.
            keys = {key: f"features.{key.partition('.')[2]}" for key in net.net.state_dict()}
            net.net.load_state_dict({key: weights[theirs] for key, theirs in keys.items()})
    return net


class _TimmDistance(nn.Module):
    """The squared distance of unit-length features, averaged over positions and stages."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        timm = require("timm", "timm")
        folder = os.path.expanduser(name)
        source = f"hf-hub:{name}" if "/" in name else name
        source = f"local-dir:{folder}" if os.path.isdir(folder) else source
        with fetching(name, "perceptual backbone"):
            self.stages: Any = timm.create_model(source, pretrained=True, features_only=True)
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(self.stages.pretrained_cfg[key]).view(3, 1, 1))

    def forward(self, images: Tensor, others: Tensor) -> Tensor:
        # Two calls, so that no gradient is computed for the originals.
        stages = [self.stages(((x + 1) / 2 - self.mean) / self.std) for x in (images, others)]
        with torch.autocast(images.device.type, enabled=False):
            gaps = [
                (F.normalize(a.float(), dim=1) - F.normalize(b.float(), dim=1)).square().sum(1)
                for a, b in zip(*stages, strict=True)
            ]
            return torch.stack([gap.mean((1, 2)) for gap in gaps]).mean(0)
