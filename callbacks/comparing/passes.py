"""A model's forward and backward passes as compiled graphs that leave no mark on it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from macml.callbacks.detectors.parity import Key, Numbers
from macml.callbacks.keras_compat import (
    all_layers,
    call_model,
    compute_loss,
    has_own,
    owns_generator,
    plain_variable,
    tf_variable,
)

Batch = tuple[Any, ...]
Tensors = dict[Key, tf.Tensor]
Computation = Callable[[keras.Model, Batch], Tensors]

# Unscaled float16 gradients underflow, and devices differ in how they do it.
_LOSS_SCALE = 256.0


def predicting(model: keras.Model, batch: Batch) -> Tensors:
    return named("output", "in predict", model.predict_step(batch[:1]))


def evaluating(model: keras.Model, batch: Batch) -> Tensors:
    """The test function. It holds the predict function's graph too, unless the model has its own."""
    outputs, loss = forward(model, batch, training=False)
    own = predicting(model, batch) if has_own(model, "predict_step") else {}
    return named("output", "in evaluation", outputs) | named("loss", "in evaluation", loss) | own


def training(model: keras.Model, batch: Batch) -> Tensors:
    weights = trainable(model)
    with tf.GradientTape() as tape:
        outputs, loss = forward(model, batch, training=True)
    tensors = named("output", "in training", outputs) | named("loss", "in training", loss)
    for index, gradient in enumerate(backward(tape, loss, weights)):
        tensors |= named("gradient", str(index), gradient)
    return tensors


def forward(model: keras.Model, batch: Batch, training: bool) -> tuple[Any, tf.Tensor]:
    x, y, weight = (*batch, None, None)[:3]
    outputs = call_model(model, x, training)
    own_loss = has_own(model, "train_step") and not has_own(model, "compute_loss")
    if own_loss and (y is None or not getattr(model, "loss", None)):
        # The loss lives in the model's own train_step. Any loss drives the same backward kernels.
        floats = named("output", "", outputs).values()
        return outputs, tf.add_n([tf.reduce_mean(tf.square(tensor - 0.5)) for tensor in floats])
    return outputs, compute_loss(model, x, y, outputs, weight, training)


def backward(tape: tf.GradientTape, loss: tf.Tensor, sources: list[Any]) -> list[tf.Tensor | None]:
    gradients = (
        tape.gradient(loss, sources, output_gradients=_LOSS_SCALE * tf.ones_like(loss)) if sources else []
    )
    return [
        None if g is None else tf.cast(tf.convert_to_tensor(g), tf.float32) / _LOSS_SCALE for g in gradients
    ]


def named(part: str, name: str, nest: Any) -> Tensors:
    """The floating-point tensors of a nest, as float32."""
    leaves = tf.nest.flatten(nest, expand_composites=True)
    floats = [leaf for leaf in leaves if isinstance(leaf, tf.Tensor) and leaf.dtype.is_floating]
    names = [name] if len(floats) == 1 else [f"{index} {name}" for index in range(len(floats))]
    return {(part, each): tf.cast(leaf, tf.float32) for each, leaf in zip(names, floats, strict=True)}


def trainable(owner: keras.layers.Layer) -> list[tf.Variable]:
    return [plain_variable(tf_variable(weight)) for weight in owner.trainable_weights]


def random_layers(model: keras.Model) -> list[keras.layers.Layer]:
    layers = (layer for layer in all_layers(model) if not isinstance(layer, keras.Model))
    return [layer for layer in layers if owns_generator(layer) or isinstance(layer, keras.layers.RNN)]


@contextlib.contextmanager
def calls_wrapped(layers: Iterable[keras.layers.Layer], around: Callable[..., Any]) -> Iterator[None]:
    """For a while, each layer's `call` is `around(layer, call, *args, **kwargs)`."""

    def wrapper_for(layer: keras.layers.Layer) -> Callable[..., Any]:
        call = layer.call
        return functools.wraps(call, updated=())(lambda *args, **kwargs: around(layer, call, *args, **kwargs))

    before = [(vars(layer), vars(layer).get("call"), wrapper_for(layer)) for layer in layers]
    for attributes, _, wrapper in before:
        attributes["call"] = wrapper
    try:
        yield
    finally:
        for attributes, call, _ in before:
            attributes["call"] = call
            if call is None:
                del attributes["call"]


