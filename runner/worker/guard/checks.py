"""Which of the steps that run on the GPU are compared with the CPU, on which batch, and when."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from macml.callbacks.comparing.checker import Checker, gist_of
from macml.callbacks.engine import CannotCompare, Engine
from macml.callbacks.events import DeviceTimed, Fault, FaultKind, FaultSeen, ParityChecked
from macml.runner.records.protocol import Activity
from macml.runner.worker.guard.reporter import Reporter

# The scheduled checks take 0.7% of the time. These are for new shapes, and for the ends of short calls.
_SPARE_SECONDS, _SPARE_SHARE = 1.5, 0.001
_MOST_AWAITING = 6
_MOST_SHAPES = 1000


@dataclass(eq=False)
class _Work:
    """One step function. TensorFlow traces a graph of it, and so makes an engine, for each kind of input."""

    is_checkable: bool = True
    shapes: set[Any] = field(default_factory=set)


class Call(NamedTuple):
    engine: Engine
    batch: Any
    work: _Work


class Checks:
    """A check is always of a step that really runs, on a batch that it really has."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._pulse = reporter, reporter.link.pulse
        self._checker = Checker(self._take_turn)
        self._by_name: weakref.WeakValueDictionary[Any, _Work] = weakref.WeakValueDictionary()
        self._works: weakref.WeakKeyDictionary[Engine, _Work] = weakref.WeakKeyDictionary()
        self._checked: weakref.WeakSet[Engine] = weakref.WeakSet()
        self._awaiting: dict[_Work, Call] = {}
        self._new_shape: Call | None = None
        self._spare_spent = self._seconds_reported = 0.0
        self._races = False
        self.seconds_per_step = self._checker.seconds_per_step
        self.latest: Call | None = None
        self.seconds = 0.0
        """Spent in here so far."""
        self.first_timings: dict[str, float] = {}
        """What the first check of the latest training step measured on each device."""

    @property
    def are_awaited(self) -> bool:
        return bool(self._awaiting)

    def expect(self, races: bool) -> None:
        """Of the step that comes next."""
        self._races = races

    def saw(self, engine: Engine, batch: Any) -> None:
        """A step is about to run. The first of each step function is checked before that."""
        if (work := self._works.get(engine)) is None:
            work = self._works[engine] = self._by_name.setdefault(engine.family, _Work())
        call = self.latest = Call(engine, batch, work)
        if not self._reporter.settings.fallback.parity:
            self._reporter.unchecked("fallback.parity is false", by_choice=True)
            return
        shape = id(engine), *(tuple(getattr(part, "shape", ())) for part in tf.nest.flatten(batch))
        if work.is_checkable and shape not in work.shapes and len(work.shapes) < _MOST_SHAPES:
            work.shapes.add(shape)
            if len(work.shapes) == 1:
                self._check_first(call)
            else:
                self._new_shape = call
        # Keep the latest batch for the next check, but prefer one whose comparison graph is already built.
        before = self._awaiting.get(work)
        if work.is_checkable and (
            before is None or engine in self._checked or before.engine not in self._checked
        ):
            self._awaiting[work] = call

    def after_step(self) -> None:
        call, self._new_shape = self._new_shape, None
        if call is not None and self._has_spare_time():
            with self.at_work(spare=True):
                self._check(call)

    def are_due(self, loss: float | None) -> bool:
        return len(self._awaiting) > _MOST_AWAITING or self._checker.is_due(loss)

    def verify(self, spare: bool = False) -> bool:
        """Check every step that has run since the last time. Returns whether none awaits a check."""
        if not self._awaiting:
            return True
        self._reporter.flush()
        with self.at_work(spare=spare):
            reasons = {
                call.work: reason for call in list(self._awaiting.values()) if (reason := self._check(call))
            }
        self._awaiting = {work: self._awaiting[work] for work in reasons}
        if len(self._awaiting) >= _MOST_AWAITING:  # They would be tried again for ever, and never be freed.
            self._give_up_on(list(self._awaiting), next(iter(reasons.values())))
        self._report(next(iter(reasons.values())) if self._awaiting else None)
        return not self._awaiting

    def verify_if_cheap(self) -> None:
        """At the end of a call that may be one of thousands."""
        if self._has_spare_time():
            self.verify(spare=True)

    def time_the_cpu(self) -> None:
        with contextlib.suppress(Exception), self.at_work():
            if (call := self.latest) is not None:
                self._time(call.engine.reference(call.batch), call.batch)

    def _time(self, engine: Engine, batch: Any) -> float:
        self._reporter.report(
            DeviceTimed(engine.name, "check", seconds := self.seconds_per_step(engine, batch))
        )
        return seconds

    def _check_first(self, call: Call) -> None:
        self.first_timings = {}
        with self.at_work():
            # The CPU goes first, so that the watchdog knows how long the GPU may take.
            with contextlib.suppress(Exception):
                for engine in (call.engine.reference(call.batch), call.engine) if self._races else ():
                    self.first_timings[engine.name] = self._time(engine, call.batch)
            # If this check raises, the step is about to raise the same.
            passed = self._check(call) is None
        if passed and not self._awaiting and call.work.is_checkable:
            self._reporter.flush()
            self._report()

    def _report(self, reason: str | None = None) -> None:
        reporter, assignment = self._reporter, self._reporter.assignment
        # All that was spent here since the last report, so that the events add up to the whole cost.
        seconds, self._seconds_reported = self.seconds - self._seconds_reported, self.seconds
        reporter.report(ParityChecked(self._pulse.read().step, seconds, reason))
        if reason is not None:
            if reporter.settings.fallback.strict:
                reporter.report(FaultSeen(Fault(FaultKind.UNCHECKED, f"a check failed to run: {reason}")))
            reporter.say_once(f"A check against the CPU failed to run, and will be tried again: {reason}")
        self._checker.rest(reporter.age if assignment.after_fault else None, assignment.seconds_to_last_fault)

    def _check(self, call: Call) -> str | None:
        """Returns why the check could not be made this time, if so."""
        self._checked.add(call.engine)
        try:
            fault = self._checker.find_fault(call.engine, call.batch)
        except CannotCompare as error:
            self._give_up_on([call.work], str(error))
            return None
        except Exception as error:  # What cannot be checked is never a fault.
            return gist_of(error)
        if fault is not None:
            from macml.callbacks.blame import with_alike  # It imports Keras.

            self._reporter.report(FaultSeen(with_alike(fault)))
            call.work.is_checkable = False  # The run goes on all the same, and is not verified.
        return None

    def _give_up_on(self, works: list[_Work], reason: str) -> None:
        for work in works:
            work.is_checkable = False
            self._awaiting.pop(work, None)
        self._reporter.unchecked(f"a step cannot be run on both devices, since {reason}")

    def _has_spare_time(self) -> bool:
        return self._spare_spent < _SPARE_SECONDS + _SPARE_SHARE * self._reporter.age

    def _take_turn(self, engine: str) -> None:
        # The CPU's half of a check is no silence of the GPU's.
        self._pulse.beat(Activity.USER_CODE if engine == "cpu" else Activity.CHECKING)

    @contextlib.contextmanager
    def at_work(self, engine: str = "cpu", spare: bool = False) -> Iterator[None]:
        """Meanwhile, time does not count as a step's, and graphs are not taken for the job's own."""
        began, activity = time.monotonic(), self._pulse.read().activity
        self._take_turn(engine)
        try:
            with self._reporter.graphs.step():
                yield
        finally:
            # The step that follows its first check still has its own graph to prepare.
            self._pulse.beat(Activity.FIRST_STEP if activity is Activity.STEP else activity)
            self.seconds += time.monotonic() - began
            self._spare_spent += spare * (time.monotonic() - began)
