"""`ParityCheck`: notices a GPU that computes wrong numbers without raising anything."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from macml.callbacks.blame import blamable_layers
from macml.callbacks.comparing import passes
from macml.callbacks.comparing.comparison import (
    CONFIRMING_BATCHES,
    CannotCompare,
    Comparison,
    blame,
    differ,
    random_ops_repeat,
)
from macml.callbacks.comparing.passes import Batch, Computation, Pass
from macml.callbacks.comparing.samples import sample_batches
from macml.callbacks.comparing.update_comparison import UpdateComparison
from macml.callbacks.detectors.parity import Excess, Numbers, Schedule
from macml.callbacks.events import (
    DeviceTimed,
    Fault,
    FaultKind,
    FaultSeen,
    Notice,
    ParityChecked,
    Report,
    warn,
)
from macml.callbacks.keras_compat import call_model, weight_name
from macml.callbacks.twin import CannotCopy, Twin, make_twin

_PARTS = ("output", "loss", "gradient")
_TIMING_SECONDS = 0.03


class ParityCheck(keras.callbacks.Callback):
    """Compares outputs, loss, gradients and an optimizer update with a copy of the model on the CPU.

    It checks before the first step, as often as 1% of the time allows, when the loss runs away, and at
    the end. It changes nothing in the model, and what it cannot compare it reports as not checked.

    Args:
        batches: A few batches to compare on: a list of `(x,)`, `(x, y)` or `(x, y, sample_weight)`, one
            such tuple of whole arrays, a `tf.data.Dataset`, or a function that returns any of these.
        report: Receives `ParityChecked`, `FaultSeen` and `DeviceTimed`. By default, warns.

    Attributes:
        closest: The largest gap so far, as a share of its tolerance. Above 1 is a fault.
    """

    def __init__(self, batches: Any, *, report: Report = warn) -> None:
        super().__init__()
        self.closest = 0.0
        self._data = batches
        self._batches: list[Batch] = []
        self._report = report
        self._schedule = Schedule()
        self._step = 0
        self._fitting = self._settled = False
        self._setup: tuple[int, Any] | None = None
        self._forget(None)

    def due(self, loss: float | None = None) -> bool:
        """Whether it is time for a check. Cheap enough to ask after every step."""
        return self._schedule.due(time.monotonic(), loss)

    def check(self, step: int, training: bool = True) -> ParityChecked | FaultSeen:
        """Compare now, and report the result. `training=False` compares only the predict function."""
        return self._check(step, (passes.training, passes.evaluating) if training else (passes.predicting,))

    def on_train_begin(self, logs: Any = None) -> None:
        self._fitting, self._settled, self._step = True, False, 0
        self._watch(passes.training, passes.evaluating)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._step += 1
        loss = (logs or {}).get("loss")
        if self.due(None if loss is None else float(loss)):
            self._watch(passes.training, passes.evaluating)

    def on_train_end(self, logs: Any = None) -> None:
        self._fitting = False
        self._watch(passes.training, passes.evaluating)

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self._fitting and (passes.evaluating not in self._comparisons or self.due()):
            self._watch(passes.evaluating)

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        if passes.predicting not in self._comparisons or self.due():
            self._watch(passes.predicting)

    def _watch(self, *computations: Computation) -> None:
        # Left to itself it says a thing once: nobody acts on it, so the answer would not change.
        if not self._settled or self.model is not self._subject:
            result = self._check(self._step, computations)
            self._settled = isinstance(result, FaultSeen) or result.not_checked is not None

    def _check(self, step: int, computations: tuple[Computation, ...]) -> ParityChecked | FaultSeen:
        if self.model is not self._subject or _setup_of(self.model) != self._setup:
            self._forget(self.model)
        started, cold = time.monotonic(), self._cold_seconds()
        fault = reason = None
        try:
            fault = self._find_fault(step, computations)
        except (CannotCompare, CannotCopy) as error:
            reason = str(error)
        except Exception as error:  # If it matters, the real step will raise it too.
            reason = f"{type(error).__name__}: {_gist(error)}"
        now = time.monotonic()
        self._setup = _setup_of(self.model)
        self._schedule.checked(now, now - started - (0.0 if reason else self._cold_seconds() - cold))
        result = FaultSeen(fault) if fault else ParityChecked(step, now - started, reason)
        self._report(result)
        return result

    def _forget(self, model: keras.Model | None) -> None:
        self._subject = model
        self._twin: Twin | None = None
        self._comparisons: dict[Computation, Comparison] = {}
        self._update: UpdateComparison | None = None
        self._timed = self._update_unknown = False
        self._other_cold_seconds = 0.0

    def _cold_seconds(self) -> float:
        graphs = sum(c.cpu.cold_seconds + c.gpu.cold_seconds for c in self._comparisons.values())
        return graphs + self._other_cold_seconds + (self._update.cold_seconds if self._update else 0.0)

    def _find_fault(self, step: int, computations: tuple[Computation, ...]) -> Fault | None:
        if not tf.config.get_visible_devices("GPU"):
            raise CannotCompare("there is no GPU")
        gradients: dict[int, np.ndarray] = {}
        for computation in computations:
            comparison = self._comparison(computation)
            reference = comparison.reference(self._batches[0])
            if computation is passes.training:
                gradients = {int(name): g for (part, name), g in reference.items() if part == "gradient"}
                self._time_once(comparison)
            if wrong := self._worst(comparison.judge(self._batches, reference)):
                return self._fault_in_layer(step, wrong, training=computation is passes.training)
        if not gradients:
            return None
        return self._fault_in_update(step, gradients) or self._fault_in_randomness(step)

    def _comparison(self, computation: Computation, random: bool = False) -> Comparison:
        if self._twin is None:
            started = time.monotonic()
            self._batches = self._batches or sample_batches(self._data, CONFIRMING_BATCHES)
            if not self.model.built:
                Pass(self.model, passes.predicting).variables(self._batches[0])  # Tracing builds it.
            self._twin = make_twin(self.model, with_optimizer=False)
            self._other_cold_seconds += time.monotonic() - started
        if computation not in self._comparisons:
            self._comparisons[computation] = Comparison(self.model, self._twin, computation, random)
        return self._comparisons[computation]

    def _time_once(self, comparison: Comparison) -> None:
        if self._timed:
            return
        started, cold = time.monotonic(), self._cold_seconds()
        batch = self._batches[0]
        self._report(DeviceTimed("cpu", "gradients", _best_time(comparison.cpu, batch)))
        comparison.gpu.run(batch)
        # A first run is slow for preparing the graph, but one this slow needs no second.
        if comparison.gpu.seconds < 10 + 10 * comparison.cpu.cold_seconds:
            comparison.gpu.run(batch)
        self._report(DeviceTimed("gpu", "gradients", _best_time(comparison.gpu, batch)))
        self._timed = True
        self._other_cold_seconds += time.monotonic() - started - (self._cold_seconds() - cold)

    def _worst(self, found: list[Excess]) -> Excess | None:
        """Of the mismatches, the worst in the earliest part, since a wrong output spoils all that follows."""
        self.closest = max([self.closest, *(excess.ratio for excess in found)])
        wrong = [excess for excess in found if excess.ratio > 1]
        order = {part: index for index, part in enumerate(_PARTS)}
        return min(wrong, key=lambda e: (order.get(e.key[0], 0), -e.ratio), default=None)

    def _fault_in_layer(self, step: int, wrong: Excess, training: bool) -> Fault:
        assert self._twin is not None
        layer = None
        with contextlib.suppress(Exception):  # The mismatch stands, even if no layer can be named.
            layer = blame(self.model, self._twin, self._batches, training)
        evidence = self._sentence(wrong) + (f", starting in layer {layer}" if layer else "")
        return Fault(FaultKind.WRONG_RESULT, evidence, step, layers=(layer,) if layer else ())

    def _fault_in_update(self, step: int, gradients: dict[int, np.ndarray]) -> Fault | None:
        if self._update is None and not self._update_unknown:
            started = time.monotonic()
            try:
                self._update = UpdateComparison(self.model, gradients)
            except (AttributeError, KeyError, NotImplementedError, TypeError, ValueError) as error:
                self._update_unknown = True
                self._report(Notice(f"The optimizer's update is not checked against the CPU: {_gist(error)}"))
            self._other_cold_seconds += time.monotonic() - started
        if self._update is None:
            return None
        wrong = self._worst(self._update.judge(gradients))
        # A mismatch must come again, on other gradients.
        if wrong and self._worst(self._update.judge({index: -0.5 * g for index, g in gradients.items()})):
            return Fault(FaultKind.WRONG_RESULT, self._sentence(wrong), step, in_update=True)
        return None

    def _fault_in_randomness(self, step: int) -> Fault | None:
        layers = passes.random_layers(self.model)
        if not layers or not random_ops_repeat():
            return None
        # It matters only if the model meets it: its random layers may be idle, or run on the CPU.
        comparison, batch = self._comparison(_drawing, random=True), self._batches[0]
        comparison.follow(batch)
        if not _varies(comparison.cpu.runs(batch, 4)) or _varies(comparison.gpu.runs(batch, 4)):
            return None
        inside = {id(layer) for layer in layers}
        names = [
            owner.name
            for owner in blamable_layers(self.model)
            if not blamable_layers(owner) and inside & set(map(id, owner._flatten_layers()))
        ]
        evidence = "the GPU's random ops give the same numbers at every call"
        return Fault(FaultKind.WRONG_RESULT, evidence, step, layers=tuple(names))

    def _sentence(self, wrong: Excess) -> str:
        part, name = wrong.key
        if part in ("gradient", "update"):
            name = f"of {weight_name(self.model.trainable_weights[int(name)])}"
        if math.isinf(wrong.gap):
            return f"the {part} {name} is finite on the CPU and not on the GPU"
        return (
            f"the GPU's {part} {name} is {wrong.gap:.1%} off the CPU's, "
            f"where rounding explains {wrong.tolerance:.1%}"
        )


def _setup_of(model: keras.Model) -> tuple[int, Any]:
    """Freezing a layer changes the graphs, and compiling again may change the loss and the optimizer."""
    return len(model.trainable_weights) if model.built else 0, getattr(model, "optimizer", None)


def _drawing(model: keras.Model, batch: Batch) -> passes.Tensors:
    return passes.named("output", "", call_model(model, batch[0], training=True))


def _varies(results: list[Numbers]) -> bool:
    return any(differ(numbers, results[0], by=1e-4) for numbers in results[1:])


def _best_time(warm: Pass, batch: Batch) -> float:
    """The last run's time, or the best of a few where they are short enough to be noisy."""
    times = [warm.seconds]
    while len(times) < 5 and sum(times) < _TIMING_SECONDS:
        warm.run(batch)
        times.append(warm.seconds)
    return min(times)


def _gist(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    causes = [before for before, line in itertools.pairwise(lines) if line.startswith("[[")]
    graph_error = lines[:1] == ["Graph execution error:"]
    return ((causes or lines[-1:]) if graph_error else lines or [""])[0][:300]
