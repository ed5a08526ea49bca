"""The job behind `macml.runner.fit`: fit the caller's model, or the one that the caller's function builds."""

from __future__ import annotations

import io
import pickle
import sys
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from macml.callbacks import keras_compat
from macml.runner.errors import BadInput
from macml.runner.records import file_names
from macml.runner.records.files import replacing
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.script import live_model
from macml.runner.worker.script.calls.calls import Calls
from macml.runner.worker.script.files.watching import watch_files
from macml.runner.worker.state.export import export


def run(arguments: dict[str, Any], guard: Guard) -> None:
    sys.path[:] = dict.fromkeys([*arguments["path"], *sys.path])
    if not guard.settings.debug:  # Otherwise this is the caller's own process.
        watch_files(guard.assignment.job, guard.folder, guard.link)
    calls = Calls(guard)
    calls.install()
    keras_compat.start_afresh(arguments["seed"])
    with (guard.folder / file_names.CALL).open("rb") as file:
        build_model, options = pickle.load(file)
    model = build_model()
    if is_live := isinstance(build_model, live_model.Packed):
        # A callback that holds the caller's model must hold this one.
        options = _Options(io.BytesIO(options), model).load()
    if not isinstance(model, keras.Model) or getattr(model, "optimizer", None) is None:
        raise BadInput("build_model must return a Keras model on which it has called compile().")
    for name in ("x", "validation_data"):
        if callable(options.get(name)):
            options[name] = options[name]()
    history = model.fit(**options)
    random_state = live_model.random_state()
    calls.finish()
    export(guard.folder, guard.report, model, {})
    first = calls.first_batch
    inputs = tf.nest.map_structure(np.asarray, first[0] if isinstance(first, tuple) else first)
    result = {"weights": model.get_weights(), "inputs": inputs, "history": history.history}
    result |= {"epoch": history.epoch, "params": history.params}
    if is_live:
        result |= {"weights": None, "state": live_model.read_state(model), "random_state": random_state}
    with replacing(guard.folder / file_names.RESULT) as scratch:
        scratch.write_bytes(pickle.dumps(result))


class _Options(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, model: keras.Model) -> None:
        super().__init__(file)
        self._model = model

    def persistent_load(self, name: str) -> keras.Model:
        return self._model


def update(model: keras.Model, result: dict[str, Any], *, with_random_state: bool) -> keras.callbacks.History:
    """Give the caller's own model, and the caller's random generators, the state that the worker's ended in."""
    live_model.write_state(model, result["state"])
    if with_random_state:
        is_seeded = live_model.random_state()["tensorflow"] is not None
        live_model.set_random_state(result["random_state"] | ({} if is_seeded else {"tensorflow": None}))
    return _history(model, result)


def rebuild(build_model: Any, result: dict[str, Any]) -> tuple[keras.Model, keras.callbacks.History]:
    """In the caller's process, which must not be brought down, and so on the CPU."""
    with tf.device("/CPU:0"):
        model = build_model()
        if not model.built or len(model.get_weights()) != len(result["weights"]):
            model(tf.nest.map_structure(np.asarray, result["inputs"]))
        model.set_weights(result["weights"])
    return model, _history(model, result)


def _history(model: keras.Model, result: dict[str, Any]) -> keras.callbacks.History:
    history = model.history = keras.callbacks.History()
    history.set_model(model)
    history.history, history.epoch, history.params = result["history"], result["epoch"], result["params"]
    return history
