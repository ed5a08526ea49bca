"""The names of checkpoints. Workers write and read them; only the supervisor deletes them."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

from macml.runner.records import file_names

_NAME = re.compile(r"fit-(\d+)-step-(\d+)\.npz")
_ASIDE = ".uncounted"


def path_of(folder: Path, fit: int, step: int) -> Path:
    """Return the path of the checkpoint for this fit call and step in a run folder."""
    return folder / file_names.CHECKPOINTS / f"fit-{fit}-step-{step:09d}.npz"


def on_disk(folder: Path, suffix: str = "") -> dict[tuple[int, int], Path]:
    """Return the paths of a run's checkpoints by their fit call and step, oldest first."""
    paths = (folder / file_names.CHECKPOINTS).glob(f"*.npz{suffix}")
    matches = ((_NAME.fullmatch(path.name.removesuffix(suffix)), path) for path in paths)
    return dict(sorted(((int(name[1]), int(name[2])), path) for name, path in matches if name))


def discard(folder: Path, unwanted: Callable[[tuple[int, int]], bool], suffix: str = "") -> None:
    """Delete each checkpoint whose fit call and step are `unwanted`."""
    for place, path in on_disk(folder, suffix).items():
        if unwanted(place):
            path.unlink(missing_ok=True)


def set_aside(folder: Path, unwanted: Callable[[tuple[int, int]], bool]) -> dict[Path, Path]:
    """Rename the `unwanted` checkpoints, to hide them from workers until a better one is whole, and return
    each one's new path.
    """
    paths = [path for place, path in on_disk(folder).items() if unwanted(place)]
    return {path: path.replace(path.with_name(path.name + _ASIDE)) for path in paths}


def discard_uncounted(folder: Path, unwanted: Callable[[tuple[int, int]], bool]) -> None:
    """Delete the `unwanted` ones among the checkpoints that were set aside."""
    discard(folder, unwanted, _ASIDE)
