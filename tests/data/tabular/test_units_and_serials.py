"""Units, accounting zeros, second headers and Excel's serials, read alike in training and in both kinds of prediction."""

import csv
import json
from datetime import datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest
from data.samples import REQUEST

from macml.configs.data_types import Table
from macml.runner.codec.inputs import encode
from macml.runner.data import table
from macml.runner.data.prediction_input import open_input
from macml.runner.data.tabular import labelled_table
from macml.runner.errors import BadInput

COUNT = 30
AMOUNTS = [n * 7 % 23 * 1.25 for n in range(COUNT)]


def save(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def with_column(tmp_path, cells, name="c"):
    return save(tmp_path / "t.csv", [[name, "y"], *([cell, n / 7] for n, cell in enumerate(cells))])


def read(path, target="y", **keys):
    return labelled_table.read(Table(path=str(path), target=target, **keys))


def train(path, **keys):
    """Return the stored description, after checking that both kinds of prediction give training's own inputs."""
    data = table.load(Table(path=str(path), target="y", **keys), REQUEST)
    description = json.loads(json.dumps(data.description))
    predicted = np.concatenate([x for _, x in open_input(path, description, 128, {}).batches(0)])
    np.testing.assert_array_equal(predicted, data.train.columns[0][:])
    frame = pd.read_excel(path) if path.suffix == ".xlsx" else pd.read_csv(path)
    np.testing.assert_array_equal(encode(frame, description), predicted)
    return description


@pytest.mark.parametrize(
    ("layout", "zero"),
    [
        (" ${} ", " $-   "),
        ("£ {}", "£ -"),
        ("{} €", " -   € "),
        ("{} zł", "- zł"),
        ("kr {}", "kr -"),
        ("₩{}", "₩-"),
        ("HK${}", "HK$ -??"),
        ("R {}", "R -"),
        ("CHF {}", "CHF \u2013"),
        (" {} ", " -   "),
    ],
)
def test_the_accounting_zero_is_zero(tmp_path, layout, zero):
    path = with_column(tmp_path, [layout.format(f"{one:.2f}") if one else zero for one in AMOUNTS])
    assert read(path).frame["c"].tolist() == AMOUNTS
    assert read(path, "c").target.description["task"] == "regression"
    train(path)


def test_one_accounting_zero_among_thousands_is_zero(tmp_path):
    cells = [f"${n}.50" for n in range(3000)]
    cells[1001] = "$-"
    assert read(with_column(tmp_path, cells)).frame["c"].iloc[1001] == 0


@pytest.mark.parametrize(("other", "dash"), [("(4.50)", 0), ("-4.50", np.nan)])
def test_a_dash_alone_is_zero_only_among_accounts(tmp_path, other, dash):
    np.testing.assert_equal(read(with_column(tmp_path, ["1.50", other, "-"])).frame["c"].iloc[2], dash)


@pytest.mark.parametrize(
    "unit",
    [
        " bhp",
        "kg",
        " km/h",
        "°C",
        " m²",
        " m2",
        " sq. ft.",
        " µg/m3",
        " l/100km",
        " K",
        '"',
        " eV",
        "/hr",
        " 円",
    ],
)
def test_a_column_with_one_unit_holds_numbers(tmp_path, unit):
    path = with_column(tmp_path, [f"{one}{unit}" for one in AMOUNTS])
    assert read(path).frame["c"].tolist() == read(path, numeric=["c"]).frame["c"].tolist() == AMOUNTS
    description = train(path)
    np.testing.assert_array_equal(encode({"c": 2.5}, description), encode({"c": f"2.5{unit}"}, description))
    with pytest.raises(BadInput, match=r"mixes .* and furlongs"):
        encode({"c": "3 furlongs"}, description)


def test_a_number_that_comes_as_a_number_is_not_read_by_the_files_decimal_comma(tmp_path):
    description = train(with_column(tmp_path, [f"{one:.2f} kg".replace(".", ",") for one in AMOUNTS]))
    as_objects = pd.DataFrame({"c": [1.125]}, dtype=object)
    np.testing.assert_array_equal(encode(as_objects, description), encode({"c": "1,125 kg"}, description))


def test_spellings_of_one_unit_and_gaps_beside_it(tmp_path):
    path = with_column(tmp_path, ["1 Year", "2 years", "0", "null Year", "1,200.5 years", "", "-3 years"])
    np.testing.assert_array_equal(read(path).frame["c"], [1, 2, 0, np.nan, 1200.5, np.nan, -3])


@pytest.mark.parametrize(("one", "other"), [("kmpl", "km/kg"), ("mW", "MW"), ("kr", "zł")])
def test_mixed_units_are_named(tmp_path, capsys, one, other):
    path = with_column(tmp_path, [f"{n}.5 {other if n == 20 else one}" for n in range(COUNT)])
    assert read(path).frame["c"].iloc[0] == f"0.5 {one}"
    assert f"mixes {one} and {other}" in capsys.readouterr().err
    for keys in ({"numeric": ["c"]}, {"target": "c"}):
        with pytest.raises(BadInput, match=f"mixes {one} and {other}"):
            read(path, **keys)


@pytest.mark.parametrize(
    "cells",
    [
        ["1st", "2nd", "3rd"],
        ["12A", "14C", "3F"],
        ["Room 1", "Room 2"],
        ["12", "12a", "14a"],
        ["007x", "012x"],
    ],
)
def test_names_with_digits_stay_text(tmp_path, cells):
    assert read(with_column(tmp_path, cells)).frame["c"].tolist() == cells


def test_classes_with_a_unit_keep_their_names(tmp_path):
    path = with_column(tmp_path, ["36 months", "60 months"] * 10)
    assert read(path, "c").target.description["classes"] == ["36 months", "60 months"]


ROWS = [[["north", "south"][n % 2], one, n * 3 % 11, n / 7] for n, one in enumerate(AMOUNTS)]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize(
    "extra",
    [
        [["", "m", "degC", "mg/L"]],
        [["-", "[%]", "1", "($)"]],
        [["", "", "", "kg"]],
        [["Ort", "Tiefe", "Wärme", "Preis"], ["", "m", "°C", "1/s"]],
    ],
    ids=["units", "signs", "one unit", "names and units"],
)
def test_a_row_of_units_or_a_second_header_is_named_and_left_out(tmp_path, capsys, extra, suffix):
    path = save(tmp_path / "t.csv", [["site", "depth", "heat", "y"], *extra, *ROWS])
    if suffix == ".xlsx":
        path = path.with_suffix(suffix)
        pd.DataFrame([*extra, *ROWS], columns=["site", "depth", "heat", "y"]).to_excel(path, index=False)
    assert read(path).frame["depth"].tolist() == AMOUNTS
    assert f"row 2 of {path.name}, a row of units or a second header" in capsys.readouterr().err
    train(path)


@pytest.mark.parametrize(
    "first", [["north", "deep", "hot", ""], ["east", "<5", "<1", ""], ["", "***", "***", "***"]]
)
def test_an_odd_first_row_of_data_is_no_row_of_units(tmp_path, first):
    with pytest.raises(BadInput, match="row 2"):
        read(save(tmp_path / "t.csv", [["site", "depth", "heat", "y"], first, *ROWS]))


def test_a_new_file_in_other_units_is_refused(tmp_path):
    header = ["site", "depth", "heat", "y"]
    description = train(save(tmp_path / "t.csv", [header, ["", "m", "degC", "kg"], *ROWS]))
    with pytest.raises(BadInput, match="'degF' below the name heat"):
        open_input(save(tmp_path / "n.csv", [header, ["", "m", "degF", "kg"], *ROWS]), description, 128, {})


@pytest.mark.parametrize("name", ["date", "OrderDate", "ship_date", "Lieferdatum"])
def test_excels_serials_under_the_name_of_a_date_are_dates(tmp_path, capsys, name):
    serials = [45123 + n * 1.5 for n in range(COUNT)]
    path = with_column(tmp_path, serials, name)
    epoch = datetime(1899, 12, 30, tzinfo=timezone.utc)
    assert read(path).frame[name].tolist() == [(epoch + timedelta(one)).timestamp() for one in serials]
    assert "45123.0 is 2023-07-16" in capsys.readouterr().err
    assert read(path, numeric=[name]).frame[name].tolist() == serials
    description = train(path)
    np.testing.assert_array_equal(encode({name: "45,123"}, description), encode({name: 45123}, description))
    np.testing.assert_array_equal(
        encode({name: 45123}, description), encode({name: "2023-07-16"}, description)
    )


@pytest.mark.parametrize("name", ["salary", "sales_to_date", "updates"])
def test_such_numbers_under_another_name_stay_numbers(tmp_path, name):
    assert read(with_column(tmp_path, [45123, 45200], name)).frame[name].tolist() == [45123, 45200]


@pytest.mark.parametrize("cell", ["<5", "3+", "free", "Trace", "12 kg", "1-2"])
@pytest.mark.parametrize("times", [1, 5])
def test_no_advice_makes_a_value_missing(tmp_path, capsys, cell, times):
    path = with_column(tmp_path, [*AMOUNTS, *[cell] * times])
    with pytest.raises(BadInput) as refusal:
        read(path, "c")
    said = f"{refusal.value}{capsys.readouterr().err}"
    assert "data.missing" not in said
    assert "empty" not in said


def test_a_mark_that_is_a_real_value_of_another_column_is_not_advised(tmp_path):
    rows = [[-999 if n % 5 == 0 else n, -990 - n, n / 7] for n in range(COUNT)]
    with pytest.raises(BadInput, match="would also hide real values of balance"):
        read(save(tmp_path / "t.csv", [["age", "balance", "y"], *rows]))


def test_a_model_of_format_3_keeps_its_reading(tmp_path):
    rows = [[f"{n % 3} kg", ["$-", "$1.50"][n % 2], 45123 + 2 * n, n / 7] for n in range(COUNT)]
    description = train(save(tmp_path / "t.csv", [["mass", "fee", "date", "y"], *rows]), format=3)
    assert [step["kind"] for step in description["encoding"]["features"]] == ["label", "label", "number"]
    assert "measure" not in json.dumps(description)
