"""Which of the graphs that the GPU runs are compared with the CPU, on which batch, and when."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from macml.callbacks.blame import alike, recurrent_layers
from macml.callbacks.comparing.gradient_marks import gradients_marked
from macml.callbacks.comparing.layer_scopes import models_in
from macml.callbacks.comparing.step_comparison import StepComparison, gist_of
from macml.callbacks.comparing.step_graph import CannotCompare
from macml.callbacks.detectors.parity import Schedule
from macml.callbacks.events import DeviceTimed, Fault, FaultKind, FaultSeen, ParityChecked
from macml.callbacks.keras_compat import all_layers
from macml.runner.records.protocol import Activity

if TYPE_CHECKING:
    from macml.runner.worker.guard.attempt import Guard

# The scheduled checks take 0.7% of the time. These are for new shapes, and for the ends of short calls.
_SPARE_SECONDS, _SPARE_SHARE = 1.5, 0.001
_MOST_AWAITING = 6
_MOST_SHAPES = 1000


@dataclass(eq=False)
class _Step:
    """One step function. TensorFlow traces a graph of it for each kind of input."""

    is_checkable: bool = True
    shapes: set[Any] = field(default_factory=set)


@dataclass
class _Graph:
    step: _Step
    comparison: Any = None
    """A StepComparison once one is needed, or an engine's."""


@dataclass
class Call:
    function: Any
    inputs: Sequence[Any]
    graph: _Graph
    variables: Sequence[Any]
    """The function holds them only weakly, and a script may drop its model before the check."""


