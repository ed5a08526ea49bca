"""All that the child needs to know of MLX. Importing this does not import MLX."""

from __future__ import annotations

from typing import Any

NAME = "MLX"
# On an M5, MLX otherwise multiplies float32 with 10 bits, which is 8e-4 off.
ENVIRONMENT = {"KERAS_BACKEND": "mlx", "MLX_ENABLE_TF32": "0"}


def keep_to_the_cpu() -> None:
    import mlx.core as mx

    mx.set_default_device(mx.Device(mx.cpu))


def compute(*trees: Any) -> None:
    """MLX is lazy. This waits for the device, so that a fault shows at its own step."""
    import mlx.core as mx

    mx.eval(*trees)
