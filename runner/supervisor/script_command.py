"""Tells a resume of a script from a rerun, and prepares the run folder for either.

A *restart* follows a fault within one command. A new command is a *resume* if the run was cut off and its code is
unchanged: the script's files are then put back, as for a restart. It is a *rerun* if the script has failed by its own
error or has been edited. A rerun must give what `python` would give with the disk as it is, so it never touches the
user's files. Whether recorded steps may be replayed is for the worker to say (`worker/script/calls/provenance.py`).
"""

from __future__ import annotations

import os
import shutil
import uuid
from pathlib import Path

from macml.callbacks import events as e
from macml.runner.errors import BadInput
from macml.runner.policy.pace import LONG_RUN_SECONDS
from macml.runner.records import checkpoint_files, file_names, script_stops
from macml.runner.records.job import SWEEP_TAG, Job, code_trait
from macml.runner.records.project_paths import ProjectPaths
from macml.runner.records.run_folder import read_events, shared_folder, stored_directory
from macml.runner.records.stored_source import StoredSource
from macml.runner.records.story import Story
from macml.runner.records.undo_log import UndoLog


class ScriptCommand:
    """One command that runs the user's code in a run folder. Constructing it changes nothing."""

    def __init__(self, job: Job, before: Job, folder: Path, story: Story) -> None:
        """Raises BadInput if a run of an earlier release would lose much progress. `before` is the stored job."""
        self.key = uuid.uuid4().hex
        self._job = job
        self._folder = folder
        self._project = ProjectPaths(job.directory)
        self._former_project = ProjectPaths(stored_directory(folder))
        self._source = StoredSource(folder, self._project)
        self._earlier_source = self._source.contents() if self._source.exists else None
        self._is_trial = SWEEP_TAG in job.tags
        self._has_failed_by_itself = bool(story.attempts) and story.attempts[-1].was_the_users_fault
        self.adds_epochs = job.arguments.get("epochs") != before.arguments.get("epochs")
        self.is_rerun = bool(story.attempts) and (self._has_failed_by_itself or self._is_edited(before))
        self._discards_steps = (
            self.is_rerun and self._earlier_source is None and self._must_train_again(story)
        )

    def _is_edited(self, before: Job) -> bool:
        """Return whether the code or the seed is no longer the one that the run has used."""
        job = self._job
        if self._is_trial:  # It runs the version that its sweep holds.
            return False
        if job.arguments.get("seed") != before.arguments.get("seed"):
            return True
        if self._earlier_source is not None:
            return bool(self._source.edited())
        if "script" not in job.arguments:
            return False
        try:
            code = Path(job.arguments["script"]).read_bytes()
        except OSError:
            return True
        return before.traits.get("family") != code_trait(job.name, code, job.arguments["argv"])

    def _must_train_again(self, story: Story) -> bool:
        """Decide the fate of checkpoints that have no copy of the source to show that they still hold."""
        if not checkpoint_files.on_disk(self._folder):
            return False
        seconds = sum(event.seconds for event in read_events(self._folder) if isinstance(event, e.StepsEnded))
        last = next((attempt for attempt in reversed(story.attempts) if attempt.fit), None)
        if seconds < LONG_RUN_SECONDS or last is None or last.fit_ended:
            return True
        if self._job.settings.checkpoint.allow_changed_model:
            return False
        cause = (
            "the script has failed or changed, and an earlier macml-train kept no copy of it to compare with"
        )
        raise BadInput(script_stops.progress_at_stake(cause, seconds, self._folder, can_go_on=True))

    def begin(self, report: e.Report) -> None:
        """Prepare the run folder, before the command's first attempt."""
        if self._former_project.directory != self._project.directory:
            UndoLog(self._folder, self._project).make_relative_to(self._former_project)
        if self._discards_steps:
            checkpoint_files.discard(self._folder, lambda place: True)
            report(
                e.Notice(
                    "An earlier macml-train began this run and kept no copy of the script, so nothing shows that its "
                    "steps still hold. It trains from the start."
                )
            )
        shutil.rmtree(self._folder / file_names.EARLIER_UNDO, ignore_errors=True)
        if self.is_rerun and not self._is_trial:
            self._leave_the_files_to_the_user()
        if self.is_rerun or self._is_trial or self._earlier_source is None:
            self._source.replace_all(self._first_source())

    def _first_source(self) -> dict[str, bytes]:
        """Return the script as it is now. Workers add its modules, and a trial takes all from its sweep."""
        script = self._job.arguments.get("script")
        if script is None or shared_folder(self._job, self._folder) != self._folder:
            return {}
        if self._is_trial and self._earlier_source:  # It has come to another machine with its sweep's code.
            return self._earlier_source
        try:
            return {os.path.realpath(script): Path(script).read_bytes()}
        except OSError:  # The worker fails on it as `python` would.
            return {}

    def _leave_the_files_to_the_user(self) -> None:
        """Forget what earlier commands have changed and read, so that no restart goes back before this one."""
        undo = self._folder / file_names.UNDO
        if undo.exists() and not self._has_failed_by_itself:
            undo.rename(self._folder / file_names.EARLIER_UNDO)
        shutil.rmtree(undo, ignore_errors=True)
        for name in (file_names.LEFTOVERS, file_names.STDIN, file_names.STDIN_ENDED):
            (self._folder / name).unlink(missing_ok=True)

    def take_back(self) -> None:
        """Leave the folder as it was before a rerun that has stopped, so that the run can still be resumed."""
        if self._is_trial:
            return
        self._source.replace_all(self._earlier_source)
        earlier = self._folder / file_names.EARLIER_UNDO
        if earlier.exists():
            shutil.rmtree(self._folder / file_names.UNDO, ignore_errors=True)
            earlier.rename(self._folder / file_names.UNDO)
