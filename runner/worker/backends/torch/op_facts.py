"""What an op's schema says about it, and the signature by which one call of it is told from another.

Most wrong results on MPS belong to one op at one shape, one set of strides or one type. A *signature* holds just
those, with the op's settings, such as its axis. It leaves out values that change from step to step, such as a rate.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from macml.runner.worker.backends.torch.cpu_references import REFERENCES

Op = Any
"""One overload of an operator, such as `torch.ops.aten.relu.default`."""
Arguments = dict[str, Any]

# They allocate, or hand a number to Python, and compute nothing.
_WITHOUT_ARITHMETIC = (
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("resize_", "resize_as_", "set_", "_local_scalar_dense", "record_stream", "is_pinned", "_pin_memory"),
)
_COPIES = ("_to_copy", "copy_")
_VALUE_TYPES = ("Tensor", "number", "float", "complex", "Generator")


@dataclass(frozen=True, eq=False)
class OpFacts:
    """The facts about one op that do not depend on its arguments."""

    op: Op
    name: str
    """Such as `aten.relu.default`. It is also how a plan names the op."""
    argument_names: tuple[str, ...]
    written: tuple[str, ...]
    """The arguments that it changes in place."""
    settings: frozenset[str]
    """The arguments that say how it computes, as against the values that it computes with."""
    is_view: bool
    is_copy: bool
    is_comparable: bool
    """False for an op that computes nothing, and for one that draws: each device has its own series."""

    def name_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Return the arguments of a call in one dict, by the names in the op's schema."""
        return dict(zip(self.argument_names, args, strict=False), **kwargs)

    def call(self, arguments: Arguments) -> Any:
        """Call the op with arguments that `name_arguments` has gathered, and return its result."""
        return self.op(**arguments)


@functools.cache
def facts_of(op: Op) -> OpFacts:
    """Return what an op's schema and tags say about it."""
    schema = op._schema
    family = schema.name.partition("::")[2]
    # Unlike the schema's own marks, this knows that batch normalisation changes its running statistics.
    mutations = torch._C._SchemaInfo(schema)
    draws = torch.Tag.nondeterministic_seeded in op.tags and str(op) not in REFERENCES
    is_view = op.is_view or torch.Tag.inplace_view in op.tags or family == "_unsafe_view"
    return OpFacts(
        op=op,
        name=str(op),
        argument_names=tuple(argument.name for argument in schema.arguments),
        written=tuple(argument.name for argument in schema.arguments if mutations.is_mutable(argument.name)),
        settings=frozenset(
            argument.name
            for argument in schema.arguments
            if not any(kind in str(argument.type) for kind in _VALUE_TYPES)
        ),
        is_view=is_view,
        is_copy=family in _COPIES,
        is_comparable=not (draws or family in _WITHOUT_ARITHMETIC),
    )


def signature_of(facts: OpFacts, arguments: Arguments) -> int | None:
    """Return a number that stands for an op's shapes, strides, types and settings, or None if no GPU is involved."""
    parts: list[Any] = [facts]
    uses_gpu = False
    for name, value in arguments.items():
        if name in facts.settings:
            parts.append(tuple(value) if isinstance(value, list) else value)
            uses_gpu = uses_gpu or (isinstance(value, torch.device) and value.type == "mps")
            continue
        for tensor in tensors_in(value):
            parts.append(describe_layout(tensor))
            uses_gpu = uses_gpu or tensor.is_mps
    return hash(tuple(parts)) if uses_gpu else None


def describe_layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Return what decides which kernel reads a tensor, and how: its shape, strides, type and device."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return tensor.layout, tensor.dtype, tensor.is_mps
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_mps, tensor.storage_offset() > 0


def only_transfers(facts: OpFacts, arguments: Arguments) -> bool:
    """Return whether a call only moves a dense tensor to another device. Every comparison rests on such copies.

    On the way to MPS the type may change too, since PyTorch converts such a tensor while it is still on the CPU.
    """
    if not facts.is_copy:
        return False
    source = arguments["src" if "src" in arguments else "self"]
    if "src" in arguments:
        target = arguments["self"]
        if not (torch.is_tensor(source) and target.shape == source.shape and target.is_contiguous()):
            return False
        device, dtype = target.device, target.dtype
    else:
        device = arguments.get("device") or source.device
        dtype = arguments.get("dtype") or source.dtype
    if device.type == "meta":  # Keras works out shapes there, and no number is copied.
        return True
    crosses = (device.type == "mps") != source.is_mps
    return crosses and source.is_contiguous() and (source.is_cpu or dtype == source.dtype)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors in a value, which may be one itself, or a list, a tuple or a dict of such values."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(part)
