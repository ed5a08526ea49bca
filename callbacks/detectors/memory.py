"""Finds a trend in samples of a process's memory, and forecasts when it meets the limit.

Caches grow too, and then level off. So only growth that is steady over each quarter of the samples counts as
a leak. It is a fault only once the room that is left is about what a checkpoint needs, and never if the run
will end before the memory does.
"""

from __future__ import annotations

import collections
import itertools
import statistics
from collections.abc import Sequence

from macml.callbacks.events import Fault, FaultKind, FaultSeen, Notice

Sample = tuple[int, float]
"""Batches so far, and megabytes."""

_KEPT = 128
_FEWEST = 4
_LEAST_GROWTH_SHARE = 0.01
# Under the default limit this lies above Metal's buffer cache, which looks like a leak while it fills.
_NOTICE_SHARE = 0.5
_MARGIN_SHARE = 0.05
_MARGIN_RISES = 3.0
_WIDEST_MARGIN_SHARE = 0.4


class MemoryDetector:
    """Finds a steady growth in samples of memory, and says when it will reach the limit.

    `enforced` says that the user chose the limit, so that passing it is a fault even with no trend.
    """

    def __init__(self, limit_mb: float, enforced: bool = False) -> None:
        """Start with no samples, and with this limit in megabytes."""
        self.limit_mb = limit_mb
        self._enforced = enforced
        self._recent: collections.deque[Sample] = collections.deque(maxlen=16)
        self._history: list[Sample] = []
        self._spacing = 1
        self._noticed = self._faulted = False

    def add_sample(
        self,
        batches: int,
        megabytes: float,
        batches_left: float | None = None,
        step: int = 0,
        steps_a_batch: float = 1,
    ) -> FaultSeen | Notice | None:
        """Record one sample of memory, and return a notice or a fault if it is growing towards the limit.

        `step` and `steps_a_batch` serve only to name the step in a forecast.
        """
        self._remember((batches, megabytes))
        if self._faulted or megabytes < _NOTICE_SHARE * self.limit_mb:
            return None
        room = self.limit_mb - megabytes
        near = room < self._margin()
        if self._noticed and not near:
            return None
        rate = self._growth_rate(near)
        held = f"{megabytes:,.0f} MB of the {self.limit_mb:,.0f} MB allowed"
        if rate is None:
            if room < 0 and self._enforced:
                return self._fault(FaultKind.OUT_OF_MEMORY, f"the process holds {held}")
            return None
        if batches_left is not None and rate * batches_left <= room:
            return None
        growth = f"is growing by {rate / steps_a_batch:.3g} MB a step, and has reached {held}"
        if near:
            return self._fault(FaultKind.LEAK, f"memory {growth}")
        self._noticed = True
        return Notice(
            f"Memory {growth}. It will run out near step {step + int(steps_a_batch * room / rate):,}."
        )

    def _fault(self, kind: FaultKind, evidence: str) -> FaultSeen:
        """Return a fault of this kind, and report nothing more after it."""
        self._faulted = True
        return FaultSeen(Fault(kind, evidence))

    def _remember(self, sample: Sample) -> None:
        """Add a sample to the recent ones and to the long history, which is thinned when it is full."""
        self._recent.append(sample)
        if not self._history or sample[0] - self._history[-1][0] >= self._spacing:
            self._history.append(sample)
        if len(self._history) > _KEPT:
            self._history = self._history[::2]
            self._spacing = max(1, (sample[0] - self._history[0][0]) // len(self._history))

    def _margin(self) -> float:
        """Return the megabytes to keep free: room for the next few rises, and for the checkpoint before a fresh start."""
        rise = max((after[1] - before[1] for before, after in itertools.pairwise(self._recent)), default=0.0)
        margin = _MARGIN_SHARE * self.limit_mb + _MARGIN_RISES * max(rise, 0.0)
        return min(margin, _WIDEST_MARGIN_SHARE * self.limit_mb)

    def _growth_rate(self, near: bool) -> float | None:
        """Return the fastest steady growth in megabytes a batch, or None if there is none.

        Near the limit a short trend must do.
        """
        history = self._history
        recent = list(self._recent)
        spans = [history[len(history) // 8 :], history[len(history) // 2 :]]
        if near:
            spans += [history[-len(history) // 8 :], recent, recent[-_FEWEST:]]
        rates = (_steady_rate(span, _LEAST_GROWTH_SHARE * self.limit_mb) for span in spans)
        return max((rate for rate in rates if rate is not None), default=None)


def _steady_rate(samples: Sequence[Sample], least_growth: float) -> float | None:
    """Return the growth in megabytes a batch if it is steady, or else None.

    It is steady if each quarter lies above the last and growth is not dying down, as a cache's does.
    """
    if len(samples) < _FEWEST:
        return None
    cuts = [len(samples) * quarter // 4 for quarter in range(5)]
    quarters = [zip(*samples[start:end], strict=True) for start, end in itertools.pairwise(cuts)]
    points = [(statistics.median(batches), statistics.median(sizes)) for batches, sizes in quarters]
    rates = [(b[1] - a[1]) / max(b[0] - a[0], 1) for a, b in itertools.pairwise(points)]
    if points[-1][1] - points[0][1] < least_growth or min(rates) <= 0.1 * max(rates):
        return None
    return statistics.median(rates) if rates[-1] >= 0.4 * rates[0] else None
