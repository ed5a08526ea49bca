"""A real TensorFlow PluggableDevice named GPU that fails on request. See docs/test-device.md."""

from __future__ import annotations

import collections
import contextlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from device.build import built

FAULTS = (
    "abort",
    "segfault",
    "hang",
    "unfused_crash",
    "unfused_error",
    "unfused_delay",
    "command_buffer",
    "leak",
    "delay",
    "launch_cost",
    "oom",
    "spurious_shape",
    "unknown_error",
    "missing_addn",
    "spam",
    "wrong_relu",
    "wrong_gradient",
    "wrong_update",
    "wrong_fused_update",
    "wrong_batch_norm",
    "shared_epsilon",
    "fused_crash",
    "noise",
    "bad_fusion",
    "stuck_random",
    "ignore_masks",
    "load_error",
    "load_abort",
)
MLX_FAULTS = ("abort", "oom", "hang", "leak", "slow", "wrong_relu")
KEYS = ("step", "relu", "until", "times", "amount")
HERE = Path(__file__).parent
METAL_TABLE = HERE / "metal-kernels.tsv"

Setting = bool | dict[str, float]
"""`True` for always and everywhere, or some of `KEYS`."""


def environment(
    state_dir: Path, metal: bool = False, mlx: dict[str, int] | None = None, **faults: Setting
) -> dict[str, str]:
    """The variables that give a subprocess the device, as in `abort={"step": 70, "times": 1}`.

    With `metal` it has tensorflow-metal's kernels, and Keras and macml believe that they are on an ARM Mac.
    With `mlx`, MLX says that it has a GPU, and has each of `MLX_FAULTS` from the given evaluation on.
    """
    state_dir.mkdir(parents=True, exist_ok=True)
    plugin = built() / ("mismatched" if faults.get("load_error") else "working") / "site-packages"
    path = [
        str(plugin),
        str(HERE / "mac") if metal else "",
        str(HERE.parent),
        os.environ.get("PYTHONPATH", ""),
    ]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "TEST_DEVICE_STATE": str(state_dir.resolve()),
        # A Mac has no oneDNN, whose rewrites take the borrowed kernels for the CPU's.
        **({"TEST_DEVICE_METAL": str(METAL_TABLE), "TF_ENABLE_ONEDNN_OPTS": "0"} if metal else {}),
        **_variables(faults),
        **({} if mlx is None else _mlx_variables(mlx)),
    }


@contextlib.contextmanager
def switched(**faults: Setting) -> Iterator[None]:
    """Turn faults on for a while, in a process that has the device."""
    before = dict(os.environ)
    variables = _variables(faults)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update({name: before[name] for name in variables if name in before})


def kernel_calls(state_dir: Path) -> dict[str, int]:
    """Calls by op over all processes so far, and `steps`, `fusions`, `launches`, `copies` and `waits`."""
    calls: collections.Counter[str] = collections.Counter()
    for path in state_dir.glob("calls-*"):
        for name, count in struct.iter_unpack("56sq", path.read_bytes()):
            calls[name.rstrip(b"\0").decode()] += count
    return +calls


def _mlx_variables(faults: dict[str, int]) -> dict[str, str]:
    assert set(faults) <= set(MLX_FAULTS), faults
    settings = {f"TEST_MLX_{name.upper()}": str(first) for name, first in faults.items()}
    return {"LD_PRELOAD": str(built() / "mlx_gpu.so"), **settings}


def _variables(faults: dict[str, Setting]) -> dict[str, str]:
    variables = {}
    for name, setting in faults.items():
        fields = setting if isinstance(setting, dict) else {}
        if name not in FAULTS or not isinstance(setting, bool | dict) or set(fields) - set(KEYS):
            raise ValueError(
                f"{name}={setting!r}: expected one of {FAULTS}, set to True or a dict of {KEYS}."
            )
        if setting is not False:
            text = ",".join(f"{key}={value}" for key, value in fields.items())
            variables[f"TEST_DEVICE_{name.upper()}"] = text or "on"
    return variables
