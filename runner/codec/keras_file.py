"""Loads a saved model with the user's own layers and functions, and computes its answers on the CPU.

A script may train with Keras or with `tf_keras`, so the functions for such models take the library as an argument.
Keras may compute with TensorFlow or with PyTorch, and only the one in use is imported.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import pickle
import platform
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any
from unittest import mock

import numpy as np

from .messages import BadInput

DEFINITIONS_FORMAT = 1


def load(file: str | os.PathLike[str], modules: Iterable[ModuleType], *, safe_mode: bool) -> Any:
    """Load a saved Keras model uncompiled, with the classes and functions of `modules` as its custom objects."""
    import keras

    own = {
        name: value
        for module in modules
        for name, value in vars(module).items()
        if (inspect.isclass(value) or inspect.isfunction(value))
        and (value.__module__ or "").partition(".")[0] != "keras"
    }
    return keras.models.load_model(file, custom_objects=own, compile=False, safe_mode=safe_mode)


def describe_definitions(keras: Any, things: list[Any]) -> dict[str, Any]:
    """Return the record of a model's own classes and functions that `load_with_definitions` reads from a pickle."""
    objects = {thing.__name__: thing for thing in things}
    objects |= {keras.saving.get_registered_name(thing): thing for thing in things}
    return {
        "format": DEFINITIONS_FORMAT,
        "keras": keras.__name__,
        "policy": keras.mixed_precision.global_policy().name,
        "objects": objects,
        "lambdas": {_identify_code(thing): thing for thing in things if inspect.isfunction(thing)},
    }


def load_with_definitions(
    model_file: str | os.PathLike[str], definitions_file: str | os.PathLike[str]
) -> Any:
    """Load a run's model uncompiled, with the user's code that was stored beside it. That code is run."""
    record = pickle.loads(Path(definitions_file).read_bytes())
    if record["format"] > DEFINITIONS_FORMAT:
        raise BadInput(
            f"{definitions_file} has format {record['format']}, from a later macml-train. Upgrade it."
        )
    keras = importlib.import_module(record["keras"])
    for name, module in record["modules"].items():
        sys.modules.setdefault(name, module)
    policy_before = keras.mixed_precision.global_policy()
    # Layers that a layer makes in its own constructor take the global policy.
    keras.mixed_precision.set_global_policy(record["policy"])
    try:
        with _giving_lambdas_their_globals(keras, record["lambdas"]):
            return keras.models.load_model(model_file, record["objects"], compile=False, safe_mode=False)
    finally:
        keras.mixed_precision.set_global_policy(policy_before)


def load_logged(folder: Path, code: dict[str, Any]) -> Any:
    """Load the model in a logged model's data folder on the CPU. `code` is the content of its `code.json`."""
    # The first import of Keras chooses its back end, and this model's may be the only one that is installed.
    with mock.patch.dict(os.environ, {"KERAS_BACKEND": code.get("backend", "tensorflow")}):
        keras = importlib.import_module(code["keras"])
    with on_the_cpu():
        if "python" not in code:
            return keras.models.load_model(folder / "model.keras", compile=False, safe_mode=False)
        if tuple(code["python"].split(".")[:2]) != platform.python_version_tuple()[:2]:
            raise BadInput(
                f"This model carries code for Python {code['python']}. Load it under that version."
            )
        return load_with_definitions(folder / "model.keras", folder / "definitions.pickle")


def answer_on_the_cpu(model: Any, batches: Iterable[Any]) -> list[Any]:
    """Return the model's outputs for each batch of inputs, as arrays.

    It computes eagerly, since a device's plugin may rewrite any graph, and only a global setting stops that.
    """
    # The fused recurrent kernel exists only for the GPU, and would be sent there whatever the scope.
    for layer in model._flatten_layers():
        for switch in ("use_cudnn", "_could_use_gpu_kernel"):
            if getattr(layer, switch, False):
                setattr(layer, switch, False)
    with on_the_cpu(model):
        return [map_arrays(as_array, model.predict_step((map_arrays(as_tensor, x),))) for x in batches]


