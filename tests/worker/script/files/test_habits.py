"""Scripts made of common habits meet a crash or wrong numbers, and must end as under `python`."""

import io
import json
import random
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from harness import contents, environment, macml_run
from macml.runner import machine

pytestmark = pytest.mark.tensorflow

START = """
import json, os
import keras, numpy as np, pandas as pd, tensorflow as tf
x = np.random.default_rng(0).normal(size=(96, 4)).astype("float32"); y = np.abs(x).sum(1, keepdims=True)
def loss(true, answer):
    return tf.reduce_mean(tf.square(true - answer))
def build():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.03), loss, jit_compile=False)
    return model
def fit(model, *callbacks):
    return model.fit(x, y, epochs=2, verbose=0, callbacks=list(callbacks)).history["loss"]
best = lambda name, **options: keras.callbacks.ModelCheckpoint(name, "loss", save_best_only=True, **options)
said = []
"""
HABITS = {
    "load if it exists": """
model = build()
if os.path.exists("last.weights.h5"): model.load_weights("last.weights.h5")
said.append(fit(model)); model.save_weights("last.weights.h5")""",
    "skip what is done": """
for name in ("done.json", "todo.json"):
    if not os.path.exists(name): json.dump(fit(build()), open(name, "w"))
    said.append(json.load(open(name)))""",
    "append to a log": """
said.append(fit(build(), keras.callbacks.CSVLogger("log.csv", append=True)))
print(len(said), file=open("notes.txt", "a"))""",
    "make a folder": """
os.makedirs("results/first"); np.save("results/first/losses.npy", fit(build()))""",
    "save the best": """
named = "best-{epoch}-{loss:.1f}"
fit(build(), best(named + ".keras"), best(named + ".h5"), best(named + ".weights.h5", save_weights_only=True))""",
    "write Parquet": """
table = pd.concat([pd.read_parquet("table.parquet"), pd.DataFrame({"loss": fit(build())})])
table.to_parquet("table.parquet"); said.append(len(table))
import pyarrow as pa, pyarrow.parquet as pq
assert not os.path.exists("direct.parquet"); pq.write_table(pa.table({"loss": table["loss"]}), "direct.parquet")""",
    "keep checkpoints": """
count = tf.Variable(0); manager = tf.train.CheckpointManager(tf.train.Checkpoint(count=count), "kept", 1)
manager.restore_or_initialize(); count.assign_add(1); manager.save(); said.append(int(count))
with tf.summary.create_file_writer("board").as_default(): tf.summary.scalar("count", 1.0, 0)
tf.io.write_file(f"text/{len(tf.io.gfile.glob('text/*'))}.txt", "written")""",
    "back up and restore": """
said.append(fit(build(), keras.callbacks.BackupAndRestore("backup")))""",
}
CRASH = 'if os.path.exists("run") and not os.path.exists("run/logs/attempt-2.log"): os.abort()'
END = "\nsaid.append(fit(build())); print(json.dumps(said))\n"


def project(cwd, script):
    import pandas as pd

    cwd.mkdir(exist_ok=True)
    (cwd / "done.json").write_text("[1.0]")
    (cwd / "notes.txt").write_text("from last week\n")
    pd.DataFrame({"loss": [9.0]}).to_parquet(cwd / "table.parquet")
    (cwd / "s.py").write_text(script)
    return cwd


def numbers_in(name, content):
    """Files of these kinds hold times, or numbers that a GPU rounds otherwise."""
    import h5py
    import pandas as pd

    if name.endswith(".keras"):
        return numbers_in(".h5", zipfile.ZipFile(io.BytesIO(content)).read("model.weights.h5"))
    if name.endswith(".h5"):
        found = []
        with h5py.File(io.BytesIO(content)) as file:
            file.visititems(lambda _, item: found.extend(np.ravel(item)) if hasattr(item, "shape") else None)
        return found
    if name.endswith(".parquet"):
        return pd.read_parquet(io.BytesIO(content))["loss"].tolist()
    if name.endswith(".npy"):
        return np.load(io.BytesIO(content)).tolist()
    is_text = name.endswith((".json", ".csv", ".txt"))
    return [float(number) for number in re.findall(rb"\d+\.?\d*", content)] if is_text else []


def seen(cwd, printed):
    files = [
        (re.sub(r"tfevents.*", "", name), numbers_in(name, held))
        for name, held in sorted(contents(cwd).items())
    ]
    return [name for name, _ in files], [
        *np.hstack(json.loads(printed)),
        *(n for _, held in files for n in held),
    ]


@pytest.mark.parametrize(
    ("seed", "trouble"),
    [
        (0, "crash"),
        pytest.param(1, "wrong numbers", marks=pytest.mark.full),
    ],
)
def test_the_output_and_the_whole_folder_are_those_of_python(tmp_path, seed, trouble):
    habits = random.Random(seed).sample(list(HABITS.values()), len(HABITS))
    script = START + "".join(habits) + "\n" + CRASH * (trouble == "crash") + END
    same_maths = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_NUM_INTRAOP_THREADS": str(machine.compute_threads())}
    plain, ours = project(tmp_path / "python", script), project(tmp_path / "ours", script)
    options = {"cwd": plain, "env": environment(plain) | same_maths, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "s.py"], **options)
    assert done.returncode == 0, done.stderr

    faults = {"wrong_relu": {"step": 32, "times": 1}} if trouble == "wrong numbers" else None
    run, printed = macml_run(
        ours, "s.py", settings=("mlflow.enabled=false", "fallback.race=false"), faults=faults
    )
    expected = {"crash": "native_crash", "wrong numbers": "wrong_result"}[trouble]
    assert (run.exit_status, run.faults[0], run.summary["verified"]) == (0, expected, True), run.screen
    assert "Not put back" not in run.screen and any((run.folder / "set_aside").iterdir())
    (names, numbers), (right_names, right) = seen(ours, printed), seen(plain, done.stdout)
    assert names == right_names
    assert numbers == (pytest.approx(right, rel=1e-3, abs=1e-5) if faults else right)
