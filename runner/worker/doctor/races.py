"""The doctor's race: a step of a few common models on TensorFlow's two devices, and under MLX."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from keras import layers

from macml.runner.policy.race import Heats
from macml.runner.records.protocol import Activity
from macml.runner.worker.doctor.probes import Layers, Workload
from macml.runner.worker.engines.mlx.contestant import Contestant
from macml.runner.worker.guard.attempt import Guard

_MLX_SECONDS = 60.0


def _dense(width: int) -> Layers:
    return lambda: [layers.Dense(width, activation="relu") for _ in range(3)]


def _convolutions() -> list[Any]:
    def block(filters: int) -> list[Any]:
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


def race(name: str, guard: Guard) -> dict[str, Any]:
    """The watchdog holds TensorFlow to its deadline."""
    pulse = guard.link.pulse
    with tf.device("/CPU:0"):
        cpu = Workload(pulse, *MODELS[name], optimizer="Adam")
        function = cpu.function.get_concrete_function(cpu.batch)
    mlx = Contestant(cpu.model, cpu.batch, function, _MLX_SECONDS)

    def time_mlx() -> float:
        pulse.beat(Activity.USER_CODE)
        return mlx.seconds_per_step()

    timers: dict[str, Callable[[], float]] = {"cpu": _timer(cpu, "/CPU:0"), "mlx": time_mlx}
    if guard.on_gpu:
        timers["gpu"] = _timer(Workload(pulse, *MODELS[name], optimizer="Adam"), None)
    heats = Heats(timers)
    with contextlib.closing(mlx):
        while names := heats.next:
            for contestant in names:
                heats.add(contestant, timers[contestant]())
    seconds = {contestant: value for contestant, value in heats.results.items() if value < math.inf}
    note = f"MLX is out: {mlx.failure}." if mlx.failure else ""
    return {"model": name, "gpu": None, "mlx": None, **seconds, "note": note}


def _timer(work: Workload, device: str | None) -> Callable[[], float]:
    def best_of_three() -> float:
        with tf.device(device):
            return min(work.step() for _ in range(3))

    return best_of_three
