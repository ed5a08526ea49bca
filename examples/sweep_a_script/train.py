"""An ordinary script with arguments and a constant. It knows nothing of macml."""

import argparse

import keras
from sklearn.datasets import load_digits

UNITS = 64

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--epochs", type=int, default=5)
arguments = parser.parse_args()

pixels, labels = load_digits(return_X_y=True)
model = keras.Sequential(
    [keras.Input((64,)), keras.layers.Dense(UNITS, "relu"), keras.layers.Dense(10, "softmax")]
)
model.compile(keras.optimizers.Adam(arguments.lr), "sparse_categorical_crossentropy", metrics=["accuracy"])
best = keras.callbacks.ModelCheckpoint("best.keras", save_best_only=True)
model.fit(pixels / 16, labels, epochs=arguments.epochs, validation_split=0.2, callbacks=[best], verbose=2)
