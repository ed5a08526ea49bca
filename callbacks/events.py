"""Frozen records of what happened: all that a worker sends, and all that its readers see.

A step is one optimizer update, and `step` always counts the steps done so far in its fit call.
Events are stored in `events.jsonl`, so a field is never renamed and a new one has a default.
"""

from __future__ import annotations

import dataclasses
import enum
import json
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar


class FaultKind(str, enum.Enum):
    """The kinds of fault. `policy/faults.py` has a row for each."""

    XLA_UNSUPPORTED = "xla_unsupported"
    OPTIMIZER = "optimizer"
    MISSING_KERNEL = "missing_kernel"
    COLOCATION = "colocation"
    SPURIOUS_SHAPE = "spurious_shape"
    NATIVE_CRASH = "native_crash"
    COMMAND_BUFFER = "command_buffer"
    HANG = "hang"
    LEAK = "leak"
    OUT_OF_MEMORY = "out_of_memory"
    SLOW = "slow"
    WRONG_RESULT = "wrong_result"
    PLUGIN_LOAD = "plugin_load"
    INSTALL = "install"
    USER_ERROR = "user_error"
    INTERNAL = "internal"
    UNCHECKED = "unchecked"
    UNPORTABLE = "unportable"
    HARMLESS = "harmless"
    UNKNOWN = "unknown"

    def __str__(self) -> str:
        """Return the kind's stored name, such as "hang"."""
        return self.value


@dataclass(frozen=True)
class Fault:
    """What ended an attempt, or would justify ending it."""

    kind: FaultKind
    evidence: str = ""
    step: int | None = None
    op: str | None = None
    dtype: str | None = None
    layers: tuple[str, ...] = ()
    in_update: bool = False
    """It lies in the optimizer's update, not in the model."""
    recurrent: bool = False
    """It lies in the cuDNN path of a recurrent layer."""
    made_by_arithmetic_pass: bool = False
    """TensorFlow's graph optimizer made the failing node."""
    began_fast: bool = False
    """`slow` only: this process was once faster."""
    seconds_per_step: float | None = None
    """`slow` only: the pace that was found wanting."""
    diverged: bool = False
    """The loss is no longer a number, and no comparison says why."""
    patch: str | None = None
    """`internal` only: the module that raised it, if that is a remedy's or a tuning's, as "tuning.bursts"."""
    fit: int = 0
    """The fit call that `step` counts in."""
    in_batch_norm: bool = False
    """`wrong_result` only: it begins in a BatchNormalization."""
    wrong_ops: tuple[str, ...] = ()
    """`wrong_result` only: with these kinds of op on the CPU, the step was right."""


@dataclass(frozen=True)
class Event:
    """Something that happened, and when. Each subclass is registered by its name, under which it is stored."""

    time: float = field(default_factory=time.time, kw_only=True, compare=False)

    types: ClassVar[dict[str, type[Event]]] = {}

    def __init_subclass__(cls) -> None:
        """Register a new type of event, so that `decode` can find it by name."""
        Event.types[cls.__name__] = cls


Report = Callable[[Event], None]


# From callbacks.


@dataclass(frozen=True)
class Notice(Event):
    """A sentence for the user that calls for no remedy."""

    text: str


@dataclass(frozen=True)
class FaultSeen(Event):
    """A monitor's finding. Only the supervisor decides whether it ends the attempt."""

    fault: Fault


@dataclass(frozen=True)
class ParityChecked(Event):
    """A comparison with the CPU that found no fault. `not_checked` says why, if some of it could not be made."""

    step: int
    seconds: float
    not_checked: str | None = None
    covers: tuple[str, ...] = ()
    """In a run, the work that it vouches for, by the names of `WorkBegan`."""
    compared: tuple[str, ...] = ()
    """What the two devices agreed on: parts of a step, such as "gradient", and the names of eager ops."""
    stretch: int | None = None
    """The most steps that lay between two comparisons, since the last such event."""


@dataclass(frozen=True)
class DeviceTimed(Event):
    """The seconds that a device needs for one batch: `part` is the race's "step", or an earlier estimate of it.

    `device` may also be "mlx". One that dropped out of the race needs infinitely many.
    """

    device: str
    part: str
    seconds: float


@dataclass(frozen=True)
class PlacementFound(Event):
    """For each layer with any, the ops of the step that have no GPU kernel."""

    cpu_ops: dict[str, tuple[str, ...]]
    layers: tuple[str, ...] = ()


@dataclass(frozen=True)
class DeviceMemorySampled(Event):
    """A reading of how much of the GPU's memory is in use."""

    step: int
    megabytes: float


# From the worker.


