"""The original's ckpt.pth, model_EPOCH_ema.pth and config.yml, read and written."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from gencore import UserError
from gencore.console import warn
from gencore.files import write_text
from gencore.runs import SavedModel, read_torch_file
from gencore.settings import dump_yaml, flatten, read_yaml, to_plain, updated
from seqaware_ddpm.config import Architecture, Config, DDPMConfig
from seqaware_ddpm.original.settings import DEAD_KEYS, find_config

CHECKPOINT_NAME = "ckpt.pth"
TRAINING_ONLY = "augment_proj.weight"
_PREFIX = "module."  # the original saves its model inside DistributedDataParallel


@dataclass(frozen=True)
class Checkpoint:
    """Either kind of file, by our names for the parameters."""

    weights: dict[str, Tensor]
    average: dict[str, Tensor]
    moments: dict[str, dict[str, Any]]
    step: int
    epochs: int


def snapshot_name(epoch: int) -> str:
    return f"model_{epoch}_ema.pth"


def snapshot_epochs(folder: Path) -> list[int]:
    names = (re.fullmatch(r"model_(\d+)_ema\.pth", path.name) for path in folder.glob("model_*"))
    return sorted(int(name[1]) for name in names if name)


def read_checkpoint(path: Path) -> Checkpoint:
    content = read_torch_file(path)
    try:
        stored = content.get("model_dict", content)
        weights = {name.removeprefix(_PREFIX): value.float() for name, value in stored.items()}
        if not {"temb.dense.0.weight", "conv_in.weight"} <= weights.keys():
            raise KeyError
        # The optimizer numbers the parameters in the order of this file's weights.
        names, state = list(weights), content.get("optimizer", {}).get("state", {})
        moments = {names[index]: dict(entries) for index, entries in state.items()}
        average = {
            name: moments[name].pop("ema").float() for name in moments if "ema" in moments[name]
        }
        step, epochs = int(content.get("step", 0)), int(content.get("epoch", -1)) + 1
    except (KeyError, AttributeError, IndexError, TypeError, ValueError):
        raise UserError(
            f"{path} holds no weights of this UNet. Give the original's ckpt.pth or "
            "model_N_ema.pth, a run folder or export of this package, or a diffusers folder."
        ) from None
    return Checkpoint(weights, weights | average, moments, step, epochs)


def read_original(path: Path, config: str | None) -> SavedModel:
    """The averaged weights in one of the original's files, or the newest in its log folder."""
    if path.is_dir():
        epochs = snapshot_epochs(path)
        newest = path / (snapshot_name(epochs[-1]) if epochs else CHECKPOINT_NAME)
        if not newest.exists():
            raise UserError(
                f"{path} holds no model. Give a run folder, a log folder of the original, a "
                "diffusers folder or a file of weights."
            )
        path = newest
    checkpoint = read_checkpoint(path)
    file = _settings_beside(path) or (find_config(config) if config else None)
    if config and file and file.name == "config.yml":  # a record that may have been mislaid
        file = find_config(config)
    if file is None:
        design, settings = Config.create(preset="original").design(), {}
        design = replace(design, model=_guess_architecture(checkpoint.weights, path))
    else:
        recorded = read_settings(file)
        design, settings = recorded.design(), to_plain(recorded)
        if recorded.data is None and file.name != "config.yaml":  # only our runs have a demo
            del settings["data"]
    return SavedModel(
        Config.PACKAGE, checkpoint.average, to_plain(design), settings, checkpoint.step
    )


def read_settings(file: Path) -> Config:
    values = flatten({key: value for key, value in read_yaml(file).items() if key != "versions"})
    try:
        layer = Config.translate({key: values[key] for key in values if key not in DEAD_KEYS})
        return Config.from_layers({"preset": "original"}, layer)
    except UserError as error:
        raise UserError(f"{file}: {error}") from None


def _settings_beside(path: Path) -> Path | None:
    """An export's own file, the settings of our run, or those of the original's."""
    candidates = [path.with_name(f"{path.name}.yml"), path.with_name("config.yml")]
    if path.with_name("metrics.jsonl").exists():
        candidates.insert(1, path.with_name("config.yaml"))
    return next(filter(Path.is_file, candidates), None)


def _guess_architecture(weights: Mapping[str, Tensor], path: Path) -> Architecture:
    """Shapes tell all but the image size. The original's settings all have attention at 16 px."""
    ch, channels, *_ = weights["conv_in.weight"].shape
    matches = (re.fullmatch(r"down\.(\d+)\.block\.0\.conv1\.bias", name) for name in weights)
    widths = {int(match[1]): len(weights[match[0]]) for match in matches if match}
    attending = [level for level in sorted(widths) if f"down.{level}.attn.0.q.bias" in weights]
    size = 16 << attending[0] if attending else 32
    if ch % 32 or not widths:
        raise UserError(f"{path} does not tell its architecture. Name its settings with --config.")
    warn(
        f"{path} has no config.yml beside it, so it is taken for a model of {size} px with the "
        "linear schedule of 1000 steps. If it is not, name its settings with --config."
    )
    sizes = {
        "image_size": size,
        "channels": channels,
        "ch": ch,
        "ch_mult": [widths[level] // ch for level in sorted(widths)],
        "num_res_blocks": sum(bool(re.match(r"down\.0\.block.*conv1\.bias", n)) for n in weights),
        "attn_resolutions": [size >> level for level in attending],
        "resamp_with_conv": len(widths) == 1 or "down.0.downsample.conv.bias" in weights,
    }
    return updated(Architecture(dropout=0.1, num_groups=32), sizes, "model.")


def as_snapshot(model: nn.Module) -> dict[str, Tensor]:
    """What a model_EPOCH_ema.pth holds."""
    weights = model.state_dict().items()
    return {_PREFIX + name: w.cpu().contiguous() for name, w in weights if name != TRAINING_ONLY}


def is_exported_settings(path: Path) -> bool:
    """The original's own files have more sections than `write_settings` writes."""
    try:
        return read_yaml(path).keys() == {"data", "diffusion", "model", "sampling"}
    except UserError:
        return False


def write_settings(design: DDPMConfig, dataset: str | None, path: Path) -> None:
    """What generate.py reads of a configuration. It passes over the keys that are ours alone."""
    values = to_plain(design)
    sizes = values["model"]
    channels = sizes.pop("channels")
    data = {"dataset": dataset, "image_size": sizes.pop("image_size"), "channels": channels}
    values["data"] = data | values.pop("pixels")
    sizes |= {"in_channels": channels, "out_ch": channels}
    write_text(path, dump_yaml(values))
