"""`ParityCheck`: notices a GPU that computes wrong numbers without raising anything."""

from __future__ import annotations

import itertools
import time
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from macml.callbacks.comparing import gradient_marks
from macml.callbacks.comparing.checker import Checker, gist_of
from macml.callbacks.comparing.graph_engine import GraphEngine, engine_of
from macml.callbacks.detectors.parity import RestSchedule
from macml.callbacks.engine import CannotCompare
from macml.callbacks.events import DeviceTimed, Fault, FaultSeen, ParityChecked, Report, warn
from macml.callbacks.keras_compat import seeds_kept, uses_xla

_BATCHES = 3
_TRAINING = ("train", "test")
_EVALUATING = ("test",)
_PREDICTING = ("predict",)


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

    Example:

    ```python
    import keras
    import numpy as np

    from macml.callbacks import ParityCheck

    x = np.random.default_rng(0).normal(size=(64, 4))
    y = x.sum(axis=1)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")

    check = ParityCheck((x, y))
    model.fit(x, y, verbose=0, callbacks=[check])
    assert check.closest <= 1, "The GPU's numbers differ from the CPU's."
    ```
    """

    def __init__(self, batches: Any, *, report: Report = warn) -> None:
        """Keep the data to compare on, and where to report. Nothing is read before the first check."""
        super().__init__()
        self._data = batches
        self._report = report
        self._checker = Checker()
        self._schedule = RestSchedule()
        self._batches: list[tuple[Any, ...]] = []
        self._step = self._checks = 0
        self._fitting = self._settled = False
        self._setup: tuple[Any, ...] = (None,)
        self._functions: dict[str, Any] = {}

    @property
    def closest(self) -> float:
        """Return the largest gap between the devices so far, as a share of its tolerance. Above 1 is a fault."""
        return self._checker.closest

    def due(self, loss: float | None = None) -> bool:
        """Return whether it is time for a check, by the clock or by a loss that runs away.

        It is cheap enough to ask after every step.
        """
        return self._schedule.due(time.monotonic(), loss)

    def check(self, step: int, training: bool = True) -> ParityChecked | FaultSeen:
        """Compare the GPU with the CPU now, and report and return the result.

        `training=False` compares only the predict function.
        """
        return self._check(step, _TRAINING if training else _PREDICTING)

    def on_train_begin(self, logs: Any = None) -> None:
        """Compare the training and evaluation steps before the first step of a fit."""
        self._fitting = True
        self._settled = False
        self._step = 0
        self._check_unless_reported(_TRAINING)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Count the step, and compare again if a check is due."""
        self._step += 1
        loss = (logs or {}).get("loss")
        if self.due(None if loss is None else float(loss)):
            self._check_unless_reported(_TRAINING)

    def on_train_end(self, logs: Any = None) -> None:
        """Compare once more, on the final weights."""
        self._fitting = False
        self._check_unless_reported(_TRAINING)

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Outside a fit, compare the evaluation step the first time and whenever a check is due."""
        if not self._fitting and ("test" not in self._functions or self.due()):
            self._check_unless_reported(_EVALUATING)

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Compare the prediction step the first time and whenever a check is due."""
        if "predict" not in self._functions or self.due():
            self._check_unless_reported(_PREDICTING)

    def _check_unless_reported(self, steps: tuple[str, ...]) -> None:
        """Check these steps, unless a fault or a failed check has been reported for this model already."""
        # Left to itself it says a thing once: nobody acts on it, so the answer would not change.
        if not self._settled or self.model is not self._setup[0]:
            result = self._check(self._step, steps)
            self._settled = isinstance(result, FaultSeen) or result.not_checked is not None

    def _check(self, step: int, steps: tuple[str, ...]) -> ParityChecked | FaultSeen:
        """Compare the named steps on both devices, schedule the next check, and report and return the result."""
        if _setup_of(self.model) != self._setup:
            self._functions = {}
        started = time.monotonic()
        fault = reason = None
        try:
            fault = self._find_fault(steps)
        except Exception as error:  # If it matters, the real step will raise it too.
            reason = gist_of(error)
        self._setup = _setup_of(self.model)
        seconds = time.monotonic() - started
        self._schedule.checked(time.monotonic(), self._checker.take_cost())
        result = FaultSeen(replace(fault, step=step)) if fault else ParityChecked(step, seconds, reason)
        self._report(result)
        return result

    def _find_fault(self, steps: tuple[str, ...]) -> Fault | None:
        """Compare each named step on the next sample batch, and return the first fault or None.

        The first training check also times both devices.
        """
        if not tf.config.get_visible_devices("GPU"):
            raise CannotCompare("there is no GPU")
        self._batches = self._batches or sample_batches(self._data, _BATCHES)
        batch = self._batches[self._checks % len(self._batches)]
        self._checks = self._checks + 1
        batch = tf.nest.map_structure(lambda leaf: None if leaf is None else tf.constant(leaf), batch)
        for name in steps:
            is_timed = name == "train" and name not in self._functions
            try:
                engine = self._engine(name, batch)
            except Exception:
                if name != steps[0]:  # A model with its own train_step may have no test_step.
                    continue
                raise
            data = batch[:1] if name == "predict" else batch
            for one in (engine.reference(data), engine) if is_timed else ():
                self._report(DeviceTimed(one.name, "gradients", self._checker.seconds_per_step(one, data)))
            if (fault := self._checker.find_fault(engine, data)) is not None:
                return fault
        return None

    def _engine(self, name: str, batch: tuple[Any, ...]) -> GraphEngine:
        """Trace the model's "train", "test" or "predict" step for this batch, and return its engine."""
        step = getattr(self.model, f"{name}_step")
        xla = uses_xla(self.model) or None
        function = self._functions.get(name) or tf.function(lambda data: step(data), jit_compile=xla)
        # As in `fit`, inputs without targets come bare.
        data = batch[:1] if name == "predict" else batch[0] if len(batch) == 1 else batch
        with gradient_marks.install(), seeds_kept(self.model):
            engine = engine_of(function.get_concrete_function(data))
        self._functions[name] = function
        return engine


