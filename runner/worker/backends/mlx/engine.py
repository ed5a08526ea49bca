"""The engine of one model's step in the child, with the same step as TensorFlow traces it for its reference."""

from __future__ import annotations

import functools
import itertools
import re
import time
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from macml.callbacks import keras_compat
from macml.callbacks.comparing import gradient_marks
from macml.callbacks.comparing.graph_engine import GraphEngine
from macml.callbacks.comparing.values import values_of
from macml.callbacks.engine import State, TrialResult
from macml.callbacks.events import Fault
from macml.callbacks.patching import patched
from macml.runner.policy import signatures
from macml.runner.policy.faults import Shows, shown_in
from macml.runner.policy.pasted_log import COLOUR
from macml.runner.worker.backends.mlx import packing
from macml.runner.worker.backends.mlx.child import CannotMove, Refused
from macml.runner.worker.backends.mlx.fixed_draws import WITHOUT_A_STAND_IN, fixed_draws
from macml.runner.worker.backends.mlx.shared_variables import SharedVariables
from macml.runner.worker.remedies.fused_updates import SCRATCH

# What MLX says when TensorFlow or NumPy asks for the value of a tensor that is being traced.
_FOREIGN_OP = re.compile(r"eval an array (during function transformations|without a primitive)")
_OTHER_DRAWS = "Under MLX, dropout and other random layers draw other numbers, as another seed would."
_OTHER_SQUARES = (
    "Under MLX, {} squares an Embedding's gradient after it has summed the repeats of a row, and under "
    "TensorFlow before. So the loss may differ by a few percent."
)


