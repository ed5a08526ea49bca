"""Sees the ops that PyTorch runs on the GPU, and decides which of them are compared with the CPU.

Every op that is watched is compared when it first meets a signature, and then at growing intervals. But watching
doubles the host's time for an op. So a *routine*, which is a call into Keras's own code whose ops follow from the
shapes of its arguments, is watched only until it has stopped showing new signatures, and then for samples. The
user's own code may branch on anything, so it is never a routine, and its ops are always watched.

What must stay true: an op whose result is used unwatched has been compared at that signature in a run of the same
routine, and the next check covers it.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from macml.runner.records.protocol import Activity
from macml.runner.worker.backends.torch.op_checks import PART_OF_THE_TIME, TorchOpChecks
from macml.runner.worker.backends.torch.op_facts import (
    Arguments,
    OpFacts,
    facts_of,
    only_transfers,
    signature_of,
)
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.schedule import gap_after

_PLAIN_TENSORS = frozenset([torch.Tensor, torch.nn.Parameter])
_QUIET_RUNS = 2
# What is forgotten past these is met as new again, which costs only time.
_MOST_SIGNATURES = 200_000
_MOST_ROUTINES = 4096


@dataclass(slots=True)
class _Repeats:
    """Counts the runs of an op at one signature, or of a routine, and says when one is to be compared."""

    runs: int = 0
    due_at: int = 1
    cpu_seconds: float = float("inf")
    """Of an op, the least that the CPU has taken for it."""

    def put_off(self) -> None:
        """Set the run at which the next comparison is due."""
        self.due_at = self.runs + gap_after(self.runs, 1)


@dataclass(slots=True)
class _Routine(_Repeats):
    """What is known of one routine at one set of shapes."""

    ops: set[OpFacts] = field(default_factory=set)
    quiet_runs: int = 0
    """The watched runs in a row that have shown no new signature."""
    has_run_unwatched: bool = False


@dataclass
class _WatchedRun:
    """The run of a routine that is being watched."""

    routine: _Routine
    is_sampled: bool
    compared: set[int] = field(default_factory=set)
    has_shown_news: bool = False


class EveryOp(TorchDispatchMode):
    """The base of our dispatch modes. Each is handed every op of the thread on which it is pushed."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Tell PyTorch not to wrap the handler for `torch.compile`, which is off while ops are watched."""
        return False

    def run_paused(self, work: Callable[[], Any]) -> Any:
        """Do some work whose ops are not handed to this mode, unless a mode of the user's lies above it."""
        if _get_current_dispatch_mode() is not self:
            return work()
        torch._C._pop_torch_dispatch_stack(None)
        try:
            return work()
        finally:
            torch._C._push_on_torch_dispatch_stack(self)


