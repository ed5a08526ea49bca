"""Turns all that is known of a worker's end into one fault.

A worker may end with an exception, a signal or a failed import, and the same message may be the GPU's fault
or the user's. So the evidence is sorted by where it came from, and only the messages that `faults.py` allows
for that place are looked for.

An error that could be either counts as the GPU's until the CPU has failed in the same way.
"""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass, replace

from macml.callbacks.detectors.placement import parse_error
from macml.callbacks.events import ErrorRaised, Fault
from macml.callbacks.events import FaultKind as Kind
from macml.runner.policy import signatures
from macml.runner.policy.faults import FAULTS, Shows, shown_in
from macml.runner.policy.log_diagnosis import diagnose_log
from macml.runner.policy.pasted_log import COLOUR, traceback_of_import

_SHAPE_ERROR = re.compile(
    r"Incompatible shapes|must be \d+-dimensional|must have the same shape", re.IGNORECASE
)
_FROM_INPUT_PIPELINE = re.compile(r"node IteratorGetNext|Op:IteratorGetNext|generator_py_func")
_NEAR_LIMIT = 0.8


@dataclass(frozen=True)
class Evidence:
    """All that is known about how a worker ended, or only a log."""

    log: str = ""
    device: str | None = None
    """None for a bare log, where no CPU can be asked to judge."""
    error: ErrorRaised | None = None
    return_code: int | None = None
    step: int | None = None
    importing: bool = False
    """The worker never got past `import tensorflow`."""
    plugin_in_play: bool = False
    at_first_update: bool = False
    memory_share: float = 0.0
    """The worker's last memory sample, as a share of what it could have had."""
    memory_was_climbing: bool = False


def diagnose(evidence: Evidence) -> Fault:
    """Return the fault that explains the evidence: a log, a failed import, an exception or a worker's death."""
    is_internal = evidence.error is not None and evidence.error.origin == "internal"
    if evidence.device is None:
        fault = diagnose_log(evidence.log).fault
    elif evidence.importing and evidence.return_code != -signal.SIGKILL and not is_internal:
        fault = _from_import(evidence)
    elif evidence.error is not None and evidence.error.origin == "child":
        fault = _from_death(replace(evidence, return_code=evidence.error.return_code), "MLX's process")
        # No code of the user's decides how that one exits.
        fault = replace(fault, kind=Kind.NATIVE_CRASH) if fault.kind is Kind.USER_ERROR else fault
    elif evidence.error is not None:
        fault = _from_error(evidence.error, on_gpu=evidence.device == "gpu")
    else:
        fault = _from_death(evidence)
    return replace(fault, step=evidence.step)


def was_the_users(on_gpu: Fault, on_cpu: Fault) -> bool:
    """Return whether an error of the user's on the CPU shows that the GPU's fault just before was that same error."""
    # The CPU's step is that of its burst, which may have begun a little earlier.
    no_further = (on_cpu.step or 0) <= (on_gpu.step or 0)
    return (on_gpu.diverged and on_cpu.diverged) or (FAULTS[on_gpu.kind].may_be_the_users and no_further)


def _from_import(evidence: Evidence) -> Fault:
    """Diagnose a worker that failed while importing TensorFlow, as a fault of the plugin or of the install."""
    said = evidence.error.message if evidence.error else ""
    match = signatures.find(f"{said}\n{evidence.log}", among=shown_in(Shows.IMPORT))
    if match is not None and (evidence.plugin_in_play or match.kind is Kind.INSTALL):
        return Fault(match.kind, match.line)
    kind = Kind.PLUGIN_LOAD if evidence.plugin_in_play else Kind.INSTALL
    return Fault(kind, _gist(said) or f"{_how_it_ended(evidence.return_code)} while importing TensorFlow")


def _from_error(error: ErrorRaised, on_gpu: bool) -> Fault:
    """Diagnose an exception that a worker reported, by where it came from and what its message says."""
    gist = _gist(error.message)
    if error.origin == "nan":
        return Fault(Kind.WRONG_RESULT if on_gpu else Kind.USER_ERROR, gist, diverged=True)
    if error.origin == "internal":
        return Fault(Kind.INTERNAL, gist, patch=error.located.patch if error.located else None)
    lacks_tensorflow = error.message.startswith("ModuleNotFoundError: No module named 'tensorflow'")
    if error.origin != "op" and (lacks_tensorflow or traceback_of_import(error.traceback)):
        return Fault(Kind.INSTALL, gist)
    # TensorFlow raises the same error for too many files as for a lack of memory.
    if error.origin != "op" or signatures.OPEN_FILES in error.message:
        return Fault(Kind.USER_ERROR, gist)
    place = error.located or parse_error(error.message)
    match = signatures.find(error.message, among=shown_in(Shows.GPU_ERROR if on_gpu else Shows.CPU_ERROR))
    if match is not None:
        says_little = match.line.endswith("Graph execution error:")
        return replace(place, kind=match.kind, evidence=gist if says_little else match.line)
    if not on_gpu or _FROM_INPUT_PIPELINE.search(error.message):
        kind = Kind.USER_ERROR
    elif _SHAPE_ERROR.search(error.message):
        kind = Kind.SPURIOUS_SHAPE  # Until the CPU raises it too.
    else:
        kind = Kind.OPTIMIZER if place.in_update else Kind.UNKNOWN
    return replace(place, kind=kind, evidence=gist)


def _from_death(evidence: Evidence, who: str = "the worker") -> Fault:
    """Diagnose a process that died without reporting an error, by its return code, its memory and its last output."""
    how = _how_it_ended(evidence.return_code, who)
    if evidence.return_code == -signal.SIGKILL:
        # The system's memory kill says nothing, so only the last samples tell it from a `kill -9`.
        if evidence.memory_share < _NEAR_LIMIT:
            return Fault(Kind.NATIVE_CRASH, how)
        kind = Kind.LEAK if evidence.memory_was_climbing else Kind.OUT_OF_MEMORY
        return Fault(kind, f"{how} with {evidence.memory_share:.0%} of the memory that it could have in use")
    match = signatures.find(evidence.log, among=shown_in(Shows.LAST_WORDS))
    if (evidence.return_code or 0) >= 0 and match is None:
        return Fault(Kind.USER_ERROR, how)
    kind = Kind.NATIVE_CRASH if match is None else match.kind
    in_update = kind is Kind.NATIVE_CRASH and evidence.at_first_update
    return Fault(kind, how if match is None else f"{how}: {match.line}", in_update=in_update)


def _how_it_ended(return_code: int | None, who: str = "the worker") -> str:
    """Return a clause that says which exit status or signal ended a process."""
    if return_code is None or return_code >= 0:
        return f"{who} exited with status {return_code}"
    names = {int(member): member.name for member in signal.Signals}
    return f"{who} was ended by {names.get(-return_code, f'signal {-return_code}')}"


def _gist(message: str) -> str:
    """Return the line of an error's message that says what went wrong.

    A graph error buries it under the stack that built the node.
    """
    lines = [line for line in COLOUR.sub("", message).splitlines() if line.strip()]
    if not lines:
        return ""
    nodes = [index for index, line in enumerate(lines) if index and line.lstrip().startswith("[[")]
    return lines[nodes[0] - 1 if nodes else 0].strip()[:400]
