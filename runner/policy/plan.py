"""A plan: the device that an attempt runs on, and the remedies in force.

A remedy is a string: its name, and for some an argument after a colon, as in `micro_batch:4`. Plans are
immutable, so the history of a run keeps the very plan under which each fault was met.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

RESTARTS = ("retry", "recycle")
"""Remedies that keep the plan."""

MOVES = ("mlx", "cpu")
"""Remedies that leave TensorFlow's GPU."""

# The other remedies are the GPU's. The memory that micro-batches save is shared.
_OF_BOTH_DEVICES = ("micro_batch", "tuning_off")

_UNTUNING = ("tuning_off", "gpu_tuning_off")

LAYER_SEPARATOR = "/"  # The one character that Keras forbids in a layer's name.


def name_of(remedy: str) -> str:
    """Return a remedy's name without its argument: `micro_batch` for `micro_batch:4`."""
    return remedy.partition(":")[0]


def argument_of(remedy: str) -> str:
    """Return what follows the colon in a remedy, such as `4` in `micro_batch:4`, or ""."""
    return remedy.partition(":")[2]


def pin(layers: Iterable[str]) -> str:
    """Return the remedy that keeps these layers on the CPU."""
    return "pin_to_cpu:" + LAYER_SEPARATOR.join(layers)


@dataclass(frozen=True)
class Plan:
    """The device that an attempt runs on, and the remedies in force."""

    device: str = "gpu"
    remedies: tuple[str, ...] = ()

    @property
    def engine(self) -> str:
        """Return the library that makes the steps: "tensorflow" or "mlx"."""
        return "mlx" if "mlx" in self.remedies else "tensorflow"

    @property
    def is_reference(self) -> bool:
        """Return whether this is TensorFlow on the CPU, by which all else is judged."""
        return self.device == "cpu" and self.engine == "tensorflow"

    @property
    def tensorflow_has_the_gpu(self) -> bool:
        """Return whether TensorFlow, and not MLX, runs the steps on the GPU."""
        return self.device == "gpu" and self.engine == "tensorflow"

    @property
    def allows_bursts(self) -> bool:
        """Return whether many steps may run in one graph call: under TensorFlow, unless tuning is off."""
        return self.engine == "tensorflow" and not any(map(self.has, _UNTUNING))

    @property
    def place(self) -> str:
        """Return where the steps run, as users read it: "CPU", "GPU" or "GPU (MLX)"."""
        device = self.device.upper()
        return f"{device} (MLX)" if self.engine == "mlx" else device

    def has(self, name: str) -> bool:
        """Return whether a remedy of this name is in force, whatever its argument."""
        return any(name_of(remedy) == name for remedy in self.remedies)

    @property
    def pinned_layers(self) -> frozenset[str]:
        """Return the names of the layers that the plan keeps on the CPU."""
        pins = (argument_of(remedy) for remedy in self.remedies if name_of(remedy) == "pin_to_cpu")
        return frozenset(layer for layers in pins for layer in layers.split(LAYER_SEPARATOR))

    @property
    def micro_batches(self) -> int:
        """Return how many parts each batch is split into, which is 1 without that remedy."""
        return max((int(argument_of(r)) for r in self.remedies if name_of(r) == "micro_batch"), default=1)

    def adding(self, remedy: str) -> Plan:
        """Return the plan with this remedy in force, and without those that it replaces or makes pointless."""
        if remedy in RESTARTS or remedy in self.remedies:
            return self
        if remedy in MOVES:
            shared = (r for r in self.remedies if name_of(r) in _OF_BOTH_DEVICES)
            return Plan("cpu" if remedy == "cpu" else self.device, (*shared, remedy))
        kept = self.without("micro_batch") if name_of(remedy) == "micro_batch" else self
        kept = kept.without("gpu_tuning") if remedy in _UNTUNING else kept
        kept = kept.without("pack_masks") if remedy in (*_UNTUNING, "cudnn_off") else kept
        return Plan(self.device, (*kept.remedies, remedy))

    def without(self, remedy: str) -> Plan:
        """Return the plan without one remedy or, given a bare name, without all of that name."""
        return Plan(self.device, tuple(r for r in self.remedies if remedy not in (r, name_of(r))))


def first_plan(device: str, remedies: Iterable[str]) -> Plan:
    """Return the plan of a run's first attempt, from the `device` setting and the remedies to start with."""
    remedies = tuple(dict.fromkeys(r for r in remedies if r != "cpu" or device == "auto"))
    remedies = tuple(r for r in remedies if r != "mlx" or "cpu" not in remedies)
    return Plan("cpu" if device == "cpu" or "cpu" in remedies else "gpu", remedies)
