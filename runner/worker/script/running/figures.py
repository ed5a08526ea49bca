"""In a sweep nobody is there to close a window, so a figure is saved where it would have been shown."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from macml.callbacks.patching import shadow, wrap
from macml.runner.records import file_names
from macml.runner.records.files import replacing
from macml.runner.worker.script.after_import import after_import


def keep_windows_shut(backend: str, on_pyplot: Callable[[Any], object] = id) -> None:
    """Make Matplotlib use this back end, whichever the script or its `matplotlibrc` asks for."""
    os.environ["MPLBACKEND"] = backend

    def patch(pyplot: Any) -> None:
        pyplot.rcParams["backend"] = backend
        wrap(pyplot, "switch_backend", lambda stock, newbackend: stock(backend))
        shadow(pyplot.Figure, ginput=lambda *_, **__: [], waitforbuttonpress=lambda *_, **__: None)
        on_pyplot(pyplot)

    after_import({"matplotlib.pyplot": patch})


class SavedFigures:
    """Saves a trial's figures in its `figures/` folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / file_names.FIGURES
        self._numbers = itertools.count(1)
        for earlier in self._folder.glob("figure-*.png"):
            earlier.unlink()
        keep_windows_shut("agg", lambda pyplot: wrap(pyplot, "show", self._show))

    def _show(self, stock: Any, *args: Any, block: bool | None = None) -> None:
        """Stand in for `pyplot.show`.

        A window that would not block stays open to be drawn on, and is saved at the end.
        """
        if not (block is False or sys.modules["matplotlib"].is_interactive()):
            self.save_all()

    def save_all(self) -> None:
        """Save and close every open figure."""
        pyplot = sys.modules.get("matplotlib.pyplot")
        for number in pyplot.get_fignums() if pyplot else ():
            self._folder.mkdir(exist_ok=True)
            with replacing(self._folder / f"figure-{next(self._numbers)}.png") as scratch:
                pyplot.figure(number).savefig(scratch)  # type: ignore[union-attr]
            pyplot.close(number)  # type: ignore[union-attr]
