"""What a worker tells its supervisor, in the right order and each thing once."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from macml.callbacks.events import Event, Fault, FaultKind, FaultSeen, LeftUnchecked, Notice
from macml.runner.records.protocol import Assignment
from macml.runner.worker.link import Link


class Reporter:
    """Sends one attempt's events to the supervisor."""

    def __init__(self, link: Link, assignment: Assignment) -> None:
        self.link = link
        self.assignment = assignment
        self.settings = assignment.job.settings
        self.folder = Path(assignment.folder)
        self.flush_steps: Callable[[], None] = lambda: None
        """Reports the steps of the present loop that the supervisor has not heard of yet."""
        self.steps_left: Callable[[], int | None] = lambda: None
        """Returns how many steps the run has yet to make, or None if that is unknown."""
        self._began = time.monotonic()
        self._said: set[str] = set()

    @property
    def age(self) -> float:
        """The seconds since this attempt began."""
        return time.monotonic() - self._began

    def follow_loop(
        self, flush_steps: Callable[[], None], steps_left: Callable[[], int | None] = lambda: None
    ) -> None:
        """Report what is left of the previous loop's steps, and ask these functions about steps from now on."""
        self.flush_steps()
        self.flush_steps = flush_steps
        self.steps_left = steps_left

    def report(self, event: Event) -> None:
        """Send an event. A fault gets the present step, and this returns only once the supervisor has judged it."""
        if isinstance(event, FaultSeen):
            self.flush_steps()
            self.link.ask(FaultSeen(replace(event.fault, step=self.link.pulse.read().step)))
        else:
            self.link.send(event)

    def say_once(self, text: str) -> None:
        """Show the user a sentence, unless this attempt has shown it already."""
        self._report_once(text, Notice(text))

    def report_unchecked(self, reason: str, *, by_choice: bool = False) -> None:
        """Report GPU work that cannot be compared with the CPU. Under `fallback.strict`, the run then moves there."""
        if self.settings.is_strict:
            self._report_once(reason, FaultSeen(Fault(FaultKind.UNCHECKED, reason)))
        else:
            self._report_once(reason, LeftUnchecked(reason, by_choice))

    def unproved(self, reason: str) -> None:
        """Mark the result as not verified, for a reason that a move to another device would not cure."""
        self._report_once(reason, LeftUnchecked(reason, by_choice=True))

    def _report_once(self, text: str, event: Event) -> None:
        """Report the event, unless one with this text has been reported before."""
        if text not in self._said:
            self._said.add(text)
            self.report(event)
