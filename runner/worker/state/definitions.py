"""Pickles the user's classes and functions that a model needs, and nothing else of their project.

`model.keras` names a custom layer but does not hold its code. Importing the user's module in its place would bring
along secrets, data and side effects, and would give each constant the value in the file, not the one that a sweep or
the script had set. So the live objects are pickled by value, with the values that they have now.

cloudpickle follows a function to the globals that it reads. That is narrowed further here: of a module, a class, an
object or a dict of settings, only the entries are kept whose names occur in the code that has been reached. Secrets and
the training data are replaced by blanks. All this may leave out too much, so a model is logged only after a fresh
process has got the trained model's answers from the result.
"""

from __future__ import annotations

import argparse
import contextlib
import dis
import enum
import inspect
import io
import operator
import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np

from macml.runner.records.secrets import HIDDEN
from macml.runner.worker.users_modules import is_users_module, list_users_modules

# Keras calls these only to train or evaluate, and they are where a model is likeliest to name its data.
_FOR_TRAINING = frozenset(
    "fit evaluate compile train_step test_step compute_loss compute_metrics metrics reset_metrics".split()  # noqa: SIM905
)
# These hold a class's defaults, and are needed only by code that makes an object of it.
_FOR_CONSTRUCTION = ("__init__", "__post_init__", "__dataclass_fields__", "__dataclass_params__")
_SETTINGS_OBJECTS = (argparse.Namespace, types.SimpleNamespace)


@dataclass
class PickledDefinitions:
    """The pickle, and what was met on the way to it."""

    content: bytes = b""
    names: set[str] = field(default_factory=set)
    """Every name and string that occurs in the reached code."""
    imports: set[str] = field(default_factory=set)
    """The modules that the reached code imports as it runs."""
    libraries: set[str] = field(default_factory=set)
    """The top-level packages that the pickle refers to by name."""
    sources: list[str] = field(default_factory=list)
    """The source of the reached functions, where it is known."""
    has_blanks: bool = False


def pickle_definitions(
    record: dict[str, Any], names: set[str], is_private: Callable[[Any], bool]
) -> PickledDefinitions:
    """Pickle a record of classes and functions with what they reach, and with `modules` that they import as they run.

    `names` count as used from the start. A value that `is_private` is replaced by a blank of its kind.
    """
    by_value = [module for module in list_users_modules() if sys.modules.get(module.__name__) is module]
    by_value += [sys.modules["macml"]]  # A logged model must load where macml is not installed.
    registered_before = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as held:
        for module in by_value:
            if module.__name__ not in registered_before:
                cloudpickle.register_pickle_by_value(module)
                held.callback(cloudpickle.unregister_pickle_by_value, module)
        known = PickledDefinitions(names=set(names))
        # Each round may reach more code, whose names call for more entries.
        while True:
            found = PickledDefinitions(names=set(known.names), imports=set(known.imports))
            file = io.BytesIO()
            _NarrowPickler(file, known.names, found, is_private).dump(
                record | {"modules": _imported_modules(known)}
            )
            if (found.names, found.imports) == (known.names, known.imports):
                found.content = file.getvalue()
                found.libraries |= {name.partition(".")[0] for name in found.imports}
                found.libraries -= {module.__name__ for module in by_value} | {"", *sys.stdlib_module_names}
                return found
            known = found


def _imported_modules(known: PickledDefinitions) -> dict[str, types.ModuleType]:
    """Return the user's modules that reached functions import in their bodies, by their full names."""
    if not known.imports:
        return {}
    parts = {part for name in known.imports for part in name.split(".")}
    modules = {module.__name__: module for module in list_users_modules()}
    # In `from package import helpers`, the module is among the code's names and not among its imports.
    chosen = {
        name for name in modules if name.rpartition(".")[2] in (known.names if "." in name else parts) | parts
    }
    return {
        name: module
        for name, module in modules.items()
        if any(f"{one}.".startswith(f"{name}.") for one in chosen)
    }


