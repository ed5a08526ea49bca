"""The job behind `macml.runner.fit`: fit the caller's model, or the one that the caller's function builds."""

from __future__ import annotations

import contextlib
import io
import pickle
import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np

from macml.callbacks import keras_compat
from macml.runner.codec import keras_file
from macml.runner.errors import BadInput, RunFailed
from macml.runner.records import file_names
from macml.runner.records.files import replacing
from macml.runner.records.run_folder import our_file
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.script import live_model
from macml.runner.worker.script.calls.calls import Calls
from macml.runner.worker.script.calls.sent_code import digest_of_sent_code
from macml.runner.worker.script.files.watching import watch_script


def run(arguments: dict[str, Any], guard: Guard) -> None:
    """Fit the model under TensorFlow, which the worker has imported."""
    # Not at the top, since a caller whose Keras computes with PyTorch imports this module too.
    from macml.runner.worker.script.calls.tensorflow_calls import TensorFlowCalls

    fit_model(arguments, guard, TensorFlowCalls)


def fit_model(arguments: dict[str, Any], guard: Guard, calls_class: type[Calls]) -> None:
    """Build the model from the pickled call, fit it under the guard, and leave the result for the caller."""
    sys.path[:] = dict.fromkeys([*arguments["path"], *sys.path])
    # With debug=true, this is the caller's own process.
    watched = None if guard.settings.debug else watch_script(guard, arguments)
    calls = calls_class(guard)
    calls.install()
    keras_compat.start_afresh(arguments["seed"])
    with (guard.folder / file_names.CALL).open("rb") as file:
        build_model, options = pickle.load(file)
    built_from = live_model.random_state()
    model = build_model()
    if is_live := isinstance(build_model, live_model.Packed):
        # A callback that holds the caller's model must hold this one.
        options = _Options(io.BytesIO(options), model).load()
    if not isinstance(model, keras.Model) or getattr(model, "optimizer", None) is None:
        raise BadInput("build_model must return a Keras model on which it has called compile().")
    for name in ("x", "validation_data"):
        if callable(options.get(name)):
            options[name] = options[name]()
    if watched is not None:
        classes = [type(layer) for layer in (model, *keras_compat.all_layers(model))]
        sent = [*classes, model.loss, options.get("callbacks"), None if is_live else build_model]
        watched.provenance.code_without_source = digest_of_sent_code(sent)
    history = model.fit(**options)
    random_state = live_model.random_state()
    calls.finish()
    calls.export_trained_model()
    first = calls.first_batch
    inputs = keras_file.map_arrays(keras_compat.to_numpy, first[0] if isinstance(first, tuple) else first)
    result = {"weights": model.get_weights(), "inputs": inputs, "history": history.history}
    result |= {"epoch": history.epoch, "params": history.params}
    if is_live:
        result |= {"weights": None, "state": live_model.read_state(model), "random_state": random_state}
    else:
        # Twice, since a model that draws or keeps state as it answers cannot be known by its answers.
        answers = _answers(model, inputs)
        result |= {
            "built_from": built_from,
            "answers": answers if _agree(answers, _answers(model, inputs)) else None,
        }
        calls.finish()
    with replacing(guard.folder / file_names.RESULT) as scratch:
        scratch.write_bytes(pickle.dumps(result))


class _Options(pickle.Unpickler):
    """Loads the arguments of `fit`, with the worker's model wherever they held the caller's."""

    def __init__(self, file: io.BytesIO, model: keras.Model) -> None:
        super().__init__(file)
        self._model = model

    def persistent_load(self, name: str) -> keras.Model:
        """Return the worker's model for the placeholder of the caller's."""
        return self._model


def update(model: keras.Model, result: dict[str, Any], *, with_random_state: bool) -> keras.callbacks.History:
    """Give the caller's own model, and the caller's random generators, the state that the worker's ended in."""
    live_model.write_state(model, result["state"])
    if with_random_state:
        is_seeded = live_model.random_state()["tensorflow"] is not None
        live_model.set_random_state(result["random_state"] | ({} if is_seeded else {"tensorflow": None}))
    return _history(model, result)


def rebuild(
    build_model: Any, result: dict[str, Any], folder: Path
) -> tuple[keras.Model, keras.callbacks.History]:
    """Build the trained model in the caller's process, on the CPU since that must not crash, with its History.

    A model may hold random constants beside its weights, so it is built from the worker's random state.
    """
    inputs, answers = result["inputs"], result["answers"]
    with keras_file.on_the_cpu():
        with live_model.drawing_from(result["built_from"]):
            model = build_model()
            if not model.built or len(model.get_weights()) != len(result["weights"]):
                model(inputs)
        with contextlib.suppress(ValueError):  # Other shapes, which the answers then show.
            model.set_weights(result["weights"])
        has_its_weights = _agree(model.get_weights(), result["weights"])
        if not has_its_weights or (answers is not None and not _agree(answers, _answers(model, inputs))):
            model = _exported(folder, like=model)
            if model is None or (answers is not None and not _agree(answers, _answers(model, inputs))):
                raise RunFailed(
                    "build_model gives another model here than the one that was trained, as it does if it draws from "
                    "an unseeded generator. Seed that, or pass fit the model itself. The trained weights are in "
                    f"{folder}."
                )
    keras_file.move_to_default_device(model)
    return model, _history(model, result)


def _exported(folder: Path, like: keras.Model) -> keras.Model | None:
    """Load the run's exported model and compile it like another, or return None if Keras cannot."""
    try:
        with keras.saving.custom_object_scope(live_model.custom_objects(like)):
            model = keras.models.load_model(our_file(folder, file_names.MODEL), safe_mode=False)
            model.compile_from_config(like.get_compile_config())
    except Exception:  # Keras refuses in many ways.
        return None
    return model


def _answers(model: keras.Model, inputs: Any) -> list[np.ndarray] | None:
    """Return a model's outputs on the CPU, or None for one that can be trained but not called."""
    with contextlib.suppress(Exception), keras_file.on_the_cpu(model):
        outputs = model(keras_file.map_arrays(keras_file.as_tensor, inputs), training=False)
        return list(map(keras_compat.to_numpy, keras_file.list_arrays(outputs)))
    return None


def _agree(ours: list[np.ndarray] | None, theirs: list[np.ndarray] | None) -> bool:
    """Return whether two lists of arrays are equal up to rounding, since the two processes may use other kernels."""

    def is_close(one: np.ndarray, other: np.ndarray) -> bool:
        """Return whether two arrays have the same shape and, up to rounding, the same values."""
        if one.shape != other.shape or one.dtype.kind in "OSU":
            return np.array_equal(one, other)
        share = 1e-3 if one.dtype.itemsize > 2 else 3e-2
        one, other = one.astype(float), other.astype(float)
        return np.allclose(
            one, other, share, share * np.abs(one[np.isfinite(one)]).max(initial=0), equal_nan=True
        )

    if ours is None or theirs is None or len(ours) != len(theirs):
        return False
    return all(map(is_close, map(np.asarray, ours), map(np.asarray, theirs)))


def _history(model: keras.Model, result: dict[str, Any]) -> keras.callbacks.History:
    """Give the model the History of the worker's fit call, and return it."""
    history = model.history = keras.callbacks.History()
    history.set_model(model)
    history.history, history.epoch, history.params = result["history"], result["epoch"], result["params"]
    return history
