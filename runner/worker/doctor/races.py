"""The doctor's race: a step of a few common models on TensorFlow's two devices, and under MLX."""

from __future__ import annotations

import contextlib
import math
from typing import Any, cast

from keras import layers

from macml.runner.policy.race import Heats
from macml.runner.records.doctor_findings import RaceResult
from macml.runner.worker.backends.tensorflow.rivals import GraphRivals
from macml.runner.worker.doctor.probes import Layers, Workload
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.ledger import Call

_MLX_SECONDS = 60.0


def _dense(width: int) -> Layers:
    """Return a function that makes three Dense layers of this width."""
    return lambda: [layers.Dense(width, activation="relu") for _ in range(3)]


def _convolutions() -> list[Any]:
    """Return three blocks of convolution, batch normalisation, ReLU and pooling."""

    def block(filters: int) -> list[Any]:
        """Return a convolution with batch normalisation, ReLU and pooling."""
        conv = layers.Conv2D(filters, 3, padding="same")
        return [conv, layers.BatchNormalization(), layers.ReLU(), layers.MaxPooling2D()]

    return [*block(32), *block(64), *block(128)]


MODELS: dict[str, tuple[Layers, tuple[int, ...], int]] = {
    "a small MLP": (_dense(64), (64,), 32),
    "a large MLP": (_dense(1024), (1024,), 256),
    "a CNN with BatchNorm": (_convolutions, (32, 32, 3), 64),
    "an LSTM": (lambda: [layers.LSTM(128)], (32, 16), 64),
}
"""Their layers, the shape of an example, and the size of a batch."""


def race(name: str, guard: Guard) -> RaceResult:
    """Time a step of the named model on the CPU, on TensorFlow's GPU and under MLX.

    The watchdog holds TensorFlow to its deadline.
    """
    work = Workload(guard.link.pulse, *MODELS[name], optimizer="Adam")
    rivals = GraphRivals(guard, Call(work.engine(), work.batch), work.model, work.batch, _MLX_SECONDS)
    heats = Heats(["cpu", "mlx", "gpu"] if guard.on_gpu else ["cpu", "mlx"])
    with contextlib.closing(rivals):
        while names := heats.next:
            for contestant in names:
                heats.add(contestant, rivals.seconds_per_step(contestant))
    seconds = {contestant: value for contestant, value in heats.results.items() if value < math.inf}
    note = f"MLX is out: {rivals.failure}." if rivals.failure else ""

    return cast(RaceResult, {"model": name, "gpu": None, "mlx": None, **seconds, "note": note})
