import keras
import numpy as np


class LayerwiseAdam(keras.optimizers.Adam):  # small rate for the body, full rate for the head
    def update_step(self, gradient, variable, learning_rate):
        scale = 1.0 if variable.shape[-1] == 3 else 0.001
        super().update_step(gradient, variable, learning_rate * scale)


keras.utils.set_random_seed(0)
x = np.random.randn(256, 8).astype("f")
y = x[:, :3].argmax(1)
m = keras.Sequential([keras.Input((8,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(3, "softmax")])
m.compile(LayerwiseAdam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])
m.fit(x, y, epochs=5, verbose=0, shuffle=False)
print("loss, accuracy:", m.evaluate(x, y, verbose=0))
