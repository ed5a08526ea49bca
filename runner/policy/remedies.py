"""Every remedy, and the order in which each kind of fault is offered them. Their effects are in the worker."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

from macml.callbacks.events import Fault
from macml.callbacks.events import FaultKind as Kind
from macml.runner.policy.history import Attempt, History, Rules
from macml.runner.policy.pace import LONG_RUN_SECONDS, WORTH_MOVING
from macml.runner.policy.plan import name_of, pin

MOST_PINS = 3
MOST_MICRO_BATCHES = 64
WHOLE_JOB = ("model", "optimizer", "data", "batch_size")


@dataclass(frozen=True)
class Remedy:
    announcement: str
    """`{}` stands for the argument, which follows the name after a colon."""
    traits: tuple[str, ...] = ()
    """Once it has cured a job, it is remembered for those that share these."""
    helps_on_cpu: bool = False


REMEDIES = {
    "xla_off": Remedy("Turning XLA off", helps_on_cpu=True),
    "fusion_off": Remedy("Turning the plugin's graph fusions off"),
    "arithmetic_off": Remedy("Turning TensorFlow's arithmetic pass off", ("family",)),
    "cudnn_off": Remedy("Running recurrent layers without their cuDNN kernel", ("family",)),
    "legacy_optimizer": Remedy("Switching to the legacy optimizer's fused update", ("optimizer",)),
    "pin_to_cpu": Remedy("Moving {} to the CPU", ("family",)),
    "micro_batch": Remedy("Splitting each batch into {} parts", WHOLE_JOB, helps_on_cpu=True),
    "cpu": Remedy("Moving to the CPU", ("family", "optimizer")),
    "retry": Remedy("Trying again in a fresh process", helps_on_cpu=True),
    "recycle": Remedy("Starting a fresh process", helps_on_cpu=True),
}

Rung = Callable[[History, Rules], str | None]
"""Offers its remedy, or None where it does not fit."""


def _offer(remedy: str, when: Callable[[Attempt], bool] = lambda last: True) -> Rung:
    return lambda history, rules: remedy if when(history[-1]) else None


def _retry(history: History, rules: Rules) -> str | None:
    unpaid = takewhile(lambda attempt: not attempt.paid_for_itself, reversed(history))
    return None if any(attempt.remedy == "retry" for attempt in unpaid) else "retry"


def _recycle(history: History, rules: Rules) -> str | None:
    last = history[-1]
    if last.steps_kept == 0 or (last.fault.kind is Kind.SLOW and not last.fault.began_fast):
        return None
    if last.remedy != "recycle" or not (rules.race and rules.allow_cpu):
        return "recycle"
    return None if _cpu_beats(last.seconds / last.steps_kept, last) else "recycle"


def _cpu_beats(seconds_per_step: float, last: Attempt) -> bool:
    if last.plan.device == "cpu" or last.cpu_seconds_per_step is None:
        return False
    long_run = last.steps_left is None or last.steps_left * seconds_per_step > LONG_RUN_SECONDS
    return long_run and seconds_per_step >= WORTH_MOVING * last.cpu_seconds_per_step


def _pin(history: History, rules: Rules) -> str | None:
    last = history[-1]
    layers = last.random_layers if last.fault.kind is Kind.HANG else last.fault.layers
    fresh = [layer for layer in layers if layer not in last.plan.pinned_layers]
    pins = sum(name_of(attempt.remedy or "") == "pin_to_cpu" for attempt in history)
    return pin(fresh) if fresh and pins < MOST_PINS else None


def _micro_batch(history: History, rules: Rules) -> str | None:
    last = history[-1]
    parts = 2 * last.plan.micro_batches
    # Only a lack of memory is reason to keep halving.
    most = MOST_MICRO_BATCHES if last.fault.kind is Kind.OUT_OF_MEMORY else 2
    return f"micro_batch:{parts}" if parts <= min(most, last.batch_size or 1) else None


def _cpu_if_faster(history: History, rules: Rules) -> str | None:
    last = history[-1]
    cpu, gpu = last.cpu_seconds_per_step, last.fault.seconds_per_step
    return None if cpu is not None and gpu is not None and cpu >= gpu else "cpu"


def _unless(condition: Callable[[Fault], bool], rung: Rung) -> Rung:
    return lambda history, rules: None if condition(history[-1].fault) else rung(history, rules)


_CPU = _offer("cpu")
_LEGACY_IF_IN_UPDATE = _offer("legacy_optimizer", lambda last: last.fault.in_update)
_PLACEMENT = (
    _offer("arithmetic_off", lambda last: last.fault.made_by_arithmetic_pass),
    _offer("cudnn_off", lambda last: last.fault.recurrent),
    _pin,
    _LEGACY_IF_IN_UPDATE,
    _CPU,
)

LADDER: dict[Kind, tuple[Rung, ...]] = {
    Kind.XLA_UNSUPPORTED: (_offer("xla_off"), _CPU),
    Kind.OPTIMIZER: (_offer("legacy_optimizer"), _CPU),
    Kind.MISSING_KERNEL: _PLACEMENT,
    Kind.COLOCATION: _PLACEMENT,
    Kind.SPURIOUS_SHAPE: (_unless(lambda fault: fault.in_update, _pin), _LEGACY_IF_IN_UPDATE, _CPU),
    Kind.NATIVE_CRASH: (_retry, _LEGACY_IF_IN_UPDATE, _CPU),
    Kind.COMMAND_BUFFER: (_retry, _micro_batch, _CPU),
    Kind.HANG: (_pin, _retry, _CPU),
    Kind.LEAK: (_recycle, _CPU),
    Kind.OUT_OF_MEMORY: (_micro_batch, _CPU),
    Kind.SLOW: (_recycle, _LEGACY_IF_IN_UPDATE, _cpu_if_faster),
    Kind.WRONG_RESULT: (_unless(lambda fault: fault.diverged, _offer("fusion_off")), _pin, _CPU),
    Kind.PLUGIN_LOAD: (_CPU,),
    Kind.UNKNOWN: (_CPU,),
    Kind.INSTALL: (),
    Kind.USER_ERROR: (),
    Kind.HARMLESS: (),
}
