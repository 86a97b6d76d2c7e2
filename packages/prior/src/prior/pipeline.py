"""A trained prior with its embedding space, read from our files or the original's."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gencore import UserError
from gencore.encoders import load_text_encoder
from gencore.runs import SavedModel, load_into, read_model
from prior.data.embedding_space import EmbeddingSpace
from prior.method.model import PriorModel
from prior.method.sampler import sample_embeddings
from prior.original.checkpoints import read_original


class TrainedPrior(PriorModel):
    """The network, which also knows how to read a prompt."""

    space = EmbeddingSpace()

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

    def generate(
        self,
        prompts: str | Sequence[str] | Tensor,
        *,
        num: int = 1,
        steps: int = 60,
        guidance: float = 3.0,
        seed: int = 0,
        **options: Any,
    ) -> Tensor:
        """(prompts × num, image_dim) embeddings, with each prompt's in adjacent rows."""
        listed = [prompts] if isinstance(prompts, str) else prompts
        text = listed if isinstance(listed, Tensor) else self.encode(listed)
        each = text.repeat_interleave(num, dim=0)
        return self.sample(each, steps=steps, guidance=guidance, seed=seed, **options)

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
    sizes = saved.description["sizes"]
    prior = load_into(lambda: TrainedPrior(**sizes), saved.tensors, origin, device)
    named: dict[str, Any] = {key: name for key, name in encoders.items() if name}
    prior.space = replace(EmbeddingSpace(**saved.description["space"]), **named)
    return prior


def describe(sizes: Mapping[str, int], space: EmbeddingSpace) -> dict[str, Any]:
    return {"sizes": dict(sizes), "space": asdict(space)}


def read_prior(model: str | Path, ema_width: float | None = None) -> SavedModel:
    return read_model(model, "prior", ema_width) or read_original(model)
