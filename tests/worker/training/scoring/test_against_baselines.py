"""Real runs on tables and series, with the defaults."""

import numpy as np
import pandas as pd
import pytest
from data.samples import CASES, assembled

from harness import finish, start
from macml.callbacks.events import BaselinesScored
from macml.runner.records import baseline_scores


def train(folder, source, name, target, *more):
    keys = (
        f"data={source}",
        f"data.path={CASES / name}",
        f"data.target={target}",
        "hydra.run.dir=run",
        "device=cpu",
    )
    run = finish(start(folder, *keys, *more), folder)
    assert run.exit_status == 0, run.screen
    return run


def predict(folder, name):
    done = finish(
        start(folder, "run=run", f"input={CASES / name}", "output=out.csv", program="macml-predict"), folder
    )
    assert done.exit_status == 0, done.screen
    return pd.read_csv(folder / "out.csv"), done.screen


@pytest.mark.parametrize(
    ("metric", "own", "lost_to"),
    [("val_mae", 0.6, "the mean"), ("val_accuracy", 0.6, "a line"), ("val_mae", 0.5, "")],
)
def test_a_loss_is_said_plainly(metric, own, lost_to):
    others = {"trivial": {"name": "the mean", "score": 0.5}, "linear": {"name": "a line", "score": 0.7}}
    sentence = baseline_scores.loss_sentence(BaselinesScored(9, metric, own, others))
    assert sentence == (lost_to and f"The model lost to {lost_to} on {metric}.")


@pytest.mark.tensorflow
def test_a_rising_series_beats_its_last_value_and_says_so_everywhere(tmp_path):
    run = train(tmp_path, "series", "rising_series.csv", "level")
    levels = pd.read_csv(CASES / "rising_series.csv")["level"]
    last_value, compared = levels.diff().abs()[-75:].mean(), run.summary["baselines"]
    assert compared["model"] == run.summary["metrics"]["val_mae"] < last_value
    assert compared["trivial"]["score"] == pytest.approx(last_value, 1e-4)
    report = (run.folder / "report.html").read_text()
    assert "the last value 2.03" in run.screen
    assert (f"{last_value:.4g} for the last value" in report, "The forecast over time" in report) == (
        True,
        True,
    )
    [logged] = run.mlflow_runs()
    assert logged.data.metrics["linear_val_mae"] == pytest.approx(compared["linear"]["score"])

    rows, screen = predict(tmp_path, "rising_series.csv")
    errors = (rows["level"].shift(1) - levels).abs()
    assert (len(rows), errors[-75:].mean()) == (400, pytest.approx(compared["model"], 1e-3))
    assert f"On the 376 with a target: mae {errors.mean():.4g}" in screen


@pytest.mark.tensorflow
@pytest.mark.full
def test_noisy_labels_are_not_learnt_by_heart(tmp_path):
    assert train(tmp_path, "table", "noisy_labels.csv", "left").summary["metrics"]["val_loss"] < 0.54


@pytest.mark.tensorflow
@pytest.mark.full
def test_thousands_are_predicted_as_they_were_trained(tmp_path):
    train(tmp_path, "table", "thousands_train.tsv", "price")
    assert predict(tmp_path, "thousands_new.tsv")[0]["price"].tolist() == pytest.approx([300, 800], rel=0.02)


@pytest.mark.tensorflow
@pytest.mark.full
def test_a_run_that_lost_says_so_whatever_its_metrics(tmp_path):
    keys = "train.linear_start=false", "train.epochs=1", "train.metrics=[rmse]"
    run = train(tmp_path, "series", "rising_series.csv", "level", *keys)
    assert run.summary["baselines"]["lost_to"] == ["trivial", "linear"]
    assert "The model lost to the last value and ridge regression on val_rmse." in run.screen


@pytest.mark.tensorflow
@pytest.mark.legacy
def test_the_linear_start_follows_the_class_weights_and_survives_export(tmp_path):
    import keras

    keys = "data=table", f"data.path={CASES / 'noisy_labels.csv'}", "data.target=left"
    plain, weighted = assembled(*keys), assembled(*keys, "train.class_weight={yes:20}")
    x = plain.validation.sample(8)[0][0]
    assert np.argmax(plain.model(x), 1).mean() < 0.5 < 0.9 < np.argmax(weighted.model(x), 1).mean()
    plain.model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(
        keras.models.load_model(tmp_path / "model.keras", compile=False)(x), plain.model(x)
    )
