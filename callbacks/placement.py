"""`PlacementMonitor`: finds the ops of a step that have no GPU kernel."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.framework import kernels

from macml.callbacks.blame import blamable_layers, layer_tree, locate
from macml.callbacks.detectors.placement import layer_of
from macml.callbacks.events import Fault, Notice, PlacementFound, Report, warn
from macml.callbacks.keras_compat import traced_graphs

OUTSIDE_LAYERS = "(loss, metrics and optimizer)"
# These steer the graph or feed it, and compute nothing.
_PLUMBING = (
    *("Assert", "Const", "Identity", "NoOp", "Placeholder", "PartitionedCall", "StatefulPartitionedCall"),
    *("If", "StatelessIf", "Case", "StatelessCase", "While", "StatelessWhile", "IdentityN"),
)
_FEEDING = ("Iterator", "Optional")
_MOST_LAYERS_NAMED = 5


class PlacementMonitor(keras.callbacks.Callback):
    """After the first step, looks up each op of its graph in TensorFlow's registry of kernels.

    Such ops run on the CPU, at the price of copies between the devices. A few are normal.

    Args:
        report: Receives one `PlacementFound`. By default, a warning names the layers.

    Attributes:
        found: The result, or None before the first step, without a GPU, or for a model that runs eagerly.

    Example:

    ```python
    import keras
    import numpy as np

    from macml.callbacks import PlacementMonitor

    x = np.random.default_rng(0).normal(size=(64, 4))
    y = x.sum(axis=1)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")

    monitor = PlacementMonitor()
    model.fit(x, y, verbose=0, callbacks=[monitor])
    print(monitor.summary())
    assert monitor.found is None or "dense" not in monitor.found.cpu_ops
    ```
    """

    def __init__(self, *, report: Report = warn) -> None:
        """Keep where to report. Nothing is inspected before the first step."""
        super().__init__()
        self.found: PlacementFound | None = None
        self._report = report
        self._inspected: keras.Model | None = None

    def summary(self) -> str:
        """Return one line for each layer with ops that run on the CPU, or a sentence that says there is none."""
        if self.found is None:
            return "No step has been traced for a GPU."
        lines = [f"{layer}: {', '.join(ops)}" for layer, ops in self.found.cpu_ops.items()]
        return "\n".join(lines) or "Every op of the step has a GPU kernel."

    def explain(self, error: BaseException | str) -> Fault:
        """Return a `Fault` that names the op, the dtype and the layer that a placement error is about."""
        return locate(str(error), self.model)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """After a model's first step, look for ops without a GPU kernel in its training graph."""
        self._inspect_once("train_function")

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        """After a model's first step, look for ops without a GPU kernel in its evaluation graph."""
        self._inspect_once("test_function")

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        """After a model's first step, look for ops without a GPU kernel in its prediction graph."""
        self._inspect_once("predict_function")

    def _inspect_once(self, function: str) -> None:
        """Report the ops without a GPU kernel in the model's step function of this name, once for each model."""
        model = self.model
        if self._inspected is model:
            return
        self._inspected = model
        self.found = None
        # This leans on TensorFlow's internals, and is not worth a failed run.
        with contextlib.suppress(Exception):
            graphs = traced_graphs(getattr(model, function)) if tf.config.get_visible_devices("GPU") else []
            self.found = placement_of(model, graphs[0]) if graphs else None
        if self.found is None:
            return
        self._report(self.found)
        layers = [layer for layer in self.found.cpu_ops if layer != OUTSIDE_LAYERS]
        if layers and self._report is warn:
            named = [
                f"{layer} ({', '.join(self.found.cpu_ops[layer])})" for layer in layers[:_MOST_LAYERS_NAMED]
            ]
            more = f", and {len(layers) - len(named)} more layers" if len(layers) > len(named) else ""
            warn(Notice(f"Some ops have no GPU kernel, and run on the CPU: {'; '.join(named)}{more}."))


def placement_of(model: keras.Model, graph: tf.Graph) -> PlacementFound:
    """Return the ops of a model's graph that have no GPU kernel, grouped by layer."""
    tree = layer_tree(model)
    names = tuple(dict.fromkeys(layer.name for layer in blamable_layers(model)))
    ops: dict[str, set[str]] = {name: set() for name in (*names, OUTSIDE_LAYERS)}
    for node in _nodes(graph):
        if node.op not in _PLUMBING and not node.op.startswith(_FEEDING) and _lacks_gpu_kernel(node):
            ops.get(layer_of(node.name, model.name, tree) or "", ops[OUTSIDE_LAYERS]).add(node.op)
    return PlacementFound({layer: tuple(sorted(found)) for layer, found in ops.items() if found}, names)


def _nodes(graph: tf.Graph) -> Iterator[Any]:
    """Yield every node of a graph, those inside its functions included."""
    definition = graph.as_graph_def()
    yield from definition.node
    for function in definition.library.function:
        yield from function.node_def


def _lacks_gpu_kernel(node: Any) -> bool:
    """Return whether a node's op has kernels, but none for the GPU that takes its dtypes."""
    registered = _kernels(node.op)
    # What has no kernel at all is a call to a function, or is rewritten before it runs.
    return bool(registered) and not any(
        kernel.device_type in ("GPU", "DEFAULT") and all(_allows(rule, node) for rule in kernel.constraint)
        for kernel in registered
    )


@functools.cache
def _kernels(op: str) -> list[Any]:
    """Return the kernels that TensorFlow has registered for an op."""
    return list(kernels.get_registered_kernels_for_op(op).kernel)


def _allows(rule: Any, node: Any) -> bool:
    """Return whether a kernel's dtype constraint accepts the node's dtypes."""
    allowed = rule.allowed_values.list.type
    if not allowed or rule.name not in node.attr:
        return True
    value = node.attr[rule.name]
    return all(dtype in allowed for dtype in value.list.type or [value.type])
