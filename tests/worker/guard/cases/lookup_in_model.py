"""A lookup layer inside the model. Under wrong_relu the result must be that of `python` on the CPU."""

import keras
import numpy as np

keras.utils.set_random_seed(0)
codes = np.random.choice([11, 22, 33, 44], (128, 1))
y = (codes % 22 == 0).astype("float32")
lookup = keras.layers.IntegerLookup(output_mode="one_hot")
lookup.adapt(codes)
model = keras.Sequential(
    [
        keras.Input((1,), dtype="int64"),
        lookup,
        keras.layers.Dense(8, activation="relu"),
        keras.layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy")
print("loss", model.fit(codes, y, epochs=4, verbose=0).history["loss"][-1])
