"""What a script's fit call needs of a model's step function, whichever library computes it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from macml.callbacks import keras_compat

Logs = dict[str, Any]


@dataclass(frozen=True)
class TracedStep:
    """What is known of a step before it runs. Of an eager step, that is little."""

    is_exact: bool
    """Its variables are all of its state, unless its runs show otherwise."""
    engine: Any = None
    """The `GraphEngine` of its graph, if it has one."""
    inputs: Sequence[Any] = ()
    can_be_tried: bool = False
    """The engine can run it again on the CPU with no side effect."""


class Reads(Protocol):
    """Watches which variables are read, from its creation until `close`."""

    def close(self) -> set[int]:
        """Stop watching, and return the `id` of the library's own object behind each variable that was read."""


class StepFunction(Protocol):
    """Stands in for a model's `train_function`, `test_function` or `predict_function`."""

    name: str
    """"train", "test" or "predict"."""
    stock: Callable[[Any], Any]
    latest_batch: Any
    no_more_data: tuple[type[BaseException], ...]
    """The errors by which the library says that the batches have run out."""
    has_shown_hidden_state: bool
    """Whether one of its runs has changed something that no checkpoint holds."""

    @property
    def is_eager(self) -> bool:
        """Whether the step runs op by op, with no graph."""

    def __call__(self, source: Any) -> Any:
        """Make one call's steps on batches from `source`, and return what Keras's own function would."""

    def draw(self, source: Any) -> list[Any]:
        """Take the batches for one call from `source`, or raise one of `no_more_data`."""

    def on_batches(self, batches: list[Any], source: Any) -> Any:
        """Make one call's steps on batches that have been drawn from `source` already."""

    def trace(self, batches: list[Any], source: Any) -> TracedStep:
        """Have Keras prepare the step for these batches without running it, and return what that shows."""

    def watch_reads(self) -> Reads:
        """Start to watch which variables are read between two steps."""


def plain(logs: Any) -> Logs:
    """Return a step's logs as a flat dict of Python numbers and arrays, as Keras gives them to a callback."""
    flat: Logs = {}
    for name, value in logs.items() if isinstance(logs, Mapping) else ():
        if isinstance(value, Mapping):
            flat |= plain(value)
            continue
        if hasattr(value, "numpy"):
            value = keras_compat.to_numpy(value)[()]
        flat[name] = float(value) if isinstance(value, np.number) else value
    return flat
