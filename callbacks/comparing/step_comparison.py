"""Runs a step on both devices, on copies of its variables, and says whether they agree."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from macml.callbacks.comparing.gradient_marks import marked_weight
from macml.callbacks.comparing.layer_scopes import LayerScopes, is_backward
from macml.callbacks.comparing.step_copy import Held, Result, StepCopy, Tapped, marked_gradients, snapshot
from macml.callbacks.comparing.step_graph import CannotCompare, StepGraph
from macml.callbacks.comparing.stuck_draws import stuck_nodes
from macml.callbacks.detectors import parity
from macml.callbacks.detectors.parity import Excess, Key, least_change, wide
from macml.callbacks.events import Fault, FaultKind

_TIMING_SECONDS = 0.03

Inputs = Sequence[Any]
Turn = Callable[[str], None]
"""Is told "cpu" or "gpu" before each run on that device."""


class StepComparison:
    """For one traced function. `inputs` are always the tensors of one call of it, with those that it captures."""

    def __init__(self, function: Any, turn: Turn = lambda device: None) -> None:
        began = time.monotonic()
        self.graph, self._turn = StepGraph(function), turn
        if (obstacle := self.graph.obstacle) is not None:
            raise CannotCompare(obstacle)
        self._epsilon, self._has_marks = self.graph.epsilon, self.graph.has_reachable_marks
        self._cpu, self._gpu = self._copies(
            marked_gradients if self._has_marks else _nothing, self._has_marks
        )
        self.cold_seconds = time.monotonic() - began
        """Spent on what later comparisons do not pay again."""
        self.closest = 0.0
        """The largest gap so far, as a share of its tolerance."""

    def _copies(self, tapped: Tapped, fed: bool) -> tuple[StepCopy, StepCopy]:
        cpu = StepCopy(self.graph, on_cpu=True, tapped=tapped)
        return cpu, StepCopy(self.graph, on_cpu=False, tapped=tapped, fed=fed)

    def find_fault(self, function: Any, inputs: Inputs) -> Fault | None:
        state = snapshot(inputs)
        variables = {id(variable.handle): variable for variable in function.variables}
        by_place = {
            index: variables[id(tensor)] for index, tensor in enumerate(inputs) if id(tensor) in variables
        }

        def numbers(result: Result, start: Inputs) -> tuple[dict[Key, np.ndarray], dict[Key, float]]:
            return self._numbers(result, start, by_place)

        found = self._judge(self._cpu, self._gpu, state, numbers, fed=self._has_marks)
        self.closest = max([self.closest, *(excess.ratio for excess in found)])
        if (worst := parity.worst_mismatch(found)) is None:
            return self._fault_in_draws(function)
        layer = None
        with contextlib.suppress(Exception):  # The mismatch stands, even if no layer can be named.
            layer = self._first_wrong_layer(LayerScopes(function), state)
        evidence = parity.sentence(worst) + (f", starting in layer {layer}" if layer else "")
        in_update = worst.key[0] == "update" and self._has_marks and layer is None
        return Fault(FaultKind.WRONG_RESULT, evidence, layers=(layer,) if layer else (), in_update=in_update)

    def seconds_on_cpu(self, inputs: Inputs) -> float:
        return self._best_time(self._cpu, "cpu", snapshot(inputs), ())

    def seconds_on_gpu(self, inputs: Inputs, *, with_update: bool = True) -> float:
        state = snapshot(inputs)
        if not with_update:
            copy = StepCopy(self.graph, on_cpu=False, tapped=marked_gradients, writes=False)
            return self._best_time(copy, "gpu", state, ())
        return self._best_time(self._gpu, "gpu", state, self._run(self._cpu, "cpu", state).taps)

    def _best_time(
        self, copy: StepCopy, device: str, state: Inputs, gradients: Sequence[np.ndarray]
    ) -> float:
        began, cold, times = time.monotonic(), self.cold_seconds, list[float]()
        while not times or (len(times) < 5 and sum(times) < _TIMING_SECONDS):
            self._run(copy, device, state, gradients)
            if copy.runs > 1:  # The first prepares the graph.
                times.append(copy.seconds)
        self.cold_seconds = cold + time.monotonic() - began
        return min(times)

    def _run(
        self, copy: StepCopy, device: str, state: Inputs, gradients: Sequence[np.ndarray] = ()
    ) -> Result:
        self._turn(device)
        result = copy.run(state, gradients)
        self.cold_seconds += copy.seconds if copy.runs == 1 else 0.0
        return result

    def _judge(self, cpu: StepCopy, gpu: StepCopy, state: Inputs, numbers: Any, fed: bool) -> list[Excess]:
        def on_cpu(start: Inputs) -> Any:
            result = self._run(cpu, "cpu", start)
            return *numbers(result, start), result.taps if fed else ()

        def on_gpu(start: Inputs, gradients: Sequence[np.ndarray]) -> Any:
            return numbers(self._run(gpu, "gpu", start, gradients), start)[0]

        return parity.compare(state, on_cpu, on_gpu, _shaken, self._epsilon)

    def _numbers(
        self, result: Result, start: Inputs, variables: dict[int, tf.Variable]
    ) -> tuple[dict[Key, np.ndarray], dict[Key, float]]:
        """What a run gave, and for each variable the least change that its own precision can show."""
        numbers: dict[Key, np.ndarray] = {}
        least: dict[Key, float] = {}
        for index, value in enumerate(result.outputs):
            if value is not None:
                numbers["output" if value.ndim else "loss", f"#{index}"] = wide(value)
        for index, (tap, value) in enumerate(zip(self._cpu.taps, result.taps, strict=True)):
            numbers["gradient", f"of {marked_weight(tap.node)}#{index}"] = wide(value)
        for index, after in result.variables.items():
            held, variable = start[index], variables.get(index)
            if not held.dtype.is_floating:
                continue
            # With no optimizer in sight, a weight's change stands for its gradient, and moments are left alone.
            is_weight = variable is not None and variable.trainable
            if after.ndim and not self._has_marks and not is_weight:
                continue
            part = (
                "gradient"
                if is_weight and not self._has_marks
                else "update"
                if after.ndim or is_weight
                else "loss"
            )
            name = "a variable" if variable is None else variable.name.partition(":")[0]
            key = part, f"#{index}" if part == "loss" else f"of {name}#{index}"
            numbers[key], least[key] = wide(after) - wide(held.value), least_change(part, held.value)
        return numbers, least

    def _first_wrong_layer(self, scopes: LayerScopes, state: Inputs) -> str | None:
        """From copies that also give out what passes between the layers, forwards and then backwards."""
        # Giving out a value before its activation undoes a fusion, so the second try leaves those values alone.
        for tapped in (scopes.between_layers, scopes.after_activations):
            cpu, gpu = self._copies(tapped, fed=False)
            keys = [
                ("gradient" if is_backward(tap.node) else "output", str(i)) for i, tap in enumerate(cpu.taps)
            ]

            def numbers(result: Result, start: Inputs, keys: list[Key] = keys) -> Any:
                return dict(zip(keys, map(wide, result.taps), strict=True)), {}

            wrong = {
                excess.key for excess in self._judge(cpu, gpu, state, numbers, fed=False) if excess.ratio > 1
            }
            if wrong:
                return scopes.layer_of(cpu.taps[min(int(index) for _, index in wrong)].node)
        return None

    def _fault_in_draws(self, function: Any) -> Fault | None:
        """The copies draw on the CPU, so the GPU's own draws are tried apart."""
        if not self.graph.draws:
            return None
        self._turn("gpu")
        if not (nodes := stuck_nodes(self.graph)):
            return None
        layers = tuple(dict.fromkeys(filter(None, map(LayerScopes(function).layer_of, nodes))))
        return Fault(
            FaultKind.WRONG_RESULT, "the GPU's random ops give the same numbers at every call", layers=layers
        )


def _nothing(definition: Any) -> tuple[()]:
    return ()


def _shaken(state: Inputs, share: float, seed: int) -> Inputs:
    random = np.random.default_rng(seed)
    return [
        replace(one, value=parity.shaken(one.value, share, random))
        if isinstance(one, Held) and one.dtype.is_floating and one.value.ndim
        else one
        for one in state
    ]


def gist_of(error: Exception) -> str:
    """Why a comparison could not be made, in one line."""
    if isinstance(error, (CannotCompare, FloatingPointError)):
        return str(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    causes = [before for before, line in itertools.pairwise(lines) if line.startswith("[[")]
    return f"{type(error).__name__}: {(causes or lines or [''])[0][:300]}"