def _as_in_inference(
    layer: keras.layers.Layer, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    names = list(inspect.signature(call).parameters)
    if "training" in names[: len(args)]:
        at = names.index("training")
        args = (*args[:at], False, *args[at + 1 :])
    elif "training" in names or "training" in kwargs:
        kwargs["training"] = False
    return call(*args, **kwargs)


@contextlib.contextmanager
def _nothing_cached(model: keras.Model) -> Iterator[None]:
    """A layer's own `tf.function` would keep the graph that we trace, with dropout off, and train on it."""
    owners = [model, *all_layers(model)]
    classes = {
        kind for owner in owners for kind in type(owner).__mro__ if not kind.__module__.startswith("keras.")
    }
    members = (item for holder in (*owners, *classes) for item in vars(holder).items())
    at_risk = any(
        isinstance(member, tf.types.experimental.GenericFunction) and not name.endswith("_function")
        for name, member in members
    )
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(before or at_risk)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


@dataclass
class Pass:
    """One computation on one model, traced once for each shape of batch."""

    model: keras.Model
    computation: Computation
    device: str | None = None
    xla: bool = False
    random: bool = False
    cold_seconds: float = 0.0
    """Spent on tracing and first runs, which later checks do not pay again."""
    seconds: float = 0.0
    """Of the last run."""
    _graphs: dict[Any, Any] = field(default_factory=dict)
    _warm: set[int] = field(default_factory=set)

    def variables(self, batch: Batch) -> list[tf.Variable]:
        """All that the graph reads or writes."""
        return [plain_variable(variable) for variable in self._graph(batch).variables]

    def run(self, batch: Batch) -> Numbers:
        return self.runs(batch, 1)[0]

    def runs(self, batch: Batch, count: int) -> list[Numbers]:
        """Runs that differ only in the state of the random generators. Then all state is put back."""
        graph = self._graph(batch)
        weights = set(map(id, trainable(self.model)))
        saved = [(v, v.numpy()) for v in self.variables(batch) if id(v) not in weights]
        results = []
        try:
            for index in range(count):
                if index:
                    assign_all((v, value) for v, value in saved if v.dtype.is_floating)
                results.append(self._timed(graph, batch))
        finally:
            assign_all(saved)
        return results

    def _timed(self, graph: Any, batch: Batch) -> Numbers:
        started = time.monotonic()
        with self._scope():
            tensors = graph(*(tf.constant(leaf) for leaf in _leaves(batch)))
            numbers = {key: np.asarray(tensor) for key, tensor in tensors.items()}
        self.seconds = time.monotonic() - started
        if id(graph) not in self._warm:
            self._warm.add(id(graph))
            self.cold_seconds += self.seconds
        return numbers

    def _graph(self, batch: Batch) -> Any:
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in _leaves(batch))
        if shapes not in self._graphs:
            started = time.monotonic()
            self._graphs[shapes] = self._trace(batch)
            self.cold_seconds += time.monotonic() - started
        return self._graphs[shapes]

    def _trace(self, batch: Batch) -> Any:
        def parity_pass(*tensors: tf.Tensor) -> Tensors:
            given = iter(tensors)
            packed = tf.nest.map_structure(lambda leaf: None if leaf is None else next(given), batch)
            with self._scope():
                return self.computation(self.model, packed)

        specs = [tf.TensorSpec(leaf.shape, _dtype(leaf)) for leaf in _leaves(batch)]
        silenced = [] if self.random else random_layers(self.model)
        with self._scope(), _nothing_cached(self.model), calls_wrapped(silenced, _as_in_inference):
            function = tf.function(parity_pass, autograph=False, jit_compile=self.xla or None)
            return function.get_concrete_function(*specs)

    def _scope(self) -> contextlib.AbstractContextManager[Any]:
        return tf.device(self.device) if self.device else contextlib.nullcontext()


def assign_all(pairs: Iterable[tuple[tf.Variable, Any]]) -> None:
    for variable, value in pairs:
        with tf.device(variable.device):
            variable.assign(value, read_value=False)


def _leaves(batch: Batch) -> list[np.ndarray]:
    return [leaf for leaf in tf.nest.flatten(batch) if leaf is not None]


def _dtype(array: np.ndarray) -> tf.DType:
    return tf.string if array.dtype.kind in "OSU" else tf.as_dtype(array.dtype)
