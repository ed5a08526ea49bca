"""Finds the user's own code in a Keras object, and the values in Python that such code could change.

Under PyTorch every step runs the user's Python anew. That code may branch, so its ops must always be watched. It may
also keep a count or draw from NumPy, which no checkpoint holds.
"""

from __future__ import annotations

import collections
import functools
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_LIBRARIES = (
    "keras",
    "torch",
    "numpy",
    "builtins",
    "functools",
    "collections",
    "macml",
    "threading",
    "optree",
)
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)
_LEADS_ELSEWHERE = ("history", "_inbound_nodes", "_outbound_nodes", "_tracker", "_eval_epoch_iterator")
# Keras's own code that takes another path from one run to the next.
_BRANCHING = ("Rand", "AugMix", "CutMix", "MixUp", "LossScaleOptimizer", "TorchModuleWrapper")
_BRANCHING_SETTINGS = ("gradient_accumulation_steps", "ema_overwrite_frequency")


def runs_the_same_ops(thing: Any) -> bool:
    """Return whether a layer, a model, a loss or an optimizer is wholly Keras's own, and never branches on values."""
    return not any(_is_the_users(part) or _branches(part) for part in _walk(thing))


def find_users_parts(thing: Any) -> list[Any]:
    """Return the user's own objects and functions that a Keras object holds."""
    return [part for part in _walk(thing) if _is_the_users(part)]


def describe_python_state(parts: list[Any], known_tensors: set[int]) -> list[Any]:
    """Return an account of the values that these objects and functions can reach, which changes when any of them does.

    It covers their attributes, their closures, their modules' globals and the global random generators of Python and
    NumPy. Tensors whose `id` is known are left out, since a checkpoint holds those.
    """
    if not parts:
        return []
    values: list[Any] = []
    for part in parts:
        values += vars(part).values() if hasattr(part, "__dict__") else ()
        values += _read_closure(part)
    for name in sorted({_module_of(part) for part in parts}):
        values += vars(sys.modules[name]).values() if name in sys.modules else ()
    _, words, position, *_ = np.random.get_state()
    described = [_describe_value(value, known_tensors) for value in values]
    return [hash(random.getstate()), hash(np.asarray(words).tobytes()), position, *described]


def _describe_value(value: Any, known_tensors: set[int]) -> Any:
    """Return something comparable that changes with a number, a container, a tensor or a random generator."""
    if isinstance(value, bool | int | float | str | np.generic):
        return repr(value)
    if isinstance(value, torch.Tensor):
        return None if id(value) in known_tensors else (id(value), value.is_inference() or value._version)
    if isinstance(value, np.ndarray):
        return id(value), value.tobytes() if value.nbytes <= 1 << 16 else None
    if isinstance(value, (dict, *_CONTAINERS)):
        few = list(value.values() if isinstance(value, dict) else value) if len(value) <= 16 else []
        return len(value), [repr(one) for one in few if isinstance(one, int | float)]
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)["state"]["key"].tobytes(), value.get_state(legacy=False)[
            "state"
        ]["pos"]
    if isinstance(value, random.Random):
        return hash(value.getstate())
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    if isinstance(value, torch.optim.Optimizer):
        return [
            _describe_value(one, known_tensors) for state in value.state.values() for one in state.values()
        ]
    return None


def _read_closure(part: Any) -> list[Any]:
    """Return the values that a function has captured, or [] for anything else."""
    values = []
    for cell in getattr(part, "__closure__", None) or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # The variable has no value yet.
            continue
    return values


def _walk(thing: Any) -> Iterator[Any]:
    """Yield a Keras object, and every object and function that it holds at any depth."""
    seen = set()
    waiting = [thing]
    while waiting:
        part = waiting.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, dict):
            waiting += part.values()
        elif isinstance(part, _CONTAINERS):
            waiting += part
        elif isinstance(part, functools.partial):
            waiting.append(part.func)
        elif isinstance(part, types.MethodType):
            waiting.append(part.__func__)
        elif not isinstance(part, types.ModuleType | torch.Tensor | type):
            yield part
            if (
                _module_of(part).startswith("keras")
                or isinstance(part, torch.nn.Module)
                or hasattr(part, "get_config")
            ):
                waiting += (
                    value
                    for name, value in getattr(part, "__dict__", {}).items()
                    if name not in _LEADS_ELSEWHERE
                )


def _module_of(part: Any) -> str:
    """Return the name of the module that defines a function, or the class of any other object."""
    return (part if isinstance(part, types.FunctionType) else type(part)).__module__ or ""


def _is_the_users(part: Any) -> bool:
    """Return whether an object or a function can be called or computes in a step, and is of no library that we know."""
    computes = callable(part) or hasattr(type(part), "get_config")
    return computes and _module_of(part).partition(".")[0] not in _LIBRARIES


def _branches(part: Any) -> bool:
    """Return whether one of Keras's own objects runs other ops in some steps than in others."""
    if type(part).__name__.startswith(_BRANCHING):
        return hasattr(part, "variables") or hasattr(
            part, "trainable"
        )  # Not an initializer such as RandomNormal.
    return any(getattr(part, "__dict__", {}).get(name) for name in _BRANCHING_SETTINGS)
