import keras
import numpy as np

model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, "relu", kernel_initializer="ones")])
print(model(np.array([[-1, -2], [3, 4]], "float32")).numpy().ravel())