@dataclass(frozen=True)
class PlanApplied(Event):
    """The plan that really holds: less than was asked where there is no GPU, or a remedy does not fit."""

    device: str
    remedies: tuple[str, ...]
    versions: dict[str, str]
    threads: int


@dataclass(frozen=True)
class WorkBegan(Event):
    """Something runs on the GPU for the first time since a check covered it. It is unverified until the next does."""

    name: str


UNWATCHED = "steps that no check saw"
"""The work of a `StepsEnded` that is not `watched`."""


@dataclass(frozen=True)
class LeftUnchecked(Event):
    """Some work can never be compared with the CPU. `reason` says which, and why."""

    reason: str
    by_choice: bool = False
    """No check will ever refute this work, as when the user has turned them off."""


@dataclass(frozen=True)
class DataLoaded(Event):
    """The job's data has been loaded. A resume compares its `fingerprint`."""

    name: str
    fingerprint: str
    examples: int | None = None


@dataclass(frozen=True)
class FitStarted(Event):
    """A fit call, or another loop of steps, begins or goes on at `first_step`."""

    fit: int
    first_step: int
    total_steps: int | None
    epochs: int
    steps_per_epoch: int | None
    batch_size: int | None
    varying_shapes: bool = False
    random_layers: tuple[str, ...] = ()
    """Random augmentation layers, which are known to hang Metal."""
    unfit_remedies: dict[str, str] = field(default_factory=dict)
    """Remedies that cannot help this model or would change its maths, each with the reason."""
    steps_per_execution: int = 1
    resumable: bool = True
    """False for a loop with no checkpoints, which begins again at each restart."""
    optimizer: str | None = None
    learning_rate: float | None = None
    """At `first_step`. Both are given for the fit calls of the user's code."""
    keeps_best: bool = False
    """A script's trial is scored by the best epoch of this call, and not by the last."""


@dataclass(frozen=True)
class StepsEnded(Event):
    """Steps `first + 1` to `first + count`. `points` holds the metrics at those on the logging grid."""

    first: int
    count: int
    seconds: float
    metrics: dict[str, float]
    fit: int = 0
    points: tuple[tuple[int, dict[str, float]], ...] = ()
    warm: bool = True
    """False while the time includes tracing."""
    watched: bool = False
    """All that these steps ran on the GPU has been named by a `WorkBegan`."""


@dataclass(frozen=True)
class EpochEnded(Event):
    """An epoch, counted from 0, has ended with these metrics."""

    epoch: int
    step: int
    metrics: dict[str, float]
    fit: int = 0


@dataclass(frozen=True)
class CheckpointSaved(Event):
    """A checkpoint is whole on disk, and took `seconds` to write."""

    step: int
    seconds: float
    trusted: bool
    """No step awaits a check. What follows from that is for `policy/trust.py` to say."""
    fit: int = 0


@dataclass(frozen=True)
class FitEnded(Event):
    """A fit call has ended, with the metrics of the weights that it leaves."""

    step: int
    metrics: dict[str, float]
    fit: int = 0


@dataclass(frozen=True)
class MetricsDescribed(Event):
    """Which way each metric improves, "min" or "max", by its name without `val_` or `test_`."""

    directions: dict[str, str]


@dataclass(frozen=True)
class ModelScored(Event):
    """The scores of the weights that a script's run exports. They replace those of its fit calls."""

    step: int
    metrics: dict[str, float]
    fit: int = 0
    epoch: int | None = None
    """The epoch that ended on these weights, counted from 0, if any did."""


@dataclass(frozen=True)
class VariablesRead(Event):
    """The numbers among a swept script's top-level variables, as it ended. One of them may be the `objective`."""

    values: dict[str, float]
    objective: str | None = None

    @property
    def scores(self) -> dict[str, float]:
        """Return the objective with its value if it is among the variables, or else {}."""
        return {name: value for name, value in self.values.items() if name == self.objective}


@dataclass(frozen=True)
class BaselinesScored(Event):
    """`own` is the model's `metric`. `baselines` has the `name` and `score` of a `trivial` and a `linear` answer."""

    step: int
    metric: str
    own: float
    baselines: dict[str, Any]


@dataclass(frozen=True)
class ModelExported(Event):
    """`model.keras` is whole. `details` holds its signature and scores for MLflow and the report."""

    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SecretsFound(Event):
    """Secrets that the user's code has loaded, each after the text that leads up to it. It is never stored."""

    secrets: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class ErrorRaised(Event):
    """An exception that ended the job.

    `origin` is "op", "python", "import", "input", "disk", "nan", "child" for the death of the process that runs
    MLX or, for an error in our own code, "internal".
    """

    origin: str
    message: str
    traceback: str = ""
    exit_status: int = 1
    located: Fault | None = None
    """Where in the model it lies, as far as the worker can tell. The kind is left to `diagnose`."""
    return_code: int | None = None
    """The child's."""


