"""The CPU's half of a sample, on a thread of its own. A Mac's CPU is idle while its GPU trains."""

from __future__ import annotations

import contextlib
import statistics
import threading
from typing import Any, NamedTuple

from macml.callbacks.comparing.checker import Pair, fault_of
from macml.callbacks.engine import Engine
from macml.callbacks.events import Fault

# One odd trial is no fault, since rounding may flip a ReLU. That never takes most gradients this far past their bounds.
_BEYOND_ROUNDING = 3.0


class Call(NamedTuple):
    engine: Engine
    batch: Any
    one_step: Call | None = None
    """Of a burst, the step that it repeats. That is what can be timed, and searched for a wrong layer."""


class Background:
    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._suspect: tuple[Call, Fault | None] | None = None

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def has_a_suspect(self) -> bool:
        return self._suspect is not None

    def begin(self, call: Call) -> None:
        """The engine's own half is made here and now, and its gradients feed the CPU's."""
        engine, batch = call.engine, call.batch
        state = engine.read(batch)
        theirs, reference = engine.trial(batch, state), engine.reference(batch)

        def compare() -> None:
            with contextlib.suppress(Exception):  # The next check will say why.
                if (pair := Pair(reference, batch, state, theirs)).is_suspect:
                    gradients = [excess for excess in pair.excesses() if excess.key[0] == "gradient"]
                    is_sure = (
                        gradients and statistics.median(one.ratio for one in gradients) > _BEYOND_ROUNDING
                    )
                    self._suspect = call, fault_of(gradients, engine.name) if is_sure else None

        self._thread = threading.Thread(target=compare, name="check")
        self._thread.start()

    def suspect(self) -> tuple[Call, Fault | None] | None:
        """Waits for the sample. If it differed: its call, and the fault if that one trial is proof enough."""
        if self._thread is not None:
            self._thread.join()
        suspect, self._suspect, self._thread = self._suspect, None, None
        return suspect
