"""A model's step under the plan `mlx`: handed to the child at its first batch, and checked from then on."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from macml.runner.worker.engines.mlx import obstacles
from macml.runner.worker.engines.mlx.engine import Engine, Loaded
from macml.runner.worker.engines.mlx.obstacles import CannotMove

if TYPE_CHECKING:
    from macml.runner.worker.guard.attempt import Guard

_OTHER_DRAWS = "Under MLX, dropout and other random layers draw other numbers, as another seed would."
_OTHER_SQUARES = (
    "Under MLX, {} squares an Embedding's gradient after it has summed the repeats of a row, and under "
    "TensorFlow before. So the loss may differ by a few percent."
)


def as_one_call(name: str, results: list[Any]) -> Any:
    """What Keras returns for several steps in one call: the last logs, or all the predictions."""
    if name != "predict" or len(results) == 1:
        return results[-1]
    return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *results)


class MovedStep:
    def __init__(self, guard: Guard, model: keras.Model, name: str) -> None:
        self._guard, self._model, self._name = guard, model, name
        self._loaded: Loaded | None = None
        self._stays = False

    def run(self, batches: list[Any], on_tensorflow: Callable[[], Any]) -> Any:
        """One call of the model's `train_function` or its like."""
        engine = self._guard.engine
        if engine is not None and not self._stays:
            try:
                results = [self._on_batch(engine, batch) for batch in batches]
            except CannotMove as error:
                self._stays = True
                self._guard.cannot_move(str(error))
            else:
                return as_one_call(self._name, results)
        return on_tensorflow()

    def _on_batch(self, engine: Engine, batch: Any) -> Any:
        if self._loaded is None:
            with self._guard.checks.at_work():
                self._loaded = self._load(engine, batch)
        self._tell_the_checks(batch)
        is_first = not self._loaded.has_run
        outputs = engine.step(self._loaded, batch)
        if is_first:
            self._guard.has_moved_a_model = True
            for sentence in self._differences:
                self._guard.say_once(sentence)
        if self._name != "predict":
            return keras.tree.map_structure(lambda log: log[()], outputs)  # Tensors would only be read again.
        tensors = [
            None if dtype is None else tf.convert_to_tensor(np.asarray(output, dtype))
            for output, dtype in zip(tf.nest.flatten(outputs), self._types, strict=True)
        ]
        return tf.nest.pack_sequence_as(self._outputs, tensors)

    def _load(self, engine: Engine, batch: Any) -> Loaded:
        model, name, checks = self._model, self._name, self._guard.checks
        obstacles.check_the_model(model, name, batch)
        # These need Keras 3.
        from macml.runner.worker.engines.mlx.comparison import Comparison
        from macml.runner.worker.engines.mlx.fixed_draws import WITHOUT_A_STAND_IN
        from macml.runner.worker.engines.mlx.reference import Reference

        reference = Reference(model, name)
        function = reference.function_for(batch)
        if draws := sorted(reference.draws.intersection(WITHOUT_A_STAND_IN)):
            raise CannotMove(f"its draws from keras.random.{draws[0]} could not be checked")
        checks.take_turn("gpu")
        loaded = engine.load(model, name, batch, function)
        self._tell_the_checks = checks.follow(Comparison(engine, loaded, reference, checks.take_turn))
        self._outputs = function.structured_outputs[0]
        self._types = [None if t is None else t.dtype.as_numpy_dtype for t in tf.nest.flatten(self._outputs)]
        self._differences = [_OTHER_DRAWS] * bool(reference.draws)
        if reference.has_sparse_gradients:
            optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
            if not isinstance(optimizer, keras.optimizers.SGD):
                self._differences.append(_OTHER_SQUARES.format(type(optimizer).__name__))
        return loaded
