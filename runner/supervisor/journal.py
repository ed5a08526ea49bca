"""Where every event goes: to `events.jsonl`, into the story and `summary.json`, and on to the readers."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from macml.callbacks import events as e
from macml.runner.records import checkpoint_files, file_names
from macml.runner.records.files import flush_the_drive, write_json
from macml.runner.records.run_folder import our_file, story_of
from macml.runner.records.secrets import Secrets

_CHANGE_THE_SUMMARY = (e.RunStarted, e.AttemptStarted, e.PlanApplied, e.AttemptEnded, e.Tracked, e.RunEnded)
_RESERVE_BYTES = 256 * 1024


class Journal:
    """Stores a run's events, and hands each to its readers."""

    def __init__(
        self, folder: Path, readers: Sequence[e.Report] = (), secrets: Secrets | None = None
    ) -> None:
        self.folder = folder
        self.secrets = secrets or Secrets({})
        self.story = story_of(folder)
        self.readers = list(readers)
        self.disk_error: OSError | None = None
        self._lock = threading.RLock()  # The MLflow thread publishes too.
        self._held: list[e.Event] | None = None
        self._on_release: Callable[[int | None], None] = lambda step: None
        self._file = (folder / file_names.EVENTS).open("a+b", buffering=0)
        size = self._file.tell()
        self._ends_torn = bool(size) and os.pread(self._file.fileno(), 1, size - 1) != b"\n"
        # Given up when the disk fills, so that there is still room to say so.
        self._reserve = folder / file_names.RESERVE
        try:
            self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))
        except OSError:
            self.close()
            raise

    @property
    def is_held(self) -> bool:
        """Whether events are being kept in memory until a worker accepts the job."""
        return self._held is not None

    def hold(self, on_release: Callable[[int | None], None]) -> None:
        """Store nothing until a worker has accepted the job, so that one which it refuses leaves no trace.

        `on_release` gets the step that the worker starts from, or None if the run ends before that.
        """
        self._held = []
        self._on_release = on_release

    def publish(self, event: e.Event) -> None:
        """Add an event to the story, store it, show it to the readers, and delete checkpoints that it makes needless."""
        with self._lock:
            if self._file.closed:
                return
            if isinstance(event, e.SecretsFound):
                self.secrets.learn(event.secrets)
                return
            if isinstance(event, e.AttemptEnded):
                self._hide_learned_secrets_in_logs()
            if self.is_held and isinstance(event, e.FitStarted | e.RunEnded):
                self._release(event.first_step if isinstance(event, e.FitStarted) else None)
            event = self.secrets.hide_in(event)
            if not isinstance(event, e.Printed):
                self.story.add(event)
                if self._held is None:
                    self._store(event)
                else:
                    self._held.append(event)
            for reader in self.readers:
                reader(event)
            if isinstance(event, e.CheckpointSaved) and self.disk_error is None:
                if self.story.trust.committed == (event.fit, event.step):
                    self.publish(e.Committed(event.step, event.fit))
                if not self.is_held:
                    self._prune()

    def _hide_learned_secrets_in_logs(self) -> None:
        """Take out of the attempts' logs the secrets that were printed before the worker had told of them."""
        if not self.secrets.has_learned:
            return
        for path in (self.folder / file_names.LOGS).glob("attempt-*.log"):
            with contextlib.suppress(OSError):
                text = path.read_bytes().decode(errors="surrogateescape")
                if (hidden := self.secrets.hide(text)) != text:
                    path.write_bytes(hidden.encode(errors="surrogateescape"))

    def _release(self, step: int | None) -> None:
        """Store the events that were held back, and tell the holder the step that the worker starts from."""
        held = self._held or []
        self._held = None
        for event in held:
            self._store(event, with_summary=False)
        try:
            self._write_summary()
            self._on_release(step)
        except OSError as error:
            self.disk_error = self.disk_error or error

    def _prune(self) -> None:
        """Delete the checkpoints that no attempt can need any more."""
        wanted = self.story.trust.places
        checkpoint_files.discard(self.folder, lambda place: place < max(wanted) and place not in wanted)
        checkpoint_files.discard_uncounted(self.folder, lambda place: place <= self.story.resume_point)

    def close(self) -> None:
        """Close the file, and give up the room that was reserved on the disk."""
        with self._lock:
            self._file.close()
            self._reserve.unlink(missing_ok=True)

    def _store(self, event: e.Event, with_summary: bool = True) -> None:
        """Append an event to the file. If the disk is full, free the reserve and try once more."""
        line = e.encode(event).encode() + b"\n"
        for _ in range(2):
            try:
                self._write(b"\n" * self._ends_torn + line, event)
                self._ends_torn = False
                line = b""
                if with_summary and isinstance(event, _CHANGE_THE_SUMMARY):
                    self._write_summary()
                return
            except OSError as error:
                self.disk_error = self.disk_error or error
                self._ends_torn = True
                self._reserve.unlink(missing_ok=True)

    def _write(self, line: bytes, event: e.Event) -> None:
        """Write one line, and flush it to the drive if it names a checkpoint."""
        while line:
            line = line[self._file.write(line) :]
        if isinstance(event, e.CheckpointSaved):
            # A checkpoint counts only once the journal names it, also after a power cut.
            flush_the_drive(self._file.fileno())

    def _write_summary(self) -> None:
        """Write `summary.json` from the story, unless the user's code has taken that name."""
        path = our_file(self.folder, file_names.SUMMARY)
        with contextlib.suppress(FileNotFoundError, ValueError):
            present = json.loads(path.read_bytes())
            if not (isinstance(present, dict) and {"format", "attempts"} <= present.keys()):
                return  # A config's own code has written a file of this name, and it is not ours to replace.
        write_json(path, self.story.summary(str(self.folder)).to_json())
