"""A sweep's folder, which is all that its trials share: `sweep.json`, and a run folder for each."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from macml.callbacks import events as e
from macml.configs.supervision import Mlflow
from macml.runner.records import file_names, migrations
from macml.runner.records.files import write_json
from macml.runner.records.ranking import HALTED, Sweep, Trial
from macml.runner.records.run_folder import read_events, read_versioned, story_of
from macml.runner.records.story import Story
from macml.runner.summary import Summary


def holds_a_sweep(folder: Path) -> bool:
    """Return whether the folder has a stored sweep."""
    return (folder / file_names.SWEEP).exists()


def store_sweep(folder: Path, sweep: Sweep) -> None:
    """Write `sweep.json`, which only its owner can read."""
    kind = migrations.SCRIPT_SWEEP if sweep.script else migrations.CONFIG_SWEEP
    record = {"format": kind.current, **dataclasses.asdict(sweep)}
    if sweep.script is None:
        del record["script"]
    write_json(folder / file_names.SWEEP, record, private=True)


def stored_sweep(folder: Path) -> Sweep:
    """Read a folder's `sweep.json`. Raises BadInput."""

    def build(record: dict[str, Any]) -> Sweep:
        parts: dict[str, Any] = {
            "mlflow": Mlflow(**record["mlflow"]),
            "trials": [Trial(**t) for t in record["trials"]],
        }
        return Sweep(**{key: value for key, value in (record | parts).items() if key != "format"})

    return read_versioned(folder / file_names.SWEEP, migrations.SCRIPT_SWEEP, build)


def stop_marker(folder: Path) -> Path:
    """Return the path of the file whose presence makes running trials save and stop, and keeps others from starting."""
    return folder / file_names.STOP


def summaries(folder: Path, sweep: Sweep) -> dict[str, Summary]:
    """Return the summary of each trial that has begun, by the name of its folder."""
    stories = ((trial.folder, story_of(folder / trial.folder)) for trial in sweep.trials)
    return {name: story.summary(str(folder / name)) for name, story in stories if story.started}


def learning_curve(folder: Path, metric: str) -> list[float]:
    """Return a trial's metric after each epoch that it will not do again."""
    story = Story()
    ends = dict[int, tuple[int, float]]()
    rested_at = None
    for event in read_events(folder):
        story.add(event)
        if isinstance(event, e.EpochEnded):
            ends[event.epoch] = event.step, event.metrics.get(metric, math.nan)
        elif isinstance(event, e.RunEnded) and event.status in (*HALTED, "finished"):
            rested_at = story.resume_point
    # A checkpoint at an epoch's last step may lie before its validation, unless the trial came to rest there.
    limit = story.resume_point[1] + (story.resume_point == rested_at)
    count = max((epoch + 1 for epoch, (step, _) in ends.items() if step < limit), default=0)
    return [ends.get(epoch, (0, math.nan))[1] for epoch in range(count)]


class Tail:
    """Reads a trial's events as they are written, whichever process writes them."""

    def __init__(self, folder: Path) -> None:
        self.story = Story()
        self._path = folder / file_names.EVENTS
        self._offset = 0
        for _ in self.new_events():
            pass

    def new_events(self) -> Iterator[e.Event]:
        """Yield the whole events that have been written since the last call, and add them to the story."""
        if not self._path.exists() or self._path.stat().st_size == self._offset:
            return
        with self._path.open("rb") as lines:
            lines.seek(self._offset)
            for line in lines:
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                if (event := e.decode(line)) is not None:
                    self.story.add(event)
                    yield event
