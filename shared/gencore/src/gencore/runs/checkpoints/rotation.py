"""A run's checkpoints: saved in the background, rotated, and searched for the newest whole one."""

import copy
import itertools
import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gencore.console import warn
from gencore.errors import RunError, UserError
from gencore.processes import World
from gencore.runs.checkpoints import format as disk
from gencore.training.parallel import full_tensor, shard_like


class Stateful(Protocol):
    def state_dict(self) -> Any:
        """Tensors and JSON values, nested. Called on all ranks; the main rank's is saved."""

    def load_state_dict(self, state: Any, /) -> Any: ...


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """Checkpoints by rising step."""
    # In one look, since a job that is training may rotate them meanwhile.
    _, names, _ = next(os.walk(folder), (None, [], None))
    matches = (re.fullmatch(r"step-(\d+)", name) for name in names)
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def newest_whole(folder: Path) -> Path | None:
    """None if there are no checkpoints. Damaged ones are named in a warning and passed over."""
    damaged: list[str] = []
    for path in reversed(list_checkpoints(folder).values()):
        damage = disk.find_damage(path)
        if damage is None:
            for problem in damaged:
                warn(f"the checkpoint {problem} is damaged; using {path.name}.")
            return path
        if not path.exists():  # rotated away while it was checked, so there is a newer one
            return newest_whole(folder)
        damaged.append(f"{path} ({damage})")
    if damaged:
        raise UserError(
            f"Every checkpoint is damaged: {'; '.join(damaged)}. "
            "Restore one from a backup, or start anew with another --run-dir."
        )
    return None


class Checkpoints:
    """Saves and restores named parts. The files hold whole tensors, so any rank count can load."""

    def __init__(
        self, folder: Path, world: World, parts: Mapping[str, Stateful], keep_last: int
    ) -> None:
        self._folder, self._world, self._parts, self._keep_last = folder, world, parts, keep_last
        self._staged: dict[str, Tensor] = {}  # reused: fresh pages would double the pause
        self.writer = ThreadPoolExecutor(1, "checkpoint")
        """What is handed to it is on the disk before any later checkpoint is."""
        self._writing: Future[None] | None = None

    def restore(self, checkpoint: Path, leave: Collection[str] = ()) -> None:
        # The loader first: other data may have changed the model's shape, and is the true cause.
        for name, part in sorted(self._parts.items(), key=lambda p: not isinstance(p[1], Iterator)):
            if name in leave:
                continue
            state = disk.read_part(checkpoint, name)
            if isinstance(part, nn.Module):
                current = part.state_dict()
                state = {key: shard_like(value, current.get(key)) for key, value in state.items()}
            part.load_state_dict(state)

    def clear_after(self, step: int) -> None:
        """Drop unfinished writes, and move aside the damaged checkpoints that are past `step`."""
        for path in self._folder.glob(disk.aside_of(Path("step-*")).name):
            shutil.rmtree(path)
        for later, path in list_checkpoints(self._folder).items():
            if later > step:
                names = (path.with_name(f"damaged-{n}-{path.name}") for n in itertools.count(1))
                path.rename(next(name for name in names if not name.exists()))

    def save(self, step: int, notes: Mapping[str, Any], *, keep: bool = False) -> None:
        """Copy the state to host memory, and return while it is written. Call on every rank."""
        self.wait()
        parts, staged = {}, {}
        for name, part in self._parts.items():
            parts[name], tensors = disk.split_tensors(part.state_dict(), name)
            for key, tensor in tensors.items():
                tensor = full_tensor(tensor.detach())
                if self._world.is_main:
                    buffer = self._buffer_for(key, tensor)
                    staged[key] = buffer.copy_(tensor, non_blocking=tensor.is_cuda)
        if self._world.is_main:
            if self._world.kind == "cuda":
                torch.cuda.synchronize()  # once, for all of the copies
            self._staged = staged
            state = {**copy.deepcopy(dict(notes)), "step": step, "parts": parts}
            self._writing = self.writer.submit(self._write, step, state, keep)

    def wait(self, *, block: bool = True) -> None:
        """Raise the error of the last write, once it has ended."""
        if self._writing is not None and (block or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    def close(self) -> None:
        self.writer.shutdown()

    def _buffer_for(self, key: str, tensor: Tensor) -> Tensor:
        buffer = self._staged.get(key)
        if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
            return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
        return buffer

    def _write(self, step: int, state: Mapping[str, Any], keep: bool) -> None:
        path = self._folder / f"step-{step:08d}"
        try:
            disk.write_checkpoint(path, self._staged, state, keep=keep)
            self._rotate()
        except OSError as error:
            raise RunError(
                f"Could not save {path}: {error.strerror or error}. Earlier checkpoints are "
                "intact. Mend that, then run the same command to go on."
            ) from None

    def _rotate(self) -> None:
        older = list(list_checkpoints(self._folder).values())[: -self._keep_last]  # none for 0
        for path in older:
            if not (path / disk.KEEP_MARK).exists():
                # Renamed first, so that a kill leaves no half-removed checkpoint.
                shutil.rmtree(path.rename(disk.aside_of(path)))
