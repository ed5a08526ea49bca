"""One progress view for a whole sweep: a line for each trial that ends, and a bar with the ETA."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping

from rich.console import Console

from macml.callbacks import events as e
from macml.runner.policy.pace import duration
from macml.runner.policy.pruning import Round, TrialWork, seconds_for
from macml.runner.records.ranking import Ranking, Sweep, status_of
from macml.runner.records.story import AttemptStory, Story
from macml.runner.summary import Summary
from macml.runner.tracking import sentences
from macml.runner.tracking.terminal.console import progress_bar, say

_MOST_NOTICES = 200


class SweepTerminal:
    """Shows a sweep's progress in the terminal."""

    def __init__(self, console: Console) -> None:
        """Start with no trials, and with a progress bar if the console can show one."""
        self._console = console
        self._bar = progress_bar(console, above_prints=True) if console.is_interactive else None
        self._said: set[str] = set()
        self._shares: dict[str, float] = {}
        self._total = self._done = 0
        self._until: int | None = None
        self._each = TrialWork(1, 1)
        self._later = TrialWork()
        self._worked = TrialWork()
        self._seconds_in_steps = self._seconds_in_trials = 0.0
        self._began = time.monotonic()
        self._has_forecast = False
        self._max_hours: float | None = None

    def announce(self, sweep: Sweep, total: int, done: int, max_hours: float | None = None) -> None:
        """Print what is swept and in how many trials, and start the progress bar."""
        over = f" over {', '.join(sweep.varied)}" if sweep.varied else ""
        left = f", {done:,} of them already run" if done else ""
        say(self._console, f"Sweeping {sweep.name}{over}: {sentences.count(total, 'trial')}{left}.")
        self._began = time.monotonic()
        self._max_hours = max_hours
        if self._bar is not None:
            self._bar.add_task("", total=total, completed=done, status="starting")
            self._bar.start()

    def expect(self, total: int, done: int) -> None:
        """Set how many trials there are and how many are done, for trials that each run to their end."""
        self._total = total
        self._done = done
        self._until = None
        self._each = TrialWork(1, 1)
        self._later = TrialWork()

    def expect_round(self, turn: Round, epochs: int) -> None:
        """Announce a round of a pruned sweep, and measure progress against its trials from now on."""
        self._total = len(turn.trials)
        self._done = 0
        self._until = turn.until
        self._each = turn.work * (1 / self._total)
        self._later = turn.later
        goal = f"epoch {turn.until:,} of {epochs:,}" if turn.until else "the end"
        say(self._console, f"Running {sentences.count(self._total, 'trial')} to {goal}.", "bold")
        self._redraw("")

    def pruned(self, by_epoch: Mapping[int, int]) -> None:
        """Print how many trials are pruned after each epoch."""
        for epoch, trials in sorted(by_epoch.items()):
            say(self._console, f"Pruning {sentences.count(trials, 'trial')} after epoch {epoch:,}.", "bold")

    def show(self, name: str, label: str, event: e.Event, story: Story) -> None:
        """Take an event of one trial: print a notice or a change of plan, or update the progress and the timings."""
        if isinstance(event, e.Notice):
            self.say_once(event.text)
        elif isinstance(event, e.LeftUnchecked):
            self.say_once(f"Not verified: {event.reason}.")
        elif isinstance(event, e.PlanChanged):
            told = f"{sentences.fault_sentence(event.fault)} {sentences.remedy_sentence(event)}"
            say(self._console, f"{label}: {told}", "yellow", prose=True)
        elif isinstance(event, e.StepsEnded):
            attempt = story.attempts[-1]
            self._shares[name] = self._share_done(attempt)
            self._redraw(f"{attempt.plan.place}  {label}  {sentences.metrics_line(event.metrics)}")
        elif isinstance(event, e.AttemptEnded):
            attempt = story.attempts[-1]
            self._seconds_in_steps += attempt.steps_done * (attempt.pace.seconds_per_step or 0.0)
            self._seconds_in_trials += attempt.ended - attempt.started

    def _share_done(self, attempt: AttemptStory) -> float:
        """Return the share, from 0 to 1, of this round's steps that a trial's attempt has made."""
        if (fit := attempt.fit) is None or not fit.total_steps:
            return 0.0
        last = fit.total_steps * min(1.0, (self._until or fit.epochs) / fit.epochs)
        return min(1.0, (attempt.last_step - attempt.first_step) / max(1.0, last - attempt.first_step))

    def trial_ended(self, name: str, label: str, summary: Summary, ranking: Ranking) -> None:
        """Count a trial as done, and print its line with its score or with why it failed."""
        self._shares.pop(name, None)
        self._done = self._done + 1
        self._worked = self._worked + self._each
        place = f"[{self._done}/{self._total}] {label}"
        status = status_of(summary, ranking.objective)
        if summary.status in ("finished", "paused"):
            score = sentences.metrics_line(
                {k: v for k, v in summary.metrics.items() if k == ranking.objective}
            )
            eta = self._eta() if self._bar is None else ""
            say(self._console, f"{place}  {score}  {summary.attempts[-1]['device'].upper()}  {eta}".rstrip())
            self._forecast_once()
        else:
            say(self._console, f"{place}  {status}, in folder {name}. {summary.cause}", "red")
        if ranking.objective_is_unknown:
            self.say_once(sentences.unknown_objective(ranking))
        self._redraw("")

    def _forecast_once(self) -> None:
        """Print when the sweep should end, the first time that this can be estimated."""
        if self._has_forecast or not (left := self._seconds_left()):
            return
        self._has_forecast = True
        ends = time.strftime("%a %H:%M", time.localtime(time.time() + left))
        text = f"At this pace the rest takes about {duration(left)}, until {ends}."
        if self._max_hours and time.monotonic() - self._began + left > 3600 * self._max_hours:
            text += f" sweep.max_hours={self._max_hours:g} will stop it before that."
        say(self._console, text, "cyan")

    def say_once(self, text: str) -> None:
        """Print a notice unless it has been printed before."""
        if text not in self._said and len(self._said) < _MOST_NOTICES:
            self._said.add(text)
            say(self._console, text, "cyan")

    def _seconds_left(self) -> float | None:
        """Estimate the seconds until the sweep ends, or return None if that cannot be told yet."""
        under_way = sum(self._shares.values())
        done = self._worked + self._each * under_way
        left = self._each * (self._total - self._done - under_way) + self._later
        if not done.starts or left.starts <= 0:
            return None
        in_steps = (
            min(1.0, self._seconds_in_steps / self._seconds_in_trials) if self._seconds_in_trials else 0.0
        )
        return max(1.0, seconds_for(left, done, time.monotonic() - self._began, in_steps))

    def _eta(self) -> str:
        """Return "ETA" with the estimated time left, or "" if there is no estimate."""
        return f"ETA {duration(left)}" if (left := self._seconds_left()) else ""

    def _redraw(self, status: str) -> None:
        """Update the progress bar with the trials done, the ETA and `status`."""
        for task in self._bar.task_ids if self._bar else ():
            self._bar.update(  # type: ignore[union-attr]
                task,
                description=f"{self._done}/{self._total}",
                total=self._total,
                completed=self._done + sum(self._shares.values()),
                status=f"{self._eta()}  {status}",
            )

    def close(self) -> None:
        """Remove the progress bar."""
        if self._bar is not None:
            with contextlib.suppress(OSError):
                self._bar.stop()
