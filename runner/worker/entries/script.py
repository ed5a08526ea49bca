"""The script job: run an unchanged file as `python` would, with its Keras calls guarded."""

from __future__ import annotations

import sys
import threading
import types
from pathlib import Path
from typing import Any

import keras

from macml.callbacks import keras_compat
from macml.callbacks.events import Notice
from macml.runner.worker.guard import Guard
from macml.runner.worker.scripts import stdin
from macml.runner.worker.scripts.calls import Calls
from macml.runner.worker.state.export import export


def run(arguments: dict[str, Any], guard: Guard) -> None:
    path, calls = Path(arguments["script"]), Calls(guard)
    calls.install()
    # A script that sets no seed still has to split its data the same way after a restart.
    keras_compat.start_afresh(arguments["seed"])
    stdin.record_and_replay(guard.folder)
    sys.argv, sys.path[0] = [arguments["as_typed"], *arguments["argv"]], str(path.resolve().parent)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = str(path)
    try:
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(main))
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            raise
    if not guard.settings.debug:
        threading._shutdown()  # type: ignore[attr-defined]  # The script's own threads are part of its work.
    if not calls.seen:
        guard.report(
            Notice("The script never called Keras's fit, evaluate or predict, so nothing was checked.")
        )
    _export(guard, calls.trained)
    stdin.forget(guard.folder)


def _export(guard: Guard, model: keras.Model | None) -> None:
    try:
        if model is not None:
            export(guard, model, {})
    except Exception as error:  # The script has finished, and our copy of its model is an extra.
        guard.report(Notice(f"model.keras is not written: {str(error).strip()[:200]}"))
