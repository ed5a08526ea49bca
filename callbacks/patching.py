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
    """Set them on an object, a class or a module, unseen by Keras's tracking. Returns what takes them off."""
    before = {name: vars(target).get(name, _ABSENT) for name in attributes}
    _put(target, attributes)

    def undo() -> None:
        _put(target, before)
        before.clear()
        _lasting.pop(undo, None)

    if isinstance(target, (type, ModuleType)):
        _lasting[undo] = None
    return undo


def take_all_off() -> None:
    """Leave every class and module as it was, for a process that goes on to another job."""
    for undo in reversed(list(_lasting)):
        undo()


@contextlib.contextmanager
def patched(target: Any, **attributes: Any) -> Iterator[None]:
    undo = shadow(target, **attributes)
    try:
        yield
    finally:
        undo()


def wrap(target: Any, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Shadow a function with `around(stock, *args, **kwargs)`."""
    stock = getattr(target, name)

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(stock, *args, **kwargs)

    # AutoGraph then calls it as it is, and rewrites nothing of ours.
    vars(wrapper)["autograph_info__"] = None
    # Keras reads arguments with `getfullargspec`, which heeds a signature but does not look through `__wrapped__`.
    if not hasattr(stock, "__wrapped__"):
        with contextlib.suppress(ValueError):  # Some functions that are written in C have none.
            vars(wrapper)["__signature__"] = inspect.signature(stock)
    return shadow(target, **{name: wrapper})


def _put(target: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        if isinstance(target, type):
            delattr(target, name) if value is _ABSENT else setattr(target, name, value)
        elif value is _ABSENT:
            del vars(target)[name]
        else:
            vars(target)[name] = value
