"""Piped input can be read only once, so what a script reads is kept, and read to it again after a restart."""

from __future__ import annotations

import io
import os
import sys
from pathlib import Path
from typing import Any


def record_and_replay(spool: Path) -> None:
    if sys.stdin is not None and not sys.stdin.isatty():
        sys.stdin = io.TextIOWrapper(io.BufferedReader(_Spooled(spool)), sys.stdin.encoding, sys.stdin.errors)


class _Spooled(io.RawIOBase):
    name = "<stdin>"

    def __init__(self, spool: Path) -> None:
        self._spool, self._ended, self._offset = spool, spool.with_suffix(".ended"), 0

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
