"""Logs with one JSON value on each line, to which several processes append and which a kill may tear."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def append_lines(path: Path, values: Iterable[Any]) -> None:
    """Append the values to a log that only its owner can read, in a single write."""
    # Each line starts with the line break, so that a torn line spoils no other.
    content = "".join("\n" + json.dumps(value) for value in values).encode()
    # The file is opened for each write, since a script may fork or close descriptors.
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        while content:
            content = content[os.write(descriptor, content) :]
    finally:
        os.close(descriptor)


def read_lines(path: Path, start: int = 0, end: int | None = None) -> list[Any]:
    """Return the values of the whole lines between two byte offsets. A missing log has none."""
    try:
        with path.open("rb") as file:
            file.seek(start)
            content = file.read(-1 if end is None else end - start)
    except FileNotFoundError:
        return []
    with contextlib.suppress(ValueError):  # Parsing all lines at once is five times as fast.
        return json.loads(b"[" + content.strip().replace(b"\n", b",") + b"]")
    values = []
    for line in content.splitlines():
        with contextlib.suppress(ValueError):
            values.append(json.loads(line))
    return values


def size_of(path: Path) -> int:
    """Return the byte offset at which the log's next line will start."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
