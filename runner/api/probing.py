"""Runs the doctor's probes in workers. A probe that ends its worker is a finding, and the next gets a new one."""

from __future__ import annotations

import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

from macml.configs.supervision import Fallback, Mlflow, Monitor
from macml.runner import launch, machine
from macml.runner.records import file_names
from macml.runner.records.doctor_findings import ProbeResult, RaceResult
from macml.runner.records.job import Job, Settings
from macml.runner.summary import Summary
from macml.runner.tracking.terminal.console import open_console, say

_MOST_DEATHS = 3


def run_probes() -> list[ProbeResult]:
    """Run every probe of the GPU in workers, and return their results.

    Those of TensorFlow and of PyTorch run if that library is installed.
    """
    console = open_console(stderr=True)
    if console.is_interactive:
        say(console, "Probing the device, which takes about a minute.", "dim")
    results = _probe_tensorflow() if machine.has_tensorflow() else {}
    if machine.installed("torch"):
        results |= _probe_until_done("torch_probes", bare=False, skipped=[])
    return list(results.values())


def _probe_tensorflow() -> dict[str, ProbeResult]:
    """Run the probes of TensorFlow's GPU and return their results by name. With Metal, also run them without remedies."""
    results = _probe_until_done("probes", bare=False, skipped=[])
    unsound = [name for name, one in results.items() if one["result"] != "ok"]
    # A run starts with remedies only where tensorflow-metal is installed. This shows which of them it needs.
    if machine.installed("tensorflow-metal") and len(results) > 1 and "the rest" not in results:
        results |= _probe_until_done("probes", bare=True, skipped=unsound)
    return results


def run_races() -> list[RaceResult]:
    """Time a step of a few models on the CPU, on TensorFlow's GPU and under MLX.

    If TensorFlow's GPU ends its worker, the other two go on alone.
    """
    rows: list[RaceResult] = []
    note = ""
    for device in ("auto", "cpu"):
        summary, records = _run_in_one_worker(
            {"race": True, "done": [row["model"] for row in rows]}, device=device
        )
        for row in records:
            row["note"] = f"{note} {row['note']}".strip()
        rows += records
        if summary.status == "finished":
            break
        note = f"TensorFlow's GPU is out: {summary.cause.partition('. ')[0]}."
    return rows


def _run_in_one_worker(
    arguments: dict[str, Any], device: str = "auto", entry: str = "probes"
) -> tuple[Summary, list[Any]]:
    """Run the doctor's job in one worker, with no restart, and return its summary and the records that it wrote."""
    start_with: list[str] | None = [] if arguments.get("bare") else None
    settings = Settings(
        device=device,
        fallback=Fallback(start_with=start_with, race=False, remember=False, max_restarts=0),
        monitor=Monitor(hang_seconds=45),  # The probes are small, so this holds for their first steps too.
        mlflow=Mlflow(enabled=False),
    )
    with tempfile.TemporaryDirectory(prefix="macml-doctor-") as scratch:
        job = Job(entry, arguments, "the doctor's probes", settings, directory=scratch)
        summary = launch.run(job, Path(scratch, "run"), view=launch.View(sentences=False, summary=False))
        if summary.status == "interrupted":
            raise KeyboardInterrupt
        notes = Path(scratch, "run", file_names.PROBES)
        lines = notes.read_text().splitlines() if notes.exists() else []
        return summary, [json.loads(line) for line in lines]


def _probe_until_done(entry: str, bare: bool, skipped: list[str]) -> dict[str, ProbeResult]:
    """Run the probes that are not `skipped`, starting a new worker after each that dies, and return the
    results by name.

    With `bare`, the workers have no remedy in force.
    """
    results: dict[str, ProbeResult] = {}
    for deaths in itertools.count(1):
        summary, records = _run_in_one_worker({"done": [*skipped, *results], "bare": bare}, entry=entry)
        results |= {record["probe"]: record for record in records}
        if summary.status == "finished":
            break
        fault = summary.attempts[-1]["fault"]
        name = records[-1]["probe"] if records else f"import {'tensorflow' if entry == 'probes' else 'torch'}"
        results[name] = {
            "probe": name,
            "result": "avoided" if bare and records else "fault",
            "kind": fault["kind"] if fault else "unknown",
            "detail": fault["evidence"] if fault else summary.cause,
        }
        if not records:
            break
        if deaths == _MOST_DEATHS:
            detail = f"{deaths} workers have died already"
            results["the rest"] = {
                "probe": "the rest",
                "result": "not run",
                "kind": None,
                "detail": detail,
            }
            break
    return results
