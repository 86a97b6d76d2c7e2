"""Reading a trained model, whoever wrote it."""

from pathlib import Path

import torch

from gencore.runs import SavedModel, load_weights, read_model
from gencore.settings.schema import updated
from seqaware_ddpm.config import Config
from seqaware_ddpm.ddpm import DDPM
from seqaware_ddpm.design import Design
from seqaware_ddpm.diffusers_files import is_pipeline, read_pipeline
from seqaware_ddpm.original_files import read_original


def load(
    model: str | Path,
    device: str | torch.device = "cpu",
    *,
    config: str | None = None,
    ema_width: float | None = None,
) -> DDPM:
    """The averaged weights of a run, an export, a file of the original or a diffusers DDPM.

    An export or a DDPM may be on the Hub. `config` names the settings of an original's file
    that has no config.yml beside it.
    """
    return build(read_ddpm(model, config, ema_width), model, device)


def read_ddpm(
    model: str | Path, config: str | None = None, ema_width: float | None = None
) -> SavedModel:
    if ema_width is None and is_pipeline(str(model)):
        return read_pipeline(str(model))
    saved = read_model(model, Config.PACKAGE, ema_width)
    return saved or read_original(Path(model).expanduser(), config)


def design_of(saved: SavedModel) -> Design:
    return updated(Design(), saved.description)


def build(saved: SavedModel, origin: str | Path, device: str | torch.device) -> DDPM:
    with torch.device("meta"):
        model = DDPM(design_of(saved))
    load_weights(model.to_empty(device=device), saved.tensors, origin)
    return model.eval().requires_grad_(False)
