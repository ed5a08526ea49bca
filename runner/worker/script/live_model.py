"""A compiled model on its way from the caller's process to a worker, and its trained state on the way back.

It travels as a `.keras` file, through `model_transfer.py`. What only a live model has goes beside it: the
plain attributes of the caller's objects, the optimizer's state, and that of every random generator.
"""

from __future__ import annotations

import contextlib
import random
import tempfile
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from macml.callbacks import keras_compat
from macml.runner.codec import keras_file
from macml.runner.errors import BadInput
from macml.runner.worker.script import subclassed
from macml.runner.worker.state import checkpoint, model_transfer, training_state
from macml.runner.worker.state.training_state import Arrays

if keras_compat.ON_TORCH:
    from macml.runner.worker.state.torch_variables import GlobalGenerators
else:
    import tensorflow as tf
    from tensorflow.python.eager import context

_LIBRARIES = ("keras", "tensorflow", "torch", "builtins", "collections", "numpy")
_PLAIN = (bool, int, float, str, bytes, type(None), np.ndarray, np.generic, types.FunctionType)
_WAY_OUT = "Pass fit a function that builds the model."


@dataclass
class Packed:
    """The caller's model with all its state. Calling it builds the model in the worker, as a `build_model` would."""

    model: model_transfer.PackedModel[bytes]
    custom_objects: dict[str, Any]
    without_config: set[type]
    attributes: list[dict[str, Any]]

    arrays: Arrays
    random_state: dict[str, Any] | None

    def __call__(self) -> keras.Model:
        """Rebuild the model with its weights and its optimizer's state, and set the random generators as the
        caller's were.
        """

        def load(archive: bytes) -> keras.Model:
            """Load the model from the bytes of its `.keras` file."""
            with _scratch_file() as path, subclassed.loading(self.without_config):
                path.write_bytes(archive)
                return keras.models.load_model(path, self.custom_objects, safe_mode=False)

        try:
            model = self.model.unpack(load)
            for part, attributes in zip(_parts(model), self.attributes, strict=True):
                if attributes:  # A loss may be only a name.
                    vars(part).update(attributes)
            write_state(model, self.arrays)
        except Exception as error:  # Keras refuses in many ways.
            raise BadInput(f"The model cannot be rebuilt in a worker ({_gist(error)}). {_WAY_OUT}") from None
        if self.random_state is not None:
            set_random_state(self.random_state)
        return model


def pack(model: keras.Model, x: Any, dumps: Callable[[Any], bytes], *, with_random_state: bool) -> Packed:
    """Pack a compiled model with all its state for a worker, or raise BadInput.

    One that is not built yet is built first, on the CPU, as its first batch would have done.
    """
    if getattr(model, "optimizer", None) is None:
        raise BadInput("fit needs a compiled model. Call its compile() first.")
    if not model.built:
        with keras_file.on_the_cpu():
            model(_first_inputs(x))
        keras_file.move_to_default_device(model)

    def save() -> bytes:
        """Return the bytes of the model's `.keras` file."""
        with _scratch_file() as path, subclassed.saving(classes, dumps):
            model.save(path)
            return path.read_bytes()

    state = random_state() if with_random_state else None
    classes = subclassed.classes_without_config(model)
    try:
        packed = model_transfer.pack(model, save)
    except Exception as error:
        raise BadInput(f"The model cannot be sent to a worker ({_gist(error)}). {_WAY_OUT}") from None
    attributes = [_plain_attributes(part) for part in _parts(model)]
    return Packed(packed, custom_objects(model), classes, attributes, read_state(model), state)


def read_state(model: keras.Model) -> Arrays:
    """Return the values of the variables of a model and its optimizer, as named arrays."""
    return training_state.read(_variables(model))


def write_state(model: keras.Model, arrays: Arrays) -> None:
    """Assign named arrays to the variables of a model and its optimizer, building the optimizer first if they
    need that.
    """
    if any(name.startswith("optimizer/") and name not in _variables(model) for name in arrays):
        keras_compat.build_optimizer(model.optimizer, keras_compat.variables_to_train(model))
    # Loading may have built an optimizer that had made no step. Its new variables are as they should be.
    variables = _variables(model)
    missing = variables.keys() - arrays.keys()
    unused = {name for name in missing if name.startswith("optimizer/")}
    if not keras_compat.KERAS_3:
        # There the rate comes last, and is in the config too. Only a worker's dropout has variables, which come last.
        unused = {name for name in variables if unused and name.startswith("optimizer/")}
        unused |= {name for name in missing if variables[name].dtype.is_integer}
    training_state.write({name: one for name, one in variables.items() if name not in unused}, arrays)


def restore_checkpoint(model: keras.Model, path: Path) -> None:
    """Give a model and its optimizer the state in a checkpoint's file, unless that is damaged."""
    if (stored := checkpoint.read(path)) is not None:
        write_state(model, stored.arrays)