@dataclass(frozen=True)
class JobEnded(Event):
    """The worker's last word: the job is done, or it obeyed `stop`."""

    finished: bool
    again: bool = False
    """It cannot go on from what was stored, has discarded that, and asks for a fresh start."""
    paused: bool = False
    """It has reached the epoch that it was given, and has saved."""
    stays: bool = False
    """The worker is as good as new, and waits for another job under the same plan."""
    refusal: str | None = None
    """Why the run must stop here, with the commands that go on or start afresh."""


# From the supervisor.


@dataclass(frozen=True)
class RunStarted(Event):
    """A supervisor took the folder: once at first, and again at each resume."""

    key: str
    name: str
    stack: dict[str, str]
    resumed: bool = False
    format: int = 1


@dataclass(frozen=True)
class AttemptStarted(Event):
    """The supervisor has started a worker under this plan."""

    attempt: int
    device: str
    remedies: tuple[str, ...]
    restart: str | None = None
    """`retry` or `recycle`, if that is what began it."""


@dataclass(frozen=True)
class Committed(Event):
    """No rollback can reach this step or those before it."""

    step: int
    fit: int = 0


@dataclass(frozen=True)
class SystemSampled(Event):
    """A reading of the worker's memory and CPU use, and of the machine's memory."""

    step: int
    memory_mb: float
    cpu_percent: float
    system_memory_percent: float | None


@dataclass(frozen=True)
class Printed(Event):
    """The user's own output. It goes to the terminal and the attempt's log, not to `events.jsonl`."""

    text: str
    stream: str = "stdout"


@dataclass(frozen=True)
class AttemptEnded(Event):
    """A worker has ended, by this fault if there was one."""

    attempt: int
    last_step: int
    fault: Fault | None


@dataclass(frozen=True)
class PlanChanged(Event):
    """The answer to a fault. `remedies` are those just chosen, `taken_back` those that did not help."""

    fault: Fault
    remedies: tuple[str, ...]
    from_step: int
    taken_back: tuple[str, ...] = ()
    fit: int = 0
    replays: bool = False
    """The user's code starts again from its first line, and only its worker can tell if `from_step` still holds."""


@dataclass(frozen=True)
class Tracked(Event):
    """The run has a place in an MLflow store."""

    tracking_uri: str
    experiment_id: str
    run_id: str


@dataclass(frozen=True)
class RunEnded(Event):
    """The supervisor is done with the run, and says how it ended."""

    status: str
    exit_status: int
    cause: str = ""
    traceback: str = ""


def warn(event: Event) -> None:
    """Give a `RuntimeWarning` for a fault, a notice or a failed check.

    It is the default `report` of a callback used alone.
    """
    if isinstance(event, FaultSeen):
        warnings.warn(f"{event.fault.kind}: {event.fault.evidence}", RuntimeWarning, stacklevel=2)
    elif isinstance(event, Notice):
        warnings.warn(event.text, RuntimeWarning, stacklevel=2)
    elif isinstance(event, ParityChecked) and event.not_checked:
        warnings.warn(f"Not checked against the CPU: {event.not_checked}", RuntimeWarning, stacklevel=2)


def encode(event: Event) -> str:
    """Return an event as one line of JSON."""
    return json.dumps({"event": type(event).__name__, **vars(event)}, separators=(",", ":"), default=vars)


def decode(line: str | bytes) -> Event | None:
    """Return the event on a line of JSON, or None for a torn line or a type from a later release."""
    try:
        record = json.loads(line)
        if record["event"] == "ParityChecked" and "covers" not in record:  # Earlier releases named no work.
            record |= {"covers": [UNWATCHED], "compared": ["step"]}
        return _build(Event.types[record["event"]], record)
    except (ValueError, KeyError, TypeError):
        return None


def _build(cls: type, record: dict[str, Any]) -> Any:
    """Build an event or a fault from its JSON record, ignoring the fields that it does not have."""
    values = {f.name: _frozen(record[f.name]) for f in dataclasses.fields(cls) if f.name in record}
    if cls is Fault:
        values["kind"] = FaultKind(values["kind"])
    for name in ("fault", "located"):
        if values.get(name) is not None:
            values[name] = _build(Fault, values[name])
    return cls(**values)


def _frozen(value: Any) -> Any:
    """Turn each list in a JSON value into a tuple."""
    if isinstance(value, list):
        return tuple(_frozen(item) for item in value)
    if isinstance(value, dict):
        return {key: _frozen(item) for key, item in value.items()}
    return value
