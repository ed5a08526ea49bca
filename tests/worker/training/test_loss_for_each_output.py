"""The loss that is logged for each output, with a short last batch. Plain `fit` has the right numbers."""

import json
import subprocess
import sys

import pytest

from harness import environment, macml_run, train

pytestmark = pytest.mark.tensorflow
full = pytest.mark.full

PROJECT = """
import keras, numpy as np

def load():
    x = np.random.default_rng(0).normal(size=(40, 4)).astype("float32")
    y = x[:, :1] + 0.5
    y[-8:] = 10.5
    return {"train": (x, {"a": y, "b": 2 * y}), "validation": (x, {"a": y, "b": 2 * y})}

def build(input_shape=None, num_outputs=None):
    given = keras.Input((4,))
    return keras.Model(given, {name: keras.layers.Dense(1, kernel_initializer="ones", name=name)(given) for name in "ab"})

if __name__ == "__main__":
    import json, sys
    model = build()
    model.compile(keras.optimizers.SGD(0.0), {"a": "mse", "b": "mse"}, steps_per_execution=int(sys.argv[1]))
    history = model.fit(*load()["train"], validation_data=load()["validation"], shuffle=False, verbose=0).history
    print(json.dumps({name: history[name][0] for name in ("val_a_loss", "val_b_loss", "val_loss")}))
"""


def under_python(cwd, steps_per_execution):
    (cwd / "mine.py").write_text(PROJECT)
    line = [sys.executable, "mine.py", str(steps_per_execution)]
    return pytest.approx(json.loads(subprocess.check_output(line, cwd=cwd, env=environment(cwd))), rel=1e-5)


@pytest.mark.parametrize("faults", [None, pytest.param({"metal": True}, marks=full)])
def test_a_config_job_in_bursts(tmp_path, faults):
    right = under_python(tmp_path, 1)
    own = ["data=custom", "data._target_=mine.load", "model=custom", "model._target_=mine.build", "loss=mse"]
    settings = [
        "optimizer.learning_rate=0",
        "train.epochs=1",
        "train.scale_target=false",
        "mlflow.enabled=false",
    ]
    run = train(tmp_path, *own, *settings, faults=faults)
    assert {name: run.summary["metrics"].get(name) for name in right.expected} == right, run.screen


@full
def test_a_script_with_several_steps_in_a_call_on_the_gpu(tmp_path):
    right = under_python(tmp_path, 2)
    run, printed = macml_run(tmp_path, "mine.py", 2, faults={"metal": True})
    assert (json.loads(printed), run.final_plan[0]) == (right, "gpu")
