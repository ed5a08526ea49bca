import numpy as np
import pytest
from data.samples import REQUEST, write_series
from hypothesis import given, strategies

from macml.configs.data_types import Series, Source
from macml.runner.data import series
from macml.runner.data.splits import Population, split
from macml.runner.errors import BadInput


@given(
    strategies.integers(30, 200),
    strategies.sampled_from(["labels", "groups", "times"]),
    strategies.integers(0, 9),
)
def test_the_parts_cover_every_row_once_and_leak_nothing(count, kind, seed):
    values = np.random.default_rng(seed).permutation(np.arange(count) % 10)
    parts = split(Population(count, **{kind: values}), Source(validation=0.2, test=0.1, split_seed=seed))
    rows = [parts.train, parts.validation, parts.test]
    assert all(map(len, rows))
    assert sorted(np.concatenate(rows)) == list(range(count))
    train, validation, test = (set(values[own]) for own in rows)
    if kind == "labels":
        assert train == set(range(10))
    elif kind == "groups":
        assert not (train & validation or train & test or validation & test)
    else:
        assert max(train) < min(validation) <= max(validation) < min(test)


def test_a_limit_takes_shuffled_training_rows_and_leaves_validation_alone():
    whole, limited = (split(Population(100), Source(limit=limit)) for limit in (None, 10))
    assert len(limited.train) == 10 and set(limited.train) < set(whole.train)
    assert list(limited.train) != list(whole.train[:10])
    assert list(limited.validation) == list(whole.validation)


def test_one_group_cannot_be_split():
    with pytest.raises(BadInput, match="too few groups"):
        split(Population(10, groups=np.zeros(10)), Source())


def load_series(tmp_path, **keys):
    path = write_series(tmp_path / "rivers.csv")
    return series.load(Series(path=str(path), target="level", time="t", window=5, **keys), REQUEST)


def levels(data, part):
    """The windows' levels and their targets. A level is 100 times the station, plus the time."""
    step = data.description["encoding"]["features"][0]
    x, y = (column[part.rows] for column in part.columns)
    return np.round(x[..., 0] * step["scale"] + step["mean"]), y[:, 0]


def test_a_window_stays_in_its_group_and_before_its_target(tmp_path):
    data = load_series(tmp_path, group="station", horizon=3)
    (x, y), (held_x, _) = levels(data, data.train), levels(data, data.validation)
    np.testing.assert_array_equal(x, y[:, None] - 3 + np.arange(-4, 1))
    assert (held_x[:, -1] % 100).min() >= (y % 100).max()


def test_series_can_be_held_out_whole(tmp_path):
    data = load_series(tmp_path, group="station", split_by="group")
    assert not set(levels(data, data.train)[1] // 100) & set(levels(data, data.validation)[1] // 100)


def test_with_no_horizon_the_target_is_hidden(tmp_path):
    recipe = load_series(tmp_path, group="station", horizon=0).description["encoding"]["features"]
    assert [step["name"] for step in recipe] == ["flow"]


def test_several_series_need_their_group(tmp_path):
    with pytest.raises(BadInput, match=r"rows 2 and 3, have the same t.*data\.group"):
        load_series(tmp_path)


def folds(population, **settings):
    return [split(population, Source(folds=3, fold=fold, **settings)) for fold in range(3)]


def test_folds_validate_each_row_once_and_never_touch_the_test_rows():
    parts = folds(Population(100, labels=np.arange(100) % 2), test=0.1)
    assert sorted(np.concatenate([parts[0].test, *(part.validation for part in parts)])) == list(range(100))
    for part in parts:
        assert sorted(np.concatenate([part.train, part.validation, parts[0].test])) == list(range(100))
        assert (part.validation % 2).mean() == 0.5


def test_folds_keep_groups_whole_and_the_future_out_of_training():
    values = np.arange(60) // 5
    for part in folds(Population(60, groups=values)):
        assert len(part.validation) and not set(values[part.train]) & set(values[part.validation])
    for part in folds(Population(60, times=values)):
        assert values[part.train].max() < values[part.validation].min()
    with pytest.raises(BadInput, match=r"Lower data\.folds"):
        folds(Population(60, groups=values % 2))
