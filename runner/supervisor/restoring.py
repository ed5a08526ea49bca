"""Undoes a script's changes to files, by its undo log.

Only what is provably the script's own change is undone, and only while the file is exactly as the script left it.
Nothing is deleted before it lies in the run folder, and each step can be done twice, so a kill loses nothing. Where a
file cannot be put back, its backup is kept.
"""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from macml.runner.records.undo_log import (
    DATABASE_COMPANIONS,
    Change,
    PathHistory,
    Stamp,
    UndoLog,
    copy_whole,
    same_content,
    stamp_of,
)


@dataclass(frozen=True)
class UndoPeriod:
    """The times between which the script's changes are undone."""

    since: float
    since_in_loop: float
    """The same for what the body of a `macml.runner.steps` loop wrote."""
    ended: float
    """When the script was last alive."""


@dataclass
class UndoPlan:
    """What is to become of each path that the script has changed."""

    to_undo: dict[str, Change] = field(default_factory=dict)
    blocked: dict[str, Change] = field(default_factory=dict)
    """The changes that cannot be undone."""
    kept: dict[str, PathHistory] = field(default_factory=dict)
    """The paths with earlier changes that stay, and that the log must therefore remember."""


def plan_undo(log: UndoLog, period: UndoPeriod, spared: Collection[str] = ()) -> UndoPlan:
    """Decide, without changing anything, which changes to undo. The `spared` paths are left out."""
    plan = UndoPlan()
    for path, history in log.histories().items():
        if path in spared:
            continue
        now = stamp_of(path)
        since = period.since_in_loop if history.in_loop else period.since
        change = _first_to_undo(log, history, now, since)
        if history.changes[0].time <= since and change is not history.changes[0]:
            plan.kept[path] = history
        if change is None or not _needs_undoing(log, path, history, change, now):
            continue
        if _is_as_the_script_left_it(path, history, now, period.ended) and _can_restore(log, change, now):
            plan.to_undo[path] = change
        else:
            history.is_shared = True
            plan.blocked[path] = change
    _block_whole_databases(plan)
    _block_folders_in_use(plan)
    return plan


def carry_out(log: UndoLog, plan: UndoPlan, aside: Path, originals: Path) -> list[str]:
    """Undo the planned changes, and return the paths that could not be put back.

    What the script had written goes into `aside`, and the backups of those paths go into `originals`.
    """
    failed = dict(plan.blocked)
    log.begin_restoring(plan.to_undo)
    # Contents are cleared before their folders, and put back after them.
    for path in sorted(plan.to_undo, reverse=True):
        try:
            _set_aside(log, path, plan.to_undo[path].found, aside)
        except OSError:
            failed[path] = plan.to_undo[path]
    for path in sorted(plan.to_undo.keys() - failed.keys()):
        try:
            _put_back(log, Path(path), plan.to_undo[path])
        except OSError:
            failed[path] = plan.to_undo[path]
    # Last, since a folder may have been read-only.
    for path, change in sorted(plan.to_undo.items(), reverse=True):
        if path not in failed and change.found is not None and change.found.mode is not None:
            with contextlib.suppress(OSError):  # exFAT has no modes.
                Path(path).chmod(change.found.mode)
    for path, change in failed.items():
        if (backup := _backup_of(log, change)) is not None:
            copy_whole(backup, _make_place(log, path, originals), by_link=True)
    log.keep_only(plan.kept)
    return sorted(failed)


def _first_to_undo(log: UndoLog, history: PathHistory, now: Stamp | None, since: float) -> Change | None:
    """Return the change whose `found` state the path should have again, or None if it should stay."""
    later = next((change for change in history.changes if change.time > since), None)
    if later is not None and _can_restore(log, later, now):
        return later
    is_written_since = history.is_open and now is not None and now.modified_ns / 1e9 > since
    # With no backup from that time, only the first state is known to be sound.
    return history.changes[0] if later or is_written_since else None


def _needs_undoing(log: UndoLog, path: str, history: PathHistory, change: Change, now: Stamp | None) -> bool:
    """Return whether the script has changed the path, and it still differs from what the change found."""
    found = change.found
    if not (history.has_altered or history.is_open):
        return False
    if not same_content(found, now):
        return True
    if found is None or now is None:
        return False
    backup = _backup_of(log, change)
    if history.is_mapped and backup is not None:
        filecmp.clear_cache()
        if not filecmp.cmp(path, backup, shallow=False):
            return True
    return found.mode not in (None, now.mode)


def _is_as_the_script_left_it(path: str, history: PathHistory, now: Stamp | None, ended: float) -> bool:
    """Return whether nothing but the script has written to the path."""
    if history.is_being_restored and (now is None or _has_other_names(path)):
        return True  # A kill has cut our own work short.
    if history.is_shared:
        return False
    if history.is_open:
        return now is None or now.modified_ns / 1e9 <= ended
    return history.is_as_left(now)


