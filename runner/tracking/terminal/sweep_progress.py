"""One progress view for a whole sweep: a line for each trial that ends, and a bar with the ETA."""

from __future__ import annotations

import contextlib
import time

from rich.console import Console

from macml.callbacks import events as e
from macml.runner.policy.pace import duration
from macml.runner.records.ranking import Ranking, Sweep, status_of
from macml.runner.records.story import Story, Summary
from macml.runner.tracking import sentences
from macml.runner.tracking.terminal.console import progress_bar, say

_MOST_NOTICES = 200


class SweepTerminal:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._bar = progress_bar(console, above_prints=True) if console.is_interactive else None
        self._said: set[str] = set()
        self._shares: dict[str, float] = {}
        self._total = self._done = self._done_here = 0
        self._began = time.monotonic()

    def announce(self, sweep: Sweep, total: int, done: int) -> None:
        over = f" over {', '.join(sweep.varied)}" if sweep.varied else ""
        left = f", {done:,} of them already run" if done else ""
        say(self._console, f"Sweeping {sweep.name}{over}: {sentences.count(total, 'trial')}{left}.")
        self._began = time.monotonic()
        if self._bar is not None:
            self._bar.add_task("", total=total, completed=done, status="starting")
            self._bar.start()

    def expect(self, total: int, done: int) -> None:
        self._total, self._done = total, done

    def show(self, name: str, label: str, event: e.Event, story: Story) -> None:
        if isinstance(event, e.Notice):
            self._say_once(event.text)
        elif isinstance(event, e.PlanChanged):
            told = f"{sentences.fault_sentence(event.fault)} {sentences.remedy_sentence(event)}"
            say(self._console, f"{label}: {told}", "yellow", prose=True)
        elif isinstance(event, e.StepsEnded):
            attempt = story.attempts[-1]
            total = attempt.fit.total_steps if attempt.fit else None
            self._shares[name] = attempt.last_step / total if total else 0.0
            self._redraw(f"{attempt.device.upper()}  {label}  {sentences.metrics_line(event.metrics)}")

    def trial_ended(self, name: str, label: str, summary: Summary, ranking: Ranking) -> None:
        self._shares.pop(name, None)
        self._done, self._done_here = self._done + 1, self._done_here + 1
        place, status = f"[{self._done}/{self._total}] {label}", status_of(summary, ranking.objective)
        if summary.status == "finished":
            score = sentences.metrics_line(
                {k: v for k, v in summary.metrics.items() if k == ranking.objective}
            )
            eta = self._eta() if self._bar is None and self._done < self._total else ""
            say(self._console, f"{place}  {score}  {summary.attempts[-1]['device'].upper()}  {eta}".rstrip())
        else:
            say(self._console, f"{place}  {status}, in folder {name}. {summary.cause}", "red")
        if ranking.objective_is_unknown:
            self._say_once(sentences.unknown_objective(ranking))
        self._redraw("")

    def _say_once(self, text: str) -> None:
        if text not in self._said and len(self._said) < _MOST_NOTICES:
            self._said.add(text)
            say(self._console, text, "cyan")

    def _eta(self) -> str:
        under_way = sum(self._shares.values())
        if not self._done_here + under_way:
            return ""
        pace = (time.monotonic() - self._began) / (self._done_here + under_way)
        return f"ETA {duration(max(1.0, pace * (self._total - self._done - under_way)))}"

    def _redraw(self, status: str) -> None:
        for task in self._bar.task_ids if self._bar else ():
            self._bar.update(  # type: ignore[union-attr]
                task,
                description=f"{self._done}/{self._total}",
                total=self._total,
                completed=self._done + sum(self._shares.values()),
                status=f"{self._eta()}  {status}",
            )

    def close(self) -> None:
        if self._bar is not None:
            with contextlib.suppress(OSError):
                self._bar.stop()
