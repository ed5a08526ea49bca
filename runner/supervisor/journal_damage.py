"""Notices that `events.jsonl` has lost lines, and saves the checkpoints that those lines named."""

from __future__ import annotations

import json
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from macml.callbacks import events as e
from macml.runner.policy.trust import Place
from macml.runner.records import checkpoint_files, file_names
from macml.runner.records.run_folder import our_file, read_events
from macml.runner.records.story import Story


class JournalDamage:
    """Create it before anything is added to the journal, since it reads the folder only then."""

    def __init__(self, folder: Path, story: Story) -> None:
        on_disk, events = checkpoint_files.on_disk(folder), list(read_events(folder))
        named = {(event.fit, event.step) for event in events if isinstance(event, e.CheckpointSaved)}
        self._unnamed = {
            at: path for at, path in on_disk.items() if at > story.resume_point and at not in named
        }
        # A checkpoint is deleted only after the journal has named a later one.
        was_overtaken = bool(self._unnamed and story.trust.saved) and story.resume_point not in on_disk
        self.finding = _unreadable_line(folder / file_names.EVENTS)
        if was_overtaken or _summary_knows_more(folder, story, events):
            self.finding = f"{file_names.EVENTS} has been cut short."

    def recovered_events(self) -> Iterator[e.Event]:
        """The events that make those checkpoints count. They belong at the start of an attempt."""
        found, self._unnamed = self._unnamed if self.finding else {}, {}
        proofs: dict[Place, bool | None] = {at: _ran_on_the_cpu_alone(path) for at, path in found.items()}
        if False in proofs.values():
            yield e.LeftUnchecked(
                f"the record of the checks behind a checkpoint was lost from {file_names.EVENTS}"
            )
        for (fit, step), proof in proofs.items():
            if proof is not None:
                yield e.CheckpointSaved(step, 0.0, True, fit)


def _unreadable_line(path: Path) -> str | None:
    """The first damaged line since the last resume. That resume has reported the earlier ones."""
    finding = None
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else (), 1):
        try:
            if line and json.loads(line)["event"] == e.RunStarted.__name__:
                finding = None
        except (ValueError, KeyError, TypeError):
            finding = finding or f"{path.name} is damaged or cut short at line {number:,}."
    return finding


def _summary_knows_more(folder: Path, story: Story, events: list[e.Event]) -> bool:
    """summary.json is written from the journal, so if it is ahead, the journal has lost lines."""
    try:
        summary = json.loads(our_file(folder, file_names.SUMMARY).read_bytes())
        extra_attempts = len(summary["attempts"]) - len(story.attempts)
        has_ended = summary["status"] != "running"
    except (OSError, ValueError, KeyError, TypeError):
        return False
    since_the_last_attempt = max(
        (n for n, one in enumerate(events) if isinstance(one, e.AttemptStarted)), default=0
    )
    end_is_lost = has_ended and not any(
        isinstance(one, e.RunEnded) for one in events[since_the_last_attempt:]
    )
    return extra_attempts > 0 or (extra_attempts == 0 and end_is_lost)


def _ran_on_the_cpu_alone(path: Path) -> bool | None:
    """Whether the checkpoint says so. Without the journal, no GPU step counts as checked. None if damaged."""
    import numpy as np

    try:
        with path.open("rb") as file, np.load(file) as stored:
            record = json.loads(stored["record"].tobytes())
            return None if stored.zip.testzip() else record.get("cpu_alone") is True
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, KeyError, RuntimeError):
        return None
