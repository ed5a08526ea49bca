"""Which tensors a script's callbacks read between two steps. A replay must show them those as they were."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode

_GRADIENT = torch.Tensor.grad.__get__


class TensorReads(TorchFunctionMode):
    """Notes each parameter and buffer that is handed to any function of PyTorch, until `close`."""

    def __init__(self, on_gradient_read: Callable[[], None]) -> None:
        """`on_gradient_read` is called if a callback looks at a gradient, which no recording keeps."""
        super().__init__()
        self._on_gradient_read = on_gradient_read
        self._read: set[int] = set()
        torch._C._push_on_torch_function_stack(self)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Note the tensors among a function's arguments, and call it."""
        self._note(args)
        if kwargs:
            self._note(kwargs.values())
        if function == _GRADIENT:
            self._on_gradient_read()
        return function(*args, **(kwargs or {}))

    def close(self) -> set[int]:
        """Stop watching, and return the `id` of each tensor that was read."""
        # A mode of the script's own may have been entered since, and must stay.
        above = []
        while torch._C._len_torch_function_stack():
            if (mode := torch._C._pop_torch_function_stack()) is self:
                break
            above.append(mode)
        for mode in reversed(above):
            torch._C._push_on_torch_function_stack(mode)
        return self._read

    def _note(self, values: Any) -> None:
        """Add the tensors among some values to those that were read, with the one behind any Keras variable."""
        for value in values:
            if isinstance(value, torch.Tensor):
                self._read.add(id(value))
            elif isinstance(value, list | tuple):
                self._note(value)
            elif (tensor := getattr(value, "_value", None)) is not None:
                self._read.add(id(tensor))


def run_without_noting_reads(work: Callable[[], Any]) -> Any:
    """Do work that cannot touch a variable. Its reads are noted only if a mode of the user's lies above ours."""
    if not isinstance(_get_current_function_mode(), TensorReads):
        return work()
    mode = torch._C._pop_torch_function_stack()
    try:
        return work()
    finally:
        torch._C._push_on_torch_function_stack(mode)
