"""`debug=true`: the attempt runs inside the supervisor, so that `breakpoint()` has the terminal."""

from __future__ import annotations

import importlib
import os
from typing import NoReturn

from macml.callbacks import events as e
from macml.runner.policy.diagnosis import Evidence, diagnose
from macml.runner.records.protocol import Assignment, Pulse
from macml.runner.supervisor.interrupts import Interrupts
from macml.runner.supervisor.journal import Journal
from macml.runner.supervisor.process import EarlyPlan
from macml.runner.supervisor.watch import AttemptResult


class _DirectLink:
    """A worker's line to a supervisor in the same process."""

    def __init__(self, journal: Journal, interrupts: Interrupts) -> None:
        self._journal = journal
        self._interrupts = interrupts
        self.pulse = Pulse()
        self.last: e.Event | None = None
        self.refusal: str | None = None

    @property
    def told_to_stop(self) -> bool:
        """Whether a signal has asked the run to stop."""
        return self._interrupts.signal is not None

    def send(self, event: e.Event) -> None:
        """Publish an event at once."""
        self.last = event
        self._journal.publish(event)

    def ask(self, event: e.FaultSeen) -> None:
        """Publish a fault, and say that no remedy follows."""
        self.send(event)
        self.send(
            e.Notice(f"{event.fault.kind}: {event.fault.evidence}. With debug=true no remedy is applied.")
        )

    def leave(self, last_word: e.Event) -> NoReturn:
        """End the attempt by an exception, since the process is the supervisor's too."""
        if isinstance(last_word, e.JobEnded) and last_word.refusal is not None:
            self.refusal = last_word.refusal
        raise KeyboardInterrupt


def run_in_process(assignment: Assignment, journal: Journal, interrupts: Interrupts) -> AttemptResult:
    """Run one attempt in this process, and return how it ended."""
    early = EarlyPlan.of(assignment.plan, assignment.job.kind.imports_keras_itself)
    link = _DirectLink(journal, interrupts)
    os.environ.update(early.environment(os.environ))
    # By name, because this is the one case in which a supervisor loads the worker, and TensorFlow with it.
    importlib.import_module("macml.runner.worker.main").attempt(link, early.flags, lambda: assignment)
    step = link.pulse.read().step
    if link.refusal is not None:
        return AttemptResult(refusal=link.refusal, last_step=step)
    if isinstance(link.last, e.ErrorRaised):
        device = journal.story.attempts[-1].device
        evidence = Evidence(device=device, error=link.last, step=step, importing=link.last.origin == "import")
        return AttemptResult(fault=diagnose(evidence), error=link.last, last_step=step)
    ended = link.last if isinstance(link.last, e.JobEnded) else e.JobEnded(finished=False)
    return AttemptResult(finished=ended.finished, paused=ended.paused, last_step=step)
