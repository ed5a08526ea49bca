"""The index of stored formats, and the only code that compares their numbers.

What a released version has stored must open in every later one. Each reader hands its record to `upgrade`, which
applies the format's steps in order, so all other code sees only current records. A record from a later release is
never guessed at: `upgrade` raises `LaterFormat`, and the reader leaves the file alone.

To change a format, append one step to its row at the end of this file. Never change a step that has been released.
The rules by which an older model reads its input cannot be migrated, and are in `codec/`.

Every Python child of a script imports this module, so it imports little.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Record = dict[str, Any]

ANY_DATA = ""
"""Stands for the data of a fit call whose checkpoint did not record it."""


class LaterFormat(Exception):
    """A record was written by a later release than this one."""

    def __init__(self, number: int) -> None:
        super().__init__(f"format {number}, from a later macml-train")


@dataclass(frozen=True)
class StoredFormat:
    """One kind of stored record, with the steps that lead from its format 1 to the current one."""

    steps: tuple[Callable[[Record], Record], ...] = ()

    @property
    def current(self) -> int:
        """The number of the format that this release writes."""
        return len(self.steps) + 1

    def upgrade(self, record: Record) -> Record:
        """Return the record in the current format. Raises LaterFormat if a later release wrote it."""
        number = record["format"]
        if number > self.current:
            raise LaterFormat(number)
        for step in self.steps[number - 1 :]:
            record = step(record)
        return record | {"format": self.current}

    def upgrade_lines(self, records: list[Record]) -> list[Record]:
        """Return the lines of a log in the current format, without those that a later release wrote."""
        return [self.upgrade(record) for record in records if record["format"] <= self.current]


def _unchanged(record: Record) -> Record:
    """Return the record as it is, for a format that only added optional fields."""
    return record


def _mark_checkpoint_without_steps(record: Record) -> Record:
    """Note that a script's checkpoint holds its callbacks' state in place of a record of the steps."""
    return record | {"has_no_steps": True}


def _accept_any_data(record: Record) -> Record:
    """Drop the guess at its code by which a fit call was known. Only the logs of its first step test it now."""
    if "identity" not in record or "turn" in record:
        return record
    return record | {"identity": record["identity"] | {"call": ANY_DATA}}


def _add_empty_provenance(record: Record) -> Record:
    """Note that a script's checkpoint does not say which code and which inputs led up to it."""
    has_finished = record.get("whole", "finished" in record)
    return {"seconds": 0.0} | record | {"provenance": None, "is_unfinished": not has_finished}


def _name_the_backup(record: Record) -> Record:
    """Give a line of the undo log the name of its backup, which used to follow from its absolute path."""
    if not record.get("found"):
        return record
    key = json.dumps([record["path"], record["found"]])
    return record | {"backup": hashlib.sha256(key.encode()).hexdigest()[:24]}


JOB = StoredFormat()
CONFIG_SWEEP = StoredFormat()
SCRIPT_SWEEP = StoredFormat((_unchanged, _unchanged))
"""Format 2 added the script, and the trials of format 3 run the copy in `source/`. It reads a config's sweep too."""
SCRIPT_CHECKPOINT = StoredFormat((_mark_checkpoint_without_steps, _accept_any_data, _add_empty_provenance))
UNDO_LOG = StoredFormat((_name_the_backup,))
LEFTOVERS = StoredFormat((_unchanged,))
"""The paths of format 2 are relative to the project."""
EXPORT = StoredFormat()
SOURCE_INDEX = StoredFormat()
REMEMBERED_REMEDIES = StoredFormat()
