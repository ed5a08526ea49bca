"""Runs the user's program as `__main__`: a file, a module, or the cells of a notebook."""

from __future__ import annotations

import contextlib
import numbers
import runpy
import sys
import types
from pathlib import Path
from typing import Any

from macml.runner.records.stored_source import is_notebook
from macml.runner.worker.link import Link
from macml.runner.worker.script.running.figures import SavedFigures
from macml.runner.worker.script.running.stored_code import StoredCode

_TENSOR_LIBRARIES = ("numpy", "tensorflow", "keras", "torch", "jax")
_MOST_VARIABLES = 500


def run(arguments: dict[str, Any], code: StoredCode, folder: Path, link: Link) -> None:
    """Run the stored version of the program that a job's `arguments` name, until it ends or raises."""
    sys.argv = [arguments["as_typed"], *arguments["argv"]]
    path = Path(arguments["script"])
    is_trial = "swept" in arguments
    if not arguments.get("module"):
        sys.path[0] = str(path.resolve().parent)
    if is_notebook(path):
        from macml.runner.worker.script.running import notebook

        notebook.run(path, code, arguments.get("constants", {}), folder, link, is_trial=is_trial)
        return
    figures = SavedFigures(folder) if is_trial else None
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        if arguments.get("module"):
            runpy._run_module_as_main(arguments["module"])  # type: ignore[attr-defined]  # As `python -m` does.
        else:
            main.__file__ = str(path)
            exec(code.compile(str(path)), vars(main))
    finally:
        if figures is not None:
            with contextlib.suppress(
                Exception
            ):  # Under `python`, a figure that is never shown is never drawn.
                figures.save_all()


def top_level_numbers(first: str | None) -> dict[str, float]:
    """Return the program's variables that could be a score. `first` is never left out for lack of room."""
    found = {}
    for name, value in sorted(vars(sys.modules["__main__"]).items(), key=lambda pair: pair[0] != first):
        is_tensor = type(value).__module__.startswith(_TENSOR_LIBRARIES) and not callable(value)
        if not name.startswith("_") and (isinstance(value, numbers.Real) or is_tensor):
            with contextlib.suppress(Exception):  # Each library refuses in its own way.
                if not is_tensor or tuple(value.shape) in ((), (1,)):
                    found[name] = float(value[0] if is_tensor and len(value.shape) else value)
    return dict(list(found.items())[:_MOST_VARIABLES])
