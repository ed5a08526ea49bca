"""Real training across a restart or a rerun, where the words on the screen or a stop matter."""

import json
import subprocess
import sys

import numpy as np
import pytest

from harness import command, contents, environment, macml_run, resume

pytestmark = pytest.mark.tensorflow
full = pytest.mark.full

READS_BY_PATH = """
import glob, os, keras, numpy as np, tensorflow as tf
keras.utils.set_random_seed(0)
def read(path):
    row = tf.reshape(tf.io.decode_raw(tf.io.read_file(path), tf.float32), [3]); return row[:2], row[2]
data = tf.data.Dataset.from_tensor_slices(sorted(glob.glob("data/*"))).map(read).batch(4)
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]); model.compile("sgd", "mse", jit_compile=False)
print("started", file=open("log.txt", "a"), flush=True)
def on_epoch_end(epoch, logs):
    if epoch == 2 and not os.path.exists("run/logs/attempt-2.log"): END
model.fit(data, epochs=5, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=on_epoch_end)])
"""
SETTINGS = ("mlflow.enabled=false", "checkpoint.every_seconds=0")


def project(cwd, script):
    (cwd / "data").mkdir()
    for number in range(8):
        np.full(3, number / 8, "float32").tofile(cwd / f"data/{number}.bin")
    (cwd / "s.py").write_text(script)
    return cwd


def make_long(run):
    """As if its steps had taken an hour."""
    for path in (run.folder / "checkpoints").glob("*.npz"):
        with np.load(path) as stored:
            arrays = dict(stored)
        record = json.loads(arrays["record"].tobytes()) | {"seconds": 3600.0}
        np.savez(path, **arrays | {"record": np.frombuffer(json.dumps(record).encode(), np.uint8)})


@full
def test_a_long_finished_call_trains_again_once_a_file_of_its_pipeline_is_corrected(tmp_path):
    run, _ = macml_run(project(tmp_path, READS_BY_PATH.replace("END", "pass") + "open('labels.txt')"), "s.py")
    make_long(run)
    np.zeros(3, "float32").tofile(tmp_path / "data/7.bin")
    (tmp_path / "labels.txt").touch()
    run, _ = macml_run(tmp_path, "s.py")
    assert (run.summary["verified"], run.attempts[-1]["first_step"]) == (True, 0), run.screen
    assert "trains from the start, since data/7.bin has changed" in run.screen


def test_an_edit_stops_a_long_unfinished_run_which_resumes_once_it_is_undone(tmp_path):
    script = READS_BY_PATH.replace("END", "raise KeyboardInterrupt")
    run, _ = macml_run(project(tmp_path, script), "s.py", settings=SETTINGS)
    make_long(run)
    (tmp_path / "s.py").write_text(script.replace("epoch == 2", "epoch == 3"))
    before = contents(tmp_path)
    run, _ = macml_run(tmp_path, "s.py")
    assert (run.exit_status, contents(tmp_path)) == (2, before), run.screen
    assert "code that had run has changed in s.py" in run.screen and "allow_changed_model=true" in run.screen

    (tmp_path / "s.py").write_text((run.folder / "source/s.py").read_text())
    run = resume(tmp_path)
    assert (run.summary["verified"], run.attempts[-1]["first_step"]) == (True, 6), run.screen
    assert ((tmp_path / "log.txt").read_text(), "continuing from step 6" in run.screen) == ("started\n", True)


@full
def test_the_user_may_go_on_in_spite_of_an_edit(tmp_path):
    script = READS_BY_PATH.replace("END", "raise KeyboardInterrupt")
    make_long(macml_run(project(tmp_path, script), "s.py", settings=SETTINGS)[0])
    (tmp_path / "s.py").write_text(script.replace('"mse"', '"mae"'))
    run = resume(tmp_path, "checkpoint.allow_changed_model=true")
    assert (run.exit_status, run.summary["verified"], run.attempts[-1]["first_step"]) == (0, False, 6), (
        run.screen
    )


@full
def test_a_call_that_must_train_from_the_start_is_not_said_to_continue(tmp_path):
    script = READS_BY_PATH.replace("END", "os.abort()").replace("jit_compile=False", "run_eagerly=True")
    run, _ = macml_run(project(tmp_path, script), "s.py", settings=SETTINGS)
    assert (run.exit_status, "trains from the start" in run.screen, "from step" in run.screen) == (
        0,
        True,
        False,
    )


@full
def test_a_dataset_cache_that_a_crash_left_half_written_is_removed(tmp_path):
    script = """
import os, tensorflow as tf
for number in tf.data.Dataset.range(5).cache("set.cache").as_numpy_iterator():
    if number == 2 and not os.path.exists("run/logs/attempt-2.log"): os.abort()
"""
    run, _ = macml_run(project(tmp_path, script), "s.py")
    assert (run.exit_status, run.faults) == (0, ["native_crash"]), run.screen


PRINTING_LOOP = """
import os, macml.runner, numpy as np, tensorflow as tf
weight = tf.Variable(1.0)
for epoch in range(2):
    print("epoch", epoch)
    for turn, x in macml.runner.steps(list(np.arange(1, 7, dtype="f")), weight):
        if (epoch, turn) == (1, 4) and os.path.exists("run") and not os.path.exists("run/logs/attempt-2.log"): os.abort()
        print(turn, float(weight.assign(0.5 * weight + x)))
"""


@full
def test_a_redirected_output_holds_what_the_skipped_turns_of_a_loop_had_printed(tmp_path):
    (tmp_path / "s.py").write_text(PRINTING_LOOP)
    options = {"cwd": tmp_path, "env": environment(tmp_path), "text": True}
    right = subprocess.check_output([sys.executable, "s.py"], **options)
    with (tmp_path / "rows.txt").open("w") as rows:
        line = [command("macml-run"), "--out=run", *(f"--set={item}" for item in SETTINGS), "s.py"]
        done = subprocess.run(line, stdout=rows, stderr=subprocess.PIPE, **options)
    assert ((tmp_path / "rows.txt").read_text(), "continuing from step 4" in done.stderr) == (right, True)


@full
def test_more_epochs_are_refused_without_a_trace_until_the_data_is_as_it_was(tmp_path):
    run, _ = macml_run(project(tmp_path, READS_BY_PATH.replace("END", "pass")), "s.py")
    original = (tmp_path / "data/7.bin").read_bytes()
    np.zeros(3, "float32").tofile(tmp_path / "data/7.bin")
    before = contents(tmp_path), run.summary, (run.folder / "job.json").read_text()
    run = resume(tmp_path, "train.epochs=7")
    assert (run.exit_status, "since data/7.bin has changed" in run.screen) == (2, True), run.screen
    assert (contents(tmp_path), run.summary, (run.folder / "job.json").read_text()) == before
    (tmp_path / "data/7.bin").write_bytes(original)
    run = resume(tmp_path, "train.epochs=7")
    assert (run.attempts[-1]["first_step"], run.summary["steps"], run.summary["verified"]) == (
        10,
        14,
        True,
    ), run.screen
    assert "cannot go back" in resume(tmp_path, "train.epochs=6").screen
