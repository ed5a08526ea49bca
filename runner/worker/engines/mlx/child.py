"""The child process: how the worker starts it and asks it things, and how it answers."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, BinaryIO, NoReturn

from macml.runner.reaper import Reaper
from macml.runner.worker.remedies.plugin_block import block_plugins

_START = f"import sys; sys.path[:] = filter(None, sys.path); from {__name__} import serve; serve()"
_SERVER = "macml.runner.worker.engines.mlx.server"
# On an M5, MLX otherwise multiplies float32 with 10 bits, which is 8e-4 off.
_ENVIRONMENT = {"KERAS_BACKEND": "mlx", "MLX_ENABLE_TF32": "0"}
_BUFFER_BYTES = 2 << 20  # macOS gives a socket 8 kB.


class Refused(Exception):
    """The child raised an error, and lives on."""


class Child:
    def __init__(self, on_gpu: bool, on_death: Callable[[int], NoReturn], deadline: float | None) -> None:
        """`on_death` gets its return code. Without a `deadline`, what it prints is evidence of the attempt's."""
        self._socket, theirs = socket.socketpair()
        for end in (self._socket, theirs):
            for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
                with contextlib.suppress(OSError):
                    end.setsockopt(socket.SOL_SOCKET, option, _BUFFER_BYTES)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), "gpu" if on_gpu else "cpu"],
                env=os.environ | _ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                # Not to the terminal, since what the user's code prints as it is traced has been there once.
                stdout=subprocess.DEVNULL if deadline else 2,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
            )
        self.pid, self._on_death = self._process.pid, on_death
        self._reaper, self._line = Reaper(self.pid), self._socket.makefile("rwb")
        self._socket.settimeout(deadline)
        self._owes_an_answer = False
        self.lock = threading.RLock()

    def ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of `Server`."""
        with self.lock:
            try:
                if self._owes_an_answer:  # Ctrl-C cut the wait short, and the script went on.
                    self._answer()
                _send(self._line, (method, arguments))
                self._owes_an_answer = True
                is_error, value = self._answer()
            except (EOFError, ConnectionError, pickle.UnpicklingError):
                self._on_death(self._process.wait())
        if is_error:
            raise Refused(value)
        return value

    def _answer(self) -> Any:
        self._line.peek(1)  # The wait, which alone may be cut short without harm.
        self._owes_an_answer = False
        return pickle.load(self._line)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._reaper.dismiss()
        with contextlib.suppress(OSError):
            self._line.close()
        self._socket.close()


def _send(line: BinaryIO | Any, message: Any) -> None:
    pickle.dump(message, line, protocol=5)  # Which writes an array without a copy.
    line.flush()


def serve() -> None:
    # A signal to the whole process group must leave the worker time to fetch the state and save it.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    line, device = socket.socket(fileno=int(sys.argv[1])).makefile("rwb"), sys.argv[2]
    block_plugins()  # The user's modules may import TensorFlow.
    server: Any = None
    try:
        server = importlib.import_module(_SERVER).Server(on_gpu=device == "gpu")
    except Exception as error:
        failure = error
    while line.peek(1):
        method, arguments = pickle.load(line)
        try:
            if server is None:
                raise failure
            answer = False, getattr(server, method)(*arguments)
        except Exception as error:
            traceback.print_exc()
            answer = True, f"{type(error).__name__}: {error}"
        _send(line, answer)
    os._exit(0)
