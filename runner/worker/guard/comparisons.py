"""Compares one call with the CPU or times it, apart from the job's own work, and reports any fault."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from macml.callbacks.comparing.checker import Checker, gist_of
from macml.callbacks.engine import CannotCompare, Engine, NotYetComparable
from macml.callbacks.events import DeviceTimed, Fault, FaultSeen
from macml.runner.records.protocol import Activity
from macml.runner.worker.guard.backend import WorkWatcher
from macml.runner.worker.guard.ledger import Call
from macml.runner.worker.guard.reporter import Reporter


class Verdict(NamedTuple):
    """What came of comparing one call. A comparison that raised has compared nothing."""

    compared: tuple[str, ...] = ()
    """The parts of the step that were compared, such as "loss" and "gradient"."""
    fault: Fault | None = None
    error: Exception | None = None

    @property
    def has_agreed(self) -> bool:
        """Whether something was compared, and all of it was within rounding."""
        return bool(self.compared) and self.fault is None

    @property
    def reason(self) -> str:
        """Why the comparison could not be made, in one line."""
        return "" if self.error is None else gist_of(self.error)

    @property
    def is_hopeless(self) -> bool:
        """Whether no later comparison of this engine could be made either."""
        return isinstance(self.error, CannotCompare) and not isinstance(self.error, NotYetComparable)

    @property
    def lies_with_the_batch(self) -> bool:
        """Whether this batch gives nothing to compare, which says nothing against the device."""
        return isinstance(self.error, (FloatingPointError, NotYetComparable))


class Comparisons:
    """Runs trials on the GPU and the CPU, and keeps their time and their work apart from the job's."""

    def __init__(self, reporter: Reporter) -> None:
        self.checker = Checker(self._announce_engine)
        self.watchers: list[WorkWatcher] = []
        self.seconds = 0.0
        """Spent inside `apart_from_the_job` so far."""
        self._reporter = reporter
        self._is_apart = False
        self._repeated: tuple[Engine, float] | None = None

    @contextlib.contextmanager
    def apart_from_the_job(self, *, renews_patience: bool = True) -> Iterator[None]:
        """Run a block whose time is not counted as a step's, and whose work is not taken for the job's.

        With `renews_patience`, a step that this interrupts gets a first step's time, since it may yet have to compile.
        """
        pulse = self._reporter.link.pulse
        began = time.monotonic()
        activity = pulse.read().activity
        was_apart = self._is_apart
        self._is_apart = True
        try:
            with contextlib.ExitStack() as held:
                for watcher in self.watchers:
                    held.enter_context(watcher.unwatched())
                self.announce_turn("cpu")
                yield
        finally:
            self._is_apart = was_apart
            pulse.beat(Activity.FIRST_STEP if activity is Activity.STEP and renews_patience else activity)
            if not was_apart:
                self.seconds += time.monotonic() - began

    def add_seconds(self, seconds: float) -> None:
        """Count time that a back end has spent on comparing ops in the midst of the job's own work."""
        self.seconds += seconds

    def compare(self, call: Call, usual_seconds: float | None = None) -> Verdict:
        """Run a call on its device and on the CPU, and return what that shows. It never raises.

        `usual_seconds` is how long the same comparison has taken before, if it has been made.
        """
        self._repeated = None if usual_seconds is None else (call.engine, usual_seconds)
        try:
            fault = self.checker.find_fault(call.engine, call.batch)
            compared = self.checker.compared
            if not compared:
                raise CannotCompare("it has no result that could be compared")
            if fault is not None and call.one_step is not None:
                fault = self.checker.find_fault(call.one_step.engine, call.one_step.batch) or fault
        except Exception as error:  # What cannot be checked is never a fault.
            return Verdict(error=error)
        finally:
            self._repeated = None
            self.announce_turn("cpu")
        return Verdict(compared, fault)

    def report_fault(self, fault: Fault) -> None:
        """Report a wrong result, with every layer blamed that runs the same kernels. The attempt usually ends here."""
        for watcher in self.watchers:
            fault = watcher.widen_blame(fault)
        self._reporter.report(FaultSeen(fault))

    def time_step(self, engine: Engine, batch: Any) -> float:
        """Time a step on one engine, report that as an early estimate for the race, and return the seconds."""
        seconds = self.checker.seconds_per_step(engine, batch)
        self._reporter.report(DeviceTimed(engine.name, "check", seconds))
        return seconds

    def announce_turn(self, device: str, usual_seconds: float | None = None) -> None:
        """Tell the watchdog which device computes next, since the CPU's half of a check is no silence of the GPU's.

        Work that has `usual_seconds` has run before, so it needs no time to compile.
        """
        pulse = self._reporter.link.pulse
        if device == "cpu":
            pulse.beat(Activity.USER_CODE)
        elif usual_seconds is None:
            pulse.beat(Activity.CHECKING)
        else:
            pulse.beat_checking_again(usual_seconds)

    def _announce_engine(self, engine: Engine) -> None:
        """Announce an engine's turn. The search for a fault's cause runs new engines, which have to compile."""
        repeated, usual_seconds = self._repeated or (None, None)
        self.announce_turn(engine.name, usual_seconds if engine is repeated else None)
