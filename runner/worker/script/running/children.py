"""Prepares the processes that a script starts.

They compute on the CPU, since nothing in them could be checked. Their files and their code are the script's, so each
Python among them records its reads and writes, and loads the stored code, as the worker does.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sys
from pathlib import Path

from macml.runner.records.project_paths import ProjectPaths
from macml.runner.worker.remedies import cpu_only
from macml.runner.worker.remedies.plugin_block import block_plugins
from macml.runner.worker.script.after_import import after_import
from macml.runner.worker.script.files.hooks import record_files
from macml.runner.worker.script.files.recorder import Recorder
from macml.runner.worker.script.files.watched_paths import WatchedPaths
from macml.runner.worker.script.running.stored_code import StoredCode

_SETUP_VARIABLE = "MACML_RECORDING"


@dataclasses.dataclass(frozen=True)
class RecordingSetup:
    """All that a process needs to record its part of an attempt. A child gets it through the environment."""

    run_folder: str
    shared_folder: str
    directory: str
    input_log: str
    script: str | None
    constants: dict[str, str]


def start_recording(setup: RecordingSetup, *, is_worker: bool = True) -> tuple[Recorder, StoredCode]:
    """Record this process's files and load its code from the run folder, and have its children do the same."""
    os.environ[_SETUP_VARIABLE] = json.dumps(dataclasses.asdict(setup))
    paths = WatchedPaths(Path(setup.run_folder), Path(setup.shared_folder), ProjectPaths(setup.directory))
    files = record_files(paths, Path(setup.input_log), is_worker=is_worker)
    code = StoredCode(files, setup.script, setup.constants)
    code.install()
    return files, code


def start_recording_in_a_child() -> None:
    """Record as the worker does, if this process descends from one whose run is still going."""
    if stored := os.environ.get(_SETUP_VARIABLE):
        setup = RecordingSetup(**json.loads(stored))
        if Path(setup.input_log).parent.is_dir():
            start_recording(setup, is_worker=False)


def keep_off_the_gpu() -> None:
    """Make each new Python run `child_site/sitecustomize.py`, and each fork call `hide_the_gpu`."""
    paths = [str(Path(__file__).with_name("child_site")), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.register_at_fork(after_in_child=hide_the_gpu)


def hide_the_gpu() -> None:
    """Keep TensorFlow, PyTorch and JAX from using a GPU in this process."""
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", KERAS_TORCH_DEVICE="cpu", JAX_PLATFORMS="cpu")
    after_import({"torch": cpu_only.keep_torch_on_cpu})
    cpu_only.keep_keras_on_cpu()
    if "tensorflow" not in sys.modules:
        block_plugins()
        return
    # If it has opened its devices it refuses, and then a fork cannot use it at all.
    with contextlib.suppress(RuntimeError):
        sys.modules["tensorflow"].config.set_visible_devices([], "GPU")
