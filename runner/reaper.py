"""Ends a child process when this one dies, however that happens."""

from __future__ import annotations

import contextlib
import os
import subprocess

# macOS has no parent-death signal, and a thread cannot act while native code holds the GIL. This shell can:
# the pipe that it reads closes when we die.
_SCRIPT = "exec 3<&0; (read -r line <&3 || kill -9 {pid}) &"


class Reaper:
    def __init__(self, pid: int) -> None:
        reading, self._pipe = os.pipe()
        command, quiet = ["/bin/sh", "-c", _SCRIPT.format(pid=pid)], subprocess.DEVNULL
        subprocess.run(command, stdin=reading, stdout=quiet, stderr=quiet, start_new_session=True)
        os.close(reading)
        _open.add(self._pipe)

    def dismiss(self) -> None:
        """Once the child has ended, since its number may be given out again."""
        _open.discard(self._pipe)
        with contextlib.suppress(BrokenPipeError):
            os.write(self._pipe, b"\n")
        os.close(self._pipe)


def _let_go() -> None:
    """A fork that kept the pipes would keep the children alive."""
    while _open:
        os.close(_open.pop())


_open: set[int] = set()
os.register_at_fork(after_in_child=_let_go)
