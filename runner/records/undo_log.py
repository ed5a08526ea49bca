"""The undo log: a line before and after each change that a script makes to a file, and a backup of what it destroys.

A restarted script must meet the disk as it first did, but other programs write to the same disk. So the script's
processes log what they found at a path and what they left there. The supervisor reads the log, and undoes a change
only if nothing but the script has touched the file. Paths are stored relative to the project.

Every Python child of a script imports this module, so it imports little.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
import stat
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from macml.runner.records import file_names, json_lines, migrations
from macml.runner.records.project_paths import ProjectPaths

LARGEST_BACKUP = 1 << 30
DATABASE_COMPANIONS = ("-wal", "-journal")
"""The endings of the files that are part of an SQLite database."""
_MOST_OF_THE_DISK = 0.25
_CACHE_FILE_ENDING = r"(_\d+)?\.(index|lockfile|data-\d+-of-\d+)(\.tempstate\d+)?"


class Stamp(NamedTuple):
    """What lies at a path. `kind` is "file", "link", "folder" or "other"."""

    kind: str
    size: int = 0
    modified_ns: int = 0
    mode: int | None = None


def stamp_of(path: str | Path) -> Stamp | None:
    """Return the stamp of what lies at `path`, or None if nothing does. A link is not followed."""
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    mode = stat.S_IMODE(status.st_mode)
    if stat.S_ISREG(status.st_mode):
        return Stamp("file", status.st_size, status.st_mtime_ns, mode)
    if stat.S_ISLNK(status.st_mode):
        return Stamp("link", status.st_size, status.st_mtime_ns)
    return Stamp("folder", mode=mode) if stat.S_ISDIR(status.st_mode) else Stamp("other")


def same_content(one: Stamp | None, other: Stamp | None) -> bool:
    """Return whether two stamps agree in everything but the mode."""
    return (one and one[:3]) == (other and other[:3])


class Change(NamedTuple):
    """The start of one change: when it began, what the path held then, and the name of the backup of that."""

    time: float
    found: Stamp | None
    backup: str | None = None
    inode: int | None = None


@dataclass
class PathHistory:
    """All that the log says of one path."""

    changes: list[Change] = field(default_factory=list)
    writers: set[str] = field(default_factory=set)
    """The threads whose change has no recorded end."""
    left: list[Stamp | None] = field(default_factory=list)
    """What the latest change to end may have left there. A change that can still fail has two outcomes."""
    has_altered: bool = False
    """Some change has ended with another state than it found."""
    is_shared: bool = False
    """Something else wrote to it between two of the script's changes."""
    is_mapped: bool = False
    """The script has mapped it into memory, and so may change it at any time and leave its stamp alone."""
    is_being_restored: bool = False
    in_loop: bool = False
    """The body of a `macml.runner.steps` loop wrote it."""
    downloads: set[int | None] = field(default_factory=set)
    """The number of the download that each change was part of (`worker/script/files/downloads.py`), or None."""

    @property
    def is_open(self) -> bool:
        """Whether the script may have changed the file after the last line of the log."""
        return bool(self.writers) or self.is_mapped

    def is_as_left(self, stamp: Stamp | None) -> bool:
        """Return whether `stamp` is what the latest change to end has left."""
        return any(same_content(stamp, left) for left in self.left)

    def add(self, line: dict[str, Any]) -> None:
        """Take in the log's next line about this path."""
        if "restoring" in line:
            self.is_being_restored = True
        elif "found" in line:
            self._add_start(line)
        elif self.changes:
            self._add_end(line)

    def _add_start(self, line: dict[str, Any]) -> None:
        """Take in a line that announces a change."""
        found = _as_stamp(line["found"])
        if self.changes and found and not (self.is_open or self.is_as_left(found)):
            self.is_shared = True
        self.changes.append(Change(line["time"], found, line.get("backup"), line.get("inode")))
        self.writers.add(line["writer"])
        self.is_shared |= "shared" in line
        self.is_mapped |= "mapped" in line
        self.in_loop |= "in_loop" in line
        self.downloads.add(line.get("download"))

    def _add_end(self, line: dict[str, Any]) -> None:
        """Take in a line that says how a change has ended."""
        left, found = _as_stamp(line["left"]), self.changes[-1].found
        self.writers.discard(line["writer"])
        self.left = [left, found] if "may_fail" in line else [left]
        self.has_altered |= left != found


