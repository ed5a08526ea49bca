"""Waits for the script to import its libraries, so that the variables which it sets before that take effect."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from macml.callbacks.patching import patched, wrap
from macml.runner.errors import BadInput
from macml.runner.records.protocol import Activity
from macml.runner.worker.errors import describe
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.remedies import cpu_only
from macml.runner.worker.remedies.tuning.quick_import import lasting_objects
from macml.runner.worker.script.after_import import after_import
from macml.runner.worker.script.files.recorder import Recorder
from macml.runner.worker.script.running import other_backend, stand_in_gpu
from macml.runner.worker.script.running.built_in_names import BuiltInNames

if TYPE_CHECKING:
    from macml.runner.worker.script.calls.calls import Calls
    from macml.runner.worker.script.calls.tensorflow_calls import TensorFlowCalls

present: Libraries | None = None
"""For `macml.runner.steps`."""


class Libraries:
    """Sets the guard up for each library as the script imports it."""

    def __init__(
        self, guard: Guard, seed: int, files: Recorder, names: BuiltInNames, on_stop: Callable[[], None]
    ) -> None:
        self._guard = guard
        self._seed = seed
        self._on_stop = on_stop
        self._process = os.getpid()
        self._files = files
        self._names = names
        self._waiting: list[Callable[[], None]] = []
        self.calls: Calls | None = None
        self.has_other_backend = False
        """Whether Keras computes with a library whose steps are counted, but neither checked nor saved."""
        self.uses_torch = False

    def watch(self) -> None:
        """Seed Python's generator, and wait for the imports of NumPy, Keras and the libraries that compute."""
        global present
        present = self
        # A script that sets no seed still has to split its data the same way after a restart.
        random.seed(self._seed)
        hooks: dict[str, Callable[[Any], object]] = {
            "numpy.random": lambda module: module.seed(self._seed),
            "tensorflow": self._on_tensorflow,
            "torch": self._on_torch,
            "jax": self._on_jax,
            "keras": self._on_keras,
            "tf_keras": self._on_keras,
        }
        after_import(hooks, self._importing)

    @contextlib.contextmanager
    def _importing(self, name: str) -> Iterator[None]:
        """Surround the import of a library."""
        with contextlib.ExitStack() as held:
            if name != "numpy.random" and os.getpid() == self._process:
                if name == "tensorflow":
                    held.enter_context(self._importing_tensorflow())
                # Once a layer may exist it must stay where the garbage collector, and so `blame.live`, can find it.
                if self.calls is None:
                    held.enter_context(lasting_objects())
            yield

    @contextlib.contextmanager
    def _importing_tensorflow(self) -> Iterator[None]:
        """Tell the watchdog of the import, and end the attempt if it fails, which no `except` may swallow."""
        link = self._guard.link
        link.pulse.beat(Activity.IMPORTING)
        try:
            yield
        except Exception as error:
            link.leave(describe(error, importing=True, model=None))
        finally:
            link.pulse.beat(Activity.USER_CODE)

    def _on_torch(self, torch: Any) -> None:
        """Seed PyTorch, and keep it off the GPU if the plan says so."""
        if os.getpid() != self._process:
            return
        torch.manual_seed(self._seed)
        if not self._guard.on_gpu:
            cpu_only.keep_torch_on_cpu(torch)

    def _on_jax(self, jax: Any) -> None:
        """Keep JAX off the GPU if the plan says so."""
        if not self._guard.on_gpu:
            cpu_only.keep_jax_on_cpu(jax)

    def _on_tensorflow(self, tf: Any) -> None:
        """Seed TensorFlow, and guard it. Beside Keras on PyTorch it only prepares data, and gets no GPU."""
        if os.getpid() != self._process:
            return
        from tensorflow.python.framework import random_seed

        from macml.runner.worker.backends.tensorflow.backend import TensorFlowBackend

        if self.uses_torch:
            tf.config.set_visible_devices([], "GPU")
        else:
            backend = TensorFlowBackend(self._guard)
            wrap(os, "_exit", self._exit)
            stand_in_gpu.install(tf, self._guard.plan)
            backend.graphs.hand_others_to(self._first_graph)
            self._waiting.append(wrap(tf.GradientTape, "__init__", self._first(None)))
        counts = {True: itertools.count(1), False: itertools.count(1 << 20)}

        # Not tf.random.set_seed, which would also change what an op draws that has a seed of its own.
        def seeds(stock: Callable[[Any], Any], op_seed: Any) -> Any:
            """Return the seeds of a random op, with the run's own where the script has set none."""
            found = stock(op_seed)
            return (
                (self._seed % (1 << 31), next(counts[tf.executing_eagerly()])) if found[0] is None else found
            )

        wrap(random_seed, "get_seed", seeds)

    def _exit(self, stock: Callable[[int], None], status: int) -> None:
        """Check the GPU's work before `os._exit` ends the process."""
        self._guard.verify()
        stock(status)

    def _on_keras(self, keras: Any) -> None:
        """Guard Keras in the way that its back end allows."""
        if os.getpid() != self._process or self.calls is not None:
            return
        if keras.backend.backend() == "tensorflow":
            self._waiting.append(wrap(keras.layers.Layer, "__init__", self._first(keras)))
        elif keras.backend.backend() == "torch":
            self._guard_torch(keras)
        else:
            self.has_other_backend = True
            other_backend.install(keras, self._guard)
            self._names.install(keras)

    def _guard_torch(self, keras: ModuleType) -> None:
        """Set up the back end for PyTorch and patch Keras's calls."""
        self.uses_torch = True
        while self._waiting:
            self._waiting.pop()()
        if "tensorflow" in sys.modules:
            # It refuses once it has opened its devices. Its back end then goes on checking what it computes there.
            with contextlib.suppress(RuntimeError):
                sys.modules["tensorflow"].config.set_visible_devices([], "GPU")
                self._guard.drop_backend()
        with _known_as_keras(keras):
            from macml.runner.worker.backends.torch.backend import TorchBackend
            from macml.runner.worker.script.calls.torch_calls import TorchCalls

            try:
                TorchBackend(self._guard)
            except BadInput as error:
                self._guard.link.leave(describe(error, importing=False, model=None))
        wrap(os, "_exit", self._exit)
        self.calls = TorchCalls(self._guard, self._on_stop)
        self.calls.install()
        self._names.install(keras)

    def _first(self, keras: ModuleType | None) -> Callable[..., Any]:
        """Return a wrapper for a constructor, which puts the guard in place before the first object is built."""

        def around(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            """Guard this Keras's calls, and then run the constructor."""
            if os.getpid() == self._process and not self.has_other_backend:
                self.guarded_calls(keras)
            return stock(*args, **kwargs)

        return around

    def _first_graph(self, function: Any, inputs: Sequence[Any], run: Callable[[], Any]) -> Any:
        """Run a graph that the script calls before it has built any layer, as a step if it trains variables."""
        if (
            self.has_other_backend
            or self.uses_torch
            or os.getpid() != self._process
            or not any(v.trainable for v in function.variables)
        ):
            return run()
        return cast("TensorFlowCalls", self.guarded_calls()).graph_call(function, inputs, run)

    def steps(self, batches: Iterable[Any], state: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Yield the numbered batches of a `macml.runner.steps` loop that have yet to be trained on."""
        with patched(self._files, in_loop=True):
            yield from self.guarded_calls().steps(batches, state)

    def guarded_calls(self, keras: ModuleType | None = None) -> Calls:
        """Return the guarded calls. Under TensorFlow they are set up now, for the Keras that builds the first layer."""
        if self.calls is not None:
            return self.calls
        keras = keras or sys.modules.get("tf_keras") or importlib.import_module("keras")
        if self.calls is not None:  # That import has found PyTorch.
            return self.calls
        while self._waiting:
            self._waiting.pop()()
        with _known_as_keras(keras):
            from macml.runner.worker.backends.tensorflow.backend import tensorflow_of
            from macml.runner.worker.remedies import micro_batch  # noqa: F401  # It must be bound to this Keras too.
            from macml.runner.worker.script.calls.tensorflow_calls import TensorFlowCalls

            try:
                tensorflow_of(self._guard).configure_keras()
            except BadInput as error:
                self._guard.link.leave(describe(error, importing=False, model=None))
        self.calls = TensorFlowCalls(self._guard, self._on_stop)
        self.calls.install()
        self._names.install(keras)  # Last, so that the guard sees the call as the sweep has changed it.
        return self.calls


@contextlib.contextmanager
def _known_as_keras(package: ModuleType) -> Iterator[None]:
    """Make `import keras` give this package inside the block, and leave Python's generator as it was."""
    before = sys.modules.get("keras")
    drawn = random.getstate()
    sys.modules["keras"] = package
    try:
        yield
    finally:
        random.setstate(drawn)  # An import may draw, and the script would not have made ours.
        if before is None:
            del sys.modules["keras"]
        else:
            sys.modules["keras"] = before
