"""Masks on a device with Metal's known faults: no attempt fails, and the numbers are the CPU's."""

import html
import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest
from models.shipped import text

from harness import environment, train
from macml.runner.policy.plan import RESTARTS
from macml.runner.policy.remedies import REMEDIES
from macml.runner.tracking.loading_code import SNIPPETS, loading_lines

METAL = {"metal": True, "bad_fusion": True, "ignore_masks": True}
SHORT = ["train.epochs=1", "mlflow.enabled=false"]
PREDICT = (
    "\nprint(*model.predict(tf.constant([[2, 3] + [0] * (model.input_shape[1] - 2)]), verbose=0).ravel())"
)


def predicted(cwd, lines, faults):
    line = [sys.executable, "-c", lines + PREDICT]
    done = subprocess.run(line, cwd=cwd, env=environment(cwd, faults), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return np.array(done.stdout.split(), float)


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("model", "remedy"),
    [
        pytest.param("lstm", "pack_masks", marks=[pytest.mark.legacy, pytest.mark.full]),
        ("transformer", "folding_off"),
    ],
)
def test_a_shipped_model_starts_with_the_remedy_that_it_needs(tmp_path, model, remedy):
    if model == "lstm" and metadata.version("keras") < "3":
        remedy = "cudnn_off"
    run = train(tmp_path, *text(tmp_path), f"model={model}", *SHORT, faults=METAL)
    assert (run.exit_status, run.faults, run.final_plan) == (
        0,
        [],
        ("gpu", ["fusion_off", "gpu_tuning", remedy]),
    ), run.screen
    assert f"Going on with {remedy}" in run.screen

    assert "with the code in the report" in run.screen
    section = (run.folder / "report.html").read_text().partition("Load the model outside macml")[2]
    lines = html.unescape(section.partition("<pre>")[2].partition("</pre>")[0])
    assert lines == loading_lines(run.final_plan[1], "model.keras")
    lines = lines.replace("'model.keras'", "'run/model.keras'") + "\n"
    if model == "lstm":
        plain = "import keras, tensorflow as tf\nmodel = keras.models.load_model('run/model.keras')"
        on_cpu = predicted(tmp_path, plain, None)
        assert predicted(tmp_path, lines, METAL) == pytest.approx(on_cpu, rel=1e-4)
        assert predicted(tmp_path, plain, METAL) != pytest.approx(on_cpu, rel=1e-4)


def test_every_remedy_that_stays_in_a_plan_has_its_lines():
    assert set(SNIPPETS) == set(REMEDIES) - set(RESTARTS)


@pytest.mark.tensorflow
@pytest.mark.full
def test_the_lines_of_all_the_gpus_remedies_work_together(tmp_path):
    train(tmp_path, *text(tmp_path), "model=transformer", *SHORT)
    remedies = [name for name in SNIPPETS if "cpu" not in name and name != "mlx"]
    with_xla = "\ntf.function(tf.nn.relu, jit_compile=True)(tf.ones(2))"
    on_gpu = predicted(tmp_path, loading_lines(remedies, "run/model.keras") + with_xla, METAL)
    on_cpu = predicted(tmp_path, loading_lines(["pin_to_cpu:a"], "run/model.keras"), METAL)
    assert on_gpu == pytest.approx(on_cpu, rel=1e-3)
