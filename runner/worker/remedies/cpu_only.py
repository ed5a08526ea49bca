"""`cpu` for PyTorch, JAX and MLX: whatever the job asks for, nothing reaches the GPU.

A script written for a Mac names the GPU outright, as in `tensor.to("mps")`, which goes round any default. It must
still finish on the CPU, so such requests are granted there and not refused.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

from macml.callbacks.patching import shadow, wrap


@functools.cache
def keep_torch_on_cpu(torch: Any) -> Any:
    """Make each tensor and generator that is asked for on MPS come into being on the CPU.

    Every new tensor is allocated by one of two ops, so replacing those covers `to`, the factories and `torch.load`. It
    returns the library that holds the replacements, which last as long as that does.
    """
    if not torch.backends.mps.is_available():
        return None

    def allocate_on_cpu(op: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run an allocating op with the CPU as its device."""
        return op(*args, **(kwargs | {"device": torch.device("cpu")}))

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns of any kernel that is replaced.
        for op in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default):
            library.impl(op, functools.partial(allocate_on_cpu, op), "MPS", allow_override=True)
    # A stored tensor that names MPS is given its storage directly.
    torch.serialization.register_package(
        0, lambda storage: None, lambda storage, place: storage if place.startswith("mps") else None
    )
    shadow(torch, Generator=_create_generator_class(torch.Generator))
    return library


def keep_jax_on_cpu(jax: Any) -> None:
    """Leave JAX only its CPU, whatever the script has put in the environment."""
    jax.config.update("jax_platforms", "cpu")


@functools.cache
def keep_mlx_on_cpu(mx: Any) -> None:
    """Make the CPU MLX's default device for good, and what the name `mx.gpu` stands for."""
    mx.set_default_device(mx.cpu)
    shadow(mx, gpu=mx.cpu)
    wrap(mx, "set_default_device", lambda stock, device: stock(mx.cpu))


def keep_keras_on_cpu() -> None:
    """Make the CPU the device of Keras on PyTorch, by default and inside `keras.device`."""
    for name, module in list(sys.modules.items()):
        if name.startswith("keras.src.backend.torch") and "DEFAULT_DEVICE" in vars(module):
            shadow(module, DEFAULT_DEVICE="cpu")
            wrap(module, "_parse_device_input", _choose_cpu_for_mps)


def _choose_cpu_for_mps(stock: Callable[[Any], str], name: Any) -> str:
    """Return the device that Keras would use for a name, unless that is MPS."""
    device = stock(name)
    return "cpu" if device.startswith("mps") else device


def _create_generator_class(stock: type) -> type:
    """Return a stand-in for `torch.Generator` that makes the CPU's generators where MPS's are asked for."""

    class StandsIn(type):
        """Makes the stand-in build, and pass for the class of, PyTorch's own generators."""

        def __call__(cls, device: Any = "cpu") -> Any:
            """Return one of PyTorch's generators for a device, or for the CPU in place of MPS."""
            return stock("cpu" if str(device).startswith("mps") else device)

        def __getattr__(cls, name: str) -> Any:
            """Return a method of PyTorch's own class."""
            return getattr(stock, name)

        def __instancecheck__(cls, thing: Any) -> bool:
            """Return whether a thing is one of PyTorch's generators."""
            return isinstance(thing, stock)

    return StandsIn("Generator", (), {})
