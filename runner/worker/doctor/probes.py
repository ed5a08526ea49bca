"""Small workloads, each of which meets one kind of fault that Metal's users have reported."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from macml.callbacks import ParityCheck
from macml.callbacks.comparing.checker import Checker
from macml.callbacks.comparing.graph_engine import GraphEngine, engine_of
from macml.callbacks.events import Fault, FaultSeen
from macml.callbacks.events import FaultKind as Kind
from macml.callbacks.keras_compat import KERAS_3
from macml.callbacks.measuring.footprint import footprint_mb
from macml.runner.policy.pace import duration
from macml.runner.records.protocol import Activity, Pulse

_CLASSES = 4
_SLOWER = 4.0
_LEAST_LEAK_MB = 0.25
_PLACEMENT = (Kind.COLOCATION, Kind.MISSING_KERNEL)

Layers = Callable[[], list[Any]]


@dataclass(frozen=True)
class Probe:
    """One small test of the GPU. `run` returns the fault that it met, or a few words on how it went."""

    name: str
    run: Callable[[Pulse], Fault | str]
    gaps: tuple[Kind, ...] = ()
    """What a sound plugin may lack. It fails loudly or only costs time, and a remedy is known."""
    known_remedy: str | None = None
    """It meets a known fault of Metal's, which a run avoids with this."""


