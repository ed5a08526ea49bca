"""Which remedies a finished run has proved, and for which other jobs the proof holds."""

from __future__ import annotations

from dataclasses import dataclass

from macml.callbacks.events import FaultKind as Kind
from macml.runner.policy import signatures
from macml.runner.policy.history import Attempt, History
from macml.runner.policy.ladder import MAY_PASS
from macml.runner.policy.plan import Plan, name_of
from macml.runner.policy.remedies import REMEDIES, WHOLE_JOB

_TRAITS_OF_CPU_BY_KIND = {
    Kind.PLUGIN_LOAD: (),
    Kind.SLOW: WHOLE_JOB,
    Kind.LEAK: WHOLE_JOB,
    Kind.OUT_OF_MEMORY: WHOLE_JOB,
}
_CERTAIN = (Kind.XLA_UNSUPPORTED, Kind.MISSING_KERNEL, Kind.COLOCATION, Kind.PLUGIN_LOAD)
_OF_THE_MOMENT = (Kind.SLOW, Kind.LEAK, Kind.OUT_OF_MEMORY, Kind.HANG, Kind.NATIVE_CRASH, Kind.COMMAND_BUFFER)


@dataclass(frozen=True)
class Cure:
    kind: Kind
    remedy: str
    traits: tuple[str, ...]
    """The traits of the job that matter to this fault."""
    expires: bool
    """It rests on timing or on the state of the machine, not on the stack alone."""


def proven_cures(history: History, last_remedy: str | None, final: Plan) -> list[Cure]:
    answers = [*(attempt.remedy for attempt in history[1:]), last_remedy]
    cures = []
    for attempt, remedy in zip(history, answers, strict=True):
        # A remedy that let the GPU train is proven, even if another fault then drove the run to the CPU.
        last = history[-1]
        outlived = final.device == "cpu" and last.steps_done > 0 and last.fault.kind is not attempt.fault.kind
        held = remedy in final.remedies or (outlived and remedy in last.plan.remedies)
        if remedy is None or not held or "SIGKILL" in attempt.fault.evidence:
            continue
        kind = attempt.fault.kind
        if remedy != "cpu":
            cures.append(Cure(kind, remedy, REMEDIES[name_of(remedy)].traits, kind in _OF_THE_MOMENT))
        elif _will_come_again(attempt, history):
            traits = _TRAITS_OF_CPU_BY_KIND.get(kind, REMEDIES["cpu"].traits)
            cures.append(Cure(kind, remedy, traits, kind in _OF_THE_MOMENT))
    return cures


def _will_come_again(attempt: Attempt, history: History) -> bool:
    """The CPU cures everything, so it is proof against the GPU only if the fault was no passing one."""
    fault = attempt.fault
    if fault.kind is Kind.SLOW and not fault.began_fast:
        return True
    if fault.kind in _CERTAIN and signatures.find(fault.evidence, among=frozenset(_CERTAIN)):
        return True
    others = [other for other in history if other is not attempt and other.fault.kind is fault.kind]
    if fault.kind in MAY_PASS and len(others) == 1:
        return _at_the_same_point(attempt, others[0])  # Twice at random may be bad luck.
    return bool(others)


def _at_the_same_point(one: Attempt, other: Attempt) -> bool:
    """At one step of the run, or about as far into each process."""
    near, far = sorted((attempt.fault.step or 0) - attempt.first_step for attempt in (one, other))
    return one.fault.step == other.fault.step or far - near <= max(3, far / 10)
