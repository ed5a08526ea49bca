"""Starts the undo log for an attempt, and ties it to the attempt's events."""

from __future__ import annotations

from macml.callbacks import events as e
from macml.runner.records.run_folder import shared_folder
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.link import overhear
from macml.runner.worker.script.files.hooks import record
from macml.runner.worker.script.files.recorder import Recorder


def watch_files(guard: Guard) -> Recorder:
    def on_stale_read(name: str) -> None:
        reason = (
            f"the script reads {name}, which has changed since it first started and could not be put back"
        )
        guard.unproved(reason)

    recorder = record(guard.folder, shared_folder(guard.assignment.job, guard.folder), on_stale_read)
    has_an_own_loop = False

    def on_event(event: e.Event) -> None:
        nonlocal has_an_own_loop
        has_an_own_loop |= recorder.in_loop or (isinstance(event, e.FitStarted) and not event.resumable)
        # Only a hand-written loop keeps the files that it had at a check or a checkpoint.
        if has_an_own_loop and isinstance(event, e.ParityChecked | e.CheckpointSaved):
            recorder.mark()

    overhear(guard.link, on_event)
    return recorder
