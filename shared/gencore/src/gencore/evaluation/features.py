"""The networks in whose feature spaces sets of images are compared."""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from gencore.encoders import load_image_encoder
from gencore.encoders.base import Device, as_rgb
from gencore.errors import UserError
from gencore.hub import fetching, require

_DINOV2 = "facebook/dinov2-small"
_INCEPTION_SIZE = 299
_INCEPTION_WIDTH = 2048


@dataclass(frozen=True)
class Features:
    """Maps (B, 1, 3 or 4, H, W) images, uint8 or float in [0, 1], to float32 (B, width)."""

    label: str
    """Ends the name of each score, as in `fid_inception` and `kid_dinov2`."""
    width: int
    size: int
    device: torch.device
    network: Callable[[torch.Tensor], torch.Tensor]

    @torch.no_grad()
    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        # Rounded as a saved file would be, and in full precision whatever the trainer uses.
        pixels = as_rgb(images.to(self.device)).nan_to_num().mul(255).round().to(torch.uint8)
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        before = matmul.allow_tf32, cudnn.allow_tf32
        matmul.allow_tf32 = cudnn.allow_tf32 = False
        try:
            with torch.autocast(self.device.type, enabled=False):
                return self.network(pixels)
        finally:
            matmul.allow_tf32, cudnn.allow_tf32 = before


def load_features(name: str, device: Device = "cpu", *, size: int | None = None) -> Features:
    """Load "inception", "inception:PATH", "dinov2", or any image encoder by its name."""
    device = torch.device(device)
    kind, _, path = name.partition(":")
    if kind == "inception":
        if size not in (None, _INCEPTION_SIZE):
            raise UserError(
                f"Inception reads images at {_INCEPTION_SIZE} px only. Leave the feature size out."
            )
        network = _load_inception(path).to(device)
        return Features(kind, _INCEPTION_WIDTH, _INCEPTION_SIZE, device, lambda x: network(x)[0])
    encoder = load_image_encoder(_DINOV2 if name == "dinov2" else name, device, size=size)
    return Features(_label(encoder.name), encoder.width, encoder.size, device, encoder)


def _label(name: str) -> str:
    if name == _DINOV2:
        return "dinov2"
    is_tag = name.startswith("open_clip:") and name.count(":") == 1
    model = name.partition(":")[2].partition("/")[0] if is_tag else Path(name).name
    return re.sub(r"\W+", "_", model.lower()).strip("_") or "features"


def _load_inception(path: str) -> torch.nn.Module:
    """torch-fidelity's port of the 2015 TensorFlow network, which published FID figures use."""
    library = require("torch_fidelity.feature_extractor_inceptionv3", "torch-fidelity")
    url = library.URL_INCEPTION_V3
    way_out = f"Get {url} by other means and name it as inception:PATH, or use dinov2 features."
    with fetching(path or "inception", "feature network", way_out=way_out):
        # The library would unpickle a file without limits, so it gets only what we have read.
        checked = io.BytesIO()
        torch.save(_read_weights(Path(path).expanduser()) if path else _download(url), checked)
        checked.seek(0)
        return library.FeatureExtractorInceptionV3("inception", ["2048"], checked)


def _download(url: str) -> dict[str, torch.Tensor]:
    return torch.hub.load_state_dict_from_url(
        url, map_location="cpu", check_hash=True, weights_only=True
    )


def _read_weights(path: Path) -> dict[str, torch.Tensor]:
    if path.suffix == ".safetensors":
        return require("safetensors.torch", "safetensors").load_file(path)
    return torch.load(path, map_location="cpu", weights_only=True)
