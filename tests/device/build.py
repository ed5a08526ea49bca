"""Compiles the test device against the installed TensorFlow, once for each version and source."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import subprocess
from pathlib import Path

from filelock import FileLock

SOURCES = Path(__file__).parent / "src"
BUILD = Path(__file__).parents[2] / "build" / "device"
PLUGIN = "site-packages/tensorflow-plugins/libmetal_plugin.so"
LIBRARIES = {
    f"working/{PLUGIN}": [
        "platform.cc",
        "faults.cc",
        "kernels.cc",
        "variables.cc",
        "graph_pass.cc",
        "metal_table.cc",
        "recurrent.cc",
    ],
    f"mismatched/{PLUGIN}": ["mismatched.cc"],
    "crunch.so": ["crunch.cc"],
    "mlx_gpu.so": ["mlx_gpu.cc"],
}


@functools.cache
def built() -> Path:
    """The folder that holds `LIBRARIES`."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        import pytest

        pytest.skip("The test device needs Linux on x86-64.", allow_module_level=True)
    spec = importlib.util.find_spec("tensorflow")
    assert spec and spec.origin, "The test device needs TensorFlow."
    tensorflow = Path(spec.origin).parent
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir())))
    folder = BUILD / f"{importlib.metadata.version('tensorflow-cpu')}-{digest.hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "ready").exists():
            for name, sources in LIBRARIES.items():
                _compile(sources, folder / name, tensorflow)
            (folder / "ready").touch()
    return folder


def _compile(sources: list[str], library: Path, tensorflow: Path) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", "-Wall", "-isystem", tensorflow / "include"]
    flags += ["-DNDEBUG", "-DEIGEN_MAX_ALIGN_BYTES=64"]  # As TensorFlow itself was built.
    linked = [f"-L{tensorflow}", "-l:libtensorflow_framework.so.2"]
    linked = [] if sources == ["mlx_gpu.cc"] else linked  # Every process loads that one.
    compiler = os.environ.get("CXX", "g++")
    subprocess.run([compiler, *flags, *sources, *linked, "-o", library], cwd=SOURCES, check=True)
