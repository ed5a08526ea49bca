import os

import keras
import numpy as np

keras.utils.set_random_seed(0)
m = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16, "relu")])
w, b = m.get_weights()
x = np.random.randn(40, 4, 8).astype("f")
print(
    "wrong batches:",
    sum(not np.allclose(m.predict_on_batch(t), np.maximum(t @ w + b, 0), atol=1e-4) for t in x),
    "of 40",
    flush=True,
)
os._exit(0)  # a common way round TensorFlow's slow or crashing exit
