"""What guarding Keras on PyTorch costs, on the MPS test device.

    .venv-torch/bin/python benchmarks/torch_cost.py time [EPOCHS]   # against `python` on the same device. Goal: 1.05x
    .venv-torch/bin/python benchmarks/torch_cost.py memory          # 10,000 steps at 300 shapes. Goal: it stays level

Choose EPOCHS so that `python` takes about 100 s. MLflow is on, as it is by default.
"""

import json
import subprocess
import sys
import time

from workbench import harness, scratch, verdict

TRAINS_A_CNN = """
import sys
import keras, numpy as np
from keras import layers

keras.utils.set_random_seed(0)
x = np.random.normal(size=(3200, 16, 16, 3)).astype("float32")
y = x[:, 0, 0].argmax(axis=1)
blocks = [[layers.Conv2D(width, 3), layers.BatchNormalization(), layers.ReLU()] for width in (16, 32)]
head = [layers.GlobalAveragePooling2D(), layers.Dropout(0.2), layers.Dense(3, "softmax")]
model = keras.Sequential([keras.Input((16, 16, 3)), *blocks[0], *blocks[1], *head])
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x, y, epochs=int(sys.argv[1]), validation_split=0.1, verbose=0)
print(model.evaluate(x, y, verbose=0), model.predict(x[:100], verbose=0).sum())
"""
MEETS_300_SHAPES = """
import json
import keras, numpy as np, psutil

def batches():
    random = np.random.default_rng(0)
    while True:
        for length in random.permutation(300):
            x = random.normal(size=(8, 1 + length, 4)).astype("float32")
            yield x, x.mean(axis=(1, 2))

megabytes = []
measure = keras.callbacks.LambdaCallback(
    on_epoch_end=lambda epoch, logs: megabytes.append(psutil.Process().memory_info().rss >> 20)
)
layers = [keras.layers.Dense(8, "relu"), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
model = keras.Sequential([keras.Input((None, 4)), *layers])
model.compile("sgd", "mse")
model.fit(batches(), steps_per_epoch=1000, epochs=10, shuffle=False, callbacks=[measure], verbose=0)
print(json.dumps(megabytes))
"""


def run_script(folder, code, *arguments, is_guarded):
    """Return the seconds that a script takes from start to exit, and the last line that it prints."""
    folder.mkdir()
    (folder / "script.py").write_text(code)
    guard = [harness.command("macml-run"), "--out", "run", "--set", "fallback.race=false"]
    env = harness.environment(folder, {"mps": {}}) | {"KERAS_BACKEND": "torch"}
    began = time.monotonic()
    line = [*(guard if is_guarded else [sys.executable]), "script.py", *arguments]
    done = subprocess.run(line, cwd=folder, env=env, capture_output=True, text=True, check=True)
    seconds = time.monotonic() - began
    if is_guarded:
        run = harness.Run(folder, folder / "run")
        assert (run.summary["verified"], run.final_plan, run.faults) == (True, ("gpu", []), []), done.stderr
    return seconds, done.stdout.splitlines()[-1]


with scratch() as folder:
    if sys.argv[1] == "memory":
        megabytes = json.loads(run_script(folder / "ours", MEETS_300_SHAPES, is_guarded=True)[1])
        print(f"The worker's memory after each 1,000 steps, in MB: {megabytes}")
        verdict(max(megabytes) <= 1.05 * megabytes[0])
    epochs = sys.argv[2] if sys.argv[2:] else "50"
    plain, plain_line = run_script(folder / "python", TRAINS_A_CNN, epochs, is_guarded=False)
    ours, our_line = run_script(folder / "ours", TRAINS_A_CNN, epochs, is_guarded=True)
    print(f"python: {plain:.1f} s, {plain_line}\nmacml-run: {ours:.1f} s ({ours / plain:.3f}x), {our_line}")
    verdict(ours <= 1.05 * plain)
