"""A checkpoint: plain arrays in one `.npz`, which loads under every plan. The zip's CRCs expose damage."""

from __future__ import annotations

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from macml.callbacks.events import Notice, Report
from macml.runner.errors import BadInput
from macml.runner.records import checkpoint_files, migrations
from macml.runner.records.files import replacing

FORMAT = 1
"""That of a config job's checkpoints. A script's have their own, since they need the record of their steps."""


@dataclass(frozen=True)
class Checkpoint:
    """The state from which work can go on: a JSON record, and named arrays."""

    record: dict[str, Any]
    """Empty if there is nothing to write, since the work is already out of harm's way."""
    arrays: dict[str, np.ndarray]


def save(checkpoint: Checkpoint, folder: Path, fit: int, step: int) -> None:
    """Write a checkpoint into a run folder, under the name for this fit call and step."""
    write(checkpoint, checkpoint_files.path_of(folder, fit, step))


def write(checkpoint: Checkpoint, path: Path) -> None:
    """Write a checkpoint to an .npz file atomically."""
    path.parent.mkdir(exist_ok=True)
    record = np.frombuffer(json.dumps({"format": FORMAT, **checkpoint.record}).encode(), np.uint8)
    with replacing(path) as scratch:
        np.savez(scratch, record=record, **checkpoint.arrays)


def read(path: Path, prefix: str = "") -> Checkpoint | None:
    """Read a checkpoint with only the arrays whose names start with `prefix`, which is removed.

    Return None if the file is damaged.
    """
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            names = [name for name in stored if name.startswith(prefix) and name != "record"]
            arrays = {name.removeprefix(prefix): stored[name] for name in names}
            return Checkpoint(json.loads(stored["record"].tobytes()), arrays)
    except (zipfile.BadZipFile, OSError, EOFError, ValueError, KeyError, NotImplementedError, RuntimeError):
        return None


def load_latest(folder: Path, fit: int, report: Report) -> Checkpoint | None:
    """Return the latest undamaged checkpoint of a fit call, or None.

    Report each damaged one, and refuse one of a later release.
    """
    for (its_fit, step), path in reversed(checkpoint_files.on_disk(folder).items()):
        if its_fit != fit:
            continue
        if (stored := read(path)) is None:
            report(
                Notice(
                    f"The checkpoint at step {step:,} is damaged, so the run continues from an earlier point."
                )
            )
            continue
        try:
            migrations.SCRIPT_CHECKPOINT.upgrade(stored.record)  # No kind of checkpoint has a higher number.
        except migrations.LaterFormat as later:
            raise BadInput(f"{path} has {later}. Upgrade to resume.") from None
        return stored
    return None


class Interval:
    """Decides when the next checkpoint is due: for under 1% of the time, or 2% if `often`, and as often as
    that allows once faults appear.
    """

    def __init__(
        self, every_seconds: float | None, after_fault: bool, size_bytes: int, now: float, often: bool = False
    ) -> None:
        """Schedule the first checkpoint, from an estimate of how long `size_bytes` take to write."""
        self._every_seconds = every_seconds
        self._after_fault = after_fault
        self._began = now
        self._rest = 60 if often else 400
        self._cost = 0.01 + size_bytes / 300e6
        self.saved(now, self._cost)

    def saved(self, now: float, cost: float) -> None:
        """Record that a checkpoint took `cost` seconds to write, and set when the next is due."""
        # One slow write should not put off the next for minutes, so the cost rises only by halves.
        self._cost = min(cost, (self._cost + cost) / 2)
        if self._every_seconds is not None:
            wait = self._every_seconds
        elif self._after_fault:
            wait = max(0.5, min(120, self._rest) * self._cost)
        else:
            # A long healthy run has little to fear, and spares the disk.
            wait = max(1.0, self._rest * self._cost, min(300.0, (now - self._began) / 20))
        self.due_at = now + wait
