"""A copy of a model on the CPU.

It copies the objects themselves, not their configs. So it needs no `get_config` and no registry,
runs no constructor or initializer, and takes nothing from the random state or the name counters.
"""

from __future__ import annotations

import collections
import enum
import functools
import sys
import threading
import types
import weakref
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks.keras_compat import (
    all_layers,
    avoid_cudnn,
    model_state,
    plain_variable,
    retrack,
    tf_variable,
    wrapped_like,
)

CPU = "/CPU:0"
_COMPILED = ("train_function", "test_function", "predict_function", "train_tf_function")
_LEFT_BEHIND = ("_obj_reference_counts_dict", "history")


class CannotCopy(Exception):
    """Raised when a model cannot be copied. The message says why."""


def cpu_twin(model: keras.Model) -> keras.Model:
    """Return a copy of a model on the CPU, compiled if the model is, with the same weights and its own optimizer.

    Call it under `tf.device("/CPU:0")`. Unscoped, its ops would run on the GPU.
    """
    if not model.built:
        raise CannotCopy("the model is not built yet")
    copier = _Copier()
    try:
        with tf.init_scope(), tf.device(CPU):
            twin = copier.whole(model)
        for layer in all_layers(twin):
            avoid_cudnn(layer)
        shared = [v for v in model_state(twin) if id(plain_variable(tf_variable(v))) not in copier.originals]
    except Exception as error:
        raise CannotCopy(f"copying the model failed with {type(error).__name__}: {error}") from error
    if shared:
        raise CannotCopy(f"the variable {shared[0].name} is held where it cannot be replaced")
    return twin


