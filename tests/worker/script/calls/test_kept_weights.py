"""The scores of a script's run are those of its exported model. Plain Keras, given that file, has the right ones."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from harness import Run, macml_run, results

pytestmark = pytest.mark.tensorflow
full = pytest.mark.full
CRASH = {"metal": True, "abort": {"step": 40, "times": 1}}
SCRIPT = Path(__file__).parent / "cases" / "kept_weights.py"


def loss_of_the_exported_model(folder, data):
    import keras

    model = keras.models.load_model(folder / "model.keras")
    model.compile(loss="sparse_categorical_crossentropy")
    with np.load(data) as arrays:
        return model.evaluate(arrays["x"], arrays["y"], verbose=0)


def history_in(printed):
    return json.loads(re.findall(r"val_loss: (\[.*\])", printed)[-1])


@pytest.mark.parametrize(
    "how", ["load", *(pytest.param(how, marks=full) for how in ("restore", "average", "shrink"))]
)
def test_the_summary_and_mlflow_score_the_exported_weights(tmp_path, how):
    run, printed = macml_run(tmp_path, SCRIPT, how, "data.npz", settings=())
    right = loss_of_the_exported_model(run.folder, tmp_path / "data.npz")
    assert right != pytest.approx(history_in(printed)[-1], rel=0.01)
    assert run.summary["metrics"]["val_loss"] == pytest.approx(right, rel=1e-5), run.screen
    assert run.curve("val_loss")[-1][1] == pytest.approx(right, rel=1e-5)


@pytest.mark.parametrize(
    ("how", "keep", "choose", "faults"),
    [
        ("save", None, min, CRASH),
        pytest.param("load", "last", lambda losses: losses[-1], None, marks=full),
        pytest.param("shrink", "best", min, CRASH, marks=full),
    ],
)
def test_a_trial_is_ranked_by_the_weights_that_it_exports(tmp_path, how, keep, choose, faults):
    data = tmp_path.with_suffix(".npz")
    settings = ["mlflow.enabled=false", "checkpoint.every_seconds=0.05", *[f"train.keep={keep}"] * bool(keep)]
    run, printed = macml_run(
        tmp_path, "--sweep=RATE=0.02", SCRIPT, how, data, settings=settings, faults=faults
    )
    (row,) = results(run.folder)
    trial = Run(tmp_path, run.folder / row["trial"])
    losses = history_in(printed)
    assert trial.faults == ["native_crash"] * bool(faults)
    assert min(losses) < 0.9 * losses[-1]
    assert float(row["val_loss"]) == pytest.approx(choose(losses), rel=1e-5)
    exported = loss_of_the_exported_model(trial.folder, next(trial.folder.rglob(data.name), data))
    assert exported == pytest.approx(choose(losses), rel=1e-4)
