"""Finds spikes and lasting slowdowns in a series of step times, and says whose fault they are.

Single steps are noisy, so the medians of short windows are compared with the best pace so far. A slowdown
counts only once it has lasted, and it is the device's fault only if neither the input pipeline nor other
programs explain it.
"""

from __future__ import annotations

import collections
import statistics
from dataclasses import dataclass

from macml.callbacks.events import Fault, FaultKind, FaultSeen, Notice

LASTING_SECONDS = 30.0

_WARM_UP_STEPS = 3
_SLOW = 3.0
_SLOW_IF_SHAPES_VARY = 8.0
_LEAST_EXTRA_SECONDS = 0.002
_LASTING_EPOCHS = 1.25
_LASTING_WINDOWS = 3
_SPIKE = 20.0
_SPIKE_SECONDS = 1.0
_BUSY_SHARE = 0.25
_INPUT_BOUND_SHARE = 0.5


@dataclass(frozen=True)
class Spike:
    """One step that took far longer than usual."""

    seconds: float
    usual: float


@dataclass(frozen=True)
class Slowdown:
    """A lasting rise in the time of a step."""

    before: float
    now: float
    lasted: float
    gradual: bool
    factor: float
    """How much slower the device itself must be to be at fault."""
    others: float
    """The share of the machine's CPU time that other processes took meanwhile."""


class StepTimeDetector:
    """Finds spikes and lasting slowdowns in step times.

    It judges the medians of short windows, so that tracing, a short batch or a closed lid moves nothing.
    """

    def __init__(self, varying_shapes: bool = False, lasting_seconds: float = LASTING_SECONDS) -> None:
        """Start with no step times. A slowdown must last `lasting_seconds`, and be greater if shapes vary."""
        self._varying_shapes = varying_shapes
        self._factor = _SLOW_IF_SHAPES_VARY if varying_shapes else _SLOW
        self._patience = lasting_seconds
        self._skip = _WARM_UP_STEPS
        self._window: list[float] = []
        self._window_seconds = 0.0
        self._window_steps = 0
        self._medians: collections.deque[float] = collections.deque(maxlen=3)
        self._best: float | None = None
        self._slow: collections.deque[tuple[float, float]] = collections.deque(maxlen=100)
        self._slow_seconds = self._creep_seconds = self._spike_rest = 0.0
        self._slow_since: float | None = None
        self._spikes = 0
        self.seconds = 0.0
        """Spent in steps so far, not counting pauses."""

    def add_step_time(
        self, seconds: float, epochs_done: float | None = None, others: float = 0.0, steps: int = 1
    ) -> Spike | Slowdown | None:
        """Record the mean time of `steps` steps, and return a spike or a lasting slowdown if this shows one.

        `epochs_done` has a fraction, and is None without epochs. `others` is the CPU share of other programs.
        """
        if self._skip:
            self._skip -= 1
            return None
        self._window.append(seconds)
        self._window_seconds += seconds * steps
        self._window_steps += steps
        spike = self._spike(seconds) if seconds > _SPIKE_SECONDS else None
        fewest = 15 if self._varying_shapes else 5
        if len(self._window) < (fewest if self._window_seconds >= 1.0 else 4 * fewest):
            return spike
        median = statistics.median(self._window)
        count = self._window_steps
        self._window = []
        self._window_seconds = 0.0
        self._window_steps = 0
        self.seconds += median * count
        return self._judge_window(median, median * count, epochs_done, others) or spike

    def _spike(self, seconds: float) -> Spike | None:
        """Return a `Spike` if this step took far longer than usual and none has been reported lately."""
        if self._varying_shapes or not self._medians or self.seconds < self._spike_rest:
            return None
        usual = self._medians[-1]
        if seconds < _SPIKE * usual:
            return None
        self._spike_rest = self.seconds + 60 * 4**self._spikes
        self._spikes += 1
        return Spike(seconds, usual)

    def _judge_window(
        self, median: float, seconds: float, epochs_done: float | None, others: float
    ) -> Slowdown | None:
        """Compare a window's median step time with the best so far, and return a `Slowdown` if it has lasted."""
        self._medians.append(median)
        if self._best is None:
            self._best = median
        elif len(self._medians) == self._medians.maxlen:
            self._best = min(self._best, statistics.median(self._medians))
        if median < max(self._factor * self._best, self._best + _LEAST_EXTRA_SECONDS):
            self._creep_seconds = self._creep_seconds + seconds if median > 1.5 * self._best else 0.0
            self._forget_slow_windows()
            return None
        if not self._slow:
            self._slow_since = epochs_done
        self._slow.append((median, others))
        self._slow_seconds += seconds
        # Metal is known to crawl through a single epoch and then recover.
        outlasts_an_epoch = (
            epochs_done is None
            or self._slow_since is None
            or epochs_done - self._slow_since > _LASTING_EPOCHS
        )
        if self._slow_seconds < self._patience or len(self._slow) < _LASTING_WINDOWS or not outlasts_an_epoch:
            return None
        pace, load = (statistics.median(column) for column in zip(*self._slow, strict=True))
        gradual = self._creep_seconds > self._patience / 2
        slowdown = Slowdown(self._best, pace, self._slow_seconds, gradual, self._factor, load)
        self._patience *= 2
        self._forget_slow_windows()
        return slowdown

    def _forget_slow_windows(self) -> None:
        """Forget the current stretch of slow windows."""
        self._slow.clear()
        self._slow_seconds = 0.0


def judge_slowdown(slowdown: Slowdown, input_share: float | None) -> FaultSeen | Notice:
    """Return a fault of the device for a slowdown, or a notice if the input pipeline or other programs explain it."""
    verb = "has drifted" if slowdown.gradual else "has gone"
    change = f"a step {verb} from {_format_seconds(slowdown.before)} to {_format_seconds(slowdown.now)}"
    own_ratio = slowdown.now * (1 - (input_share or 0.0)) / slowdown.before
    if input_share and own_ratio < slowdown.factor:
        return Notice(f"The input pipeline has slowed down, not the device: {change}.")
    # Threads that wait for one another lose more than the share of the cores that is taken from them.
    if slowdown.others > _BUSY_SHARE and own_ratio < 1.5 * slowdown.factor / max(1 - slowdown.others, 0.1):
        return Notice(f"Other programs are using {slowdown.others:.0%} of the CPU, and {change}.")
    evidence = f"{change} and stayed there for {_format_seconds(slowdown.lasted)}"
    return FaultSeen(Fault(FaultKind.SLOW, evidence, began_fast=True, seconds_per_step=slowdown.now))


def judge_input(input_share: float | None) -> Notice | None:
    """Return a notice if steps spend most of their time waiting for the input pipeline, or else None."""
    if input_share is None or input_share < _INPUT_BOUND_SHARE:
        return None
    return Notice(
        f"{input_share:.0%} of each step is spent waiting for the input pipeline, not for the device."
    )


def describe_spike(spike: Spike) -> Notice:
    """Return a notice that gives the time of one slow step beside the usual time."""
    return Notice(
        f"One step took {_format_seconds(spike.seconds)}, where {_format_seconds(spike.usual)} is usual."
    )


def _format_seconds(seconds: float) -> str:
    """Format a duration in milliseconds or, from a second up, in seconds."""
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:,.1f} s"