class _Copier:
    """Copies variables, and whatever may lead to one. Everything else is shared."""

    def __init__(self) -> None:
        """Start with nothing copied."""
        self.copies: dict[int, Any] = {}
        self.originals: dict[int, tf.Variable] = {}
        self._seen: list[Any] = []  # Kept alive, so that no id is used twice.
        self._unfilled: list[tuple[Any, Any]] = []

    def whole(self, root: Any) -> Any:
        """Copy an object and everything under it that may hold a variable, and return the finished copy."""
        twin = self.copy(root)
        # Objects are filled from a growing list, since recursion would be as deep as the network.
        for original, shell in self._unfilled:
            attributes = _attributes(shell)
            for name, value in list(_attributes(original).items()):
                if name not in _LEFT_BEHIND or not isinstance(original, keras.layers.Layer):
                    attributes[name] = None if name in _COMPILED else self.copy(value)
        for _, shell in self._unfilled:
            retrack(shell)
        return twin

    def copy(self, value: Any) -> Any:
        """Return the one copy of a value, making it the first time.

        An object's attributes are filled in later, by `whole`.
        """
        if id(value) not in self.copies:
            self._seen.append(value)
            self.copies[id(value)] = self._made_from(value)
        return self.copies[id(value)]

    def _made_from(self, value: Any) -> Any:
        """Copy a value in the way that suits its type, or return it as it is if it can hold no variable."""
        # Not isinstance: TensorFlow's tracking proxies claim the class of what they wrap.
        kind: Any = type(value)
        if kind.__name__ in ("_DictWrapper", "_TupleWrapper"):
            return kind(self.copy(value.__wrapped__))
        if issubclass(kind, tf.Variable):
            return self._variable(value)
        if issubclass(kind, (list, set, dict)):
            return self._container(value)
        if issubclass(kind, tuple):
            return tuple.__new__(kind, map(self.copy, value)) if _is_plain_tuple(kind) else value
        if kind is weakref.WeakKeyDictionary:
            return kind({self.copy(key): item for key, item in value.items()})
        if kind is threading.local:
            return kind()
        if _may_hold_state(kind):
            shell = types.SimpleNamespace() if kind is types.SimpleNamespace else object.__new__(kind)
            return self._shell(value, shell)
        return self._callable(value)

    def _shell(self, original: Any, shell: Any) -> Any:
        """Register an empty object as the copy of `original`, queue its attributes to be filled, and return it."""
        self.copies[id(original)] = shell
        if type(original).__dictoffset__:
            self._unfilled.append((original, shell))
        return shell

    def _variable(self, variable: tf.Variable) -> tf.Variable:
        """Return a new variable with the same value, name and id, in the same casting wrapper if it has one."""
        plain = plain_variable(variable)
        if plain is not variable:
            return wrapped_like(variable, self.copy(plain))
        name = variable.name.partition(":")[0]
        twin = tf.Variable(variable.numpy(), variable.trainable, name=name, constraint=variable.constraint)
        twin._unique_id = variable._unique_id  # Optimizers find a variable's moments by it.
        self.originals[id(twin)] = variable
        return twin

    def _container(self, value: Any) -> Any:
        """Copy a list, a set or a dict of any subclass, with each item copied."""
        # Through the base class, since Keras's subclasses track whatever is added to them.
        kind = type(value)
        bases = (collections.OrderedDict, collections.defaultdict, dict, list, set)
        base: Any = next(base for base in bases if issubclass(kind, base))
        twin = self._shell(value, base.__new__(kind))
        if base is collections.defaultdict:
            twin.default_factory = value.default_factory
        if issubclass(base, dict):
            for key, item in list(base.items(value)):
                base.__setitem__(twin, self.copy(key), self.copy(item))
        else:
            base.__init__(twin, [self.copy(item) for item in base.__iter__(value)])
        return twin

    def _callable(self, value: Any) -> Any:
        """Copy a bound method, a partial, a closure or a `tf.function`, so that it refers to the copies.

        Anything else is returned as it is.
        """
        kind = type(value)
        if kind is types.MethodType:
            return kind(self.copy(value.__func__), self.copy(value.__self__))
        if kind is functools.partial:
            return kind(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        if kind is types.FunctionType and (value.__closure__ or value.__defaults__) and not _is_global(value):
            return self._function(value)
        if issubclass(kind, tf.types.experimental.GenericFunction):
            return tf.function(self.copy(value.python_function), input_signature=value.input_signature)
        return value

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        """Copy a Python function, with copies of its closure and its defaults."""
        cells = tuple(types.CellType() for _ in function.__closure__ or ())
        twin = types.FunctionType(function.__code__, function.__globals__, closure=cells)
        self.copies[id(function)] = twin
        for name in (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__"):
            setattr(twin, name, getattr(function, name))
        twin.__dict__.update(function.__dict__)
        twin.__defaults__ = self.copy(function.__defaults__)
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            try:
                contents = original.cell_contents
            except ValueError:  # Not assigned yet.
                continue
            cell.cell_contents = self.copy(contents)
        return twin


def _attributes(value: Any) -> dict[str, Any]:
    """Return an object's own `__dict__`, past any proxy."""
    return object.__getattribute__(value, "__dict__")


def _is_global(function: types.FunctionType) -> bool:
    """Return whether a function is defined at the top of its module.

    Such a function belongs to no model, and layers compare activations by identity.
    """
    return getattr(sys.modules.get(function.__module__), function.__name__, None) is function


def _is_plain_tuple(kind: type) -> bool:
    """Return whether a type is `tuple` itself or a named tuple."""
    return kind is tuple or hasattr(kind, "_fields")


@functools.cache
def _may_hold_state(kind: Any) -> bool:
    """Return whether objects of this class may lead to a variable, and so must be copied."""
    # A functional model finds its symbolic tensors by id, so the copy shares them.
    if any(base.__name__ == "KerasTensor" for base in kind.__mro__) or not kind.__dictoffset__:
        return False
    if issubclass(kind, (type, enum.Enum, types.ModuleType, keras.callbacks.Callback)):
        return False
    of_keras = any(str(base.__module__).startswith("keras.") for base in kind.__mro__)
    return of_keras or issubclass(kind, (tf.Module, tf.random.Generator, types.SimpleNamespace))
