"""A BERT-style encoder of stock layers, which classifies from its first token."""

from __future__ import annotations

import keras

from macml.callbacks.keras_compat import operations
from macml.runner.errors import BadInput
from macml.runner.models.ends import Shape, input_layers, model_with_head


def build(
    input_shape: Shape,
    num_outputs: int,
    width: int = 64,
    layers: int = 2,
    heads: int = 2,
    dropout: float = 0.1,
    vocabulary_size: int | None = None,
) -> keras.Model:
    """Build a BERT-style encoder over tokens, which answers from its first token."""
    if vocabulary_size is None or input_shape[0] is None:
        raise BadInput("model=transformer reads the tokens of data=text. For other data, try model=auto.")
    if width % heads:
        raise BadInput(f"model.width, {width}, must be a multiple of model.heads, {heads}.")
    stock = keras.layers
    ops = operations()
    length = input_shape[0]
    tokens, x = input_layers("transformer", input_shape, vocabulary_size=vocabulary_size, width=width)
    visible = ops.expand_dims(ops.not_equal(tokens, 0), 1)
    positions = stock.Embedding(length + 1, width, name="positions")(
        ops.cumsum(ops.ones_like(tokens), axis=1)
    )
    x = stock.LayerNormalization(epsilon=1e-6, name="embedding_norm")(
        stock.Add(name="embedding_add")([x, positions])
    )
    for number in range(1, layers + 1):
        name = f"block{number}"
        y = stock.MultiHeadAttention(heads, width // heads, name=f"{name}_attention")(
            x, x, attention_mask=visible
        )
        x = _add_and_norm(x, y, dropout, f"{name}_attention")
        y = stock.Dense(4 * width, activation="gelu", name=f"{name}_expand")(x)
        x = _add_and_norm(x, stock.Dense(width, name=f"{name}_project")(y), dropout, f"{name}_project")
    first = stock.Flatten(name="flatten")(stock.Cropping1D((0, length - 1), name="first_token")(x))
    return model_with_head("transformer", tokens, first, num_outputs)


def _add_and_norm(x: object, y: object, dropout: float, name: str) -> object:
    """Apply dropout to `y`, add it to `x`, and layer-normalise the sum."""
    y = keras.layers.Dropout(dropout, name=f"{name}_dropout")(y)
    return keras.layers.LayerNormalization(epsilon=1e-6, name=f"{name}_norm")(
        keras.layers.Add(name=f"{name}_add")([x, y])
    )
