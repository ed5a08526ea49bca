"""Puts the disk back as a script first met it, by its undo log: before a restart, and after a trial of a sweep.

Nothing is deleted before it lies in the run folder, and each step can be done twice, so a kill loses nothing.
"""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

from macml.callbacks import events as e
from macml.runner.policy.faults import FAULTS
from macml.runner.policy.pace import LONG_RUN_SECONDS
from macml.runner.records import file_names
from macml.runner.records.job import SWEEP_TAG, Job
from macml.runner.records.run_folder import read_events, shared_folder, taken_names
from macml.runner.records.story import AttemptStory, Story
from macml.runner.records.undo_log import Change, History, Leftovers, Stamp, UndoLog, copy_whole, stamp_of

_OUTSIDE = "_outside"
_LEASE_SECONDS = 2.0
_MOST_NAMED = 3


class ScriptFiles:
    def __init__(self, job: Job, folder: Path, story: Story, report: e.Report) -> None:
        self._folder, self._story, self._report = folder, story, report
        self._directory, self._is_trial = Path(job.directory).resolve(), SWEEP_TAG in job.tags
        self._log, self._shared = UndoLog(folder), shared_folder(job, folder)
        # Its time of modification says until when the latest attempt lived, also if the supervisor was killed.
        self._lease = self._log.folder / "attempt.lease"

    def prepare(self) -> None:
        """Before each attempt."""
        if (earlier := self._folder / file_names.TRIAL_FILES).is_dir() and self._is_trial:
            aside = self._aside()
            aside.parent.mkdir(0o700, exist_ok=True)
            earlier.rename(aside.with_name(f"{aside.name}-end") if aside.exists() else aside)
        self._undo_the_attempt()
        self._log.folder.mkdir(0o700, exist_ok=True)
        self._bring_back_carried()
        self._lease.touch()

    def note_alive(self, *, for_the_last_time: bool = False) -> None:
        until = time.time() + _LEASE_SECONDS * (not for_the_last_time)
        with contextlib.suppress(OSError):
            os.utime(self._lease, (until, until))

    def close(self, status: str) -> None:
        """At the run's end. Only a trial has to leave the disk as it found it."""
        was_refuted = bool(self._story.attempts) and _was_refuted(self._story.attempts[-1])
        is_cut_off = self._is_trial and status == "interrupted"
        if was_refuted or is_cut_off:
            self._undo_the_attempt()
        if self._is_trial:
            self._undo(
                self._folder / (file_names.CARRIED if is_cut_off else file_names.TRIAL_FILES), 0.0, 0.0
            )
        if self._is_trial or status == "finished":
            shutil.rmtree(self._log.folder, ignore_errors=True)
        if status == "finished":
            (self._folder / file_names.LEFTOVERS).unlink(missing_ok=True)
        for name, ours in taken_names(self._folder).items():
            self._report(e.Notice(f"The script writes {name} in the run folder itself, so ours is {ours}."))

    def _aside(self) -> Path:
        return self._folder / file_names.SET_ASIDE / f"attempt-{len(self._story.attempts)}"

    def _undo_the_attempt(self) -> None:
        if not (self._story.attempts and self._lease.exists()):
            return
        attempt, aside = self._story.attempts[-1], self._aside()
        checked_at = (
            _end_of_a_long_loop(read_events(self._folder), attempt) if self._log.lines.exists() else None
        )
        since = checked_at or attempt.started
        # A `steps` loop skips its finished turns, so what they wrote would not be written again.
        if self._undo(aside, since, max(since, attempt.kept_at or 0.0)) and not self._is_trial:
            self._report(
                e.Notice(f"The script's files are as this run found them. What it had written is in {aside}.")
                if checked_at is None
                else e.Notice(f"What the script wrote after the last passed check is in {aside}.")
            )
        if checked_at is not None:
            which = "its files" if checked_at == math.inf else "its files from before the last passed check"
            self._report(
                e.Notice(
                    f"A hand-written loop cannot be replayed, so the script keeps {which}, and may go on from its own "
                    "checkpoints. With macml.runner.steps it would go on exactly."
                )
            )

    def _undo(self, aside: Path, since: float, since_in_loop: float) -> bool:
        """Take back the changes made after these times. Returns whether anything went into `aside`."""
        if not self._log.folder.is_dir():
            return False
        ended = self._lease.stat().st_mtime if self._lease.exists() else 0.0
        wanted: dict[str, Stamp | None] = {}
        left, kept = [], {}
        for path, history in self._log.histories().items():
            now, cut = stamp_of(path), since_in_loop if history.in_loop else since
            if history.is_database:
                left += [path] * (now != history.changes[0].found or stamp_of(f"{path}-wal") is not None)
                continue
            if history.changes[0].time <= cut:
                kept[path] = history
            if (change := self._first_to_undo(path, history, now, cut)) is None or change.found == now:
                continue
            if _is_shared(history, now, ended) or not self._can_restore(path, change.found):
                history.is_shared = True
                left.append(path)
            else:
                wanted[path] = change.found
        left += self._restore(wanted, aside)
        if self._story.attempts and ended:
            Leftovers(self._shared).add(left, max(since, self._story.attempts[-1].started), ended)
        self._lease.unlink(missing_ok=True)
        self._log.keep_only(kept)
        if left:
            names = [os.path.relpath(path, self._directory) for path in left[:_MOST_NAMED]]
            more = f" and {len(left) - _MOST_NAMED:,} more" * (len(left) > _MOST_NAMED)
            self._report(
                e.Notice(
                    f"Not put back: {', '.join(names)}{more}. A database is left alone, and so is a file of over 1 GB "
                    "or one that another program has written to."
                )
            )
        return aside.exists()

    def _first_to_undo(self, path: str, history: History, now: Stamp | None, cut: float) -> Change | None:
        later = next((change for change in history.changes if change.time > cut), None)
        if later is not None and (later.found == now or self._can_restore(path, later.found)):
            return later
        # With no copy from the time of the cut, only the first state is known to be sound.
        return history.changes[0] if later or (now and now.modified_ns / 1e9 > cut) else None

    def _can_restore(self, path: str, stamp: Stamp | None) -> bool:
        return stamp is None or stamp.kind == "folder" or os.path.lexists(self._log.copy_of(path, stamp))

    def _restore(self, wanted: dict[str, Stamp | None], aside: Path) -> list[str]:
        """Returns the paths that refused. Contents are cleared before their folders, and put back after them."""
        refused = []
        for name in sorted(wanted, reverse=True):
            try:
                self._set_aside(Path(name), wanted[name], aside)
            except OSError:
                refused.append(name)
        for name in sorted(wanted.keys() - set(refused)):
            path, stamp = Path(name), wanted[name]
            try:
                if stamp is not None:
                    (path if stamp.kind == "folder" else path.parent).mkdir(parents=True, exist_ok=True)
                if stamp is not None and stamp.kind != "folder":
                    copy_whole(self._log.copy_of(name, stamp), path, by_link=True)
                    os.utime(path, ns=(stamp.modified_ns, stamp.modified_ns), follow_symlinks=False)
            except OSError:
                refused.append(name)
        return refused

    def _set_aside(self, path: Path, wanted: Stamp | None, aside: Path) -> None:
        now = stamp_of(path)
        if now is None or now.kind == "other" or (now.kind == "folder" and any(path.iterdir())):
            return  # What is still in a folder is not the script's.
        is_inside = path.is_relative_to(self._directory)
        target = aside / (path.relative_to(self._directory) if is_inside else Path(_OUTSIDE, *path.parts[1:]))
        # The file may have been private by the mode of its folder.
        (self._folder / aside.relative_to(self._folder).parts[0]).mkdir(0o700, exist_ok=True)
        (target if now.kind == "folder" else target.parent).mkdir(parents=True, exist_ok=True)
        if now.kind == "folder":
            path.rmdir()
            return
        copy_whole(path, target, by_link=True)
        if wanted is None or wanted.kind == "folder":
            path.unlink()

    def _bring_back_carried(self) -> None:
        """The files that an interrupted trial's hand-written loop may go on from."""
        carried = self._folder / file_names.CARRIED
        for source in sorted(carried.rglob("*")):
            parts = source.relative_to(carried).parts
            path = Path("/", *parts[1:]) if parts[0] == _OUTSIDE else self._directory.joinpath(*parts)
            found, is_folder = stamp_of(path), stamp_of(source) == Stamp("folder")
            if found is not None and (is_folder or not self._log.back_up(str(path), found, by_link=True)):
                continue
            self._log.begin(str(path), found)
            path.mkdir() if is_folder else copy_whole(source, path)
            self._log.end(str(path))
        shutil.rmtree(carried, ignore_errors=True)


def _is_shared(history: History, now: Stamp | None, ended: float) -> bool:
    """Whether something other than the script has written to the file."""
    if now is None or now.kind == "folder":
        return False
    return history.is_shared or (now.modified_ns / 1e9 > ended if history.writers else now != history.left)


def _was_refuted(attempt: AttemptStory) -> bool:
    return attempt.fault is not None and FAULTS[attempt.fault.kind].refutes_the_gpu


def _end_of_a_long_loop(events: Iterable[e.Event], attempt: AttemptStory) -> float | None:
    """If the attempt spent long in loops that cannot be replayed: until when its work can be trusted."""
    seconds, loop_began, checked_at = 0.0, None, None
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
