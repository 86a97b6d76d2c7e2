"""Opening a shard's bytes from a file, a web server or a command, never waiting for ever."""

import gzip
import io
import os
import select
import signal
import subprocess
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

REMOTE = ("http://", "https://", "pipe:")
WITHHELD = "(a command, withheld)"
"""Stands in a model's settings for data that a command gave."""


@contextmanager
def open_shard(address: str, timeout: float) -> Iterator[Any]:
    """A shard's bytes, unzipped. A failure or a stall raises `OSError` from a read."""
    with ExitStack() as stack:
        stream: Any
        if address.startswith("pipe:"):
            stream = stack.enter_context(_command_output(address.removeprefix("pipe:"), timeout))
        elif address.startswith(REMOTE):
            url = address.replace(" ", "%20")
            stream = stack.enter_context(urllib.request.urlopen(url, timeout=timeout))
        else:
            stream = stack.enter_context(open(address, "rb"))
        if stream.peek(1)[:1] == b"\x1f":
            # Unlike tarfile's own unzipping, this checks the CRC and reads joined files.
            stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
        yield stream


class _Output(io.RawIOBase):
    """A command's output, whose end is an error unless the command succeeded."""

    def __init__(self, process: subprocess.Popen[bytes], errors: IO[bytes], timeout: float) -> None:
        assert process.stdout is not None
        self._process, self._errors, self._timeout = process, errors, timeout
        self._descriptor = process.stdout.fileno()
        self._poll = select.poll()
        self._poll.register(self._descriptor, select.POLLIN)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._poll.poll(min(self._timeout * 1000, 2**31 - 1)):
            raise TimeoutError(f"the command sent nothing for {self._timeout:g} s")
        count = os.readv(self._descriptor, [buffer])
        if count == 0:
            self._check_status()
        return count

    def _check_status(self) -> None:
        try:
            status = self._process.wait(self._timeout)
        except subprocess.TimeoutExpired:
            raise TimeoutError("the command closed its output but did not end") from None
        if status != 0:
            self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - 300))
            said = " ".join(self._errors.read().decode(errors="replace").split())
            raise OSError(f"the command ended with status {status}" + (said and f": {said}"))


@contextmanager
def _command_output(command: str, timeout: float) -> Iterator[io.BufferedReader]:
    with (
        tempfile.TemporaryFile() as errors,
        # In a session of its own, the command outlives a Ctrl-C until the trainer has saved.
        subprocess.Popen(
            command,
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
        ) as process,
    ):
        owner = os.getpid()
        try:
            yield io.BufferedReader(_Output(process, errors, timeout), 1 << 16)
        finally:
            if os.getpid() == owner:  # A forked copy must leave the command running.
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)


def may_run_command(data: str) -> bool:
    """After `::`, braces can spell `pipe:` too."""
    return "pipe:" in data or ("://" in data and "::" in data)
