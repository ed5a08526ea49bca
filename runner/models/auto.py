"""A plain model for data whose shape is only known once it is loaded."""

from __future__ import annotations

import keras

from macml.runner.errors import BadInput
from macml.runner.models import cnn, mlp, recurrent, transformer
from macml.runner.models.ends import Shape, Statistics
from macml.runner.records.notices import tell


def build(
    input_shape: Shape, num_outputs: int, statistics: Statistics = None, vocabulary_size: int | None = None
) -> keras.Model:
    """Build a transformer for tokens, and otherwise an MLP, an LSTM or a CNN, by the rank of the input."""
    if not isinstance(input_shape, tuple):
        raise BadInput("The data has several inputs, which need a model of your own: model=custom.")
    if vocabulary_size:
        model = transformer.build(input_shape, num_outputs, vocabulary_size=vocabulary_size)
    else:
        builder = {2: recurrent.build, 3: cnn.build}.get(len(input_shape), mlp.build)
        model = builder(input_shape, num_outputs, statistics=statistics)  # type: ignore[operator]
    tell(f"Using model={model.name} for examples of shape {input_shape}.")
    return model
