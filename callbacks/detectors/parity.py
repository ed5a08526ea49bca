"""Decides whether two devices' numbers differ by more than rounding, and when to look again.

Sound devices never agree bit for bit, so each tensor's gap is measured as a share of its size. Its tolerance
is the largest of a fixed floor, what the model's precision allows, and a multiple of what rounding does to
the same step on the CPU. Over several runs the median gap counts, so that one odd batch is no fault.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Key = tuple[str, str]
"""A part ("output", "loss", "gradient" or "update") and the name of one tensor in it."""
Numbers = Mapping[Key, np.ndarray]

_PARTS = ("output", "loss", "gradient", "update")
_NOISE_FACTOR = 5.0
_TINY = {"output": 1e-6, "loss": 1e-2, "gradient": 1e-4, "update": 1e-12}
_LEAST_TOLERANCES = {
    "output": {"distance": 1e-3},
    "loss": {"distance": 1e-3},
    "gradient": {"distance": 0.1, "slope": 0.01},
    "update": {"distance": 0.01},
}
# One column has fewer numbers than its tensor, so rounding shows more in it.
_COLUMN_FACTOR = 10.0
# A gradient this much smaller than the largest, such as that of a bias before BatchNorm, is all rounding.
_NEGLIGIBLE_SHARE = 1e-3


@dataclass(frozen=True)
class Gap:
    """How far one tensor lies from the CPU's, as a share of its size."""

    distance: float
    slope: float
    """`<gpu, cpu> / <cpu, cpu> - 1`. A ReLU that rounding flips adds to the distance, and hardly to this."""
    columns: np.ndarray | None = None
    """For an output, the distance of each column as a share of its own size."""


Gaps = Mapping[Key, Gap]


@dataclass(frozen=True)
class Excess:
    """One tensor's gap beside its tolerance, by the measure in which it does worse."""

    key: Key
    gap: float
    tolerance: float

    @property
    def ratio(self) -> float:
        """Return the gap as a multiple of its tolerance. Above 1 is a mismatch."""
        return self.gap / self.tolerance


def gaps(other: Numbers, cpu: Numbers, least: Mapping[Key, float] | None = None) -> Gaps:
    """Return how far each of another device's tensors lies from the CPU's, as a share of its size.

    A tensor counts as no smaller than `least`. Numbers that are not finite on the CPU are left out.
    """
    floats = {key: pair for key, one in cpu.items() if is_float(one) and (pair := _finite(other[key], one))}
    norms = {key: _norm(right) for key, (_, right) in floats.items()}
    largest = max((size for (part, _), size in norms.items() if part == "gradient"), default=0.0)
    tiny = {**_TINY, "gradient": max(_TINY["gradient"], _NEGLIGIBLE_SHARE * largest)}
    found = {
        key: _gap(*floats[key], max(size, tiny[key[0]], (least or {}).get(key, 0.0)), key[0] == "output")
        for key, size in norms.items()
    }
    # Integers, booleans and strings are right or wrong. A near tie moves one of them, and not in every run.
    for key, right in cpu.items():
        if right.size and not is_float(right):
            share = np.mean(other[key] != right) if other[key].shape == right.shape else math.inf
            found[key] = Gap(float(share), 0.0)
    return found


def excesses(
    seen: Sequence[Gaps], noise: Sequence[Gaps] = (), epsilon: float = 0.0, share: float = 1.0
) -> list[Excess]:
    """Return each tensor's median gap over some runs, beside its tolerance. A ratio above 1 is a mismatch.

    `noise` holds the gaps that mere rounding gave on the CPU, and `epsilon` is the precision of the coarsest
    type that the model computes in. `share` scales the least tolerances.
    """
    found = []
    for key in seen[0]:
        if not all(key in batch for batch in seen):
            continue
        by_measure = []
        for measure, floor in _LEAST_TOLERANCES[key[0]].items():
            gap = abs(statistics.median(getattr(batch[key], measure) for batch in seen))
            rounding = max(
                (abs(getattr(batch[key], measure)) for batch in noise if key in batch), default=0.0
            )
            tolerance = min(max(share * floor, 10 * epsilon, _NOISE_FACTOR * rounding), 1e30)
            by_measure.append(Excess(key, gap, tolerance))
        columns: list[Any] = [batch[key].columns for batch in seen]
        if all(one is not None for one in columns) and len({np.size(one) for one in columns}) == 1:
            noisy = [batch[key].columns for batch in noise if key in batch]
            by_measure.append(_worst_column(key, columns, noisy, epsilon))
        found.append(max(by_measure, key=lambda excess: excess.ratio))
    return found


def _worst_column(key: Key, seen: list[Any], noise: list[Any], epsilon: float) -> Excess:
    """Return the gap and the tolerance of the output column that exceeds its tolerance the most."""
    gap = np.median(seen, axis=0) if len(seen) > 1 else seen[0]
    least = np.full(gap.shape, _COLUMN_FACTOR * max(_LEAST_TOLERANCES["output"]["distance"], 10 * epsilon))
    tolerance = np.max([least, *(_NOISE_FACTOR * one for one in noise if np.shape(one) == gap.shape)], axis=0)
    worst = np.argmax(gap / tolerance)
    return Excess(key, float(gap[worst]), float(tolerance[worst]))


