"""The job behind `macml.runner.fit`: build a model with the caller's function, and fit it."""

from __future__ import annotations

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
    if not isinstance(model, keras.Model) or getattr(model, "optimizer", None) is None:
        raise BadInput("build_model must return a Keras model on which it has called compile().")
    for name in ("x", "validation_data"):
        if callable(options.get(name)):
            options[name] = options[name]()
    history = model.fit(**options)
    calls.finish()
    export(guard.folder, guard.report, model, {})
    first = calls.first_batch
    inputs = tf.nest.map_structure(np.asarray, first[0] if isinstance(first, tuple) else first)
    result = {"weights": model.get_weights(), "inputs": inputs, "history": history.history}
    result |= {"epoch": history.epoch, "params": history.params}
    with replacing(guard.folder / file_names.RESULT) as scratch:
        scratch.write_bytes(pickle.dumps(result))


def rebuild(build_model: Any, result: dict[str, Any]) -> tuple[keras.Model, keras.callbacks.History]:
    """In the caller's process, which must not be brought down, and so on the CPU."""
    with tf.device("/CPU:0"):
        model = build_model()
        if not model.built or len(model.get_weights()) != len(result["weights"]):
            model(tf.nest.map_structure(np.asarray, result["inputs"]))
        model.set_weights(result["weights"])
    history = model.history = keras.callbacks.History()
    history.set_model(model)
    history.history, history.epoch, history.params = result["history"], result["epoch"], result["params"]
    return model, history
