"""Piped input can be read only once, so what a script reads is kept, and read to it again after a restart."""

from __future__ import annotations

import io
import os
import sys
from pathlib import Path
from typing import Any

from macml.runner.records import file_names


def record_and_replay(folder: Path) -> None:
    if sys.stdin is not None and not sys.stdin.isatty():
        sys.stdin = io.TextIOWrapper(
            io.BufferedReader(_Spooled(folder)), sys.stdin.encoding, sys.stdin.errors
        )


def forget(folder: Path) -> None:
    for name in (file_names.STDIN, file_names.STDIN_ENDED):
        (folder / name).unlink(missing_ok=True)


class _Spooled(io.RawIOBase):
    name = "<stdin>"

    def __init__(self, folder: Path) -> None:
        self._spool, self._ended, self._offset = folder / file_names.STDIN, folder / file_names.STDIN_ENDED, 0

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 0

    def readinto(self, buffer: Any) -> int:
        with self._spool.open("a+b") as kept:
            kept.seek(self._offset)
            data = kept.read(len(buffer))
            if not data and not self._ended.exists():
                data = os.read(0, len(buffer))
                kept.write(data)
                if not data:
                    self._ended.touch()
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)
