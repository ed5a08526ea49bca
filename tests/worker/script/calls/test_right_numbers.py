"""Scripts on a GPU that computes wrong numbers in silence. Each prints what it does on a healthy machine."""

import re
import subprocess
import sys
from pathlib import Path

import filelock
import pytest

from harness import macml_run

pytestmark = pytest.mark.tensorflow
full = pytest.mark.full

HERE = Path(__file__).parent
METAL, RELU = {"metal": True}, {"metal": True, "wrong_relu": True}
GENERATIVE = ("vae", "gan", "diffusion", "tape_loop")


def numbers(text):
    return [float(number) for number in re.findall(r"\d+\.\d+(?:e-\d+)?", text)]


@pytest.mark.parametrize(
    ("script", "faults", "right"),
    [
        pytest.param("tape_loop_wrong", RELU, [0.03, 0.03]),
        pytest.param("own_step_wrong", RELU, [0.075], marks=full),
        pytest.param("wrong_weights_replayed", RELU, [0.075, 0.992], marks=full),
        pytest.param("tape_then_predict", METAL | {"wrong_gradient": {"amount": -2}}, [0.97], marks=full),
        pytest.param("grid_n_jobs_wrong", RELU, [0.98, 0.99], marks=full),
        pytest.param("mask_ignored", METAL, [0.0], marks=full),
    ],
)
def test_a_case_prints_the_cpus_numbers(tmp_path, script, faults, right):
    run, printed = macml_run(tmp_path, HERE / "cases" / f"{script}.py", faults=faults)
    assert run.exit_status == 0, run.screen
    assert numbers(printed.splitlines()[-1]) == pytest.approx(right, abs=0.006), run.screen
    assert run.summary["verified"] == (script != "grid_n_jobs_wrong")
    if script == "tape_loop_wrong":  # One pin serves both models, and both loops' steps are counted.
        assert (run.faults, run.final_plan[0], run.summary["steps"]) == (["wrong_result"], "gpu", 200)


@pytest.fixture
def healthy_errors(tmp_path_factory):
    file = tmp_path_factory.getbasetemp() / "healthy-generative"
    with filelock.FileLock(f"{file}.lock"):
        if not file.exists():
            file.write_bytes(subprocess.check_output([sys.executable, HERE / "generative.py", *GENERATIVE]))
    return dict(zip(GENERATIVE, numbers(file.read_text()), strict=True))


@full
@pytest.mark.parametrize("fault", ["wrong_relu", "wrong_gradient"])
@pytest.mark.parametrize(
    "name", [pytest.param("gan", marks=pytest.mark.legacy), "vae", "diffusion", "tape_loop"]
)
def test_a_step_of_any_shape_is_cured_on_the_gpu(tmp_path, healthy_errors, name, fault):
    run, printed = macml_run(tmp_path, HERE / "generative.py", name, faults=METAL | {fault: True})
    assert (run.faults, run.final_plan[0], run.summary["verified"]) == (["wrong_result"], "gpu", True), (
        run.screen
    )
    assert numbers(printed) == pytest.approx([healthy_errors[name]], rel=1e-4)


@full
def test_a_kernel_that_is_wrong_only_on_later_batches_is_caught(tmp_path):
    script = tmp_path / "masked.py"
    text = (HERE / "cases" / "mask_ignored.py").read_text()
    script.write_text(text.replace("tf.raw_ops.CudnnRNNV3 = ignores_lengths", ""))
    settings = ["mlflow.enabled=false", "fallback.start_with=[]"]
    run, printed = macml_run(tmp_path, script, settings=settings, faults=METAL | {"ignore_masks": True})
    assert (numbers(printed)[-1], run.final_plan) == (0.0, ("gpu", ["cudnn_off"])), run.screen
    assert set(run.faults) == {"wrong_result"} and run.attempts[0]["last_step"] > 0


UNCHECKED = """
import threading, keras, numpy as np, tensorflow as tf
x = np.ones((8, 2), "float32")
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]); model.compile("sgd", "mse")
@tf.function
def drawing(batches):
    return model(next(batches))
drawing(iter(tf.data.Dataset.from_tensors(x)))
thread = threading.Thread(target=lambda: model.fit(x, x[:, :1], verbose=0)); thread.start(); thread.join()
model.fit(x, x[:, :1], verbose=0)
print(tf.config.list_physical_devices("GPU")[0].device_type)
"""


def test_what_cannot_be_checked_is_said_when_it_starts_and_at_the_end(tmp_path):
    (tmp_path / "s.py").write_text(UNCHECKED)
    run, _ = macml_run(tmp_path, "s.py", settings=["fallback.strict=false"], faults=METAL)
    assert (run.exit_status, run.faults, run.summary["verified"]) == (0, [], False), run.screen
    assert [run.screen.count(words) for words in ("reads its data", "another thread")] == [2, 2]
    assert "another thread" in (run.folder / "report.html").read_text()
    (logged,) = run.mlflow_runs()
    assert (logged.data.tags["verified"], "loss" in logged.data.metrics) == ("false", True)


@full
def test_by_default_it_moves_to_the_cpu_where_the_script_still_finds_a_gpu_listed(tmp_path):
    (tmp_path / "s.py").write_text(UNCHECKED)
    run, printed = macml_run(tmp_path, "s.py", faults=METAL)
    assert all(words in run.screen for words in ("reads its data", "much slower", "fallback.strict=false"))
    assert (run.faults, run.final_plan[0], run.summary["verified"], printed) == (
        ["unchecked"],
        "cpu",
        True,
        "GPU\n",
    )


@full
def test_evaluating_in_parts_does_not_make_a_later_fit_train_in_parts(tmp_path):
    (tmp_path / "s.py").write_text(
        "import keras, numpy as np\n"
        "keras.utils.set_random_seed(0); x = np.random.normal(size=(16, 2))\n"
        "model = keras.Sequential([keras.Input((2,)), keras.layers.BatchNormalization()]); model.compile('sgd', 'mse')\n"
        "model.evaluate(x, x, verbose=0); print(model.fit(x, x, verbose=0).history['loss'][0])\n"
    )
    run, printed = macml_run(
        tmp_path, "s.py", settings=["mlflow.enabled=false", "fallback.start_with=[micro_batch:4]"]
    )
    assert "micro_batch is not applied" in run.screen
    right = subprocess.check_output([sys.executable, "s.py"], cwd=tmp_path, text=True)
    assert numbers(printed) == pytest.approx(numbers(right), rel=1e-5)
