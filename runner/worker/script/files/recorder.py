"""Writes one process's part of the undo log (`records/undo_log.py`).

Each change is logged with what it finds, before it is made, and then with what it leaves. Only the second line tells the
script's writing from another program's, so every kind of change must end with one wherever its end can be known.
No method raises: a file that cannot be recorded is written all the same.
"""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from macml.runner.records import file_names, json_lines
from macml.runner.records.undo_log import Stamp, UndoLog, stamp_of
from macml.runner.worker.script.files.backups import Backups
from macml.runner.worker.script.files.input_recorder import InputRecorder
from macml.runner.worker.script.files.watched_paths import WatchedPaths

_NAMES_WE_WRITE = (file_names.SUMMARY, file_names.REPORT, file_names.MODEL, file_names.WEIGHTS)
_LARGEST_BACKUP_AT_A_CHECK = 16 << 20


class Recorder:
    """Hears of each change that this process is about to make to a file, and of its end."""

    def __init__(self, paths: WatchedPaths, inputs: InputRecorder) -> None:
        self.paths = paths
        self.inputs = inputs
        self.log = UndoLog(paths.run_folder, paths.project)
        self._backups = Backups(self.log)
        self._changed: set[str] = set()
        self._log_read_up_to = 0
        self._first_names: dict[tuple[int, int], str] = {}
        """By device and inode, the name under which a file with several hard links is logged."""
        self.created_folders: set[str] = set()
        self.held_open: Counter[str] = Counter()
        self.in_loop = False
        """Whether a `macml.runner.steps` loop is running."""
        self.changes_in_loops = 0
        self.download_under_way: Callable[[], int | None] = lambda: None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Do our own work on files inside the block, unobserved and without failing the script."""
        with self.paths.unobserved(), contextlib.suppress(OSError, ValueError):
            yield

    def has_changed(self, path: str) -> bool:
        """Return whether any process of the script has changed this true path."""
        with self.recording():
            start = self._log_read_up_to
            self._log_read_up_to = json_lines.size_of(self.log.file)
            if self._log_read_up_to > start:
                self._changed |= self.log.paths_since(start)
        return path in self._changed

    def will_write(self, name: Any, *, from_scratch: bool = False) -> str | None:
        """Log the start of a change to a file's content. Returns the path to give to `wrote`."""
        path = self.true_path(name)
        if path is None or Path(path).is_dir():
            return None
        self.inputs.note_write(name, from_scratch=from_scratch)
        self._begin(path, in_place=True)
        return path

    def wrote(self, path: str | None) -> None:
        """Log how a change has left the file."""
        if path is not None:
            with self.recording():
                self.log.end(path)

    def true_path(self, name: Any) -> str | None:
        """Return the one path under which changes to this file's content are logged, or None if none are."""
        path = self.paths.changeable(name)
        with contextlib.suppress(OSError):
            if path is not None and (status := os.lstat(path)).st_nlink > 1:
                first = self._first_names.setdefault((status.st_dev, status.st_ino), path)
                return first if os.path.samestat(status, os.lstat(first)) else path
        return path

    def will_map(self, path: str) -> None:
        """Log that a file which is open for writing is about to be mapped into memory."""
        self.held_open[path] += 1  # Nothing says when a mapping ends.
        self._begin(path, in_place=True, flags=["mapped"])

    def will_cache(self, prefix: Any) -> None:
        """Log that `tf.data` will write its cache files under this prefix."""
        if isinstance(prefix, str | bytes) and prefix and (path := self.paths.changeable(prefix)) is not None:
            with self.recording():
                self.log.begin_cache(path)

    def changed_unheard(
        self, path: str, found: Stamp | None, *, has_ended: bool = True, must_stay: bool = False
    ) -> None:
        """Log a change that is known only afterwards. Before it, `path` held `found`."""
        if self.paths.changeable(path, follow=False) is None:
            return
        self.inputs.note_write(path, from_scratch=found is None)
        with self.recording():
            self._log_start(path, found, ["shared"] if must_stay else [])
            if has_ended:
                self.log.end(path)

    def will_create(self, name: Any, outcome: Stamp | None = None) -> None:
        """Log that a folder or a link is about to be made. `outcome` is its stamp, if that can be known."""
        path = self.paths.changeable(name, follow=False)
        if path is not None and not os.path.lexists(path):
            self.inputs.note_write(name, from_scratch=True)
            self._begin(path)
            if outcome is not None:
                self._expect(path, outcome)
            if outcome is not None and outcome.kind == "folder":
                self.created_folders.add(path)

    def will_set_time(self, name: Any, modified_ns: int | None) -> None:
        """Log that a file's time of modification is about to be set, to the present if `modified_ns` is None."""
        path = self.will_write(name) if isinstance(name, str | bytes | os.PathLike) else None
        if path is not None and modified_ns is not None and (found := stamp_of(path)) is not None:
            self._expect(path, found._replace(modified_ns=modified_ns))

    def will_set_mode(self, name: Any, mode: int) -> None:
        """Log that the mode of a file or a folder is about to be set, which needs no backup."""
        path = self.true_path(name)
        with self.recording():
            if path is not None and (found := stamp_of(path)) is not None:
                self._log_start(path, found, ())
                self._expect(path, found._replace(mode=mode))

    def will_remove(self, name: Any) -> None:
        """Log that a file, or a folder with all that is in it, is about to be removed."""
        path = self.paths.changeable(name, follow=False)
        if path is not None and os.path.lexists(path):
            for each in self.tree(path):
                self.inputs.note_write(each, from_scratch=True)
                self._begin(each)
                self._expect(each, None)

    def will_rename(self, source: Any, target: Any) -> None:
        """Log that a file, or a folder with all that is in it, is about to get another name."""
        if self.paths.is_unobserved or self.paths.is_ours(os.path.realpath(os.fsdecode(source))):
            return
        old = os.path.abspath(os.fsdecode(source))  # noqa: PTH100
        new = self.paths.changeable(target, follow=False)
        for each in self.tree(old) if new is not None and os.path.lexists(old) else ():
            below = each.removeprefix(old)
            self.inputs.note_rename(each, f"{self.paths.absolute(target)}{below}")
            self._begin(f"{new}{below}")
            if not self.held_open[os.path.realpath(each)]:
                self._expect(f"{new}{below}", stamp_of(each))
        self.will_remove(source)

    def will_exit(self) -> None:
        """Log the files that are still open, which Python flushes too late for us to hear."""
        for path in list(+self.held_open):
            self._begin(path, in_place=True)
        self.inputs.flush()

    def start_period(self) -> None:
        """Note that the supervisor may put the files back to this moment, and not only to the start."""
        self._backups.start_period()
        for path in list(+self.held_open):
            with self.recording():
                found = stamp_of(path)
                if found is not None and found.size <= _LARGEST_BACKUP_AT_A_CHECK:
                    self._begin(path, in_place=True)

    def tree(self, path: str) -> list[str]:
        """Return the path and all that lies under it. Links are not followed."""
        paths = [path]
        with self.recording():
            for parent, folders, files in () if Path(path).is_symlink() else os.walk(path):
                paths += [f"{parent}/{name}" for name in (*folders, *files)]
        return paths

    def _begin(self, path: str, *, in_place: bool = False, flags: Iterable[str] = ()) -> None:
        """Back the path up if need be, and log the start of a change to it."""
        with self.recording():
            found = stamp_of(path)
            if found is not None and found.kind == "other":
                return
            parent = Path(path).parent
            if found is None and not parent.exists():  # Native code makes the folders that it needs.
                self._begin(str(parent))
                self._expect(str(parent), Stamp("folder"))
            with contextlib.suppress(OSError):  # With no backup, the supervisor says that it is not put back.
                self._backups.before_change(path, found, in_place=in_place)
            self._log_start(path, found, flags)

    def _log_start(self, path: str, found: Stamp | None, flags: Iterable[str]) -> None:
        """Log the start of a change, with what is known of the code that makes it."""
        if Path(path).parent == self.paths.run_folder and path not in self._changed:
            self._give_up_our_name(Path(path).name)
        self._changed.add(path)
        flags = list(flags)
        if self.in_loop:
            flags.append("in_loop")
            self.changes_in_loops += 1
        self.log.begin(path, found, flags, self.download_under_way())

    def _expect(self, path: str, outcome: Stamp | None) -> None:
        """Log the outcome of a change ahead of time, since no audit event follows it."""
        if outcome is None or not self.held_open[path]:
            with self.recording():
                self.log.expect(path, outcome)

    def _give_up_our_name(self, name: str) -> None:
        """Have our own file in the run folder renamed, if the script writes one that would be the same file."""
        # A Mac's disk ignores case.
        ours = name.casefold() if name.casefold() in _NAMES_WE_WRITE else None
        if ours is not None or name.casefold().endswith(".ipynb"):
            with (self.paths.run_folder / file_names.TAKEN).open("a", encoding="utf-8") as taken:
                print(ours or name, file=taken)
