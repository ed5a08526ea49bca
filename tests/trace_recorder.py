"""Records a run's step times and memory, for tests/callbacks/detectors/test_traces.py to replay."""

import json
import os
import time
from pathlib import Path

import keras

from macml.callbacks.measuring.footprint import footprint_mb
from macml.callbacks.measuring.system import MachineLoad


class TraceRecorder(keras.callbacks.Callback):
    """Writes one column for each measure, with a whole number for each step."""

    def __init__(self, path):
        super().__init__()
        self.path, self.load = Path(path), MachineLoad()
        self.columns = {"microseconds": [], "megabytes": [], "others_percent": []}

    def on_train_batch_begin(self, batch, logs=None):
        self.started = time.monotonic()

    def on_train_batch_end(self, batch, logs=None):
        now = time.monotonic()
        row = (1e6 * (now - self.started), footprint_mb(os.getpid()), 100 * self.load.others(now))
        for column, value in zip(self.columns.values(), row, strict=True):
            column.append(round(value))

    def on_train_end(self, logs=None):
        trace = {"steps_per_epoch": self.params["steps"], **self.columns}
        self.path.parent.mkdir(exist_ok=True)
        self.path.write_text(json.dumps(trace, separators=(",", ":")) + "\n")
