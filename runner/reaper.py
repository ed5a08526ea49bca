"""Ends a child process when this one dies, however that happens.

A worker that outlived its supervisor would keep the GPU and write to the run folder. So a small shell waits
on a pipe from this process, and kills the child if the pipe closes without a word.
"""

from __future__ import annotations

import contextlib
import os
import subprocess

# macOS has no parent-death signal, and a thread cannot act while native code holds the GIL. This shell can:
# the pipe that it reads closes when we die.
_SCRIPT = "exec 3<&0; (read -r line <&3 || kill -9 {pid}) &"


class Reaper:
    """A background shell that kills the process `pid` if this process dies before it calls `dismiss`."""

    def __init__(self, pid: int) -> None:
        """Start the shell that kills `pid` when this process dies."""
        reading, self._pipe = os.pipe()
        command = ["/bin/sh", "-c", _SCRIPT.format(pid=pid)]
        quiet = subprocess.DEVNULL
        subprocess.run(command, stdin=reading, stdout=quiet, stderr=quiet, start_new_session=True)
        os.close(reading)
        _open.add(self._pipe)

    def dismiss(self) -> None:
        """End the shell without killing anything.

        Call it once the child has ended, since its pid may be given out again.
        """
        _open.discard(self._pipe)
        with contextlib.suppress(BrokenPipeError):
            os.write(self._pipe, b"\n")
        os.close(self._pipe)


def _close_pipes_in_fork() -> None:
    """Close every reaper's pipe in a forked child, which would otherwise keep the watched processes alive."""
    while _open:
        os.close(_open.pop())


_open: set[int] = set()
os.register_at_fork(after_in_child=_close_pipes_in_fork)