def _variables(model: keras.Model) -> dict[str, Any]:
    """Return the variables of a model and its optimizer by name, without the metrics', which each epoch starts afresh."""
    return {
        name: one
        for name, one in training_state.variables_of(model).items()
        if not name.startswith(("metrics/", "random/"))
    }


def random_state() -> dict[str, Any]:
    """Return the state of the global random generators of Python, NumPy, Keras and its back end."""
    eager = None if keras_compat.ON_TORCH else context.context()
    of_keras = keras_compat.global_random_state(create=False)
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "tensorflow": None if eager is None or eager._seed is None else (eager._seed, eager._rng.getstate()),
        "torch": GlobalGenerators().numpy() if keras_compat.ON_TORCH else None,
        "keras": None if of_keras is None else of_keras.numpy(),
    }


def set_random_state(state: dict[str, Any]) -> None:
    """Set the global random generators to what `random_state` returned."""
    if state["keras"] is not None and (of_keras := keras_compat.global_random_state(create=True)) is not None:
        of_keras.assign(state["keras"])
    if state["tensorflow"] is not None:
        seed, drawn = state["tensorflow"]
        if context.context()._seed != seed:
            tf.random.set_seed(seed)
        context.context()._rng.setstate(drawn)
    if state.get("torch") is not None:
        GlobalGenerators().assign(state["torch"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])


@contextlib.contextmanager
def drawing_from(state: dict[str, Any]) -> Iterator[None]:
    """Within the block, let the global random generators draw from `state`. Afterwards the caller's are as they were."""
    before = random_state()
    with contextlib.ExitStack() as held:
        if keras_compat.KERAS_3:  # Keras makes its own generator from Python's, when it first needs it.
            from keras.src.backend.common import global_state

            name = "global_seed_generator"
            held.callback(global_state.set_global_attribute, name, global_state.get_global_attribute(name))
            global_state.set_global_attribute(name, None)
        set_random_state(state)
        try:
            yield
        finally:
            if before["tensorflow"] is None and not keras_compat.ON_TORCH:
                tf.random.set_seed(None)
            set_random_state(before | {"keras": None})


def _first_inputs(x: Any) -> Any:
    """Return the inputs of the first example as tensors, from arrays or from a function that makes a dataset."""
    if callable(x):
        batch = next(iter(x()))
        x = batch[0] if isinstance(batch, tuple) else batch
    if isinstance(x, list) and np.ndim(x[0]) == 0:
        x = np.asarray(x)
    return keras_file.map_arrays(lambda array: keras_file.as_tensor(keras_compat.to_numpy(array[:1])), x)


def _parts(model: keras.Model) -> list[Any]:
    """Return the model's layers, its optimizer and its loss."""
    return [*keras_compat.all_layers(model), model.optimizer, model.loss]


def _is_the_callers(thing: Any) -> bool:
    """Return whether a class or function is the caller's own, and not of Keras, TensorFlow, NumPy or Python."""
    return (getattr(thing, "__module__", None) or "").partition(".")[0] not in _LIBRARIES


def _plain_attributes(part: Any) -> dict[str, Any]:
    """Return the public plain values on one of the caller's layers, optimizers or losses.

    A `get_config` may forget one, and the caller may have changed one since.
    """
    if not (_is_the_callers(type(part)) and hasattr(part, "get_config")):
        return {}
    public = {name: value for name, value in vars(part).items() if not name.startswith("_")}
    return {
        name: value
        for name, value in public.items()
        if (isinstance(value, _PLAIN) or type(value).__name__ == "EagerTensor")
        and not (name.endswith("_function") or hasattr(type(part), name) or name == "built")
    }


def custom_objects(model: keras.Model) -> dict[str, Any]:
    """Return the caller's classes and functions that the model holds, under each name that a config may use."""
    found: dict[str, Any] = {}
    seen = set()
    waiting = list[Any]([model])
    while waiting:
        if id(thing := waiting.pop()) in seen:
            continue
        seen.add(id(thing))
        is_function = isinstance(thing, types.FunctionType)
        if isinstance(thing, dict | list | tuple):
            waiting += thing.values() if isinstance(thing, dict) else thing
        elif is_function or hasattr(type(thing), "get_config"):
            named = thing if is_function else type(thing)
            if _is_the_callers(named):
                found |= dict.fromkeys((named.__name__, keras.saving.get_registered_name(named)), named)
        if type(thing).__module__.startswith("keras") or hasattr(type(thing), "get_config"):
            # Keras shadows methods with wrappers, which would pass for the caller's functions.
            held = getattr(thing, "__dict__", {}).items()
            waiting += (
                value
                for name, value in held
                if name != "history" and not callable(getattr(type(thing), name, None))
            )
    return found


@contextlib.contextmanager
def _scratch_file() -> Iterator[Path]:
    """Yield a temporary path for a `.keras` file, with warnings silenced meanwhile."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield Path(folder, "model.keras")


def _gist(error: Exception) -> str:
    """Return the cause in one of Keras's errors, as one short line."""
    return " ".join(str(error).rpartition("Exception encountered: ")[2].split())[:300].rstrip(".")
