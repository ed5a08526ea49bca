"""Where caches live, and how any file is written so that a kill cannot tear it."""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs


def cache_home() -> Path:
    """Return the folder of our cache: `MACML_HOME`, or else the user's cache folder."""
    return Path(os.environ.get("MACML_HOME") or platformdirs.user_cache_dir("macml")).expanduser().absolute()


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yield a scratch path with the same suffix, which takes the place of `path` once it is whole.

    A `private` file may hold secrets, so only its owner can read it.
    """
    scratch = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        if private:
            scratch.touch(0o600)
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def discard_partial(pattern: Path) -> None:
    """Delete what a killed `replacing` left behind. The path's last part may hold a `*`."""
    for scratch in pattern.parent.glob(f".partial-*-{pattern.name}"):
        scratch.unlink(missing_ok=True)


def flush_the_drive(descriptor: int) -> None:
    """Force a file's data onto the disk itself. macOS's fsync leaves data in the drive's own cache, which a
    power cut may write in any order.
    """
    try:
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # type: ignore[attr-defined, unused-ignore]
    except (AttributeError, OSError):  # Another system, or a network volume.
        os.fsync(descriptor)


def write_json(path: Path, value: Any, *, private: bool = False) -> None:
    """Write a value to a JSON file atomically. Only its owner can read a `private` file."""
    with replacing(path, private=private) as scratch:
        scratch.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
