"""What to tell someone who has only a log: the fault, what a run would try, and what to do by hand."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from macml.callbacks.events import Fault
from macml.callbacks.events import FaultKind as Kind
from macml.runner.policy import signatures
from macml.runner.policy.diagnosis import Evidence, diagnose
from macml.runner.policy.faults import FAULTS
from macml.runner.policy.history import Attempt, Rules
from macml.runner.policy.plan import Plan, name_of

_MAY_BE_WRONG = (
    "Wrong numbers from the GPU may be the cause, or the learning rate may be too high. To find out, run the "
    "script with macml-run, which compares the GPU with the CPU, or run it on the CPU and see if the loss rises there."
)
_ON_MLX = {
    Kind.OUT_OF_MEMORY: "MLX has run out of memory or of buffers. Take a smaller batch, call mx.eval at every step, and "
    "pad batches to a few lengths, since each shape is compiled and kept.",
    Kind.COMMAND_BUFFER: "Metal dropped MLX's work. Take a smaller batch, and call mx.eval more often, so that no "
    "command runs for long.",
}
_FROM_MLX = re.compile(r"\[metal::malloc\]|\[METAL\] Command buffer|mlx::core")


@dataclass(frozen=True)
class Explanation:
    """What `macml-doctor --explain` says about a log."""

    kind: str
    evidence: str
    remedies: list[str]
    advice: str


def explain(log: str) -> Explanation:
    """Diagnose a log, and return the kind of fault with its evidence, the remedies that a run would try, and advice."""
    fault = diagnose(Evidence(log=log))
    match = signatures.find(fault.evidence)
    if match is not None and match.advice is not None:
        return Explanation(fault.kind.value, fault.evidence, [], match.advice)
    if fault.kind in _ON_MLX and _FROM_MLX.search(fault.evidence):
        return Explanation(fault.kind.value, fault.evidence, [], _ON_MLX[fault.kind])
    advice = _MAY_BE_WRONG if fault.kind is Kind.WRONG_RESULT else FAULTS[fault.kind].advice
    return Explanation(fault.kind.value, fault.evidence, remedies_for(fault), advice)


def remedies_for(fault: Fault) -> list[str]:
    """Return the names of the remedies that a run would try for this fault, in order."""
    if fault.kind is Kind.UNKNOWN:
        return []
    # A log seldom names the layer or the step, so assume that a run would find what each remedy needs.
    in_update = fault.in_update or fault.kind is Kind.NATIVE_CRASH
    found = replace(fault, layers=fault.layers or ("layer",), in_update=in_update, began_fast=True)
    attempt = Attempt(Plan(), found, steps_kept=1, batch_size=32, random_layers=found.layers)
    offered = (rung((attempt,), Rules()) for rung in FAULTS[fault.kind].ladder)
    return [name_of(remedy) for remedy in offered if remedy]
