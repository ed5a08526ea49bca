"""A fit call that has finished is not made again: its weights, history and random state come back at once."""

from __future__ import annotations

import random
from typing import Any

import keras
import numpy as np

from macml.callbacks import keras_compat
from macml.runner.worker.guard import Guard
from macml.runner.worker.loop.fit import FitCall
from macml.runner.worker.state import checkpoint, training_state
from macml.runner.worker.state.callback_state import CallbackState

_RANDOM = "callbacks/keras_random"


def seal(guard: Guard, model: keras.Model, call: FitCall, step: int) -> None:
    """Write the last checkpoint again, as things stand once the callbacks have had their last word."""
    stored = checkpoint.load_latest(guard.folder, call.index, guard.report)
    if stored is None or stored.record["position"]["step"] != step:
        return
    arrays = training_state.capture(model)
    if (state := keras_compat.global_random_state(create=False)) is not None:
        arrays[_RANDOM] = state.numpy()
    name, keys, *rest = np.random.get_state()
    record = stored.record | {
        "callbacks": CallbackState([*call.callbacks, model.history], everything=True).capture(arrays),
        "finished": {"python": random.getstate(), "numpy": [name, np.asarray(keys).tolist(), *rest]},
    }
    checkpoint.save(checkpoint.Checkpoint(record, arrays), guard.folder, call.index, step)


def replay(model: keras.Model, call: FitCall, stored: checkpoint.Checkpoint) -> Any:
    training_state.create_variables(model, call.train.dataset(0).element_spec)
    training_state.restore(model, stored.arrays)
    history = keras.callbacks.History()
    callbacks = [*call.callbacks, history]
    for callback in callbacks:
        callback.set_model(model)
        callback.set_params({"verbose": call.verbose, "epochs": call.epochs, "steps": call.train.steps})
    CallbackState(callbacks).restore(stored.record["callbacks"], stored.arrays)
    model.history = history
    if _RANDOM in stored.arrays and (state := keras_compat.global_random_state(create=True)) is not None:
        state.assign(stored.arrays[_RANDOM])
    version, words, gauss = stored.record["finished"]["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(tuple(stored.record["finished"]["numpy"]))
    return history