class _NarrowPickler(cloudpickle.Pickler):
    """Pickles the user's code by value, keeping only the entries that have one of the given names."""

    def __init__(
        self, file: io.BytesIO, names: set[str], found: PickledDefinitions, is_private: Callable[[Any], bool]
    ) -> None:
        super().__init__(file)
        self._names = names
        self._found = found
        self._is_private = is_private

    def reducer_override(self, value: Any) -> Any:
        """Return how to rebuild a value, or NotImplemented where cloudpickle's own way is right."""
        kind = type(value)
        if kind is types.CodeType:
            self._note_code(value)
        elif issubclass(kind, types.ModuleType):
            return self._reduce_module(value)
        elif issubclass(kind, type):
            return self._reduce_class(value)
        elif kind is types.FunctionType:
            return self._reduce_function(value)
        elif kind.__module__.startswith("tensorflow.") and hasattr(value, "python_function"):
            return operator.getitem, ([value.python_function], 0)  # The logged model computes eagerly.
        elif hasattr(kind, "shape") and self._is_private(value):
            self._found.has_blanks = True
            return np.broadcast_to, (np.float32(0), tuple(value.shape))
        elif _is_a_plain_object(value):
            return kind.__new__, (kind,), self._keep_named(vars(value))
        return NotImplemented

    def _note_code(self, code: types.CodeType) -> None:
        """Record the names, the strings and the imports of a piece of reached code."""
        self._found.names.update(code.co_names, code.co_freevars)
        constants = [item for one in code.co_consts for item in (one if isinstance(one, tuple) else [one])]
        self._found.names.update(one for one in constants if isinstance(one, str))
        self._found.imports.update(
            one.argval for one in dis.get_instructions(code) if one.opname == "IMPORT_NAME"
        )

    def _reduce_module(self, module: types.ModuleType) -> Any:
        """Refer to a library by its name, and rebuild a module of the user's with only its named entries."""
        if is_users_module(module) or module.__name__.partition(".")[0] == "macml":
            attributes = {name: value for name, value in vars(module).items() if not name.startswith("__")}
            return types.ModuleType, (module.__name__,), self._keep_named(attributes)
        self._found.libraries.add(module.__name__.partition(".")[0])
        return NotImplemented

    def _reduce_class(self, cls: type) -> Any:
        """Rebuild a class of the user's with the attributes that reached code names, or that its library may call."""
        reduced = super().reducer_override(cls)
        if reduced is NotImplemented or len(reduced) == 2:
            self._found.libraries.add(cls.__module__.partition(".")[0])
            return reduced
        make, arguments, (attributes, slots), *rest = reduced
        library_bases = [
            base for base in cls.__mro__[1:-1] if not is_users_module(sys.modules.get(base.__module__))
        ]
        may_be_made = bool(library_bases) or cls.__name__ in self._names or bool(cls.__subclasses__())

        def is_needed(name: str) -> bool:
            """Return whether the class's attribute of this name must be carried for the model to load and predict."""
            if name in _FOR_CONSTRUCTION:
                return may_be_made
            if name.startswith("__") or name in self._names or issubclass(cls, enum.Enum):
                return True
            return name not in _FOR_TRAINING and any(hasattr(base, name) for base in library_bases)

        kept = {name: self._narrow(value) for name, value in attributes.items() if is_needed(name)}
        # With cloudpickle's id for the class, loading would change the original in a process that has it.
        without_id = (*arguments[:-2], None, arguments[-1])
        return make, without_id, (kept, slots), *rest

    def _reduce_function(self, function: types.FunctionType) -> Any:
        """Rebuild a function of the user's, with its globals, defaults and closure narrowed."""
        reduced = super().reducer_override(function)
        if reduced is NotImplemented:
            self._found.libraries.add(function.__module__.partition(".")[0])
            return reduced
        with contextlib.suppress(OSError, TypeError, SyntaxError):
            self._found.sources.append(inspect.getsource(function))
        slots = reduced[2][1]
        slots["__annotations__"] = {}
        slots["__globals__"] = {name: self._narrow(value) for name, value in slots["__globals__"].items()}
        slots["__defaults__"] = slots["__defaults__"] and tuple(map(self._narrow, slots["__defaults__"]))
        slots["__closure__"] = slots["__closure__"] and tuple(map(self._narrow_cell, slots["__closure__"]))
        return reduced

    def _narrow_cell(self, cell: types.CellType) -> types.CellType:
        """Return a closure's cell, or a new one if its value has had to be narrowed."""
        with contextlib.suppress(ValueError):  # It has no value yet.
            if (narrowed := self._narrow(cell.cell_contents)) is not cell.cell_contents:
                return types.CellType(narrowed)
        return cell

    def _keep_named(self, entries: Mapping[str, Any]) -> dict[str, Any]:
        """Return the entries whose names the reached code has, each of them narrowed."""
        return {name: self._narrow(value) for name, value in entries.items() if name in self._names}

    def _narrow(self, value: Any) -> Any:
        """Blank a private string or list, and cut a dict of settings down to the keys that the reached code has."""
        kind = type(value)
        if kind in (str, list, tuple) and self._is_private(value):
            self._found.has_blanks = True
            return HIDDEN if kind is str else kind([None] * len(value))
        if kind is not dict:
            return value
        if any(isinstance(key, str) and key in self._names for key in value):
            return self._keep_named(value)
        return {key: self._narrow(item) for key, item in value.items()}


def _is_a_plain_object(value: Any) -> bool:
    """Return whether a value is a namespace, or an object of the user's that is nothing more than its attributes."""
    kind = type(value)
    if kind in _SETTINGS_OBJECTS:
        return True
    own_classes = kind.__mro__[:-1]
    return (
        hasattr(value, "__dict__")
        and all(is_users_module(sys.modules.get(cls.__module__)) for cls in own_classes)
        and not any(
            name in vars(cls) for cls in own_classes for name in ("__getstate__", "__reduce__", "__getattr__")
        )
    )
