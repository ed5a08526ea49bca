"""Keeps once what several trials of a sweep have in common."""

from __future__ import annotations

import contextlib
import filecmp
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from macml.runner.records.undo_log import PathHistory, copy_whole, stamp_of

# Anything smaller is cheap to make again, and may be a marker whose presence makes a trial skip its work.
_SMALLEST_DOWNLOAD = 256 << 10
_MOST_TRIALS_COMPARED = 4


def downloads_among(histories: Mapping[str, PathHistory]) -> set[str]:
    """Return the paths that may stay in the project for the later trials.

    A download stays whole or not at all: only if its paths are new, and nothing else has written to them or beside them.
    """
    by_download: dict[int, list[str]] = defaultdict(list)
    for path, history in histories.items():
        for number in history.downloads - {None}:
            by_download[abs(number or 0)].append(path)
    staying: set[str] = set()
    for number, paths in by_download.items():
        times = [change.time for path in paths for change in histories[path].changes]
        first, last = min(times), max(times)
        involved = [
            history
            for history in histories.values()
            if any(first <= change.time <= last for change in history.changes)
        ]
        is_apart = all(one.downloads == {number} and one.changes[0].found is None for one in involved)
        size = sum(stamp.size for stamp in map(stamp_of, paths) if stamp is not None)
        if is_apart and size >= _SMALLEST_DOWNLOAD:
            staying.update(paths)
    return staying


def link_equal_files(files: Path, of_other_trials: Iterable[Path]) -> None:
    """Replace each large file of one trial by a hard link, if another trial has the same file at the same path."""
    others = [folder for folder in of_other_trials if folder != files][:_MOST_TRIALS_COMPARED]
    for path in list(files.rglob("*")) if others else ():
        stamp = stamp_of(path)
        if stamp is None or stamp.kind != "file" or stamp.size < _SMALLEST_DOWNLOAD:
            continue
        for twin in (folder / path.relative_to(files) for folder in others):
            with contextlib.suppress(OSError):
                if not twin.is_symlink() and filecmp.cmp(path, twin, shallow=False):
                    copy_whole(twin, path, by_link=True)
                    break
