"""What the commands that use a trained model share: the model, and the data to give it."""

from dataclasses import replace
from typing import Any

from gencore import UserError
from gencore.data import DataOptions
from gencore.runs import SavedModel
from gencore.settings.schema import updated
from vqvae_hpu.commands import UsingData
from vqvae_hpu.data import Dataset, open_dataset
from vqvae_hpu.model import VQVAE
from vqvae_hpu.trained import build, read_tokenizer, with_scales


def open_model(args: UsingData) -> tuple[VQVAE, SavedModel]:
    saved = with_scales(read_tokenizer(args.model), args.model, args.image_size, args.v_patch_nums)
    return build(saved, args.model), saved


def dataset_for(vqvae: VQVAE, saved: SavedModel, args: UsingData, *, held_out: bool) -> Dataset:
    """Masks are read only if encoding needs them."""
    data, options = args.data, args.source
    layout: dict[str, Any] = {"dataset_name": args.dataset_name, "annotations": args.annotations}
    if data is None:
        if "data" not in saved.config:
            raise UserError(f"{args.model} does not record its data. Give images with --data.")
        data = saved.config["val_data"] or saved.config["data"]
        if data == saved.config["data"]:
            layout = {name: saved.config[name] for name in layout}
        if options == DataOptions():  # read it as the training data was read, but all of it
            options = replace(
                updated(options, saved.config["source"]), split=None, max_samples=None
            )
    masks = vqvae.mask_mode == "residual"
    return open_dataset(data, options, vqvae.image_size, masks=masks, held_out=held_out, **layout)
