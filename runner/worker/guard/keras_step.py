"""A model's own `train_function`, `test_function` or `predict_function`, as a step that the guard can check.

Older releases of Keras read the batch inside the graph, where no check could have it. So on the GPU the batch is
drawn first, and the model's step runs on it. On the CPU, Keras's function runs as it is.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from macml.callbacks import keras_compat
from macml.callbacks.patching import shadow
from macml.runner.worker.engines.mlx.moved_step import MovedStep, as_one_call
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.checks import Call

Logs = dict[str, Any]


class KerasStep:
    def __init__(self, guard: Guard, model: keras.Model, name: str, stock: Callable[[Any], Any]) -> None:
        """`name` is "train", "test" or "predict"."""
        self._guard, self._model, self.name, self.stock = guard, model, name, stock
        self._functions: dict[str, Any] = {}
        self._latest: Call | None = None
        self._moved = MovedStep(guard, model, name)
        # Keras 3's predict_function is given its batches already.
        self._reads_an_iterator = not (name == "predict" and keras_compat.KERAS_3)

    @property
    def is_eager(self) -> bool:
        return bool(self._model.run_eagerly or tf.config.functions_run_eagerly())

    def __call__(self, source: Any) -> Any:
        if self._guard.engine is not None:
            return self.on_batches(self.draw(source), source)
        if not (self._guard.on_gpu and self._reads_an_iterator) or self.is_eager:
            return self.stock(source)
        # Several steps in one call are the user's choice, and stay so between two checks.
        checks, several = self._guard.checks, keras_compat.steps_per_execution(self._model) > 1
        if several and self._latest is not None and not checks.are_due(None) and self.name != "predict":
            with checks.vouching_for(self._latest):
                return self.stock(source)
        logs = self.on_batches(self.draw(source), source)
        self._latest = checks.latest
        return logs

    def up_to(self, count: int, source: Any) -> Any:
        """For a loop of ours, which knows that fewer batches may be left than one call takes."""
        if count == keras_compat.steps_per_execution(self._model) or keras_compat.takes_batches(self._model):
            return self(source)
        return self._singly(self.draw(source), source.element_spec)

    def draw(self, source: Any) -> list[Any]:
        """The batches of one call. As in Keras, StopIteration says that there are no more."""
        batches = list(itertools.islice(source, keras_compat.steps_per_execution(self._model)))
        if not batches:
            raise StopIteration
        return batches

    def on_batches(self, batches: list[Any], source: Any) -> Any:
        """The same call, on batches that have been drawn from `source`."""
        if self._guard.is_checked and self.name == "train":
            self._guard.batch_in_hand = batches[-1]
        return self._moved.run(batches, lambda: self.on_tensorflow(batches, source))

    def on_tensorflow(self, batches: list[Any], source: Any) -> Any:
        if not self._reads_an_iterator:
            return self.stock(batches)
        spec, is_as_under_python = (
            getattr(source, "element_spec", None),
            not self._guard.on_gpu or self.is_eager,
        )
        is_plain = all(isinstance(part, tf.TensorSpec) for part in tf.nest.flatten(spec))
        if spec is None or (
            keras_compat.takes_batches(self._model) and not (is_as_under_python and is_plain)
        ):
            return self.stock(batch for batch in batches)
        if (
            is_as_under_python
        ):  # An iterator of the same type, so that Keras runs the very graph that it would.
            return self.stock(iter(tf.data.Dataset.from_generator(lambda: batches, output_signature=spec)))
        return self._singly(batches, spec)

    def _singly(self, batches: list[Any], spec: Any) -> Any:
        return as_one_call(self.name, list(map(self._on_one_batch(spec), batches)))

    def _on_one_batch(self, spec: Any) -> Any:
        model, name = self._model, self.name

        def on_batch(batch: Any) -> Any:
            result = model.distribute_strategy.run(getattr(model, f"{name}_step"), args=(batch,))
            if (counter := keras_compat.step_counter(model, name)) is not None:
                counter.assign_add(1)
            return result

        if repr(spec) not in self._functions:
            xla = keras_compat.uses_xla(model) or None
            self._functions[repr(spec)] = tf.function(on_batch, input_signature=[spec], jit_compile=xla)
            if name == "train" and "train_tf_function" in vars(model):  # TensorBoard draws its graph.
                shadow(model, train_tf_function=self._functions[repr(spec)])
        return self._functions[repr(spec)]


def keras_step(guard: Guard, model: keras.Model, name: str) -> KerasStep:
    getattr(model, f"make_{name}_function")()
    return KerasStep(guard, model, name, getattr(model, f"{name}_function"))


def plain(logs: Any) -> Logs:
    """A step's logs as Python numbers and arrays, flat, as Keras gives them to a callback."""
    flat: Logs = {}
    for name, value in logs.items() if isinstance(logs, Mapping) else ():
        if isinstance(value, Mapping):
            flat |= plain(value)
            continue
        value = value.numpy() if hasattr(value, "numpy") else value
        flat[name] = float(value) if isinstance(value, np.number) else value
    return flat
