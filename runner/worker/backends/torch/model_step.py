"""A model's training, evaluation or prediction step under PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import keras

from macml.callbacks import keras_compat
from macml.runner.worker.backends.step_function import TracedStep
from macml.runner.worker.backends.torch.backend import TorchBackend
from macml.runner.worker.backends.torch.reads import TensorReads
from macml.runner.worker.backends.torch.users_code import describe_python_state, find_users_parts
from macml.runner.worker.state import training_state

_LOOKS_AT_FIRST = 8
_LOOKS_EVERY = 50


class TorchStep:
    """Stands in for a model's `train_function`, `test_function` or `predict_function`. See `StepFunction`."""

    is_eager = True
    no_more_data: tuple[type[BaseException], ...] = (StopIteration,)

    def __init__(
        self, backend: TorchBackend, model: keras.Model, name: str, stock: Callable[[Any], Any]
    ) -> None:
        """`name` is "train", "test" or "predict"."""
        self.name = name
        self.stock = stock
        self.latest_batch: Any = None
        self.has_shown_hidden_state = False
        self._backend = backend
        self._model = model
        self._runs = 0

    def __call__(self, source: Any) -> Any:
        """Make one call's steps on the batches that Keras has fetched, and return what its own function would."""
        return self.on_batches(self.draw(source), source)

    def draw(self, source: Any) -> list[Any]:
        """Return the batches of one call, which Keras has fetched already."""
        return list(source)

    def on_batches(self, batches: list[Any], source: Any) -> Any:
        """Make one call's steps, and note whether they change any value in Python that a checkpoint would miss."""
        self.latest_batch = batches[-1] if batches else None
        self._runs += 1
        # The first step may build things. Looking costs as much as a small step, so later ones are only sampled.
        is_due = 1 < self._runs <= _LOOKS_AT_FIRST or self._runs % _LOOKS_EVERY == 0
        looks = is_due and self.name == "train" and not self.has_shown_hidden_state
        before = self._describe_python_state() if looks else None
        result = self._backend.run_step(self._model, self, batches, functools.partial(self.stock, batches))
        if looks and before != self._describe_python_state():
            self.has_shown_hidden_state = True
        return result

    def trace(self, batches: list[Any], source: Any) -> TracedStep:
        """Return that the step counts as exact until a run of it shows otherwise. It has no graph."""
        return TracedStep(is_exact=True)

    def watch_reads(self) -> TensorReads:
        """Start to watch which tensors are read between two steps."""
        return TensorReads(self._note_hidden_state)

    @functools.cached_property
    def _users_parts(self) -> list[Any]:
        """The user's own layers, losses and functions in the model."""
        return find_users_parts(self._model)

    def _describe_python_state(self) -> list[Any]:
        """Return an account of the values in Python that the user's code in the model can reach."""
        variables = training_state.variables_of(self._model).values() if self._users_parts else ()
        known = {id(keras_compat.storage_of(variable)) for variable in variables}
        with keras_compat.unobserved():
            return describe_python_state(self._users_parts, known)

    def _note_hidden_state(self) -> None:
        """Record that the call depends on more than a checkpoint holds."""
        self.has_shown_hidden_state = True
