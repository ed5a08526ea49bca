"""What else works under PyTorch: staying off the GPU, `steps`, `fit`, sweeps, the logged model and the doctor."""

import json
import subprocess
import sys

import pytest
from pytorch.runs import QUIET, SCRIPT, guarded, last_line, on_the_cpu

from device import mps
from harness import Run, command, environment, macml_run, results, train

START = """
import json, os, sys
import keras, numpy as np, torch

keras.utils.set_random_seed(0)
x = np.random.normal(size=(64, 4)).astype("float32")
y = x.sum(axis=1, keepdims=True)

class Scale(keras.layers.Layer):
    def call(self, x):
        return x * 0.5

def build():
    hidden = [keras.layers.Dense(8, "relu"), keras.layers.Dropout(0.2), Scale()]
    model = keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.01), "mse")
    return model

def crash():
    os.environ.update(TEST_MPS_FAULTS="1", TEST_MPS_ABORT="once")
"""


def write(tmp_path, code):
    (tmp_path / "script.py").write_text(START + code)
    return tmp_path / "script.py"


def python(cwd, *line, faults=None):
    env = environment(cwd, {"mps": faults or {}}) | {"KERAS_BACKEND": "torch"}
    return subprocess.run(line, cwd=cwd, env=env, capture_output=True, text=True)


def test_on_the_cpu_nothing_that_asks_for_mps_reaches_it(tmp_path):
    code = """
import subprocess
with keras.device("mps"):
    model = build()
    model.fit(x, y, verbose=0)
generator = torch.Generator(device="mps")
tensors = [torch.ones(2).to("mps"), torch.rand(2, device="mps", generator=generator), torch.tensor([1.0], device="mps")]
tensors += [torch.nn.Linear(2, 2).to("mps").weight, model(x), torch.arange(3, device="mps")]
torch.save(torch.ones(2), "ones.pt")
tensors.append(torch.load("ones.pt", map_location="mps"))
subprocess.run([sys.executable, "-c", "import torch; torch.ones(2).to('mps').exp()"], check=True)
print(json.dumps([tensor.device.type for tensor in tensors] + [isinstance(generator, torch.Generator)]))
"""
    run, found = guarded(tmp_path, write(tmp_path, code), settings=["device=cpu"])
    assert (found, run.summary["verified"]) == (["cpu"] * 7 + [True], True)
    assert mps.counts(tmp_path / "device-state") == {"allocations": 0, "launches": 0}


@pytest.mark.full
def test_a_script_that_needs_float64_finishes_on_the_cpu(tmp_path):
    code = "print(json.dumps(build()(x).double().sum().item()))"
    run, found = guarded(tmp_path, write(tmp_path, code))
    assert (found, run.faults, run.final_plan[0]) == (
        on_the_cpu(tmp_path / "script.py"),
        ["missing_kernel"],
        "cpu",
    )


@pytest.mark.full
def test_a_loop_over_steps_goes_on_after_a_crash_with_the_moments_of_pytorchs_optimizer(tmp_path):
    code = """
import macml.runner
model = build()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for step, rows in macml.runner.steps(np.arange(64).reshape(16, 4), model, optimizer):
    if step == 10:
        crash()
    optimizer.zero_grad()
    answers = model(x[rows], training=True)
    (answers - torch.tensor(y[rows], device=answers.device)).square().mean().backward()
    optimizer.step()
print(json.dumps(model.get_weights()[0].tolist()))
"""
    run, weights = guarded(tmp_path, write(tmp_path, code), settings=["checkpoint.every_seconds=0.001"])
    assert sum(weights, []) == pytest.approx(sum(on_the_cpu(tmp_path / "script.py"), []), abs=1e-6)  # noqa: RUF017
    assert (run.faults, run.summary["verified"]) == (["native_crash"], True)
    assert run.events("FitStarted")[-1]["first_step"] > 1


@pytest.mark.full
def test_a_replay_shows_a_callback_the_weights_that_it_read_through_a_held_tensor(tmp_path):
    code = """
model = build()
kernel = model.weights[0].value
norms = []

def look(epoch, logs):
    norms.append(kernel.norm().item())
    if epoch == 2:
        crash()

stopping = keras.callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True)
model.fit(x, y, epochs=5, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=look), stopping])
print(json.dumps(norms))
"""
    run, norms = guarded(tmp_path, write(tmp_path, code), settings=["checkpoint.every_seconds=0.001"])
    assert norms == pytest.approx(on_the_cpu(tmp_path / "script.py"), rel=1e-6)
    assert (run.faults, "continuing from step" in run.screen) == (["native_crash"], True), run.screen


