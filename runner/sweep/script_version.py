"""Decides which version of its script a sweep runs.

Scores can be ranked only if they come from the same code. So a sweep stores the script and its modules as it begins, and
all its trials run that version, while the user goes on editing.
"""

from __future__ import annotations

import ast
import contextlib
import os
from pathlib import Path

from macml.runner.errors import BadInput
from macml.runner.jobs.project_modules import script_and_modules
from macml.runner.jobs.swept_script import code_digest, parse_script
from macml.runner.records import script_stops
from macml.runner.records.project_paths import ProjectPaths
from macml.runner.records.ranking import Sweep
from macml.runner.records.stored_source import StoredSource
from macml.runner.records.sweep_folder import store_sweep, summaries


class ScriptVersion:
    """The version of the script for one command of a sweep. Constructing it changes nothing."""

    def __init__(self, sweep: Sweep, folder: Path, *, allows_changes: bool) -> None:
        """`allows_changes` says that the user has asked for the code as it is now."""
        assert sweep.script is not None
        self._sweep = sweep
        self._record = sweep.script
        self._folder = folder
        self._source = StoredSource(folder, ProjectPaths(sweep.directory))
        self._allows_changes = allows_changes
        self.path = Path(sweep.script["path"])
        ended = list(summaries(folder, sweep).values())
        self._has_scores = any(one.status != "failed" and one.metrics for one in ended)
        # If every trial has failed, the edit is the cure, and there is nothing to rank the new scores with.
        have_all_failed = bool(ended) and all(one.status == "failed" for one in ended)
        self._is_new = not self._source.exists or allows_changes or have_all_failed
        self._contents = (
            script_and_modules(self.path, Path(sweep.directory)) if self._is_new else self._source.contents()
        )
        if os.path.realpath(self.path) not in self._contents:
            where = self.path if self._is_new else self._source.folder
            raise BadInput(f"The sweep's script cannot be read in {where}. Restore it, or start a new sweep.")

    @property
    def code(self) -> bytes:
        """The script itself, in this version."""
        return self._contents[os.path.realpath(self.path)]

    def module_trees(self) -> list[ast.Module]:
        """Return the syntax trees of the project's modules in this version, without those that have an error."""
        trees = []
        for path, content in self._contents.items():
            with contextlib.suppress(BadInput):
                trees += parse_script(Path(path), content) if path != os.path.realpath(self.path) else []
        return trees

    def store(self) -> None:
        """Store this version for the trials. Raises BadInput if a sweep with no stored version has been edited."""
        if not self._is_new:
            return
        digest = code_digest(self.path, self.code)
        if digest != self._record["code"] and self._has_scores and not self._allows_changes:
            raise BadInput(
                f"{self.path.name} has changed since the first trials ran, and an earlier macml-train kept no copy of "
                "it, so new trials cannot be ranked with them. Start a new sweep or, if the change leaves the scores "
                "alone, set checkpoint.allow_changed_model=true."
            )
        self._source.replace_all(self._contents)
        self._record["code"] = digest
        store_sweep(self._folder, self._sweep)

    def edit_notice(self) -> str | None:
        """Say that the project's code is no longer the one that the trials run, or return None if it is."""
        if not (edited := self._source.edited()):
            return None
        return (
            f"{script_stops.listed(edited)} has changed since the sweep began. Its trials run the stored version, in "
            f"{self._source.folder}. For the new one, start a new sweep or, if the change leaves the scores alone, set "
            "checkpoint.allow_changed_model=true."
        )
