"""Facts about this machine and its TensorFlow, found without importing it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from macml.callbacks.measuring.system import reading

_TENSORFLOWS = ("tensorflow", "tensorflow-macos", "tensorflow-cpu")
_PACKAGES = (*_TENSORFLOWS, "tensorflow-metal", "keras", "numpy", "keras-mlx", "mlx", "torch")
# On a Mac `is_available` is a constant, so the default device, which is then the GPU, must also compute.
_ASK_MLX = (
    "import sys, mlx.core as mx; sys.exit(not (mx.metal.is_available() and mx.ones(8).sum().item() == 8))"
)
_NONE = ctypes.c_size_t(0)


def _sysctl(name: str) -> bytes:
    """Return the raw value of a macOS sysctl, or empty bytes for an unknown name or on another system.

    It is asked in this process, since a child may not share its Rosetta translation.
    """
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(256)
    if sys.platform != "darwin":
        return b""
    status = reading(lambda: _libc().sysctlbyname(name.encode(), value, ctypes.byref(size), None, _NONE))
    return value.raw[: size.value] if status == 0 else b""


@functools.cache
def _libc() -> ctypes.CDLL:
    """Return the C library of this process."""
    return ctypes.CDLL(None)


def _sysctl_number(name: str) -> int:
    """Return the value of a macOS sysctl as an integer, or 0 if it is unknown."""
    return int.from_bytes(_sysctl(name), "little")


def is_under_rosetta() -> bool:
    """Return whether this is an Intel process that Rosetta translates on Apple silicon."""
    return _sysctl_number("sysctl.proc_translated") == 1


@functools.cache
def identity() -> str:
    """Return a short id that tells this machine from others of the same name, as Macs often are.

    It is a hash, since it is sent to a tracking server.
    """
    return hashlib.sha256(reading(_hardware_id) or platform.node().encode()).hexdigest()[:12]


def _hardware_id() -> bytes:
    """Return a Mac's hardware UUID, or elsewhere the machine id and the host name."""
    if sys.platform != "darwin":
        return Path("/etc/machine-id").read_bytes() + platform.node().encode()
    uuid = ctypes.create_string_buffer(16)
    wait = (ctypes.c_long * 2)(1, 0)
    return b"" if _libc().gethostuuid(uuid, wait) else uuid.raw


def installed(package: str) -> str | None:
    """Return the installed version of a package, or None if it is not installed."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def has_tensorflow() -> bool:
    """Return whether TensorFlow can be found, without importing it."""
    return importlib.util.find_spec("tensorflow") is not None


def chosen_backend() -> tuple[str, str]:
    """Return the back end that a fresh import of Keras would choose, and the setting that chooses it."""
    if backend := os.environ.get("KERAS_BACKEND"):
        return backend, f"KERAS_BACKEND={backend}"
    file = Path(os.environ.get("KERAS_HOME") or "~/.keras", "keras.json").expanduser()
    with contextlib.suppress(OSError, ValueError, AttributeError):
        backend = json.loads(file.read_bytes()).get("backend")
    return backend or "tensorflow", f"The back end {backend} in {file}"


def plugins() -> list[Path]:
    """Return the paths of the device plugins that `import tensorflow` would load."""
    folders = [Path(entry, "tensorflow-plugins") for entry in sys.path if "site-packages" in entry]
    found = [path for folder in folders for suffix in ("*.dylib", "*.so") for path in folder.glob(suffix)]
    named = os.environ.get("TF_PLUGGABLE_DEVICE_LIBRARY_PATH")
    return sorted({*found, *([Path(named)] if named else [])})


def has_mlx() -> bool:
    """Return whether Keras's MLX back end is installed."""
    return installed("keras-mlx") is not None


@functools.cache
def mlx_has_a_gpu() -> bool:
    """Return whether MLX is installed and can compute on a GPU.

    It is asked in a process of its own, since opening Metal is what may go wrong.
    """
    if not has_mlx():
        return False
    try:
        return not subprocess.run(
            [sys.executable, "-P", "-c", _ASK_MLX], capture_output=True, timeout=60
        ).returncode
    except (OSError, subprocess.TimeoutExpired):
        return False


def could_have_mlx() -> bool:
    """Return whether MLX is not installed, but would install on this machine and find a GPU."""
    release = (reading(lambda: platform.mac_ver()[0]) or "0").partition(".")[0]
    is_new = int(release) >= 14 and sys.version_info >= (3, 11)
    return is_new and platform.machine() == "arm64" and not has_mlx()


@functools.cache
def stack() -> dict[str, str]:
    """Return the OS, the chip, the plugins and the package versions: all that an upgrade could change."""
    mac = reading(lambda: platform.mac_ver()[0])
    facts = {
        "os": f"macOS {mac}" if mac else f"{platform.system()} {platform.release()}",
        "chip": _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode() or platform.machine(),
        "python": platform.python_version(),
        "plugins": ", ".join(
            f"{path.name} ({path.stat().st_size} bytes)" for path in plugins() if path.exists()
        ),
        **{package: installed(package) for package in _PACKAGES},
    }
    return {name: value for name, value in facts.items() if value}


def compute_threads() -> int:
    """Return how many threads TensorFlow should compute with: the user's choice, or else one for each fast core.

    Slow cores are left out, since an op waits for its slowest thread.
    """
    chosen = os.environ.get("TF_NUM_INTRAOP_THREADS") or str(_fast_cores())
    if chosen.isdecimal() and int(chosen) > 0:
        return int(chosen)
    return reading(lambda: len(os.sched_getaffinity(0))) or os.cpu_count() or 1


def _fast_cores() -> int:
    """Count a Mac's physical cores that are not Efficiency cores.

    An M5 Pro has Super and Performance cores, where earlier chips have Performance and Efficiency ones.
    """
    levels = (f"hw.perflevel{level}" for level in range(_sysctl_number("hw.nperflevels")))
    fast = (level for level in levels if not _sysctl(f"{level}.name").startswith(b"Efficiency"))
    return sum(_sysctl_number(f"{level}.physicalcpu") for level in fast)


@contextlib.contextmanager
def kept_awake() -> Iterator[None]:
    """Keep a Mac from idle sleep during the block, and no longer than this process lives. A closed lid still sleeps."""
    with contextlib.ExitStack() as held:
        if sys.platform == "darwin":
            with contextlib.suppress(OSError):
                command = ["/usr/bin/caffeinate", "-i", "-w", str(os.getpid())]
                caffeinate = subprocess.Popen(command, stdin=subprocess.DEVNULL)
                held.callback(caffeinate.wait)
                held.callback(caffeinate.terminate)
        yield
