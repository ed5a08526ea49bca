"""One call of an op, copied to the CPU before it runs, so that either device can compute it again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from macml.runner.worker.backends.torch.cpu_references import REFERENCES
from macml.runner.worker.backends.torch.op_facts import Arguments, OpFacts, tensors_in

_CPU = torch.device("cpu")
_GPU = torch.device("mps")
# A view that skips more of its storage than this is copied densely, like a column of a whole data set.
_MOST_SPARSE = 8


@dataclass(frozen=True)
class Outcome:
    """All that a call has produced: its result, and its arguments as it has left them."""

    facts: OpFacts
    result: Any
    arguments: Arguments

    @property
    def results(self) -> list[Any]:
        """Each tensor or number that the call has returned or changed in place, in a fixed order."""
        returned = self.result if isinstance(self.result, list | tuple) else [self.result]
        changed = tensors_in([self.arguments.get(name) for name in self.facts.written])
        return [*returned, *(one for one in changed if not any(one is other for other in returned))]

    def hand_over(self, arguments: Arguments) -> Any:
        """Write what the CPU has changed into the GPU's own `arguments`, and return the result as tensors on the GPU."""
        originals = {}
        for name in self.facts.written:
            pairs = zip(tensors_in(self.arguments.get(name)), tensors_in(arguments.get(name)), strict=True)
            for on_cpu, original in pairs:
                if original.shape != on_cpu.shape:  # An `out` argument takes the shape of the result.
                    original.resize_(on_cpu.shape)
                original.copy_(on_cpu)
                originals[id(on_cpu)] = original
        return _map_tensors(
            lambda one: originals[id(one)] if id(one) in originals else one.to(_GPU), self.result
        )


class CopiedCall:
    """An op with copies of its real arguments. The copies keep their strides, since many faults depend on those."""

    def __init__(self, facts: OpFacts, arguments: Arguments) -> None:
        self.facts = facts
        self.arguments: Arguments = _map_tensors(lambda tensor: copy_to(_CPU, tensor), arguments)
        pairs = list(zip(tensors_in(self.arguments), tensors_in(arguments), strict=True))
        self.size_in_bytes = sum(copy.numel() * copy.element_size() for copy, _ in pairs)
        self._were_on_gpu = {id(copy) for copy, original in pairs if original.is_mps}

    def run_on_cpu(self, change: Callable[[torch.Tensor], torch.Tensor] | None = None) -> Outcome:
        """Compute the call on the CPU. `change` may return a copy of each tensor with other values."""
        arguments = dict(self.arguments)
        for name, value in arguments.items():
            if isinstance(value, torch.device):
                arguments[name] = _CPU
            elif change is not None:
                arguments[name] = _map_tensors(change, value)
            elif name in self.facts.written:
                arguments[name] = _map_tensors(lambda tensor: copy_to(_CPU, tensor), value)
        reference = REFERENCES.get(self.facts.name)
        result = reference(**arguments) if reference else self.facts.call(arguments)
        return Outcome(self.facts, result, arguments)

    def run_on_gpu(self) -> Outcome:
        """Compute the call on the GPU again, on fresh copies of its arguments."""
        arguments = _map_tensors(
            lambda tensor: copy_to(_GPU if id(tensor) in self._were_on_gpu else _CPU, tensor), self.arguments
        )
        return Outcome(self.facts, self.facts.call(arguments), arguments)


def copy_to(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy of a tensor on a device, with the same strides.

    It copies a plain stretch of the storage, and so leans on no kernel of the GPU's that reads strides.
    """
    is_plain = tensor.layout is torch.strided and not (
        tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    )
    if not is_plain or tensor.is_contiguous():
        return tensor.detach().to(device, copy=True)
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if not tensor.numel() or span > max(_MOST_SPARSE * tensor.numel(), 1 << 16):
        return tensor.detach().to(device, copy=True)
    stretch = tensor.detach().as_strided((span,), (1,)).to(device, copy=True)
    return stretch.as_strided(tensor.shape, tensor.stride())


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Return a value, or a list, a tuple or a dict of values, with the function applied to each tensor in it."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: _map_tensors(function, part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        parts = [_map_tensors(function, part) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    return value
