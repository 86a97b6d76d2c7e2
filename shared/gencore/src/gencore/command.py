"""The frame of every command: one message and a known exit status, however it ends."""

import atexit
import errno
import functools
import gc
import json
import math
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from types import FrameType
from typing import Any, NoReturn

from gencore import console
from gencore.errors import RunError, Stopped, UserError
from gencore.ranks import find_placement

__all__ = ["command", "print_scores", "to_json"]

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_BAD_PATH = {errno.EACCES, errno.EEXIST, errno.EISDIR, errno.ENAMETOOLONG, errno.ENOENT}
_BAD_PATH |= {errno.ENOTDIR, errno.EPERM, errno.EROFS}
_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


def command(main: Callable[[], None]) -> Callable[[], None]:
    """Exit 2 on bad input, 75 on a stop signal and 1 on any other failure."""

    @functools.wraps(main)
    def run() -> None:
        collect_less_garbage()
        try:
            console.set_main(find_placement().rank == 0)
            with handling_stop_signals(raise_stopped):
                main()
        except (UserError, RunError) as error:
            _exit(f"error: {error}", error.status)
        except (Stopped, KeyboardInterrupt) as stop:
            for number in STOP_SIGNALS:  # a repeated signal must not change the status
                signal.signal(number, signal.SIG_IGN)
            console.say(str(stop) or str(Stopped()))
            raise SystemExit(Stopped.status) from None
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            if error.errno in _NO_ROOM:
                _exit(f"error: {place}{error.strerror}. Free some space and run it again.", 1)
            if error.errno in _BAD_PATH and place:
                _exit(f"error: {place}{error.strerror}. Check that path.", UserError.status)
            raise

    return run


def print_scores(evaluate: Callable[[], Mapping[str, Any]]) -> None:
    """Print the result as one JSON object: the only thing on standard output, from one rank."""
    with redirect_stdout(sys.stderr):
        scores = evaluate()
    if find_placement().rank == 0:
        print(to_json(scores))


def to_json(values: Mapping[str, Any]) -> str:
    """Strict JSON on one line: NaN and infinity become null."""

    def clean(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: clean(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [clean(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(clean(values))


def collect_less_garbage() -> None:
    """Searching torch's modules for garbage takes a third of a command's start and exit."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


@contextmanager
def handling_stop_signals(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # Python delivers signals to the main thread only
        return
    before = {number: signal.signal(number, handler) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def raise_stopped(_number: int, _frame: object) -> NoReturn:
    """The handler for times when there is nothing to save."""
    raise Stopped


def _exit(message: str, status: int) -> NoReturn:
    console.say(message, every_rank=True)
    raise SystemExit(status)
