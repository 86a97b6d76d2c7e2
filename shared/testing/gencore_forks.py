"""Python processes as forks of one that has imported torch, which spares each of them 4 s.

A fork is a real process, with its own arguments, variables, folder, streams, signals and exit
status. It shares the server's hash seed and is not its caller's child: a test that depends on
either starts a fresh process. FRESH_PROCESSES=1 makes all of them fresh.
"""

import atexit
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

ARE_WANTED = not os.environ.get("FRESH_PROCESSES")
_SERVER = "GENCORE_TEST_FORKS"
_PRELOADED = ["torch._dynamo", "torch.distributed.checkpoint", "PIL.Image", "tyro", "yaml"]
_PRELOADED += ["gencore.runs:Run", "gencore.data:open_source", "gencore.demo:Scenes"]


class Fork:
    """As much of `subprocess.Popen` as the tests and `--nproc` use. Its output is text."""

    def __init__(self, command, *, env, cwd=".", stdin=None, capture=False, own_group=False):
        self.args, self.returncode = list(map(str, command)), None
        pipes = {number: os.pipe() for number in [0] * bool(stdin) + [1, 2] * capture}
        theirs = [pipes[n][n > 0] if n in pipes else n for n in range(3)]
        self._server = socket.socket(socket.AF_UNIX)
        self._server.connect(_server_address())
        socket.send_fds(self._server, [b"."], theirs)
        request = {"command": self.args, "env": {**env, _SERVER: _server_address()}}
        request |= {"cwd": os.path.abspath(cwd), "group": 0 if own_group else os.getpgrp()}
        self._server.sendall(json.dumps(request).encode() + b"\n")
        for number in pipes:
            os.close(theirs[number])
        self.pid = self._number()
        self._stdin = os.fdopen(pipes[0][1], "w") if stdin else None
        self._readers = ThreadPoolExecutor(2)
        self._outputs = [self._readers.submit(_read, pipes[n][0]) for n in (1, 2) if capture]

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._server], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = self._number()
            self._server.close()
        return self.returncode

    def communicate(self, timeout=None):
        """It returns only when every process that holds the pipes has ended."""
        if self._stdin:
            self._stdin.close()
        self.wait(timeout)
        return tuple(output.result(timeout) for output in self._outputs) or (None, None)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _number(self):
        return int(self._server.recv(16, socket.MSG_WAITALL))


FOR_RANKS = SimpleNamespace(Popen=Fork, PIPE=subprocess.PIPE)
"""Stands for `subprocess` in the module that starts the ranks of `--nproc`."""


def _read(descriptor):
    with os.fdopen(descriptor) as stream:
        return stream.read()


def _server_address():
    """The server starts with the first fork, and ends with the process that asked for that."""
    if _SERVER not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="forks-")
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address := os.path.join(folder.name, "socket"))
            listener.listen()
            server = subprocess.Popen(
                [sys.executable, __file__, str(listener.fileno())],
                env={**os.environ, "OMP_NUM_THREADS": "1"},
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
            )
        atexit.register(lambda: (server.kill(), server.communicate(), folder.cleanup()))
        os.environ[_SERVER] = address
    return os.environ[_SERVER]


def _serve(listener):
    """Returns only in a new fork, with its command. Another fork waits for it and reports."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if os.fork():
            client.close()
            continue
        listener.close()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        streams = socket.recv_fds(client, 1, 3)[1]
        with client.makefile() as lines:
            request = json.loads(lines.readline())
        if not (pid := os.fork()):
            os.setpgid(0, request["group"])
            client.sendall(b"%16d" % os.getpid())
            client.close()
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
                os.close(stream)
            sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)  # the old one seeks
            os.chdir(request["cwd"])
            os.environ.clear()
            os.environ.update(request["env"])
            return request["command"]
        for stream in streams:
            os.close(stream)
        with suppress(BrokenPipeError):
            client.sendall(b"%16d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    raise SystemExit


def _become(command):
    """`command` is a script, or Python with a script or with `-m MODULE`."""
    import numpy
    import torch

    from gencore.processes import launch

    torch.seed(), numpy.random.seed()  # or all forks would draw alike, and hide a missing seed
    launch.subprocess = FOR_RANKS
    del sys.path[0]
    words = [word for word in command[command[0] == sys.executable :] if word != "-P"]
    sys.argv = words[words[0] == "-m" :]
    if words[0] == "-m":
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    for name in _PRELOADED:
        pkgutil.resolve_name(name)
    _become(_serve(socket.socket(fileno=int(sys.argv[1]))))
