"""What every benchmark needs: the tests' harness, a scratch folder, and a cache of its own."""

import contextlib
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import harness

__all__ = ["harness", "in_parallel", "scratch", "verdict"]


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="macml-bench-") as folder:
        os.environ["MACML_HOME"] = f"{folder}/home"
        yield Path(folder)


def in_parallel(function, items):
    """Only for benchmarks that count things. Those that time things run alone."""
    with ThreadPoolExecutor(min(4, os.cpu_count())) as pool:
        return list(pool.map(function, items))


def verdict(met):
    print("The goal is met." if met else "The goal is NOT met.")
    sys.exit(not met)
