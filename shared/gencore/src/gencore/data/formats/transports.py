"""Opening a shard's bytes from a file, a server, the Hub or a command, never waiting for ever."""

import gzip
import http.client
import io
import os
import select
import signal
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import IO, Any

from gencore.data.formats.addresses import REMOTE

MAX_RETRY_AFTER = 600.0


@contextmanager
def open_shard(address: str, timeout: float) -> Iterator[Any]:
    """A shard's bytes, unzipped. A failure or a stall raises `OSError` from a read."""
    with ExitStack() as stack:
        stream: Any
        if address.startswith("pipe:"):
            stream = stack.enter_context(_command_output(address.removeprefix("pipe:"), timeout))
        elif address.startswith(REMOTE):
            raw = _HubFile(address) if address.startswith("hf:") else _Download(address, timeout)
            stream = stack.enter_context(io.BufferedReader(raw, 1 << 16))
        else:
            stream = stack.enter_context(open(address, "rb"))
        if stream.peek(1)[:1] == b"\x1f":
            # Unlike tarfile's own unzipping, this checks the CRC and reads joined files.
            stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
        yield stream


def retry_after(address: str, error: Exception) -> float | None:
    """The seconds that a server asks for before another try; None if another is of no use."""
    if not isinstance(error, urllib.error.HTTPError):
        return 0 if address.startswith(REMOTE) else None
    if error.code < 500 and error.code not in (408, 429):
        return None
    asked = error.headers.get("Retry-After", "0").strip()
    try:
        wait = (
            int(asked)
            if asked.isdigit()
            else parsedate_to_datetime(asked).timestamp() - time.time()
        )
    except ValueError:
        return 0
    return min(max(wait, 0), MAX_RETRY_AFTER)


class _Download(io.RawIOBase):
    """A reply's body. One that is cut short goes on from the byte that it had reached."""

    _reply: Any = None

    def __init__(self, url: str, timeout: float) -> None:
        self._url, self._timeout = url.replace(" ", "%20"), timeout
        self._position = self._opened_at = 0
        self._reply = urllib.request.urlopen(self._url, timeout=timeout)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._reply.read1(len(buffer))
            if not data and self._reply.length:
                raise ConnectionError("the reply was cut short")
        except (OSError, http.client.HTTPException):
            if self._position == self._opened_at:
                raise
            self._go_on()
            return self.readinto(buffer)
        self._position += len(data)
        buffer[: len(data)] = data
        return len(data)

    def _go_on(self) -> None:
        version, self._opened_at = self._reply.headers["ETag"], self._position
        self._reply.close()
        request = urllib.request.Request(self._url, headers={"Range": f"bytes={self._position}-"})
        self._reply = urllib.request.urlopen(request, timeout=self._timeout)
        if self._reply.headers["ETag"] != version:
            raise OSError("the file changed on the server while it was read")
        left = 0 if self._reply.status == 206 else self._position  # A server may ignore Range.
        while left:
            if not (passed := len(self._reply.read(min(left, 1 << 20)))):
                raise ConnectionError("the reply was cut short")
            left -= passed

    def close(self) -> None:
        if self._reply is not None:
            self._reply.close()
        super().close()


class _HubFile(io.RawIOBase):
    """The Hub's client sends the user's token, waits when it is told to, and resumes."""

    _file: Any = None

    def __init__(self, address: str) -> None:
        self._address = address

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        from huggingface_hub import HfFileSystem

        from gencore.hub import gated_error

        try:
            self._file = self._file or HfFileSystem().open(self._address, "rb", block_size=0)
            data = self._file.read(len(buffer))
        except Exception as error:  # The client's HTTP library has errors of its own.
            raise gated_error(error, self._address, "dataset") or OSError(
                " ".join(str(error).split())
            ) from None
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._file = None  # Only then does the client let go of its connection.
        super().close()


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
