"""Decides which of the GPU's work is compared with the CPU, on which batch, and reports what that covers.

A back end registers each step before it runs. The first run of each engine, and of each shape of batch, is compared at
once. A *check* then compares all that has run since the last one, and names it for `policy/trust.py`. Between two
checks, *samples* look for a fault that comes and goes. They vouch for nothing.

What must stay true: a comparison counts only if it ran to its end and compared something, and it is always of work
that really ran, on a batch that it really had.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from macml.callbacks.engine import NotYetComparable
from macml.callbacks.events import Fault, FaultSeen, ParityChecked, WorkBegan
from macml.runner.worker.guard.backend import WorkWatcher
from macml.runner.worker.guard.background import BackgroundSampler, Sample
from macml.runner.worker.guard.comparisons import Comparisons, Verdict
from macml.runner.worker.guard.ledger import Call, ShapeRecord, Work, WorkLedger
from macml.runner.worker.guard.reporter import Reporter
from macml.runner.worker.guard.schedule import CheckSchedule, TimeBudget

EAGER = "eager ops"
"""The name under which a back end reports the single ops that have run."""
_MOST_AWAITING = 16
_KEEPS_FAILING = "its checks keep failing to run"


class Checks:
    """The checks and samples of one attempt."""

    def __init__(self, reporter: Reporter) -> None:
        assignment = reporter.assignment
        self.ledger = WorkLedger()
        self.comparisons = Comparisons(reporter)
        self.schedule = CheckSchedule(assignment.seconds_to_last_fault if assignment.after_fault else None)
        self.first_timings: dict[str, float] = {}
        """The seconds of a step on each device, as measured when the latest fit call began."""
        self._reporter = reporter
        self._sampler = BackgroundSampler()
        self._just_run: dict[ShapeRecord, Call] = {}
        self._before_next_check: list[Callable[[], None]] = []
        self._times_first_step = False
        self._epoch = 0
        self._is_last_epoch = False
        self._seconds_reported = 0.0

    @property
    def seconds(self) -> float:
        """The time that checks, samples and timings have taken so far."""
        return self.comparisons.seconds

    @property
    def has_unchecked_work(self) -> bool:
        """Whether any step or op has run on the GPU since a check last covered it."""
        return bool(self.ledger.awaiting) or any(one.has_unchecked_ops for one in self.comparisons.watchers)

    @property
    def steps_to_next_sample(self) -> int:
        """How many steps a burst may make before it would pass over a sample."""
        return (
            max(1, self.schedule.steps_to_next_sample) if self._reporter.settings.fallback.parity else 1 << 30
        )

    def add_watcher(self, watcher: WorkWatcher) -> None:
        """Let a back end's single ops be part of each check, and have it look away while comparisons run."""
        self.comparisons.watchers.append(watcher)

    def time_first_step(self, is_wanted: bool) -> None:
        """Say whether a new engine in the next step is also to be timed on both devices, for the race."""
        self._times_first_step = is_wanted

    def run_before_next_check(self, action: Callable[[], None]) -> None:
        """Call `action` once, just before the next check starts."""
        self._before_next_check.append(action)

    def begin_epoch(self, *, is_last: bool) -> None:
        """Ask for a sample of this epoch's validation and, in the last epoch, of every step and shape."""
        self._epoch += 1
        self._is_last_epoch = is_last

    def register_step(self, call: Call, tensors: Sequence[Any], may_stay: bool = True) -> bool:
        """Record a step that is about to run on these tensors, and return whether it can be checked.

        An engine's first step is compared before it runs. One that cannot be is reported only if it `may_stay` on
        the GPU, since otherwise the caller runs it on the CPU.
        """
        is_first = not self.ledger.knows(call.engine)
        record = self.ledger.record_call(call, tensors)
        if not self._reporter.settings.fallback.parity:
            self._reporter.report_unchecked("fallback.parity is false", by_choice=True)
            return True
        if is_first:
            self._check_new_engine(record, call, may_stay)
        if record.work.is_checkable:
            if record.work not in self.ledger.awaiting:
                self._reporter.report(WorkBegan(record.work.name))
            self._just_run[record] = call
            if not self.ledger.await_check(record, call):
                self._give_up_on(record.work, _KEEPS_FAILING)
        return record.work.is_checkable

    def register_cpu_step(self) -> None:
        """Record a step that the job itself has placed on the CPU, and that so needs no check."""
        self.ledger.calls_seen += 1

    def sample_after_step(self, *, is_counted: bool = False) -> None:
        """Compare the calls of the step that has just run, if their shape is new or a sample of them is due.

        A step that `is_counted` is sampled by the run's steps. Others, such as an evaluation's, go by their own calls.
        """
        if self._sampler.needs_attention:
            with self.checking_scope():
                pass  # Entering it follows the sample up.
        just_run = self._just_run
        self._just_run = {}
        stretch_is_over = is_counted and self.schedule.steps_to_next_sample <= 0
        for record, call in just_run.items():
            if not record.work.is_checkable:
                continue
            if record.is_compared:
                self._sample_if_due(record, call, is_counted, stretch_is_over)
            elif record.is_due:
                record.put_off(is_training=is_counted)
                with self.checking_scope():
                    self._compare(record, call)

    def is_check_due(self, loss: float | None) -> bool:
        """Return whether it is time for a check, by the schedule or because this loss has run away."""
        return self.schedule.is_check_due(self._reporter.age, loss)

    def verify(self) -> bool:
        """Check all that has run since the last time, and return whether no step still awaits a check."""
        while self._before_next_check:
            self._before_next_check.pop()()
        if not self.has_unchecked_work:
            return True
        self._reporter.flush_steps()
        covers: list[str] = []
        compared: list[str] = []
        failure = None
        with self.checking_scope():
            for work, calls in list(self.ledger.awaiting.items()):
                verdicts = [
                    self._compare(record, call) for record, call in calls.items() if work.is_checkable
                ]
                if work.is_checkable and all(verdict.has_agreed for verdict in verdicts):
                    del self.ledger.awaiting[work]
                    covers.append(work.name)
                    compared += [part for verdict in verdicts for part in verdict.compared]
                elif work.is_checkable:
                    failure = next(verdict.reason for verdict in verdicts if not verdict.has_agreed)
            ops_only = not covers
            for watcher in self.comparisons.watchers:
                if watcher.has_unchecked_ops:
                    covers.append(EAGER)
                    compared += watcher.check_ops()
        stretch = 0 if failure else self.schedule.take_longest_stretch(ops_only=ops_only)
        self._report_check(covers, compared, stretch, failure)
        if failure is not None and self._reporter.settings.is_strict:
            self._reporter.report_unchecked(f"a check failed to run: {failure}")
        elif failure is not None:
            self._reporter.say_once(
                f"A check against the CPU failed to run, and will be tried again: {failure}"
            )
        return not self.ledger.awaiting

    def verify_if_cheap(self) -> None:
        """Make a check if there is spare time, at the end of a call that may be one of thousands."""
        if self.schedule.spare_budget.has_room(self._reporter.age):
            with self._paid_from(self.schedule.spare_budget):
                self.verify()

    def report_wrong_result(self, fault: Fault) -> None:
        """Report that a real answer was wrong, after a check that may name the layer if the fault lasts."""
        self.verify()
        self._reporter.report(FaultSeen(fault))

    def time_the_cpu(self) -> None:
        """Time the latest step on the CPU and report it, if that can be done."""
        with contextlib.suppress(Exception), self.checking_scope():
            if (call := self.ledger.latest) is not None:
                self.comparisons.time_step(call.engine.reference(call.batch), call.batch)

    @contextlib.contextmanager
    def checking_scope(self) -> Iterator[None]:
        """Run a block as the guard's own work, once any sample in the background has ended and been followed up."""
        with self.comparisons.apart_from_the_job():
            if (sample := self._sampler.collect()) is not None:  # An engine makes one trial at a time.
                self._follow_up(sample)
            yield

    def _check_new_engine(self, record: ShapeRecord, call: Call, may_stay: bool) -> None:
        """Compare an engine's first call before it runs. If that raises, it is tried again after the step."""
        if len(self.ledger.awaiting) >= _MOST_AWAITING:  # They keep their models alive.
            self.verify()
            for work in list(self.ledger.awaiting):
                self._give_up_on(work, _KEEPS_FAILING)
        with self.checking_scope():
            if self._times_first_step:
                self._time_on_both_devices(call.one_step or call)
            verdict = self._compare(record, call, may_stay)
        if verdict.has_agreed:
            record.put_off(is_training=True)
            self._reporter.flush_steps()
            self._report_check([], verdict.compared, stretch=0)

    def _time_on_both_devices(self, call: Call) -> None:
        """Fill `first_timings`. The CPU goes first, so that the watchdog knows how long the GPU may take."""
        self.first_timings = {}
        with contextlib.suppress(Exception):
            for engine in (call.engine.reference(call.batch), call.engine):
                self.first_timings[engine.name] = self.comparisons.time_step(engine, call.batch)

    def _compare(self, record: ShapeRecord, call: Call, may_stay: bool = True) -> Verdict:
        """Compare one call with the CPU, enter the result in the ledger, and report a fault or a lasting obstacle."""
        began = time.monotonic()
        verdict = self.comparisons.compare(call, record.seconds_to_compare)
        if verdict.fault is not None:
            self._refute(record.work, verdict.fault)
        elif verdict.has_agreed:
            record.seconds_to_compare = time.monotonic() - began
            record.compared_in_epoch = self._epoch
        elif not may_stay and not isinstance(verdict.error, NotYetComparable):
            self.ledger.give_up_on(record.work)
        elif verdict.is_hopeless:
            self._give_up_on(record.work, verdict.reason)
        return verdict

    def _refute(self, work: Work, fault: Fault) -> None:
        """Report that an engine is wrong. If the run goes on all the same, that engine stays unverified."""
        self.comparisons.report_fault(fault)
        self.ledger.give_up_on(work)

    def _give_up_on(self, work: Work, reason: str) -> None:
        """Stop checking an engine, and report that it runs on the GPU unchecked."""
        self.ledger.give_up_on(work)
        self._reporter.report_unchecked(f"a step cannot be run on both devices, since {reason}")

    def _sample_if_due(
        self, record: ShapeRecord, call: Call, is_counted: bool, stretch_is_over: bool
    ) -> None:
        """Sample a call if its turn has come and there is time, or if it is the last epoch's first of its shape."""
        is_new_epoch = record.compared_in_epoch < self._epoch and record.is_one_of_few
        is_required = is_new_epoch and self._is_last_epoch
        is_wanted = stretch_is_over or record.is_due or (is_new_epoch and not is_counted)
        budget = self.schedule.sample_budget if is_counted else self.schedule.spare_budget
        # Waiting for a sample that is still under way costs more, so that gets only half of the budget.
        part = 0.5 if self._sampler.is_busy else 1.0
        if not (is_required or (is_wanted and budget.has_room(self._reporter.age, part))):
            return
        record.put_off(is_training=is_counted)
        record.compared_in_epoch = self._epoch
        with self._paid_from(budget), self.checking_scope():
            if is_counted:
                self.schedule.note_sample_begun()
                self._sampler.begin(
                    Sample(record, call, self.schedule.steps),
                    lambda: self.comparisons.announce_turn(call.engine.name, record.seconds_to_compare),
                )
            elif record.work.is_checkable:
                # Without gradients, one trial proves no fault, and a second must be made while the fault lasts.
                self._require_comparison(record, call)

    def _follow_up(self, sample: Sample) -> None:
        """Count a background sample that agreed. Any other gets a full comparison, which settles what it means."""
        work = sample.record.work
        if sample.has_agreed:
            self.schedule.note_compared(sample.step)
        elif work.is_checkable and self._require_comparison(sample.record, sample.call):
            if sample.fault is not None:
                self._refute(work, sample.fault)
            self.schedule.note_compared(self.schedule.steps)

    def _require_comparison(self, record: ShapeRecord, call: Call) -> bool:
        """Compare a sampled call and return whether it agreed. A failure to run leaves its steps unchecked."""
        verdict = self._compare(record, call)
        if verdict.error is not None and record.work.is_checkable and not verdict.lies_with_the_batch:
            self._reporter.report_unchecked(f"a check failed to run: {verdict.reason}")
        return verdict.has_agreed

    def _report_check(
        self, covers: Sequence[str], compared: Sequence[str], stretch: int, failure: str | None = None
    ) -> None:
        """Tell the supervisor what a check has covered, and start the rest before the next."""
        # All that was spent since the last report, so that the events add up to the whole cost.
        seconds = self.seconds - self._seconds_reported
        self._seconds_reported = self.seconds
        step = self._reporter.link.pulse.read().step
        parts = tuple(dict.fromkeys(compared))
        self._reporter.report(ParityChecked(step, seconds, failure, tuple(covers), parts, stretch))
        if covers or not self.ledger.awaiting:
            self.schedule.rest_after_check(self._reporter.age, self.comparisons.checker.take_cost())

    @contextlib.contextmanager
    def _paid_from(self, budget: TimeBudget) -> Iterator[None]:
        """Charge the time that the checks take inside the block to a budget."""
        before = self.seconds
        try:
            yield
        finally:
            budget.spent += self.seconds - before
