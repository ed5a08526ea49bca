"""A worker's line to its supervisor."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable
from os import _exit  # As it is now, before a script's is made to wait for a check.
from typing import NoReturn, Protocol

from macml.callbacks.events import Event, FaultSeen, encode
from macml.callbacks.patching import wrap
from macml.runner.records.protocol import INTERRUPT, STOP, Assignment, Pulse


class Stop(BaseException):
    """Leaves `fit` at once: `stop_training` would still run the end of the epoch."""


class Pause(Stop):
    """The job has come as far as it was asked to."""


class Link(Protocol):
    pulse: Pulse
    told_to_stop: bool
    on_interrupt: Callable[[], None]
    """Is called on another thread, when the supervisor has had a Ctrl-C that the job may catch."""

    def send(self, event: Event) -> None: ...

    def ask(self, event: FaultSeen) -> None:
        """Send a fault, and return once the supervisor has judged it."""

    def leave(self, last_word: Event) -> NoReturn:
        """End the attempt here and now."""


def overhear(link: Link, listener: Callable[[Event], None]) -> None:
    """Show each event to `listener`, just before it is sent."""

    def send(stock: Callable[[Event], None], event: Event) -> None:
        listener(event)
        stock(event)

    wrap(link, "send", send)


class PipeLink:
    def __init__(self, orders: int, events: int, pulse: int) -> None:
        self.pulse = Pulse(pulse)
        self.told_to_stop = False
        self.on_interrupt: Callable[[], None] = self._stop
        self._events = os.fdopen(events, "w", encoding="utf-8")
        self._sending = threading.Lock()
        self._answers: queue.SimpleQueue[str] = queue.SimpleQueue()
        # A signal to the whole process group must leave the worker time to save.
        signal.signal(signal.SIGTERM, self._stop)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        threading.Thread(target=self._listen, args=(orders,), name="orders", daemon=True).start()

    @property
    def is_assigned(self) -> bool:
        return not self._answers.empty()

    def assignment(self) -> Assignment:
        return Assignment.from_line(self._answers.get())

    def send(self, event: Event) -> None:
        with self._sending:
            self._events.write(encode(event) + "\n")
            self._events.flush()

    def ask(self, event: FaultSeen) -> None:
        self.send(event)
        self._answers.get()

    def leave(self, last_word: Event) -> NoReturn:
        self.send(last_word)
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        _exit(0)

    def _stop(self, *_: object) -> None:
        self.told_to_stop = True

    def _listen(self, orders: int) -> None:
        # Unbuffered, because a daemon thread that holds a buffer's lock aborts the interpreter's exit.
        pending = b""
        while data := os.read(orders, 1 << 16):
            *lines, pending = (pending + data).split(b"\n")
            for line in map(bytes.decode, lines):
                if line == STOP:
                    self._stop()
                elif line == INTERRUPT:
                    self.on_interrupt()
                else:
                    self._answers.put(line)
        _exit(1)  # The supervisor is gone.