class OpWatcher(EveryOp):
    """Watches the main thread's ops, and those of the backward passes that it starts."""

    def __init__(self, guard: Guard, checks: TorchOpChecks) -> None:
        super().__init__()
        self.has_seen_the_gpu = False
        self.is_in_routine = False
        self.is_in_step = False
        self.trail = 0
        """A digest of the ops and routines that have run outside routines since the last backward pass."""
        self.unwatched_runs = 0
        self.handler_seconds = 0.0
        """The time that watched ops have taken, with their comparisons."""
        self.seconds_on_cpu = 0.0
        """What the CPU would have taken for those ops."""
        self._guard = guard
        self._checks = checks
        self._is_pushed = False
        self._signatures: dict[int, _Repeats] = {}
        self._routines: weakref.WeakKeyDictionary[Any, dict[int, _Routine]] = weakref.WeakKeyDictionary()
        self._run: _WatchedRun | None = None

    @property
    def is_watching(self) -> bool:
        """Whether the watcher has been started and not stopped."""
        return self._is_pushed

    def start(self) -> None:
        """Begin to watch the ops of this thread."""
        torch._C._push_on_torch_dispatch_stack(self)
        self._is_pushed = True

    def stop(self) -> None:
        """Stop watching for good."""
        if self._is_pushed and _get_current_dispatch_mode() is self:
            torch._C._pop_torch_dispatch_stack(None)
        self._is_pushed = False

    def run_routine(
        self, owner: Any, shapes: Hashable, work: Callable[[], Any], *, may_branch: bool = False
    ) -> Any:
        """Do work whose ops follow from its owner and these shapes, watching it only if that can show something.

        Work that `may_branch` is left unwatched only for as long as it has never computed on the GPU.
        """
        key = hash(shapes)
        self.trail = hash((self.trail, id(owner), key))
        routine = self._find_routine(owner, key)
        routine.runs += 1
        is_sampled = routine.runs > 1 and self._take_sample(routine)
        is_known = routine.quiet_runs >= _QUIET_RUNS and not (may_branch and routine.ops)
        self.is_in_routine = True
        try:
            if is_known and not is_sampled:
                return self._run_unwatched(routine, work)
            return self._run_watched(routine, is_sampled, work)
        finally:
            self.is_in_routine = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run one op, and compare it with the CPU if it is new or a sample is due."""
        kwargs = kwargs or {}
        if not _PLAIN_TENSORS.issuperset(types) or not self._is_pushed or not hasattr(op, "_schema"):
            return self._run_unseen(op, args, kwargs)
        facts = facts_of(op)
        if facts.is_view:
            return op(*args, **kwargs)
        arguments = facts.name_arguments(args, kwargs)
        signature = signature_of(facts, arguments)
        if signature is None:
            return op(*args, **kwargs)
        began = time.perf_counter()
        try:
            return self._run_on_gpu(facts, arguments, signature)
        finally:
            self.handler_seconds += time.perf_counter() - began

    def _run_unseen(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Run an op on a subclass of tensors, or one that takes functions, and report it if it may use the GPU."""
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        if self._is_pushed and any(getattr(leaf, "is_mps", False) is True for leaf in leaves):
            self._guard.report_unchecked(f"the op {op} cannot be looked into")
        return op(*args, **kwargs)

    def _run_on_gpu(self, facts: OpFacts, arguments: Arguments, signature: int) -> Any:
        """Run an op that involves the GPU, with or without a comparison, and return its result."""
        self.has_seen_the_gpu = True
        repeats = self._signatures.get(signature)
        is_new = repeats is None
        if repeats is None:
            if len(self._signatures) >= _MOST_SIGNATURES:
                self._signatures.clear()
            repeats = self._signatures[signature] = _Repeats()
        repeats.runs += 1
        run = self._run
        if run is None:
            self.trail = hash((self.trail, signature)) if torch.is_grad_enabled() else self.trail
        else:
            run.has_shown_news |= is_new
        activity = Activity.FIRST_STEP if is_new else Activity.STEP
        if not facts.is_comparable or facts in self._checks.pins.ops or only_transfers(facts, arguments):
            return self._checks.run(facts, arguments, activity)
        if run is not None:
            run.routine.ops.add(facts)
        is_sampled = (
            self._take_sample(repeats) if run is None else run.is_sampled and signature not in run.compared
        )
        if is_new or is_sampled:
            result = self._compare(facts, arguments, signature, repeats)
        else:
            self._checks.note_run({facts})
            result = self._checks.run(facts, arguments, activity)
        self.seconds_on_cpu += repeats.cpu_seconds
        return result

    def _compare(self, facts: OpFacts, arguments: Arguments, signature: int, repeats: _Repeats) -> Any:
        """Run an op on both devices, charge the extra time to the checks, and return its result."""
        run = self._run
        # In a routine that has run unwatched, even an op that looks new may have run before.
        is_first = repeats.runs == 1 and not (run is not None and run.routine.has_run_unwatched)
        began = time.perf_counter()
        try:
            result = self._checks.run_and_compare(facts, arguments, signature, is_first=is_first)
        except BaseException:
            del self._signatures[signature]  # The script may catch the error, and try again.
            raise
        seconds = time.perf_counter() - began - self._checks.gpu_seconds
        repeats.cpu_seconds = min(repeats.cpu_seconds, self._checks.cpu_seconds)
        repeats.put_off()
        checks = self._guard.checks
        checks.comparisons.add_seconds(seconds)
        if repeats.runs > 1:
            checks.schedule.sample_budget.spent += seconds
            checks.schedule.note_compared(checks.schedule.steps)
        if run is not None:
            run.compared.add(signature)
        return result

    def _take_sample(self, repeats: _Repeats) -> bool:
        """Return whether this run of an op or a routine is due for a comparison and there is time for one."""
        if repeats.runs < repeats.due_at:
            return False
        schedule = self._guard.checks.schedule
        if not schedule.sample_budget.has_room(self._guard.age, PART_OF_THE_TIME):
            schedule.ops_sample_themselves = False
            return False
        repeats.put_off()
        return True

    def _find_routine(self, owner: Any, key: int) -> _Routine:
        """Return what is known of an owner's routine at one set of shapes, which is nothing at first."""
        routines = self._routines.setdefault(owner, {})
        if key not in routines:
            if len(routines) >= _MOST_ROUTINES:
                routines.clear()
            routines[key] = _Routine()
        return routines[key]

    def _run_watched(self, routine: _Routine, is_sampled: bool, work: Callable[[], Any]) -> Any:
        """Watch one run of a routine, and count it as quiet if it ends without having shown a new signature."""
        run = self._run = _WatchedRun(routine, is_sampled)
        try:
            result = work()
        finally:
            self._run = None
        routine.quiet_runs = 0 if run.has_shown_news else routine.quiet_runs + 1
        return result

    def _run_unwatched(self, routine: _Routine, work: Callable[[], Any]) -> Any:
        """Let one run of a routine go at full speed, under the watchdog and on the list for the next check."""
        routine.has_run_unwatched = True
        self.unwatched_runs += bool(routine.ops)
        self._checks.note_run(routine.ops)
        if self.is_in_step or not routine.ops:
            return self.run_paused(work)
        pulse = self._guard.link.pulse
        before = pulse.read().activity
        pulse.beat(Activity.STEP)
        try:
            return self.run_paused(work)
        finally:
            pulse.beat(before)
