"""Opening a shard's bytes from a file, a server, the Hub or a command, never waiting for ever."""

import base64
import gzip
import http.client
import io
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.error import HTTPError
from urllib.parse import unquote_to_bytes
from urllib.request import Request, urlopen

from gencore.hub import gated_error
from gencore.secrets import LOGIN, REMOTE

MAX_RETRY_AFTER = 600.0
_CHUNK = 1 << 16

_Chunks = Generator[bytes, None, None]


@contextmanager
def open_shard(address: str, timeout: float) -> Iterator[Any]:
    """A shard's bytes, unzipped. A failure or a stall raises `OSError` from a read."""
    with ExitStack() as stack:
        if address.startswith(REMOTE):
            fetch = {"pipe": _run, "hf": _from_hub}.get(address.partition(":")[0], _download)
            chunks = stack.enter_context(closing(fetch(address, timeout)))
            stream: Any = io.BufferedReader(_ChunkFile(chunks), _CHUNK)
        else:
            stream = stack.enter_context(open(address, "rb"))
        # Unlike tarfile's own unzipping, this checks the CRC and reads joined files.
        yield gzip.GzipFile(fileobj=stream) if stream.peek(1)[:1] == b"\x1f" else stream


def retry_after(address: str, error: Exception) -> float | None:
    """The seconds that a server asks for before another try; None if another is of no use."""
    if not isinstance(error, HTTPError):
        return 0 if address.startswith(REMOTE) else None
    if error.code < 500 and error.code not in (408, 429):
        return None
    if (asked := error.headers.get("Retry-After", "0").strip()).isdecimal():
        return min(int(asked), MAX_RETRY_AFTER)
    with suppress(ValueError):
        return min(max(parsedate_to_datetime(asked).timestamp() - time.time(), 0), MAX_RETRY_AFTER)
    return 0


class _ChunkFile(io.RawIOBase):
    def __init__(self, chunks: _Chunks) -> None:
        self._chunks, self._rest = chunks, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._rest or next(self._chunks, b"")
        count = min(len(data), len(buffer))
        buffer[:count], self._rest = data[:count], data[count:]
        return count


def _download(url: str, timeout: float) -> _Chunks:
    """A reply that is cut short goes on from the byte that it had reached."""
    given, version = 0, None
    login = LOGIN.match(url, url.index("://") + 3)
    request = Request((url.replace(login[0], "", 1) if login else url).replace(" ", "%20"))
    if login:
        secret = base64.b64encode(unquote_to_bytes(login[1] + ":" * (":" not in login[1])))
        request.add_unredirected_header("Authorization", f"Basic {secret.decode()}")
    while True:
        with urlopen(request, timeout=timeout) as reply:
            if given and reply.headers["ETag"] != version:
                raise OSError("the file changed on the server while it was read")
            version, before = reply.headers["ETag"], given
            position = given if reply.status == 206 else 0  # A server may ignore Range.
            try:
                while data := reply.read1(_CHUNK):
                    position += len(data)
                    if position > given:
                        yield data[given - position :]
                        given = position
                if not reply.length:
                    return
                raise ConnectionError("the reply was cut short")
            except (OSError, http.client.HTTPException):
                if given == before:
                    raise
        request.add_header("Range", f"bytes={given}-")


def _from_hub(address: str, _timeout: float) -> _Chunks:
    """The Hub's client has its own timeouts. It sends the user's token, and resumes."""
    from huggingface_hub import HfFileSystem

    try:
        file = HfFileSystem().open(address, "rb", block_size=0)
        while data := file.read(_CHUNK):
            yield data
    except Exception as error:  # The client's HTTP library has errors of its own.
        reason = " ".join(str(error).split())
        raise gated_error(error, address, "dataset") or OSError(reason) from None


def _run(address: str, timeout: float) -> _Chunks:
    """A command's output, whose end is an error unless the command succeeded."""
    command, owner, poll = address.removeprefix("pipe:"), os.getpid(), select.poll()
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "bufsize": 0}
    with (
        tempfile.TemporaryFile() as errors,
        # In a session of its own, the command outlives a Ctrl-C until the trainer has saved.
        subprocess.Popen(
            command, shell=True, stderr=errors, start_new_session=True, **pipes
        ) as job,
    ):
        assert job.stdout is not None
        poll.register(job.stdout, select.POLLIN)
        try:
            while poll.poll(min(timeout * 1000, 2**31 - 1)):
                if not (data := os.read(job.stdout.fileno(), _CHUNK)):
                    break
                yield data
            else:
                raise TimeoutError(f"the command sent nothing for {timeout:g} s")
            if status := job.wait(timeout):
                errors.seek(max(0, errors.seek(0, os.SEEK_END) - 300))
                said = " ".join(errors.read().decode(errors="replace").split())
                raise OSError(f"the command ended with status {status}" + (said and f": {said}"))
        except subprocess.TimeoutExpired:
            raise TimeoutError("the command closed its output but did not end") from None
        finally:
            if os.getpid() == owner:  # A forked copy must leave the command running.
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(job.pid, signal.SIGKILL)
