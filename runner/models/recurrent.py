"""Stacked LSTM, GRU or SimpleRNN layers."""

from __future__ import annotations

import keras

from macml.runner.models.ends import Shape, Statistics, finish, start

CELLS = {"lstm": "LSTM", "gru": "GRU", "simple_rnn": "SimpleRNN"}


def build(
    input_shape: Shape,
    num_outputs: int,
    cell: str = "lstm",
    units: int = 64,
    layers: int = 1,
    dropout: float = 0.0,
    bidirectional: bool = False,
    statistics: Statistics = None,
    vocabulary_size: int | None = None,
) -> keras.Model:
    inputs, x = start(cell, input_shape, statistics, rank=2, vocabulary_size=vocabulary_size, mask=True)
    for number in range(1, layers + 1):
        layer = getattr(keras.layers, CELLS[cell])(
            units, return_sequences=number < layers, name=f"{cell}_{number}"
        )
        x = (keras.layers.Bidirectional(layer, name=f"bidirectional_{number}") if bidirectional else layer)(x)
        if dropout:
            # Between the layers: dropout inside one can cost it the GPU's fused kernel.
            x = keras.layers.Dropout(dropout, name=f"dropout_{number}")(x)
    return finish(cell, inputs, x, num_outputs)
