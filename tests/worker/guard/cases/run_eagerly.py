import keras
import numpy as np

keras.utils.set_random_seed(0)
x, layers = np.random.randn(32, 6, 6, 1).astype("float32"), keras.layers
middle = [
    layers.Conv2D(4, 3),
    layers.BatchNormalization(),
    layers.ReLU(),
    layers.Reshape((4, 16)),
    layers.GRU(3),
]
model = keras.Sequential([keras.Input((6, 6, 1)), *middle, layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.1, 0.9), "mse", run_eagerly=True)
print(model.fit(x, x.std((1, 2)), 16, epochs=3, verbose=0, shuffle=False).history["loss"][-1])
