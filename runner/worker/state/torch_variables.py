"""PyTorch's state that no Keras variable holds, in a form that a checkpoint can read and write like one."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import torch

from macml.callbacks import keras_compat

_LENGTH_BYTES = 2


class TensorVariable:
    """A plain tensor, such as a buffer of a `torch.nn.Module` or a moment of one of PyTorch's optimizers."""

    trainable = False

    def __init__(self, tensor: torch.Tensor) -> None:
        self.value = tensor
        self.shape = tuple(tensor.shape)

    def numpy(self) -> np.ndarray:
        """Return a copy of the tensor as an array."""
        return keras.ops.convert_to_numpy(self.value)

    def assign(self, array: np.ndarray) -> None:
        """Write an array into the tensor."""
        with torch.no_grad(), keras.device("cpu"):
            self.value.copy_(keras.ops.convert_to_tensor(array))


class GroupRate:
    """The learning rate of one parameter group of a PyTorch optimizer."""

    trainable = False
    shape = ()

    def __init__(self, group: dict[str, Any]) -> None:
        self._group = group

    def numpy(self) -> np.ndarray:
        """Return the rate as an array."""
        return np.array(float(self._group["lr"]))

    def assign(self, array: np.ndarray) -> None:
        """Set the rate."""
        self._group["lr"] = float(array)


class GlobalGenerators:
    """PyTorch's default random generators, from which dropout and shuffling draw.

    Their state is one array whose shape is the same on every device, so that a checkpoint from the GPU loads on the
    CPU. The first row is the CPU's state. The second is the length of the GPU's state, and then that state.
    """

    trainable = False
    include_the_gpu = False
    """Set by the back end while this process computes on MPS. Otherwise the GPU must be left alone."""

    def __init__(self) -> None:
        self.shape = (2, _LENGTH_BYTES + torch.get_rng_state().numel())

    def numpy(self) -> np.ndarray:
        """Return the state of the generators as an array of bytes."""
        states = [torch.get_rng_state(), *([torch.mps.get_rng_state()] if self.include_the_gpu else [])]
        rows = np.zeros(self.shape, np.uint8)
        for row, state in zip(rows, states, strict=False):
            row[:_LENGTH_BYTES] = list(state.numel().to_bytes(_LENGTH_BYTES, "little"))
            row[_LENGTH_BYTES : _LENGTH_BYTES + state.numel()] = state.numpy()
        return rows

    def assign(self, array: np.ndarray) -> None:
        """Put the generators into a state that `numpy` has returned, here or on another device."""
        on_cpu, on_gpu = map(_unpack_state, array)
        if self.include_the_gpu and on_gpu.numel():
            torch.mps.set_rng_state(on_gpu)
        torch.set_rng_state(on_cpu)


def list_buffers(module: torch.nn.Module) -> list[TensorVariable]:
    """Return the buffers of the PyTorch modules in a model, such as the running mean of `torch.nn.BatchNorm2d`."""
    return [TensorVariable(buffer) for buffer in module.buffers()]


def list_random_state() -> list[Any]:
    """Return PyTorch's generators and, once it exists, the one that `keras.random` uses when given no seed."""
    of_keras = keras_compat.global_random_state(create=False)
    return [GlobalGenerators(), *([] if of_keras is None else [of_keras])]


def list_variables(thing: Any) -> list[Any] | None:
    """Return the state of a PyTorch optimizer, module or tensor, or None if the thing is none of those."""
    if isinstance(thing, torch.optim.Optimizer):
        weights = [weight for group in thing.param_groups for weight in group["params"]]
        values = [value for weight in weights for value in thing.state.get(weight, {}).values()]
        moments = [TensorVariable(value) for value in values if torch.is_tensor(value)]
        return [*map(GroupRate, thing.param_groups), *moments]
    if isinstance(thing, torch.nn.Module) and not isinstance(thing, keras.layers.Layer):
        return [*map(TensorVariable, thing.parameters()), *list_buffers(thing)]
    return [TensorVariable(thing)] if torch.is_tensor(thing) else None


def _unpack_state(row: np.ndarray) -> torch.Tensor:
    """Return the generator's state that one row of `GlobalGenerators.numpy` holds."""
    length = int.from_bytes(row[:_LENGTH_BYTES].tobytes(), "little")
    return torch.from_numpy(row[_LENGTH_BYTES : _LENGTH_BYTES + length].copy())
