"""Refused resumes, a full disk and a Predictor's bad input, with real workers."""

import threading

import numpy as np
import pytest

import macml.runner
from harness import finish, resume, start, train

pytestmark = pytest.mark.tensorflow

MODEL = """
import keras

def build(input_shape, num_outputs):
    layers = [keras.layers.Dense(4, "relu"), keras.layers.Lambda(lambda x: x * 2), keras.layers.Dense(num_outputs)]
    return keras.Sequential([keras.Input(input_shape), *layers])
"""
FILLS_THE_DISK = """
import resource, keras

class Fill(keras.callbacks.Callback):
    def {}(self, logs=None):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
"""
JOB = ["data=arrays", "data.path=data.npz", "train.epochs=1"]


def write_data(cwd, shift=0):
    x = np.random.default_rng(0).normal(size=(100, 4)).astype("float32")
    np.savez(cwd / "data.npz", x=x + shift, y=(x[:, 0] > 0).astype("int32"))


def stored(cwd):
    paths = [*(cwd / "run").rglob("*"), *cwd.glob("mlflow.db"), *cwd.glob("mlruns/**/*")]
    return {path: path.read_bytes() for path in paths if path.is_file()}


@pytest.mark.full
def test_an_edited_model_is_refused_unless_the_user_insists(tmp_path):
    write_data(tmp_path)
    (source := tmp_path / "mine.py").write_text(MODEL)
    assert train(tmp_path, *JOB, "model=custom", "model._target_=mine.build").exit_status == 0

    before = stored(tmp_path)
    source.write_text(MODEL.replace("relu", "sigmoid"))
    refused = resume(tmp_path, "train.epochs=2")
    assert refused.exit_status == 2
    assert "differ in a Dense" in refused.screen
    assert "Resuming" not in refused.screen
    assert stored(tmp_path) == before

    source.write_text("# A fix that moves every line.\nprint('fixed')\n" + MODEL)
    fixed = resume(tmp_path, "train.epochs=2", "mlflow.enabled=false")
    assert (fixed.exit_status, fixed.attempts[-1]["first_step"] > 0) == (0, True), fixed.screen

    source.write_text(MODEL.replace("x * 2", "x * 3"))
    insisted = resume(tmp_path, "train.epochs=3", "checkpoint.allow_changed_model=true")
    assert (insisted.exit_status, "differ in a Lambda" in insisted.screen) == (0, True), insisted.screen


@pytest.mark.full
def test_a_sweep_goes_on_only_with_the_same_data(tmp_path):
    write_data(tmp_path)
    arguments = ["-m", *JOB, "hydra.sweep.dir=run", "mlflow.enabled=false", "optimizer.learning_rate=0.1"]
    assert finish(start(tmp_path, *arguments), tmp_path).exit_status == 0

    before = stored(tmp_path)
    write_data(tmp_path, shift=1)
    refused = resume(tmp_path, "optimizer.learning_rate=0.1,0.2")
    assert (refused.exit_status, "has changed since trial 0" in refused.screen) == (2, True), refused.screen
    assert stored(tmp_path) == before

    write_data(tmp_path)
    grown = resume(tmp_path, "optimizer.learning_rate=0.1,0.2")
    assert (grown.exit_status, (grown.folder / "1" / "model.keras").exists()) == (0, True), grown.screen


@pytest.mark.full
@pytest.mark.parametrize(("moment", "has_checkpoint"), [("on_train_begin", False), ("on_train_end", True)])
def test_a_disk_that_fills_before_a_checkpoint_or_the_export(tmp_path, moment, has_checkpoint):
    write_data(tmp_path)
    (tmp_path / "mine.py").write_text(FILLS_THE_DISK.format(moment))
    run = train(tmp_path, *JOB, "mlflow.enabled=false", "+callbacks.fill._target_=mine.Fill")
    assert run.exit_status == 1, run.screen
    assert run.summary["cause"].startswith("Cannot write to the run folder: File too large."), run.screen
    assert (
        ("is whole" in run.summary["cause"]) == bool(list(run.folder.glob("checkpoints/*"))) == has_checkpoint
    )
    assert not list(run.folder.glob("*model.keras"))


def test_a_bad_input_is_the_error_of_that_call_alone(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.arange(400).reshape(100, 4) % 9, y=np.arange(100) % 2)
    layers = "keras.layers.Embedding(9, 2), keras.layers.Flatten()"
    (tmp_path / "mine.py").write_text(
        MODEL.replace("keras.layers.Lambda(lambda x: x * 2), ", "").replace(
            'keras.layers.Dense(4, "relu")', layers
        )
    )
    run = train(tmp_path, *JOB, "mlflow.enabled=false", "model=custom", "model._target_=mine.build")
    assert run.exit_status == 0, run.screen
    with macml.runner.Predictor(run.folder) as predictor:
        right = predictor([[1, 2, 3, 4]])
        for bad in ([[1, 2, 3, 4], [1]], threading.Lock(), [[1, 2, 3, 99]]):
            with pytest.raises(macml.runner.BadInput):
                predictor(bad)
            np.testing.assert_array_equal(predictor([[1, 2, 3, 4]]), right)
