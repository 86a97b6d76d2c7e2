"""Loading outside models and libraries, with failures put in words that a user can act on."""

import importlib
import logging
import os
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from functools import cache
from pathlib import Path
from textwrap import shorten
from types import ModuleType

import torch

from gencore.errors import RunError, UserError

__all__ = ["fetch_file", "fetching", "is_repository", "require", "split_revision"]

_PATIENCE_SECONDS = 3.0
_FILE_SUFFIXES = {".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".parquet", ".tar", ".tgz"}
_FILE_SUFFIXES |= {".gz", ".bz2", ".xz"}


def require(module: str, pip_name: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"This needs {pip_name}, which cannot be imported ({_reason(error)}). "
            f"Install it with: pip install {pip_name}"
        ) from error


@contextmanager
def fetching(name: str, what: str, *, way_out: str | None = None) -> Iterator[None]:
    """Load the model `name` in this block; `what` is its role, such as "text encoder".

    Any failure becomes one UserError. Libraries keep quiet, apart from download bars on standard
    error, and torch's global generator is left as it was. If the Hub does not answer, its cache
    alone is used. A model that does not come from the Hub brings its own `way_out`.
    """
    from huggingface_hub import constants as hub

    is_from_hub = not _is_local(name) and (way_out is None or what == "dataset")
    try:
        with torch.random.fork_rng(devices=[]), redirect_stdout(sys.stderr), ExitStack() as restore:
            _keep_quiet(restore)
            if is_from_hub and not hub.HF_HUB_OFFLINE and not _answers(hub.ENDPOINT):
                restore.callback(setattr, hub, "HF_HUB_OFFLINE", False)
                hub.HF_HUB_OFFLINE = True
            yield
    except (UserError, RunError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # The libraries raise dozens of unrelated types for a bad model.
        raise gated_error(error, name, what) or UserError(
            f"Cannot load the {what} {name!r}: {_reason(error)}. {way_out or _way_out(name)}"
        ) from error


def is_repository(name: str) -> bool:
    """Whether `name` has the Hub's form, owner/name[@revision], and is no mistyped path."""
    name = split_revision(name)[0]
    owner = name.partition("/")[0]
    has_form = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None
    is_local = owner == "runs" or os.path.lexists(owner)
    return has_form and not is_local and os.path.splitext(name)[1].lower() not in _FILE_SUFFIXES


def split_revision(name: str) -> tuple[str, str | None]:
    """`owner/name@v1` as the name and the revision. A path that exists stays whole."""
    repository, _, revision = name.partition("@")
    return (repository, revision) if revision and not _is_local(name) else (name, None)


def fetch_file(repository: str, file: str) -> Path:
    """One file of a model's repository on the Hub, through the Hub's cache."""
    download = require("huggingface_hub", "huggingface_hub").hf_hub_download
    try:
        with fetching(repository, "model"):
            name, revision = split_revision(repository)
            found = download(name, file, revision=revision) if revision else download(name, file)
            return Path(found)
    except UserError as error:
        asked = f"{repository} is no path here, so the Hub was asked for its {file}"
        raise UserError(f"{asked}. {error}") from error


def gated_error(error: BaseException | None, name: str, what: str) -> UserError | None:
    """The libraries wrap the Hub's error in one of their own, which blames the name."""
    from huggingface_hub.errors import GatedRepoError

    for _ in range(20):  # A chain of errors may be a cycle.
        if isinstance(error, GatedRepoError) or "is a gated dataset" in str(error):
            return UserError(
                f"The {what} {name!r} is gated. Accept its terms on its page of the Hugging Face "
                "Hub, then log in with `hf auth login`."
            )
        error = error and (error.__cause__ or error.__context__)
    return None


def _reason(error: Exception) -> str:
    text = str(error).strip()
    if "Weights only load failed" in text:  # torch goes on to advise running the file's code
        return "its file holds more than plain weights, and code from a file is never run"
    if "trust_remote_code" in text:
        return "it needs code from its repository, which is never run"
    if "cannot find the requested files in the local cache" in text:
        return "it cannot be downloaded, and is not in the local cache"
    first_line = text.splitlines()[0] if text else type(error).__name__
    return shorten(first_line, 300, placeholder=" [...]").rstrip(".:")


def _is_local(name: str) -> bool:
    path = name.partition("/")[2] if name.startswith("open_clip:") else name
    return "local-dir:" in name or path.startswith(("/", ".", "~")) or os.path.exists(path)


def _way_out(name: str) -> str:
    if _is_local(name):
        return "Check that the path holds a whole model of this kind, with its weights."
    return (
        "Check the name and the connection (a private model needs `hf auth login`), "
        "or download the model on another machine and give its path instead."
    )


@cache
def _answers(endpoint: str) -> bool:
    """Asked once, since the libraries would wait for minutes before they look in the cache."""
    from huggingface_hub import get_session

    statuses = []

    def ask() -> None:
        with suppress(Exception):  # The client's HTTP library has errors of its own.
            statuses.append(get_session().head(endpoint, timeout=_PATIENCE_SECONDS).status_code)

    thread = threading.Thread(target=ask, daemon=True)  # No timeout covers the name's resolution.
    thread.start()
    thread.join(_PATIENCE_SECONDS)
    return bool(statuses) and statuses[0] not in (502, 503, 504)


def _keep_quiet(restore: ExitStack) -> None:
    restore.enter_context(warnings.catch_warnings(action="ignore"))
    restore.callback(logging.disable, logging.root.manager.disable)
    logging.disable()
    if "transformers" in sys.modules:
        from huggingface_hub import utils as hub
        from transformers.utils import logging as bars

        if bars.is_progress_bar_enabled() and not hub.are_progress_bars_disabled():
            restore.callback(bars.enable_progress_bar)
            bars.disable_progress_bar()
            hub.enable_progress_bars()  # A download of gigabytes should not look like a hang.
