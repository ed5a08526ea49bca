"""Ctrl-C, SIGTERM and SIGHUP, counted instead of raised, so that the run can save before it exits."""

from __future__ import annotations

import signal
import threading
from types import FrameType
from typing import Any


class Interrupts:
    """Notes the signals that arrive while it is entered."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.insisted = False
        """A second Ctrl-C: do not wait for a checkpoint."""
        self._before: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Interrupts:
        """Install the handlers, if this is the main thread."""
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                # An ignored SIGHUP is nohup at work.
                if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
                    self._before[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        """Put the earlier handlers back."""
        for number, handler in self._before.items():
            signal.signal(number, handler)

    @property
    def exit_status(self) -> int:
        """The status with which an interrupted command exits."""
        return 130 if self.signal in (None, signal.SIGINT) else 143

    def _note(self, number: int, frame: FrameType | None) -> None:
        """Remember the first signal, and whether Ctrl-C has followed it."""
        self.insisted = self.insisted or (self.signal is not None and number == signal.SIGINT)
        self.signal = self.signal or number
