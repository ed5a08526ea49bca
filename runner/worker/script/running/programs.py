"""Runs the user's program as `__main__`: a file, a module, or the cells of a notebook."""

from __future__ import annotations

import json
import os
import runpy
import sys
import types
from pathlib import Path
from typing import Any


def run(arguments: dict[str, Any]) -> None:
    sys.argv = [arguments["as_typed"], *arguments["argv"]]
    if arguments.get("module"):
        runpy.run_module(arguments["module"], run_name="__main__", alter_sys=True)
        return
    path = Path(arguments["script"])
    sys.path[0] = str(path.resolve().parent)
    if path.suffix.lower() == ".ipynb":
        _run_cells(path)
        return
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = str(path)
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(main))


def _run_cells(path: Path) -> None:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    class Shell(InteractiveShell):
        def showtraceback(self, *args: Any, **kwargs: Any) -> None:
            """An error ends the run, and is shown then."""

        def enable_gui(self, gui: str | None = None) -> None:
            """There is no window, so `%matplotlib` needs no event loop."""

        showsyntaxerror = showtraceback

    shell = Shell.instance(
        config=Config(HistoryManager={"enabled": False}, InteractiveShell={"colors": "nocolor"})
    )
    os.chdir(path.parent)  # As Jupyter does.
    for cell in json.loads(path.read_bytes())["cells"]:
        if cell["cell_type"] == "code":
            shell.run_cell("".join(cell["source"]), store_history=True).raise_error()
