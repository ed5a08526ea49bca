import keras
import numpy as np

keras.utils.set_random_seed(0)
x = np.random.randn(320, 4).astype("f")
y = np.abs(x).sum(1)
m = keras.Sequential([keras.Input((4,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1)])
m.compile(keras.optimizers.Adam(0.03), "mse")
h = m.fit(
    x,
    y,
    epochs=8,
    verbose=0,
    callbacks=[keras.callbacks.ModelCheckpoint("e{epoch}-{loss:.3f}.weights.h5", save_weights_only=True)],
)
print("losses:", np.round(h.history["loss"], 3).tolist(), "mse:", m.evaluate(x, y, verbose=0))
