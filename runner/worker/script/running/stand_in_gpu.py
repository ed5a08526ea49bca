"""On the CPU, a script that takes for granted that a GPU is listed is shown one. Keras and TensorFlow are not."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from macml.callbacks.patching import wrap
from macml.runner import machine
from macml.runner.policy.plan import Plan
from macml.runner.worker.errors import LIBRARIES

_ABOUT_A_DEVICE = {
    "set_memory_growth": None,
    "get_memory_growth": False,
    "set_logical_device_configuration": None,
    "set_virtual_device_configuration": None,
    "get_device_details": {"device_name": "the CPU, in place of the GPU"},
}


def install(tf: Any, plan: Plan) -> None:
    """Patch TensorFlow's lists of devices, if the plan has taken a GPU away from the script."""
    if plan.tensorflow_has_the_gpu or not (plan.has("cpu") or plan.has("mlx") or machine.plugins()):
        return
    physical = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    # Soft placement runs on the CPU whatever asks for this device.
    logical = tf.config.LogicalDevice("/device:GPU:0", "GPU")

    def listing(device: Any) -> Callable[..., Any]:
        def around(stock: Callable[..., Any], device_type: str | None = None) -> Any:
            found = stock(device_type)
            is_missed = device_type in (None, "GPU") and all(one.device_type != "GPU" for one in found)
            return [*found, device] if is_missed and _script_asks() else found

        return around

    def ignoring(answer: Any) -> Callable[..., Any]:
        return lambda stock, device, *args, **kwargs: (
            answer if device is physical else stock(device, *args, **kwargs)
        )

    def only_real(stock: Callable[..., Any], devices: Any, device_type: str | None = None) -> None:
        chosen = devices if isinstance(devices, list) else [devices]
        stock([device for device in chosen if device.device_type != "GPU"], device_type)

    arounds = {name: ignoring(answer) for name, answer in _ABOUT_A_DEVICE.items()}
    arounds |= {"list_physical_devices": listing(physical), "list_logical_devices": listing(logical)}
    for module in (tf.config, tf.config.experimental):
        for name, around in (arounds | {"set_visible_devices": only_real}).items():
            if name in vars(module):
                wrap(module, name, around)
    wrap(tf.test, "gpu_device_name", lambda stock: logical.name if _script_asks() else stock())


def _script_asks() -> bool:
    """Return whether the caller of the patched function is the user's own code."""
    # Above this frame are the function that stands in, and the wrapper around that.
    return not sys._getframe(3).f_code.co_filename.startswith(LIBRARIES)
