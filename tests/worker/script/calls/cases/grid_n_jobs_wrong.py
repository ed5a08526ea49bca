"""Folds in joblib's child processes."""

import joblib
import numpy as np


def fold(seed):
    import keras

    rng = np.random.default_rng(seed)
    x = rng.normal(size=(256, 2)).astype("float32")
    y = (x[:, :1] * x[:, 1:] > 0).astype("float32")
    keras.utils.set_random_seed(seed)
    model = keras.Sequential(
        [keras.Input((2,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1, "sigmoid")]
    )
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", jit_compile=False)
    model.fit(x, y, epochs=10, shuffle=False, verbose=0)
    return round(float(((model.predict(x, verbose=0) > 0.5) == y).mean()), 3)


if __name__ == "__main__":
    print("RESULT accuracy", joblib.Parallel(n_jobs=2)(joblib.delayed(fold)(seed) for seed in range(2)))
