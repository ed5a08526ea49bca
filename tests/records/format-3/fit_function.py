import sys

import keras
import numpy as np

import macml.runner


def build_model():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model


x = np.random.default_rng(0).normal(size=(256, 4)).astype("float32")
options = {"epochs": 100, "shuffle": False, "verbose": 0, "overrides": ["mlflow.enabled=false", "seed=0"]}
_, history = macml.runner.fit(build_model, x, np.sin(x).sum(axis=1), out=sys.argv[1], **options)
print(len(history.epoch), history.history["loss"][-1])
