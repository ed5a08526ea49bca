"""Waits for the script to import its libraries, so that the variables which it sets before that take effect."""

from __future__ import annotations

import contextlib
import gc
import importlib
import itertools
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from macml.callbacks.patching import patched, wrap
from macml.runner.errors import BadInput
from macml.runner.records.protocol import Activity
from macml.runner.worker.errors import describe
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.script.after_import import after_import
from macml.runner.worker.script.files.recorder import Recorder
from macml.runner.worker.script.running import other_backend, stand_in_gpu
from macml.runner.worker.script.running.built_in_names import BuiltInNames

if TYPE_CHECKING:
    from macml.runner.worker.script.calls.calls import Calls

present: Libraries | None = None
"""For `macml.runner.steps`."""


class Libraries:
    def __init__(
        self, guard: Guard, seed: int, files: Recorder, names: BuiltInNames, on_stop: Callable[[], None]
    ) -> None:
        self._guard, self._seed, self._on_stop, self._process = guard, seed, on_stop, os.getpid()
        self._files, self._names = files, names
        self._waiting: list[Callable[[], None]] = []
        self.calls: Calls | None = None
        self.has_other_backend = False

    def watch(self) -> None:
        global present
        present = self
        # A script that sets no seed still has to split its data the same way after a restart.
        random.seed(self._seed)
        hooks: dict[str, Callable[[Any], object]] = {
            "numpy.random": lambda module: module.seed(self._seed),
            "tensorflow": self._on_tensorflow,
            "keras": self._on_keras,
            "tf_keras": self._on_keras,
        }
        after_import(hooks, self._importing)

    @contextlib.contextmanager
    def _importing(self, name: str) -> Iterator[None]:
        """A plugin that cannot load is a fault, which the script's `except` must not swallow."""
        if name != "tensorflow" or os.getpid() != self._process:
            yield
            return
        link = self._guard.link
        link.pulse.beat(Activity.IMPORTING)
        # Nothing that the import makes is garbage, yet each collection would walk all of it.
        collects = gc.isenabled()
        gc.disable()
        try:
            yield
        except Exception as error:
            link.leave(describe(error, importing=True, model=None))
        finally:
            gc.freeze()
            if collects:
                gc.enable()
            link.pulse.beat(Activity.USER_CODE)

    def _on_tensorflow(self, tf: Any) -> None:
        if os.getpid() != self._process:
            return
        from tensorflow.python.framework import random_seed

        from macml.runner.worker.backends.tensorflow.backend import TensorFlowBackend

        backend = TensorFlowBackend(self._guard)
        wrap(os, "_exit", self._exit)
        stand_in_gpu.install(tf, self._guard.plan)
        backend.graphs.hand_others_to(self._first_graph)
        self._waiting.append(wrap(tf.GradientTape, "__init__", self._first(None)))
        counts = {True: itertools.count(1), False: itertools.count(1 << 20)}

        # Not tf.random.set_seed, which would also change what an op draws that has a seed of its own.
        def seeds(stock: Callable[[Any], Any], op_seed: Any) -> Any:
            found = stock(op_seed)
            return (
                (self._seed % (1 << 31), next(counts[tf.executing_eagerly()])) if found[0] is None else found
            )

        wrap(random_seed, "get_seed", seeds)

    def _exit(self, stock: Callable[[int], None], status: int) -> None:
        self._guard.verify()
        stock(status)

    def _on_keras(self, keras: Any) -> None:
        if os.getpid() != self._process or self.calls is not None:
            return
        if keras.backend.backend() == "tensorflow":
            self._waiting.append(wrap(keras.layers.Layer, "__init__", self._first(keras)))
        else:
            self.has_other_backend = True
            other_backend.install(keras, self._guard)
            self._names.install(keras)

    def _first(self, keras: ModuleType | None) -> Callable[..., Any]:
        def around(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if os.getpid() == self._process and not self.has_other_backend:
                self.guarded_calls(keras)
            return stock(*args, **kwargs)

        return around

    def _first_graph(self, function: Any, inputs: Sequence[Any], run: Callable[[], Any]) -> Any:
        if (
            self.has_other_backend
            or os.getpid() != self._process
            or not any(v.trainable for v in function.variables)
        ):
            return run()
        return self.guarded_calls().graph_call(function, inputs, run)

    def steps(self, batches: Iterable[Any], state: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """`macml.runner.steps`."""
        with patched(self._files, in_loop=True):
            yield from self.guarded_calls().steps(batches, state)

    def guarded_calls(self, keras: ModuleType | None = None) -> Calls:
        """Our own code is bound to the Keras whose layer the script builds first."""
        if self.calls is not None:
            return self.calls
        keras = keras or sys.modules.get("tf_keras") or importlib.import_module("keras")
        while self._waiting:
            self._waiting.pop()()
        with _known_as_keras(keras):
            from macml.runner.worker.backends.tensorflow.backend import tensorflow_of
            from macml.runner.worker.script.calls.calls import Calls

            for name in ("state.export", "remedies.micro_batch"):  # These are first needed later.
                importlib.import_module(f"macml.runner.worker.{name}")
            try:
                tensorflow_of(self._guard).configure_keras()
            except BadInput as error:
                self._guard.link.leave(describe(error, importing=False, model=None))
        self.calls = Calls(self._guard, self._on_stop)
        self.calls.install()
        self._names.install(keras)  # Last, so that the guard sees the call as the sweep has changed it.
        return self.calls


@contextlib.contextmanager
def _known_as_keras(package: ModuleType) -> Iterator[None]:
    before, drawn = sys.modules.get("keras"), random.getstate()
    sys.modules["keras"] = package
    try:
        yield
    finally:
        random.setstate(drawn)  # An import may draw, and the script would not have made ours.
        if before is None:
            del sys.modules["keras"]
        else:
            sys.modules["keras"] = before
