"""The flags and configuration files of `train_vqvae_hpu.py`, in our terms."""

import re
from typing import Any

from gencore import UserError
from gencore.settings import renamed

NAMES = {
    "data_dir": "data",
    "data.img_dir": "data",
    "data.annotation_path": "annotations",
    "data.image_size": "image_size",
    "batch_size": "per_device_batch_size",
    "num_workers": "workers",
    "gpus": "nproc",
    "learning_rate": "lr",
    "lr_warmup_steps": "warmup_steps",
    "num_epochs": "epochs",
    "log_interval": "log_every",
    "save_interval": "save_every",
    "mixed_precision": "precision",
    "gradient_accumulation_steps": "accumulation",
    "vqvae_pretrained_path": "init_from",
    "ch": "model.ch",
    "vocab_size": "model.vocab_size",
    "z_channels": "model.z_channels",
}
# They belong to the transformer, whose script shares these flags and files.
_UNUSED = (
    *("var_pretrained_path", "v_patch_layers", "depth", "embed_dim", "num_heads", "mlp_ratio"),
    *("drop_rate", "attn_drop_rate", "drop_path_rate", "mask_type", "condition_model"),
    *("num_classes", "cond_drop_rate", "uncond", "multi_cond", "weight_decay_end"),
)


def in_our_terms(values: dict[str, Any]) -> dict[str, Any]:
    return _with_our_values(renamed(_with_implied(values), NAMES, _UNUSED))


def _with_implied(values: dict[str, Any]) -> dict[str, Any]:
    """Before renaming: add what the script's own names imply."""
    implied: dict[str, Any] = {}
    if len({str(values[key]) for key in ("epochs", "num_epochs") if values.get(key)}) > 1:
        raise UserError("`epochs` and `num_epochs` are one setting. Give only one of them.")
    if "data_dir" in values or "data.img_dir" in values:
        implied["preset"] = "original"  # whoever speaks the script's language expects its defaults
        unused = {"data"} if values.get("data") is None else set()
        unused |= {"data_dir"} if "data.img_dir" in values else set()
        values = {key: value for key, value in values.items() if key not in unused}
    if "gpus" in values or "gradient_accumulation_steps" in values:
        implied["global_batch_size"] = 0  # the script fixes the batch of a device
    if values.get("dataset_name") == "imagenet":
        implied["mask_mode"] = "none"
    return implied | values


def _with_our_values(values: dict[str, Any]) -> dict[str, Any]:
    """After renaming: convert values, and let a later layer's setting beat its earlier rival."""
    values = dict(values)
    precision = str(values.get("precision")).lower()
    if precision == "fp8":
        raise UserError(
            "fp8 is not available: it replaces linear layers, and this model is convolutional. "
            "Use --mixed_precision bf16."
        )
    if precision in ("no", "false"):
        values["precision"] = "fp32"
    if "save_every" in values:
        by_epoch = str(values["save_every"]).strip().lower() == "epoch"
        values.setdefault("save_each_epoch", by_epoch)
        if by_epoch:
            del values["save_every"]
    if isinstance(size := values.get("model.vocab_size"), list) and len(size) == 1:
        values["model.vocab_size"] = size[0]
    if "v_patch_nums" in values:
        values["v_patch_nums"] = _scales(values["v_patch_nums"])
    if "run_dir" in values:
        if values.get("output_dir") or values.get("run_name"):
            raise UserError("--output_dir and --run_name make the run's folder. Drop --run-dir.")
        values = {"output_dir": None, "run_name": None, **values}
    return values


def _scales(value: Any) -> Any:
    """Also as one word: 1,2,4 or [1, 2, 4], or VAR's 1_2_4."""
    items = value if isinstance(value, list | tuple) else [value]
    text = " ".join(map(str, items))
    return None if text in ("None", "auto") else re.findall(r"[^\s,_\[\]()]+", text)