def _setup_of(model: keras.Model) -> tuple[Any, ...]:
    """Return what decides a model's graphs: the model, how many of its weights train, and its optimizer.

    Freezing a layer changes the graphs, and compiling again may change the loss and the optimizer.
    """
    return model, len(model.trainable_weights) if model.built else 0, getattr(model, "optimizer", None)


_BATCH_SIZE = 32


def sample_batches(data: Any, count: int) -> list[tuple[Any, ...]]:
    """Return up to `count` batches of the data as tuples of arrays.

    A tuple, a dict or an array is a whole data set; other iterables yield batches.
    """
    if callable(data):
        data = data()
    if isinstance(data, (tuple, dict)) or hasattr(data, "shape"):
        batches = _cut(_as_tuple(data), count)
    elif hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        batches = [data[index] for index in range(min(count, len(data)))]
    else:
        batches = list(itertools.islice(data, count))
    if not batches:
        raise ValueError("there is no batch to check with")
    return [tf.nest.map_structure(_array, _as_tuple(batch)) for batch in batches]


def _as_tuple(batch: Any) -> tuple[Any, ...]:
    """Return a batch as a tuple, wrapping bare inputs."""
    return batch if isinstance(batch, tuple) else (batch,)


def _cut(whole: tuple[Any, ...], count: int) -> list[Any]:
    """Cut up to `count` batches of one size from the start of whole arrays."""
    examples = len(next(leaf for leaf in tf.nest.flatten(whole) if leaf is not None))
    size = min(_BATCH_SIZE, examples)
    # Whole batches only, since another shape would cost another trace.
    parts = [slice(start, start + size) for start in range(0, examples - size + 1, size or 1)[:count] if size]
    return [
        tf.nest.map_structure(lambda a, part=part: None if a is None else a[part], whole) for part in parts
    ]


def _array(leaf: Any) -> np.ndarray | None:
    """Convert one part of a batch to a NumPy array of Keras's float type, and raise TypeError if it is ragged
    or sparse.
    """
    if leaf is None:
        return None
    if isinstance(leaf, (tf.RaggedTensor, tf.SparseTensor)):
        raise TypeError("ragged and sparse inputs cannot be compared")
    array = np.asarray(leaf)
    # As `fit` does.
    return array.astype(keras.backend.floatx()) if array.dtype == np.float64 else array
