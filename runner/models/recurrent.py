"""Stacked LSTM, GRU or SimpleRNN layers."""

from __future__ import annotations

import keras

from macml.runner.models.ends import Shape, Statistics, input_layers, model_with_head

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
    """Build a network of stacked LSTM, GRU or SimpleRNN layers that answers from its last state."""
    inputs, x = input_layers(
        cell, input_shape, statistics, rank=2, vocabulary_size=vocabulary_size, mask=True
    )
    for number in range(1, layers + 1):
        layer = getattr(keras.layers, CELLS[cell])(
            units, return_sequences=number < layers, name=f"{cell}_{number}"
        )
        if bidirectional:
            layer = keras.layers.Bidirectional(layer, name=f"bidirectional_{number}")
        x = layer(x)
        if dropout:
            # Between the layers: dropout inside one can cost it the GPU's fused kernel.
            x = keras.layers.Dropout(dropout, name=f"dropout_{number}")(x)
    return model_with_head(cell, inputs, x, num_outputs)
