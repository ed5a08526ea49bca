"""What each fit call of a script did, kept so that after a restart its steps need not be computed again.

A recording is a list of entries, one for each step and each end of a pass. It is written a stretch at a time, into
`steps/`. The call's checkpoint says how many entries count, and holds the state at the last training step of them.
"""

from __future__ import annotations

import dataclasses
import shutil
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from macml.callbacks.events import JobEnded
from macml.runner.records import checkpoint_files, file_names
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.script.calls import format_2
from macml.runner.worker.script.calls.identity import Identity, digest
from macml.runner.worker.state import checkpoint
from macml.runner.worker.state.checkpoint import Checkpoint
from macml.runner.worker.state.origin import sources_digest
from macml.runner.worker.state.training_state import Arrays, Mismatch

MOST_FITS = 500
MOST_BYTES = 20 << 30
_MOST_OF_THE_DISK = 0.5
_MOST_BYTES_IN_MEMORY = 256 << 20
_NO_ARRAYS = "/"


class Entry(NamedTuple):
    kind: str
    """A "train" or "test" step, "no data" where one found none, or the "end" of a pass."""
    steps: int = 0
    logs: Any = None
    batch: int | None = None
    """The digest of what the step was given."""


class Recordings:
    """Numbers the fit calls, and finds the recording that each may take up."""

    def __init__(self, guard: Guard) -> None:
        self._guard, self.folder = guard, guard.folder / file_names.STEPS
        self.next_fit = 0
        self._sources: str | None = None
        self._bytes = sum(path.stat().st_size for path in self._files())
        self._budget = min(
            MOST_BYTES, _MOST_OF_THE_DISK * (shutil.disk_usage(guard.folder).free + self._bytes)
        )

    def _files(self) -> list[Path]:
        return [*self.folder.glob("*.npz"), *checkpoint_files.on_disk(self._guard.folder).values()]

    @property
    def later_fits(self) -> list[int]:
        return sorted(
            {fit for fit, _ in checkpoint_files.on_disk(self._guard.folder) if fit >= self.next_fit}
        )

    @property
    def sources(self) -> str:
        """A digest of the user's code, as far as it had been imported at its first fit call."""
        self._sources = self._sources or digest(
            [sources_digest(job := self._guard.assignment.job), job.traits]
        )
        return self._sources

    def is_edited_since(self, stored: Checkpoint) -> bool:
        return stored.record.get("sources", self.sources) != self.sources

    def stored(self, fit: int) -> Checkpoint | None:
        found = checkpoint.load_latest(self._guard.folder, fit, self._guard.report)
        return found and Checkpoint(format_2.upgraded(found.record), found.arrays)

    def of_format(self, version: int) -> Checkpoint | None:
        """The next call's checkpoint, if it has that format."""
        paths = [
            path
            for (fit, _), path in checkpoint_files.on_disk(self._guard.folder).items()
            if fit == self.next_fit
        ]
        head = checkpoint.read(paths[-1], prefix=_NO_ARRAYS) if paths else None
        return self.stored(self.next_fit) if head and head.record["format"] == version else None

    def find(self, identity: Identity) -> tuple[int, Checkpoint | None]:
        """The call's number, and its checkpoint. A script may skip calls that it had made, so later ones count."""
        candidates = self.later_fits
        for fit in candidates:
            found = self.stored(fit)
            if (
                found
                and "identity" in found.record
                and identity.takes_up(Identity(**found.record["identity"]))
            ):
                self.next_fit = fit + 1
                return fit, found
        if candidates:
            self._guard.say_once(
                f"Fit call {self.next_fit + 1} has another model or other data than before the restart, so it "
                "trains from the start. Seed what the script draws at random, and it can go on instead."
            )
        self.discard_from(self.next_fit)
        return self.take_number(), None

    def take_number(self) -> int:
        self.next_fit += 1
        return self.next_fit - 1

    def discard_from(self, fit: int) -> None:
        checkpoint_files.discard(self._guard.folder, lambda place: place[0] >= fit)
        for path in self.folder.glob("fit-*.npz"):
            if int(path.name.split("-")[1]) >= fit:
                self._bytes -= path.stat().st_size
                path.unlink()

    def why_again(self, fit: int, cause: str) -> str:
        return f"Fit call {fit + 1} is not as it was before the restart ({cause}), so it trains again."

    def start_again(self, fit: int, cause: str) -> NoReturn:
        """The script has already been shown a past that was not this call's, so only a new process will do."""
        self._guard.say_once(self.why_again(fit, cause))
        self.discard_from(fit)
        self._guard.link.leave(JobEnded(finished=False, again=True))

    def has_room(self, fit: int, arrays: Arrays) -> bool:
        """Whether these may be kept for good as well. If so, they count from now on."""
        if fit >= MOST_FITS:
            self._guard.say_once(f"Only a script's first {MOST_FITS} fit calls get checkpoints.")
            return False
        self._bytes += sum(array.nbytes for array in arrays.values())
        if self._bytes > self._budget:
            self._guard.say_once(
                f"The states that the script's callbacks would need again have outgrown {self._budget / 2**30:.3g} GB, "
                "so no more checkpoints are written. After a fault, what follows is trained again."
            )
        return self._bytes <= self._budget


