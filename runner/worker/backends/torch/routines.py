"""Marks the calls into Keras and PyTorch that are routines, so that `watcher.py` need not watch each of their runs.

A whole step of a model with none of the user's code is one routine. In any other step, and in a hand-written loop, these
are: a call of one of Keras's own layers, losses, metrics or optimizers, a backward pass, and the fetching of a batch.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import keras
import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from macml.callbacks import keras_compat
from macml.callbacks.patching import wrap
from macml.runner.worker.backends.torch.op_facts import describe_layout
from macml.runner.worker.backends.torch.other_threads import OtherThreads
from macml.runner.worker.backends.torch.reads import run_without_noting_reads
from macml.runner.worker.backends.torch.users_code import runs_the_same_ops
from macml.runner.worker.backends.torch.watcher import OpWatcher

Stock = Callable[..., Any]


class Routines:
    """Runs calls as routines of the watcher, where that is sound."""

    def __init__(self, watcher: OpWatcher, other_threads: OtherThreads) -> None:
        self._watcher = watcher
        self._other_threads = other_threads
        self._watched_thread: int | None = threading.get_ident()
        self._verdicts: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._weights: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
        """Each layer's weights. Keras would walk the whole model for them at every step."""
        self._rebuilds = 0
        """How often a model that had run has gained or lost a layer, which may change any routine's ops."""
        self._last_backward = 0

    def install(self) -> None:
        """Patch the functions whose calls may be routines."""
        wrap(keras.layers.Layer, "__call__", self._call_layer)
        wrap(keras.layers.Layer, "add_weight", self._add_weight)
        for name in ("add", "pop"):
            wrap(keras.Sequential, name, self._change_layers)
        wrap(keras.losses.Loss, "__call__", self.call)
        wrap(keras.Model, "compute_metrics", self._compute_metrics)
        for cls, name in keras_compat.optimizer_updates():
            wrap(cls, name, self.call)
        for name in ("backward", "grad"):
            wrap(torch.autograd, name, self._differentiate)
        wrap(_BaseDataLoaderIter, "__next__", self._fetch)
        os.register_at_fork(after_in_child=self._watch_no_thread)

    def call(self, stock: Stock, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of a Keras object, as a routine if that object always runs the same ops."""
        return self.run(owner, (args, kwargs), functools.partial(stock, owner, *args, **kwargs))

    def run(self, owner: Any, arguments: Any, work: Callable[[], Any], caller: Any = None) -> Any:
        """Do some work of a Keras object on these arguments, as a routine if it can be one, and return its result.

        Routines of one owner are told apart by their `caller`, such as the model's step function.
        """
        if not (self._may_begin() and self._is_routine(owner)):
            return work()
        trained = self._describe_freezing(owner) if isinstance(owner, keras.layers.Layer) else ()
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("mps"), trained, self._rebuilds
        return self._watcher.run_routine(caller or owner, (describe_shapes(arguments), modes), work)

    def _describe_freezing(self, layer: keras.layers.Layer) -> tuple[bool, ...]:
        """Return for each of a layer's weights whether it is trained, which decides the ops of the backward pass."""
        weights = self._weights.get(layer)
        if weights is None:
            weights = self._weights[layer] = layer.weights
        return tuple(weight.trainable for weight in weights)

    def _add_weight(self, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        """Add a weight to a layer, and forget the lists of weights, since any of them may lack it."""
        self._weights.clear()
        return stock(*args, **kwargs)

    def _change_layers(self, stock: Stock, model: keras.Sequential, /, *args: Any, **kwargs: Any) -> Any:
        """Add a layer to a model or take one off, and forget what was known of the model if it has run."""
        if model in self._verdicts:
            self._rebuilds += 1
            self.forget(model)
        return stock(model, *args, **kwargs)

    def _may_begin(self) -> bool:
        """Return whether a routine can begin here: on the watched thread, and not within another."""
        watcher = self._watcher
        return not watcher.is_in_routine and watcher.is_watching and self._is_here()

    def _is_here(self) -> bool:
        """Return whether the caller runs on the thread, and in the process, that is watched."""
        return threading.get_ident() == self._watched_thread

    def _watch_no_thread(self) -> None:
        """Note that this process is a fork, whose main thread has the number of the parent's."""
        self._watched_thread = None

    def _is_routine(self, owner: Any) -> bool:
        """Return whether a Keras object always runs the same ops on the same shapes. A built one is judged once."""
        if owner is None or not getattr(owner, "built", True):
            return False
        if owner not in self._verdicts:
            self._verdicts[owner] = runs_the_same_ops(owner)
        return self._verdicts[owner]

    def forget(self, owner: Any) -> None:
        """Judge a Keras object afresh at its next call, since it has been compiled again or changed."""
        self._verdicts.pop(owner, None)
        self._weights.pop(owner, None)

    def _call_layer(self, stock: Stock, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a layer. On a thread that began before we could watch it, see to it that the GPU's work is noticed."""
        if not self._is_here():
            with self._other_threads.watching():
                return stock(layer, *args, **kwargs)
        if self._watcher.is_in_routine:
            return stock(layer, *args, **kwargs)
        return self.call(stock, layer, *args, **kwargs)

    def _compute_metrics(self, stock: Stock, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Update and read a model's metrics, as a routine if they are all Keras's own."""
        work = functools.partial(stock, model, *args, **kwargs)
        if not (self._may_begin() and all(map(self._is_routine, model.metrics))):
            return work()
        return self.run(model._compile_metrics, (args, kwargs), work)

    def _differentiate(self, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        """Run a backward pass as a routine, which is known by the forward ops that have run since the last one."""
        if not self._may_begin():
            return stock(*args, **kwargs)
        watcher = self._watcher
        # Gradients that are left from an earlier pass are added to, which takes further ops.
        key = stock.__name__, watcher.trail, self._last_backward, describe_shapes((args, kwargs))
        self._last_backward = watcher.trail
        try:
            return watcher.run_routine(self, key, functools.partial(stock, *args, **kwargs))
        finally:
            watcher.trail = 0

    def _fetch(self, stock: Stock, iterator: Any) -> Any:
        """Fetch a DataLoader's next batch, unwatched while its many small ops have all been on the CPU."""
        if not self._may_begin():
            return stock(iterator)
        trail = self._watcher.trail
        fetch = functools.partial(stock, iterator)
        # Each tensor that is read between two steps is looked up among the variables. Keras's own slices are none.
        if type(iterator._dataset).__qualname__.startswith("ArrayDataAdapter."):
            fetch = functools.partial(run_without_noting_reads, fetch)
        try:
            return self._watcher.run_routine(self, id(iterator._dataset), fetch, may_branch=True)
        finally:
            self._watcher.trail = trail


def describe_shapes(value: Any) -> Hashable:
    """Return what decides which ops a call runs: the layouts and masks of its tensors, and its flags."""
    if isinstance(value, torch.Tensor):
        return describe_layout(value), value.requires_grad, hasattr(value, "_keras_mask")
    if isinstance(value, dict):
        return tuple((name, describe_shapes(part)) for name, part in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(describe_shapes, value))
    if isinstance(value, bool | int | str | None):
        return value
    return type(value).__name__, str(getattr(value, "dtype", "")), tuple(getattr(value, "shape", None) or ())
