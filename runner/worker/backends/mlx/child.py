"""The child process: how the worker starts it and asks it things, and how it answers."""

from __future__ import annotations

import contextlib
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
_SERVER = "macml.runner.worker.backends.mlx.server"
# On an M5, MLX otherwise multiplies float32 with 10 bits, which is 8e-4 off.
_ENVIRONMENT = {"KERAS_BACKEND": "mlx", "MLX_ENABLE_TF32": "0"}
_BUFFER_BYTES = 2 << 20  # macOS gives a socket 8 kB.


class CannotMove(Exception):
    """A model's step must stay with TensorFlow. The text says why, as a clause about the model."""


class Refused(Exception):
    """Raised when the child met an error in a call, and lives on."""


class Child:
    """The worker's end of the child process that runs MLX."""

    def __init__(self, on_gpu: bool, on_death: Callable[[int], NoReturn], deadline: float | None) -> None:
        """Start the child process, and connect to it by a socket.

        `on_death` gets its return code. Without a `deadline`, what it prints is evidence of the attempt's.
        """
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
        self.pid = self._process.pid
        self._on_death = on_death
        self._reaper = Reaper(self.pid)
        self._line = self._socket.makefile("rwb")
        self._socket.settimeout(deadline)
        self._owes_an_answer = False
        self.lock = threading.RLock()

    def ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of `Server` in the child, and return its result or raise Refused with its error."""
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
        """Wait for the child's next answer, and return it."""
        self._line.peek(1)  # The wait, which alone may be cut short without harm.
        self._owes_an_answer = False
        return pickle.load(self._line)

    def close(self) -> None:
        """Kill the child process, and close the line to it."""
        self._process.kill()
        self._process.wait()
        self._reaper.dismiss()
        with contextlib.suppress(OSError):
            self._line.close()
        self._socket.close()


def _send(line: BinaryIO | Any, message: Any) -> None:
    """Pickle a message onto the line, and flush it."""
    pickle.dump(message, line, protocol=5)  # Which writes an array without a copy.
    line.flush()


def serve() -> None:
    """Be the child process: answer each call that comes over the socket with a `Server`'s method, until the
    worker hangs up.
    """
    # A signal to the whole process group must leave the worker time to fetch the state and save it.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    line = socket.socket(fileno=int(sys.argv[1])).makefile("rwb")
    device = sys.argv[2]
    block_plugins()  # The user's modules may import TensorFlow.
    server: Any = None
    try:
        # Only now, since it imports Keras and MLX, and a failure is to be given as the answer to each call.
        from macml.runner.worker.backends.mlx.server import Server

        server = Server(on_gpu=device == "gpu")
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