def _as_stamp(stored: list[Any] | None) -> Stamp | None:
    """Return the stamp that a line of the log holds as a list."""
    return Stamp(*stored) if stored else None


class UndoLog:
    """Writes and reads the undo log of one run. Its methods take and return absolute paths."""

    def __init__(self, run_folder: Path, project: ProjectPaths) -> None:
        self.folder = run_folder / file_names.UNDO
        self.file = self.folder / "changes.jsonl"
        self.project = project

    def begin(
        self, path: str, found: Stamp | None, flags: Iterable[str] = (), download: int | None = None
    ) -> None:
        """Log that this thread is about to change `path`, which holds `found`."""
        line = self._start_line(path, found, flags)
        with contextlib.suppress(OSError):
            line["inode"] = os.lstat(path).st_ino
        self._append([line if download is None else line | {"download": download}])

    def end(self, path: str) -> None:
        """Log how this thread's change has left `path`."""
        self._append([self._line(path, left=stamp_of(path))])

    def expect(self, path: str, outcome: Stamp | None) -> None:
        """Log the end of a change ahead of time. It will leave `outcome`, or else fail and change nothing."""
        self._append([self._line(path, left=outcome, may_fail=True)])

    def begin_cache(self, prefix: str) -> None:
        """Log that `tf.data` may from now on write cache files whose names start with `prefix`."""
        present = [Path(path).name for path in _cache_files(prefix)]
        self._append([self._line(prefix, cache_files=present)])

    def begin_restoring(self, paths: Iterable[str]) -> None:
        """Log that the supervisor starts to put these back, so that it can finish the job after a kill."""
        self._append([self._line(path, restoring=True) for path in paths])

    def _start_line(self, path: str, found: Stamp | None, flags: Iterable[str]) -> dict[str, Any]:
        """Build the line that announces a change."""
        backup = found and self.backup_path(path, found).name
        return self._line(path, found=found, backup=backup, **dict.fromkeys(flags, True))

    def _line(self, path: str, **facts: Any) -> dict[str, Any]:
        """Build a line that states these facts about `path`, with the time and the present thread."""
        return {
            "format": migrations.UNDO_LOG.current,
            "path": self.project.name_of(path),
            "time": time.time(),
            "writer": f"{os.getpid()}.{threading.get_ident()}",
            **facts,
        }

    def _append(self, lines: list[dict[str, Any]]) -> None:
        """Append the lines to the log."""
        json_lines.append_lines(self.file, lines)

    def backup_path(self, path: str, stamp: Stamp) -> Path:
        """Return where the backup of this version of `path` lies, if there is one."""
        key = json.dumps([self.project.name_of(path), stamp[:3]])
        return self.folder / hashlib.sha256(key.encode()).hexdigest()[:24]

    def back_up(self, path: str, stamp: Stamp, *, by_link: bool = False) -> Path | None:
        """Keep a backup of the file and return it, or None if the file is too large.

        A hard link (`by_link`) will do for a file that only loses its name, and has no limit on its size.
        """
        backup = self.backup_path(path, stamp)
        if os.path.lexists(backup):
            return backup
        if by_link:
            with contextlib.suppress(OSError):
                os.link(path, backup, follow_symlinks=False)
                return backup
        if stamp.size > min(LARGEST_BACKUP, _MOST_OF_THE_DISK * shutil.disk_usage(self.folder).free):
            return None
        copy_whole(Path(path), backup)
        return backup

    def _lines(self, start: int = 0) -> list[dict[str, Any]]:
        """Read the log from a byte offset on, in the current format."""
        return migrations.UNDO_LOG.upgrade_lines(json_lines.read_lines(self.file, start))

    def paths_since(self, offset: int) -> set[str]:
        """Return the paths that any process has logged since the log had `offset` bytes."""
        return {self.project.path_of(line["path"]) for line in self._lines(offset)}

    def histories(self) -> dict[str, PathHistory]:
        """Fold the log into one history for each path that the script has begun to change."""
        histories: dict[str, PathHistory] = {}
        for line in self._lines():
            path = self.project.path_of(line["path"])
            if "cache_files" not in line:
                histories.setdefault(path, PathHistory()).add(line)
                continue
            for cache_file in _cache_files(path):
                if Path(cache_file).name not in line["cache_files"]:
                    histories.setdefault(cache_file, PathHistory()).add(line | {"found": None})
        return {path: history for path, history in histories.items() if history.changes}

    def keep_only(self, histories: dict[str, PathHistory]) -> None:
        """Forget everything but what these paths first held and what they hold now, and delete other backups."""
        lines = []
        for path, history in histories.items():
            first = history.changes[0]
            flags = {"shared": history.is_shared, "in_loop": history.in_loop}
            start = self._start_line(path, first.found, [name for name, is_set in flags.items() if is_set])
            lines.append(start | {"time": first.time, "backup": first.backup, "inode": first.inode})
            lines.append(self._line(path, left=stamp_of(path)))
        self._replace_lines(lines)
        needed = {history.changes[0].backup for history in histories.values()}
        for backup in list(self.folder.iterdir()):
            if not backup.suffix and backup.name not in needed:
                backup.unlink(missing_ok=True)  # On exFAT and SMB, a `._` file goes with its twin.

    def make_relative_to(self, former: ProjectPaths) -> None:
        """Rewrite the absolute paths that an earlier release has logged in the project's `former` directory."""
        if self.file.exists():
            self._replace_lines([line | {"path": former.name_of(line["path"])} for line in self._lines()])

    def _replace_lines(self, lines: list[dict[str, Any]]) -> None:
        """Replace the whole log in one step."""
        scratch = self.file.with_suffix(".partial")
        scratch.unlink(missing_ok=True)
        json_lines.append_lines(scratch, lines)
        scratch.replace(self.file)


