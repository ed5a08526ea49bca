import numpy as np
import pandas as pd
import pytest
from data.samples import CASES, REQUEST, house_rows, write_table

from macml.configs.data_types import Series, Table
from macml.runner.data import series, table


def scores(data):
    found = data.baselines.scores("validation", data.baselines.fit_linear())
    return found["trivial"]["score"], found["linear"]["score"]


def test_a_classifiers_baselines_are_those_of_scikit_learn():
    from sklearn.dummy import DummyClassifier
    from sklearn.linear_model import LogisticRegression

    data = table.load(Table(path=str(CASES / "noisy_labels.csv"), target="left"), REQUEST)
    x = pd.read_csv(CASES / "noisy_labels.csv")
    y, x = x.pop("left").to_numpy(), pd.get_dummies(x).to_numpy(float)
    train, held = data.train.rows, data.validation.rows
    trivial, linear = (
        model.fit(x[train], y[train]).score(x[held], y[held])
        for model in (DummyClassifier(), LogisticRegression(max_iter=999))
    )
    assert scores(data) == (pytest.approx(trivial), pytest.approx(linear, abs=0.015))


def test_a_forecasts_trivial_baseline_repeats_the_last_value():
    data = series.load(Series(path=str(CASES / "rising_series.csv"), target="level", horizon=3), REQUEST)
    changes = pd.read_csv(CASES / "rising_series.csv")["level"].diff(3).abs()
    assert scores(data)[0] == pytest.approx(changes[-data.validation.examples :].mean(), 1e-4)


def test_the_linear_baseline_follows_a_season_and_a_trend_beyond_its_training(tmp_path):
    levels = 100 + np.arange(200) + 10 * np.sin(np.arange(200))
    path = write_table(tmp_path / "s.csv", [["level"], *levels[:, None]])
    trivial, linear = scores(series.load(Series(path=str(path), target="level"), REQUEST))
    assert linear < 0.1 < 5 < trivial


def test_held_out_targets_teach_the_linear_baseline_nothing(tmp_path):
    rows, keys = house_rows(), Table(path=str(tmp_path / "t.csv"), target="price")
    write_table(tmp_path / "t.csv", rows)
    first = table.load(keys, REQUEST)
    for row in first.validation.rows:
        rows[row + 1][-1] = "5.5"
    write_table(tmp_path / "t.csv", rows)
    np.testing.assert_array_equal(
        table.load(keys, REQUEST).baselines.fit_linear().kernel, first.baselines.fit_linear().kernel
    )