class MlxEngine:
    """One model's step, made by MLX in the child process."""

    name = "mlx"

    def __init__(self, runtime: SharedVariables, model: keras.Model, step: str, batch: Any) -> None:
        """Check that the model can move, trace its reference, and load a copy of it into the child.

        Raise CannotMove if it cannot.
        """
        _check_the_model(model, step, batch)
        self._runtime = runtime
        self._model = model
        self._step = step
        self._has_run = False
        self._weighing = packing.weighing_as_tensorflow(model, _arrays(batch))
        # For one shape each, since the fixed draws are laid out as the step is traced.
        self._references = functools.lru_cache(maxsize=4)(self._trace)
        reference = self.reference(batch)
        self._outputs = reference.function.structured_outputs
        groups = [
            list(map(keras_compat.tf_variable, group)) for group in packing.variable_groups(model, step)
        ]
        self._order = list(itertools.chain.from_iterable(groups))
        self._variables = {id(variable): variable for variable in self._order}
        _check_the_graph(model, reference, self._variables)
        try:
            packed = packing.pack(model, step)
        except Exception as error:
            raise CannotMove(f"Keras cannot describe it by get_config ({_gist(str(error))})") from None
        keys = [runtime.keys_of(group) for group in groups]
        with runtime.lock:
            self._ask("load", packed, step, keys, _arrays(batch), runtime.values_to_send(self._variables))

    def __str__(self) -> str:
        """Return the step's name for messages, such as "train_step under MLX"."""
        return f"{self._step}_step under MLX"

    def step(self, batch: Any) -> Any:
        """Make a real step in the child, which then holds the variables, and return its logs or predictions."""
        with self._runtime.lock:
            outputs = self._ask("step", _arrays(batch), self._runtime.values_to_send(self._variables), True)
            self._runtime.give_away(self._variables)
        self._has_run = True
        if self._step != "predict":
            return keras.tree.map_structure(lambda log: log[()], outputs)  # Tensors would only be read again.
        tensors = [
            None if like is None else tf.convert_to_tensor(np.asarray(output, like.dtype.as_numpy_dtype))
            for output, like in zip(tf.nest.flatten(outputs), tf.nest.flatten(self._outputs), strict=True)
        ]
        return tf.nest.pack_sequence_as(self._outputs, tensors)

    def read(self, batch: Any) -> State:
        """Return a copy of each of the step's variables, fetched from the child if need be."""
        handles = [variable.handle for variable in self._order]
        return values_of(handles, dict(zip(map(id, handles), self._order, strict=True)))

    def trial(self, batch: Any, state: State, gradients: Sequence[np.ndarray] = ()) -> TrialResult:
        """Make a step in the child from `state` with fixed draws, and return its outputs, gradients and new state."""
        handles = [id(variable._handle) for variable in self._order]
        outputs, own, after = self._ask("trial", _arrays(batch), [state[handle].array for handle in handles])
        flat = [output for output in tf.nest.flatten(outputs) if output is not None]
        return TrialResult(flat, own, dict(zip(handles, after, strict=True)))

    def rehearse(self, batch: Any) -> float:
        """Make a step in the child, keep nothing of it, and return the seconds that it took."""
        began = time.monotonic()
        self._ask("step", _arrays(batch), {}, False)
        return time.monotonic() - began

    def reference(self, batch: Any) -> GraphEngine:
        """Return the engine of the same step on TensorFlow's CPU, traced for this batch's shape.

        The first trace makes the variables that the model still lacks, and raises the user's own errors.
        """
        self._specs = _mapped(lambda leaf: tf.TensorSpec.from_tensor(tf.convert_to_tensor(leaf)), batch)
        return self._references(repr(self._specs))

    def diagnose(self, fault: Fault | None, differing: Any) -> Fault | None:
        """Return the fault unchanged, since nothing inside MLX's step can be blamed."""
        return fault

    def _trace(self, signature: str) -> GraphEngine:
        """Trace the step in TensorFlow as an engine for the CPU, with fixed draws and dense gradients as the
        child's trials have.
        """
        model = self._model
        differences = self._runtime.differences
        step = getattr(model, f"{self._step}_step")
        optimizer = getattr(model, "optimizer", None)
        if not all(layer.built for layer in model._flatten_layers()):
            # First weights are random too, and those must not come from the table.
            tf.function(step).get_concrete_function(self._specs)

        def apply(pairs: Iterable[tuple[Any, Any]]) -> None:
            """Give the optimizer dense gradients, as MLX does, and note it if that changes how an Embedding learns."""
            given, weights = zip(*pairs, strict=True)
            inner = getattr(optimizer, "inner_optimizer", optimizer)
            if any(isinstance(g, tf.IndexedSlices) for g in given) and not isinstance(
                inner, keras.optimizers.SGD
            ):
                differences.append(_OTHER_SQUARES.format(type(inner).__name__))
            dense = [tf.zeros_like(w) if g is None else g for g, w in zip(given, weights, strict=True)]
            model.optimizer.apply(list(map(tf.convert_to_tensor, dense)), weights)

        with (
            fixed_draws() as draws,
            gradient_marks.install(),
            self._weighing(),
            patched(optimizer or self, apply_gradients=apply),
        ):
            function = tf.function(lambda batch: step(batch)).get_concrete_function(self._specs)
        if unfixed := sorted(draws.intersection(WITHOUT_A_STAND_IN)):
            raise CannotMove(f"its draws from keras.random.{unfixed[0]} could not be checked")
        if draws:
            differences.append(_OTHER_DRAWS)
        return GraphEngine(function, "cpu")

    def _ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of the child for this step.

        Its error becomes a device's error, or CannotMove before the first real step.
        """
        try:
            return self._runtime.ask(method, id(self), *arguments)
        except Refused as error:
            said = str(error)
        if self._has_run or signatures.find(said, among=shown_in(Shows.GPU_ERROR)):
            raise tf.errors.InvalidArgumentError(None, None, said)  # To be judged as a device's error is.
        if _FOREIGN_OP.search(said):
            layer = re.search(r"when calling (\w+)\.call", said)
            raise CannotMove(
                f"{f'its {layer[1]} layer' if layer else 'it'} uses an op of TensorFlow or NumPy"
            )
        raise CannotMove(f"its step fails there ({_gist(said)})")


def _check_the_model(model: keras.Model, name: str, batch: Any) -> None:
    """Raise CannotMove for a model with its own step, one that runs eagerly, or batches that are ragged,
    sparse or strings.
    """
    if keras_compat.has_own(model, f"{name}_step"):
        raise CannotMove(f"it has its own {name}_step, which is written for TensorFlow")
    if model.run_eagerly or tf.config.functions_run_eagerly():
        raise CannotMove("it is set to run eagerly, and only a compiled step is safe there")
    for part in tf.nest.flatten(batch):
        if isinstance(part, tf.RaggedTensor | tf.SparseTensor):
            raise CannotMove("its batches are ragged or sparse")
        if part is not None and tf.convert_to_tensor(part).dtype == tf.string:
            raise CannotMove("its batches hold strings")


def _check_the_graph(model: keras.Model, reference: GraphEngine, known: dict[int, Any]) -> None:
    """Raise CannotMove if the step uses `tf.random`, Python, a foreign variable or float64.

    The child would take the first three for constants, in silence.
    """
    if reference.graph.has_hidden_state:
        raise CannotMove("its step calls tf.random, or Python through tf.py_function")
    if others := [
        v.name for v in reference.variables.values() if id(v) not in known and SCRATCH not in v.name
    ]:
        raise CannotMove(
            f"its step uses the variable {others[0].partition(':')[0]}, which is not the model's"
        )
    if any(layer.compute_dtype == "float64" for layer in keras_compat.all_layers(model)):
        raise CannotMove("it computes in float64, which would be cut to float32")


_mapped = functools.partial(keras.tree.map_structure, none_is_leaf=False)
_arrays = functools.partial(_mapped, np.asarray)


def _gist(message: str) -> str:
    """Return the first line of an error's message that says what went wrong."""
    lines = [line.strip() for line in COLOUR.sub("", message).splitlines() if line.strip()]
    return next((line for line in lines if "Exception encountered" not in line), "")[:200]
