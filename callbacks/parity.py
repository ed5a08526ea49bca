"""`ParityCheck`: notices a GPU that computes wrong numbers without raising anything."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks.comparing.gradient_marks import gradients_marked
from macml.callbacks.comparing.samples import sample_batches
from macml.callbacks.comparing.step_comparison import StepComparison, gist_of
from macml.callbacks.comparing.step_graph import CannotCompare
from macml.callbacks.detectors.parity import Schedule
from macml.callbacks.events import DeviceTimed, Fault, FaultSeen, ParityChecked, Report, warn
from macml.callbacks.keras_compat import seeds_kept, uses_xla

_BATCHES = 3
_TRAINING, _EVALUATING, _PREDICTING = ("train", "test"), ("test",), ("predict",)


class ParityCheck(keras.callbacks.Callback):
    """Runs the model's own steps on the GPU and on the CPU, on copies of its variables, and compares them.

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
        self._batches: list[tuple[Any, ...]] = []
        self._report = report
        self._schedule = Schedule()
        self._step = self._checks = 0
        self._fitting = self._settled = False
        self._setup: tuple[int, Any] | None = None
        self._forget(None)

    def due(self, loss: float | None = None) -> bool:
        """Whether it is time for a check. Cheap enough to ask after every step."""
        return self._schedule.due(time.monotonic(), loss)

    def check(self, step: int, training: bool = True) -> ParityChecked | FaultSeen:
        """Compare now, and report the result. `training=False` compares only the predict function."""
        return self._check(step, _TRAINING if training else _PREDICTING)

    def on_train_begin(self, logs: Any = None) -> None:
        self._fitting, self._settled, self._step = True, False, 0
        self._watch(_TRAINING)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._step += 1
        loss = (logs or {}).get("loss")
        if self.due(None if loss is None else float(loss)):
            self._watch(_TRAINING)

    def on_train_end(self, logs: Any = None) -> None:
        self._fitting = False
        self._watch(_TRAINING)

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self._fitting and ("test" not in self._comparisons or self.due()):
            self._watch(_EVALUATING)

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        if "predict" not in self._comparisons or self.due():
            self._watch(_PREDICTING)

    def _watch(self, steps: tuple[str, ...]) -> None:
        # Left to itself it says a thing once: nobody acts on it, so the answer would not change.
        if not self._settled or self.model is not self._subject:
            result = self._check(self._step, steps)
            self._settled = isinstance(result, FaultSeen) or result.not_checked is not None

    def _check(self, step: int, steps: tuple[str, ...]) -> ParityChecked | FaultSeen:
        if self.model is not self._subject or _setup_of(self.model) != self._setup:
            self._forget(self.model)
        started, cold = time.monotonic(), self._cold_seconds()
        fault = reason = None
        try:
            fault = self._find_fault(steps)
        except Exception as error:  # If it matters, the real step will raise it too.
            reason = gist_of(error)
        now = time.monotonic()
        self._setup = _setup_of(self.model)
        self._schedule.checked(now, now - started - (0.0 if reason else self._cold_seconds() - cold))
        result = FaultSeen(replace(fault, step=step)) if fault else ParityChecked(step, now - started, reason)
        self._report(result)
        return result

    def _forget(self, model: keras.Model | None) -> None:
        self._subject = model
        self._comparisons: dict[str, dict[Any, tuple[Any, StepComparison]]] = {}
        self._tracing_seconds = 0.0

    def _cold_seconds(self) -> float:
        known = (pair for by_shape in self._comparisons.values() for pair in by_shape.values())
        return self._tracing_seconds + sum(comparison.cold_seconds for _, comparison in known)

    def _find_fault(self, steps: tuple[str, ...]) -> Fault | None:
        if not tf.config.get_visible_devices("GPU"):
            raise CannotCompare("there is no GPU")
        self._batches = self._batches or sample_batches(self._data, _BATCHES)
        batch, self._checks = self._batches[self._checks % len(self._batches)], self._checks + 1
        tensors = [tf.constant(leaf) for leaf in tf.nest.flatten(batch) if leaf is not None]
        for name in steps:
            is_first = name not in self._comparisons
            try:
                function, comparison = self._comparison(name, batch, tensors)
            except Exception:
                if (
                    name == "test" and steps == _TRAINING
                ):  # A model with its own train_step may have no other.
                    continue
                raise
            inputs, is_timed = [*tensors, *function.captured_inputs], is_first and name == "train"
            if is_timed:
                self._report(DeviceTimed("cpu", "gradients", comparison.seconds_on_cpu(inputs)))
                self._report(DeviceTimed("gpu", "gradients", comparison.seconds_on_gpu(inputs)))
            fault = comparison.find_fault(function, inputs)
            self.closest = max(self.closest, comparison.closest)
            if fault is not None:
                return fault
        return None

    def _comparison(
        self, name: str, batch: tuple[Any, ...], tensors: list[tf.Tensor]
    ) -> tuple[Any, StepComparison]:
        model, specs = self.model, tuple(map(tf.TensorSpec.from_tensor, tensors))
        if specs in self._comparisons.get(name, ()):
            return self._comparisons[name][specs]

        def parity_step(*leaves: tf.Tensor) -> Any:
            given = iter(leaves)
            data = tf.nest.map_structure(lambda leaf: None if leaf is None else next(given), batch)
            # As in `fit`, inputs without targets come bare.
            data = data[:1] if name == "predict" else data[0] if len(data) == 1 else data
            return getattr(model, f"{name}_step")(data)

        began = time.monotonic()
        with gradients_marked(), seeds_kept(model):
            function = tf.function(parity_step, jit_compile=uses_xla(model) or None).get_concrete_function(
                *specs
            )
        self._tracing_seconds += time.monotonic() - began
        pair = self._comparisons.setdefault(name, {})[specs] = function, StepComparison(function)
        return pair


def _setup_of(model: keras.Model) -> tuple[int, Any]:
    """Freezing a layer changes the graphs, and compiling again may change the loss and the optimizer."""
    return len(model.trainable_weights) if model.built else 0, getattr(model, "optimizer", None)
