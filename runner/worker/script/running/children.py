"""Processes that a script starts compute on the CPU, since nothing in them could be checked."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path

from macml.runner.worker.remedies.plugin_block import block_plugins


def keep_off_the_gpu() -> None:
    """A new Python finds `child_site/sitecustomize.py` on its path, and a fork calls `hide_the_gpu` itself."""
    paths = [str(Path(__file__).with_name("child_site")), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.register_at_fork(after_in_child=hide_the_gpu)


def hide_the_gpu() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    if "tensorflow" not in sys.modules:
        block_plugins()
        return
    with contextlib.suppress(
        RuntimeError
    ):  # It has opened its devices, and then a fork cannot use it at all.
        sys.modules["tensorflow"].config.set_visible_devices([], "GPU")
