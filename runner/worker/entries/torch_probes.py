"""The doctor's job for PyTorch. Each probe is noted before it begins, so that one which kills its worker is known."""

from __future__ import annotations

import json
import os
from typing import Any

from macml.callbacks.events import FaultKind
from macml.runner.records import file_names
from macml.runner.records.doctor_findings import MPS_PREFIX, ProbeResult
from macml.runner.worker.guard.attempt import Guard


def run(arguments: dict[str, Any], guard: Guard) -> None:
    """Run each probe of MPS that is not `done` yet, and append its result to `probes.jsonl`."""
    os.environ["KERAS_BACKEND"] = "torch"
    # Each of these imports Keras, which reads that variable.
    from macml.runner.worker.backends.torch.backend import TorchBackend
    from macml.runner.worker.doctor.mps_probes import MPS_PROBES

    def note(name: str, result: str, kind: str | None = None, detail: str = "") -> None:
        """Append a probe's result to `probes.jsonl`."""
        record: ProbeResult = {"probe": name, "result": result, "kind": kind, "detail": detail}
        with (guard.folder / file_names.PROBES).open("a") as notes:
            print(json.dumps(record), file=notes)

    backend = TorchBackend(guard)
    note(
        "import torch", "ok", detail="it sees MPS" if guard.on_gpu else "it sees no MPS, so runs use the CPU"
    )
    for probe in MPS_PROBES if guard.on_gpu else ():
        name = MPS_PREFIX + probe.name
        if name in arguments["done"]:
            continue
        note(name, "not run")
        known = len(backend.mended_faults)
        probe.train()
        guard.verify()
        found = backend.mended_faults[known:]
        worst = min(found, key=lambda fault: fault.kind is not FaultKind.WRONG_RESULT, default=None)
        if worst is None:
            note(name, "ok", detail="every op agrees with the CPU")
        else:
            result = "fault" if worst.kind is FaultKind.WRONG_RESULT else "gap"
            note(name, result, worst.kind.value, worst.evidence)
