"""Supervised Keras training, for Python programs.

`train`, `predict` and `fit` each run a job in a worker process, so a crash on the GPU ends that worker and
never the caller. `Predictor` answers batches from a trained run, and `steps` makes a hand-written loop
resumable. `multirun` runs a sweep, and `list_runs` finds stored ones. Importing this package starts
neither TensorFlow nor MLflow.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "BadInput",
    "Predictor",
    "RunFailed",
    "Summary",
    "__version__",
    "fit",
    "list_runs",
    "multirun",
    "predict",
    "steps",
    "train",
]

# Every worker and command imports this package on the way to its own module, so a public name is imported
# only when it is first used. Editors and type checkers read the first branch, and Python runs the second.
if TYPE_CHECKING:
    from macml.runner.api.function_fit import fit
    from macml.runner.api.listing import list_runs
    from macml.runner.api.predictor import Predictor
    from macml.runner.api.runs import predict, train
    from macml.runner.api.steps import steps
    from macml.runner.api.sweeps import multirun
    from macml.runner.errors import BadInput, RunFailed
    from macml.runner.summary import Summary
    from macml.runner.version import __version__
else:
    _MODULE_OF = {
        "BadInput": "errors",
        "Predictor": "api.predictor",
        "RunFailed": "errors",
        "Summary": "summary",
        "__version__": "version",
        "fit": "api.function_fit",
        "list_runs": "api.listing",
        "multirun": "api.sweeps",
        "predict": "api.runs",
        "steps": "api.steps",
        "train": "api.runs",
    }

    def __getattr__(name: str) -> object:
        """Import the module that defines a public name, and return the object of that name."""
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        """List the public names, imported or not, and the module's own special attributes."""
        return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
