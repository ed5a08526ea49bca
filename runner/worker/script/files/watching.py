"""Starts recording the user's files and code for one attempt, in the worker and in each Python that it starts."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from macml.callbacks import events as e
from macml.runner.records import script_stops
from macml.runner.records.run_folder import shared_folder
from macml.runner.records.undo_log import add_leftovers
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.link import overhear
from macml.runner.worker.script.calls import provenance
from macml.runner.worker.script.files.downloads import SharedDownloads
from macml.runner.worker.script.files.leftovers import LeftoverWatch
from macml.runner.worker.script.files.recorder import Recorder
from macml.runner.worker.script.running import children
from macml.runner.worker.script.running.stored_code import StoredCode


@dataclass(frozen=True)
class WatchedScript:
    """What follows the user's code through one attempt."""

    files: Recorder
    code: StoredCode
    leftovers: LeftoverWatch
    provenance: provenance.Provenance


def watch_script(guard: Guard, arguments: dict[str, Any]) -> WatchedScript:
    """Record what the user's code reads and writes from now on, and load that code from the run folder."""
    job = guard.assignment.job
    attempt = guard.assignment.script
    setup = children.RecordingSetup(
        run_folder=str(guard.folder),
        shared_folder=str(shared_folder(job, guard.folder)),
        directory=job.directory,
        input_log=str(attempt.log_in(guard.folder)),
        script=arguments.get("script"),
        constants=arguments.get("constants", {}),
    )
    files, code = children.start_recording(setup)
    on_use = functools.partial(_stop_at_a_leftover, guard, files)
    leftovers = LeftoverWatch(files, attempt.earlier_logs_in(guard.folder), on_use)
    files.inputs.read_listeners.append(leftovers.note_read)
    files.inputs.existence_listeners.append(leftovers.note_use)
    if "swept" in arguments:
        downloads = SharedDownloads(code, arguments)
        files.inputs.existence_listeners.append(downloads.note_existence_test)
        files.download_under_way = downloads.number_under_way
    _back_up_again_at_each_check(guard, files)
    provenance.current = provenance.Provenance(code, files, attempt, arguments["seed"])
    return WatchedScript(files, code, leftovers, provenance.current)


def _stop_at_a_leftover(guard: Guard, files: Recorder, path: str) -> None:
    """End the attempt before the script uses a file that could not be put back, unless the user allows that."""
    name = files.paths.project.name_of(path)
    if guard.settings.checkpoint.allow_changed_model:
        guard.unproved(f"as allowed, the script reads {name}, which could not be put back")
        return
    with files.recording():
        add_leftovers(files.paths.shared_folder, files.paths.project, [path])
    reason = script_stops.file_not_put_back([name], files.paths.run_folder)
    guard.link.leave(e.JobEnded(finished=False, refusal=reason))


def _back_up_again_at_each_check(guard: Guard, files: Recorder) -> None:
    """Let a hand-written loop go back to the files that it had at its last check or checkpoint."""
    has_an_own_loop = False

    def on_event(event: e.Event) -> None:
        nonlocal has_an_own_loop
        has_an_own_loop |= files.in_loop or (isinstance(event, e.FitStarted) and not event.resumable)
        if has_an_own_loop and isinstance(event, e.ParityChecked | e.CheckpointSaved):
            files.start_period()

    overhear(guard.link, on_event)
