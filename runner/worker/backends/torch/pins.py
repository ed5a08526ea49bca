"""`pin_to_cpu` under PyTorch: puts the CPU's kernel of an op in the place of the GPU's.

The kernel is replaced in PyTorch's dispatcher, so the pin holds on every thread, and also where no op is watched.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch

from macml.runner.worker.backends.torch.copied_call import CopiedCall
from macml.runner.worker.backends.torch.op_facts import OpFacts, facts_of


class Pins:
    """The ops that this process runs on the CPU although their tensors are on the GPU."""

    def __init__(self) -> None:
        self.ops: set[OpFacts] = set()
        self._library = torch.library.Library("aten", "IMPL")

    def can_pin(self, facts: OpFacts) -> bool:
        """Return whether an op can be moved. A copy cannot, since moving any op takes copies."""
        return facts.name.startswith("aten.") and not facts.is_copy

    def add(self, facts: OpFacts) -> None:
        """Run an op on the CPU from now on."""
        self.ops.add(facts)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch warns of any kernel that is replaced.
            kernel = functools.partial(_run_on_cpu, facts)
            self._library.impl(facts.op, kernel, "MPS", allow_override=True)

    def add_by_name(self, name: str) -> bool:
        """Pin the op with a name such as `aten.relu.default`, and return whether there is one that can be pinned."""
        try:
            facts = facts_of(functools.reduce(getattr, name.split("."), torch.ops))
        except AttributeError:
            return False
        if self.can_pin(facts):
            self.add(facts)
        return facts in self.ops


def _run_on_cpu(facts: OpFacts, /, *args: Any, **kwargs: Any) -> Any:
    """Compute a call whose tensors are on the GPU with the CPU's kernel, and return its result on the GPU."""
    arguments = facts.name_arguments(args, kwargs)
    return CopiedCall(facts, arguments).run_on_cpu().hand_over(arguments)
