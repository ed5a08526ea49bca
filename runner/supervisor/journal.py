"""Where every event goes: to `events.jsonl`, into the story and `summary.json`, and on to the readers."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from pathlib import Path

from macml.callbacks import events as e
from macml.runner.records import checkpoint_files, file_names
from macml.runner.records.files import flush_the_drive, write_json
from macml.runner.records.run_folder import story_of

_CHANGE_THE_SUMMARY = (e.RunStarted, e.AttemptStarted, e.PlanApplied, e.AttemptEnded, e.Tracked, e.RunEnded)
_RESERVE_BYTES = 256 * 1024


class Journal:
    def __init__(self, folder: Path, readers: Sequence[e.Report] = ()) -> None:
        self.folder = folder
        self.story = story_of(folder)
        self.readers = list(readers)
        self.disk_error: OSError | None = None
        self._lock = threading.RLock()  # The MLflow thread publishes too.
        self._file = (folder / file_names.EVENTS).open("a+b", buffering=0)
        if self._file.tell() and os.pread(self._file.fileno(), 1, self._file.tell() - 1) != b"\n":
            self._file.write(b"\n")
        # Given up when the disk fills, so that there is still room to say so.
        self._reserve = folder / file_names.RESERVE
        self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))

    def publish(self, event: e.Event) -> None:
        with self._lock:
            if self._file.closed:
                return
            if not isinstance(event, e.Printed):
                self.story.add(event)
                self._store(event)
            for reader in self.readers:
                reader(event)
            if isinstance(event, e.CheckpointSaved) and self.disk_error is None:
                if self.story.trust.committed == (event.fit, event.step):
                    self.publish(e.Committed(event.step, event.fit))
                self._prune()

    def _prune(self) -> None:
        wanted = self.story.trust.places
        checkpoint_files.discard(self.folder, lambda place: place < max(wanted) and place not in wanted)

    def close(self) -> None:
        with self._lock:
            self._file.close()
            self._reserve.unlink(missing_ok=True)

    def _store(self, event: e.Event) -> None:
        line = e.encode(event).encode() + b"\n"
        try:
            self._write(line, event)
        except OSError as error:
            self.disk_error = self.disk_error or error
            self._reserve.unlink(missing_ok=True)
            try:
                self._write(b"\n" + line, event)
            except OSError:
                return

    def _write(self, line: bytes, event: e.Event) -> None:
        while line:
            line = line[self._file.write(line) :]
        if isinstance(event, e.CheckpointSaved):
            # A checkpoint counts only once the journal names it, also after a power cut.
            flush_the_drive(self._file.fileno())
        if isinstance(event, _CHANGE_THE_SUMMARY):
            write_json(self.folder / file_names.SUMMARY, self.story.summary(str(self.folder)).to_json())
