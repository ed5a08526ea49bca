"""Which of the work that runs on the GPU is compared with the CPU, on which batch, and when.

A *check* compares all that has run since the last, and names it for `policy/trust.py`. Between two checks, *samples*
look for a fault that comes and goes. They vouch for nothing.
"""

from __future__ import annotations

import contextlib
import itertools
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from macml.callbacks.comparing.checker import Checker, Pair, gist_of
from macml.callbacks.comparing.graph_engine import STUCK, stuck_among
from macml.callbacks.comparing.op_engine import OpEngine
from macml.callbacks.comparing.python_calls import NotYetAnswered
from macml.callbacks.comparing.step_graph import is_random
from macml.callbacks.engine import CannotCompare, Engine
from macml.callbacks.events import DeviceTimed, Fault, FaultSeen, ParityChecked, WorkBegan
from macml.runner.records.protocol import Activity
from macml.runner.worker.engines.tensorflow.eager_ops import LONGEST_STRETCH, EagerOps, OpCall, next_sample
from macml.runner.worker.guard.background import Background, Call
from macml.runner.worker.guard.reporter import Reporter

EAGER = "eager ops"
# The scheduled checks take 0.7% of the time. These are for new shapes, and for the ends of short calls.
_SPARE_SECONDS, _SPARE_SHARE = 1.5, 0.001
# What samples may take in the foreground, before they come less often than they should.
_SAMPLE_SECONDS, _SAMPLE_SHARE = 3.0, 0.02
_MOST_AWAITING = 16
_MOST_SHAPES = 1000


@dataclass(eq=False)
class _Work:
    """What is known of one engine."""

    name: str
    is_checkable: bool = True
    shapes: set[Any] = field(default_factory=set)
    calls: int = 0
    next_sample: int = 2


