"""A plan: the device and the remedies in force."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass

from macml.runner.errors import BadInput

REMEDIES = {
    "xla_off": "Turning XLA off",
    "fusion_off": "Turning the plugin's graph fusions off",
    "arithmetic_off": "Turning TensorFlow's arithmetic pass off",
    "cudnn_off": "Running recurrent layers without their cuDNN kernel",
    "legacy_optimizer": "Switching to the legacy optimizer's fused update",
    "pin_to_cpu": "Moving {} to the CPU",
    "micro_batch": "Splitting each batch into {} parts",
    "cpu": "Moving to the CPU",
}
"""Each change that a plan can hold, and how it is announced. An argument follows a colon."""

RESTARTS = {"retry": "Trying again in a fresh process", "recycle": "Starting a fresh process"}
"""Remedies that keep the plan."""

_LAYER_SEPARATOR = "/"  # The one character that Keras forbids in a layer's name.


def name_of(remedy: str) -> str:
    return remedy.partition(":")[0]


def _argument_of(remedy: str) -> str:
    return remedy.partition(":")[2]


def pin(layers: Iterable[str]) -> str:
    return "pin_to_cpu:" + _LAYER_SEPARATOR.join(layers)


def announce(remedy: str) -> str:
    *first, last = _argument_of(remedy).split(_LAYER_SEPARATOR)
    if len(first) > 4:
        first, last = first[:3], f"{len(first) - 2} more layers"
    argument = f"{', '.join(first)} and {last}" if first else last
    return {**REMEDIES, **RESTARTS}[name_of(remedy)].format(argument)


@dataclass(frozen=True)
class Plan:
    device: str = "gpu"
    remedies: tuple[str, ...] = ()

    def has(self, name: str) -> bool:
        return any(name_of(remedy) == name for remedy in self.remedies)

    @property
    def pinned_layers(self) -> frozenset[str]:
        pins = (_argument_of(remedy) for remedy in self.remedies if name_of(remedy) == "pin_to_cpu")
        return frozenset(layer for layers in pins for layer in layers.split(_LAYER_SEPARATOR))

    @property
    def micro_batches(self) -> int:
        return max((int(_argument_of(r)) for r in self.remedies if name_of(r) == "micro_batch"), default=1)

    def adding(self, remedy: str) -> Plan:
        if remedy in RESTARTS or remedy in self.remedies:
            return self
        if remedy == "cpu":
            # The other remedies were the GPU's, but the memory that micro-batches save is shared.
            return Plan("cpu", (*(r for r in self.remedies if name_of(r) == "micro_batch"), "cpu"))
        kept = self.without("micro_batch") if name_of(remedy) == "micro_batch" else self
        return Plan(self.device, (*kept.remedies, remedy))

    def without(self, remedy: str) -> Plan:
        """Drop one remedy or, given a bare name, all of that name."""
        return Plan(self.device, tuple(r for r in self.remedies if remedy not in (r, name_of(r))))


def first_plan(device: str, remedies: Iterable[str]) -> Plan:
    remedies = tuple(dict.fromkeys(r for r in remedies if r != "cpu" or device == "auto"))
    return Plan("cpu" if device == "cpu" or "cpu" in remedies else "gpu", remedies)


def parse_remedies(texts: Iterable[str]) -> tuple[str, ...]:
    """Check `fallback.start_with`. Restarts pass and are dropped, so a summary's list can be pasted in."""
    return tuple(_parse_remedy(str(text)) for text in texts if text not in RESTARTS)


def _parse_remedy(text: str) -> str:
    name, argument = name_of(text), _argument_of(text)
    if name not in REMEDIES:
        near = difflib.get_close_matches(name, REMEDIES, n=1)
        hint = f"Did you mean {near[0]}?" if near else f"Choose from {', '.join(REMEDIES)}."
        raise BadInput(f"fallback.start_with: {name} is not a remedy. {hint}")
    if name == "micro_batch":
        if argument and not (argument.isdecimal() and int(argument) >= 2):
            raise BadInput(f"fallback.start_with: {text} needs 2 or more parts, as in micro_batch:4.")
        return f"micro_batch:{argument or 2}"
    if name == "pin_to_cpu" and not argument:
        raise BadInput("fallback.start_with: pin_to_cpu needs layer names, as in pin_to_cpu:dense/dense_1.")
    if name != "pin_to_cpu" and argument:
        raise BadInput(f"fallback.start_with: {name} takes no argument. Remove ':{argument}'.")
    return text
