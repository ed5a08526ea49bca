"""What one fit call of a script did, kept so that after a restart its steps need not be computed again.

A recording is a list of entries, one for each step and each end of a pass. It is written a stretch at a time, into
`steps/`. The call's checkpoint says how many entries count, and holds the state at the last training step of them.
"""

from __future__ import annotations

import dataclasses
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from macml.runner.records import checkpoint_files, file_names, migrations
from macml.runner.worker.script.calls.identity import Identity
from macml.runner.worker.state import checkpoint
from macml.runner.worker.state.checkpoint import Checkpoint
from macml.runner.worker.state.training_state import Arrays, Mismatch

MOST_FITS = 500
MOST_BYTES = 20 << 30
_MOST_OF_THE_DISK = 0.5
_MOST_BYTES_IN_MEMORY = 256 << 20
NO_ARRAYS = "/"
"""As the prefix for `checkpoint.read`, it selects none of the arrays."""


class RecordedEntry(NamedTuple):
    """One call of a step function, or the end of a pass."""

    kind: str
    """A "train" or "test" step, "no data" where one found none, or the "end" of a pass."""
    steps: int = 0
    logs: Any = None
    batch: int | None = None
    """The digest of what the step was given."""


class RecordingStorage:
    """The files of a run's recordings, and the room that they may take."""

    def __init__(self, run_folder: Path, say_once: Callable[[str], None]) -> None:
        self._run_folder = run_folder
        self._folder = run_folder / file_names.STEPS
        self._say_once = say_once
        files = [*self._folder.glob("*.npz"), *checkpoint_files.on_disk(run_folder).values()]
        self._bytes = sum(path.stat().st_size for path in files)
        self._budget = min(MOST_BYTES, _MOST_OF_THE_DISK * (shutil.disk_usage(run_folder).free + self._bytes))

    def part_path(self, fit: int, part: int) -> Path:
        """Return the file of one stretch of a call's recording."""
        return self._folder / f"fit-{fit}-part-{part:06d}.npz"

    def discard_from(self, fit: int) -> None:
        """Delete the checkpoints and recordings of this call and of all later ones."""
        checkpoint_files.discard(self._run_folder, lambda place: place[0] >= fit)
        for path in self._folder.glob("fit-*.npz"):
            if int(path.name.split("-")[1]) >= fit:
                self._bytes -= path.stat().st_size
                path.unlink()

    def reserve(self, fit: int, arrays: Arrays) -> bool:
        """Count these arrays as kept for good, and return whether there is room for them."""
        if fit >= MOST_FITS:
            self._say_once(f"Only a script's first {MOST_FITS} fit calls get checkpoints.")
            return False
        self._bytes += sum(array.nbytes for array in arrays.values())
        if self._bytes > self._budget:
            self._say_once(
                f"The states that the script's callbacks would need again have outgrown {self._budget / 2**30:.3g} GB, "
                "so no more checkpoints are written. After a fault, what follows is trained again."
            )
        return self._bytes <= self._budget


def checkpoint_of(identity: Identity, arrays: Arrays, **facts: Any) -> Checkpoint:
    """Build a script's checkpoint from the call's identity, its state and further facts for the record."""
    return Checkpoint(
        {"format": migrations.SCRIPT_CHECKPOINT.current, "identity": dataclasses.asdict(identity), **facts},
        arrays,
    )


