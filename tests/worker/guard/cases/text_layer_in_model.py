"""TextVectorization inside the model. Under wrong_relu the result must be that of `python` on the CPU."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
notes = [" ".join(np.random.choice(["kite", "moss", "plum", "reed"], 3)) for _ in range(128)]
y = np.array(["plum" in note for note in notes], "float32")
words = keras.layers.TextVectorization(output_mode="multi_hot")
words.adapt(notes)
model = keras.Sequential(
    [
        keras.Input((1,), dtype="string"),
        words,
        keras.layers.Dense(8, activation="relu"),
        keras.layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy")
print("loss", model.fit(tf.constant(notes), y, epochs=4, verbose=0).history["loss"][-1])