def worst_mismatch(found: Sequence[Excess]) -> Excess | None:
    """Return the worst mismatch in the earliest part of the step, or None. A wrong output spoils all that follows."""
    wrong = (excess for excess in found if excess.ratio > 1)
    return min(wrong, key=lambda excess: (_PARTS.index(excess.key[0]), -excess.ratio), default=None)


def sentence(wrong: Excess, other: str = "the GPU") -> str:
    """Describe a mismatch in words: which tensor is how far off the CPU's, and how much rounding explains."""
    part, name = wrong.key
    what = "loss or metric" if part == "loss" else f"{part} {name.partition('#')[0]}".strip()
    if math.isinf(wrong.gap):
        return f"the {what} is finite on the CPU and not on {other}"
    return f"{other}'s {what} is {wrong.gap:.1%} off the CPU's, where rounding explains {wrong.tolerance:.1%}"


def is_float(values: np.ndarray) -> bool:
    """Return whether an array holds floating-point or complex numbers, bfloat16 included."""
    return values.dtype.kind in "fVc"  # "V" is bfloat16.


def wide(values: np.ndarray) -> np.ndarray:
    """Convert half-precision floats to float32, and complex numbers to their two parts.

    Other arrays stay as they are.
    """
    if values.dtype.kind == "c":
        return np.stack([values.real, values.imag])
    return values.astype(np.float32) if is_float(values) and values.dtype.itemsize < 4 else values


def least_change(part: str, before: np.ndarray) -> float:
    """Return the size below which a change in this variable is too small to judge.

    A variable's change is known only to a few times the precision of the variable itself.
    """
    precision = {2: 2.0**-7, 4: 2.0**-23}.get(before.dtype.itemsize, 2.0**-52)
    size = _norm(wide(before))
    return 10 * precision * size / min(_LEAST_TOLERANCES[part].values())


class RestSchedule:
    """Spaces the checks so that they take under 1% of the time, and asks for one when the loss runs away."""

    _REST = 150
    _LEAST_SECONDS = 1.0

    def __init__(self) -> None:
        """Start with a check due at once."""
        self._next = -math.inf
        self._ceiling = math.inf
        self._exploded = self._diverged = False

    def checked(
        self, now: float, cost: float, since_a_crash: float | None = None, before_it: float = 0.0
    ) -> None:
        """Record a check that took `cost` seconds, and set the time of the next, which comes sooner after a crash."""
        rest = max(self._LEAST_SECONDS, self._REST * cost)
        if since_a_crash is not None:
            # A crash loses what was not checked. This rest makes the sum of both costs least (Young 1974), if
            # this process lasts as long as the last did. Should it crash soon, half of its work is kept.
            best = math.sqrt(2 * cost * max(since_a_crash, before_it))
            rest = min(rest, max(4 * cost, min(best, since_a_crash)))
        self._next = now + rest

    def due(self, now: float, loss: float | None) -> bool:
        """Return whether a check is due: its time has come, or the loss has just exploded or stopped being finite."""
        if loss is not None:
            if not math.isfinite(loss):
                if not self._diverged:
                    self._diverged = True
                    return True
            elif loss > self._ceiling and not self._exploded:
                self._exploded = True
                return True
            else:
                self._ceiling = min(self._ceiling, loss + 4 * abs(loss) + 1)
        return now >= self._next


def _norm(values: np.ndarray) -> float:
    """Return the Euclidean norm of all the values, summed in float64."""
    return math.sqrt(_dot(values, values))


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    """Return the dot product of two arrays as flat vectors, summed in float64."""
    # einsum sums in float64 without a copy, and wakes no BLAS threads to compete with training.
    return float(np.einsum("i,i->", a.ravel(), b.ravel(), dtype=np.float64))


def _finite(other: np.ndarray, cpu: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return both arrays with zeros wherever the CPU's is not finite, or None if it has no finite value at all."""
    if cpu.size and math.isfinite(_norm(cpu)):
        return other, cpu
    if not (known := np.isfinite(cpu)).any():
        return None
    return np.where(known, other, 0) if other.shape == cpu.shape else other, np.where(known, cpu, 0)


def _gap(other: np.ndarray, cpu: np.ndarray, size: float, by_column: bool) -> Gap:
    """Measure how far `other` lies from `cpu`, as a share of `size`. The gap is infinite for another shape or a NaN."""
    if other.shape == cpu.shape:
        with np.errstate(all="ignore"):
            error = other - cpu
        distance = _norm(error)
        if math.isfinite(distance):
            columns = _column_gaps(error, cpu) if by_column and cpu.ndim > 1 else None
            return Gap(distance / size, _dot(error, cpu) / size**2, columns)
    return Gap(math.inf, math.inf)


def _column_gaps(error: np.ndarray, cpu: np.ndarray) -> np.ndarray:
    """Return the norm of each column of `error`, as a share of the norm of that column on the CPU."""
    rows = [one.reshape(-1, cpu.shape[-1]) for one in (error, cpu)]
    distances, sizes = (np.sqrt(np.einsum("ij,ij->j", one, one, dtype=np.float64)) for one in rows)
    # A column that happens to lie near zero is judged by the size of the smaller columns around it.
    usual = np.sort(sizes[sizes > 0])
    least = 0.1 * min(usual[len(usual) // 4], math.sqrt(len(rows[0]))) if len(usual) else 0.0
    return distances / np.maximum(sizes, max(least, _TINY["output"]))
