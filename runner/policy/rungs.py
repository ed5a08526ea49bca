"""The rungs that ladders are made of. Each offers one remedy, where the history says that it fits."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import takewhile

from macml.callbacks.events import Fault
from macml.callbacks.events import FaultKind as Kind
from macml.runner.policy.history import Attempt, History, Rules
from macml.runner.policy.pace import WORTH_MOVING
from macml.runner.policy.plan import name_of, pin
from macml.runner.policy.race import is_long
from macml.runner.policy.signatures import DISPLAY_TIMEOUT

MOST_PINS = 3
MOST_MICRO_BATCHES = 64

Rung = Callable[[History, Rules], str | None]
"""Offers its remedy, or None where it does not fit."""


def offer(remedy: str, when: Callable[[Attempt], bool] = lambda last: True) -> Rung:
    """Return a rung that offers `remedy` whenever `when` holds for the latest attempt."""
    return lambda history, rules: remedy if when(history[-1]) else None


def retry(history: History, rules: Rules) -> str | None:
    """Offer a retry, unless one has been made since the last attempt that kept more work than it wasted."""
    unpaid = takewhile(lambda attempt: not attempt.paid_for_itself, reversed(history))
    return None if any(attempt.remedy == "retry" for attempt in unpaid) else "retry"


def recycle(history: History, rules: Rules) -> str | None:
    """Offer a fresh process if the attempt made progress, unless repeated restarts have made the CPU the
    faster choice.
    """
    last = history[-1]
    if last.steps_kept == 0 or (last.fault.kind is Kind.SLOW and not last.fault.began_fast):
        return None
    if last.remedy != "recycle" or not (rules.race and rules.allow_cpu):
        return "recycle"
    return None if _cpu_beats(last.seconds / last.steps_kept, last) else "recycle"


def _cpu_beats(seconds_per_step: float, last: Attempt) -> bool:
    """Return whether the run is long and the CPU is enough faster than `seconds_per_step` to be worth a move."""
    if last.plan.is_reference or last.cpu_seconds_per_step is None:
        return False
    long_run = is_long(last.steps_left, seconds_per_step)
    return long_run and seconds_per_step >= WORTH_MOVING * last.cpu_seconds_per_step


def pin_layers(history: History, rules: Rules) -> str | None:
    """Offer to keep the wrong ops or else the blamed layers on the CPU, a few times at most.

    A hang is put down to the random layers.
    """
    last = history[-1]
    layers = last.random_layers if last.fault.kind is Kind.HANG else last.fault.layers
    pinned = last.plan.pinned_layers
    fresh = [op for op in last.fault.wrong_ops if op not in pinned]
    fresh = fresh or [layer for layer in layers if layer not in pinned]
    pins = sum(name_of(attempt.remedy or "") == "pin_to_cpu" for attempt in history)
    return pin(fresh) if fresh and pins < MOST_PINS else None


def micro_batch(history: History, rules: Rules) -> str | None:
    """Offer to split each batch into twice as many parts as now, while the batch size and the fault allow."""
    last = history[-1]
    parts = 2 * last.plan.micro_batches
    # Only a lack of memory is reason to keep halving.
    most = MOST_MICRO_BATCHES if last.fault.kind is Kind.OUT_OF_MEMORY else 2
    return f"micro_batch:{parts}" if parts <= min(most, last.batch_size or 1) else None


def mlx(history: History, rules: Rules) -> str | None:
    """Offer the move to MLX if it is installed, unless the race has shown that it is no faster than what else
    there is.
    """
    last = history[-1]
    others = [math.inf, last.cpu_seconds_per_step if rules.allow_cpu else None, last.fault.seconds_per_step]
    seconds = last.mlx_seconds_per_step
    return "mlx" if rules.has_mlx and (seconds is None or seconds < min(filter(None, others))) else None


def cpu_if_faster(history: History, rules: Rules) -> str | None:
    """Offer the move to the CPU, unless it has been timed as no faster than the GPU."""
    last = history[-1]
    cpu = last.cpu_seconds_per_step
    gpu = last.fault.seconds_per_step
    return None if cpu is not None and gpu is not None and cpu >= gpu else "cpu"


def unless(condition: Callable[[Fault], bool], rung: Rung) -> Rung:
    """Return a rung that offers nothing if `condition` holds for the latest fault, and otherwise what `rung` offers."""
    return lambda history, rules: None if condition(history[-1].fault) else rung(history, rules)


# Constant folding puts these in the place of other ops, after devices are chosen and under the same names.
_MADE_BY_FOLDING = ("BroadcastTo", "Snapshot", "Neg", "Reciprocal")

_FUSED_OPS = ("FusedBatchNorm", "_FusedBatchNorm", "ResourceApply")


def _points_at_a_fused_kernel(last: Attempt) -> bool:
    """Return whether `gpu_tuning` is in force and the fault lies in what it fuses: the update or BatchNorm."""
    fault = last.fault
    is_named = fault.in_update or fault.in_batch_norm or (fault.op or "").startswith(_FUSED_OPS)
    return is_named and last.plan.has("gpu_tuning")


CPU = offer("cpu")
RELAX_IF_TIMED_OUT = offer(
    "relax_gpu_timeout", lambda last: bool(DISPLAY_TIMEOUT.search(last.fault.evidence))
)
UNFUSE_IF_BLAMED = offer("gpu_tuning_off", _points_at_a_fused_kernel)
# What we chose for speed must never be what costs a run its GPU.
UNFUSE = offer("gpu_tuning_off", lambda last: last.plan.has("gpu_tuning"))
CUDNN_OFF_IF_RECURRENT = offer("cudnn_off", lambda last: last.fault.recurrent)
LEGACY_IF_IN_UPDATE = offer(
    "legacy_optimizer", lambda last: last.fault.in_update and not last.plan.has("gpu_tuning")
)
PLACEMENT = (
    UNFUSE_IF_BLAMED,
    offer("arithmetic_off", lambda last: last.fault.made_by_arithmetic_pass),
    offer("folding_off", lambda last: last.fault.op in _MADE_BY_FOLDING),
    CUDNN_OFF_IF_RECURRENT,
    pin_layers,
    LEGACY_IF_IN_UPDATE,
    UNFUSE,
    mlx,
    CPU,
)
