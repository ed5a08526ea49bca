"""Treats a regular file to which standard output alone is redirected as one of the script's files.

After a restart the script prints everything again, so the file is first cut back to where this command began. A
terminal, a pipe or a file shared with standard error is a log, and keeps everything.

Several programs may append to one file with `>>`. There the script writes through a pipe, so that its bytes can be
counted, and the file is cut back only if it has gained nothing else.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import stat
import threading

STDOUT = 1
_STDERR = 2
_WAIT_SECONDS = 0.1


def is_a_file_of_its_own() -> bool:
    """Return whether standard output is a regular file, and another one than standard error."""
    try:
        output = os.fstat(STDOUT)
        return stat.S_ISREG(output.st_mode) and not os.path.samestat(output, os.fstat(_STDERR))
    except OSError:
        return False


class RedirectedStdout:
    """The file behind this process's standard output, for the length of one command."""

    def __init__(self) -> None:
        appends = bool(fcntl.fcntl(STDOUT, fcntl.F_GETFL) & os.O_APPEND)
        self._start = os.fstat(STDOUT).st_size if appends else os.lseek(STDOUT, 0, os.SEEK_CUR)
        self._relay = _CountingRelay() if appends else None

    @property
    def descriptor(self) -> int:
        """What a worker gets as its standard output."""
        return STDOUT if self._relay is None else self._relay.inlet

    def cut_back(self) -> bool:
        """Remove what the script has printed, and return True. Returns False if others have written there too."""
        size = os.lseek(STDOUT, 0, os.SEEK_CUR) if self._relay is None else self._start + self._relay.drain()
        if os.fstat(STDOUT).st_size != size:
            return False
        os.ftruncate(STDOUT, self._start)
        os.lseek(STDOUT, self._start, os.SEEK_SET)
        if self._relay is not None:
            self._relay.count = 0
        return True

    def close(self) -> None:
        """Pass on the last of the script's output."""
        if self._relay is not None:
            self._relay.close()


class _CountingRelay:
    """Copies all that is written to `inlet` to standard output, and counts it."""

    def __init__(self) -> None:
        self._outlet, self.inlet = os.pipe()
        self.count = 0
        self._lock = threading.Lock()
        self._is_closing = False
        self._thread = threading.Thread(target=self._copy_until_closed, name="stdout", daemon=True)
        self._thread.start()

    def drain(self) -> int:
        """Copy what is waiting in the pipe, and return the count."""
        with self._lock:
            while select.select([self._outlet], [], [], 0)[0]:
                data = os.read(self._outlet, 1 << 16)
                with contextlib.suppress(OSError):  # The journal reports a full disk.
                    while data:
                        written = os.write(STDOUT, data)
                        self.count += written
                        data = data[written:]
            return self.count

    def close(self) -> None:
        """Copy the rest, and close the pipe."""
        self._is_closing = True
        self._thread.join()
        self.drain()
        os.close(self.inlet)
        os.close(self._outlet)

    def _copy_until_closed(self) -> None:
        """Copy the output as it comes."""
        while not self._is_closing:
            select.select([self._outlet], [], [], _WAIT_SECONDS)
            self.drain()
