"""A trained model as one safetensors file, and the same from a run folder or a checkpoint."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from gencore.errors import RunError, UserError
from gencore.files import replacing
from gencore.runs import checkpoint_format as disk
from gencore.runs.checkpoints import list_checkpoints, newest_whole

FORMAT = 1
MODEL_NAME = "model.safetensors"


@dataclass(frozen=True)
class SavedModel:
    package: str
    tensors: dict[str, Tensor]
    description: dict[str, Any]
    """What the package needs to rebuild the model around the tensors; JSON."""
    config: dict[str, Any] = field(default_factory=dict)
    """The settings of the run that trained it; empty for converted weights."""
    step: int = 0


def write_model(model: SavedModel, path: Path) -> None:
    metadata = {
        "format": "pt",  # what other readers of safetensors expect under this name
        "gencore_format": str(FORMAT),
        "package": model.package,
        "step": str(model.step),
        "description": json.dumps(model.description),
        "config": json.dumps(model.config),
    }
    tensors, storages = {}, set()
    for name, tensor in model.tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if storage in storages else tensor  # tied weights
        storages.add(storage)
    with replacing(path) as aside:
        aside.touch()  # reports a bad path as such, and shows the mode that the umask gives
        mode = aside.stat().st_mode
        try:
            save_file(tensors, aside, metadata)
        except SafetensorError as error:
            raise RunError(f"Could not write {path}: {error}") from None
        aside.chmod(mode)


def export_path(out: str | Path, model: str | Path) -> Path:
    """`out` as a path, unless writing a file there would destroy the model that is being read."""
    path, origin = Path(out).expanduser(), Path(model).expanduser().resolve()
    if path.is_dir():
        raise UserError(f"--out {out} is a folder. Give the name of the file to write.")
    if path.resolve() in (origin, origin / MODEL_NAME):
        raise UserError(f"--out {out} is the model that is being exported. Choose another name.")
    return path


def read_model(path: str | Path, package: str) -> SavedModel | None:
    """The newest averaged weights of a run folder, a checkpoint folder or an export.

    None if `path` exists but is none of these: it may be a checkpoint of the original code.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise UserError(
            f"{path} does not exist. Give a run folder, an exported file or a checkpoint."
        )
    model = _from_folder(path) if path.is_dir() else _from_export(path)
    if model is not None and model.package != package:
        raise UserError(f"{path} holds a {model.package} model. Use that package's commands.")
    return model


def from_checkpoint(folder: Path) -> SavedModel:
    state = disk.read_state(folder)
    tensors = {
        prefix + name: value
        for part, prefix in state["export"].items()
        for name, value in disk.read_part(folder, part).items()
        if isinstance(value, Tensor)
    }
    return SavedModel(
        state["package"], tensors, state["description"], state["config"], state["step"]
    )


def load_weights(model: nn.Module, tensors: Mapping[str, Tensor], origin: str | Path) -> None:
    """Copy weights into `model`, or say in one message how they fail to fit."""
    wanted = model.state_dict()
    problems = [f"{name} is missing" for name in wanted if name not in tensors]
    problems += [f"{name} is not expected" for name in tensors if name not in wanted]
    problems += [
        f"{name} has shape {list(tensors[name].shape)}, not {list(tensor.shape)}"
        for name, tensor in wanted.items()
        if name in tensors and tensors[name].shape != tensor.shape
    ]
    if problems:
        more = f" (and {len(problems) - 3} more)" if len(problems) > 3 else ""
        raise UserError(
            f"The weights in {origin} do not fit the model: {'; '.join(problems[:3])}{more}. "
            "Check the file and the model's settings."
        )
    model.load_state_dict(tensors)


def _from_folder(folder: Path) -> SavedModel | None:
    if (folder / disk.STATE).exists() or (folder / disk.HASHES).exists():
        if damage := disk.find_damage(folder):
            raise UserError(f"The checkpoint {folder} is damaged: {damage}. Use an earlier one.")
        return from_checkpoint(folder)
    export = _from_export(folder / MODEL_NAME) if (folder / MODEL_NAME).is_file() else None
    last_step = max(list_checkpoints(folder / "checkpoints"), default=-1)
    if export is not None and export.step >= last_step:
        return export
    if checkpoint := newest_whole(folder / "checkpoints"):
        return from_checkpoint(checkpoint)
    if (folder / "metrics.jsonl").exists():
        raise UserError(f"The run in {folder} has not saved a checkpoint yet. Let it train longer.")
    return None


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"  # a length, then the JSON header


def _from_export(path: Path) -> SavedModel | None:
    if not is_safetensors(path):
        return None
    try:
        with safe_open(path, "pt") as stored:
            metadata = stored.metadata() or {}
            if "gencore_format" not in metadata:
                return None
            if int(metadata["gencore_format"]) > FORMAT:
                raise UserError(
                    f"{path} has model format {metadata['gencore_format']}. Upgrade to read it."
                )
            tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
        description, config = json.loads(metadata["description"]), json.loads(metadata["config"])
        return SavedModel(metadata["package"], tensors, description, config, int(metadata["step"]))
    except (SafetensorError, ValueError, KeyError) as error:
        raise UserError(f"{path} is damaged ({error}). Copy or export it again.") from None
