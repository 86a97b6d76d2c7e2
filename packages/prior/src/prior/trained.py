"""A trained prior with its embedding space, read from our files or the original's."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gencore import UserError
from gencore.encoders import load_text_encoder
from gencore.runs import SavedModel, load_weights, read_model, read_torch_file
from prior.config import CLIP
from prior.model import PriorModel
from prior.sampler import sample_embeddings
from prior.space import Space


class TrainedPrior(PriorModel):
    """The network, which also knows how to read a prompt."""

    space = Space()

    def encode(self, prompts: Sequence[str]) -> Tensor:
        """The text encoder's embeddings, not yet scaled. Loads the encoder on first use."""
        name = self.space.text_encoder
        if name is None:
            raise UserError(
                "This model does not record its text encoder. Name it with --text-encoder, "
                "or give --text-embeddings."
            )
        device = next(self.parameters()).device
        if getattr(self, "_encoder_key", None) != (name, device):
            self._encoder, self._encoder_key = load_text_encoder(name, device), (name, device)
        return self._encoder.pooled(prompts)

    def sample(self, prompts: Sequence[str] | Tensor, *, seed: int = 0, **options: Any) -> Tensor:
        """An image embedding for each prompt or text embedding; `options` go to the sampler."""
        text = self.scaled_text(prompts)
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(len(text), self.image_dim, generator=generator).to(text.device)
        samples = sample_embeddings(self, text, noise, generator=generator, **options)
        return self.space.from_model(samples)

    def scaled_text(self, prompts: Sequence[str] | Tensor) -> Tensor:
        """Prompts or text embeddings as the network reads them."""
        text = prompts if isinstance(prompts, Tensor) else self.encode(prompts)
        if text.ndim != 2 or text.shape[1] != self.text_dim:
            raise UserError(
                f"The model reads text embeddings of width {self.text_dim}, but these have shape "
                f"{tuple(text.shape)}. Use the text encoder that it was trained with."
            )
        return self.space.to_model(text.to(next(self.parameters()).device))


def load(
    model: str | Path, device: str | torch.device = "cpu", *, ema_width: float | None = None
) -> TrainedPrior:
    """The averaged weights of a run, an export, a Hub repository or a file of the original."""
    return build(read_prior(model, ema_width), model, device)


def build(
    saved: SavedModel, origin: str | Path, device: str | torch.device, **encoders: str | None
) -> TrainedPrior:
    """`encoders` name the `text_encoder` and `image_encoder` where they differ from the record."""
    with torch.device("meta"):
        prior = TrainedPrior(**saved.description["sizes"])
    load_weights(prior.to_empty(device=device), saved.tensors, origin)
    named: dict[str, Any] = {key: name for key, name in encoders.items() if name}
    prior.space = replace(Space(**saved.description["space"]), **named)
    return prior.eval().requires_grad_(False)


def describe(sizes: Mapping[str, int], space: Space) -> dict[str, Any]:
    return {"sizes": dict(sizes), "space": asdict(space)}


def read_prior(model: str | Path, ema_width: float | None = None) -> SavedModel:
    return read_model(model, "prior", ema_width) or _from_original(read_torch_file(model), model)


def _from_original(content: Mapping[str, Any], path: str | Path) -> SavedModel:
    """A training checkpoint or bare weights. Neither holds settings, so the shapes must tell."""
    weights = content.get("ema_state_dict", content.get("state_dict", content))
    try:
        weights = {name.removeprefix("module."): value.float() for name, value in weights.items()}
        hidden_dim, width = weights["blocks.0.weight"].shape
        time_dim = weights["blocks.1.0.weight"].shape[1] - hidden_dim - width
        num_blocks = max(int(name.split(".")[1]) for name in weights) - 1
        if time_dim < 4:
            raise ValueError
    except (KeyError, AttributeError, ValueError, IndexError):
        raise UserError(
            f"{path} holds no weights of the original prior. Give prior_v1.pt, published weights "
            "such as prior_v1_352k_ema.pt, or a run folder or export of this package."
        ) from None
    sizes = {"image_dim": width, "text_dim": width, "hidden_dim": hidden_dim}
    sizes |= {"time_dim": time_dim, "num_blocks": num_blocks}
    space = Space(CLIP, CLIP, 224) if width == 1024 else Space()
    step = content.get("scheduler_last_step", 0)
    return SavedModel("prior", weights, describe(sizes, space), step=step)
