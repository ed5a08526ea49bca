"""Masked LSTMs and GRUs in both directions, with padding anywhere and batches of several lengths."""

import json

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
tokens = keras.Input((None,), dtype="int32")
x = layers.Embedding(20, 4, mask_zero=True)(tokens)
x = layers.Bidirectional(layers.LSTM(3, return_sequences=True))(x)
x = layers.GRU(3, return_sequences=True, go_backwards=True)(x)
model = keras.Model(tokens, layers.Dense(1)(layers.Bidirectional(layers.GRU(3))(x)))
model.compile(keras.optimizers.SGD(0.3), "mse")
losses = []
for length in (9, 9, 12):
    batch = np.random.randint(1, 20, (8, length)) * (np.random.rand(8, length) > 0.3)
    batch[:2, :4] = batch[2:4, 5:] = batch[4] = 0
    losses.append(float(model.train_on_batch(batch, np.random.randn(8))))
print(json.dumps([*losses, *np.concatenate([weight.ravel() for weight in model.get_weights()]).tolist()]))
