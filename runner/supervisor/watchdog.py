"""Decides when a silent worker has hung. Pure: time, pulse and tracebacks are arguments."""

from __future__ import annotations

import re
from dataclasses import dataclass

from macml.callbacks.events import Fault, FaultKind, Notice
from macml.runner.policy.pace import duration
from macml.runner.records.protocol import Activity, Beat

HANG_SECONDS = 30.0
HANG_STEPS = 300
PATIENT_SECONDS = 600.0
"""For a first step, a new shape, importing and user code."""
_CHECK_FACTOR = 5
_LONGEST_TICK = 2.0
_IDLE_SHARE = 0.02
_RACE_SECONDS = 20.0
_RACE_STEPS = 30

_INPUT_FRAME = re.compile(
    r" in generator_py_func$|data_adapter\w*\.py\"|macml/runner/data/|/runner/data/", re.M
)
_ITERATOR_FRAME = re.compile(r"gen_dataset_ops\.py\"|iterator_ops\.py\"")
_WINDOW_FRAME = re.compile(r'matplotlib/\S+\.py", line \d+ in (show|ginput|waitforbuttonpress)$', re.M)
_NATIVE_CALL = re.compile(
    r"tensorflow/python/(eager/(execute|context)|ops/gen_\w+|framework/(ops|constant_op))\.py"
)


@dataclass(frozen=True)
class Expectations:
    """What is known of how long the worker's steps should take."""

    seconds_per_step: float | None = None
    varying_shapes: bool = False
    racing_against: float | None = None
    """The CPU's seconds a step, while the GPU has yet to show that it can take one."""
    warm_up_seconds: float = 0.0
    """What the CPU needed to trace and compile."""


class Watchdog:
    """Measures how long a worker's pulse has been silent, and judges that silence."""

    def __init__(self, hang_seconds: float | None = None) -> None:
        self._hang_seconds = hang_seconds
        self._beat = Beat(-1, Activity.IMPORTING, 0)
        self._now: float | None = None
        self._silence = 0.0
        self._cpu_seconds = self._cpu_seconds_at_beat = 0.0
        self._next_look = 0.0
        self._warned = False

    def register_pulse(
        self, beat: Beat, now: float, *, cpu_seconds: float = 0.0, stopped: bool = False
    ) -> None:
        """Take in a reading of the pulse at the time `now`. Time in which the worker was `stopped` does not count."""
        tick = 0.0 if self._now is None else now - self._now
        self._now = now
        self._cpu_seconds = cpu_seconds
        if beat.number != self._beat.number:
            self._beat = beat
            self._cpu_seconds_at_beat = cpu_seconds
            self._silence = self._next_look = 0.0
            self._warned = False
        elif not stopped and tick <= _LONGEST_TICK:
            # A longer tick means that the supervisor itself was stopped or asleep.
            self._silence += tick

    def is_overdue(self, expected: Expectations) -> bool:
        """Return whether the silence is long enough to look at the worker's tracebacks."""
        limit = min(self._limit(expected), self._race_limit(expected))
        return self._silence > max(limit, self._next_look)

    def judge(self, tracebacks: str, expected: Expectations) -> Fault | Notice | None:
        """Return a fault if the tracebacks show that the device has hung or is too slow, or a notice for other waits."""
        self._next_look = self._silence * 1.25
        activity = self._beat.activity
        silence = duration(self._silence)
        innermost = _innermost_of_main_thread(tracebacks)
        waits_for_input = bool(_INPUT_FRAME.search(tracebacks) or _ITERATOR_FRAME.search(innermost))
        in_tensorflow = bool(_NATIVE_CALL.search(innermost)) and not waits_for_input
        if self._silence > self._race_limit(expected) and in_tensorflow:
            cpu = duration(expected.racing_against or 0.0)
            evidence = f"the GPU has spent {silence} on a step that the CPU does in about {cpu}"
            return Fault(FaultKind.SLOW, evidence, seconds_per_step=self._silence)
        if self._silence <= self._limit(expected):
            return None
        if activity is Activity.USER_CODE and _WINDOW_FRAME.search(tracebacks):
            return self._warn_once("a figure's window")
        if activity is Activity.USER_CODE or (waits_for_input and activity is not Activity.IMPORTING):
            idle = self._cpu_seconds - self._cpu_seconds_at_beat < _IDLE_SHARE * self._silence
            limited = self._hang_seconds is not None and self._silence > self._patient_limit(expected)
            if not (limited or (in_tensorflow and idle)):
                return self._warn_once("the input pipeline" if waits_for_input else "the job's own code")
            return Fault(FaultKind.HANG, f"the worker has been silent for {silence}, outside a step")
        self._next_look = float("inf")
        if activity is Activity.IMPORTING:
            return Fault(FaultKind.HANG, f"importing TensorFlow has not ended after {silence}")
        usual = f" (a step takes {duration(expected.seconds_per_step)})" if expected.seconds_per_step else ""
        return Fault(FaultKind.HANG, f"the device has been silent for {silence}{usual}")

    def _warn_once(self, where: str) -> Notice | None:
        """Return a notice of where the worker waits, the first time in each silence."""
        if self._warned:
            return None
        self._warned = True
        return Notice(f"Waiting on {where} for {duration(self._silence)} now. The device is not the cause.")

    def _steady_limit(self, expected: Expectations) -> float:
        """Return the seconds of silence that an ordinary step may take."""
        return self._hang_seconds or max(HANG_SECONDS, HANG_STEPS * (expected.seconds_per_step or 0.0))

    def _patient_limit(self, expected: Expectations) -> float:
        """Return the seconds of silence that a first step, an import or the user's code may take."""
        if self._hang_seconds is not None:
            return max(60.0, 10 * self._hang_seconds)
        return max(PATIENT_SECONDS, 3 * self._steady_limit(expected))

    def _limit(self, expected: Expectations) -> float:
        """Return the seconds of silence that the worker's present activity may take."""
        if self._beat.activity is Activity.CHECKING_AGAIN:
            # The graph may be an evaluation's, of which the pace of training says nothing.
            return max(self._steady_limit(expected), _CHECK_FACTOR * self._beat.usual_seconds)
        known = self._hang_seconds is not None or not expected.varying_shapes
        steady = self._beat.activity is Activity.STEP and known
        return self._steady_limit(expected) if steady else self._patient_limit(expected)

    def _race_limit(self, expected: Expectations) -> float:
        """Return the seconds of silence after which the GPU has lost its race against the CPU."""
        if expected.racing_against is None or self._beat.activity is Activity.USER_CODE:
            return float("inf")
        return _RACE_SECONDS + _RACE_STEPS * expected.racing_against + 3 * expected.warm_up_seconds


def _innermost_of_main_thread(tracebacks: str) -> str:
    """Return the main thread's innermost frame. faulthandler lists that thread last, innermost frame first."""
    frames = tracebacks.strip().rpartition("(most recent call first):\n")[2]
    return frames.partition("\n")[0]