@contextlib.contextmanager
def on_the_cpu(model: Any = None) -> Iterator[None]:
    """Compute on the CPU inside the block, without gradients. PyTorch needs the `model`, to move its weights there."""
    keras = _keras_on_torch()
    if keras is None:
        with importlib.import_module("tensorflow").device("/CPU:0"):
            yield
        return
    tensors = _list_tensors(model) if model is not None else []
    devices = [tensor.device for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.data = tensor.data.cpu()
        with keras.device("cpu"), sys.modules["torch"].no_grad():
            yield
    finally:
        for tensor, device in zip(tensors, devices, strict=True):
            tensor.data = tensor.data.to(device)


def move_to_default_device(model: Any) -> None:
    """Move a model that was built on the CPU to where Keras on PyTorch computes. TensorFlow needs no such move."""
    if (keras := _keras_on_torch()) is not None:
        for tensor in _list_tensors(model):
            tensor.data = tensor.data.to(keras.src.backend.torch.random.get_device())


def answer_with_fixed_draws(keras: Any, model: Any, inputs: Any) -> list[np.ndarray]:
    """Return answers that any copy of the model gives too, even if it draws random numbers or keeps a state.

    This seeds the global random generators. The model's own variables are left as they were.
    """
    trainable = set(map(id, model.trainable_variables))
    others = [one for one in model.variables if id(one) not in trainable and hasattr(one, "assign")]
    before = [one.numpy() for one in others]
    keras.utils.set_random_seed(0)
    try:
        for variable in others:
            if "seed_generator" in variable.name:
                variable.assign(np.zeros_like(variable.numpy()))
        for layer in model._flatten_layers(include_self=False):
            if getattr(layer, "stateful", False) and hasattr(layer, "reset_states"):
                layer.reset_states()
        return list_arrays(answer_on_the_cpu(model, [inputs]))
    finally:
        for variable, value in zip(others, before, strict=True):
            variable.assign(value)


def map_arrays(function: Callable[..., Any], *nests: Any) -> Any:
    """Return a nest of dicts, lists and tuples whose leaves are the function's results for those of these nests."""
    return _nest_module().map_structure(
        lambda *leaves: None if leaves[0] is None else function(*leaves), *nests
    )


def list_arrays(nest: Any) -> list[Any]:
    """Return the leaves of a nest of dicts, lists and tuples, without those that are None."""
    return [leaf for leaf in _nest_module().flatten(nest) if leaf is not None]


def lambda_codec(keras: Any) -> Any:
    """Return the module in which this Keras turns a lambda's code into text and back."""
    name = "generic_utils" if keras.__version__.startswith("2.") else "python_utils"
    return importlib.import_module(f"{keras.__name__}.src.utils.{name}")


def as_tensor(array: Any) -> Any:
    """Return an array as a tensor, with float64 narrowed to float32, as Keras does with the data that it is given."""
    if getattr(array, "dtype", None) == np.float64:
        array = array.astype(np.float32)
    keras = _keras_on_torch()
    return (keras.ops if keras else importlib.import_module("tensorflow")).convert_to_tensor(array)


def as_array(tensor: Any) -> np.ndarray:
    """Return a tensor of either back end as a NumPy array."""
    keras = _keras_on_torch()
    return keras.ops.convert_to_numpy(tensor) if keras else np.asarray(tensor)


def _keras_on_torch() -> Any:
    """Return Keras if it has been imported and computes with PyTorch, or else None."""
    keras = sys.modules.get("keras")
    return keras if keras is not None and keras.backend.backend() == "torch" else None


def _nest_module() -> Any:
    """Return the module whose `flatten` and `map_structure` walk nests under the back end in use."""
    keras = _keras_on_torch()
    return keras.tree if keras else importlib.import_module("tensorflow").nest


def _list_tensors(model: Any) -> list[Any]:
    """Return the tensors behind the variables of a model on PyTorch, and its modules' buffers."""
    return [*(variable.value for variable in model.variables), *model.buffers()]


def _identify_code(function: Any) -> str:
    """Return what tells a function's code from the others of a model, before and after Keras has saved it."""
    code = function.__code__
    return repr((code.co_name, code.co_firstlineno, code.co_code, code.co_names))


@contextlib.contextmanager
def _giving_lambdas_their_globals(keras: Any, lambdas: dict[str, FunctionType]) -> Iterator[None]:
    """Make Keras load each lambda with the globals of the given one. It saves the code, and loses those."""
    codec = lambda_codec(keras)
    load_code = codec.func_load

    def load_with_globals(*args: Any, **kwargs: Any) -> Any:
        """Load a lambda's code as Keras does, and give it the globals of the carried lambda that has the same code."""
        bare = load_code(*args, **kwargs)
        if (carried := lambdas.get(_identify_code(bare))) is None:
            return bare
        return FunctionType(bare.__code__, carried.__globals__, None, bare.__defaults__, bare.__closure__)

    with mock.patch.object(codec, "func_load", load_with_globals):
        yield
