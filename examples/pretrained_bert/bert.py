"""A pretrained BERT from Hugging Face, rebuilt from stock Keras layers so that it loads anywhere."""

import json
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from safetensors.numpy import load_file

ops = getattr(keras, "ops", tf)  # Keras 2 has no `ops`, and takes TensorFlow's.


def build(input_shape: tuple[int], num_outputs: int, folder: str, dropout: float = 0.1) -> keras.Model:
    """`folder` holds the model's config.json and model.safetensors."""
    config = json.loads((Path(folder) / "config.json").read_text())
    stored = {
        name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias"): values
        for name, values in load_file(Path(folder) / "model.safetensors").items()
    }
    width, heads = config["hidden_size"], config["num_attention_heads"]

    def loaded(layer: layers.Layer, weights: list[np.ndarray], *inputs: Any, **options: Any) -> Any:
        output = layer(*inputs, **options)
        layer.set_weights([new.reshape(old.shape) for new, old in zip(weights, layer.weights, strict=True)])
        return output

    def weights_of(*names: str) -> list[np.ndarray]:
        # PyTorch stores a kernel transposed.
        return [part for name in names for part in (stored[f"{name}.weight"].T, stored[f"{name}.bias"])]

    def add_and_norm(x: Any, y: Any, name: str) -> Any:
        norm = layers.LayerNormalization(epsilon=config["layer_norm_eps"])
        return loaded(norm, weights_of(f"{name}.LayerNorm"), layers.Add()([x, y]))

    tokens = keras.Input(input_shape, dtype="int32")
    present = ops.not_equal(tokens, 0)
    words = stored["embeddings.word_embeddings.weight"]
    # Every token is of the first type, so that embedding folds into the positions.
    places = (
        stored["embeddings.position_embeddings.weight"] + stored["embeddings.token_type_embeddings.weight"][0]
    )
    x = add_and_norm(
        loaded(layers.Embedding(*words.shape), [words], tokens),
        loaded(layers.Embedding(*places.shape), [places], ops.cumsum(ops.ones_like(tokens), axis=1) - 1),
        "embeddings",
    )
    for number in range(config["num_hidden_layers"]):
        block = f"encoder.layer.{number}"
        parts = (
            f"{block}.attention.{part}" for part in ("self.query", "self.key", "self.value", "output.dense")
        )
        attention = layers.MultiHeadAttention(heads, width // heads)
        y = loaded(attention, weights_of(*parts), x, x, attention_mask=ops.expand_dims(present, 1))
        x = add_and_norm(x, layers.Dropout(dropout)(y), f"{block}.attention.output")
        y = loaded(
            layers.Dense(config["intermediate_size"], "gelu"), weights_of(f"{block}.intermediate.dense"), x
        )
        y = loaded(layers.Dense(width), weights_of(f"{block}.output.dense"), y)
        x = add_and_norm(x, layers.Dropout(dropout)(y), f"{block}.output")
    first = layers.Flatten(name="first_token")(layers.Cropping1D((0, input_shape[0] - 1))(x))
    return keras.Model(tokens, layers.Dense(num_outputs)(first))
