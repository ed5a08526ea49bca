"""A callback that prints the seconds of a step in the last epoch, and what any test device did in it, as JSON."""

import json
import os
import time
from collections import Counter
from pathlib import Path

import keras

from device import kernel_calls


class Counting(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.before, self.after = self.counts(), None

    def on_test_begin(self, logs=None):
        self.after = self.after or self.counts()

    def on_epoch_end(self, epoch, logs=None):
        self.on_test_begin()

    def on_train_end(self, logs=None):
        each = {name: count / self.params["steps"] for name, count in (self.after - self.before).items()}
        print(json.dumps({"launches": 0, "copies": 0, "waits": 0, **each}), flush=True)

    def counts(self):
        state = os.environ.get("TEST_DEVICE_STATE")
        return Counter(kernel_calls(Path(state)) if state else {}, seconds=time.monotonic())
