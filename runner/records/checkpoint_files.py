"""The names of checkpoints. Workers write and read them; only the supervisor deletes them."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

from macml.runner.records import file_names

_NAME = re.compile(r"fit-(\d+)-step-(\d+)\.npz")


def path_of(folder: Path, fit: int, step: int) -> Path:
    return folder / file_names.CHECKPOINTS / f"fit-{fit}-step-{step:09d}.npz"


def on_disk(folder: Path) -> dict[tuple[int, int], Path]:
    """Checkpoints by fit call and step, oldest first."""
    matches = ((_NAME.fullmatch(path.name), path) for path in (folder / file_names.CHECKPOINTS).glob("*.npz"))
    return dict(sorted(((int(name[1]), int(name[2])), path) for name, path in matches if name))


def discard(folder: Path, unwanted: Callable[[tuple[int, int]], bool]) -> None:
    for place, path in on_disk(folder).items():
        if unwanted(place):
            path.unlink(missing_ok=True)
