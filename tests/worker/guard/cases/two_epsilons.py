import keras
import numpy as np

keras.utils.set_random_seed(0)
x, layers = np.random.randn(64, 4, 4, 2).astype("float32") / 50, keras.layers
middle = [layers.BatchNormalization(epsilon=1.001e-5), layers.Rescaling(0.02), layers.BatchNormalization()]
model = keras.Sequential([keras.Input((4, 4, 2)), *middle, layers.Flatten(), layers.Dense(1)])
model.compile("sgd", "mse")
print(model.fit(x, x.sum((1, 2, 3)), epochs=2, verbose=0, shuffle=False).history["loss"][-1])
