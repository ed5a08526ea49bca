import numpy as np
import pandas as pd
import pytest
from data.samples import CASES, REQUEST

from macml.configs.data_types import Series
from macml.runner.data import series


def load(path, **keys):
    return series.load(Series(path=str(path), target="level", window=5, **keys), REQUEST)


def test_a_series_that_comes_newest_first_is_sorted_by_its_dates(capsys):
    levels = pd.read_csv(CASES / "newest_first.csv").sort_values("day")["level"]
    for keys in ({}, {"features": ["level"]}):
        np.testing.assert_allclose(
            load(CASES / "newest_first.csv", **keys).train.columns[1][:, 0], levels[5:], 1e-6
        )
    assert "Sorting the rows by day" in capsys.readouterr().err


def test_a_row_with_a_time_for_its_date_is_left_out(tmp_path):
    (tmp_path / "s.csv").write_text(
        (CASES / "newest_first.csv").read_text().replace("\n", "\n11:34,126\n", 1)
    )
    assert load(tmp_path / "s.csv").fingerprint == load(CASES / "newest_first.csv").fingerprint


@pytest.mark.parametrize("clock", [[], ["at"]])
def test_the_rows_of_one_day_are_turned_round_too(clock, tmp_path):
    times = pd.date_range("2024-01-01", periods=40, freq="6h")
    frame = pd.DataFrame({"day": times.date, "at": times.time, "level": np.arange(40) / 2})
    frame[::-1][["day", *clock, "level"]].to_csv(tmp_path / "s.csv", index=False)
    assert load(tmp_path / "s.csv").train.columns[1][:, 0].tolist() == frame["level"][5:].tolist()


def test_windows_with_no_answer_are_skipped_and_gaps_take_the_value_before():
    levels, data = pd.read_csv(CASES / "series_with_gaps.csv")["level"], load(CASES / "series_with_gaps.csv")
    answered, step = levels[5:].dropna(), data.description["encoding"]["features"][1]
    x, y = data.train.columns
    np.testing.assert_allclose(y[:, 0], answered, 1e-6)
    last = x[:][:, -1]
    np.testing.assert_allclose(
        last[:, -2] * step["scale"] + step["mean"], levels.ffill()[answered.index - 1], 1e-6
    )
    assert last[:, -1].tolist() == levels.isna()[answered.index - 1].tolist()
    assert last[:, -1].any()
