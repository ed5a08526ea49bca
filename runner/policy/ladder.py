"""Chooses what to do about a fault: the cheapest remedy that fits it and has not been tried.

Each kind of fault has a ladder of remedies in `faults.py`, and each rung in `rungs.py` says whether its
remedy fits the history. `next_plan` climbs that ladder, and takes back a remedy that did not help.

It is a pure function of the history and the rules. A fault that never heals must end in giving up, and a
finding that rests only on our own estimate must not end a run that could finish.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise, takewhile

from macml.callbacks.events import FaultKind as Kind
from macml.runner.policy.faults import FAULTS, HOW_TO_REPORT, Recurs
from macml.runner.policy.history import Attempt, History, Rules
from macml.runner.policy.pace import LONG_RUN_SECONDS
from macml.runner.policy.plan import MOVES, RESTARTS, Plan, name_of
from macml.runner.policy.remedies import REMEDIES

MOST_FRUITLESS_ATTEMPTS = 5


@dataclass(frozen=True)
class Continue:
    """The decision to start another attempt, under this plan."""

    plan: Plan
    remedy: str | None
    """None when a remedy is only taken back."""
    taken_back: tuple[str, ...] = ()


@dataclass(frozen=True)
class Tolerate:
    """The decision to warn, and let the worker go on."""


@dataclass(frozen=True)
class GiveUp:
    """The decision to end the run as failed."""

    reason: str = ""


Decision = Continue | Tolerate | GiveUp


def next_plan(history: History, rules: Rules) -> Decision:
    """Decide what to do about the latest fault: continue with the cheapest untried remedy, tolerate it, or give up."""
    last = history[-1]
    row = FAULTS[last.fault.kind]
    if not row.ladder:
        return GiveUp()
    if not rules.enabled:
        return Tolerate() if last.alive else GiveUp("fallback.enabled=false allows no remedy.")
    if _move_was_slower(history):
        return Continue(history[-2].plan, None, taken_back=(last.remedy or "",))
    only_a_guess = _is_only_a_guess(last, rules)
    if (only_a_guess and last.plan.is_reference) or _too_late_to_gain(last):
        return Tolerate()
    restarts_left = math.inf if rules.most_restarts is None else rules.most_restarts - len(history) + 1
    if restarts_left < 1:
        if only_a_guess:
            return Tolerate()
        return GiveUp(f"fallback.max_restarts={rules.most_restarts} allows no more.")
    if broken := _remedies_that_raised(last):
        kept = tuple(remedy for remedy in last.plan.remedies if remedy not in broken)
        return Continue(Plan(last.plan.device, kept), None, taken_back=broken)
    # The last restart goes to the remedy that is surest to finish.
    rungs = row.ladder[::-1] if restarts_left == 1 else row.ladder
    for rung in rungs:
        remedy = rung(history, rules)
        if remedy is not None and _can_try(remedy, history, rules):
            return _continue_with(remedy, history)
    if only_a_guess:
        return Tolerate()
    if row.recurs is Recurs.BY_CHANCE and _fruitless_attempts(history) < MOST_FRUITLESS_ATTEMPTS:
        return _continue_with("retry", history)
    return GiveUp(_why_none_is_left(last, rules))


def _is_only_a_guess(last: Attempt, rules: Rules) -> bool:
    """Return whether a live worker's fault rests on our own estimate, and not on a limit that the user has set."""
    limit_set = {Kind.HANG: rules.hang_limit_set, Kind.LEAK: rules.memory_limit_set}.get(last.fault.kind)
    return last.alive and FAULTS[last.fault.kind].is_an_estimate and not limit_set


def _remedies_that_raised(last: Attempt) -> tuple[str, ...]:
    """Return the remedies in force whose own patch raised the attempt's error."""
    patch = last.fault.patch
    return tuple(r for r in last.plan.remedies if patch is not None and REMEDIES[name_of(r)].patch == patch)


def _too_late_to_gain(last: Attempt) -> bool:
    """Return whether a slow run will end sooner than a new worker could pay for its start."""
    pace = last.fault.seconds_per_step
    if last.fault.kind is not Kind.SLOW or not last.alive or pace is None or last.steps_left is None:
        return False
    return last.steps_left * pace < LONG_RUN_SECONDS / 4


def _move_was_slower(history: History) -> bool:
    """Return whether a move to the CPU or MLX, made because the GPU was slow, has turned out slower still."""
    last = history[-1]
    if last.remedy not in MOVES or last.fault.kind is not Kind.SLOW or last.fault.began_fast:
        return False
    fled = history[-2].fault
    if last.remedy == "mlx" and fled.kind is Kind.SLOW:  # It may only have lost a race against the CPU.
        now = min(last.fault.seconds_per_step or 0.0, last.cpu_seconds_per_step or math.inf)
        return now > (fled.seconds_per_step or math.inf)
    return fled.kind is Kind.SLOW


def _can_try(remedy: str, history: History, rules: Rules) -> bool:
    """Return whether a remedy is allowed, can help on this device, and has not been tried for this fault there."""
    last = history[-1]
    if remedy in last.plan.remedies or name_of(remedy) in last.unfit_remedies:
        return False
    row = REMEDIES[name_of(remedy)]
    helps = row.helps_on_cpu if last.plan.is_reference else row.helps_under_mlx or not last.plan.has("mlx")
    if last.under_torch and not row.helps_under_torch:
        return False
    if not helps or (remedy == "cpu" and not rules.allow_cpu):
        return False
    return remedy in RESTARTS or not any(
        after.remedy == remedy
        and (before.fault.kind, before.plan.place) == (last.fault.kind, last.plan.place)
        for before, after in pairwise(history)
    )


def _continue_with(remedy: str, history: History) -> Continue:
    """Return the decision to continue with `remedy` added, taking back the last remedy if it proved useless."""
    last = history[-1]
    useless = _useless_remedy(history)
    plan = last.plan if useless is None else last.plan.without(useless)
    replaced = useless is None or name_of(useless) == name_of(remedy)
    return Continue(
        plan.adding(remedy),
        remedy,
        taken_back=() if useless is None or replaced else (useless,),
    )


def _useless_remedy(history: History) -> str | None:
    """Return the last remedy that changed the plan if the very fault that it answered has come again, or else None."""
    last = history[-1]
    for before, after in reversed(list(pairwise(history))):
        if after.remedy not in RESTARTS:
            was = before.fault
            now = last.fault
            is_in_the_same_place = (was.kind, was.op, was.layers) == (now.kind, now.op, now.layers)
            # A further wrong op in the same layers says nothing against the pin of the first.
            same = is_in_the_same_place and set(now.wrong_ops) <= set(was.wrong_ops)
            return after.remedy if same and after.remedy in set(last.plan.remedies) - set(MOVES) else None
    return None


def _fruitless_attempts(history: History) -> int:
    """Count the latest attempts in a row, on the same device, that kept no step."""
    place = history[-1].plan.place
    return len(list(takewhile(lambda a: a.steps_kept == 0 and a.plan.place == place, reversed(history))))


def _why_none_is_left(last: Attempt, rules: Rules) -> str:
    """Return the message for a run that has no remedy left, with what the user could change."""
    reason = HOW_TO_REPORT if last.fault.kind is Kind.INTERNAL else "No remedy is left."
    if last.fault.kind is Kind.OUT_OF_MEMORY:
        reason += (
            f" {last.unfit_remedies.get('micro_batch', '')} A smaller train.batch_size needs less memory."
        )
    if last.plan.device == "gpu" and not rules.allow_cpu:
        reason += " device=gpu forbids the CPU; device=auto would move there."
    return " ".join(reason.split())
