"""Runs one computation on the GPU and on a CPU twin, and finds the layer at which they part."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from macml.callbacks.blame import blamable_layers
from macml.callbacks.comparing import passes
from macml.callbacks.comparing.passes import Batch, Computation, Pass, Tensors, assign_all
from macml.callbacks.detectors.parity import Excess, Gaps, Numbers, culprit, excesses, gaps
from macml.callbacks.keras_compat import all_layers, uses_xla
from macml.callbacks.twin import CPU, CannotCopy, Twin

CONFIRMING_BATCHES = 3
_EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_LEAST_JITTER = 2e-5
_NOT_ROUNDING = 1e-4


class CannotCompare(Exception):
    """The message says why."""


class Comparison:
    def __init__(
        self, model: keras.Model, twin: Twin, computation: Computation, random: bool = False
    ) -> None:
        self.gpu = Pass(model, computation, xla=uses_xla(model), random=random)
        self.cpu = Pass(twin.model, computation, device=CPU, random=random)
        self._twin = twin
        self._epsilon = max(_EPSILON.get(layer.compute_dtype, 0.0) for layer in (model, *all_layers(model)))
        self._repeats = False

    def reference(self, batch: Batch) -> Numbers:
        """The CPU's numbers, from the model's present weights."""
        self.follow(batch)
        numbers, *again = self.cpu.runs(batch, 1 if self._repeats else 2)
        if not all(np.isfinite(values).all() for (part, _), values in numbers.items() if part != "gradient"):
            raise CannotCompare("the CPU's numbers are not finite with these weights")
        if again and differ(again[0], numbers, by=max(_NOT_ROUNDING, self._epsilon)):
            raise CannotCompare("the model draws random numbers even with its random layers off")
        self._repeats = True
        return numbers

    def follow(self, batch: Batch) -> None:
        """Give the twin the model's present state."""
        variables = self.cpu.variables(batch)
        originals = self._twin.originals
        borrowed = {id(variable) for variable in originals.values()}
        for variable in variables:
            if id(variable) in borrowed:
                raise CannotCopy(
                    f"the model reaches {variable.name} through a global, which a copy would share"
                )
        assign_all((v, originals[id(v)].numpy()) for v in variables if id(v) in originals)

    def judge(self, batches: Sequence[Batch], reference: Numbers) -> list[Excess]:
        """Each tensor's gap beside its tolerance. Only a first sign of trouble pays for more batches."""
        seen = [gaps(self.gpu.run(batches[0]), reference)]
        first_look = excesses(seen, epsilon=self._epsilon)
        if all(excess.ratio <= 1 for excess in first_look):
            return first_look
        noise = [self._rounding(batches[0], reference, seed=0)]
        for index in range(1, CONFIRMING_BATCHES):
            batch = batches[index % len(batches)]
            reference = self.reference(batch)
            seen.append(gaps(self.gpu.run(batch), reference))
            noise.append(self._rounding(batch, reference, seed=index))
        return excesses(seen, noise, self._epsilon)

    def _rounding(self, batch: Batch, reference: Numbers, seed: int) -> Gaps:
        """What rounding alone does to this model: the CPU against itself, with the weights a hair off."""
        random = np.random.default_rng(seed)
        jitter = max(_LEAST_JITTER, 2 * self._epsilon)
        weights = [(v, v.numpy()) for v in self.cpu.variables(batch) if id(v) in self._twin.originals]
        weights = [(v, value) for v, value in weights if v.dtype.is_floating]
        assign_all((v, (w * random.normal(1, jitter, np.shape(w))).astype(w.dtype)) for v, w in weights)
        try:
            return gaps(self.cpu.run(batch), reference)
        finally:
            assign_all(weights)


def differ(one: Numbers, other: Numbers, by: float) -> bool:
    return any(gap.distance > by for (part, _), gap in gaps(one, other).items() if part == "output")


def blame(model: keras.Model, twin: Twin, batches: Sequence[Batch], training: bool) -> str | None:
    """The layer at which the devices part, from graphs that also give out what lies between the layers."""
    # Fetching a value before its activation undoes a fusion, so the second try leaves those values alone.
    for tapped in (lambda layer: True, _ends_a_fusion):
        order: list[str] = []
        comparison = Comparison(model, twin, functools.partial(_with_taps, tapped, training, order))
        found = comparison.judge(batches, comparison.reference(batches[0]))
        wrong = {(e.key[0], e.key[1].partition("#")[0]) for e in found if e.ratio > 1}
        if wrong:
            return culprit(list(dict.fromkeys(order)), wrong)
    return None


def _ends_a_fusion(layer: keras.layers.Layer) -> bool:
    activation = getattr(layer, "activation", keras.activations.linear)
    return not layer.weights or activation is not keras.activations.linear


def _with_taps(
    tapped: Callable[[keras.layers.Layer], bool],
    training: bool,
    order: list[str],
    model: keras.Model,
    batch: Batch,
) -> Tensors:
    graph = tf.compat.v1.get_default_graph()
    outputs: list[tuple[str, tf.Tensor]] = []

    def tap(layer: keras.layers.Layer, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        for leaf in tf.nest.flatten(result):
            # What is made inside a loop or a branch cannot be fetched.
            if getattr(leaf, "graph", None) is graph and leaf.dtype.is_floating:
                outputs.append((layer.name, leaf))
                order.append(layer.name)
        return result

    layers = [layer for layer in blamable_layers(model) if tapped(layer)]
    with (
        passes.calls_wrapped(layers, tf.autograph.experimental.do_not_convert(tap)),
        tf.GradientTape() as tape,
    ):
        loss = passes.forward(model, batch, True)[1] if training else model.predict_step(batch[:1])
    found = [("output", name, tensor) for name, tensor in outputs]
    if training:
        leaves = [layer for layer in layers if not blamable_layers(layer)]
        sources = outputs + [
            (f"{layer.name}/weights", w) for layer in leaves for w in passes.trainable(layer)
        ]
        gradients = passes.backward(tape, loss, [source for _, source in sources])
        found += [
            ("gradient", name, gradient) for (name, _), gradient in zip(sources, gradients, strict=True)
        ]
    tensors: Tensors = {}
    for index, (part, name, tensor) in enumerate(found):
        tensors |= passes.named(part, f"{name}#{index}", tensor)
    return tensors


def random_ops_repeat() -> bool:
    """Whether the default device draws the same numbers twice. Fixed seeds spare the global state."""
    shape = tf.constant([64])
    draws: list[Callable[[int], tf.Tensor]] = [
        lambda turn: tf.random.stateless_uniform(shape, seed=[7, turn]),
        lambda turn: tf.random.stateless_normal(shape, seed=[7, turn]),
        lambda _: tf.raw_ops.RandomUniform(shape=shape, dtype=tf.float32, seed=7919, seed2=104729),
        lambda _: tf.raw_ops.RandomStandardNormal(shape=shape, dtype=tf.float32, seed=7919, seed2=104729),
    ]
    return any(np.array_equal(draw(0), draw(1)) for draw in draws)
