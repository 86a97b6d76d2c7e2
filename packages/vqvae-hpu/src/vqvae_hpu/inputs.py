"""The images that a command gives to a trained model."""

from typing import Any

from gencore.commands import evaluation_data
from vqvae_hpu.data.open import Dataset, open_dataset
from vqvae_hpu.flags import UsingData
from vqvae_hpu.pipeline import Pipeline


def dataset_for(model: Pipeline, args: UsingData, *, held_out: bool) -> Dataset:
    """Masks are read only if encoding needs them."""
    config, vqvae = model.saved.config, model.network
    data, options = evaluation_data(model.saved, args.data, args.source)
    layout: dict[str, Any] = {"dataset_name": args.dataset_name, "annotations": args.annotations}
    if args.data is None:
        data = config["val_data"] or data
        if data == config["data"]:
            layout = {k: config[k] if v in (None, "auto") else v for k, v in layout.items()}
    masks = vqvae.mask_mode == "residual"
    return open_dataset(data, options, vqvae.image_size, masks=masks, held_out=held_out, **layout)
