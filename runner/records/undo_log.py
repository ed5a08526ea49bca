"""The undo log: a line before each change that a script makes to a file, and a copy of what that change destroys.

The script's processes append to it, and the supervisor reads it to put the disk back. Every Python child of a script
imports this module, so it imports little.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import stat
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from macml.runner.records import file_names

FORMAT = 1
LARGEST_COPY = 1 << 30
_MOST_OF_THE_DISK = 0.25


class Stamp(NamedTuple):
    """What lies at a path. `kind` is "file", "link", "folder" or "other"."""

    kind: str
    size: int = 0
    modified_ns: int = 0


def stamp_of(path: str | Path) -> Stamp | None:
    try:
        found = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode):
        return Stamp("file" if stat.S_ISREG(found.st_mode) else "link", found.st_size, found.st_mtime_ns)
    return Stamp("folder" if stat.S_ISDIR(found.st_mode) else "other")


class Change(NamedTuple):
    time: float
    found: Stamp | None
    """What the path held just before."""


@dataclass
class History:
    """All that the log says of one path."""

    changes: list[Change] = field(default_factory=list)
    writers: set[str] = field(default_factory=set)
    """The threads whose change has no recorded end."""
    left: Stamp | None = None
    """What the latest change to end left there."""
    is_shared: bool = False
    """Something else wrote to it between two of the script's changes."""
    is_database: bool = False
    in_loop: bool = False
    """The body of a `macml.runner.steps` loop wrote it."""


class UndoLog:
    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / file_names.UNDO
        self.lines = self.folder / "changes.jsonl"

    def begin(self, path: str, found: Stamp | None, **facts: bool) -> None:
        self._append({"path": path, "found": found, **facts})

    def end(self, path: str) -> None:
        self._append({"path": path, "left": stamp_of(path)})

    def _append(self, record: dict[str, Any]) -> None:
        record |= {"format": FORMAT, "time": time.time(), "writer": f"{os.getpid()}.{threading.get_ident()}"}
        # Opened for each line, since a script may fork or close descriptors. A torn line spoils no other.
        descriptor = os.open(self.lines, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, b"\n" + json.dumps(record).encode())
        finally:
            os.close(descriptor)

    def copy_of(self, path: str, stamp: Stamp) -> Path:
        return self.folder / hashlib.sha256(json.dumps([path, stamp]).encode()).hexdigest()[:24]

    def back_up(self, path: str, stamp: Stamp, *, by_link: bool = False) -> Path | None:
        """Returns the copy, unless the file is too large. A link will do for a file that only loses its name."""
        copy = self.copy_of(path, stamp)
        if os.path.lexists(copy):
            return copy
        if by_link:
            with contextlib.suppress(OSError):
                os.link(path, copy, follow_symlinks=False)
                return copy
        if stamp.size > min(LARGEST_COPY, _MOST_OF_THE_DISK * shutil.disk_usage(self.folder).free):
            return None
        copy_whole(Path(path), copy)
        return copy

    def histories(self) -> dict[str, History]:
        found: dict[str, History] = {}
        for record in _records(self.lines):
            history = found.setdefault(record["path"], History())
            if "left" in record:
                history.writers.discard(record["writer"])
                history.left = record["left"] and Stamp(*record["left"])
                continue
            stamp = record["found"] and Stamp(*record["found"])
            if history.left and stamp and not history.writers:
                history.is_shared |= stamp != history.left
            history.changes.append(Change(record["time"], stamp))
            history.writers.add(record["writer"])
            history.is_database |= "database" in record
            history.is_shared |= "shared" in record
            history.in_loop |= "in_loop" in record
        return {path: history for path, history in found.items() if history.changes}

    def keep_only(self, paths: dict[str, History]) -> None:
        """Forget all but what these paths first held, and what they hold now."""
        records: list[dict[str, Any]] = []
        for path, history in paths.items():
            first, flags = history.changes[0], {"shared": history.is_shared, "in_loop": history.in_loop}
            common = {"format": FORMAT, "path": path, "time": first.time, "writer": ""}
            records.append(common | {"found": first.found} | {name: on for name, on in flags.items() if on})
            records.append(common | {"left": stamp_of(path)})
        scratch = self.lines.with_suffix(".partial")
        scratch.write_text("\n".join(map(json.dumps, records)))
        scratch.replace(self.lines)
        firsts = ((path, history.changes[0].found) for path, history in paths.items())
        needed = {self.copy_of(path, stamp) for path, stamp in firsts if stamp}
        for copy in self.folder.iterdir():
            if not copy.suffix and copy not in needed:
                copy.unlink()


class Leftovers:
    """What earlier attempts or trials may have left on the disk, because it could not be put back."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / file_names.LEFTOVERS
        records = _records(self._file)
        self.paths = {path for record in records for path in record["paths"]}
        self.periods = [(record["from"], record["until"]) for record in records]
        """When they ran. A file of that age may come from a writer that the log does not hear."""

    def add(self, paths: Iterable[str], began: float, ended: float) -> None:
        with self._file.open("a") as file:
            file.write(
                "\n" + json.dumps({"format": FORMAT, "paths": [*paths], "from": began, "until": ended})
            )


def _records(path: Path) -> list[dict[str, Any]]:
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):
            records.append(json.loads(line))
    return [record for record in records if record["format"] <= FORMAT]


def copy_whole(source: Path, target: Path, *, by_link: bool = False) -> None:
    """`target` appears whole or not at all, with the mode and the times of `source`."""
    scratch = target.with_name(f".partial-{os.getpid()}-{threading.get_ident()}")
    try:
        if by_link:
            with contextlib.suppress(OSError):  # It lies on another volume, or on one with no links.
                os.link(source, scratch, follow_symlinks=False)
        if not os.path.lexists(scratch):
            shutil.copy2(source, scratch, follow_symlinks=False)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)
