"""A record is replayed only if the script still computes what it did. `python` has the right numbers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import environment, macml_run
from macml.runner import machine

pytestmark = pytest.mark.tensorflow
full = pytest.mark.full

QUANTILE = """
import keras, numpy as np, tensorflow as tf
def pinball(y, p):
    q = 0.1
    return tf.maximum(q * (y - p), (q - 1) * (y - p))
keras.utils.set_random_seed(0)
x = np.random.randn(160, 8).astype("f") + 5
data = tf.data.Dataset.from_tensor_slices((x, x[:, :1])).batch(32).enumerate().map(lambda at, batch: batch)
norm, seen = keras.layers.BatchNormalization(momentum=0.9), []
model = keras.Sequential([keras.Input((8,)), norm, keras.layers.Dropout(0.2), keras.layers.Dense(1)])
rates = keras.optimizers.schedules.PiecewiseConstantDecay([10], [0.01, 0.02])
model.compile(keras.optimizers.Adam(rates), pinball, jit_compile=False)
watch = keras.callbacks.LambdaCallback(
    on_epoch_end=lambda _, logs: seen.append(float(norm.moving_mean.numpy()[0])),
    on_train_batch_end=lambda _, logs: seen.append(int(model.optimizer.iterations.numpy())),
)
model.fit(data, epochs=4, verbose=0, callbacks=[watch])
print(seen, model.predict(x[:1], verbose=0).item())
"""
TYPO = "plot()\n"


def under_python(cwd):
    same_maths = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_NUM_INTRAOP_THREADS": str(machine.compute_threads())}
    return subprocess.check_output(
        [sys.executable, "s.py"], cwd=cwd, env=environment(cwd) | same_maths, text=True
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param("", "", id="only the typo", marks=full),
        pytest.param("q = 0.1", "q = 0.9", id="the loss", marks=full),
    ],
)
def test_after_an_edit_the_numbers_are_those_of_the_edited_script(tmp_path, old, new):
    (tmp_path / "s.py").write_text(QUANTILE + TYPO)
    assert macml_run(tmp_path, "s.py")[0].exit_status == 1
    (tmp_path / "s.py").write_text(QUANTILE.replace(old, new))
    run, printed = macml_run(tmp_path, "s.py")
    assert (printed, run.summary["verified"]) == (under_python(tmp_path), True), run.screen
    assert sum(event["count"] for event in run.events("StepsEnded")) == (40 if old else 20), run.screen


# No log holds what is read from the cache folder with `os.stat`, so only the second tests can notice these changes.
UNSEEN = 'import os; UNSEEN = os.stat(os.environ["MACML_HOME"] + "/unseen").st_size\n'


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        pytest.param("q = 0.1", "q = 0.1 + 0.8 * UNSEEN", "its steps give other numbers", id="the loss"),
        pytest.param(
            "0.02]", "0.02 + UNSEEN / 100]", "its steps give other numbers", id="a later rate", marks=full
        ),
        pytest.param(
            "at, batch: batch",
            "at, b: (b[0] + tf.cast(at // 3 * UNSEEN, 'float32'), b[1])",
            "other batches",
            id="later batches",
            marks=full,
        ),
        pytest.param(
            "int(model.optimizer.iterations.numpy())",
            "float(norm.gamma.numpy()[0]) if UNSEEN else 0",
            "callbacks read",
            id="other reads",
            marks=full,
        ),
    ],
)
def test_a_change_that_no_log_sees_is_caught_by_the_second_tests(tmp_path, old, new, cause):
    unseen, script = Path(os.environ["MACML_HOME"], "unseen"), UNSEEN + QUANTILE.replace(old, new)
    unseen.touch()
    (tmp_path / "s.py").write_text(script + TYPO)
    assert macml_run(tmp_path, "s.py")[0].exit_status == 1
    unseen.write_text("1")
    (tmp_path / "s.py").write_text(script)
    run, printed = macml_run(tmp_path, "s.py")
    assert (printed, run.summary["verified"]) == (under_python(tmp_path), True), run.screen
    assert cause in " ".join(run.screen.split())


@full
def test_a_move_to_the_cpu_keeps_the_progress_of_a_model_that_draws(tmp_path):
    (tmp_path / "s.py").write_text(QUANTILE.replace("epochs=4", "epochs=8"))
    settings = ["mlflow.enabled=false", "checkpoint.every_seconds=0", "fallback.max_restarts=1"]
    # This GPU draws another series than the CPU, for its first weights too.
    faults = {"metal": True, "stuck_random": {"amount": 0}, "abort": {"step": 25}}
    run, _ = macml_run(tmp_path, "s.py", settings=settings, faults=faults)
    assert (run.final_plan[0], run.summary["verified"]) == ("cpu", True), run.screen
    assert run.attempts[1]["first_step"] >= 20, run.screen


LOOP = """
import macml.runner, numpy as np, tensorflow as tf
weight = tf.Variable(1.0)
for _, x in macml.runner.steps(list(np.arange(1, 9, dtype="f")), weight):
    weight.assign(0.5 * weight + x)
print(float(weight))
"""


@full
def test_a_hand_written_loop_that_is_edited_begins_again(tmp_path):
    (tmp_path / "s.py").write_text(LOOP + TYPO)
    assert macml_run(tmp_path, "s.py")[0].exit_status == 1
    (tmp_path / "s.py").write_text(LOOP.replace("0.5", "0.9"))
    run, printed = macml_run(tmp_path, "s.py")
    assert (printed, "trains from the start" in run.screen) == (under_python(tmp_path), True), run.screen
