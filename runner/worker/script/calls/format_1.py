"""Resumes a script's checkpoint of format 1, which has the callbacks' state in place of a record of the steps."""

from __future__ import annotations

import math
import random
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from macml.callbacks import keras_compat
from macml.runner.data.batching.foreign import as_batches, is_stream
from macml.runner.data.source import fingerprint
from macml.runner.worker.script.calls import identity
from macml.runner.worker.script.calls.recording import RecordedEntry, Recording
from macml.runner.worker.script.calls.recordings import Recordings
from macml.runner.worker.state import training_state
from macml.runner.worker.state.callback_state import CallbackState, continue_csv_logs
from macml.runner.worker.state.checkpoint import Checkpoint

_RANDOM = "callbacks/keras_random"
_SHAPING = ("epochs", "initial_epoch", "batch_size", "steps_per_epoch", "shuffle", "class_weight")
_INCIDENTAL = ("name", "jit_compile", "use_cudnn", "is_legacy_optimizer", "shared_object_id", "build_config")


def resume(model: keras.Model, recordings: Recordings, given: dict[str, Any], callbacks: list[Any]) -> Any:
    """Return the History of a call that had finished, the callback that continues one that had not, or else None."""
    stored = recordings.next_without_steps()
    if stored is None or not _restores(model, given, stored):
        return None
    if "finished" in stored.record:
        recordings.take_number()
        return _finished_history(model, callbacks, given, stored)
    continuation = Continuation(callbacks, stored)
    given["initial_epoch"] = continuation.first_epoch
    recordings.discard_from(recordings.next_fit + 1)
    return continuation


def _restores(model: keras.Model, given: dict[str, Any], stored: Checkpoint) -> bool:
    """Load the checkpoint into the model and return True, if it is this very call's."""
    try:
        batches, arrays = _data_as_it_was_known(given)
        data = f"{batches.steps} {fingerprint(*arrays)}"
        known = [*_structure(model), [given[name] for name in _SHAPING], data]
        if identity.digest(known) != stored.record["fingerprint"]:
            return False
        training_state.create_variables(model, batches.dataset(0).element_spec)
        training_state.restore(model, stored.arrays)
    except Exception:  # When in doubt, train again.
        return False
    return True


def _structure(model: Any) -> list[Any]:
    """Describe a model's layers, optimizer and loss as format 1 did for its fingerprint."""
    layers = [layer for layer in keras_compat.all_layers(model) if not hasattr(layer, "layers")]
    return [
        type(model).__name__,
        [(type(layer).__name__, _settings(layer)) for layer in layers],
        (type(model.optimizer).__name__, _settings(model.optimizer)),
        tf.nest.map_structure(lambda loss: getattr(loss, "__name__", None) or _settings(loss), model.loss),
    ]


def _settings(thing: Any) -> Any:
    """Return an object's config as plain values, or None if it has none."""
    try:
        return _plain(thing.get_config())
    except Exception:  # Users' classes often have no config, and its absence is no error.
        return thing if isinstance(thing, str) else None


def _plain(value: Any) -> Any:
    """Return a config without the keys that differ between processes, and with other objects by their class."""
    if isinstance(value, dict):
        return [(key, _plain(item)) for key, item in value.items() if key not in _INCIDENTAL]
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int | float | np.generic | None) else type(value).__name__


def _data_as_it_was_known(given: dict[str, Any]) -> tuple[Any, list[Any]]:
    """Return the batches and the arrays by which format 1 knew a call's data. Raises for a stream."""
    x = given["x"]
    steps = given["steps_per_epoch"]
    if isinstance(x, tf.data.Dataset) and (tensors := list(identity.tensors_of(x))) and steps is None:
        return as_batches(x), tensors
    if is_stream(x):
        raise ValueError("a look at a stream would use it up")
    share = given["validation_split"] if given["validation_data"] is None else 0.0

    def training_rows(part: Any) -> Any:
        array = part.to_numpy()[:, None] if type(part).__name__ == "Series" else part
        return None if part is None else array[: math.floor(len(array) * (1.0 - (share or 0.0)))]

    parts = tf.nest.map_structure(training_rows, [x, given["y"], given["sample_weight"]])
    batches: Any = as_batches(*parts, batch_size=given["batch_size"], steps=steps)
    return batches, tf.nest.flatten(batches.columns)


def _finished_history(
    model: keras.Model, callbacks: list[Any], given: dict[str, Any], stored: Checkpoint
) -> Any:
    """Put the callbacks and random generators as a finished call left them, and return its History."""
    history = keras.callbacks.History()
    for callback in (*callbacks, history):
        callback.set_model(model)
        callback.set_params({"verbose": given["verbose"], "epochs": given["epochs"], "steps": None})
    CallbackState([*callbacks, history]).restore(stored.record["callbacks"], stored.arrays)
    model.history = history
    if _RANDOM in stored.arrays and (state := keras_compat.global_random_state(create=True)) is not None:
        state.assign(stored.arrays[_RANDOM])
    version, words, gauss = stored.record["finished"]["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(tuple(stored.record["finished"]["numpy"]))
    return history


class Continuation(keras.callbacks.Callback):
    """Keras's `fit` begins at the checkpoint's epoch, and the steps that were made in that one are skipped."""

    def __init__(self, callbacks: list[Any], stored: Checkpoint) -> None:
        super().__init__()
        self._callbacks = callbacks
        self._stored = stored
        self._at = stored.record["position"]
        self.first_epoch = self._at["epoch"]
        continue_csv_logs(callbacks, self.first_epoch)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Restore the callbacks' state as the checkpoint's epoch begins."""
        if epoch == self.first_epoch:
            # The first was a callback of ours.
            records = self._stored.record["callbacks"][1:]
            CallbackState([*self._callbacks, self.model.history]).restore(records, self._stored.arrays)

    def fill(self, recording: Recording) -> int:
        """Make up entries for the steps already made in that epoch, and return the steps before them."""
        state = {
            name: array for name, array in self._stored.arrays.items() if not name.startswith("callbacks/")
        }
        recording.begin_with([RecordedEntry("train", 1, self._at["logs"])] * self._at["batch"], state)
        return self._at["step"] - self._at["batch"]
