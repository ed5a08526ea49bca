"""The runtime of the engine `mlx`: a child process into which models' steps are loaded."""

from __future__ import annotations

import weakref
from typing import Any

from macml.callbacks.engine import Engine
from macml.callbacks.keras_compat import KERAS_3
from macml.runner.worker.engines import CannotMove
from macml.runner.worker.engines.mlx.shared_variables import SharedVariables


class Runtime(SharedVariables):
    """The MLX child, which makes an engine of each step that is loaded into it."""

    def load(self, model: Any, name: str, batch: Any) -> Engine:
        """Load a model's step into the child and return its engine, after telling the child what to forget."""
        if not KERAS_3:
            raise CannotMove("it is built with Keras 2")
        # A finalizer may add to them at any moment.
        self.ask("forget", [self._gone.pop() for _ in range(len(self._gone))])
        # Only now, since it needs Keras 3.
        from macml.runner.worker.engines.mlx.engine import MlxEngine

        engine = MlxEngine(self, model, name, batch)
        weakref.finalize(engine, self._gone.append, id(engine))
        return engine
