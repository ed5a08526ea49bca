"""The doctor's job. Each probe is noted before it begins, so that one which kills its worker is known.

With `bare`, the worker has no remedy in force, and runs only the probes that meet a known fault of Metal's.
With `race`, it times a few models instead.
"""

from __future__ import annotations

import json
from typing import Any

import tensorflow as tf

from macml.callbacks.events import Fault
from macml.runner.policy.diagnosis import Evidence, diagnose
from macml.runner.records import file_names
from macml.runner.records.doctor_findings import ProbeResult, RaceResult
from macml.runner.worker.doctor import races
from macml.runner.worker.doctor.probes import PROBES, Probe
from macml.runner.worker.errors import describe
from macml.runner.worker.guard.attempt import Guard


def run(arguments: dict[str, Any], guard: Guard) -> None:
    """Run the doctor's probes or races, with the guard's own checks held off."""
    with guard.checks.checking_scope():  # The probes make their own.
        _run(arguments, guard)


def _run(arguments: dict[str, Any], guard: Guard) -> None:
    """Run each probe or race that is not `done` yet, and append its result to `probes.jsonl`."""

    def write(record: ProbeResult | RaceResult) -> None:
        """Append one record to `probes.jsonl`."""
        with (guard.folder / file_names.PROBES).open("a") as notes:
            print(json.dumps(record), file=notes)

    def note(name: str, result: str, kind: str | None = None, detail: str = "") -> None:
        """Append a probe's result to `probes.jsonl`."""
        write({"probe": name, "result": result, "kind": kind, "detail": detail})

    if arguments.get("race"):
        for model in races.MODELS:
            if model not in arguments["done"]:
                write(races.race(model, guard))
        return

    note(
        "import tensorflow",
        "ok",
        detail="it sees a GPU" if guard.on_gpu else "it sees no GPU, so runs use the CPU",
    )
    bare = arguments.get("bare", False)
    for probe in PROBES if guard.on_gpu else ():
        name = f"{probe.name}, without {probe.known_remedy}" if bare else probe.name
        if {name, probe.name} & {*arguments["done"]} or (bare and probe.known_remedy is None):
            continue
        note(name, "not run")
        finding = _finding(probe, guard)
        if isinstance(finding, Fault):
            result = "gap" if finding.kind in probe.gaps else "fault"
            if bare:
                result = "avoided"
            note(name, result, finding.kind.value, finding.evidence)
        else:
            note(name, "ok", detail=finding)


def _finding(probe: Probe, guard: Guard) -> Fault | str:
    """Run a probe and return what it found, with an op error diagnosed as a fault."""
    try:
        return probe.run(guard.link.pulse)
    except tf.errors.OpError as error:
        return diagnose(Evidence(device="gpu", error=describe(error, importing=False, model=None)))
