"""The runtime of the engine `mlx`: a child process into which models' steps are loaded."""

from __future__ import annotations

import weakref
from typing import Any

from macml.callbacks.engine import Engine
from macml.runner.worker.backends.mlx.child import CannotMove
from macml.runner.worker.backends.mlx.shared_variables import SharedVariables


class Runtime(SharedVariables):
    """The MLX child, which makes an engine of each step that is loaded into it."""

    def load(self, model: Any, name: str, batch: Any) -> Engine:
        """Return an engine for the model's "train", "test" or "predict" step. Raises CannotMove if it cannot."""
        from macml.callbacks.keras_compat import KERAS_3  # Only now has a script chosen its Keras.

        if not KERAS_3:
            raise CannotMove("it is built with Keras 2")
        # A finalizer may add to them at any moment.
        self.ask("forget", [self._gone.pop() for _ in range(len(self._gone))])
        from macml.runner.worker.backends.mlx.engine import MlxEngine  # It imports parts of Keras 3.

        engine = MlxEngine(self, model, name, batch)
        weakref.finalize(engine, self._gone.append, id(engine))
        return engine
