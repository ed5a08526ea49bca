"""Numbers a script's fit calls, and finds the checkpoint from which each may go on.

A checkpoint counts only for a call with the same data and first weights, and only if all that led up to it is unchanged
(`provenance.py`). Otherwise the call trains from the start. Where that would cost a long unfinished run its progress
after the user has changed something, the run stops instead, and the user chooses.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

from macml.callbacks.events import JobEnded
from macml.runner.policy.pace import LONG_RUN_SECONDS
from macml.runner.records import checkpoint_files, migrations, script_stops
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.script.calls import provenance
from macml.runner.worker.script.calls.identity import Identity, digest
from macml.runner.worker.script.calls.provenance import CallStart
from macml.runner.worker.script.calls.recording import NO_ARRAYS, RecordingStorage
from macml.runner.worker.state import checkpoint
from macml.runner.worker.state.checkpoint import Checkpoint
from macml.runner.worker.state.origin import sources_digest


@dataclass(frozen=True)
class FoundCheckpoint:
    """The number of a call, and the checkpoint from which it goes on, if it has one."""

    fit: int
    checkpoint: Checkpoint | None = None
    allows_other_batches: bool = False
    is_forced: bool = False
    """Something has changed, and the user has asked to go on all the same."""


class Recordings:
    """The stored fit calls and `macml.runner.steps` loops of one run, as this attempt meets them in turn."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._provenance = provenance.current
        self._is_rerun = guard.assignment.script.is_rerun
        self.storage = RecordingStorage(guard.folder, guard.say_once)
        self.next_fit = 0
        self._earlier_sources: str | None = None
        """The digest of the code by which an earlier release's checkpoints know it, taken at the first call."""

    @property
    def later_fits(self) -> list[int]:
        """The numbers of the stored calls that this attempt has yet to reach."""
        return sorted(
            {fit for fit, _ in checkpoint_files.on_disk(self._guard.folder) if fit >= self.next_fit}
        )

    def take_number(self) -> int:
        """Return the number of the call that begins now."""
        self.next_fit += 1
        return self.next_fit - 1

    def start_call(self) -> CallStart | None:
        """Note where the user's code stands as a call begins, if that code is recorded."""
        if self._earlier_sources is None:
            job = self._guard.assignment.job
            first = next(map(self._latest_record, self.later_fits), None)
            self._earlier_sources = (
                digest([sources_digest(job), job.traits]) if first and "sources" in first else ""
            )
        return self._provenance.start_call() if self._provenance else None

    def describe(self, start: CallStart | None) -> dict[str, Any] | None:
        """Return the provenance for a checkpoint of the call that began at `start`."""
        return self._provenance.describe(start) if self._provenance and start else None

    def carry_over_inputs(self, stored: Checkpoint) -> None:
        """Count what a loop had read before this checkpoint as read by this attempt too."""
        if self._provenance and stored.record["provenance"]:
            self._provenance.carry_over(stored.record["provenance"])

    def stored(self, fit: int) -> Checkpoint | None:
        """Return the latest whole checkpoint of a call, in the current format."""
        found = checkpoint.load_latest(self._guard.folder, fit, self._guard.report)
        return found and Checkpoint(migrations.SCRIPT_CHECKPOINT.upgrade(found.record), found.arrays)

    def next_without_steps(self) -> Checkpoint | None:
        """Return the next call's checkpoint if it is one that has no record of its steps."""
        record = self._latest_record(self.next_fit)
        return self.stored(self.next_fit) if record and record.get("has_no_steps") else None

    def find(self, call: Identity, start: CallStart | None) -> FoundCheckpoint:
        """Find the call's checkpoint. A script may skip calls that it had made, so later ones count too."""
        candidates = self.later_fits
        changed: list[tuple[int, Checkpoint, str]] = []
        for fit in candidates:
            stored = self.stored(fit)
            if not (stored and "identity" in stored.record):
                continue
            if not call.can_resume_from(Identity(**stored.record["identity"])):
                continue
            change = self._find_change(start, stored.record)
            if change is None:
                return self._go_on_from(fit, stored, is_forced=False)
            changed = changed or [(fit, stored, change)]
        for fit, stored, change in changed:
            if self._guard.settings.checkpoint.allow_changed_model and self._seconds_at_stake(fit):
                self._guard.unproved(
                    f"as allowed, fit call {fit + 1} goes on from its checkpoint, though {change}"
                )
                return self._go_on_from(fit, stored, is_forced=True)
        if candidates:
            self._explain_fresh_start(start, candidates[0], changed[0][2] if changed else None)
        self.discard_from(self.next_fit)
        return FoundCheckpoint(self.take_number())

    def discard_from(self, fit: int) -> None:
        """Delete what is stored of this call and of all later ones."""
        self.storage.discard_from(fit)

    def give_up(self, fit: int, cause: str) -> None:
        """Discard a recording that has turned out not to fit its call, and say why."""
        self.stop_if_adding_epochs(cause)
        if self._is_rerun:
            self._stop_if_much_is_at_stake(fit, cause, can_go_on=False)
        self._guard.say_once(
            f"Fit call {fit + 1} is not as it was before the restart ({cause}), so it trains again."
        )
        self.discard_from(fit)

    def stop_if_adding_epochs(self, cause: str) -> None:
        """End the run if the user has asked for more epochs, which cannot follow the checkpoint for this cause."""
        if self._guard.assignment.script.adds_epochs:
            self._guard.link.leave(JobEnded(finished=False, refusal=script_stops.cannot_add_epochs(cause)))

    def start_again(self, fit: int, cause: str) -> NoReturn:
        """Give a recording up and end this process, whose script has been shown a past that is not its own."""
        self.give_up(fit, cause)
        self._guard.link.leave(JobEnded(finished=False, again=True))

    def _go_on_from(self, fit: int, stored: Checkpoint, *, is_forced: bool) -> FoundCheckpoint:
        """Give the present call the number of a stored one."""
        self.next_fit = fit + 1
        if self._is_rerun and stored.record["provenance"] is None and self._provenance is not None:
            # The supervisor leaves such a checkpoint to a rerun only if the user has allowed that.
            self._guard.unproved(
                f"as allowed, fit call {fit + 1} goes on, though its script may have changed"
            )
            is_forced = True
        is_long = stored.record["seconds"] >= LONG_RUN_SECONDS
        return FoundCheckpoint(fit, stored, is_forced or (is_long and not self._is_rerun), is_forced)

    def _find_change(self, start: CallStart | None, record: dict[str, Any]) -> str | None:
        """Say what has changed of all that led up to a checkpoint, or return None if nothing has."""
        if record["provenance"] is not None and self._provenance is not None and start is not None:
            return self._provenance.find_change(start, record["provenance"])
        # An earlier release stored at most one digest of all the code. A pickled function's is never the same twice.
        is_script = self._guard.assignment.job.kind.owns_its_process
        if is_script and record.get("sources", self._earlier_sources) != self._earlier_sources:
            return "the script or one of its modules has changed"
        return None

    def _explain_fresh_start(self, start: CallStart | None, stored_fit: int, change: str | None) -> None:
        """Say why the present call trains from the start though a checkpoint is stored, or stop the run."""
        can_go_on = change is not None
        if change is None and (record := self._latest_record(stored_fit)) is not None:
            change = self._find_change(start, record)
        self.stop_if_adding_epochs(change or "it has another model or other data")
        number = self.next_fit + 1
        if change is None and not self._is_rerun:
            self._guard.say_once(
                f"Fit call {number} has another model or other data than before the restart, so it "
                "trains from the start. Seed the script's random numbers, so that it can continue instead."
            )
            return
        change = change or "it has another model or other data"
        self._stop_if_much_is_at_stake(self.next_fit, change, can_go_on=can_go_on)
        self._guard.say_once(f"Fit call {number} trains from the start, since {change}.")

    def _stop_if_much_is_at_stake(self, fit: int, cause: str, *, can_go_on: bool) -> None:
        """End the run if discarding the calls from `fit` on would cost a long unfinished run its progress."""
        seconds = self._seconds_at_stake(fit)
        if seconds and not self._guard.settings.checkpoint.allow_changed_model:
            reason = script_stops.progress_at_stake(cause, seconds, self._guard.folder, can_go_on=can_go_on)
            self._guard.link.leave(JobEnded(finished=False, refusal=reason))

    def _seconds_at_stake(self, first_fit: int) -> float:
        """Return how long the calls from `first_fit` on have trained, if that is long and the last is unfinished."""
        fits = sorted({fit for fit, _ in checkpoint_files.on_disk(self._guard.folder) if fit >= first_fit})
        records = [record for record in map(self._latest_record, fits) if record is not None]
        seconds = sum(record["seconds"] for record in records if "turn" not in record)
        # A loop's checkpoint counts the time of the whole script.
        seconds = max([seconds, *(record["seconds"] for record in records)])
        return seconds if seconds >= LONG_RUN_SECONDS and records[-1]["is_unfinished"] else 0.0

    def _latest_record(self, fit: int) -> dict[str, Any] | None:
        """Return the record of a call's latest checkpoint without its arrays, or None if it cannot be read."""
        paths = [
            path for place, path in checkpoint_files.on_disk(self._guard.folder).items() if place[0] == fit
        ]
        head = checkpoint.read(paths[-1], prefix=NO_ARRAYS) if paths else None
        try:
            return migrations.SCRIPT_CHECKPOINT.upgrade(head.record) if head else None
        except migrations.LaterFormat:  # `stored` refuses it by name.
            return None