class Checks:
    """A check is always of something that really runs, on a batch that it really has."""

    def __init__(
        self, reporter: Reporter, unseen: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> None:
        self._reporter, self._pulse, self._unseen = reporter, reporter.link.pulse, unseen
        self._is_on = reporter.settings.fallback.parity
        self._checker, self._background = Checker(self._take_turn), Background()
        self.ops = EagerOps(lambda: reporter.report(WorkBegan(EAGER)), self._sample_op)
        self._works: weakref.WeakKeyDictionary[Engine, _Work] = weakref.WeakKeyDictionary()
        self._awaiting: dict[_Work, Call] = {}
        self._numbers, self._first_of_all = itertools.count(1), list[Callable[[], None]]()
        self._unchecked_shape: Call | None = None
        self._to_sample: Call | None = None
        self._spare_spent = self._sampling_seconds = self._seconds_reported = 0.0
        self._counted = self._unsampled = self._longest = 0
        self._races = False
        self._total: int | None = None
        self.seconds_per_step = self._checker.seconds_per_step
        self.latest: Call | None = None
        self.calls_seen = self.engines_met = 0
        self.seconds = 0.0
        """Spent in here so far."""
        self.first_timings: dict[str, float] = {}
        """What the first check of the latest training step measured on each device."""

    @property
    def are_awaited(self) -> bool:
        return bool(self._awaiting) or self.ops.are_awaited

    @property
    def steps_to_next_sample(self) -> int:
        """At most 200 steps lie between two, or a twentieth of a short run. One of unknown length counts as it is."""
        return max(1, self._stretch - self._unsampled) if self._is_on else 1 << 30

    @property
    def _stretch(self) -> int:
        return next_sample(self._total or self._counted, 20)

    def expect(self, races: bool) -> None:
        """Of the step that comes next."""
        self._races = races

    def before_each_check(self, action: Callable[[], None]) -> None:
        """Once."""
        self._first_of_all.append(action)

    def saw(self, call: Call, given: Sequence[Any], may_stay: bool = True) -> bool:
        """A step is about to run on the `given` tensors. An engine's first is checked before that.

        Returns whether it can be checked. If not, that is reported only if the step `may_stay` on the GPU.
        """
        self.latest, self.calls_seen = call.one_step or call, self.calls_seen + 1
        if is_first := (work := self._works.get(call.engine)) is None:
            work = self._works[call.engine] = _Work(f"{call.engine} #{next(self._numbers)}")
            self.engines_met += 1
        assert work is not None
        if not self._is_on:
            self._reporter.unchecked("fallback.parity is false", by_choice=True)
            return True
        shape = tuple(tuple(getattr(part, "shape", ())) for part in given)
        if shape not in work.shapes and len(work.shapes) < _MOST_SHAPES:
            work.shapes.add(shape)
            self._unchecked_shape = None if is_first else call
        if is_first:
            self._check_first(call, may_stay)
        if work.is_checkable:
            if work not in self._awaiting:
                self._reporter.report(WorkBegan(work.name))
            self._awaiting[work] = self._to_sample = call
            work.calls += 1
        return work.is_checkable

    def saw_the_cpu(self) -> None:
        """A step runs there by the job's own choice."""
        self.calls_seen += 1

    def stepped(self, count: int, total: int | None) -> None:
        """So many steps of a run of `total` have just been made."""
        self._counted, self._unsampled, self._total = self._counted + count, self._unsampled + count, total

    def after_step(self, counts: bool = False) -> None:
        """What is not counted, such as an evaluation, is sampled by its own number of calls."""
        if self._background.has_a_suspect:
            with self.at_work():
                pass  # That takes up its result.
        call, self._unchecked_shape = self._unchecked_shape, None
        if call is not None and self._works[call.engine].is_checkable and self._has_spare_time():
            with self.at_work(spare=True):
                self._check(call)
        call, self._to_sample = self._to_sample, None
        if call is None or not (work := self._works[call.engine]).is_checkable:
            return
        is_due = self._unsampled >= self._stretch if counts else work.calls >= work.next_sample
        if is_due and self._sample(call):
            work.next_sample = work.calls + next_sample(work.calls)
            if counts:
                self._longest, self._unsampled = max(self._longest, self._unsampled), 0

    def are_due(self, loss: float | None) -> bool:
        return self._checker.is_due(loss)

    def verify(self, spare: bool = False) -> bool:
        """Check all that has run since the last time. Returns whether nothing awaits a check."""
        while self._first_of_all:
            self._first_of_all.pop()()
        if not self.are_awaited:
            return True
        self._reporter.flush()
        covers, compared, reason = list[str](), list[str](), None
        with self.at_work(spare=spare):
            for work, call in list(self._awaiting.items()):
                if (failure := self._check(call)) is not None:
                    reason = failure
                elif self._awaiting.pop(work, None):
                    covers, compared = [*covers, work.name], [*compared, *self._checker.compared]
            has_only_ops = not covers
            if ops := self.ops.take_latest():
                covers, compared = [*covers, EAGER], [*compared, *(op.op for op in ops if self._check_op(op))]
        # Each eager op samples itself.
        stretch = max(
            self._longest, min(self._unsampled, LONGEST_STRETCH) if has_only_ops else self._unsampled
        )
        self._longest = self._unsampled = 0
        self._report(ParityChecked(0, 0.0, reason, tuple(covers), tuple(dict.fromkeys(compared)), stretch))
        if reason is not None and self._reporter.settings.is_strict:
            self._reporter.unchecked(f"a check failed to run: {reason}")
        elif reason is not None:
            self._reporter.say_once(
                f"A check against the CPU failed to run, and will be tried again: {reason}"
            )
        return not self._awaiting

    def verify_if_cheap(self) -> None:
        """At the end of a call that may be one of thousands."""
        if self._has_spare_time():
            self.verify(spare=True)

    def found(self, fault: Fault) -> None:
        """A real result was wrong. A check can tell more, if the fault lasts."""
        self.verify()
        self._reporter.report(FaultSeen(fault))

    def time_the_cpu(self) -> None:
        with contextlib.suppress(Exception), self.at_work():
            if (call := self.latest) is not None:
                self._time(call.engine.reference(call.batch), call.batch)

    def _time(self, engine: Engine, batch: Any) -> float:
        self._reporter.report(
            DeviceTimed(engine.name, "check", seconds := self.seconds_per_step(engine, batch))
        )
        return seconds

    def _check_first(self, call: Call, may_stay: bool) -> None:
        if len(self._awaiting) >= _MOST_AWAITING:  # They keep their models alive.
            self.verify()
            for work in list(self._awaiting):
                self._give_up_on(work, "its checks keep failing to run", may_stay=True)
        with self.at_work():
            if self._races:
                self.first_timings, timed = {}, call.one_step or call
                # The CPU goes first, so that the watchdog knows how long the GPU may take.
                with contextlib.suppress(Exception):
                    for engine in (timed.engine.reference(timed.batch), timed.engine):
                        self.first_timings[engine.name] = self._time(engine, timed.batch)
            reason = self._check(call, may_stay)
        if reason is not None:  # The step is about to raise the same, or has yet to call its Python.
            self._unchecked_shape = call
        elif self._works[call.engine].is_checkable:
            self._reporter.flush()
            self._report(ParityChecked(0, 0.0, compared=self._checker.compared, stretch=0))

    def _report(self, check: ParityChecked) -> None:
        reporter, assignment = self._reporter, self._reporter.assignment
        # All that was spent here since the last report, so that the events add up to the whole cost.
        seconds, self._seconds_reported = self.seconds - self._seconds_reported, self.seconds
        reporter.report(replace(check, step=self._pulse.read().step, seconds=seconds))
        if check.covers or not self._awaiting:
            self._checker.rest(
                reporter.age if assignment.after_fault else None, assignment.seconds_to_last_fault
            )

    def _check(self, call: Call, may_stay: bool = True) -> str | None:
        """Returns why the check could not be made this time, if so."""
        work = self._works[call.engine]
        try:
            fault = self._checker.find_fault(call.engine, call.batch)
            if not self._checker.compared:
                raise CannotCompare("it has no result that could be compared")
            if fault is not None and call.one_step is not None:
                fault = self._checker.find_fault(*call.one_step[:2]) or fault
        except Exception as error:  # What cannot be checked is never a fault.
            if isinstance(error, NotYetAnswered) or (may_stay and not isinstance(error, CannotCompare)):
                return gist_of(error)
            self._give_up_on(work, gist_of(error), may_stay)
            return None
        if fault is not None:
            self._refute(fault)
            work.is_checkable = False  # The run goes on all the same, and is not verified.
            self._awaiting.pop(work, None)
        return None

    def _refute(self, fault: Fault) -> None:
        if fault.layers and fault.op is None:
            from macml.callbacks.blame import with_alike  # It imports Keras.

            fault = with_alike(fault)
        self._reporter.report(FaultSeen(fault))

    def _give_up_on(self, work: _Work, reason: str, may_stay: bool) -> None:
        work.is_checkable = False
        self._awaiting.pop(work, None)
        if may_stay:
            self._reporter.unchecked(f"a step cannot be run on both devices, since {reason}")

    def _sample(self, call: Call) -> bool:
        """The GPU's half now, and the CPU's while the run goes on. Returns False if there is no time for it."""
        budget = _SAMPLE_SECONDS + _SAMPLE_SHARE * self._reporter.age
        if self._sampling_seconds > (budget / 2 if self._background.is_busy else budget):
            return False
        before = self.seconds
        # If it raises, the next check will say why.
        with self.at_work(call.engine.name), contextlib.suppress(Exception):
            self._background.begin(call)
        self._sampling_seconds += self.seconds - before
        return True

    def _take_up_the_sample(self) -> None:
        if (suspect := self._background.suspect()) is not None:
            call, passing_fault = suspect
            self._check(call)
            if passing_fault is not None and self._works[call.engine].is_checkable:
                self._refute(passing_fault)

    def _sample_op(self, call: OpCall) -> None:
        """What the op has really given, beside the CPU's. One that reads a variable is run again on copies."""
        with self.at_work(waits=False):
            with contextlib.suppress(Exception):  # The check below says why.
                if not (is_random(call.op) or any(one.dtype == tf.resource for one in call.inputs)):
                    engine = OpEngine(call.op, call.attributes, len(call.outputs), call.inputs)
                    real = engine.as_trial(call.outputs)
                    if not Pair(engine.reference(call.inputs), call.inputs, {}, real).is_suspect:
                        return
            self._check_op(call)

    def _check_op(self, call: OpCall) -> bool:
        """Returns whether the op is as it should be."""
        try:
            if is_random(
                call.op
            ):  # Each device draws its own series, so all there is to ask is that it moves on.
                fault = replace(STUCK, op=call.op, layers=(call.op,)) if stuck_among([call.op]) else None
            else:
                engine = OpEngine(call.op, call.attributes, len(call.outputs or ()), call.inputs)
                fault = self._checker.find_fault(engine, call.inputs, is_warm=True)
        except FloatingPointError:  # The CPU makes no number of these inputs either.
            return True
        except Exception as error:
            self._reporter.unchecked(f"the op {call.op} cannot be run on both devices: {gist_of(error)}")
            return False
        if fault is not None:
            self.ops.stop()  # If the run goes on all the same, it is not verified.
            self._refute(fault)
        return fault is None

    def _has_spare_time(self) -> bool:
        return self._spare_spent < _SPARE_SECONDS + _SPARE_SHARE * self._reporter.age

    def _take_turn(self, engine: str) -> None:
        # The CPU's half of a check is no silence of the GPU's.
        self._pulse.beat(Activity.USER_CODE if engine == "cpu" else Activity.CHECKING)

    @contextlib.contextmanager
    def at_work(self, engine: str = "cpu", spare: bool = False, waits: bool = True) -> Iterator[None]:
        """Meanwhile, time does not count as a step's, and graphs and ops are not taken for the job's own."""
        began, activity, is_nested = time.monotonic(), self._pulse.read().activity, self.ops.pause(True)
        try:
            with self._unseen():
                self._take_turn("cpu")
                if waits:  # An engine makes one trial at a time.
                    self._take_up_the_sample()
                self._take_turn(engine)
                yield
        finally:
            self.ops.pause(is_nested)
            # The step that follows its first check still has its own graph to prepare.
            self._pulse.beat(Activity.FIRST_STEP if activity is Activity.STEP and waits else activity)
            self.seconds += (time.monotonic() - began) * (not is_nested)
            self._spare_spent += spare * (time.monotonic() - began)
