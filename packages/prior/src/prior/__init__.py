"""A diffusion prior: from a caption's embedding to an image's."""

from typing import TYPE_CHECKING

from gencore.lazy import export_lazily

if TYPE_CHECKING:
    from prior.config import Config
    from prior.filters import passes_filter
    from prior.model import PriorModel
    from prior.objective import add_noise, alpha_bar, learning_rate, prior_loss
    from prior.sampler import sample_embeddings
    from prior.train import train
    from prior.trained import load

__version__ = "0.1.0"
__all__ = [
    "Config",
    "PriorModel",
    "add_noise",
    "alpha_bar",
    "learning_rate",
    "load",
    "passes_filter",
    "prior_loss",
    "sample_embeddings",
    "train",
]

export_lazily(
    __name__,
    {
        "config": ["Config"],
        "filters": ["passes_filter"],
        "model": ["PriorModel"],
        "objective": ["add_noise", "alpha_bar", "learning_rate", "prior_loss"],
        "sampler": ["sample_embeddings"],
        "train": ["train"],
        "trained": ["load"],
    },
)