def _cache_files(prefix: str) -> list[str]:
    """Return the files on disk that belong to the `tf.data` cache with this prefix."""
    folder, stem = os.path.split(prefix)
    pattern = re.compile(re.escape(stem) + _CACHE_FILE_ENDING)
    try:
        return [str(path) for path in Path(folder).iterdir() if pattern.fullmatch(path.name)]
    except OSError:
        return []


def read_leftovers(folder: Path, project: ProjectPaths) -> set[str]:
    """Return the absolute paths that earlier attempts or trials have changed, and that could not be put back."""
    lines = migrations.LEFTOVERS.upgrade_lines(json_lines.read_lines(folder / file_names.LEFTOVERS))
    return {project.path_of(name) for line in lines for name in line["paths"]}


def add_leftovers(folder: Path, project: ProjectPaths, paths: Iterable[str]) -> None:
    """Note in a run's or a sweep's folder that these absolute paths could not be put back."""
    if names := [project.name_of(path) for path in paths]:
        line = {"format": migrations.LEFTOVERS.current, "paths": names}
        json_lines.append_lines(folder / file_names.LEFTOVERS, [line])


def copy_whole(source: Path, target: Path, *, by_link: bool = False) -> None:
    """Copy a file or a link, with its mode and times, so that `target` appears whole or not at all."""
    scratch = target.with_name(f".partial-{os.getpid()}-{threading.get_ident()}")
    try:
        if by_link:
            with contextlib.suppress(OSError):  # It lies on another volume, or on one with no links.
                os.link(source, scratch, follow_symlinks=False)
        if not os.path.lexists(scratch):
            shutil.copyfile(source, scratch, follow_symlinks=False)
            with contextlib.suppress(OSError):  # exFAT and SMB refuse flags, and some refuse modes.
                shutil.copystat(source, scratch, follow_symlinks=False)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)
