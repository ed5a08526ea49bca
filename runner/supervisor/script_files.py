"""Gives each attempt of a script the disk that its run first met, and each trial the disk that its sweep met.

`restoring.py` undoes the changes. This module decides when, and how far back. It stops the run if the script has read
a file that cannot be put back, since a restart would read that again and give another result than `python`.
"""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from macml.callbacks import events as e
from macml.runner.policy.faults import FAULTS
from macml.runner.policy.pace import LONG_RUN_SECONDS
from macml.runner.records import file_names, input_log, script_stops
from macml.runner.records.input_log import Inputs
from macml.runner.records.job import SWEEP_TAG, Job
from macml.runner.records.project_paths import ProjectPaths
from macml.runner.records.run_folder import read_events, shared_folder, taken_names
from macml.runner.records.story import AttemptStory, Story
from macml.runner.records.undo_log import UndoLog, add_leftovers, copy_whole, stamp_of
from macml.runner.supervisor import restoring, shared_downloads
from macml.runner.supervisor.restoring import UndoPeriod, UndoPlan

_LEASE_SECONDS = 0.5


class FileNotPutBack(Exception):
    """The script has read a file that cannot be put back. The message says what the user can do."""


class ScriptFiles:
    """The files of one run of the user's code."""

    def __init__(self, job: Job, folder: Path, story: Story, report: e.Report) -> None:
        self._job = job
        self._folder = folder
        self._story = story
        self._report = report
        self._project = ProjectPaths(job.directory)
        self._is_trial = SWEEP_TAG in job.tags
        self._log = UndoLog(folder, self._project)
        self._lease = self._log.folder / "attempt.lease"
        """It names the latest attempt's input log. Its time says until when that lived, even after a `kill -9`."""

    def prepare(self, input_log_name: str) -> bool:
        """Put the files back before an attempt, and return whether that went back to the script's start.

        Raises FileNotPutBack, and changes nothing, if the attempt would read a file that cannot be put back.
        """
        earlier = self._folder / file_names.TRIAL_FILES
        if self._is_trial and earlier.is_dir():
            aside = self._aside()
            aside.parent.mkdir(0o700, exist_ok=True)
            earlier.rename(aside.with_name(f"{aside.name}-end") if aside.exists() else aside)
        starts_over = self.undo_the_attempt(may_stop=not self._job.settings.checkpoint.allow_changed_model)
        self._log.folder.mkdir(0o700, exist_ok=True)
        (self._folder / file_names.INPUT_LOGS).mkdir(0o700, exist_ok=True)
        self._bring_back_carried()
        self._lease.write_text(input_log_name)
        return starts_over

    def note_alive(self, *, for_the_last_time: bool = False) -> None:
        """Record that the attempt is still running, or has just ended."""
        until = time.time() + (0.0 if for_the_last_time else _LEASE_SECONDS)
        with contextlib.suppress(OSError):
            os.utime(self._lease, (until, until))

    def close(self, status: str) -> None:
        """Tidy up at the end of a command. Only a trial has to leave the disk as it found it."""
        last = self._story.attempts[-1] if self._story.attempts else None
        is_cut_off = self._is_trial and status == "interrupted"
        if is_cut_off or (last is not None and _was_refuted(last)):
            self.undo_the_attempt()
        if self._is_trial:
            self._take_the_trials_files_away(status)
        unneeded = [file_names.EARLIER_UNDO]
        if self._is_trial or status == "finished" or (last is not None and last.was_the_users_fault):
            unneeded.append(file_names.UNDO)
        if status == "finished":
            (self._folder / file_names.LEFTOVERS).unlink(missing_ok=True)
        for name in unneeded:
            shutil.rmtree(self._folder / name, ignore_errors=True)
        for name, ours in taken_names(self._folder).items():
            self._report(
                e.Notice(f"The script writes {name} in the run folder itself, so macml's is named {ours}.")
            )

    def undo_the_attempt(self, *, may_stop: bool = False) -> bool:
        """Undo the latest attempt's changes. Returns False if a long hand-written loop keeps some of them."""
        if not (self._story.attempts and self._lease.exists()):
            return True
        attempt, aside = self._leased_attempt(), self._aside()
        has_written = self._log.file.exists()
        checked_at = _end_of_a_long_loop(read_events(self._folder), attempt) if has_written else None
        since = checked_at or attempt.started
        # A `steps` loop skips its finished turns, so what they wrote would not be written again.
        period = UndoPeriod(since, max(since, attempt.kept_at or 0.0), self._ended())
        self._undo(period, aside, may_stop=may_stop)
        if aside.exists() and not self._is_trial:
            what = (
                "What it had written" if checked_at is None else "What it wrote after the last passed check"
            )
            self._report(e.Notice(f"The script's changes to files are undone. {what} is in {aside}."))
        if checked_at is not None:
            which = "its files" if checked_at == math.inf else "its files from before the last passed check"
            self._report(
                e.Notice(
                    f"A hand-written loop cannot be replayed, so the script keeps {which}, and may resume from its own "
                    "checkpoints. Use macml.runner.steps to resume exactly."
                )
            )
        return checked_at is None

    def _take_the_trials_files_away(self, status: str) -> None:
        """Move all that a trial has written into its folder, except a download that the next would need too."""
        if not self._log.folder.is_dir():
            return
        target = self._folder / (file_names.CARRIED if status == "interrupted" else file_names.TRIAL_FILES)
        has_run_through = status in ("finished", "paused")
        downloads = shared_downloads.downloads_among(self._log.histories()) if has_run_through else set()
        self._undo(UndoPeriod(0.0, 0.0, self._ended()), target, spared=downloads)
        if status == "finished" and target.exists():
            of_other_trials = self._folder.parent.glob(f"*/{file_names.TRIAL_FILES}")
            shared_downloads.link_equal_files(target, sorted(of_other_trials))

    def _aside(self) -> Path:
        """Return the folder for what the latest attempt has written."""
        attempts = self._story.attempts
        number = attempts.index(self._leased_attempt()) + 1 if attempts else 0
        return self._folder / file_names.SET_ASIDE / f"attempt-{number}"

    def _ended(self) -> float:
        """Return until when the latest attempt lived, or 0 if its changes are already undone."""
        return self._lease.stat().st_mtime if self._lease.exists() else 0.0

    def _leased_attempt(self) -> AttemptStory:
        """Return the attempt whose changes the log holds. A rerun that stopped may have followed it."""
        attempts, ended = self._story.attempts, self._ended()
        return next((one for one in reversed(attempts) if one.started <= ended), attempts[-1])

    def _undo(
        self, period: UndoPeriod, aside: Path, *, spared: Collection[str] = (), may_stop: bool = False
    ) -> None:
        """Undo the changes of a period, and note and report those that cannot be undone."""
        plan = restoring.plan_undo(self._log, period, spared)
        inputs = self._inputs_of_the_attempt()
        unheard = [path for path in self._written_unheard(inputs) if path not in spared]
        if may_stop and (needed := self._needed_again(plan, unheard, inputs)):
            raise FileNotPutBack(script_stops.file_not_put_back(needed, self._folder))
        originals = self._aside().with_name(f"{self._aside().name}-originals")
        left = restoring.carry_out(self._log, plan, aside, originals)
        add_leftovers(shared_folder(self._job, self._folder), self._project, [*left, *unheard])
        self._lease.unlink(missing_ok=True)
        if left:
            names = script_stops.listed([self._project.name_of(path) for path in left])
            backups = f" The earlier versions are in {originals}." if originals.exists() else ""
            self._report(
                e.Notice(
                    f"Not put back: {names}. A file is left alone if another program has written to it, or if it was "
                    f"too large to back up.{backups}"
                )
            )

    def _inputs_of_the_attempt(self) -> Inputs:
        """Return what the latest attempt has read, as far as its log tells."""
        name = self._lease.read_text() if self._lease.exists() else ""
        return input_log.read_inputs(self._folder / file_names.INPUT_LOGS / name) if name else Inputs()

    def _written_unheard(self, inputs: Inputs) -> list[str]:
        """Return the project's files that the attempt found missing, and that appeared unlogged while it ran.

        "Load it if it exists" would find those, if the script has saved them through native code that no hook hears.
        """
        known = inputs.made | inputs.appeared | inputs.before.keys() | inputs.files.keys()
        missing = [name for name, kind in inputs.existence.items() if kind == input_log.MISSING]
        paths = [self._project.path_of(name) for name in missing if name not in known]
        stamps = {os.path.realpath(path): stamp_of(path) for path in paths if self._project.contains(path)}
        if not any(stamps.values()):
            return []
        logged = self._log.histories()
        attempt = self._leased_attempt()
        return [
            path
            for path, stamp in stamps.items()
            # An empty file is a marker that someone has set for the script.
            if stamp
            and stamp.size
            and path not in logged
            and attempt.started < stamp.modified_ns / 1e9 <= attempt.ended
        ]

    def _needed_again(self, plan: UndoPlan, unheard: list[str], inputs: Inputs) -> list[str]:
        """Return the names of the paths that stay changed, and that the script has read or tested for."""
        staying = {*plan.blocked, *unheard}
        if not staying:
            return []
        names = sorted(inputs.files.keys() | inputs.existence.keys())
        return [name for name in names if os.path.realpath(self._project.path_of(name)) in staying]

    def _bring_back_carried(self) -> None:
        """Return to the project the files that an interrupted trial's hand-written loop may go on from."""
        carried = self._folder / file_names.CARRIED
        for source in sorted(carried.rglob("*")):
            path = self._project.original_of(carried, source)
            found = stamp_of(path)
            is_folder = source.is_dir() and not source.is_symlink()
            if found is not None and (is_folder or not self._log.back_up(path, found, by_link=True)):
                continue
            self._log.begin(path, found)
            if is_folder:
                Path(path).mkdir()
            else:
                copy_whole(source, Path(path))
            self._log.end(path)
        shutil.rmtree(carried, ignore_errors=True)


def _was_refuted(attempt: AttemptStory) -> bool:
    """Return whether the attempt's GPU was caught giving wrong numbers."""
    return attempt.fault is not None and FAULTS[attempt.fault.kind].refutes_the_gpu


def _end_of_a_long_loop(events: Iterable[e.Event], attempt: AttemptStory) -> float | None:
    """Return until when an attempt's work can be trusted, if it spent long in loops that cannot be replayed."""
    seconds = 0.0
    loop_began = checked_at = None
    for event in events:
        if not attempt.started <= event.time <= attempt.ended:
            continue
        if isinstance(event, e.FitStarted | e.FitEnded):
            seconds += event.time - (loop_began or event.time)
            loop_began = event.time if isinstance(event, e.FitStarted) and not event.resumable else None
        elif isinstance(event, e.ParityChecked) and event.not_checked is None:
            checked_at = event.time
    if seconds + attempt.ended - (loop_began or attempt.ended) <= LONG_RUN_SECONDS:
        return None
    # On the CPU, or with the checks turned off, there is no check to wait for.
    return checked_at or (None if _was_refuted(attempt) else math.inf)
