"""The callbacks in an ordinary `model.fit`. With no supervisor, they warn about what they find."""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from macml.callbacks import MemoryMonitor, ParityCheck, PlacementMonitor, StepTimeMonitor

pixels, labels = load_digits(return_X_y=True)
x, held_x, y, held_y = train_test_split((pixels / 16).astype("float32"), labels, random_state=0)

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [keras.Input((64,)), keras.layers.Dense(128, activation="relu"), keras.layers.Dense(10)]
)
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])

batches = [(x[first : first + 32], y[first : first + 32]) for first in (0, 32, 64)]
callbacks = [StepTimeMonitor(), MemoryMonitor(), PlacementMonitor(), ParityCheck(batches)]
model.fit(x, y, epochs=10, callbacks=callbacks, verbose=2)
print(f"Held-out accuracy: {model.evaluate(held_x, held_y, verbose=0)[1]:.3f}")
