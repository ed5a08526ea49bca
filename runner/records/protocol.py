"""What passes between the supervisor and a worker, apart from events."""

from __future__ import annotations

import dataclasses
import enum
import json
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from macml.runner.policy.plan import Plan
from macml.runner.records import file_names
from macml.runner.records.job import Job

STOP = "stop"
INTERRUPT = "interrupt"
"""Ctrl-C, for a job that may catch it."""
GO_ON = "go_on"


@dataclass(frozen=True)
class ScriptAttempt:
    """What a worker that runs the user's code must know of its command."""

    command: str = ""
    """A key that all attempts of one command share."""
    number: int = 0
    """How many attempts the command has made before this one."""
    is_rerun: bool = False
    rewinds_stdout: bool = False
    """Standard output is a file that a restart cuts back, so what skipped turns printed must be printed again."""
    adds_epochs: bool = False
    """The user has asked to go on from the checkpoint for more epochs, so training from the start will not do."""

    def log_in(self, folder: Path, number: int | None = None) -> Path:
        """Return the input log of this attempt, or of the command's attempt with another `number`."""
        return (
            folder
            / file_names.INPUT_LOGS
            / f"{self.command}-{self.number if number is None else number}.jsonl"
        )

    def earlier_logs_in(self, folder: Path) -> list[Path]:
        """Return the input logs of the command's earlier attempts, oldest first."""
        return [self.log_in(folder, number) for number in range(self.number)]


@dataclass(frozen=True)
class Assignment:
    """The first line that a worker reads."""

    job: Job
    plan: Plan
    folder: str
    threads: int
    after_fault: bool = False
    race: bool = True
    pause_at: int | None = None
    """A config job saves and leaves once it has made so many epochs."""
    seconds_to_last_fault: float = 0.0
    """How long the latest attempt with a fault made steps."""
    last_reported: Sequence[int] = (0, -1)
    """The latest fit call and epoch whose end the journal has."""
    script: ScriptAttempt = ScriptAttempt()

    def lacks_the_end_of(self, fit: int, epoch: int) -> bool:
        """Return whether the journal has yet to record the end of this epoch of this fit call.

        A checkpoint may be written again after its epoch's end, just as a kill loses the events on their way.
        """
        return (fit, epoch) > tuple(self.last_reported)

    def to_line(self) -> str:
        """Return the assignment as one line of JSON, for the worker's pipe."""
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_line(cls, line: str) -> Assignment:
        """Rebuild an assignment from the JSON that `to_line` wrote."""
        record = json.loads(line)
        plan = Plan(record["plan"]["device"], tuple(record["plan"]["remedies"]))
        parts = {
            "job": Job.from_json(record["job"]),
            "plan": plan,
            "script": ScriptAttempt(**record["script"]),
        }
        return cls(**record | parts)


class Early(enum.IntFlag):
    """What a worker does before it has its assignment. It comes as its first argument."""

    LOAD_PLUGIN = 1
    IMPORT_KERAS = 2
    """Not for a script, which may first set variables that TensorFlow and Keras read as they load."""


class Activity(enum.IntEnum):
    """What a worker is doing, which tells the watchdog how long it may be silent."""

    IMPORTING = 0
    USER_CODE = 1
    """Loading, building, callbacks, saving: anything that may rightly take hours."""
    FIRST_STEP = 2
    """A device step that may have to trace, compile or fill a buffer."""
    STEP = 3
    CHECKING = 4
    """The GPU's half of a comparison, which may have to compile."""
    JOINING = 5
    """A script has ended, and its threads, children and exit handlers have not."""
    CHECKING_AGAIN = 6
    """The GPU's half of a comparison that has been made before, at the same shapes."""


class Beat(NamedTuple):
    """One reading of the pulse: how many beats there have been, and the latest activity and step."""

    number: int
    activity: Activity
    step: int
    usual_seconds: float = 0.0
    """With `CHECKING_AGAIN`, how long the whole comparison took before."""


class Pulse:
    """Four integers in shared memory, set around every step.

    Events leave a few times a second, which is too coarse to say at which step a worker died, or whether
    it fell silent inside the device or inside a user's callback.
    """

    SIZE = 32

    def __init__(self, descriptor: int = -1) -> None:
        """Map the shared memory of a file descriptor or, with -1, memory of this process's own."""
        self._cells = memoryview(mmap.mmap(descriptor, self.SIZE)).cast("q")

    def beat(self, activity: Activity, step: int | None = None) -> None:
        """Signal that the worker is alive, and record its activity and, if given, its step."""
        if step is not None:
            self._cells[2] = step
        self._cells[1] = activity
        self._cells[0] += 1

    def beat_checking_again(self, usual_seconds: float) -> None:
        """Signal that the GPU repeats its half of a comparison which has taken so long before."""
        self._cells[3] = round(usual_seconds * 1000)
        self.beat(Activity.CHECKING_AGAIN)

    def read(self) -> Beat:
        """Return the number of beats so far, with the latest activity and step."""
        return Beat(self._cells[0], Activity(self._cells[1]), self._cells[2], self._cells[3] / 1000)
