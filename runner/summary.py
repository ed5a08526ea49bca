"""How a run ended: the record that the Python API returns, and that `summary.json` stores."""

from __future__ import annotations

import html
import math
from dataclasses import dataclass, field
from typing import Any, TypedDict

from macml.runner.number_text import format_number


class FaultRecord(TypedDict):
    """The fault that ended an attempt."""

    kind: str
    evidence: str
    op: str | None
    step: int | None
    layers: list[str]


class AttemptRecord(TypedDict):
    """One worker's part in a run."""

    device: str
    engine: str
    remedies: list[str]
    """The names of the remedies in force, without their arguments."""
    start_with: list[str]
    """The same remedies, written as `fallback.start_with` takes them."""
    first_step: int
    last_step: int
    fault: FaultRecord | None


class BaselineScore(TypedDict):
    """What a baseline is called, such as "ridge regression", and how it scored."""

    name: str
    score: float


class BaselinesRecord(TypedDict, total=False):
    """The model's score beside those of its baselines. Only `linear` may be absent."""

    metric: str
    model: float
    trivial: BaselineScore
    linear: BaselineScore
    lost_to: list[str]


@dataclass(frozen=True)
class Summary:
    """How a run ended. `train` and `predict` return it, and `summary.json` in the run folder holds the same.

    Attributes:
        status: "finished", "failed" or "interrupted". A trial of a sweep may also be "paused" or "pruned",
            and a run that has not ended is "running".
        exit_status: The status with which the command exits.
        steps: The step that the last attempt reached.
        metrics: The final metrics by name, such as `val_loss`.
        mlflow_run_id: The id of the MLflow run, or None if nothing was logged.
        seconds_lost: The time that faults cost.
        attempts: One dict for each worker: its device, its remedies, its steps and the fault that ended it.
        cause: Why the run did not finish.
        folder: The run folder.
        diverged: Whether the run failed because its loss was no longer a number.
        baselines: For a table or a series, how the model compares with a trivial and a linear model.
        verified: Whether the run finished, and every step behind its result ran on the CPU or was followed
            by a passed check.
        not_checked: What no check covered, if the run finished unverified.
        longest_stretch: The most steps that the GPU made between two checks.
        epochs: How many epochs the latest fit call has completed.
        variables: A swept script's top-level numbers, by which a resume may rank anew. They are not in
            `summary.json`.
        directions: Which way each metric improves, "min" or "max". They are not in `summary.json` either.
        history: Each metric after every epoch of the latest fit call, as in Keras's `History.history`. An epoch that
            lacks a metric has NaN. It is not in `summary.json`.

    Example:

    ```python
    import macml.runner

    summary = macml.runner.train(["train.epochs=1", "device=cpu", "mlflow.enabled=false"])
    assert summary.status == "finished"
    assert summary.attempts[-1]["device"] == "cpu"
    print(summary.folder, summary.metrics["val_accuracy"])
    ```
    """

    status: str
    exit_status: int
    steps: int
    metrics: dict[str, float]
    mlflow_run_id: str | None
    seconds_lost: float
    attempts: list[AttemptRecord]
    cause: str
    folder: str
    diverged: bool = False
    baselines: BaselinesRecord | None = None
    verified: bool = False
    not_checked: list[str] = field(default_factory=list)
    longest_stretch: int = 0
    epochs: int = 0
    variables: dict[str, float] = field(default_factory=dict)
    directions: dict[str, str] = field(default_factory=dict)
    history: dict[str, list[float]] = field(default_factory=dict, repr=False)

    def _repr_html_(self) -> str:
        """Return the table that a notebook shows for the summary."""
        faults = [attempt["fault"]["kind"] for attempt in self.attempts if attempt["fault"]]
        rows = {
            "status": f"{self.status}: {self.cause}" if self.cause else self.status,
            "verified": "yes" if self.verified else "; ".join(["no", *self.not_checked]),
            **{f"{name} ": format_number(value) for name, value in self.metrics.items()},
            "trained": f"{self.epochs:,} epochs, {self.steps:,} steps",
            "device": self.attempts[-1]["device"].upper() if self.attempts else "",
            "faults": ", ".join(faults),
            "folder": self.folder,
        }
        cells = '<tr><th style="text-align: left">{}</th><td style="text-align: left">{}</td></tr>'
        lines = [
            cells.format(html.escape(name.strip()), html.escape(text)) for name, text in rows.items() if text
        ]
        return f"<table>{''.join(lines)}</table>"

    def to_json(self) -> dict[str, Any]:
        """Return the contents of `summary.json`, with None for each metric that is not finite."""
        metrics = {name: value if math.isfinite(value) else None for name, value in self.metrics.items()}
        record = {"format": 1, **vars(self), "metrics": metrics}
        return {
            key: value
            for key, value in record.items()
            if key not in ("folder", "variables", "directions", "history")
        }
