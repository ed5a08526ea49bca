"""Runs ours and its baseline in turn, and turns their figures into a row of the table."""

import itertools
import json
import statistics
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil
from workbench import harness

PLAIN = Path(__file__).with_name("plain")


@dataclass
class Result:
    row: str
    values: list
    """One for each round."""
    goal: float
    at_least: bool = False
    shown: str = "{:.2f}x"
    ours: str = ""
    baseline: str = ""

    @property
    def is_met(self):
        median = statistics.median(self.values)
        return median >= self.goal if self.at_least else median <= self.goal

    def __str__(self):
        median, least, most = (self.shown.format(pick(self.values)) for pick in (statistics.median, min, max))
        spread = f"({least} to {most})" if len(self.values) > 1 else "(one round)"
        goal = f"at {'least' if self.at_least else 'most'} {self.shown.format(self.goal)}"
        cells = (
            self.row,
            self.ours,
            self.baseline,
            f"{median} {spread}",
            goal,
            "met" if self.is_met else "NOT met",
        )
        return f"| {' | '.join(cells)} |"


def ratio(row, ours, baseline, unit, goal, at_least=False):
    """Of each round's own pair, so that a machine whose pace drifts bears on both sides."""
    medians = (unit.format(statistics.median(side)) for side in (ours, baseline))
    return Result(
        row, [a / b for a, b in zip(ours, baseline, strict=True)], goal, at_least, "{:.2f}x", *medians
    )


def alternately(rounds, *sides):
    """Each side's figures. Every other round goes in reverse."""
    figures = {side: [] for side in sides}
    for number in range(rounds):
        for side in sides[:: -1 if number % 2 else 1]:
            figures[side].append(side())
    return list(figures.values())


def timed(work):
    def seconds():
        began = time.monotonic()
        work()
        return time.monotonic() - began

    return seconds


@dataclass
class Bench:
    root: Path
    rounds: int
    long_rounds: int
    cifar_root: Path | None
    _numbers: itertools.count = field(default_factory=itertools.count)

    def folder(self):
        (folder := self.root / str(next(self._numbers))).mkdir()
        return folder

    @property
    def cifar(self):
        return [f"data.root={self.cifar_root}"] * bool(self.cifar_root)

    def arrays(self, rows, shape):
        """A file of random examples in ten classes."""
        random, path = np.random.default_rng(0), self.folder() / "arrays.npz"
        np.savez(path, x=random.random((rows, *shape), "float32"), y=np.arange(rows, dtype="int32") % 10)
        return path

    def train(self, *overrides, faults=None):
        run = harness.train(self.folder(), *overrides, faults=faults)
        assert run.exit_status == 0, run.screen
        return run

    def plain(self, script, *arguments, faults=None):
        """What the script prints last, as JSON."""
        cwd = self.folder()
        done = harness.finish(
            harness.start(cwd, PLAIN / script, *arguments, faults=faults, program="python"), cwd
        )
        assert done.exit_status == 0, done.screen
        return json.loads([line for line in done.screen.splitlines() if line.startswith("{")][-1])


def megabytes(process):
    return psutil.Process(process.pid).memory_info().rss / 2**20


def remark(text):
    print(text, file=sys.stderr, flush=True)