def checkpoint_of(identity: Identity, arrays: Arrays, **facts: Any) -> Checkpoint:
    return Checkpoint(
        {"format": checkpoint.LATEST_FORMAT, "identity": dataclasses.asdict(identity), **facts}, arrays
    )


class Recording:
    def __init__(self, recordings: Recordings, fit: int, identity: Identity) -> None:
        self._recordings, self.fit, self._identity = recordings, fit, identity
        self.to_replay: list[Entry] = []
        self.length = 0
        """The entries so far, replayed or new."""
        self._places: dict[int, Path | Arrays] = {}
        self._parts = self._unwritten_bytes = 0
        self._entries: list[Entry] = []
        self._states: dict[int, Arrays] = {}
        self._is_open = True

    def take_up(self, stored: Checkpoint) -> bool:
        """Returns whether all of it could be read."""
        entries: list[Entry] = []
        places: dict[int, Path | Arrays] = {}
        for number in range(stored.record["parts"]):
            if (part := checkpoint.read(self._path(number), prefix=_NO_ARRAYS)) is None:
                return False
            first = part.record["first"]
            entries[first:] = [Entry(*entry) for entry in part.record["entries"]]
            places = {at: path for at, path in places.items() if at < first}
            places |= dict.fromkeys(part.record["states"], self._path(number))
        self.to_replay, self._parts = entries[: stored.record["entries"]], stored.record["parts"]
        self._places = places | {stored.record["state_at"]: stored.arrays}
        return True

    def begin_with(self, entries: list[Entry], arrays: Arrays) -> None:
        """Replay these, which no part holds yet, and then load the state."""
        self.to_replay, self._entries, self._places = entries, list(entries), {len(entries) - 1: arrays}

    @property
    def is_replaying(self) -> bool:
        return self.length < len(self.to_replay)

    def replay(self) -> tuple[Entry, Arrays | None]:
        entry, place = self.to_replay[self.length], self._places.pop(self.length, None)
        self.length += 1
        if isinstance(place, Path):
            if (part := checkpoint.read(place, prefix=f"{self.length - 1}/")) is None:
                raise Mismatch(f"{place.name} is damaged")
            return entry, part.arrays
        return entry, place

    def add(self, entry: Entry) -> None:
        self.length += 1
        if self._is_open:
            self._entries.append(entry)

    def close(self) -> None:
        """Nothing more can be recorded. A restart goes on from the last checkpoint."""
        self._is_open = False

    def keep(self, index: int, arrays: Arrays) -> None:
        """The state that a replay must load after this entry."""
        self._is_open = self._is_open and self._recordings.has_room(self.fit, arrays)
        if self._is_open:
            self._states[index] = arrays
            self._unwritten_bytes += sum(array.nbytes for array in arrays.values())
            if self._unwritten_bytes > _MOST_BYTES_IN_MEMORY:
                self._write_part()

    def checkpoint(self, arrays: Arrays, state_at: int, *, whole: bool, **more: Any) -> Checkpoint | None:
        """Unless it is `whole`, what follows the entry `state_at` will be computed again."""
        self._is_open = self._is_open and self._recordings.has_room(self.fit, arrays if whole else {})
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
        arrays = {f"{index}/{name}": a for index, state in self._states.items() for name, a in state.items()}
        entries = [entry._replace(logs=_as_json(entry.logs)) for entry in self._entries]
        record = {"first": self.length - len(entries), "entries": entries, "states": list(self._states)}
        checkpoint.write(
            Checkpoint({"format": checkpoint.LATEST_FORMAT, **record}, arrays), self._path(self._parts)
        )
        self._parts, self._entries, self._states = self._parts + 1, [], {}
        self._unwritten_bytes = 0

    def _path(self, part: int) -> Path:
        return self._recordings.folder / f"fit-{self.fit}-part-{part:06d}.npz"


def _as_json(logs: Any) -> Any:
    return logs and {
        name: value if isinstance(value, float) else [np.asarray(value).tolist(), np.asarray(value).dtype.str]
        for name, value in logs.items()
    }


def from_json(logs: Any) -> dict[str, Any]:
    return {
        name: np.array(*value) if isinstance(value, list) else value for name, value in (logs or {}).items()
    }


def can_be_recorded(logs: dict[str, Any]) -> bool:
    return all(isinstance(value, float) or np.asarray(value).dtype.kind in "biuf" for value in logs.values())