def _can_restore(log: UndoLog, change: Change, now: Stamp | None) -> bool:
    """Return whether what the change found can be had again."""
    found = change.found
    if found is None or found.kind == "folder" or same_content(found, now):
        return True
    backup = _backup_of(log, change)
    # A backup that is a hard link changes with the file, if another program writes to that under its new name.
    return backup is not None and (not _has_other_names(backup) or same_content(stamp_of(backup), found))


def _backup_of(log: UndoLog, change: Change) -> Path | None:
    """Return the backup of what a change found, if there is one."""
    backup = log.folder / change.backup if change.backup else None
    return backup if backup is not None and os.path.lexists(backup) else None


def _has_other_names(path: str | Path) -> bool:
    """Return whether the path is a file with more than one hard link."""
    stamp = stamp_of(path)
    return stamp is not None and stamp.kind == "file" and os.lstat(path).st_nlink > 1


def _block_whole_databases(plan: UndoPlan) -> None:
    """Leave all the files of a database alone if one of them must be, since a part would corrupt it."""

    def database_of(path: str) -> str:
        ending = next((ending for ending in DATABASE_COMPANIONS if path.endswith(ending)), "")
        return path.removesuffix(ending)

    blocked = set(map(database_of, plan.blocked))
    for path in [path for path in plan.to_undo if database_of(path) in blocked]:
        plan.blocked[path] = plan.to_undo.pop(path)


def _block_folders_in_use(plan: UndoPlan) -> None:
    """Leave a folder that the script has made if it holds something that stays."""
    for path in sorted(plan.to_undo, reverse=True):
        if _is_folder(stamp_of(path)) and not _is_folder(plan.to_undo[path].found):
            entries = (entry for entry in Path(path).iterdir() if not _is_left_by_the_system(entry))
            if any(str(entry) not in plan.to_undo for entry in entries):
                plan.blocked[path] = plan.to_undo.pop(path)


def _is_folder(stamp: Stamp | None) -> bool:
    """Return whether a stamp is that of a folder."""
    return stamp is not None and stamp.kind == "folder"


def _is_left_by_the_system(entry: Path) -> bool:
    """Return whether Finder, a disk without extended attributes, Python or SQLite has made this entry unasked."""
    return (
        entry.name in (".DS_Store", "__pycache__")
        or entry.name.startswith("._")
        or entry.name.endswith("-shm")
    )


def _make_place(log: UndoLog, path: str, folder: Path) -> Path:
    """Return the place for a copy of `path` in one of the run's folders, whose parents now exist."""
    run_folder = log.folder.parent
    # The file may have been private by the mode of its folder.
    (run_folder / folder.relative_to(run_folder).parts[0]).mkdir(0o700, exist_ok=True)
    place = log.project.copy_in(folder, path)
    place.parent.mkdir(parents=True, exist_ok=True)
    return place


def _set_aside(log: UndoLog, name: str, wanted: Stamp | None, aside: Path) -> None:
    """Copy what the script has left at a path into `aside`, and remove it unless a file will take its place."""
    path, now = Path(name), stamp_of(name)
    if now is None or now.kind == "other" or (_is_folder(now) and _is_folder(wanted)):
        return
    place = _make_place(log, name, aside)
    if now.kind == "folder":
        place.mkdir(exist_ok=True)
        for entry in filter(_is_left_by_the_system, list(path.iterdir())):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink(missing_ok=True)
        path.rmdir()
        return
    if os.path.lexists(place) and os.path.samestat(os.lstat(place), os.lstat(path)):
        place.unlink()  # A kill came after the link was made. It must not pass for one of the user's own.
    is_replaced = wanted is not None and wanted.kind != "folder"
    # A file that may stay, to be written in place, must share nothing with its copy.
    may_stay = is_replaced and (_has_other_names(path) or same_content(now, wanted))
    if not (may_stay and os.path.lexists(place)):
        copy_whole(path, place, by_link=not may_stay)
    if name.endswith("-wal"):  # SQLite's index of that log is of no use without it.
        Path(name.removesuffix("-wal") + "-shm").unlink(missing_ok=True)
    if not may_stay:
        path.unlink(missing_ok=True)  # On exFAT and SMB, a `._` file goes with its twin.


def _put_back(log: UndoLog, path: Path, change: Change) -> None:
    """Give a path the content and the time that the change found."""
    found, backup = change.found, _backup_of(log, change)
    if found is None:
        return
    if found.kind == "folder":
        path.mkdir(exist_ok=True)
        return
    if backup is None:  # Only its mode has changed.
        return
    if _has_other_names(path) and os.lstat(path).st_ino == change.inode and not path.samefile(backup):
        shutil.copyfile(backup, path)  # Its other names must get the old content too.
    else:
        copy_whole(backup, path, by_link=True)
    with contextlib.suppress(OSError):
        os.utime(path, ns=(found.modified_ns, found.modified_ns), follow_symlinks=False)
