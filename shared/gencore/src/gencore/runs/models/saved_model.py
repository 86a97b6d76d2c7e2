"""A trained model as one safetensors file, and the same from a run folder or a checkpoint."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from gencore.errors import UserError
from gencore.hub import fetch_file, is_repository
from gencore.processes import mark_each_call
from gencore.run_folder import CONFIG_NAME, METRICS_NAME, MODEL_NAME, is_run
from gencore.runs.checkpoints import format as disk
from gencore.runs.checkpoints.ema_snapshots import mix
from gencore.runs.checkpoints.rotation import list_checkpoints, newest_whole
from gencore.runs.tensor_files import is_safetensors, write_tensors
from gencore.secrets import WITHHELD, may_run_command, without_secrets
from gencore.settings import read_yaml

M = TypeVar("M", bound=nn.Module)

FORMAT = 1


@dataclass(frozen=True)
class SavedModel:
    package: str
    tensors: dict[str, Tensor]
    description: dict[str, Any]
    """What the package needs to rebuild the model around the tensors; JSON."""
    config: dict[str, Any] = field(default_factory=dict)
    """The settings of the run that trained it; empty for converted weights."""
    step: int = 0
    ema_width: float | None = None
    """The width of an average that was mixed after training."""
    card: str = ""
    """An export's model card, in Markdown."""

    def about(self) -> dict[str, Any]:
        """Which weights these are, to stand beside their scores."""
        return {"step": self.step} | ({"ema_width": self.ema_width} if self.ema_width else {})

    def is_demo(self) -> bool:
        """Whether it was trained on the demo's scenes."""
        return self.config.get("data", "") is None


def write_model(model: SavedModel, path: Path) -> None:
    metadata = {
        "gencore_format": str(FORMAT),
        "package": model.package,
        "step": str(model.step),
        "description": json.dumps(without_secrets(model.description)),
        "config": json.dumps(without_secrets(model.config)),
    }
    metadata |= {"ema_width": str(model.ema_width)} if model.ema_width else {}
    metadata |= {"model_card": model.card} if model.card else {}
    write_tensors(model.tensors, metadata, path)


def read_model(
    path: str | Path, package: str | None, ema_width: float | None = None
) -> SavedModel | None:
    """The newest averaged weights of a run, a checkpoint, an export or a repository on the Hub.

    None if `path` exists but is none of these: it may be a checkpoint of the original code.
    """
    if isinstance(path, str) and is_repository(path):
        if ema_width is not None:
            raise _not_a_run(path)
        path = fetch_file(path, MODEL_NAME)
    path = Path(path).expanduser()
    if not path.exists():
        raise UserError(
            f"{path} does not exist. Give a run folder, an exported file or a checkpoint."
        )
    model = _from_folder(path) if path.is_dir() else _from_export(path)
    if model is not None and package not in (None, model.package):
        raise UserError(f"{path} holds a {model.package} model. Use that package's commands.")
    if ema_width is not None:
        if model is None or not is_run(run_of(path)):
            raise _not_a_run(path)
        step, mixed = mix(run_of(path), ema_width, until=model.step)
        model = replace(model, tensors=model.tensors | mixed, step=step, ema_width=ema_width)
    return model and replace(model, config=without_commands(model.config))


def _not_a_run(path: str | Path) -> UserError:
    return UserError(
        f"--ema-width needs the folder of a run with --post-hoc-ema, and {path} is none. "
        "Give that folder, or leave out --ema-width."
    )


def run_of(path: Path) -> Path:
    """The run that a checkpoint lies in; any other path as it is."""
    place = path.resolve()
    return place.parent.parent if place.parent.name == "checkpoints" and place.is_dir() else path


def without_commands(settings: Any) -> Any:
    """Commands evaluate on the data that a model names, and a model may come from anyone."""
    if isinstance(settings, dict):
        return {key: without_commands(value) for key, value in settings.items()}
    if isinstance(settings, list):
        return list(map(without_commands, settings))
    return WITHHELD if isinstance(settings, str) and may_run_command(settings) else settings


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


def load_into(
    create: Callable[[], M], tensors: Mapping[str, Tensor], origin: str | Path, device: Any
) -> M:
    """A frozen model with these weights. Its initialisation is skipped, which takes long."""
    with torch.device("meta"):
        model = create()
    load_weights(model.to_empty(device=device), tensors, origin)
    mark_each_call(model)
    return model.eval().requires_grad_(False)


def _from_folder(folder: Path) -> SavedModel | None:
    if (folder / disk.STATE).exists() or (folder / disk.HASHES).exists():
        if damage := disk.find_damage(folder):
            raise UserError(f"The checkpoint {folder} is damaged: {damage}. Use an earlier one.")
        return from_checkpoint(folder)
    export = _from_export(folder / MODEL_NAME) if (folder / MODEL_NAME).is_file() else None
    last_step = max(list_checkpoints(folder / "checkpoints"), default=-1)
    if export is not None and export.step >= last_step:
        return _with_address_of_run(export, folder) if is_run(folder) else export
    while checkpoint := newest_whole(folder / "checkpoints"):
        try:
            return from_checkpoint(checkpoint)
        except (OSError, RuntimeError, SafetensorError):
            if checkpoint.exists():  # otherwise a job that is training has just rotated it away
                raise
    if (folder / METRICS_NAME).exists():
        raise UserError(f"The run in {folder} has not saved a checkpoint yet. Let it train longer.")
    return None


def _with_address_of_run(model: SavedModel, folder: Path) -> SavedModel:
    """A model file holds no URL's query, but `-eval` needs it, and the run's settings have it."""
    recorded = model.config.get("data")
    if not (isinstance(recorded, str) and "://" in recorded):
        return model
    data = read_yaml(folder / CONFIG_NAME).get("data")
    is_same = without_secrets(data) == recorded
    return replace(model, config={**model.config, "data": data}) if is_same else model


def is_export(path: Path) -> bool:
    """Whether `-export` wrote this file: a run's own model file has no card."""
    model = _from_export(path) if path.is_file() else None
    return model is not None and bool(model.card)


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
        width = float(metadata["ema_width"]) if "ema_width" in metadata else None
        step, card = int(metadata["step"]), metadata.get("model_card", "")
        return SavedModel(metadata["package"], tensors, description, config, step, width, card)
    except (SafetensorError, ValueError, KeyError) as error:
        raise UserError(f"{path} is damaged ({error}). Copy or export it again.") from None