class Recording:
    """The entries of one fit call: first those that are replayed, and then those that are added."""

    def __init__(self, storage: RecordingStorage, fit: int, identity: Identity) -> None:
        self._storage = storage
        self.fit = fit
        self._identity = identity
        self.to_replay: list[RecordedEntry] = []
        self.length = 0
        """The entries so far, replayed or new."""
        self._places: dict[int, Path | Arrays] = {}
        self._parts = 0
        self._unwritten_bytes = 0
        self._entries: list[RecordedEntry] = []
        self._states: dict[int, Arrays] = {}
        self._is_open = True

    def load(self, stored: Checkpoint) -> bool:
        """Read the entries that a checkpoint counts, to be replayed. Returns whether all could be read."""
        entries: list[RecordedEntry] = []
        places: dict[int, Path | Arrays] = {}
        for number in range(stored.record["parts"]):
            if (part := checkpoint.read(self._storage.part_path(self.fit, number), prefix=NO_ARRAYS)) is None:
                return False
            first = part.record["first"]
            entries[first:] = [RecordedEntry(*entry) for entry in part.record["entries"]]
            places = {at: path for at, path in places.items() if at < first}
            places |= dict.fromkeys(part.record["states"], self._storage.part_path(self.fit, number))
        self.to_replay = entries[: stored.record["entries"]]
        self._parts = stored.record["parts"]
        self._places = places | {stored.record["state_at"]: stored.arrays}
        return True

    def begin_with(self, entries: list[RecordedEntry], arrays: Arrays) -> None:
        """Replay these entries, which no file holds yet, and load `arrays` after the last."""
        self.to_replay = entries
        self._entries = list(entries)
        self._places = {len(entries) - 1: arrays}

    @property
    def is_replaying(self) -> bool:
        """Whether any entry is left to replay."""
        return self.length < len(self.to_replay)

    def replay(self) -> tuple[RecordedEntry, Arrays | None]:
        """Return the next entry to replay, and the state that was kept after it, if any."""
        entry = self.to_replay[self.length]
        place = self._places.pop(self.length, None)
        self.length += 1
        if isinstance(place, Path):
            if (part := checkpoint.read(place, prefix=f"{self.length - 1}/")) is None:
                raise Mismatch(f"{place.name} is damaged")
            return entry, part.arrays
        return entry, place

    def add(self, entry: RecordedEntry) -> None:
        """Append an entry for something that has just been computed."""
        self.length += 1
        if self._is_open:
            self._entries.append(entry)

    def close(self) -> None:
        """Record nothing more, so that a restart goes on from the last checkpoint."""
        self._is_open = False

    def keep(self, index: int, arrays: Arrays) -> None:
        """Keep the state that a replay must load after the entry with this index."""
        self._is_open = self._is_open and self._storage.reserve(self.fit, arrays)
        if self._is_open:
            self._states[index] = arrays
            self._unwritten_bytes += sum(array.nbytes for array in arrays.values())
            if self._unwritten_bytes > _MOST_BYTES_IN_MEMORY:
                self._write_part()

    def checkpoint(self, arrays: Arrays, state_at: int, *, whole: bool, **more: Any) -> Checkpoint | None:
        """Write the new entries, and return a checkpoint of `arrays`, or None if the recording is closed.

        Unless the call is `whole`, what follows the entry `state_at` will be computed again.
        """
        self._is_open = self._is_open and self._storage.reserve(self.fit, arrays if whole else {})
        if not self._is_open:
            return None
        self._write_part()
        facts = {
            "parts": self._parts,
            "entries": self.length if whole else state_at + 1,
            "state_at": state_at,
        }
        return checkpoint_of(self._identity, arrays, whole=whole, **facts, **more)

    def _write_part(self) -> None:
        """Write the entries and states that are in memory as the next file of the recording."""
        arrays = {f"{index}/{name}": a for index, state in self._states.items() for name, a in state.items()}
        entries = [entry._replace(logs=_as_json(entry.logs)) for entry in self._entries]
        record = {"first": self.length - len(entries), "entries": entries, "states": list(self._states)}
        checkpoint.write(
            Checkpoint({"format": migrations.SCRIPT_CHECKPOINT.current, **record}, arrays),
            self._storage.part_path(self.fit, self._parts),
        )
        self._parts += 1
        self._entries = []
        self._states = {}
        self._unwritten_bytes = 0


def _as_json(logs: Any) -> Any:
    """Return a step's logs as plain values, with each array as its list and its dtype."""
    return logs and {
        name: value if isinstance(value, float) else [np.asarray(value).tolist(), np.asarray(value).dtype.str]
        for name, value in logs.items()
    }


def from_json(logs: Any) -> dict[str, Any]:
    """Rebuild a step's logs from their stored form."""
    return {
        name: np.array(*value) if isinstance(value, list) else value for name, value in (logs or {}).items()
    }


def can_be_recorded(logs: dict[str, Any]) -> bool:
    """Return whether all of a step's logs are numbers."""
    return all(isinstance(value, float) or np.asarray(value).dtype.kind in "biuf" for value in logs.values())
