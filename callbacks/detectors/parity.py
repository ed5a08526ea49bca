"""Whether two devices' numbers differ by more than rounding, and when to look again."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

Key = tuple[str, str]
"""A part ("output", "loss" or "gradient") and the name of one tensor in it."""
Numbers = Mapping[Key, np.ndarray]

_NOISE_FACTOR = 5.0
_TINY = {"output": 1e-6, "loss": 1e-2, "gradient": 1e-4}
# A gradient this much smaller than the largest, such as that of a bias before BatchNorm, is all rounding.
_NEGLIGIBLE_SHARE = 1e-3


@dataclass(frozen=True)
class Gap:
    """How far one tensor lies from the CPU's, as a share of its size."""

    distance: float
    slope: float
    """`<gpu, cpu> / <cpu, cpu> - 1`. A ReLU that rounding flips adds to the distance, and hardly to this."""


Gaps = Mapping[Key, Gap]


@dataclass(frozen=True)
class Excess:
    """One tensor's gap beside its tolerance, by the measure in which it does worse."""

    key: Key
    gap: float
    tolerance: float

    @property
    def ratio(self) -> float:
        return self.gap / self.tolerance


def gaps(other: Numbers, cpu: Numbers) -> Gaps:
    """Tensors that are not finite on the CPU are left out, since nothing can be said of them."""
    norms = {key: size for key, values in cpu.items() if math.isfinite(size := _norm(values))}
    largest = max((size for (part, _), size in norms.items() if part == "gradient"), default=0.0)
    tiny = {**_TINY, "gradient": max(_TINY["gradient"], _NEGLIGIBLE_SHARE * largest)}
    return {key: _gap(other[key], cpu[key], max(size, tiny[key[0]])) for key, size in norms.items()}


def excesses(seen: Sequence[Gaps], noise: Sequence[Gaps] = (), epsilon: float = 0.0) -> list[Excess]:
    """Each tensor's median gap over some batches, beside its tolerance. A ratio above 1 is a mismatch.

    `noise` holds the gaps that mere rounding gave on the CPU, and `epsilon` is the precision of the
    coarsest type that the model computes in.
    """
    found = []
    for key in seen[0]:
        if not all(key in batch for batch in seen):
            continue
        floors = {"distance": 0.1, "slope": 0.01} if key[0] == "gradient" else {"distance": 1e-3}
        by_measure = []
        for measure, floor in floors.items():
            gap = abs(statistics.median(getattr(batch[key], measure) for batch in seen))
            rounding = max(
                (abs(getattr(batch[key], measure)) for batch in noise if key in batch), default=0.0
            )
            tolerance = min(max(floor, 10 * epsilon, _NOISE_FACTOR * rounding), 1e30)
            by_measure.append(Excess(key, gap, tolerance))
        found.append(max(by_measure, key=lambda excess: excess.ratio))
    return found


def update_excess(name: str, before: np.ndarray, gpu: np.ndarray, cpu: np.ndarray) -> Excess:
    """Both sides had the same gradient, so only the rounding of the weights themselves may differ."""
    moved = _norm(cpu - before)
    if not math.isfinite(moved):
        return Excess(("update", name), 0.0, 1.0)
    size = max(moved, 1000 * float(np.finfo(cpu.dtype).eps) * _norm(before), 1e-12)
    return Excess(("update", name), _gap(gpu, cpu, size).distance, 0.01)


def culprit(layers: Sequence[str], wrong: set[Key]) -> str | None:
    """The first layer whose output is wrong, or else the last that spoils a gradient.

    The keys are ("output", layer), ("gradient", layer) for the gradient that reaches its output, and
    ("gradient", layer + "/weights"). `layers` is in the order of the forward pass.
    """
    for name in layers:
        if ("output", name) in wrong:
            return name
    for name, reader in reversed(list(zip(layers, [*layers[1:], None], strict=False))):
        if ("gradient", name) in wrong:
            return reader
        if ("gradient", f"{name}/weights") in wrong:
            return name
    return None


class Schedule:
    """Spaces the checks so that they take under 1% of the time, and asks for one when the loss runs away."""

    _REST = 125
    _LEAST_SECONDS = 1.0

    def __init__(self) -> None:
        self._next = -math.inf
        self._ceiling = math.inf
        self._exploded = self._diverged = False

    def checked(self, now: float, cost: float) -> None:
        self._next = now + max(self._LEAST_SECONDS, self._REST * cost)

    def due(self, now: float, loss: float | None) -> bool:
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
    return math.sqrt(_dot(values, values))


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    # einsum sums in float64 without a copy, and wakes no BLAS threads to compete with training.
    return float(np.einsum("i,i->", a.ravel(), b.ravel(), dtype=np.float64))


def _gap(other: np.ndarray, cpu: np.ndarray, size: float) -> Gap:
    if other.shape == cpu.shape:
        with np.errstate(all="ignore"):
            error = other - cpu
        if math.isfinite(distance := _norm(error)):
            return Gap(distance / size, _dot(error, cpu) / size**2)
    return Gap(math.inf, math.inf)
