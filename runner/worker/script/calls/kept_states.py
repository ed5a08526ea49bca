"""Keeps, for a replay, the state that a fit call's callbacks have looked at.

A replayed step computes nothing, so the variables go stale. Storing them all after every step would fill the disk. So
this watches what the callbacks read between two steps, and stores only that. In a replay it shows that they read no
more than they did.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from macml.runner.worker.backends.step_function import Reads
from macml.runner.worker.script.calls.replay import Replay
from macml.runner.worker.script.calls.step_state import StepState
from macml.runner.worker.state import training_state
from macml.runner.worker.state.training_state import Arrays


class KeptStates:
    """Decides which arrays the recording of one fit call keeps after each of its entries."""

    def __init__(self, state: StepState, replay: Replay, watch_reads: Callable[[], Reads]) -> None:
        self._watch_reads = watch_reads
        self._state = state
        self._replay = replay
        self._recording = replay.recording
        self._reads: Reads | None = None
        self._may_have_read_all = False
        self._epoch_end_was_read = False
        self.epoch_end: Arrays | None = None
        """The state as the latest epoch's last step left it, until the next step."""
        self.trained_at = 0
        """The index of the latest entry that changed the weights or ended an epoch."""

    def note_all_read(self) -> None:
        """Note that a callback has run the model, and so may have read any variable."""
        self._may_have_read_all = True

    def note_trained(self) -> None:
        """Note that the recording's latest entry is a training step."""
        self.trained_at = self._recording.length - 1

    def note_epoch_end(self, arrays: Arrays | None) -> None:
        """Hold the state after an epoch's last step, which is `arrays` if a replay has loaded some."""
        self.epoch_end = arrays or self._state.capture()
        self.trained_at = self._recording.length - 1
        self._epoch_end_was_read = False

    def leave_epoch_end(self) -> None:
        """Keep as much of the last epoch's state as its callbacks have read, before the next epoch's first step."""
        arrays = self.epoch_end
        self.epoch_end = None
        if arrays is not None and not self._recording.is_replaying:
            kept = arrays if self._epoch_end_was_read else self._state.small_part(arrays)
            self._recording.keep(self.trained_at, kept)

    def latest(self) -> Arrays:
        """Return the state from which a checkpoint goes on, before any callback of the epoch's end changed it."""
        return self.epoch_end or self._state.capture()

    @contextlib.contextmanager
    def between_callbacks(self) -> Iterator[None]:
        """Take in what the callbacks have read, run the block, and then watch them again."""
        self.take_in_reads()
        self._replay.after_callbacks()
        try:
            yield
        finally:
            self._reads = self._watch_reads()

    def take_in_reads(self) -> None:
        """Keep what the callbacks have read since the last step. In a replay, test that it was fresh."""
        read = self._state.changed_by_steps(self.stop_watching())
        reads_all = self._may_have_read_all or not self._state.are_small(read)
        self._may_have_read_all = False
        if not (read or reads_all):
            return
        self._replay.callbacks_have_read(read.keys(), reads_all)
        if self.epoch_end is not None:
            self._epoch_end_was_read |= reads_all
        elif not self._recording.is_replaying:
            arrays = self._state.capture() if reads_all else training_state.read(read)
            self._recording.keep(self._recording.length - 1, arrays)

    def stop_watching(self) -> set[int]:
        """Stop watching, and return the `id` of each variable that has been read."""
        reads = self._reads
        self._reads = None
        return reads.close() if reads else set()
