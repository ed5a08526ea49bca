"""Runs a notebook's cells as Jupyter would, and keeps a copy with their outputs in the run folder."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from macml.callbacks import events as e
from macml.callbacks.patching import wrap
from macml.runner.policy.constants import Replace
from macml.runner.worker.link import Link, overhear
from macml.runner.worker.script.running.figures import keep_windows_shut
from macml.runner.worker.script.running.kernel_shell import start_shell
from macml.runner.worker.script.running.notebook_outputs import Outputs
from macml.runner.worker.script.running.stored_code import StoredCode
from macml.runner.worker.script.running.swept_constants import check_replaced

_INLINE = "module://matplotlib_inline.backend_inline"


def run(
    path: Path, code: StoredCode, constants: Mapping[str, str], folder: Path, link: Link, *, is_trial: bool
) -> None:
    """Run the code cells of the notebook's stored version in order, with a sweep's `constants` replaced."""
    outputs = Outputs(path, code.read(str(path)), folder, code.unobserved)
    os.environ["MPLBACKEND"] = _INLINE
    if is_trial:
        keep_windows_shut(_INLINE)
    shell = start_shell(outputs)
    replace = Replace(constants)
    shell.ast_transformers.append(replace)
    _register_cells(shell, code, code.name_of(str(path)))
    os.chdir(path.parent)

    def on_event(event: e.Event) -> None:
        """Save the notebook at a fault or a stop, which may end the process from inside a cell."""
        if isinstance(event, e.ErrorRaised) and is_running:
            name, _, value = event.message.partition(": ")
            outputs.add(
                "error", ename=name, evalue=value, traceback=(event.traceback or event.message).splitlines()
            )
        if isinstance(event, e.ErrorRaised | e.JobEnded | e.FaultSeen):
            outputs.save()

    is_running = True
    overhear(link, on_event)
    try:
        for cell in outputs.notebook.cells:
            tags = cell.metadata.get("tags", ())
            if cell.cell_type == "code" and cell.source.strip() and "skip-execution" not in tags:
                outputs.begin(cell, shell.execution_count)
                result = shell.run_cell(cell.source, store_history=True)
                if "raises-exception" not in tags:
                    result.raise_error()
                if shell.has_exited:
                    break
    finally:
        is_running = False
        outputs.save()
    check_replaced(replace, constants)


def _register_cells(shell: Any, code: StoredCode, notebook: str) -> None:
    """Tell `code` of each cell's Python as the shell compiles it."""
    numbers = itertools.count(1)

    def cache(stock: Callable[..., str], python: str, *args: Any, **kwargs: Any) -> str:
        """Let the shell give the cell its file name, and note the cell under that name."""
        filename = stock(python, *args, **kwargs)
        code.add_unit(filename, f"cell {next(numbers)} of {notebook}", python)
        return filename

    wrap(shell.compile, "cache", cache)
