"""Where a checkpoint's weights came from, so that they are never put into a model that computes something else."""

from __future__ import annotations

import hashlib
import itertools
import json
import sys
import types
from pathlib import Path
from typing import Any

import keras

from macml.callbacks.events import Notice, Report
from macml.runner.records.job import Job
from macml.runner.worker.errors import LIBRARIES
from macml.runner.worker.state.training_state import Mismatch

# What a remedy may change, what matters only before the first step, and what is described by other means.
_IGNORED = ("name", "seed", "use_cudnn", "fused", "layers", "input_layers", "output_layers", "code")


class Origin:
    """A fingerprint of the model's layers and of the user's code, which each checkpoint stores."""

    def __init__(self, job: Job, model: keras.Model, on_the_cpu: bool, report: Report) -> None:
        """Fingerprint each layer's settings and code, and the user's source files."""
        self._job = job
        self._report = report
        parts = dict.fromkeys([*model._flatten_layers(), *getattr(model, "operations", ())])
        layers = [[type(part).__name__, _digest(_computation(part))] for part in parts]
        # Its scale is fitted to the data, which has its own fingerprint, and differs in the last bits by processor.
        self._fitted = {place for place, part in enumerate(parts) if part.name == "target_units"}
        self.record: dict[str, Any] = {
            "layers": layers,
            "sources": sources_digest(job),
            "cpu_alone": on_the_cpu,
        }

    def continue_from(self, stored: dict[str, Any]) -> None:
        """Compare a checkpoint's fingerprint with this model's, and raise Mismatch if the user has edited the model.

        An earlier release's checkpoint cannot tell.
        """
        self.record["cpu_alone"] &= stored.get("cpu_alone", False)
        # Layers may differ with no edit, if their settings hold a random number or a time. That stops no run.
        if "layers" not in stored or stored["sources"] == self.record["sources"]:
            return
        pairs = enumerate(itertools.zip_longest(self.record["layers"], stored["layers"]))
        changed = [(now or old)[0] for place, (now, old) in pairs if now != old and place not in self._fitted]
        if not changed:
            return
        change = (
            f"The code now builds another model than the checkpoint's: they first differ in a {changed[0]}."
        )
        if not self._job.settings.checkpoint.allow_changed_model:
            raise Mismatch(
                f"{change} Undo the edit, or start a new run. To put the old weights into the new model all the "
                "same, resume with checkpoint.allow_changed_model=true."
            )
        self._report(Notice(f"{change} As you allowed, it continues with the old weights."))


def _computation(layer: Any) -> list[Any]:
    """Return what decides a layer's result, as JSON: its settings, and the bytecode of the user's own functions in it."""
    try:
        config = {} if isinstance(layer, keras.Model) else layer.get_config()
    except Exception:  # A user's layer need not have one.
        config = {}
    functions = (type(layer).call, getattr(layer, "function", None), getattr(layer, "activation", None))
    codes = [function.__code__ for function in functions if isinstance(function, types.FunctionType)]
    is_lambda = isinstance(layer, keras.layers.Lambda)  # Its config holds line numbers.
    own = [_instructions(code) for code in codes if not code.co_filename.startswith(LIBRARIES)]
    if is_lambda:
        return [_settings(layer.arguments), own, "" if own else getattr(layer.function, "__name__", "")]
    return [_settings(config), own]


def _settings(value: Any) -> Any:
    """Reduce a layer's config to plain JSON, without the keys that do not bear on what it computes."""
    if isinstance(value, dict):
        kept = (key for key in value if key not in _IGNORED and not str(key).endswith("initializer"))
        return {str(key): _settings(value[key]) for key in kept}
    if isinstance(value, list | tuple):
        return [_settings(item) for item in value]
    return value if isinstance(value, str | int | float | None) else type(value).__name__


def _instructions(code: types.CodeType) -> list[Any]:
    """Return a function's bytecode, names and constants, which do not change with its comments and line numbers."""
    constants = [_instructions(c) if isinstance(c, types.CodeType) else _settings(c) for c in code.co_consts]
    return [code.co_code.hex(), code.co_names, constants]


def sources_digest(job: Job) -> str:
    """Return a hash of the user's imported modules and script, and of the saved model that the job starts
    from, if any.
    """
    modules = [module for module in list(sys.modules.values()) if type(module) is types.ModuleType]
    files = {str(vars(module).get("__file__")) for module in modules}
    files.add(str(job.arguments.get("model", {}).get("path")))
    files.add(str(job.arguments.get("script")))  # A notebook is no module.
    own = (Path(file) for file in files if not file.startswith(LIBRARIES))
    return _digest(sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in own if path.is_file()))


def _digest(value: Any) -> str:
    """Return a short hash of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
