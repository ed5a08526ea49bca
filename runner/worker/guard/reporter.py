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
    def __init__(self, link: Link, assignment: Assignment) -> None:
        self.link, self.assignment = link, assignment
        self.settings, self.folder = assignment.job.settings, Path(assignment.folder)
        self._began, self._said = time.monotonic(), set[str]()
        self.flush: Callable[[], None] = lambda: None
        """Reports the steps that the supervisor has not heard of yet."""
        self.steps_left: Callable[[], int | None] = lambda: None

    @property
    def age(self) -> float:
        return time.monotonic() - self._began

    def follow(self, flush: Callable[[], None], steps_left: Callable[[], int | None] = lambda: None) -> None:
        """From now on, the steps are those of another loop."""
        self.flush()
        self.flush, self.steps_left = flush, steps_left

    def report(self, event: Event) -> None:
        if isinstance(event, FaultSeen):
            self.flush()
            self.link.ask(FaultSeen(replace(event.fault, step=self.link.pulse.read().step)))
        else:
            self.link.send(event)

    def say_once(self, text: str) -> None:
        self._once(text, Notice(text))

    def unchecked(self, reason: str, *, by_choice: bool = False) -> None:
        """Some work on the GPU cannot be compared with the CPU. Under `fallback.strict`, the run moves there."""
        is_strict = self.settings.is_strict
        self._once(
            reason,
            FaultSeen(Fault(FaultKind.UNCHECKED, reason)) if is_strict else LeftUnchecked(reason, by_choice),
        )

    def unproved(self, reason: str) -> None:
        """The result rests on something that no device could verify, so the run stays where it is."""
        self._once(reason, LeftUnchecked(reason, by_choice=True))

    def _once(self, text: str, event: Event) -> None:
        if text not in self._said:
            self._said.add(text)
            self.report(event)
