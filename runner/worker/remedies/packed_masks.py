"""`pack_masks`: a masked LSTM or GRU on the fused kernel, which on Metal ignores masks.

A masked step only carries the state on. So each row's kept steps move to the front, the kernel runs with no mask, and
its outputs move back. Both moves are gathers, so memory grows only with the length.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks.keras_compat import KERAS_3
from macml.callbacks.patching import patched, wrap
from macml.runner.worker.remedies.rewrites import may_rewrite

Stock = Callable[..., Any]
REWRITE = "masked LSTM or GRU"


def install() -> None:
    """Give masked LSTMs and GRUs Keras's plain loop, and offer the packed kernel in its place."""
    for kind in (keras.layers.LSTM, keras.layers.GRU) if KERAS_3 else ():
        if not hasattr(kind.inner_loop, "__wrapped__"):
            wrap(kind, "inner_loop", functools.partial(_inner_loop, kind))


def _inner_loop(
    kind: Any, stock: Stock, layer: Any, sequences: Any, initial_state: Any, mask: Any, training: Any = False
) -> Any:
    """Run a recurrent layer over its sequences, so that the fused kernel never gets a mask."""
    mask = tf.nest.flatten(mask)[0]
    if mask is None or layer.use_cudnn is False:
        return stock(layer, sequences, initial_state, mask, training)
    # After the padding, the kernel's last state is of no use.
    needs_the_loop = layer.return_state or layer.stateful or layer.unroll
    if type(layer) is kind and mask.shape.rank == 2 and not needs_the_loop and may_rewrite(REWRITE):
        return _run_packed(stock, layer, sequences, initial_state, mask, training)
    with patched(layer, use_cudnn=False):
        return stock(layer, sequences, initial_state, mask, training)


def _run_packed(
    stock: Stock, layer: Any, sequences: Any, initial_state: Any, mask: Any, training: Any
) -> Any:
    """Move each row's kept steps to the front, run the kernel with no mask, and move its outputs back."""
    with tf.device("/CPU:0"):  # Metal has no sums or sorts of integers.
        kept = tf.cast(mask[:, ::-1] if layer.go_backwards else mask, tf.int32)
        rank = tf.cumsum(kept, axis=1)  # How many steps have been kept up to each, in reading order.
        order = tf.argsort(1 - kept, stable=True)
        rows = tf.broadcast_to(tf.range(tf.shape(kept)[0])[:, None], tf.shape(kept))
        to_the_front = tf.stack([rows, tf.shape(kept)[1] - 1 - order if layer.go_backwards else order], -1)
        wanted = slice(None) if layer.return_sequences else slice(-1, None)
        back = tf.stack([rows, tf.maximum(rank - 1, 0)], -1)[:, wanted]
        # A masked step repeats the output before it, or gives zeros.
        has_output = tf.cast(
            (kept if layer.zero_output_for_mask else rank)[:, wanted, None] > 0, sequences.dtype
        )
    front = tf.ensure_shape(tf.gather_nd(sequences, to_the_front), sequences.shape)
    with patched(layer, go_backwards=False, return_sequences=True):
        _, outputs, states = stock(layer, front, initial_state, None, training)
    outputs = tf.gather_nd(outputs, back) * tf.cast(has_output, outputs.dtype)
    outputs.set_shape([sequences.shape[0], sequences.shape[1] if layer.return_sequences else 1, layer.units])
    return outputs[:, -1], outputs, states
