"""PyTorch's real `mps` device, on Linux, which fails on request. See docs/test-device.md."""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import struct
import subprocess
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
BUILD = HERE.parents[2] / "build" / "device"
FAULTS = (
    *("wrong_relu", "strided", "depthwise", "short_batch", "noise", "missing", "oom"),
    *("abort", "hang", "command_buffer", "leak", "slow"),
)


def environment(state_dir, **faults):
    """Return the variables that give a subprocess the device. Each fault is "always", or "once" for one process."""
    state_dir.mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join(filter(None, [str(HERE / "site"), os.environ.get("PYTHONPATH")]))
    return {
        "PYTHONPATH": path,
        "TEST_MPS_LIBRARY": str(built()),
        "TEST_MPS_STATE": str(state_dir.resolve()),
        **variables_for(faults),
    }


def variables_for(faults):
    assert set(faults) <= set(FAULTS) and set(faults.values()) <= {"always", "once"}, faults
    variables = {f"TEST_MPS_{name.upper()}": when for name, when in faults.items()}
    return variables and variables | {"TEST_MPS_FAULTS": "1"}


@contextlib.contextmanager
def switched(**faults):
    """Turn faults on for a while, in a process that has the device and no other fault."""
    variables = variables_for(faults)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]


def counts(state_dir):
    """Return the allocations and the launches that all processes have made on the device so far."""
    rows = [struct.unpack("qq", path.read_bytes()) for path in state_dir.glob("counts-*")]
    return {"allocations": sum(row[0] for row in rows), "launches": sum(row[1] for row in rows)}


@functools.cache
def built():
    """Return the device's library, which is compiled once for each version of PyTorch and of its source."""
    if platform.system() != "Linux":
        import pytest

        pytest.skip("The MPS test device needs Linux.", allow_module_level=True)
    torch = Path(importlib.util.find_spec("torch").origin).parent
    source = HERE / "device.cc"
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:12]
    library = BUILD / f"mps-{importlib.metadata.version('torch')}-{digest}.so"
    BUILD.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            scratch = library.with_suffix(".part")
            flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-isystem", torch / "include"]
            flags += ["-isystem", torch / "include/torch/csrc/api/include"]
            linked = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
            subprocess.run([os.environ.get("CXX", "g++"), *flags, source, *linked, "-o", scratch], check=True)
            scratch.rename(library)
    return library
