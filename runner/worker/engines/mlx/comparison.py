"""Runs a step in the child and on TensorFlow's CPU, from the same state, and says whether they agree."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from macml.callbacks.comparing.step_comparison import gist_of
from macml.callbacks.comparing.step_graph import StepGraph
from macml.callbacks.detectors import parity
from macml.callbacks.detectors.parity import Key
from macml.callbacks.events import Fault, FaultKind
from macml.runner.worker.engines.mlx import mlx_adapter
from macml.runner.worker.engines.mlx.engine import Engine, Loaded, MlxError
from macml.runner.worker.engines.mlx.reference import Reference, as_tensors, read, write

State = Sequence[np.ndarray]


class Comparison:
    def __init__(
        self, engine: Engine, loaded: Loaded, reference: Reference, turn: Callable[[str], None]
    ) -> None:
        """`turn` is told "cpu" or "gpu" before each run, the second for the child."""
        self._engine, self._loaded, self._reference, self._turn = engine, loaded, reference, turn
        self._variables = list(loaded.variables.values())
        self._epsilon: float | None = None
        self.cold_seconds = 0.0
        """Spent on what later comparisons do not pay again."""

    def find_fault(self, function: None, batch: Any) -> Fault | None:
        def on_cpu(start: State) -> tuple[parity.Numbers, dict[Key, float], Any]:
            self._turn("cpu")
            result = self._reference.run(batch, self._variables, start)
            return *self._numbers(start, *result), result[1]

        def in_the_child(start: State, gradients: Any) -> parity.Numbers:
            self._turn("gpu")
            return self._numbers(start, *self._engine.probe(self._loaded, batch, start, gradients))[0]

        try:
            with self._state() as state:
                if self._epsilon is None:
                    began = time.monotonic()
                    in_the_child(state, on_cpu(state)[2])  # Both prepare their graphs.
                    self._epsilon = StepGraph(self._reference.function_for(batch)).epsilon
                    self.cold_seconds += time.monotonic() - began
                found = parity.compare(state, on_cpu, in_the_child, _shaken, self._epsilon)
        except MlxError:
            raise
        except tf.errors.InvalidArgumentError as error:
            # MLX checks no index, so a label that is out of range gives it no pause.
            return Fault(FaultKind.UNKNOWN, f"the CPU refuses a batch: {gist_of(error)}")
        worst = parity.worst_mismatch(found)
        return (
            None if worst is None else Fault(FaultKind.WRONG_RESULT, parity.sentence(worst, mlx_adapter.NAME))
        )

    def seconds_on_cpu(self, batch: Any) -> float:
        function, seconds = self._reference.function_for(batch), []
        with self._state():
            for _ in range(2):
                began = time.monotonic()
                function(as_tensors(batch))
                seconds.append(time.monotonic() - began)
        return min(seconds)

    @contextlib.contextmanager
    def _state(self) -> Iterator[State]:
        """The reference runs on the model's own variables, so they are put back."""
        state = read(self._variables)
        try:
            yield state
        finally:
            write(self._variables, state)

    def _numbers(
        self, start: State, outputs: Any, gradients: State, after: State
    ) -> tuple[parity.Numbers, dict[Key, float]]:
        numbers: dict[Key, np.ndarray] = {}
        least: dict[Key, float] = {}
        names = [variable.name.partition(":")[0] for variable in self._variables]
        for index, value in enumerate(tf.nest.flatten(outputs)):
            if value is not None and _is_float(value):
                numbers["output" if value.ndim else "loss", f"#{index}"] = parity.wide(value)
        for index, value in enumerate(gradients):  # The weights come first among the variables.
            numbers["gradient", f"of {names[index]}#{index}"] = parity.wide(value)
        for index, (before, now) in enumerate(zip(start, after, strict=True)):
            if _is_float(before):
                part = "update" if before.ndim or self._variables[index].trainable else "loss"
                key = part, f"of {names[index]}#{index}"
                numbers[key], least[key] = (
                    parity.wide(now) - parity.wide(before),
                    parity.least_change(part, before),
                )
        return numbers, least


def _is_float(array: np.ndarray) -> bool:
    return array.dtype.kind in "fV"  # The second is bfloat16.


def _shaken(state: State, share: float, seed: int) -> State:
    random = np.random.default_rng(seed)
    return [parity.shaken(one, share, random) if _is_float(one) and one.ndim else one for one in state]
