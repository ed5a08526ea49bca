"""A model's own `train_function`, `test_function` or `predict_function`, as a step that the guard can check.

Keras may read its batches inside the graph, where no check could have them. So on the GPU they are
drawn first, and the model's step runs on each. On the CPU, Keras's function runs as it is.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks import keras_compat
from macml.callbacks.patching import shadow


class KerasStep:
    """Draws the batches for one of a model's step functions, and runs that function on them."""

    def __init__(self, model: keras.Model, name: str, stock: Callable[[Any], Any]) -> None:
        """`name` is "train", "test" or "predict"."""
        self.model = model
        self.name = name
        self.stock = stock
        self._functions: dict[str, Any] = {}
        # Keras 3's predict_function is given its batches already.
        self._reads_an_iterator = not (name == "predict" and keras_compat.KERAS_3)

    @property
    def is_eager(self) -> bool:
        """Whether the model's step runs eagerly, by its own setting or by TensorFlow's."""
        return bool(self.model.run_eagerly or tf.config.functions_run_eagerly())

    def draw(self, source: Any) -> list[Any]:
        """Take the batches for one call of the step from `source`.

        As in Keras, StopIteration says that there are no more.
        """
        batches = list(itertools.islice(source, keras_compat.steps_per_execution(self.model)))
        if not batches:
            raise StopIteration
        return batches

    def on_tensorflow(self, batches: list[Any], source: Any, one_at_a_time: bool) -> Any:
        """Run Keras's own step function on batches that have been drawn from `source`, and return its result."""
        spec = getattr(source, "element_spec", None)
        stride = keras_compat.steps_per_execution(self.model)
        if not self._reads_an_iterator:
            return self.stock(batches)
        is_plain = all(isinstance(part, tf.TensorSpec) for part in tf.nest.flatten(spec))
        # With several steps in a call, Keras traces for the dataset's shapes and not for each batch's own. That
        # decides how it weighs the loss that it logs for each output.
        takes_batches = keras_compat.takes_batches(self.model) and (stride == 1 or not is_plain)
        if spec is None or self.is_eager or takes_batches:
            return self.stock(batch for batch in batches)
        if one_at_a_time or stride == 1:
            return self.as_one_call(list(map(self._on_one_batch(spec), batches)))
        # An iterator of the same type, so that Keras runs the very graph that it would.
        return self.stock(iter(tf.data.Dataset.from_generator(lambda: batches, output_signature=spec)))

    def as_one_call(self, results: list[Any]) -> Any:
        """Merge the results of several steps as Keras does for one call: the last logs, or all the predictions."""
        if self.name != "predict" or len(results) == 1:
            return results[-1]
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *results)

    def _on_one_batch(self, spec: Any) -> Any:
        """Return a `tf.function` that runs the model's step on one batch of this spec. It is made once for each spec."""
        model = self.model
        name = self.name

        def on_batch(batch: Any) -> Any:
            """Run the model's step on one batch, and advance Keras's step counter if it has one."""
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


class LearningRate:
    """Reads the optimizer's learning rate for the curves, and only when it may have changed.

    Done eagerly, reading it can cost as much as a small model's step.
    """

    def __init__(self, model: keras.Model, changed_by_callbacks: bool) -> None:
        """`changed_by_callbacks` says that one of them acts between the steps of an epoch."""
        self._read: Callable[[], tf.Tensor] = lambda: keras_compat.learning_rate(model.optimizer)
        has_schedule = keras_compat.has_schedule(model.optimizer)
        self._varies = changed_by_callbacks or has_schedule or keras_compat.has_own(model, "train_step")
        if has_schedule and not model.run_eagerly:
            with contextlib.suppress(Exception):  # A user's schedule may need Python.
                self._read = tf.function(self._read, autograph=False).get_concrete_function()
        self._epoch: int | None = None
        self._value = 0.0

    def now(self, epoch: int) -> float:
        """Return the current learning rate. One that cannot change within an epoch is read once for each."""
        if self._varies or epoch != self._epoch:
            with tf.device("/CPU:0"):
                self._epoch, self._value = epoch, float(self._read())
        return self._value
