"""Overfits, so that the last epoch is far from the best. The argument says how the script keeps its weights."""

import json
import sys

import keras
import numpy as np

HOW = sys.argv[1]
RATE = 0.01
keras.utils.set_random_seed(0)
x = np.random.rand(192, 8).astype("float32")
y = (x @ np.arange(8) > 14).astype("int32")
y = np.where(np.random.rand(192) < 0.25, 1 - y, y)
layers = [keras.layers.Dense(128, "relu"), keras.layers.Dense(128, "relu"), keras.layers.Dense(2, "softmax")]
model = keras.Sequential([keras.Input((8,)), *layers])
model.compile(keras.optimizers.Adam(RATE, use_ema=HOW == "average"), "sparse_categorical_crossentropy")
callbacks = [keras.callbacks.ModelCheckpoint("best.weights.h5", save_best_only=True, save_weights_only=True)]
if HOW == "restore":
    callbacks = [keras.callbacks.EarlyStopping(patience=15, restore_best_weights=True)]
history = model.fit(
    x[:64], y[:64], epochs=25, validation_data=(x[64:], y[64:]), callbacks=callbacks, verbose=0
)
if HOW == "load":
    model.load_weights("best.weights.h5")
if HOW == "shrink":
    model.set_weights([0.5 * weight for weight in model.get_weights()])
if len(sys.argv) > 2:
    np.savez(sys.argv[2], x=x[64:], y=y[64:])
print("val_loss:", json.dumps(history.history["val_loss"]))
