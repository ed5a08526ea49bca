"""Logs what a script's shell commands write, as far as that is provably theirs.

A program other than Python cannot be hooked, so the paths that a command may write are compared before and after it.
A change is put down to the command only at a path that it names, or in a folder that the script has made. Anywhere
else, another program might have made it.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import subprocess
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from macml.callbacks.patching import wrap
from macml.runner.records import json_lines
from macml.runner.records.undo_log import Stamp, same_content, stamp_of
from macml.runner.worker.script.after_import import after_import
from macml.runner.worker.script.files.recorder import Recorder
from macml.runner.worker.script.files.watched_paths import asking_frame, calling_frames

# A script may run a command for each of its files, so each must cost little.
_MOST_WORDS = 64
_MOST_ENTRIES = 2000
_MOST_BYTES_BACKED_UP = 256 << 20


@dataclass(frozen=True)
class _Before:
    """What the paths that a command may write held as it started."""

    stamps: dict[str, Stamp | None]
    named_files: list[str]
    folders: list[str]
    """The script's own folders whose every entry is among the `stamps`."""
    log_length: int


class ShellCommands:
    """Hears `os.system`, `subprocess` and a notebook's `!` commands."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._running: weakref.WeakKeyDictionary[Any, _Before] = weakref.WeakKeyDictionary()
        self._backup_budget = _MOST_BYTES_BACKED_UP

    def install(self) -> None:
        """Wrap the functions that return when a command has ended."""
        wrap(os, "system", self._run_command)
        wrap(subprocess.Popen, "_handle_exitstatus", self._on_exit)
        after_import({"IPython.utils.process": lambda module: wrap(module, "system", self._run_command)})

    def on_popen(self, executable: Any, arguments: Any, directory: Any, environment: Any) -> None:
        """Take stock for a `subprocess.Popen` that is about to start."""
        process = next(calling_frames()).f_locals.get("self")
        if isinstance(process, subprocess.Popen) and asking_frame() is not None:
            self._running[process] = self._take_stock(arguments, directory)

    def _on_exit(self, stock: Callable[..., None], process: Any, *args: Any, **kwargs: Any) -> None:
        """Log what a `subprocess.Popen` has written, once it is known to have ended."""
        stock(process, *args, **kwargs)
        if (before := self._running.pop(process, None)) is not None:
            self._log_changes(before)

    def _run_command(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stand in for a function that runs one line in a shell."""
        before = self._take_stock([*args, *kwargs.values()], None)
        try:
            return stock(*args, **kwargs)
        finally:
            self._log_changes(before)

    def _take_stock(self, arguments: Any, directory: Any) -> _Before:
        """Note what the command may overwrite, and back up the files that it names."""
        recorder = self._recorder
        recorder.inputs.flush()
        stamps: dict[str, Stamp | None] = {}
        named = []
        folders = []
        with recorder.paths.unobserved():
            names = _paths_named(arguments, os.fsdecode(directory or "."))
        for name in names:
            path = recorder.paths.changeable(name)
            with recorder.recording():
                if path is not None:
                    stamps[path] = stamp_of(path)
                    self._back_up(path, stamps[path])
            if (found := stamps.get(path or "")) is not None and found.kind == "file":
                recorder.inputs.note_write(name, from_scratch=False)
                named.append(str(path))
        with recorder.recording():
            for folder in list(recorder.created_folders):
                with contextlib.suppress(OSError):
                    entries = list(map(str, Path(folder).iterdir()))
                    if len(stamps) + len(entries) > _MOST_ENTRIES:
                        break
                    stamps |= {entry: stamp_of(entry) for entry in entries}
                    folders.append(folder)
        return _Before(stamps, named, folders, json_lines.size_of(recorder.log.file))

    def _back_up(self, path: str, found: Stamp | None) -> None:
        """Keep a backup of a file that the command names, while the budget lasts."""
        if found is not None and found.kind == "file" and found.size <= self._backup_budget // 4:
            self._backup_budget -= found.size
            self._recorder.log.back_up(path, found)

    def _log_changes(self, before: _Before) -> None:
        """Log each change that the command has made, and each file that it may only have read."""
        recorder = self._recorder
        changes: dict[str, Stamp | None] = {}
        read: list[str] = []
        with recorder.recording():
            found = dict(before.stamps)
            for folder in before.folders:
                with contextlib.suppress(OSError):
                    found = dict.fromkeys(map(str, Path(folder).iterdir())) | found
            for path, stamp in found.items():
                with contextlib.suppress(OSError):
                    if not same_content(stamp, stamp_of(path)):
                        changes |= dict.fromkeys(recorder.tree(path) if stamp is None else [path], stamp)
            read = [path for path in before.named_files if path not in changes]
            # A child that is a Python has logged its own changes, and so have this process's other threads.
            for path in recorder.log.paths_since(before.log_length):
                changes.pop(path, None)
        # After `mv`, undoing only the new path would take the user's data away.
        must_stay = not all(self._can_be_undone(path, stamp) for path, stamp in changes.items())
        for path, stamp in changes.items():
            if not recorder.held_open[path]:
                recorder.changed_unheard(path, stamp, must_stay=must_stay)
        for path in read:
            recorder.inputs.note_data_file(path)

    def _can_be_undone(self, path: str, found: Stamp | None) -> bool:
        """Return whether the undo log can bring back what a path held before the command."""
        if found is None or self._recorder.has_changed(path):
            return True
        return os.path.lexists(self._recorder.log.backup_path(path, found))


def _paths_named(arguments: Any, directory: str) -> list[str]:
    """Return every path that the words of a command may stand for."""
    parts = arguments if isinstance(arguments, list | tuple) else [arguments]
    words = []
    for part in parts:
        if isinstance(part, str | bytes | os.PathLike):
            text = os.fsdecode(part)
            words += [text, *_shell_words(text)]
    words = [re.sub(r"^-+[\w-]*=", "", word) for word in words if word and "\n" not in word]
    words = list(dict.fromkeys(words))[:_MOST_WORDS]
    paths = [Path(directory, os.path.expanduser(word)) for word in words]  # noqa: PTH111  It never raises.
    # As in `cp a.txt results/`, and `mkdir -p results/first`.
    folders = [path for path in paths if os.path.isdir(str(path))]  # noqa: PTH112
    inside = [folder / path.name for folder in folders for path in paths if path != folder]
    parents = [parent for path in paths for parent in path.parents if not os.path.lexists(parent)]
    return list(dict.fromkeys(map(str, [*paths, *inside, *parents])))


def _shell_words(text: str) -> list[str]:
    """Split a line as a shell would, with redirections apart from their files."""
    splitter = shlex.shlex(text, posix=True, punctuation_chars=True)
    splitter.whitespace_split = True
    try:
        return [os.path.expandvars(word) for word in splitter]
    except ValueError:
        return text.split()
