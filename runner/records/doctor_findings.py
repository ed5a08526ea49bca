"""What `macml-doctor` finds. A worker writes the probes and races, and `--json` prints these records."""

from __future__ import annotations

from typing import TypedDict

MPS_PREFIX = "MPS: "
"""Begins the name of each probe of PyTorch's GPU."""


class ProbeResult(TypedDict):
    """The outcome of one probe of the GPU."""

    probe: str
    result: str
    """One of "ok", "fault", "gap", "avoided" and "not run"."""
    kind: str | None
    """The kind of fault that the probe met."""
    detail: str


class RaceResult(TypedDict):
    """The seconds that a step of one model takes on each device, with None where it could not run."""

    model: str
    gpu: float | None
    mlx: float | None
    cpu: float
    note: str


class RememberedRow(TypedDict):
    """A remedy that cured a job on this machine."""

    remedy: str
    kind: str
    job: str
    day: str
    applies: bool
    """Whether the OS, the chip and the versions are still those under which it was learnt."""


class StackProblem(TypedDict):
    """Something wrong with the installed versions, and the command that fixes it."""

    about: str
    text: str
    fix: str


class CheckUp(TypedDict):
    """All that a plain `macml-doctor` reports."""

    stack: dict[str, str]
    problems: list[StackProblem]
    probes: list[ProbeResult]
    race: list[RaceResult]
    remembered: list[RememberedRow]
    healthy: bool
