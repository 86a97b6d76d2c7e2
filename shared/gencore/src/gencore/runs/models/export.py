"""What `-export` writes in every package: the model file, and a card that carries the settings."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from gencore import installed
from gencore.console import warn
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
from gencore.settings.yaml_file import dump_yaml

_MARK = "<!-- Written by gencore. Remove this line to keep your changes from a later export. -->"
_GRID_NAME = "samples.png"


def export_model(
    saved: SavedModel, out: str | Path, model: str | Path, *, overwrite: bool = False
) -> Path:
    """Write the model file and its card. A folder gets them as the Hugging Face Hub names them."""
    path = Path(out).expanduser()
    if path.is_dir() or os.fspath(out).endswith("/"):
        if is_run(path):
            raise UserError(f"--out {out} is a run's folder. Choose another.")
        path, card = path / MODEL_NAME, path / "README.md"
        claim_chosen([path], overwrite, is_export)
    else:
        card = _card_beside(path)
    path = export_path(path, model, kind="model file", overwrite=overwrite)
    module = saved.package.replace("-", "_")
    use = f"import {module}\n\nmodel = {module}.load({json.dumps(path.name)})"
    text = model_card(
        saved, model, _block("python", f"{use}  # or its repository's name on the Hub")
    )
    write_model(replace(saved, card=text), path)
    _write_card(text, card)
    return path


def export_torch(
    content: Mapping[str, Any],
    saved: SavedModel,
    out: str | Path,
    model: str | Path,
    *,
    overwrite: bool = False,
) -> Path:
    """Write `content` as a torch file for the original code, with `saved`'s card beside it."""
    path = export_path(out, model, kind="torch file", overwrite=overwrite)
    write_torch_file(content, path)
    write_card(saved, path, model)
    return path


def export_diffusers(
    files: Mapping[str, Mapping[str, Any]],
    saved: SavedModel,
    out: str | Path,
    model: str | Path,
    *,
    example: str,
    draw: Callable[[], Image.Image],
    overwrite: bool = False,
) -> Path:
    """Write a folder for diffusers: its JSON and safetensors `files` by name, and the card.

    The card shows the Python code `example`, and the picture that `draw` makes.
    """
    folder = Path(out).expanduser()
    # diffusers itself saves more keys than we do, so equal keys tell an earlier export of ours.
    is_ours = all(_keys(folder / n) == files[n].keys() for n in files if n.endswith(".json"))
    others = [folder] if folder.is_file() else sorted(folder.glob("[!.]*"))
    if others and not (is_ours or overwrite):
        named = next((folder / name for name in files if (folder / name).exists()), others[0])
        raise UserError(
            f"--out {out} holds other files, such as {named}. Give a new or empty folder, or add "
            "--overwrite."
        )
    claim_chosen([folder / _GRID_NAME], overwrite)
    for name, content in files.items():
        if name.endswith(".json"):
            write_text(folder / name, json.dumps(content, indent=2) + "\n")
        else:
            write_tensors(content, {}, folder / name)
    save_picture(draw(), folder / _GRID_NAME)
    use = f"{_block('python', example)}\n![Pictures made by this model]({_GRID_NAME})\n"
    _write_card(model_card(saved, model, use, library="diffusers"), folder / "README.md")
    return folder


def write_card(saved: SavedModel, out: Path, model: str | Path) -> None:
    """For an export in another format, which has no room for the settings."""
    card = out / "README.md" if out.is_dir() else _card_beside(out)
    _write_card(model_card(saved, model, None), card)


def export_path(
    out: str | Path, model: str | Path, *, kind: Kind | None = None, overwrite: bool = False
) -> Path:
    """`out` as a path, unless writing a `kind` of file there would destroy something else."""
    path, origin = Path(out).expanduser(), Path(model).expanduser().resolve()
    if path.is_dir():
        raise UserError(f"--out {out} is a folder. Give the name of the file to write.")
    if path.resolve() in (origin, origin / MODEL_NAME) and not overwrite:
        raise UserError(
            f"--out {out} is the model that is being exported. Choose another name, or add "
            "--overwrite to replace it."
        )
    claim_typed(path, kind, overwrite, ())
    return path


def model_card(
    saved: SavedModel, origin: str | Path, use: str | None, library: str | None = None
) -> str:
    """Markdown with the Hub's front matter. `use` is the section on how to load the model."""
    front = dump_yaml({"library_name": library or saved.package, "tags": ["pytorch", "gencore"]})
    lines = ["---", front.rstrip(), "---", _MARK, "", f"# A {saved.package} model", ""]
    lines += _credit(saved.package)
    if use is not None:
        lines += ["## Use", "", use]
    values = sum(tensor.numel() for tensor in saved.tensors.values())
    facts = f"{values:,} values in {len(saved.tensors):,} tensors"
    facts += f", after step {saved.step:,}" * bool(saved.step)
    facts += f", averaged with width {saved.ema_width}" * bool(saved.ema_width)
    lines += [
        "## Weights",
        "",
        f"{facts}.",
        "",
        _block("yaml", dump_yaml(without_secrets(saved.description))),
    ]
    if logged := _last_logged(saved, Path(origin).expanduser()):
        lines += ["## Last logged in training", "", _block("yaml", dump_yaml(logged))]
    unknown = "The weights were converted from a file that does not record its training.\n"
    lines += [
        "## Settings",
        "",
        _block("yaml", dump_yaml(without_secrets(saved.config))) if saved.config else unknown,
    ]
    lines += ["## Limits", "", "The model reflects its training data, whose terms may apply to it."]
    return "\n".join(lines) + "\n"


def _credit(package: str) -> Iterator[str]:
    """From the installed package's summary and links."""
    found = installed.distribution(package)
    if found is not None:
        yield f"{found.metadata['Summary']}. Exported with {package} {found.version}.\n"
        if links := found.metadata.get_all("Project-URL"):
            yield "".join("- {}: <{}>\n".format(*link.split(", ", 1)) for link in links)


def _last_logged(saved: SavedModel, origin: Path) -> Mapping[str, float]:
    # The log's scores are those of the run's own average, not of one mixed later.
    if saved.ema_width or not is_run(folder := run_of(origin)):
        return {}
    latest = History.read(folder).latest(saved.step)
    return {k: float(f"{v:.5g}") for k, (_, v) in latest.items() if k not in (*SPEEDS, "lr")}


def _block(language: str, text: str) -> str:
    """A fence that nothing in users' text can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}\n"


def _card_beside(path: Path) -> Path:
    return path.with_name(f"{path.name}.md")


def _keys(path: Path) -> set[str]:
    try:
        return set(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return set()


def _write_card(text: str, path: Path) -> None:
    if path.exists() and _MARK.encode() not in path.read_bytes():
        warn(f"{path} is yours, so the model card was not written over it.")
    else:
        write_text(path, text)
