"""The vectors that a prior works on: which encoders make them, and how they are scaled."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class EmbeddingSpace:
    """Stored with every model, so that prompts are treated as its training captions were."""

    text_encoder: str | None = None
    """None where it is unknown, as for clip-retrieval's files."""
    image_encoder: str | None = None
    image_size: int | None = None
    normalize: bool = False
    embedding_scale: float | None = None

    def to_model(self, embeddings: Tensor) -> Tensor:
        embeddings = embeddings.float()
        unit = functional.normalize(embeddings, dim=-1) if self.normalize else embeddings
        return unit * self._scale(embeddings)

    def from_model(self, embeddings: Tensor) -> Tensor:
        return embeddings / self._scale(embeddings)

    def _scale(self, embeddings: Tensor) -> float:
        return self.embedding_scale or (embeddings.shape[-1] ** 0.5 if self.normalize else 1.0)
