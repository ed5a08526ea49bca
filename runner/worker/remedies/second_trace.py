"""Keeps a second trace of the user's function from leaving marks."""

from __future__ import annotations

import contextlib
import random
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TextIO

import keras
import numpy as np

from macml.callbacks.blame import live


@dataclass(frozen=True)
class RandomState:
    """The state of Python's and NumPy's global random generators."""

    python: Any
    numpy: Any

    @classmethod
    def read(cls) -> RandomState:
        """Return the state that both generators have now."""
        return cls(random.getstate(), np.random.get_state())

    def restore(self) -> None:
        """Put both generators back into this state."""
        random.setstate(self.python)
        np.random.set_state(self.numpy)


@contextlib.contextmanager
def without_side_effects(first_trace: RandomState) -> Iterator[None]:
    """Run a block with the random numbers of the first trace, drop what it prints, and undo its changes to layers."""
    now = RandomState.read()
    holders = list(live(keras.layers.Layer))
    # On Keras 2, each trace of a random layer moves on the seed that its next trace gets.
    holders += [layer._random_generator for layer in holders if "_random_generator" in vars(layer)]
    attributes = [(vars(holder), dict(vars(holder))) for holder in holders]
    lists = [(one, list(one)) for _, saved in attributes for one in saved.values() if type(one) is list]
    first_trace.restore()
    try:
        with contextlib.redirect_stdout(_MutedOnThisThread(sys.stdout)):
            yield
    finally:
        now.restore()
        for present, saved in attributes:
            for name in present.keys() - saved.keys():
                del present[name]
            present.update(saved)
        for present_items, saved_items in lists:
            present_items[:] = saved_items


class _MutedOnThisThread:
    """A stream that drops what the thread that made it writes, and passes on what other threads write."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._thread = threading.current_thread()

    def write(self, text: str) -> int:
        """Write the text to the real stream, unless it comes from the muted thread."""
        return len(text) if threading.current_thread() is self._thread else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
