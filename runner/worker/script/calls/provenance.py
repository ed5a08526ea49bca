"""What led up to a checkpoint: the code that had run, and the files and environment variables that had been read.

Computing a step again shows little, since an edit may act only in a later epoch, in validation or in a callback. So each
checkpoint stores its provenance. When a later command reaches the same call, it works out its own in the same way, and
may replay the recorded steps only if the two agree. A restart within one command runs the stored code on files that
were put back, so it needs no such test.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from types import CodeType
from typing import Any

from macml.runner.records import file_names, json_lines
from macml.runner.records.input_log import InputComparison
from macml.runner.records.protocol import ScriptAttempt
from macml.runner.worker.script.files.recorder import Recorder
from macml.runner.worker.script.running.code_reach import StackEntry
from macml.runner.worker.script.running.stored_code import StoredCode

current: Provenance | None = None
"""That of this process, whose hooks are as global. It is None where the user's code is not recorded."""


@dataclass(frozen=True)
class CallStart:
    """Where the script stood as a fit call or a `macml.runner.steps` loop began."""

    stack: tuple[StackEntry, ...]
    log_length: int


class Provenance:
    """Describes what has led up to a call of this attempt, and compares that with a stored description."""

    def __init__(self, code: StoredCode, files: Recorder, attempt: ScriptAttempt, seed: int) -> None:
        self._code = code
        self._files = files
        self._attempt = attempt
        self._seed = seed
        self._stacks: set[tuple[StackEntry, ...]] = set()
        self._repeating: set[CodeType] = set()
        self._comparisons: dict[str, InputComparison] = {}
        self._digests: dict[object, dict[str, str]] = {}
        self.code_without_source: str | None = None
        """A digest of the code that `macml.runner.fit` has sent by value."""

    def start_call(self) -> CallStart:
        """Note that a fit call or a loop begins at the present place in the user's code."""
        frames = self._code.running_frames()
        stack = [self._code.entry_for(frame) for frame in frames]
        # A library, such as Optuna, may call one function many times with no loop that we could see. Then the same
        # stack comes again, and the rest of each function that a library has called may have run.
        if tuple(stack) in self._stacks:
            self._repeating.update(
                frame.f_code for caller, frame in pairwise(frames) if frame.f_back is not caller
            )
        self._stacks.add(tuple(stack))
        stack = [
            entry._replace(may_have_run_before=frame.f_code in self._repeating)
            for entry, frame in zip(stack, frames, strict=True)
        ]
        return CallStart(tuple(stack), self._files.inputs.note_call_start())

    def describe(self, start: CallStart) -> dict[str, Any]:
        """Return the provenance of a checkpoint that is written now, as plain values."""
        return {
            "command": self._attempt.command,
            "seed": self._seed,
            "code": self._code_digests(start, []),
            "code_without_source": self.code_without_source,
            "input_log": self._files.inputs.log.name,
            "call_start": start.log_length,
            "log_length": self._files.inputs.flush(),
            "loop_wrote_files": self._files.changes_in_loops > 0,
        }

    def find_change(self, start: CallStart, stored: dict[str, Any]) -> str | None:
        """Say in a few words what is not as it was when `stored` was described, or return None if all is."""
        if stored["command"] == self._attempt.command:
            return None
        if stored["seed"] != self._seed:
            return "the seed has changed"
        if stored["code_without_source"] != self.code_without_source:
            return "the code of the model or of a callback has changed"
        digests = self._code_digests(start, list(stored["code"]))
        edited = [unit for unit, digest in digests.items() if stored["code"].get(unit) != digest]
        if edited:
            return f"code that had run has changed in {edited[0]}"
        if stored["loop_wrote_files"] and self._attempt.is_rerun:
            return "the iterations that a hand-written loop would skip write files"
        return self._find_changed_input(stored)

    def carry_over(self, stored: dict[str, Any]) -> None:
        """Count what a loop had read in the turns that this attempt skips as read by this attempt too."""
        with self._files.paths.unobserved():
            lines = json_lines.read_lines(self._log_of(stored), stored["call_start"], stored["log_length"])
        self._files.inputs.carry_over(lines)

    def _find_changed_input(self, stored: dict[str, Any]) -> str | None:
        """Compare the files and variables that led up to a checkpoint with those of this attempt."""
        inputs, log = self._files.inputs, self._log_of(stored)
        comparison = self._comparisons.get(log.name)
        if comparison is None or comparison.recorded_up_to > stored["call_start"]:
            comparison = InputComparison(log, inputs.log, self._files.paths.project)
            self._comparisons[log.name] = comparison
        # The cells of a notebook are named "cell 3 of NAME".
        sources = {*stored["code"], *(unit.partition(" of ")[2] for unit in stored["code"])}
        inputs.flush()
        with self._files.paths.unobserved():
            return comparison.first_difference(stored["call_start"], stored["log_length"], sources)

    def _log_of(self, stored: dict[str, Any]) -> Path:
        """Return the path of the input log that a stored provenance refers to."""
        return self._files.paths.run_folder / file_names.INPUT_LOGS / stored["input_log"]

    def _code_digests(self, start: CallStart, more_units: list[str]) -> dict[str, str]:
        """Return a digest, for each file or cell, of the code that can have run by the end of the call."""
        key = (start.stack, frozenset([*self._code.units, *more_units]))
        if key not in self._digests:
            self._digests[key] = self._code.reach(start.stack, more_units).digests()
        return self._digests[key]
