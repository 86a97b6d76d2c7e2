"""The original's checkpoints and published weights."""

from dataclasses import asdict
from pathlib import Path

from gencore import UserError
from gencore.runs import SavedModel, read_torch_file
from prior.data.embedding_space import EmbeddingSpace
from prior.presets import CLIP


def read_original(path: str | Path) -> SavedModel:
    """A training checkpoint or bare weights. Neither holds settings, so the shapes must tell."""
    content = read_torch_file(path)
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
    space = EmbeddingSpace(CLIP, CLIP, 224) if width == 1024 else EmbeddingSpace()
    step = content.get("scheduler_last_step", 0)
    return SavedModel("prior", weights, {"sizes": sizes, "space": asdict(space)}, step=step)
