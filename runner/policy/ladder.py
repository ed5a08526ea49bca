"""`next_plan`: the cheapest remedy that fits a fault and has not been tried."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise, takewhile

from macml.callbacks.events import Fault
from macml.callbacks.events import FaultKind as Kind
from macml.runner.policy.history import Attempt, History, Rules
from macml.runner.policy.pace import LONG_RUN_SECONDS, WORTH_MOVING
from macml.runner.policy.plan import RESTARTS, Plan, name_of, pin

MOST_PINS = 3
MOST_MICRO_BATCHES = 64
MOST_FRUITLESS_ATTEMPTS = 5


@dataclass(frozen=True)
class Continue:
    plan: Plan
    remedy: str | None
    """None when a remedy is only taken back."""
    taken_back: tuple[str, ...] = ()
    roll_back: bool = False
    """Checkpoints after the last committed step cannot be trusted."""


@dataclass(frozen=True)
class Tolerate:
    """Warn, and let the worker go on."""


@dataclass(frozen=True)
class GiveUp:
    reason: str = ""


Verdict = Continue | Tolerate | GiveUp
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

_HELP_ON_CPU = ("xla_off", "micro_batch", "recycle", "retry")
MAY_PASS = (Kind.NATIVE_CRASH, Kind.COMMAND_BUFFER, Kind.HANG)


def next_plan(history: History, rules: Rules) -> Verdict:
    last = history[-1]
    if not LADDER[last.fault.kind]:
        return GiveUp()
    if not rules.enabled:
        return Tolerate() if last.alive else GiveUp("fallback.enabled=false allows no remedy.")
    if _move_was_slower(history):
        return Continue(history[-2].plan, None, taken_back=("cpu",))
    only_a_guess = _is_only_a_guess(last, rules)
    if (only_a_guess and last.plan.device == "cpu") or _too_late_to_gain(last):
        return Tolerate()
    restarts_left = math.inf if rules.most_restarts is None else rules.most_restarts - len(history) + 1
    if restarts_left < 1:
        return (
            Tolerate()
            if only_a_guess
            else GiveUp(f"fallback.max_restarts={rules.most_restarts} allows no more.")
        )
    # The last restart goes to the remedy that is surest to finish.
    for rung in LADDER[last.fault.kind][:: -1 if restarts_left == 1 else 1]:
        remedy = rung(history, rules)
        if remedy is not None and _is_open(remedy, history, rules):
            return _taking(remedy, history)
    if only_a_guess:
        return Tolerate()
    if last.fault.kind in MAY_PASS and _fruitless_attempts(history) < MOST_FRUITLESS_ATTEMPTS:
        return _taking("retry", history)
    return GiveUp(_why_none_is_left(last, rules))


def _is_only_a_guess(last: Attempt, rules: Rules) -> bool:
    limit_set = {Kind.SLOW: False, Kind.HANG: rules.hang_limit_set, Kind.LEAK: rules.memory_limit_set}
    return last.alive and not limit_set.get(last.fault.kind, True)


def _too_late_to_gain(last: Attempt) -> bool:
    """A slow run that will end sooner than a new worker could pay for its start."""
    pace = last.fault.seconds_per_step
    if last.fault.kind is not Kind.SLOW or not last.alive or pace is None or last.steps_left is None:
        return False
    return last.steps_left * pace < LONG_RUN_SECONDS / 4


def _move_was_slower(history: History) -> bool:
    last = history[-1]
    if last.remedy != "cpu" or last.fault.kind is not Kind.SLOW or last.fault.began_fast:
        return False
    return history[-2].fault.kind is Kind.SLOW


def _is_open(remedy: str, history: History, rules: Rules) -> bool:
    last = history[-1]
    if remedy in last.plan.remedies or name_of(remedy) in last.unfit_remedies:
        return False
    if (remedy == "cpu" and not rules.allow_cpu) or (
        last.plan.device == "cpu" and name_of(remedy) not in _HELP_ON_CPU
    ):
        return False
    return remedy in RESTARTS or not any(
        after.remedy == remedy
        and (before.fault.kind, before.plan.device) == (last.fault.kind, last.plan.device)
        for before, after in pairwise(history)
    )


def _taking(remedy: str, history: History) -> Continue:
    last = history[-1]
    useless = _useless_remedy(history)
    plan = last.plan if useless is None else last.plan.without(useless)
    replaced = useless is None or name_of(useless) == name_of(remedy)
    return Continue(
        plan.adding(remedy),
        remedy,
        taken_back=() if useless is None or replaced else (useless,),
        roll_back=last.fault.kind is Kind.WRONG_RESULT,
    )


def _useless_remedy(history: History) -> str | None:
    """The last change of plan, if the very fault that it answered has come again."""
    last = history[-1]
    for before, after in reversed(list(pairwise(history))):
        if after.remedy not in RESTARTS:
            was, now = before.fault, last.fault
            same = (was.kind, was.op, was.layers) == (now.kind, now.op, now.layers)
            return after.remedy if same and after.remedy in set(last.plan.remedies) - {"cpu"} else None
    return None


def _fruitless_attempts(history: History) -> int:
    device = history[-1].plan.device
    return len(list(takewhile(lambda a: a.steps_kept == 0 and a.plan.device == device, reversed(history))))


def _why_none_is_left(last: Attempt, rules: Rules) -> str:
    reason = "No remedy is left."
    if last.fault.kind is Kind.OUT_OF_MEMORY:
        reason += (
            f" {last.unfit_remedies.get('micro_batch', '')} A smaller train.batch_size needs less memory."
        )
    if last.plan.device == "gpu" and not rules.allow_cpu:
        reason += " device=gpu forbids the CPU; device=auto would move there."
    return " ".join(reason.split())
