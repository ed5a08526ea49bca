"""Keeps account of which steps have run on the GPU, at which batch shapes, and which of them await a check.

A kernel can be right at one shape and wrong at another, so a check vouches only for the shapes that it has run. Each
engine is therefore followed shape by shape, and is covered only once every shape has been compared at least once.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from macml.callbacks.engine import Engine
from macml.runner.worker.guard.schedule import gap_after

# A whole batch and an epoch's short last one. Any other shape has been compared since it first ran.
_SHAPES_CHECKED_AGAIN = 2
_FEW_SHAPES = 4


class Call(NamedTuple):
    """One run of an engine, with the batch that it was given."""

    engine: Engine
    batch: Any
    one_step: Call | None = None
    """Of a burst, the step that it repeats. That is what can be timed, and searched for a wrong layer."""


@dataclass(eq=False)
class Work:
    """What is known of one engine."""

    name: str
    is_checkable: bool = True
    shapes: dict[Any, ShapeRecord] = field(default_factory=dict)


@dataclass(eq=False)
class ShapeRecord:
    """What is known of one engine at one shape of batch."""

    work: Work
    calls: int = 0
    due_at_call: int = 1
    compared_in_epoch: int = -1
    seconds_to_compare: float | None = None
    """How long the latest full comparison took, if one has agreed."""

    @property
    def is_compared(self) -> bool:
        """Whether a full comparison at this shape has agreed."""
        return self.seconds_to_compare is not None

    @property
    def is_due(self) -> bool:
        """Whether this shape has run often enough since its last comparison to need another."""
        return self.calls >= self.due_at_call

    @property
    def is_one_of_few(self) -> bool:
        """Whether its engine meets only a few shapes, as it does unless the examples differ in size."""
        return len(self.work.shapes) <= _FEW_SHAPES

    def put_off(self, *, is_training: bool) -> None:
        """Set the call at which this shape is next due. Training has further samples, so its gaps grow faster."""
        self.due_at_call = self.calls + gap_after(self.calls, 1 if is_training else 4)


class WorkLedger:
    """The engines that have run, and the latest calls of each that a check must still compare."""

    def __init__(self) -> None:
        self.awaiting: dict[Work, dict[ShapeRecord, Call]] = {}
        """For each engine that has run since a check covered it, its latest call at each of its latest shapes."""
        self.latest: Call | None = None
        """The step that ran last."""
        self.calls_seen = 0
        self.engines_met = 0
        self._works: weakref.WeakKeyDictionary[Engine, Work] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count(1)

    def knows(self, engine: Engine) -> bool:
        """Return whether a call of this engine has been recorded before."""
        return engine in self._works

    def record_call(self, call: Call, tensors: Sequence[Any]) -> ShapeRecord:
        """Count a call, and return the record of its engine at the shapes of these tensors."""
        self.latest = call.one_step or call
        self.calls_seen += 1
        if not self.knows(call.engine):
            self._works[call.engine] = Work(f"{call.engine} #{next(self._numbers)}")
            self.engines_met += 1
        work = self._works[call.engine]
        shape = tuple(tuple(getattr(tensor, "shape", ())) for tensor in tensors)
        if shape not in work.shapes:
            work.shapes[shape] = ShapeRecord(work)
        work.shapes[shape].calls += 1
        return work.shapes[shape]

    def await_check(self, record: ShapeRecord, call: Call) -> bool:
        """Keep a call for the next check. Return False if that has pushed out a shape that was never compared."""
        calls = self.awaiting.setdefault(record.work, {})
        calls.pop(record, None)
        calls[record] = call
        if len(calls) <= _SHAPES_CHECKED_AGAIN:
            return True
        oldest = next(iter(calls))
        del calls[oldest]
        return oldest.is_compared

    def give_up_on(self, work: Work) -> None:
        """Stop checking an engine, which stays unverified."""
        work.is_checkable = False
        self.awaiting.pop(work, None)
