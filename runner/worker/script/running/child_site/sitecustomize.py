"""Python runs this as a script's child process starts. It prepares the child, and runs any file that it hides."""

import contextlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path

# A worker of another run checks and records its own work, and another Python may not have macml.
if not any("macml.runner.worker.main" in word for word in getattr(sys, "orig_argv", ())):
    with contextlib.suppress(ImportError):
        from macml.runner.worker.script.running import children

        children.hide_the_gpu()
        children.start_recording_in_a_child()

_elsewhere = [entry for entry in sys.path if entry != str(Path(__file__).parent)]
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", _elsewhere)
if _hidden is not None and _hidden.loader is not None:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
