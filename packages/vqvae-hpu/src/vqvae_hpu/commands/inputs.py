"""What the commands that use a trained model share: the model, and the data to give it."""

from typing import Any

from gencore.runs import SavedModel, evaluation_data
from vqvae_hpu.commands.arguments import UsingData
from vqvae_hpu.data.open import Dataset, open_dataset
from vqvae_hpu.method.vqvae import VQVAE
from vqvae_hpu.pipeline import build, read_tokenizer, with_scales


def open_model(args: UsingData) -> tuple[VQVAE, SavedModel]:
    saved = read_tokenizer(args.model, args.ema_width)
    saved = with_scales(saved, args.model, args.image_size, args.v_patch_nums)
    return build(saved, args.model), saved


def dataset_for(vqvae: VQVAE, saved: SavedModel, args: UsingData, *, held_out: bool) -> Dataset:
    """Masks are read only if encoding needs them."""
    data, options = evaluation_data(saved, args.data, args.source)
    layout: dict[str, Any] = {"dataset_name": args.dataset_name, "annotations": args.annotations}
    if args.data is None:
        data = saved.config["val_data"] or data
        if data == saved.config["data"]:
            layout = {k: saved.config[k] if v in (None, "auto") else v for k, v in layout.items()}
    masks = vqvae.mask_mode == "residual"
    return open_dataset(data, options, vqvae.image_size, masks=masks, held_out=held_out, **layout)
