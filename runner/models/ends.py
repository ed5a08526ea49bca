"""The first and last layers that the shipped models share."""

from __future__ import annotations

from typing import Any

import keras

from macml.runner.errors import BadInput

Shape = tuple[int | None, ...]
Statistics = dict[str, list[float]] | None


def input_layers(
    model: str,
    input_shape: Shape,
    statistics: Statistics = None,
    rank: int | None = None,
    vocabulary_size: int | None = None,
    width: int = 64,
    mask: bool = False,
) -> tuple[Any, Any]:
    """Return a model's input, and that input normalised or, for tokens, embedded.

    `rank` is the number of axes that the model needs, channels included. A missing axis of channels is added.
    """
    if not all(size is None or isinstance(size, int) for size in input_shape):
        raise BadInput(f"model={model} takes one input, but the data has several. Use model=custom.")
    inputs = keras.Input(input_shape, dtype="int32" if vocabulary_size else "float32", name="input")
    x = inputs
    if vocabulary_size:
        x = keras.layers.Embedding(vocabulary_size, width, mask_zero=mask, name="embedding")(x)
    elif statistics is not None:
        x = keras.layers.Normalization(**statistics, name="normalization", dtype="float32")(x)
    found = len(x.shape) - 1
    if rank is not None and found == rank - 1:
        x = keras.layers.Reshape((*(size or -1 for size in input_shape), 1), name="channel")(x)
    elif rank is not None and found != rank:
        wanted = {2: "sequences, as (steps, features)", 3: "images, as (height, width, channels)"}[rank]
        raise BadInput(
            f"model={model} takes {wanted}, but an example has the shape {input_shape}. Try model=auto."
        )
    return inputs, x


def model_with_head(name: str, inputs: Any, features: Any, num_outputs: int, **options: Any) -> keras.Model:
    """Add a float32 Dense output layer to `features`, and return the whole model."""
    if not isinstance(num_outputs, int):
        raise BadInput(
            f"model={name} has one output, but the data does not have one target. Use model=custom."
        )
    # The loss needs float32, whatever the precision of the rest.
    outputs = keras.layers.Dense(num_outputs, dtype="float32", name="output", **options)(features)
    return keras.Model(inputs, outputs, name=name)
