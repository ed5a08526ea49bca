"""A compiled model on its way from the caller's process to a worker, and its trained state on the way back.

It travels as Keras saves it. What that format leaves out goes beside it: the caller's classes and functions, their
plain attributes, and the state of every random generator.
"""

from __future__ import annotations

import base64
import contextlib
import importlib
import pickle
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
import tensorflow as tf
from tensorflow.python.eager import context

from macml.callbacks import keras_compat
from macml.callbacks.patching import patched
from macml.runner.errors import BadInput
from macml.runner.worker.script import subclassed
from macml.runner.worker.state import checkpoint, training_state
from macml.runner.worker.state.training_state import Arrays

_LIBRARIES = ("keras", "tensorflow", "builtins", "collections", "numpy")
_PLAIN = (bool, int, float, str, bytes, type(None), np.ndarray, np.generic, types.FunctionType)
_WAY_OUT = "Pass fit a function that builds the model."


@dataclass
class Packed:
    """Calling it builds the model in the worker, as a `build_model` would."""

    archive: bytes
    custom_objects: dict[str, Any]
    without_config: set[type]
    attributes: list[dict[str, Any]]
    trainable: list[bool]
    arrays: Arrays
    random_state: dict[str, Any] | None

    def __call__(self) -> keras.Model:
        def load_function(code: Any, *_: Any, **__: Any) -> Any:
            return pickle.loads(base64.b64decode(code if isinstance(code, str) else code[0]))

        try:
            with (
                _scratch_file() as path,
                patched(_lambda_codec(), func_load=load_function),
                subclassed.loading(self.without_config),
            ):
                path.write_bytes(self.archive)
                model = keras.models.load_model(path, self.custom_objects, safe_mode=False)
            for part, attributes in zip(_parts(model), self.attributes, strict=True):
                if attributes:  # A loss may be only a name.
                    vars(part).update(attributes)
            for weight, is_trainable in (
                zip(model.weights, self.trainable, strict=True) if keras_compat.KERAS_3 else ()
            ):
                weight.trainable = is_trainable
            write_state(model, self.arrays)
        except Exception as error:  # Keras refuses in many ways.
            raise BadInput(f"The model cannot be rebuilt in a worker ({_gist(error)}). {_WAY_OUT}") from None
        if self.random_state is not None:
            set_random_state(self.random_state)
        return model


def pack(model: keras.Model, x: Any, dumps: Callable[[Any], bytes], *, with_random_state: bool) -> Packed:
    """A model that is not built yet is built first, on the CPU, as its first batch would have done."""
    if getattr(model, "optimizer", None) is None:
        raise BadInput("fit needs a compiled model. Call its compile() first.")
    if not model.built:
        with tf.device("/CPU:0"):
            model(_first_inputs(x))

    def dump_function(function: Any) -> tuple[str, None, None]:
        """Keras would keep its code, and lose the globals that it reads."""
        return base64.b64encode(dumps(function)).decode(), None, None

    state = random_state() if with_random_state else None
    classes = subclassed.classes_without_config(model)
    try:
        with (
            _scratch_file() as path,
            patched(_lambda_codec(), func_dump=dump_function),
            subclassed.saving(classes, dumps),
        ):
            model.save(path)
            archive = path.read_bytes()
    except Exception as error:
        raise BadInput(f"The model cannot be sent to a worker ({_gist(error)}). {_WAY_OUT}") from None
    attributes = [_plain_attributes(part) for part in _parts(model)]
    trainable = [weight.trainable for weight in model.weights]
    return Packed(archive, custom_objects(model), classes, attributes, trainable, read_state(model), state)


def read_state(model: keras.Model) -> Arrays:
    return training_state.read(_variables(model))


def write_state(model: keras.Model, arrays: Arrays) -> None:
    if any(name.startswith("optimizer/") and name not in _variables(model) for name in arrays):
        keras_compat.build_optimizer(model.optimizer, model.trainable_variables)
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
    if (stored := checkpoint.read(path)) is not None:
        write_state(model, stored.arrays)


def _variables(model: keras.Model) -> dict[str, Any]:
    """Each epoch starts its metrics afresh."""
    return {
        name: one
        for name, one in training_state.variables_of(model).items()
        if not name.startswith("metrics/")
    }


def random_state() -> dict[str, Any]:
    eager, of_keras = context.context(), keras_compat.global_random_state(create=False)
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "tensorflow": None if eager._seed is None else (eager._seed, eager._rng.getstate()),
        "keras": None if of_keras is None else of_keras.numpy(),
    }


def set_random_state(state: dict[str, Any]) -> None:
    if state["keras"] is not None and (of_keras := keras_compat.global_random_state(create=True)) is not None:
        of_keras.assign(state["keras"])
    if state["tensorflow"] is not None:
        seed, drawn = state["tensorflow"]
        if context.context()._seed != seed:
            tf.random.set_seed(seed)
        context.context()._rng.setstate(drawn)
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])


@contextlib.contextmanager
def drawing_from(state: dict[str, Any]) -> Iterator[None]:
    """Afterwards the caller's generators are as they were."""
    before = random_state()
    with contextlib.ExitStack() as held:
        if keras_compat.KERAS_3:  # Keras makes its own generator from Python's, when it first needs it.
            attributes = importlib.import_module("keras.src.backend.common.global_state")
            name = "global_seed_generator"
            held.callback(attributes.set_global_attribute, name, attributes.get_global_attribute(name))
            attributes.set_global_attribute(name, None)
        set_random_state(state)
        try:
            yield
        finally:
            if before["tensorflow"] is None:
                tf.random.set_seed(None)
            set_random_state(before | {"keras": None})


def _first_inputs(x: Any) -> Any:
    if callable(x):
        batch = next(iter(x()))
        x = batch[0] if isinstance(batch, tuple) else batch
    if isinstance(x, list) and np.ndim(x[0]) == 0:
        x = np.asarray(x)
    return tf.nest.map_structure(lambda array: tf.convert_to_tensor(np.asarray(array[:1])), x)


def _parts(model: keras.Model) -> list[Any]:
    return [*keras_compat.all_layers(model), model.optimizer, model.loss]


def _is_the_callers(thing: Any) -> bool:
    return (getattr(thing, "__module__", None) or "").partition(".")[0] not in _LIBRARIES


def _plain_attributes(part: Any) -> dict[str, Any]:
    """A `get_config` may forget one, and the caller may have changed one since."""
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
    """The caller's classes and functions that the model holds, under each name that a config may use."""
    found: dict[str, Any] = {}
    seen, waiting = set(), list[Any]([model])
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


def _lambda_codec() -> Any:
    return importlib.import_module(f"keras.src.utils.{'python' if keras_compat.KERAS_3 else 'generic'}_utils")


@contextlib.contextmanager
def _scratch_file() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield Path(folder, "model.keras")


def _gist(error: Exception) -> str:
    return " ".join(str(error).rpartition("Exception encountered: ")[2].split())[:300].rstrip(".")
