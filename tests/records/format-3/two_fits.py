import keras
import numpy as np

keras.utils.set_random_seed(0)
x = np.random.normal(size=(256, 4)).astype("float32")
y = np.sin(x).sum(axis=1)
for epochs in (2, 100):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    history = model.fit(x, y, epochs=epochs, shuffle=False, verbose=0)
    print(len(history.epoch), history.history["loss"][-1])
