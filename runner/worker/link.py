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


class Diverged(Exception):
    """The loss is no longer a number."""


class Stop(BaseException):
    """Raised to leave `fit` at once, since `stop_training` would still run the end of the epoch."""


class Pause(Stop):
    """Raised when the job has come as far as it was asked to."""


class Link(Protocol):
    """What a worker needs of its line to the supervisor."""

    pulse: Pulse
    told_to_stop: bool
    on_interrupt: Callable[[], None]
    """Is called on another thread, when the supervisor has had a Ctrl-C that the job may catch."""

    def send(self, event: Event) -> None:
        """Send an event to the supervisor."""

    def ask(self, event: FaultSeen) -> None:
        """Send a fault, and return once the supervisor has judged it."""

    def leave(self, last_word: Event) -> NoReturn:
        """Send a last event, and end the attempt here and now."""


def overhear(link: Link, listener: Callable[[Event], None]) -> None:
    """From now on, show each event to `listener` just before the link sends it."""

    def send(stock: Callable[[Event], None], event: Event) -> None:
        """Show the event to the listener, and then send it."""
        listener(event)
        stock(event)

    wrap(link, "send", send)


class PipeLink:
    """A link over pipes and shared memory, to a supervisor in another process."""

    def __init__(self, orders: int, events: int, pulse: int) -> None:
        """Open the inherited descriptors, take over SIGTERM and SIGHUP, and start the thread that reads orders."""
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
        """Return whether an assignment has arrived and is waiting to be taken."""
        return not self._answers.empty()

    def assignment(self) -> Assignment:
        """Wait for the supervisor's next assignment, and return it."""
        return Assignment.from_line(self._answers.get())

    def send(self, event: Event) -> None:
        """Write an event to the supervisor's pipe, as one line."""
        with self._sending:
            self._events.write(encode(event) + "\n")
            self._events.flush()

    def ask(self, event: FaultSeen) -> None:
        """Send a fault, and wait until the supervisor answers."""
        self.send(event)
        self._answers.get()

    def leave(self, last_word: Event) -> NoReturn:
        """Send a last event, flush the output, and exit the process without any cleanup."""
        self.send(last_word)
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        _exit(0)

    def _stop(self, *_: object) -> None:
        """Note that the worker has been told to stop at the next safe moment."""
        self.told_to_stop = True

    def _listen(self, orders: int) -> None:
        """Read the supervisor's orders and act on each, and exit the process when the pipe closes."""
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
