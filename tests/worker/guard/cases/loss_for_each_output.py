import keras
import numpy as np

keras.utils.set_random_seed(0)
x = np.random.randn(40, 4).astype("f")
y = x[:, :1].copy()
y[-8:] = 10  # a short last batch
i = keras.Input((4,))
m = keras.Model(i, [keras.layers.Dense(1, name=n)(i) for n in "ab"])
m.compile("sgd", ["mse", "mse"])
h = m.fit(x, [y, y], validation_data=(x, [y, y]), epochs=2, shuffle=False, verbose=0)
print({k: np.round(v, 3).tolist() for k, v in h.history.items() if "b_" not in k})
