"""Several targets of 0 and 1, from training to every place where their probabilities appear."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from data.samples import CASES
from sklearn import metrics

from harness import command, train

pytestmark = pytest.mark.tensorflow
NAMES, COLUMNS = ["red", "round"], ["probability_red", "probability_round"]
LOAD = """import sys, mlflow, pandas
mlflow.pyfunc.load_model(sys.argv[1]).predict(pandas.read_csv(sys.argv[2])).to_csv("logged.csv")"""


@pytest.mark.parametrize("is_logged", [False, pytest.param(True, marks=pytest.mark.full)])
def test_each_label_gets_a_probability(tmp_path, is_logged):
    path = CASES / "several_flags.csv"
    keys = [
        "data=table",
        f"data.path={path}",
        "data.target=[red,round]",
        "train.metrics=[accuracy,precision]",
    ]
    run = train(tmp_path, *keys, "train.epochs=2", "device=cpu", f"mlflow.enabled={is_logged}")
    held, scores = pd.read_csv(run.folder / "validation.csv"), run.summary["metrics"]
    truth, given = pd.read_csv(path)[NAMES].iloc[held["id"]].to_numpy(), held[COLUMNS].to_numpy()
    assert scores["val_loss"] == pytest.approx(metrics.log_loss(truth.ravel(), given.ravel()), rel=1e-3)
    assert scores["val_accuracy"] == pytest.approx(1 - metrics.hamming_loss(truth, given > 0.5))
    assert scores["val_precision"] == pytest.approx(
        metrics.precision_score(truth, given > 0.5, average="micro")
    )
    assert scores["val_accuracy"] > run.summary["baselines"]["trivial"]["score"] + 0.1
    assert json.loads((run.folder / "review.json").read_text())["importance"]["columns"][0][1] > 0
    assert "<td>round</td>" in (run.folder / "report.html").read_text()
    if is_logged:
        (model,) = tmp_path.glob("mlruns/**/MLmodel")
        subprocess.run([sys.executable, "-c", LOAD, model.parent, path], cwd=tmp_path, check=True)
        line = [
            command("macml-predict"),
            f"run={run.folder}",
            f"input={path}",
            "output=out.csv",
            "device=cpu",
        ]
        assert "accuracy" in subprocess.check_output(line, cwd=tmp_path, text=True, stderr=subprocess.STDOUT)
        for name in ("logged.csv", "out.csv"):
            np.testing.assert_allclose(
                pd.read_csv(tmp_path / name)[COLUMNS].iloc[held["id"]], given, atol=1e-5
            )
