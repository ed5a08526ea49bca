"""Decides which remedies a finished run has proved, and for which other jobs the proof holds.

A remembered remedy saves the next run a failed attempt, but a wrong one keeps it off the GPU for nothing. So
a remedy counts only if it was still in force when the run worked, and a move to MLX or the CPU only if the
fault would come again. A proof that rests on timing or on chance expires.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from macml.callbacks.events import FaultKind as Kind
from macml.runner.policy import signatures
from macml.runner.policy.faults import FAULTS, Recurs
from macml.runner.policy.history import Attempt, History
from macml.runner.policy.plan import MOVES, Plan, name_of
from macml.runner.policy.remedies import REMEDIES


@dataclass(frozen=True)
class ProvenRemedy:
    """A remedy that cured a kind of fault, and is worth remembering."""

    kind: Kind
    remedy: str
    traits: tuple[str, ...]
    """The traits of the job that matter to this fault."""
    expires: bool
    """It rests on timing or on the state of the machine, not on the stack alone."""


def proven_remedies(history: History, last_remedy: str | None, final: Plan) -> list[ProvenRemedy]:
    """Return the remedies that a finished run has shown to work, so that later runs can start with them."""
    answered = list(zip(history, [*(attempt.remedy for attempt in history[1:]), last_remedy], strict=True))
    proofs = [_proof(attempt, remedy, history, final) for attempt, remedy in answered if remedy is not None]
    return [proof for proof in proofs if proof is not None]


def _proof(attempt: Attempt, remedy: str, history: History, final: Plan) -> ProvenRemedy | None:
    """Return the proof that `remedy` cured this attempt's fault, or None if it did not hold or the fault may
    have been a passing one.
    """
    alike = tuple(past for past in history if past.plan.engine == attempt.plan.engine)
    # A remedy that let the GPU train is proven, even if another fault then drove the run away from it.
    last = alike[-1]
    row = FAULTS[attempt.fault.kind]
    outlived = (
        not final.tensorflow_has_the_gpu and last.steps_done > 0 and last.fault.kind is not attempt.fault.kind
    )
    held = remedy in final.remedies or (outlived and remedy in last.plan.remedies)
    if row.recurs is Recurs.NOT_KNOWN or not held or "SIGKILL" in attempt.fault.evidence:
        return None
    traits = row.cpu_traits if remedy in MOVES else REMEDIES[name_of(remedy)].traits
    expires = row.recurs in (Recurs.WITH_THE_LOAD, Recurs.BY_CHANCE)
    proof = ProvenRemedy(attempt.fault.kind, remedy, traits, expires)
    if attempt.plan.engine == "mlx":
        recurs = row.recurs is not Recurs.BY_CHANCE or _will_come_again(attempt, alike)
        return _against_both(proof, history, final) if recurs else None
    return proof if remedy not in MOVES or _will_come_again(attempt, alike) else None


def _against_both(proof: ProvenRemedy, history: History, final: Plan) -> ProvenRemedy | None:
    """Return the proof for a move from MLX to the CPU only if this run has seen TensorFlow's GPU fail for
    good as well.
    """
    on_the_gpu = [attempt for attempt in history if attempt.plan.tensorflow_has_the_gpu]
    first = _proof(on_the_gpu[-1], proof.remedy, history, final) if on_the_gpu else None
    if first is None:
        return None
    traits = tuple(dict.fromkeys((*first.traits, *proof.traits)))
    return replace(first, traits=traits, expires=first.expires or proof.expires)


def _will_come_again(attempt: Attempt, history: History) -> bool:
    """Return whether an attempt's fault would meet the next run too: it is of a certain kind, or has come repeatedly.

    The CPU cures everything, so it is proof against the GPU only if the fault was no passing one.
    """
    fault = attempt.fault
    if fault.kind is Kind.SLOW and not fault.began_fast:
        return True
    certain = frozenset(kind for kind, row in FAULTS.items() if row.recurs is Recurs.SURELY)
    if fault.kind in certain and signatures.find(fault.evidence, among=certain):
        return True
    others = [other for other in history if other is not attempt and other.fault.kind is fault.kind]
    if FAULTS[fault.kind].recurs is Recurs.BY_CHANCE and len(others) == 1:
        return _at_the_same_point(attempt, others[0])  # Twice at random may be bad luck.
    return bool(others)


def _at_the_same_point(one: Attempt, other: Attempt) -> bool:
    """Return whether two attempts failed at one step of the run, or about as far into each process."""
    near, far = sorted((attempt.fault.step or 0) - attempt.first_step for attempt in (one, other))
    return one.fault.step == other.fault.step or far - near <= max(3, far / 10)
