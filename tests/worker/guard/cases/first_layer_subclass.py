import keras
import numpy as np


class Double(keras.layers.Layer):
    def call(self, x):
        return 2 * x


model = keras.Sequential([Double(), keras.layers.Dense(1, kernel_initializer="ones")])
model.compile("sgd", "mse")
print(model.fit(np.ones((8, 2)), np.ones(8), verbose=0).history["loss"])