class Checks:
    """A check is always of a graph that has really run, on a batch that it has really had."""

    def __init__(self, guard: Guard) -> None:
        self._guard, self._pulse = guard, guard.link.pulse
        self._steps: weakref.WeakValueDictionary[Any, _Step] = weakref.WeakValueDictionary()
        self._graphs: weakref.WeakKeyDictionary[Any, _Graph] = weakref.WeakKeyDictionary()
        self._awaiting: dict[_Step, Call] = {}
        self._new_shape: Call | None = None
        self._schedule = Schedule()
        self._spare_spent = self._seconds_reported = 0.0
        self._patches = contextlib.ExitStack()
        self.latest: Call | None = None
        self.seconds = 0.0
        """Spent in here so far."""
        self.first_timings: dict[str, float] = {}
        """What the first check of the latest training step measured on each device."""
        if guard.on_gpu:
            self._patches.enter_context(gradients_marked())

    @property
    def are_awaited(self) -> bool:
        return bool(self._awaiting)

    def saw(self, function: Any, inputs: Sequence[Any], *, races: bool = False) -> None:
        """A graph is about to run as part of a step. The first of each step function is checked before that."""
        graph = self._graphs.get(function) or self._meet(function)
        given = inputs[: len(inputs) - len(function.captured_inputs)]
        shapes = tuple(tensor._shape_tuple() for tensor in given)
        self._saw(Call(function, inputs, graph, function.variables), shapes, races)

    def follow(self, comparison: Any) -> Callable[[Any], None]:
        """For a step that has no graph, since an engine computes it. Returns what is to hear of each batch."""
        graph = _Graph(_Step(), comparison)

        def saw(batch: Any) -> None:
            shapes = tuple(tuple(getattr(part, "shape", ())) for part in tf.nest.flatten(batch))
            self._saw(Call(None, batch, graph, ()), shapes, races=False)

        return saw

    def _saw(self, call: Call, shapes: tuple[Any, ...], races: bool) -> None:
        graph, step, self.latest = call.graph, call.graph.step, call
        if not self._guard.settings.fallback.parity:
            self._guard.left_unchecked("fallback.parity is false", by_choice=True)
            return
        is_first = not step.shapes
        if _is_new(step, (id(graph), shapes)) and step.is_checkable:
            if is_first:
                self._check_first(call, races)
            else:
                self._new_shape = call
        # The freshest batch, among those whose graph needs no more preparing.
        before = self._awaiting.get(step)
        if step.is_checkable and (before is None or graph.comparison or not before.graph.comparison):
            self._awaiting[step] = call

    def _meet(self, function: Any) -> _Graph:
        key = function.graph.name, tuple(variable.handle._id for variable in function.variables)
        step = self._steps.get(key) or _Step()
        self._steps[key], self._graphs[function] = step, _Graph(step)
        return self._graphs[function]

    @contextlib.contextmanager
    def vouching_for(self, call: Call | None) -> Iterator[None]:
        """Meanwhile a graph runs that only repeats the step of `call`, so a check of that stands for it."""
        try:
            with self._guard.graphs.unseen():
                yield
        finally:
            if call is not None and call.graph.step.is_checkable and self._guard.settings.fallback.parity:
                self._awaiting.setdefault(call.graph.step, call)

    def after_step(self) -> None:
        call, self._new_shape = self._new_shape, None
        if call is not None and self._has_spare_time():
            with self.at_work(spare=True):
                self._check(call)

    def are_due(self, loss: float | None) -> bool:
        return len(self._awaiting) > _MOST_AWAITING or self._schedule.due(time.monotonic(), loss)

    def verify(self) -> bool:
        """Check every graph that has run since the last time. Returns whether no step awaits a check."""
        if not self._guard.is_checked or not self._guard.settings.fallback.parity:
            return True
        self._guard.flush()
        began, calls = time.monotonic(), list(self._awaiting.values())
        cold = -_cold_seconds(calls)
        with self.at_work():
            reasons = {call.graph.step: reason for call in calls if (reason := self._check(call))}
        self._awaiting = {step: self._awaiting[step] for step in reasons}
        if len(self._awaiting) >= _MOST_AWAITING:  # They would be tried again for ever, and never be freed.
            self._give_up_on(list(self._awaiting), next(iter(reasons.values())))
        now, reason = time.monotonic(), next(iter(reasons.values()), None) if self._awaiting else None
        self._guard.report(self._checked(reason))
        if reason is not None:
            self._could_not_check(reason)
        if calls:
            self._rest(now - began - cold - _cold_seconds(calls))
        return not self._awaiting

    def verify_if_cheap(self) -> None:
        """At the end of a call that may be one of thousands."""
        if self._awaiting and self._has_spare_time():
            began = time.monotonic()
            self.verify()
            self._spare_spent += time.monotonic() - began

    def comparison_for(self, call: Call) -> StepComparison:
        if call.graph.comparison is None:
            call.graph.comparison = StepComparison(call.function, self.take_turn)
        return call.graph.comparison

    def time_the_cpu(self) -> None:
        with contextlib.suppress(Exception), self.at_work():
            if self.latest is not None:
                seconds = self.comparison_for(self.latest).seconds_on_cpu(self.latest.inputs)
                self._guard.report(DeviceTimed("cpu", "check", seconds))

    def _check_first(self, call: Call, races: bool) -> None:
        began, self.first_timings = time.monotonic(), {}
        with self.at_work():
            # The CPU goes first, so that the watchdog knows how long the GPU may take.
            with contextlib.suppress(Exception):
                for device in ("cpu", "gpu") if races else ():
                    seconds = getattr(self.comparison_for(call), f"seconds_on_{device}")(call.inputs)
                    self.first_timings[device] = seconds
                    self._guard.report(DeviceTimed(device, "check", seconds))
            # If this check raises, the step is about to raise the same.
            passed = self._check(call) is None
        if passed and not self._awaiting and call.graph.step.is_checkable:
            self._guard.flush()
            self._guard.report(self._checked())
            self._rest(time.monotonic() - began - _cold_seconds([call]))

    def _checked(self, reason: str | None = None) -> ParityChecked:
        """Its seconds are all that was spent here since the last, so that the events add up to the whole cost."""
        seconds, self._seconds_reported = self.seconds - self._seconds_reported, self.seconds
        return ParityChecked(self._pulse.read().step, seconds, reason)

    def _check(self, call: Call) -> str | None:
        """Returns why the check could not be made this time, if so."""
        try:
            fault = self.comparison_for(call).find_fault(call.function, call.inputs)
        except CannotCompare as error:
            self._give_up_on([call.graph.step], str(error))
            return None
        except Exception as error:  # What cannot be checked is never a fault.
            return gist_of(error)
        if fault is not None:
            if fault.layers:
                fault = _with_its_like(fault, call.function, self.comparison_for(call).graph.ops)
            self._guard.report(FaultSeen(fault))
            call.graph.step.is_checkable = False  # The run goes on all the same, and is not verified.
        return None

    def _give_up_on(self, steps: list[_Step], reason: str) -> None:
        for step in steps:
            step.is_checkable = False
            self._awaiting.pop(step, None)
        self._guard.left_unchecked(f"a step cannot be run on both devices, since {reason}")

    def _could_not_check(self, reason: str) -> None:
        if self._guard.settings.fallback.strict:
            self._guard.report(FaultSeen(Fault(FaultKind.UNCHECKED, f"a check failed to run: {reason}")))
        self._guard.say_once(f"A check against the CPU failed to run, and will be tried again: {reason}")

    def _rest(self, cost: float) -> None:
        now, assignment = time.monotonic(), self._guard.assignment
        since_a_crash = now - self._guard.began if assignment.after_fault else None
        self._schedule.checked(now, max(0.0, cost), since_a_crash, assignment.seconds_to_last_fault)

    def _has_spare_time(self) -> bool:
        return self._spare_spent < _SPARE_SECONDS + _SPARE_SHARE * (time.monotonic() - self._guard.began)

    def take_turn(self, device: str) -> None:
        # The CPU's half of a check is no silence of the GPU's.
        self._pulse.beat(Activity.CHECKING if device == "gpu" else Activity.USER_CODE)

    @contextlib.contextmanager
    def at_work(self, spare: bool = False) -> Iterator[None]:
        began, activity = time.monotonic(), self._pulse.read().activity
        self._pulse.beat(Activity.USER_CODE)
        try:
            with self._guard.graphs.unseen():
                yield
        finally:
            # The step that follows its first check still has its own graph to prepare.
            self._pulse.beat(Activity.FIRST_STEP if activity is Activity.STEP else activity)
            self.seconds += time.monotonic() - began
            self._spare_spent += spare * (time.monotonic() - began)


def _is_new(step: _Step, shape: Any) -> bool:
    is_new = shape not in step.shapes and len(step.shapes) < _MOST_SHAPES
    if is_new:
        step.shapes.add(shape)
    return is_new


def _cold_seconds(calls: Sequence[Call]) -> float:
    return sum(call.graph.comparison.cold_seconds for call in calls if call.graph.comparison)


def _with_its_like(fault: Fault, function: Any, ops: set[str]) -> Fault:
    """What fails in one layer fails in its like, and finding that out costs an attempt for each."""
    models = models_in(function)
    layers = dict.fromkeys(
        (*fault.layers, *(name for model in models for name in alike(model, fault.layers)))
    )
    recurrent = any(one.name in fault.layers for model in models for one in recurrent_layers(model))
    blamed = (one for model in models for one in all_layers(model) if one.name in fault.layers)
    return replace(
        fault,
        layers=tuple(layers),
        recurrent=recurrent and any("CudnnRNN" in op for op in ops),
        in_batch_norm=any(isinstance(one, keras.layers.BatchNormalization) for one in blamed),
    )
