"""The doctor's job. Each probe is noted before it begins, so that one which kills its worker is known."""

from __future__ import annotations

import json
from typing import Any

import tensorflow as tf

from macml.callbacks.events import Fault
from macml.runner.policy.diagnosis import Evidence, diagnose
from macml.runner.records import file_names
from macml.runner.worker.failure import describe
from macml.runner.worker.guard import Guard
from macml.runner.worker.probes import PROBES, Probe


def run(arguments: dict[str, Any], guard: Guard) -> None:
    def note(name: str, result: str, kind: str | None = None, detail: str = "") -> None:
        with (guard.folder / file_names.PROBES).open("a") as notes:
            print(json.dumps({"probe": name, "result": result, "kind": kind, "detail": detail}), file=notes)

    note(
        "import tensorflow",
        "ok",
        detail="it sees a GPU" if guard.on_gpu else "it sees no GPU, so runs use the CPU",
    )
    for probe in PROBES if guard.on_gpu else ():
        if probe.name not in arguments["done"]:
            note(probe.name, "not run")
            finding = _finding(probe, guard)
            if isinstance(finding, Fault):
                note(
                    probe.name,
                    "gap" if finding.kind in probe.gaps else "fault",
                    finding.kind.value,
                    finding.evidence,
                )
            else:
                note(probe.name, "ok", detail=finding)


def _finding(probe: Probe, guard: Guard) -> Fault | str:
    try:
        return probe.run(guard.link.pulse)
    except tf.errors.OpError as error:
        return diagnose(Evidence(device="gpu", error=describe(error, importing=False, model=None)))
