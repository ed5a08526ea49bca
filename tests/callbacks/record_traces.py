"""Records the step times and memory of healthy runs, for test_traces.py to replay through the detectors.

.venv/bin/python tests/callbacks/record_traces.py --runs 25
.venv/bin/python tests/callbacks/record_traces.py --runs 25 --first-seed 25 --busy
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import keras
from sklearn.datasets import load_digits

from macml.callbacks.footprint import footprint_mb
from macml.callbacks.machine_load import MachineLoad
from macml.runner.models import cnn, mlp, recurrent

TRACES = Path(__file__).parent / "traces"
MODELS = {"mlp": (mlp.build, (64,)), "cnn": (cnn.build, (8, 8, 1)), "lstm": (recurrent.build, (8, 8))}


class TraceRecorder(keras.callbacks.Callback):
    """Writes one column for each measure, with a whole number for each step."""

    def __init__(self, path):
        super().__init__()
        self.path, self.load = path, MachineLoad()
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


def record(seed, busy):
    name = list(MODELS)[seed % len(MODELS)]
    build, shape = MODELS[name]
    digits = load_digits()
    keras.utils.set_random_seed(seed)
    model = build(shape, 10)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=False)
    recorder = TraceRecorder(TRACES / f"{seed:02}-{name}{'-busy' if busy else ''}.json")
    loops = []

    def crowd(epoch, logs):
        # Part of the way in, since a machine that is busy from the start shows no change at all.
        if busy and epoch == 2:
            loops.extend(
                subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count())
            )

    callbacks = [recorder, keras.callbacks.LambdaCallback(on_epoch_begin=crowd)]
    x = digits.data.reshape(-1, *shape) / 16
    try:
        model.fit(x, digits.target, epochs=8, validation_split=0.2, verbose=0, callbacks=callbacks)
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument(
        "--busy", action="store_true", help="start a busy loop on every core in the third epoch"
    )
    arguments = parser.parse_args()
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.runs):
        record(seed, arguments.busy)
