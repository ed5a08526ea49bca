"""New rows are read as training read its own."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from data.samples import CASES, REQUEST, house_rows, write_table

from macml.configs.data_types import Series, Table, Text
from macml.runner.codec.inputs import encode
from macml.runner.data import series, table, text
from macml.runner.data.prediction_input import open_input
from macml.runner.errors import BadInput
from macml.runner.jobs.prediction_job import prediction_job
from macml.runner.worker.state.prediction_file import PredictionFile

FORMAT_1 = Path(__file__).parents[1] / "records" / "format-1"


def trained(path, target="price"):
    return json.loads(json.dumps(table.load(Table(path=str(path), target=target), REQUEST).description))


def inputs(path, description, **keys):
    return np.concatenate([x for _, x in open_input(path, description, 128, keys).batches(0)])


@pytest.fixture
def houses(tmp_path):
    return trained(write_table(tmp_path / "houses.csv", house_rows()))


def test_thousands_and_the_day_first_are_read_as_in_training():
    description = trained(CASES / "thousands_train.tsv")
    meant = encode({"area": [3200, 8200], "sold": ["2024-03-15", "2024-03-05"]}, description)
    np.testing.assert_array_equal(inputs(CASES / "thousands_new.tsv", description), meant)
    np.testing.assert_array_equal(encode({"area": "8.200", "sold": "05/03/2024"}, description), meant[1:])


def test_the_month_comes_first_as_in_training():
    description = trained(CASES / "us_dates_train.csv")
    meant = encode({"sold": ["2023-07-03", "2023-07-05"], "width": [4.1, 2.2]}, description)
    np.testing.assert_array_equal(inputs(CASES / "us_dates_new.csv", description), meant)


def test_a_refusal_names_only_keys_that_a_prediction_takes(tmp_path):
    description, path = trained(CASES / "us_dates_train.csv"), tmp_path / "new.csv"
    path.write_text("sold,width\n25/7/2023,4.1\n")
    with pytest.raises(BadInput, match=r"row 2, column sold.*month first") as refusal:
        inputs(path, description)
    assert re.findall(r"data\.\w+", str(refusal.value)) == ["data.date_format"]
    keys = prediction_job("predict", FORMAT_1 / "table", ["data.date_format=%d/%m/%Y"]).arguments["data"]
    meant = encode({"sold": "2023-07-25", "width": 4.1}, description)
    np.testing.assert_array_equal(inputs(path, description, **keys), meant)
    for row in ({"sold": "25/7/2023", "width": 1}, {"sold": "7/3/2023", "width": "wide"}):
        with pytest.raises(BadInput, match="is not a") as refusal:
            encode(row, description)
        assert "data." not in str(refusal.value)


def test_another_currency_is_refused(tmp_path):
    description = trained(
        write_table(tmp_path / "t.csv", [["cost", "price"], *([f"${n}", n / 4] for n in range(9))])
    )
    with pytest.raises(BadInput, match=r"Convert them to \$"):
        encode({"cost": "€5"}, description)


def test_a_file_with_no_header_may_lack_the_target(tmp_path):
    description, rows = (
        trained(CASES / "no_header.csv", 0),
        np.loadtxt(CASES / "no_header.csv", delimiter=","),
    )
    for part in (rows, rows[:, 1:], [[1, 2], *rows[:, 1:]]):
        np.testing.assert_array_equal(
            inputs(write_table(tmp_path / "n.csv", part), description), encode(rows[:, 1:], description)
        )


def test_every_row_gets_a_row_and_new_labels_are_counted(houses, tmp_path, capsys):
    (tmp_path / "new.csv").write_text(
        "town,area,garden,sold,price\nParis,50,true,2024-03-01,10\n,,,,\n\nRome,60,true,2024-03-02,\n"
        "Average,70,false,2024-03-03,26\n\n"
    )
    source = open_input(tmp_path / "new.csv", houses, 8)
    assert (
        "In town, 2 of 3 rows have a label that the model did not learn, such as 'Rome'"
        in capsys.readouterr().err
    )
    for name in ("out.csv", "out.npy"):
        output = PredictionFile(tmp_path, tmp_path / name, houses | {"output_shape": [1]}, {}, source)
        output.add(next(source.batches(0))[0], np.full((5, 1), 20.0))
        output.sync()
        output.publish()
        assert output.scores() == {"scored_rows": 2, "mae": 8, "rmse": pytest.approx(68**0.5)}
    assert (tmp_path / "out.csv").read_text().split() == [
        "id,price",
        "0,20.0",
        "1,",
        "2,",
        "3,20.0",
        "4,20.0",
    ]


def test_a_target_that_cannot_be_read_costs_only_the_scores(houses, tmp_path):
    rows = [house_rows()[0], *([*row[:-1], "to come"] for row in house_rows()[1:])]
    source = open_input(write_table(tmp_path / "new.csv", rows), houses, 8)
    assert (source.rows, source.truth) == (40, None)


def test_classes_are_scored_by_their_names(tmp_path):
    description = trained(write_table(tmp_path / "houses.csv", house_rows()), "town")
    rows = house_rows(4)
    rows[1][2], rows[2][2], rows[4][2] = "PARIS", "Rome", ""
    np.testing.assert_array_equal(
        open_input(write_table(tmp_path / "n.csv", rows), description, 8).truth, [1, -1, 1, np.nan]
    )


def test_a_forecast_is_judged_by_the_next_day_whichever_way_the_file_runs():
    path = CASES / "newest_first.csv"
    source = open_input(path, series.load(Series(path=str(path), target="level"), REQUEST).description, 8)
    np.testing.assert_array_equal(source.truth[:57, 0], pd.read_csv(path)["level"].shift(1)[:57])
    assert source.unanswered.tolist() == [False] * 57 + [True] * 23


def test_a_later_format_is_refused_by_name(houses, tmp_path):
    houses["encoding"]["reading"]["format"] = 5
    with pytest.raises(BadInput, match="format 5"):
        open_input(tmp_path / "houses.csv", houses, 8)


@pytest.mark.parametrize(
    ("name", "source", "keys"), [("table", table, Table), ("series", series, Series), ("text", text, Text)]
)
def test_format_1_is_still_encoded_as_it_was(name, source, keys):
    node = json.loads((FORMAT_1 / name / "job.json").read_text())["arguments"]["data"]
    data = source.load(keys(**node | {"path": str(FORMAT_1 / Path(node["path"]).name), "format": 1}), REQUEST)
    stored = json.loads((FORMAT_1 / name / "inputs.json").read_text())["encoding"]
    assert {key: data.description["encoding"][key] for key in stored} == stored
    assert f'"{data.fingerprint}"' in (FORMAT_1 / name / "events.jsonl").read_text()


def test_a_file_saved_another_way_does_not_borrow_the_training_files_marks(tmp_path):
    description, path = trained(CASES / "us_dates_train.csv"), tmp_path / "new.csv"
    path.write_text("sold;width\n03.07.2023;4,125\n")
    with pytest.raises(BadInput, match=r"'4,125' may have decimals or thousands. Set data.decimal"):
        inputs(path, description)
    meant = encode({"sold": "2023-07-03", "width": 4.125}, description)
    np.testing.assert_array_equal(inputs(path, description, decimal=","), meant)


def test_percentages_without_their_sign_get_a_line(tmp_path, capsys):
    description = trained(
        write_table(tmp_path / "t.csv", [["tax", "price"], *([f"{n}%", n / 4] for n in range(9))])
    )
    inputs(write_table(tmp_path / "new.csv", [["tax"], [5]]), description)
    assert "tax had percent signs in training" in capsys.readouterr().err
