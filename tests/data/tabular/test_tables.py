import re

import numpy as np
import pandas as pd
import pytest
from data.samples import REQUEST, house_rows, write_table

from macml.configs.data_types import Table
from macml.runner.data import table
from macml.runner.data.tabular.cells import Cells
from macml.runner.data.tabular.table_file import Dialect
from macml.runner.errors import BadInput

CLEAN = "".join(",".join(row) + "\n" for row in house_rows())
GERMAN = CLEAN.replace(",", ";").replace(".", ",")

SAVED = {
    "semicolons and decimal commas": GERMAN.encode(),
    "thousands": re.sub(r";(\d)(\d{3}),5", r";\1.\2,50 €", GERMAN).encode(),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Windows": CLEAN.encode("cp1252"),
    "old Mac": CLEAN.replace("\n", "\r").encode("mac_roman"),
    "title": f"price\nExported on Monday,,,,,\n\n{CLEAN}".encode(),
    "sep line": f"sep=;\n{GERMAN}".encode(),
    "blank rows": CLEAN.replace("\n1", "\n\n,,,,,\n1").encode(),
    "empty columns": CLEAN.replace("\n", ",,\n").encode(),
    "total": f"{CLEAN}Total,,,,,99999\n".encode(),
    "spaces": CLEAN.replace(",", " , ").encode(),
    "spreadsheet's booleans": CLEAN.replace("true", "TRUE").replace("false", "FALSE").encode(),
    "day first": re.sub(r"2024-03-(\d\d)", r"\1/03/2024", CLEAN).encode(),
    "marked gaps": CLEAN.replace(",,", ",N/A,").encode(),
}


def load(path, target="price", **keys):
    return table.load(Table(path=str(path), target=target, **keys), REQUEST)


@pytest.fixture
def houses(tmp_path):
    return write_table(tmp_path / "houses.csv", house_rows())


@pytest.mark.parametrize("way", SAVED)
def test_each_way_of_saving_gives_the_same_data(way, houses, tmp_path):
    (tmp_path / "saved.csv").write_bytes(SAVED[way])
    saved, clean = load(tmp_path / "saved.csv"), load(houses)
    assert (saved.fingerprint, saved.description) == (clean.fingerprint, clean.description)


def test_parquet_gives_the_same_data(houses, tmp_path):
    pd.read_csv(houses, parse_dates=["sold"]).to_parquet(tmp_path / "houses.parquet")
    assert load(tmp_path / "houses.parquet").fingerprint == load(houses).fingerprint


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3,61.25", "3,sixty", r"row 5, column area: 'sixty' is not a number"),
        ("3,61.25", "3,inf", r"row 5, column area: 'inf' is too large"),
        ("3,61.25", "3,61,25", r"row 5, has 7 cells"),
        ("3,61.25,", "3,", r"row 5, has 5 cells"),
        ("3,61.25", '3,"61.25', r"row 5, has a stray quote"),
        ("2024-03-04", "2024-13-44", r"row 5, column sold: '2024-13-44' is not a date"),
        (",1651.5", ",", r"row 5: price is missing.*drop_unlabelled"),
        ("price", "prices", r"no such column. Did you mean prices\?"),
        ("garden", "town", r"two columns named town"),
        (CLEAN, "", r"is empty"),
        (CLEAN, "area,price\n", r"no rows"),
    ],
    ids=range(11),
)
def test_a_broken_file_is_named_with_its_row(old, new, message, houses):
    houses.write_text(CLEAN.replace(old, new, 1), encoding="utf-8")
    with pytest.raises(BadInput, match=message):
        load(houses)


def test_what_has_two_readings_needs_an_option():
    numbers, dates = pd.Series(["1.234", "2.500"], name="n"), pd.Series(["01/02/2024"], name="d")
    undecided = Cells.of(numbers.to_frame(), "file", Dialect(), ";")
    with pytest.raises(BadInput, match=r"data\.decimal"):
        undecided.numbers(numbers)
    with pytest.raises(BadInput, match=r"data\.date_format"):
        undecided.dates(dates)
    told = Cells("file", Dialect(decimal=",", date_format="%d/%m/%Y"), "")
    assert told.numbers(numbers).tolist() == [1234, 2500]
    assert told.dates(dates)[0] == pd.Timestamp("2024-02-01").timestamp()


def test_the_task_follows_the_target(houses):
    assert load(houses).description["task"] == "regression"
    assert load(houses, "town").description["classes"] == ["Köln", "Paris", "Zürich"]
    assert load(houses, ["price", "area"], drop_unlabelled=True).description["targets"] == ["price", "area"]


def test_a_row_number_is_not_an_input(houses, capsys):
    names = [step["name"] for step in load(houses).description["encoding"]["features"]]
    assert names == ["area", "town", "garden", "sold"]
    assert "Leaving out the column id" in capsys.readouterr().err


def test_held_out_rows_teach_the_encoding_nothing(houses):
    first, rows = load(houses, test=0.1), house_rows()
    for row in (*first.validation.rows, *first.test.rows):
        rows[row + 1][1:3] = ["99999", "Atlantis"]
    changed = load(write_table(houses, rows), test=0.1)
    assert changed.description == first.description
    np.testing.assert_allclose(changed.train.columns[0][changed.train.rows, 0].mean(), 0, atol=1e-6)


def test_a_label_in_another_case_is_the_same_label_unless_it_is_a_short_code(tmp_path, capsys):
    rows = "".join(
        f"{n},{'Lake' if n % 3 else 'Bay'},{'aA'[n % 2]},{'cat' if n % 2 else 'dog'}\n" for n in range(30)
    )
    (tmp_path / "clean.csv").write_text(f"size,site,code,pet\n{rows}")
    typed = rows.replace("cat", "Cat", 1).replace("dog", "dog.", 1).replace("Lake", "LAKE", 1)
    (tmp_path / "typed.csv").write_text(f"size,site,code,pet\n{typed}")
    clean, data = load(tmp_path / "clean.csv", "pet"), load(tmp_path / "typed.csv", "pet")
    assert (data.fingerprint, data.description) == (clean.fingerprint, clean.description)
    assert "Cat as cat" in capsys.readouterr().err
    assert load(tmp_path / "clean.csv", "code").description["classes"] == ["A", "a"]