class Workload:
    """A small compiled model with a batch of random data.

    Random numbers will do: what is judged is the device against the CPU, and never the model.
    """

    def __init__(
        self,
        pulse: Pulse,
        middle: Layers,
        shape: tuple[int, ...] = (16,),
        rows: int = 16,
        optimizer: str = "SGD",
        xla: bool = False,
        padded: bool = False,
    ) -> None:
        """Build and compile a classifier around the `middle` layers, and draw three batches of random data."""
        pulse.beat(Activity.STEP)
        keras.utils.set_random_seed(0)
        self.model = keras.Sequential(
            [keras.Input(shape), *middle(), layers.Flatten(), layers.Dense(_CLASSES)]
        )
        self.model.compile(
            getattr(keras.optimizers, optimizer)(1e-3, **{} if KERAS_3 else {"jit_compile": xla}),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            jit_compile=False,
        )
        self.x = np.random.uniform(0, 4, (3 * rows, *shape)).astype("float32")
        if padded:
            self.x[:, shape[0] // 2 :] = 0
        self.y = np.random.randint(_CLASSES, size=3 * rows)
        self._pulse = pulse
        self.batch = (tf.constant(self.x[:rows]), tf.constant(self.y[:rows]))
        self.function = tf.function(self.model.train_step, jit_compile=xla)

    def engine(self) -> GraphEngine:
        """Return the engine for the model's traced training step."""
        return engine_of(self.function.get_concrete_function(self.batch))

    def step(self) -> None:
        """Beat the pulse, make one training step, and wait for its loss."""
        self._pulse.beat(Activity.STEP)
        float(self.engine().step([self.batch])["loss"])


def _against_the_cpu(middle: Layers, pulse: Pulse, **options: Any) -> Fault | str:
    """Train a model with these layers for five steps, compare it with the CPU, and return the fault or how it went."""
    work = Workload(pulse, middle, **options)
    for _ in range(5):
        work.step()
    pulse.beat(Activity.STEP)
    check = ParityCheck((work.x, work.y), report=lambda event: None)
    check.set_model(work.model)
    result = check.check(5)
    if isinstance(result, FaultSeen):
        return result.fault
    return f"runs, but is not checked: {result.not_checked}" if result.not_checked else "agrees with the CPU"


def _runs(middle: Layers, pulse: Pulse, **options: Any) -> str:
    """Make one training step of a model with these layers, and return "runs" if that raises nothing."""
    Workload(pulse, middle, **options).step()
    return "runs"


def _integer_sum(pulse: Pulse) -> str:
    """Run a graph that sums int64 tensors, and return "runs" if that raises nothing."""
    pulse.beat(Activity.STEP)
    tf.function(lambda x: 2 * x + x // 2 + x // 3 + x // 5)(tf.range(4, dtype=tf.int64)).numpy()
    return "runs"


def _speed(width: int, rows: int, pulse: Pulse) -> Fault | str:
    """Time a dense model's step on both devices, and return a fault if the GPU is far slower, or else the timings."""
    work = Workload(pulse, partial(_dense, width), (width,), rows)
    timer = Checker(lambda engine: pulse.beat(Activity.STEP)).seconds_per_step
    gpu, cpu = (timer(engine, work.batch) for engine in (work.engine(), work.engine().reference(work.batch)))
    told = f"{duration(gpu)} a step, against {duration(cpu)} on the CPU"
    return Fault(Kind.SLOW, told) if gpu > _SLOWER * cpu else told


def _memory(pulse: Pulse) -> Fault | str:
    """Train while measuring memory, and return a leak's fault or "stays level". A cache fills and levels off,
    so only growth in the last stretches counts.
    """
    work = Workload(pulse, _dense)
    sizes: list[float] = []
    deadline = time.monotonic() + 10
    stretch = 1
    while len(sizes) < 4 or (len(sizes) < 12 and time.monotonic() < deadline and sizes[-1] - sizes[0] < 500):
        for _ in range(stretch):
            work.step()
        sizes.append(footprint_mb(os.getpid()) or 0.0)
        if len(sizes) == 2 and sizes[1] - sizes[0] < 10 and stretch == 1:
            stretch = 25
            sizes = []
    growth = statistics.median(np.diff(sizes[-6:])) / stretch
    return Fault(Kind.LEAK, f"grows by {growth:.3g} MB a step") if growth > _LEAST_LEAK_MB else "stays level"


def _dense(width: int = 32) -> list[Any]:
    """Return two Dense layers with ReLU."""
    return [layers.Dense(width, activation="relu"), layers.Dense(width, activation="relu")]


def _convolution() -> list[Any]:
    """Return a convolution with batch normalisation, ReLU and pooling."""
    return [
        layers.Conv2D(8, 3),
        layers.BatchNormalization(),
        layers.Activation("relu"),
        layers.MaxPooling2D(),
    ]


def _dropout() -> list[Any]:
    """Return a Dense layer that is followed by dropout."""
    return [layers.Dense(32, activation="tanh"), layers.Dropout(0.5)]


def _linear() -> list[Any]:
    """Return one Dense layer with no activation."""
    return [layers.Dense(32)]


def _masked(layer: Callable[[], Any]) -> Callable[[Pulse], Fault | str]:
    """Return a probe that compares `layer`, on padded and masked sequences, with the CPU."""
    return partial(_against_the_cpu, lambda: [layers.Masking(), layer()], shape=(6, 4), padded=True)


def _attention() -> keras.Model:
    """Return a small model of self-attention over a masked sequence."""
    x = keras.Input((6, 4))
    masked = layers.Masking()(x)
    return keras.Model(x, layers.MultiHeadAttention(2, 2)(masked, masked))


PROBES = (
    Probe("Dense with ReLU", partial(_against_the_cpu, _dense), known_remedy="fusion_off"),
    *(
        Probe(name, partial(_against_the_cpu, _linear, optimizer=name))
        for name in ("Adam", "AdamW", "RMSprop")
    ),
    Probe("XLA", partial(_runs, _linear, xla=True), (Kind.XLA_UNSUPPORTED,)),
    Probe("Conv2D with BatchNorm", partial(_against_the_cpu, _convolution, shape=(8, 8, 3))),
    Probe("Dropout", partial(_against_the_cpu, _dropout)),
    Probe("LSTM", partial(_against_the_cpu, lambda: [layers.LSTM(8)], shape=(6, 4)), _PLACEMENT),
    Probe("GRU", partial(_against_the_cpu, lambda: [layers.GRU(8)], shape=(6, 4)), _PLACEMENT),
    Probe("LSTM with a mask", _masked(lambda: layers.LSTM(8)), _PLACEMENT, known_remedy="cudnn_off"),
    Probe("Embedding", partial(_against_the_cpu, lambda: [layers.Embedding(5, 4)]), _PLACEMENT),
    Probe("int64 sums", _integer_sum),
    Probe("a batch of 4,096", partial(_runs, _dense, rows=4096)),
    Probe("speed, small model", partial(_speed, 32, 32), (Kind.SLOW,)),
    Probe("speed, large model", partial(_speed, 512, 256)),
    Probe("memory", _memory),
    # Last, since the remedy that it brings holds for the whole process.
    Probe("attention with a mask", _masked(_attention), _PLACEMENT, known_remedy="folding_off"),
)
