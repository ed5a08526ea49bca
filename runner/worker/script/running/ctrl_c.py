"""Ctrl-C reaches a script as `KeyboardInterrupt`: at once, or inside a fit call once its checkpoint is safe."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable

from macml.runner.worker.link import Link

_SAME_PRESS_SECONDS = 2.0


class CtrlC:
    """Delivers Ctrl-C to the script, and holds it back while a checkpoint can still be written."""

    def __init__(self, link: Link, can_save: Callable[[], bool]) -> None:
        self._link = link
        self._can_save = can_save
        self._process = os.getpid()
        self._pressed_at = float("-inf")
        self._is_held_back = False

    def listen(self) -> None:
        """Handle SIGINT, and the supervisor's word of one, from now on."""
        signal.signal(signal.SIGINT, self._on_signal)
        self._link.on_interrupt = self._on_order

    def raise_if_held_back(self) -> None:
        """Raise the `KeyboardInterrupt` that has waited for the checkpoint, if there is one."""
        if self._is_held_back:
            self._is_held_back = self._link.told_to_stop = False
            raise KeyboardInterrupt from None

    def _on_signal(self, *_: object) -> None:
        """Raise `KeyboardInterrupt`, or first have the running loop save and stop."""
        self._pressed_at = time.monotonic()
        if not (self._can_save() and os.getpid() == self._process):
            raise KeyboardInterrupt
        self._is_held_back = self._link.told_to_stop = True

    def _on_order(self) -> None:
        """Send SIGINT to this process for the supervisor, unless a terminal has already sent it to both."""
        if signal.getsignal(signal.SIGINT) == self._on_signal:
            has_had_it = time.monotonic() - self._pressed_at < _SAME_PRESS_SECONDS
        else:  # The script has a handler of its own.
            has_had_it = _is_in_the_foreground()
        if not has_had_it:
            os.kill(self._process, signal.SIGINT)


def _is_in_the_foreground() -> bool:
    """Return whether this process gets the signals of its terminal."""
    try:
        with open("/dev/tty") as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
