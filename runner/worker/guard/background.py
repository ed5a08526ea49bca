"""Runs the CPU's half of a sample on a thread of its own. A Mac's CPU is idle while its GPU trains."""

from __future__ import annotations

import statistics
import threading
from collections.abc import Callable
from dataclasses import dataclass

from macml.callbacks.comparing.checker import Pair, fault_of
from macml.callbacks.events import Fault
from macml.runner.worker.guard.ledger import Call, ShapeRecord

# One odd trial is no fault, since rounding may flip a ReLU. That never takes most gradients this far past their bounds.
_BEYOND_ROUNDING = 3.0


@dataclass
class Sample:
    """One step that is compared with the CPU while the run goes on."""

    record: ShapeRecord
    call: Call
    step: int
    has_agreed: bool = False
    """It stays False if the numbers differed, if there were none, or if either half raised."""
    fault: Fault | None = None
    """Set if this one trial is proof of a fault, which may have passed before a second could be made."""


class BackgroundSampler:
    """Has at most one sample under way."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._sample: Sample | None = None

    @property
    def is_busy(self) -> bool:
        """Whether the CPU is still computing its half of a sample."""
        return self._thread is not None and self._thread.is_alive()

    @property
    def needs_attention(self) -> bool:
        """Whether a sample has ended without the two devices having agreed."""
        return self._sample is not None and not self.is_busy and not self._sample.has_agreed

    def begin(self, sample: Sample, before_the_gpu: Callable[[], None]) -> None:
        """Make the GPU's half of a sample now, and start the CPU's, which is fed the GPU's gradients."""
        self._sample = sample
        engine, batch, _ = sample.call
        try:
            reference = engine.reference(batch)
            before_the_gpu()
            state = engine.read(batch)
            on_gpu = engine.trial(batch, state)
        except Exception:  # The sample has not agreed, so a full check follows, and that says why.
            return

        def compare_with_cpu() -> None:
            """Run the CPU's half of the sample and record the verdict. Any error counts as not having agreed."""
            try:
                _judge(sample, Pair(reference, batch, state, on_gpu))
            except Exception:  # As above.
                sample.has_agreed = False

        self._thread = threading.Thread(target=compare_with_cpu, name="check")
        self._thread.start()

    def collect(self) -> Sample | None:
        """Wait for the sample that is under way and hand it over, or return None if there is none."""
        if self._thread is not None:
            self._thread.join()
        sample = self._sample
        self._sample = None
        self._thread = None
        return sample


def _judge(sample: Sample, pair: Pair) -> None:
    """Write into the sample whether the two trials agree and, if their gradients prove one, the fault."""
    if not pair.is_suspect:
        sample.has_agreed = bool(pair.gaps)
        return
    gradients = [excess for excess in pair.excesses() if excess.key[0] == "gradient"]
    if gradients and statistics.median(excess.ratio for excess in gradients) > _BEYOND_ROUNDING:
        sample.fault = fault_of(gradients, sample.call.engine.name)
