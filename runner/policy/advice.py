"""What to tell someone who has only a log: the fault, what a run would try, and what to do by hand."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from macml.callbacks.events import Fault
from macml.callbacks.events import FaultKind as Kind
from macml.runner.policy import signatures, stacks
from macml.runner.policy.faults import FAULTS
from macml.runner.policy.history import Attempt, Rules
from macml.runner.policy.log_diagnosis import LogFinding, diagnose_log
from macml.runner.policy.pasted_log import FROM_THE_START
from macml.runner.policy.plan import Plan, name_of
from macml.runner.policy.remedies import REMEDIES

_MAY_BE_WRONG = (
    "Wrong numbers from the GPU may be the cause, or the learning rate may be too high. To find out, run the "
    "script with macml-run, which compares the GPU with the CPU, or run it on the CPU and see if the loss rises there."
)
_NEVER_A_NUMBER = (
    "The model has learnt nothing. Look for NaN in the data, and for labels outside the model's classes, which the "
    "CPU refuses and a GPU turns into NaN. Wrong numbers from the GPU may also be the cause. To find out, run the "
    "script with macml-run, which compares the GPU with the CPU."
)
_DISPLAY_TIMEOUT = (
    "macOS has ended GPU work that held up the display, as macOS 26 does while the display is on. The weights since "
    "this line may be ruined, so resume from before it. Public reports give two cures: set "
    "AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1 before Python starts, or let the display sleep. A smaller batch also shortens "
    "each piece of work."
)
_VERSIONS_FIT = (
    "tensorflow-metal did not load, although the versions that this log states fit each other. Another copy of "
    "either package may be in the way. Install both in a new environment, and run macml-doctor there."
)
_ON_MLX = {
    Kind.OUT_OF_MEMORY: "MLX has run out of memory or of buffers. Take a smaller batch, call mx.eval at every step, and "
    "pad batches to a few lengths, since each shape is compiled and kept.",
    Kind.COMMAND_BUFFER: "Metal dropped MLX's work. Take a smaller batch, and call mx.eval more often, so that no "
    "command runs for long.",
}
_ON_MPS = {
    Kind.WRONG_RESULT: "An op on PyTorch's GPU gives other numbers than the CPU. macml-run finds such an op, and runs "
    "it on the CPU.",
    Kind.NATIVE_CRASH: "PyTorch's GPU has crashed its process. macml-run continues from a checkpoint in a new process.",
    Kind.COMMAND_BUFFER: "Metal dropped PyTorch's work and went on, so the weights since this line may be ruined. "
    "Resume from before it, with a smaller batch.",
    Kind.HANG: "PyTorch's GPU has stopped responding. macml-run continues from a checkpoint in a fresh process.",
}
_FROM_TORCH = re.compile(
    r"-packages/torch/|libtorch_cpu|aten/src/ATen|\bat::(native|mps)::|keras/src/backend/torch"
)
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
    finding = diagnose_log(log)
    fault = finding.fault
    if own_advice := finding.advice or _advice_without_remedy(finding):
        return Explanation(fault.kind.value, fault.evidence, [], own_advice)
    under_torch = bool(_FROM_TORCH.search(log))
    if signatures.DISPLAY_TIMEOUT.search(fault.evidence):
        advice = _DISPLAY_TIMEOUT
    elif fault.kind is Kind.WRONG_RESULT:
        advice = _NEVER_A_NUMBER if fault.evidence.endswith(FROM_THE_START) else _MAY_BE_WRONG
    else:
        advice = advice_for(fault.kind, under_torch=under_torch)
    remedies = [name for name in remedies_for(fault) if REMEDIES[name].helps_under_torch or not under_torch]
    return Explanation(fault.kind.value, fault.evidence, remedies, advice)


def advice_for(kind: Kind, *, under_torch: bool) -> str:
    """Return what to do by hand about a kind of fault, under TensorFlow or under PyTorch."""
    if under_torch and kind in _ON_MPS:
        return f"{_ON_MPS[kind]} {signatures.TORCH_ON_CPU}"
    return FAULTS[kind].advice


def _advice_without_remedy(finding: LogFinding) -> str | None:
    """Return other advice where the log rules out the usual cause of its kind of fault, or else None."""
    fault = finding.fault
    context = finding.context
    if fault.kind in _ON_MLX and _FROM_MLX.search(fault.evidence):
        return _DISPLAY_TIMEOUT if signatures.DISPLAY_TIMEOUT.search(fault.evidence) else _ON_MLX[fault.kind]
    if fault.kind is Kind.NATIVE_CRASH and context.is_from_another_system:
        return "Native code has crashed. This log is not from a Mac, so tensorflow-metal is not the cause."
    if fault.kind is Kind.PLUGIN_LOAD:
        fits = [
            stacks.links("{}.{}".format(*tensorflow), "{}.{}".format(*metal))
            for tensorflow in context.releases("tensorflow")
            for metal in context.releases("tensorflow-metal")
            if tensorflow >= (2, 15)
        ]
        if fits and all(fits):
            return _VERSIONS_FIT
    return None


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
