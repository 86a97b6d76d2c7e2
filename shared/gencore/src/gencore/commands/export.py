"""What `-export` writes in every package: the model, and a card that carries its settings."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from gencore import installed
from gencore.commands.flags import ExportFlags
from gencore.console import say, warn
from gencore.errors import UserError
from gencore.files import write_text
from gencore.overwriting import Kind, claim_chosen, claim_typed
from gencore.picture_files import save_picture
from gencore.run_folder import MODEL_NAME, is_run
from gencore.runs.history import SPEEDS, History
from gencore.runs.models.saved_model import SavedModel, is_export, run_of, write_model
from gencore.runs.models.torch_files import write_torch_file
from gencore.runs.tensor_files import write_tensors
from gencore.secrets import without_secrets
from gencore.settings import dump_yaml

_MARK = "<!-- Written by gencore. Remove this line to keep your changes from a later export. -->"
_GRID_NAME = "samples.png"
_LOADING = "import {0}\n\nmodel = {0}.load({1})  # or its repository's name on the Hub"


@dataclass(frozen=True)
class DiffusersFolder:
    files: Mapping[str, Mapping[str, Any]]
    """The JSON and safetensors files, by name."""
    example: str
    """Python code that uses the folder, for its card."""
    draw: Callable[[], Image.Image]
    """Makes the card's picture."""


def write_export(
    args: ExportFlags, saved: SavedModel, content: Mapping[str, Any] | DiffusersFolder | None = None
) -> Path:
    """Writes `saved` to `--out` as our model file, with its card.

    With `content`, writes that instead: a mapping as a torch file, or a folder for diffusers.
    """
    if content is None:
        path = _write_model(args, saved)
    elif isinstance(content, DiffusersFolder):
        path = _write_diffusers(args, saved, content)
    else:
        path = _claim(Path(args.out).expanduser(), args, "torch file")
        write_torch_file(content, path)
        _write_card(_card(saved, args.model), Path(f"{path}.md"))
    say(f"Wrote {path}.")
    return path


def _write_model(args: ExportFlags, saved: SavedModel) -> Path:
    """A folder gets the model and its card as the Hugging Face Hub names them."""
    path = Path(args.out).expanduser()
    card = Path(f"{path}.md")
    if path.is_dir() or args.out.endswith("/"):
        if is_run(path):
            raise UserError(f"--out {args.out} is a run's folder. Choose another.")
        path, card = path / MODEL_NAME, path / "README.md"
        claim_chosen([path], args.overwrite, is_export)
    _claim(path, args, "model file")
    example = _LOADING.format(saved.package.replace("-", "_"), json.dumps(path.name))
    text = _card(saved, args.model, example=example)
    write_model(replace(saved, card=text), path)
    _write_card(text, card)
    return path


def _write_diffusers(args: ExportFlags, saved: SavedModel, content: DiffusersFolder) -> Path:
    folder, files = Path(args.out).expanduser(), content.files
    # diffusers itself saves more keys than we do, so equal keys tell an earlier export of ours.
    is_ours = all(_keys(folder / n) == files[n].keys() for n in files if n.endswith(".json"))
    others = [folder] if folder.is_file() else sorted(folder.glob("[!.]*"))
    if others and not (is_ours or args.overwrite):
        named = next((folder / name for name in files if (folder / name).exists()), others[0])
        raise UserError(
            f"--out {args.out} holds other files, such as {named}. Give a new or empty folder, or "
            "add --overwrite."
        )
    claim_chosen([folder / _GRID_NAME], args.overwrite)
    for name, values in files.items():
        if name.endswith(".json"):
            write_text(folder / name, json.dumps(values, indent=2) + "\n")
        else:
            write_tensors(values, {}, folder / name)
    save_picture(content.draw(), folder / _GRID_NAME)
    parts = {"library": "diffusers", "example": content.example, "picture": _GRID_NAME}
    _write_card(_card(saved, args.model, **parts), folder / "README.md")
    return folder


def _claim(path: Path, args: ExportFlags, kind: Kind) -> Path:
    """`path`, unless writing a `kind` of file there would destroy something else."""
    origin = Path(args.model).expanduser().resolve()
    if path.is_dir():
        raise UserError(f"--out {path} is a folder. Give the name of the file to write.")
    if path.resolve() in (origin, origin / MODEL_NAME) and not args.overwrite:
        raise UserError(
            f"--out {path} is the model that is being exported. Choose another name, or add "
            "--overwrite to replace it."
        )
    claim_typed(path, kind, args.overwrite, ())
    return path


def _keys(path: Path) -> set[str]:
    try:
        return set(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return set()


def _card(saved: SavedModel, origin: str, **parts: str) -> str:
    """Markdown with the Hub's front matter. `parts` are its `library`, `example` and `picture`."""
    loader = jinja2.PackageLoader(__package__, ".")
    templates = jinja2.Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    templates.filters |= {"block": _block, "yaml": lambda tree: dump_yaml(without_secrets(tree))}
    return templates.get_template("model_card.md.jinja").render(
        {"library": saved.package, **parts},
        saved=saved,
        mark=_MARK,
        installed=installed.distribution(saved.package),
        values=sum(tensor.numel() for tensor in saved.tensors.values()),
        logged=_last_logged(saved, Path(origin).expanduser()),
    )


def _last_logged(saved: SavedModel, origin: Path) -> Mapping[str, float]:
    # The log's scores are those of the run's own average, not of one mixed later.
    if saved.ema_width or not is_run(folder := run_of(origin)):
        return {}
    latest = History.read(folder).latest(saved.step)
    return {k: float(f"{v:.5g}") for k, (_, v) in latest.items() if k not in (*SPEEDS, "lr")}


def _block(text: str, language: str) -> str:
    """A fence that nothing in users' text can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _write_card(text: str, path: Path) -> None:
    if path.exists() and _MARK.encode() not in path.read_bytes():
        warn(f"{path} is yours, so the model card was not written over it.")
    else:
        write_text(path, text)
