"""An unseeded script with two models. It can die once, in its second fit call, and prints all that it has."""

import hashlib
import json
import os
import random
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

x = np.random.normal(size=(320, 4)).astype("float32")
if "--other-data" in sys.argv:
    x += np.random.default_rng().normal(size=x.shape)
table, y = pd.DataFrame(x), pd.Series(x[:, 0] > 0).astype(int)
heard = sys.stdin.readline()


def dies_once(name):
    def at_epoch(epoch, logs):
        if epoch == 2 and "--die" in sys.argv and not Path(name).exists():
            Path(name).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    return keras.callbacks.LambdaCallback(on_epoch_begin=at_epoch)


def build(package):
    middle = [package.layers.Dense(8, activation="relu"), package.layers.Dropout(0.2)]
    model = package.Sequential([*middle, package.layers.Dense(1, activation="sigmoid")])
    model.compile("adam", "binary_crossentropy")
    return model


first = build(keras)
stop = keras.callbacks.EarlyStopping(patience=1, min_delta=9, restore_best_weights=True)
log = keras.callbacks.CSVLogger("first.csv")
history = first.fit(
    table, y, epochs=9, validation_split=0.2, class_weight={1: 2.0}, callbacks=[stop, log], verbose=0
)
second = build(tf.keras)
try:
    later = second.fit(
        x, first.predict(x, verbose=0), 16, 4, 0, [dies_once(Path(os.environ["MACML_HOME"], "died"))]
    )
except Exception:
    sys.exit("this is never reached")
weights = b"".join(weight.tobytes() for model in (first, second) for weight in model.get_weights())
facts = {
    "weights": hashlib.sha256(weights).hexdigest(),
    "histories": [history.history, later.history, later.epoch, stop.stopped_epoch],
    "random": [random.random(), np.random.random()],
    "logged": Path("first.csv").read_text(),
    "context": [__name__, sys.argv[0], heard, sys.stdin.read()],
}
print(json.dumps(facts))
sys.exit(7 if "--exit" in sys.argv else None)
