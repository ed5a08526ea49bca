"""Decides when a process copies a file before it changes it."""

from __future__ import annotations

import os
from pathlib import Path

from macml.runner.records.undo_log import Stamp, UndoLog, copy_whole

_MOST_VERSIONS = 3


class Backups:
    """Backs each file up before its first change, and again before the first change after each `start_period`."""

    def __init__(self, log: UndoLog) -> None:
        self._log = log
        self._done: set[str] = set()
        self._versions: dict[str, list[Path]] = {}
        self._linked: dict[int, Path] = {}
        """By inode, the backups that are only links to a file which may live on under another name."""

    def start_period(self) -> None:
        """Note that the supervisor may go back to this moment, so each file's next change needs a backup again."""
        self._done.clear()

    def before_change(self, path: str, found: Stamp | None, *, in_place: bool) -> None:
        """Keep what is at `path`. A change that is not `in_place` only takes the name away from the content."""
        is_first = path not in self._done
        self._done.add(path)
        if found is None or found.kind == "folder":
            return
        inode = os.lstat(path).st_ino
        link = self._linked.pop(inode, None) if in_place else None
        if link is not None and os.path.lexists(link):
            copy_whole(link, link)
        backup = self._log.back_up(path, found, by_link=not in_place) if is_first else None
        if backup is None:
            return
        if not in_place:
            self._linked[inode] = backup
        versions = self._versions.setdefault(path, [])
        if backup not in versions:
            versions.append(backup)
        if len(versions) > _MOST_VERSIONS:  # The first stays, for a restart from the beginning.
            versions.pop(1).unlink(missing_ok=True)
