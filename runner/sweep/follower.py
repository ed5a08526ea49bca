"""Follows the trials through their folders: tells the terminal, keeps the results fresh, and calls a halt."""

from __future__ import annotations

import contextlib
import itertools
import math
import signal
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from macml.callbacks import events as e
from macml.runner.records.ranking import HALTED, Ranking, Sweep, is_hopeless, label
from macml.runner.records.sweep_folder import Tail, stop_marker, summaries
from macml.runner.summary import Summary
from macml.runner.supervisor.interrupts import Interrupts
from macml.runner.tracking.report.sweep_results import write_results
from macml.runner.tracking.terminal.sweep_progress import SweepTerminal

_LOOK_SECONDS = 0.25
_RESULTS_SECONDS = 5.0
_REPORT_SECONDS = 3.0
_REPORT_SHARE = 0.03
"""The most of the sweep's time that may go into drawing its report."""
_MOST_FOLLOWED = 128
# Of sweep.max_hours, for saving and for the ranking.
_SPARE_SHARE = 0.1
_MOST_SPARE_SECONDS = 120.0


class Follower:
    """Reads the events of the running trials on a thread of its own."""

    def __init__(
        self,
        sweep: Sweep,
        folder: Path,
        terminal: SweepTerminal,
        interrupts: Interrupts,
        max_hours: float | None = None,
    ) -> None:
        self._sweep = sweep
        self._folder = folder
        self._terminal = terminal
        self._interrupts = interrupts
        self.known = summaries(folder, sweep)
        self.ended: dict[str, Summary] = {}
        """The trials that have finished, paused or failed since this command began."""
        self.hopeless = self.out_of_time = False
        seconds = math.inf if max_hours is None else 3600 * max_hours
        # Wall-clock time, so that the limit also counts the hours in which the machine sleeps.
        self._stop_at = time.time() + seconds - min(_SPARE_SHARE * seconds, _MOST_SPARE_SECONDS)
        self._tails: dict[str, Tail] = {}
        self._labels: dict[str, str] = {}
        self._written_at = 0.0
        self._report_is_stale = False
        self._next_report_at = time.monotonic() + _REPORT_SECONDS
        self._lock = threading.RLock()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._keep_looking, name="follower", daemon=True)
        self._thread.start()

    def follow(self, names: Sequence[str]) -> None:
        """Follow these trials from now on, in place of the earlier ones."""
        with self._lock:
            varied = self._sweep.varied
            self._labels = {trial.folder: label(trial, varied) for trial in self._sweep.trials}
            self._tails = {name: Tail(self._folder / name) for name in names}
            self._report_is_stale = True
            self.look()

    def take_pruned(self, name: str, summary: Summary) -> None:
        """Note the summary of a trial that has just been pruned."""
        with self._lock:
            self.known[name] = summary

    def say(self, text: str) -> None:
        """Show a sentence on the terminal, once."""
        with self._lock:
            self._terminal.say_once(text)

    def follow_first(self, name: str) -> None:
        """Put a trial ahead of the others, since only so many are read at each look."""
        with self._lock:
            self._tails = {name: self._tails[name]} | self._tails

    def look(self, most: int | None = _MOST_FOLLOWED) -> None:
        """Read the new events of the first `most` trials, and tell all trials to stop if the sweep must."""
        with self._lock:
            for name, tail in list(itertools.islice(self._tails.items(), most)):
                for event in tail.new_events():
                    self._terminal.show(name, self._labels[name], event, tail.story)
                    if isinstance(event, e.RunEnded):
                        self._on_end(name, tail.story.summary(str(self._folder / name)))
            if self._tails and self._interrupts.signal is None and time.time() >= self._stop_at:
                self.out_of_time = True
                self._interrupts.signal = signal.SIGTERM
            if self.hopeless or self._interrupts.signal is not None:
                stop_marker(self._folder).touch()

    def _on_end(self, name: str, summary: Summary) -> None:
        """Note how a trial has ended, show that, and refresh `results.csv` if it is time."""
        self.known[name] = summary
        del self._tails[name]
        self._report_is_stale = True
        if summary.status == "interrupted":
            return
        self.ended[name] = summary
        ranking = Ranking(self._sweep, self.known)
        self._terminal.trial_ended(name, self._labels[name], summary, ranking)
        none_finished = not any(past.status in ("finished", *HALTED) for past in self.known.values())
        self.hopeless = bool(self._tails) and none_finished and is_hopeless(self._sweep, self.ended)
        if time.monotonic() - self._written_at > _RESULTS_SECONDS:
            self._written_at = time.monotonic()
            write_results(self._folder, ranking)

    def _keep_looking(self) -> None:
        """Look at the trials a few times a second, until closed."""
        while not self._done.wait(_LOOK_SECONDS):
            with contextlib.suppress(OSError):  # The trials themselves report a full disk.
                self.look()
                self._refresh_report()

    def _refresh_report(self) -> None:
        """Write the sweep's report as it stands, if a trial has ended and the last drawing is long enough ago."""
        began = time.monotonic()
        if not self._report_is_stale or began < self._next_report_at:
            return
        with self._lock:
            self._report_is_stale = False
            ranking = Ranking(replace(self._sweep, trials=list(self._sweep.trials)), self.known)
        # This thread also stops the sweep, so it must outlive any error here. The last report would show the error.
        with contextlib.suppress(Exception):
            from macml.runner.tracking.report.sweep_report import write_sweep_report

            write_sweep_report(self._folder, ranking, "running", None)
        self._next_report_at = began + max(_REPORT_SECONDS, (time.monotonic() - began) / _REPORT_SHARE)

    def close(self) -> None:
        """Stop the thread."""
        self._done.set()
        self._thread.join()