@pytest.mark.full
def test_a_replay_shows_the_right_weights_to_a_callback_that_keras_may_run_on_another_thread(tmp_path):
    code = """
class Norms(keras.callbacks.Callback):
    async_safe = sys.argv[1] == "async"
    seen = []

    def on_train_batch_end(self, batch, logs):
        self.seen.append(self.model.weights[0].value.norm().item())
        if len(self.seen) == 7:
            crash()

build().fit(x, y, epochs=5, verbose=0, callbacks=[Norms()])
print(json.dumps(Norms.seen))
"""
    run, norms = guarded(
        tmp_path, write(tmp_path, code), "async", settings=["checkpoint.every_seconds=0.001"]
    )
    assert norms == pytest.approx(on_the_cpu(tmp_path / "script.py", "in turn"), rel=1e-6)
    assert (run.faults, run.final_plan[0]) == (["native_crash"], "gpu"), run.screen
    assert "continuing from step" in run.screen


@pytest.mark.full
def test_the_logged_model_carries_its_layer_and_answers_without_tensorflow(tmp_path):
    code = """
model = build()
model.fit(x, y, verbose=0)
print(json.dumps(model.predict(np.ones((3, 4)), verbose=0).ravel().tolist()))
"""
    run, trained = guarded(tmp_path, write(tmp_path, code), settings=["mlflow.enabled=true"])
    load = f"""
import json, mlflow, numpy as np
mlflow.set_tracking_uri("sqlite:///mlflow.db")
model = mlflow.pyfunc.load_model("runs:/{run.summary["mlflow_run_id"]}/model")
print(json.dumps(model.predict(np.ones((3, 4), "float32")).ravel().tolist()))
"""
    done = subprocess.run([sys.executable, "-c", load], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, run.screen + done.stderr
    assert last_line(done.stdout) == pytest.approx(trained, rel=1e-5)
    assert (run.folder / "report.html").exists()


@pytest.mark.full
@pytest.mark.parametrize("call", ["model = build(); history = FIT(model, ", "model, history = FIT(build, "])
def test_fit_trains_in_a_worker_and_hands_the_model_back(tmp_path, call):
    settings = [*QUIET, *["seed=0"] * ("(build" in call)]
    show = "print(json.dumps([*history.history['loss'], float(model.predict(x, verbose=0).sum())]))"
    guarded_call = (
        call.replace("FIT", "macml.runner.fit") + f"x, y, epochs=2, out='run', overrides={settings})"
    )
    script = write(tmp_path, f"import macml.runner\n{guarded_call}\n{show}")
    done = python(tmp_path, sys.executable, script, faults={"short_batch": "always", "depthwise": "always"})
    assert done.returncode == 0, done.stdout + done.stderr
    seed = "keras.utils.set_random_seed(0)\n" * ("(build" in call)
    plain = write(tmp_path, f"{seed}model = build()\nhistory = model.fit(x, y, epochs=2, verbose=0)\n{show}")
    assert last_line(done.stdout) == pytest.approx(on_the_cpu(plain), rel=1e-5)
    run = Run(tmp_path, tmp_path / "run")
    assert (run.summary["verified"], run.final_plan[0]) == (True, "gpu")


@pytest.mark.full
def test_a_notebook_is_swept(tmp_path):
    code = START + "build().fit(x, y, epochs=2, verbose=0)"
    cell = {
        "cell_type": "code",
        "source": code,
        "metadata": {},
        "outputs": [],
        "execution_count": None,
        "id": "a",
    }
    notebook = {"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}
    (tmp_path / "book.ipynb").write_text(json.dumps(notebook))
    line = "--sweep", "learning_rate=0.0001,0.05", "book.ipynb"
    run, _ = macml_run(tmp_path, *line, settings=QUIET, faults={"mps": {}}, KERAS_BACKEND="torch")
    assert run.exit_status == 0, run.screen
    assert [float(row["learning_rate"]) for row in results(run.folder)] == [0.05, 0.0001]


@pytest.mark.full
def test_the_doctor_names_the_wrong_op_and_the_missing_one(tmp_path):
    done = python(
        tmp_path, command("macml-doctor"), "--json", faults={"depthwise": "always", "missing": "always"}
    )
    found = json.loads(done.stdout)
    by_result = {
        one["probe"]: (one["result"], one["detail"]) for one in found["probes"] if one["result"] != "ok"
    }
    assert (done.returncode, found["problems"], len(by_result)) == (1, [], 3), by_result
    assert by_result["MPS: LSTM"] == ("gap", "the GPU has no kernel for aten.linalg_qr.default")
    result, detail = by_result["MPS: depthwise convolution and BatchNorm"]
    assert (result, "aten.convolution.default" in detail) == ("fault", True)


def test_what_needs_tensorflow_says_how_to_get_it(tmp_path):
    (tmp_path / "script.py").write_text("import tensorflow")
    for run in (train(tmp_path / "config", *QUIET), macml_run(tmp_path, "script.py")[0]):
        assert (run.exit_status != 0, "Python 3.10 to 3.12" in run.screen) == (True, True), run.screen


@pytest.mark.full
def test_on_the_cpu_a_script_ends_on_pythons_bits(tmp_path):
    run, printed = macml_run(tmp_path, SCRIPT, "cnn")
    assert (last_line(printed), run.final_plan[0]) == (on_the_cpu(SCRIPT, "cnn"), "cpu")
