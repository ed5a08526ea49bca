"""MLX in a race against TensorFlow. It only rehearses a step, so nothing that befalls it can harm the run."""

from __future__ import annotations

import math
import time
from typing import Any, NoReturn

import keras

from macml.runner.worker.engines.mlx import obstacles
from macml.runner.worker.engines.mlx.engine import Engine, Loaded
from macml.runner.worker.engines.mlx.obstacles import CannotMove

_TIMING_SECONDS = 0.03


class Contestant:
    def __init__(self, model: keras.Model, batch: Any, function: Any, seconds: float) -> None:
        """`function` is the train step as TensorFlow has traced it. `seconds` is the deadline for each step."""
        self._model, self._batch, self._function, self._seconds = model, batch, function, seconds
        self._engine = Engine(True, _crashed, quiet=True)
        self._engine.child.hurry(seconds)
        self._loaded: Loaded | None = None
        self.failure: str | None = None
        """Why it has dropped out."""

    def seconds_per_step(self) -> float:
        """Infinite if it drops out."""
        try:
            return self._best_time()
        except TimeoutError:
            self.failure = f"it has not answered in {self._seconds:.0f} s"
        except Exception as error:
            self.failure = str(error).strip().partition("\n")[0][:300]
        return math.inf

    def _best_time(self) -> float:
        if self._loaded is None:
            obstacles.check_the_model(self._model, "train", self._batch)
            self._loaded = self._engine.load(self._model, "train", self._batch, self._function)
            self._engine.rehearse(self._loaded, self._batch)  # It compiles.
        times: list[float] = []
        while not times or (len(times) < 5 and sum(times) < _TIMING_SECONDS):
            began = time.monotonic()
            self._engine.rehearse(self._loaded, self._batch)
            times.append(time.monotonic() - began)
        return min(times)

    def close(self) -> None:
        self._engine.child.close()


def _crashed(return_code: int) -> NoReturn:
    raise CannotMove("its process has crashed")
