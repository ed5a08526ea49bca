"""The one way in which we put something of ours in place of an attribute of Keras or TensorFlow."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

_ABSENT = object()
_lasting: dict[Callable[[], None], None] = {}


def shadow(target: Any, **attributes: Any) -> Callable[[], None]:
    """Set attributes on an object, a class or a module, unseen by Keras's tracking, and return the function
    that takes them off.
    """
    before = {name: vars(target).get(name, _ABSENT) for name in attributes}
    _put(target, attributes)

    def undo() -> None:
        """Put back what the shadowed attributes were. Calling it again does nothing."""
        _put(target, before)
        before.clear()
        _lasting.pop(undo, None)

    if isinstance(target, (type, ModuleType)):
        _lasting[undo] = None
    return undo


def take_all_off() -> None:
    """Undo every patch on a class or a module, for a process that goes on to another job."""
    for undo in reversed(list(_lasting)):
        undo()


@contextlib.contextmanager
def patched(target: Any, **attributes: Any) -> Iterator[None]:
    """Shadow these attributes of `target` for the length of a `with` block."""
    undo = shadow(target, **attributes)
    try:
        yield
    finally:
        undo()


def wrap(target: Any, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Replace the function `name` of `target` with one that calls `around(stock, *args, **kwargs)`, and
    return what undoes that.
    """
    stock = getattr(target, name)

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        """Call `around` with the original function and these arguments."""
        return around(stock, *args, **kwargs)

    # AutoGraph then calls it as it is, and rewrites nothing of ours.
    vars(wrapper)["autograph_info__"] = None
    # Keras reads arguments with `getfullargspec`, which heeds a signature but does not look through `__wrapped__`.
    if not hasattr(stock, "__wrapped__"):
        with contextlib.suppress(ValueError):  # Some functions that are written in C have none.
            vars(wrapper)["__signature__"] = inspect.signature(stock)
    return shadow(target, **{name: wrapper})


def _put(target: Any, attributes: dict[str, Any]) -> None:
    """Set attributes directly on a class or in an object's `__dict__`, and delete those that are marked as absent."""
    for name, value in attributes.items():
        if isinstance(target, type):
            if value is _ABSENT:
                delattr(target, name)
            else:
                setattr(target, name, value)
        elif value is _ABSENT:
            del vars(target)[name]
        else:
            vars(target)[name] = value
