"""The terminal: a line for each epoch, and a live progress bar or, when piped, a line of progress now and then."""

from __future__ import annotations

import contextlib
import queue
import sys
import threading
import time

from rich.console import Console
from rich.text import Text

from macml.callbacks import events as e
from macml.runner.number_text import format_number
from macml.runner.policy.pace import duration
from macml.runner.records.story import Story
from macml.runner.tracking import sentences
from macml.runner.tracking.terminal.console import progress_bar, say

_PLAIN_LINE_SECONDS = 30.0
_EPOCHS_BETWEEN_ETAS = 25


class Terminal:
    """Shows a run's events in the terminal.

    It prints from a thread of its own, so that a stalled terminal never stalls the worker.
    """

    def __init__(self, console: Console, story: Story, *, progress: bool = True, live: bool = True) -> None:
        """Set up the progress bar if the console can show one, and start the printing thread."""
        self._console = console
        self._story = story
        self._shows_progress = progress
        self._events: queue.SimpleQueue[e.Event | None] = queue.SimpleQueue()
        self._bar = progress_bar(console) if progress and live and console.is_interactive else None
        self._task = self._bar.add_task("", total=None, status="") if self._bar else None
        self._unfinished_line = {"stdout": "", "stderr": ""}
        self._last_line_at = self._first_step_at = time.monotonic()
        self._epoch_metrics: dict[str, float] = {}
        self._epochs_since_eta = 0
        self._thread = threading.Thread(target=self._run, name="terminal", daemon=True)
        self._thread.start()

    def __call__(self, event: e.Event) -> None:
        """Queue an event to be shown."""
        self._events.put(event)

    def close(self) -> None:
        """Wait until every queued event is shown, and end the thread."""
        self._events.put(None)
        self._thread.join()

    def _run(self) -> None:
        """Take events from the queue, add each to the story and show it, until `close` is called."""
        with contextlib.suppress(OSError), self._bar or contextlib.nullcontext():
            while (event := self._events.get()) is not None:
                self._story.add(event)
                with contextlib.suppress(OSError):
                    self._show(event)
            for rest in filter(None, self._unfinished_line.values()):
                say(self._console, rest)

    def _show(self, event: e.Event) -> None:
        """Print one event, or update the progress bar with it, as its type calls for."""
        match event:
            case e.Printed():
                self._pass_on(event)
            case e.Notice():
                say(self._console, event.text, "cyan", prose=True)
            case e.LeftUnchecked():
                say(self._console, f"Not checked against the CPU: {event.reason}.", "yellow", prose=True)
            case e.PlanChanged():
                say(self._console, sentences.fault_sentence(event.fault), "yellow", prose=True)
                say(self._console, sentences.remedy_sentence(event), "bold")
            case e.AttemptStarted():
                self._set_bar("starting", "importing Keras")
            case e.PlanApplied():
                self._set_bar(self._story.attempts[-1].plan.place, "loading")
            case e.FitStarted() if self._shows_progress:
                self._announce_fit(event)
            case e.StepsEnded() if self._shows_progress:
                self._show_steps(event)
            case e.EpochEnded() if self._shows_progress:
                self._show_epoch(event)

    def _announce_fit(self, fit: e.FitStarted) -> None:
        """Show that a fit has begun and, for a run's first, print what runs on which device."""
        attempt = self._story.attempts[-1]
        self._set_bar(attempt.plan.place, "first step")
        self._last_line_at = time.monotonic()
        if attempt.fit is fit and not any(past.fit for past in self._story.attempts[:-1]):
            length = "" if fit.total_steps is None else f", {sentences.steps(fit.total_steps)}"
            name = self._story.started.name if self._story.started else ""
            say(self._console, f"Running {name} on the {attempt.plan.place}{length}.")

    def _show_steps(self, event: e.StepsEnded) -> None:
        """Show the step, the ETA and the losses in the progress bar or, without one, in a line now and then."""
        attempt = self._story.attempts[-1]
        total = attempt.fit.total_steps if attempt.fit else None
        place = f"step {attempt.last_step:,}" + ("" if total is None else f"/{total:,}")
        if attempt.steps_done == event.count:
            self._first_step_at = time.monotonic()
        # By a clock that counts validation and checkpoints, and stands still while the lid is closed.
        elapsed = time.monotonic() - self._first_step_at
        has_eta = bool(attempt.steps_left) and attempt.steps_done > event.count
        if has_eta and attempt.steps_left:
            place += f"  ETA {duration(max(1.0, attempt.steps_left * elapsed / (attempt.steps_done - 1)))}"
        # The losses alone, so that both fit beside the bar. The line for each epoch has the rest.
        known = self._epoch_metrics | event.metrics
        losses: dict[str, float] = {name: known[name] for name in ("loss", "val_loss") if name in known}
        status = f"{place}  {sentences.metrics_line(losses or event.metrics)}".strip()
        if self._bar is not None and self._task is not None:
            self._bar.update(self._task, total=total, completed=attempt.last_step, status=status)
        elif time.monotonic() - self._last_line_at > _PLAIN_LINE_SECONDS or (
            has_eta and self._epochs_since_eta >= _EPOCHS_BETWEEN_ETAS
        ):
            self._last_line_at = time.monotonic()
            self._epochs_since_eta = 0
            say(self._console, f"{attempt.plan.place}  {status}")

    def _show_epoch(self, event: e.EpochEnded) -> None:
        """Print the line with an epoch's metrics."""
        self._epoch_metrics = event.metrics
        fit = self._story.attempts[-1].fit
        self._epochs_since_eta += 1
        if fit is not None:
            width = self._console.width if self._console.is_terminal else sys.maxsize
            say(self._console, epoch_line(event, fit.epochs, width))

    def _set_bar(self, description: str, status: str) -> None:
        """Set the progress bar's description and status, if there is a bar."""
        if self._bar is not None and self._task is not None:
            self._bar.update(self._task, description=description, status=status)

    def _pass_on(self, printed: e.Printed) -> None:
        """Pass the user's own output on to the terminal, line by line above the progress bar if there is one."""
        stream = sys.stdout if printed.stream == "stdout" else sys.stderr
        if self._bar is None or not stream.isatty():
            stream.write(printed.text)
            stream.flush()
            return
        *lines, rest = (self._unfinished_line[printed.stream] + printed.text).split("\n")
        # A line that redraws itself, such as a download's progress, takes the bar's place for the time being.
        self._unfinished_line[printed.stream] = rest.rpartition("\r")[2]
        if "\r" in rest and self._task is not None:
            self._bar.update(self._task, status=Text.from_ansi(rest.rpartition("\r")[2]).plain)
        for line in lines:
            self._console.print(Text.from_ansi(line.rstrip("\r").rpartition("\r")[2]), soft_wrap=True)


def epoch_line(event: e.EpochEnded, epochs: int, width: int) -> str:
    """Format an epoch's metrics as a line.

    If it is too wide, it goes on under its first metric, and no name is parted from its value.
    """
    label = f"Epoch {event.epoch + 1}/{epochs}"
    lines = [label]
    losses_first = sorted(event.metrics, key=lambda name: not name.endswith("loss"))
    shown = losses_first[: sentences.MOST_METRICS_ON_A_LINE]
    for name in sorted(shown, key=lambda name: name.startswith("val_")):
        item = f"  {name} {format_number(event.metrics[name])}"
        if len(lines[-1] + item) > width and lines[-1].strip() not in (label, ""):
            lines.append(" " * len(label))
        lines[-1] += item
    return "\n".join(lines)
