"""What a run would try for a fault that someone knows only from a log."""

from __future__ import annotations

from dataclasses import replace

from macml.callbacks.events import Fault
from macml.callbacks.events import FaultKind as Kind
from macml.runner.policy.faults import FAULTS
from macml.runner.policy.history import Attempt, Rules
from macml.runner.policy.plan import Plan, name_of


def remedies_for(fault: Fault) -> list[str]:
    if fault.kind is Kind.UNKNOWN:
        return []
    # A log seldom names the layer or the step, so assume that a run would find what each remedy needs.
    in_update = fault.in_update or fault.kind is Kind.NATIVE_CRASH
    found = replace(fault, layers=fault.layers or ("layer",), in_update=in_update, began_fast=True)
    attempt = Attempt(Plan(), found, steps_kept=1, batch_size=32, random_layers=found.layers)
    offered = (rung((attempt,), Rules()) for rung in FAULTS[fault.kind].ladder)
    return [name_of(remedy) for remedy in offered if remedy]
