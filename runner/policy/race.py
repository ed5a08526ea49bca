"""Judges which device is faster for a model, and whether that is worth a move.

Small models often train faster on the CPU, but a move costs a restart and timings are noisy. So only a long
run is raced, the devices are timed in turn, and a run moves only for a clear gain. The pace after a move is
reviewed, so that a mistaken move can be taken back.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Mapping

from macml.callbacks.events import Fault, FaultKind, FaultSeen, Notice
from macml.runner.policy.history import History
from macml.runner.policy.pace import BEYOND_DOUBT, LONG_RUN_SECONDS, NOISE, WORTH_MOVING, Pace, duration

HEATS = 3
SETTLED_SECONDS = 1.0
SETTLED_AFTER_A_MOVE_SECONDS = 2.0


def is_long(steps_left: int | None, seconds_per_step: float) -> bool:
    """Return whether the steps that are left will take over a minute. A run that cannot be forecast counts as long."""
    return steps_left is None or steps_left * seconds_per_step > LONG_RUN_SECONDS


def loses_beyond_doubt(gpu: float, cpu: float | None) -> bool:
    """Return whether a step on the GPU is so much slower than on the CPU that no noise in timing explains it."""
    return cpu is not None and gpu > BEYOND_DOUBT * cpu


def can_be_judged(gpu: Pace, steps_left: int | None, first_timings: Mapping[str, float]) -> bool:
    """Return whether the GPU has been timed for long enough to race it.

    `first_timings` are what the first check measured on each device.
    """
    if steps_left is None:  # With no forecast to go by, a run shows that it is long by lasting.
        return gpu.is_settled(LONG_RUN_SECONDS / 3)
    # One warm step will do where it only confirms those.
    at_least = min(gpu.seconds_per_step or 0.0, first_timings.get("gpu", 0.0))
    return gpu.is_settled(SETTLED_SECONDS) or loses_beyond_doubt(at_least, first_timings.get("cpu"))


def judge(gpu: float, cpu: float, in_update: bool, mlx: float = math.inf) -> FaultSeen | Notice:
    """Compare the seconds a step on each device, and return a fault if the CPU or MLX is worth moving to, or
    else a notice.

    `in_update` says that the optimizer is the cause.
    """
    best, *rest = sorted([(cpu, "the CPU"), (mlx, "MLX")])
    also = "".join(f"; {name} takes {duration(seconds)}" for seconds, name in rest if seconds < math.inf)
    return _verdict((gpu, "the GPU"), best, in_update, also)


def judge_under_mlx(mlx: float, cpu: float) -> FaultSeen | Notice:
    """Compare the seconds a step under MLX and on the CPU, and return a fault if the CPU is worth moving to,
    or else a notice.
    """
    return _verdict((mlx, "MLX"), (cpu, "the CPU"))


def _verdict(
    own: tuple[float, str], rival: tuple[float, str], in_update: bool = False, also: str = ""
) -> FaultSeen | Notice:
    """Return a `slow` fault if the rival device is enough faster than our own, or else a notice that says
    which is faster.
    """
    (least, winner), (most, _) = (own, rival) if own[0] <= rival[0] else (rival, own)
    lead = f"{most / least:.1f}x faster for this model"
    sentence = f"{winner} is {lead} ({duration(least)} a step against {duration(most)}{also})"
    if own[0] >= WORTH_MOVING * rival[0]:
        return FaultSeen(Fault(FaultKind.SLOW, sentence, in_update=in_update, seconds_per_step=own[0]))
    if winner != own[1]:
        sentence = f"{winner} is only {lead}, so the run stays on {own[1]}"
    return Notice(f"{sentence[0].upper()}{sentence[1:]}.")


class Heats:
    """The timings of a race, taken in turn since a chip's heat alone can move a ratio fourfold.

    A clear loser drops out.
    """

    def __init__(self, names: Iterable[str], most: int = HEATS) -> None:
        """Start a race of these contestants, with `most` timings for each at most."""
        self._most = most
        self._taken: dict[str, list[float]] = {name: [] for name in names}

    def add(self, name: str, seconds: float) -> None:
        """Record one timing, in seconds a step, for a contestant."""
        self._taken[name].append(seconds)

    @property
    def results(self) -> dict[str, float]:
        """Return each contestant's median timing, which is infinite if it failed in any heat."""
        return {
            name: math.inf if math.inf in taken else statistics.median(taken)
            for name, taken in self._taken.items()
            if taken
        }

    @property
    def next(self) -> list[str]:
        """Return the contestants to time in the next heat, which is none once the race is decided."""
        if not (results := self.results):
            return list(self._taken)
        left = [name for name, seconds in results.items() if seconds <= BEYOND_DOUBT * min(results.values())]
        return left if len(left) > 1 and all(len(self._taken[name]) < self._most for name in left) else []


def review_move(
    history: History, pace: float, steps_left: int | None, max_slowdown: float | None, to: str = "cpu"
) -> tuple[Fault | Notice, str | None]:
    """After a move `to` MLX or the CPU, return a notice with the new ETA, or a fault if the move was a
    mistake or costs too much.

    With it comes the reason to give up, where the user's own limit answers the fault and the ladder does not.
    """
    gpu = min((past.seconds_per_step for past in history if past.seconds_per_step), default=None)
    sentence = f"a step takes {duration(pace)} on {'MLX' if to == 'mlx' else 'the CPU'}"
    if gpu is not None:
        sentence += f", against {duration(gpu)} on the GPU"
    slow = Fault(FaultKind.SLOW, sentence, seconds_per_step=pace)
    cause = history[-1].fault
    fled = cause.seconds_per_step if cause.kind is FaultKind.SLOW else None
    if fled is not None and pace > NOISE * fled and is_long(steps_left, pace):
        return slow, None
    if to == "cpu" and gpu is not None and max_slowdown is not None and pace > max_slowdown * gpu:
        return slow, (
            f"That is {pace / gpu:.1f}x slower, past fallback.max_slowdown={max_slowdown:g}. "
            "A checkpoint is saved: resume to continue anyway."
        )
    eta = "" if steps_left is None else f" About {duration(max(1.0, steps_left * pace))} to go."
    return Notice(f"{sentence[0].upper()}{sentence[1:]}.{eta}"), None
