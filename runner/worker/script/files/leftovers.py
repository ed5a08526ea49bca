"""Stops a script that is about to read a file which is not as its run first found it.

Some changes cannot be undone: another program has written to the file too, it is too large to back up, or native code
wrote it unheard. A script that read such a file would compute a number that `python` never gives.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from macml.runner.records import input_log, json_lines
from macml.runner.records.input_log import Inputs, Signature
from macml.runner.records.undo_log import read_leftovers
from macml.runner.worker.script.files.recorder import Recorder


class LeftoverWatch:
    """Calls `on_use` with the true path of each such file that the script reads or tests for."""

    def __init__(self, files: Recorder, earlier_logs: Iterable[Path], on_use: Callable[[str], None]) -> None:
        """`earlier_logs` are the input logs of the attempts that this command has already made."""
        self._files = files
        self._on_use = on_use
        self._project = files.paths.project
        self._earlier = Inputs()
        with files.paths.unobserved():
            self._leftovers = read_leftovers(files.paths.shared_folder, self._project)
            for log in earlier_logs:
                self._earlier.add(json_lines.read_lines(log))

    def note_use(self, path: str) -> None:
        """Check a path that the script is testing for, or has failed to create."""
        if self._leftovers and os.path.realpath(path) in self._leftovers:
            self._on_use(os.path.realpath(path))

    def note_read(self, path: str, signature: Signature) -> None:
        """Check a file that the script is about to read."""
        self.note_use(path)
        first_read = self._earlier.files.get(self._project.name_of(path))
        is_data = self._project.contains(path) and not path.endswith((".py", ".ipynb"))
        if is_data and input_log.is_other_content(first_read, signature):
            true_path = os.path.realpath(path)
            if not self._files.has_changed(true_path):  # A hand-written loop keeps its files on purpose.
                self._on_use(true_path)
