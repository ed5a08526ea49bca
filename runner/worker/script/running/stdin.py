"""Piped input can be read only once, so what a script reads is kept, and read to it again after a restart."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from macml.runner.records import file_names


def record_and_replay(folder: Path, on_read: Callable[[bytes], None]) -> None:
    """Keep piped input in `folder` as the script reads it. `on_read` is shown each piece."""
    if sys.stdin is not None and not sys.stdin.isatty():
        sys.stdin = io.TextIOWrapper(
            io.BufferedReader(_SpooledInput(folder, on_read)), sys.stdin.encoding, sys.stdin.errors
        )


def forget(folder: Path) -> None:
    """Delete the input that was kept, once no restart can need it."""
    for name in (file_names.STDIN, file_names.STDIN_ENDED):
        (folder / name).unlink(missing_ok=True)


class _SpooledInput(io.RawIOBase):
    """Reads what earlier attempts have kept, and then the real input, which it keeps too."""

    name = "<stdin>"

    def __init__(self, folder: Path, on_read: Callable[[bytes], None]) -> None:
        self._spool = folder / file_names.STDIN
        self._ended = folder / file_names.STDIN_ENDED
        self._on_read = on_read
        self._offset = 0

    def readable(self) -> bool:
        """Return True, since this is an input."""
        return True

    def fileno(self) -> int:
        """Return the descriptor of the real standard input."""
        return 0

    def readinto(self, buffer: Any) -> int:
        """Fill the buffer from the kept input, or else from the real one, and return the count."""
        with self._spool.open("a+b") as kept:
            kept.seek(self._offset)
            data = kept.read(len(buffer))
            if not data and not self._ended.exists():
                data = os.read(0, len(buffer))
                kept.write(data)
                if not data:
                    self._ended.touch()
        self._on_read(data)
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)
