import gzip
import re

import numpy as np
import pandas as pd
import pytest
from data.samples import CASES, REQUEST, house_rows, write_table

from macml.configs.data_types import Table
from macml.runner.codec import features
from macml.runner.data import table
from macml.runner.data.tabular import delimited, parsed_cache
from macml.runner.errors import BadInput

CLEAN = "".join(",".join(row) + "\n" for row in house_rows())
GERMAN = CLEAN.replace(",", ";").replace(".", ",")

SAVED = {
    "semicolons and decimal commas": GERMAN.encode(),
    "thousands": re.sub(r";(\d)(\d{3}),5", r";\1.\2,50 €", GERMAN).encode(),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Windows": CLEAN.encode("cp1252"),
    "old Mac": CLEAN.replace("\n", "\r").encode(),
    "padded with NULs": CLEAN.replace("Paris", "Paris\0").encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "quotes after spaces": re.sub(r",(K\w+)", r', "\1"', CLEAN).encode(),
    "a comma after each row": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1).encode(),
    "two files joined": CLEAN.replace("\n20,", f"\n{CLEAN.split()[0]}\n20,").encode(),
    "notes": f"{CLEAN}# checked\nSource: the town hall\n".encode(),
    "months in words": re.sub(r"2024-03-(\d\d)", r"\1-Mar-24", CLEAN).encode(),
    "aligned with spaces": CLEAN.replace(",,", ",NA,").replace(",", "   ").encode(),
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


def learnt(data):
    """All but the record of how the file was read."""
    return data.fingerprint, data.description["encoding"]["features"], data.description.get("classes")


@pytest.fixture
def houses(tmp_path):
    return write_table(tmp_path / "houses.csv", house_rows())


@pytest.mark.parametrize("way", SAVED)
def test_each_way_of_saving_gives_the_same_data(way, houses, tmp_path):
    (tmp_path / "saved.csv").write_bytes(SAVED[way])
    saved, clean = load(tmp_path / "saved.csv"), load(houses)
    assert learnt(saved) == learnt(clean)


@pytest.mark.parametrize(
    "save",
    [
        lambda frame, path: frame.to_parquet(path),
        lambda frame, path: frame.to_excel(path, index=False, startrow=2),
        lambda frame, path: frame.to_json(path, orient="records", lines=True, date_format="iso"),
        lambda frame, path: frame.to_json(path, orient="records", indent=1, date_format="iso"),
    ],
    ids=["Parquet", "workbook", "JSON Lines", "JSON"],
)
def test_each_typed_format_gives_the_same_data(save, houses, tmp_path):
    save(pd.read_csv(houses, parse_dates=["sold"]), tmp_path / "saved.xlsx")
    assert learnt(load(tmp_path / "saved.xlsx")) == learnt(load(houses))


@pytest.mark.parametrize(
    ("name", "target"), [("no_header.csv", 2), ("spaces.data", "price"), ("workbook.xlsx", "price")]
)
def test_files_with_no_header_or_no_delimiter_are_read_whole(name, target):
    rows, data = np.loadtxt(CASES / "no_header.csv", delimiter=","), load(CASES / name, target)
    seen = rows[data.train.rows, :2]
    np.testing.assert_allclose(
        data.train.columns[0][:], (rows[:, :2] - seen.mean(0)) / seen.std(0), atol=1e-6
    )
    np.testing.assert_allclose(data.train.columns[1][:, 0], rows[:, 2], rtol=1e-6)


def test_the_sheet_that_has_the_target_is_read(houses, tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"about": ["Sales of 2024"]}).to_excel(book, sheet_name="Notes", index=False)
        pd.read_csv(houses).to_excel(book, sheet_name="Sales", index=False)
    assert learnt(load(tmp_path / "book.xlsx")) == learnt(load(houses))
    with pytest.raises(BadInput, match=r"no sheet Sale\. Did you mean Sales"):
        load(tmp_path / "book.xlsx", sheet="Sale")


def test_a_broken_json_line_is_named(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"a": 1, "price": 2}\n{"a": 2, "price": \n')
    with pytest.raises(BadInput, match="row 2, is not JSON"):
        load(tmp_path / "rows.jsonl")


def test_a_quote_left_open_in_the_last_column_does_not_swallow_the_rest(houses):
    houses.write_text(CLEAN.replace(",1651.5", ',"1651.5'), encoding="utf-8")
    with pytest.raises(BadInput, match="row 5, has a stray quote"):
        load(houses)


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


def test_a_row_number_goes_and_a_clock_is_a_time_of_day(tmp_path):
    for name in ("RowNumber", "No", "#"):
        (tmp_path / "t.csv").write_text(
            (CASES / "row_number_and_clock.csv").read_text().replace("RowNumber", name)
        )
        steps = load(tmp_path / "t.csv").description["encoding"]["features"]
        assert [(step["name"], step["kind"]) for step in steps] == [("opened", "clock"), ("width", "number")]


def test_a_column_of_codes_is_text(capsys):
    reading = load(CASES / "mixed_codes.csv", "renewed").description["encoding"]["reading"]
    assert reading["columns"]["booking"]["kind"] == "label"
    assert "Reading booking as text, since 'LM/2 2571' in row 2" in capsys.readouterr().err


@pytest.mark.parametrize("classes", [["1.1", "1.10", "1.2"], ["001", "01", "1"]])
@pytest.mark.parametrize("task", ["auto", "classification"])
def test_classes_that_are_one_number_stay_apart(classes, task, tmp_path):
    path = write_table(tmp_path / "t.csv", [["x", "y"], *([n, classes[n % 3]] for n in range(30))])
    assert load(path, "y", task=task).description["classes"] == classes


@pytest.mark.parametrize(
    ("last", "rows"),
    [
        ("Average,7,3", 31),
        ("Total,31,9", 31),
        ("Average,14.5,2", 30),
        ("Total,435,60", 30),
        ("Total,,60", 30),
    ],
)
def test_a_last_row_is_left_out_only_if_it_plainly_is_a_total(last, rows, tmp_path):
    body = "".join(f"{('Poor', 'Good')[n % 2]},{n},{n % 5}\n" for n in range(30))
    (tmp_path / "t.csv").write_text(f"grade,x,price\n{body}{last}\n")
    assert len(load(tmp_path / "t.csv").train.columns[1]) == rows


def test_a_table_is_parsed_once_until_it_changes(houses, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MACML_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(parsed_cache, "SMALLEST_BYTES", 0)
    parses, parse = [], delimited.parse
    monkeypatch.setattr(delimited, "parse", lambda *given: parses.append(1) or parse(*given))
    houses.write_bytes(SAVED["total"])
    first, told = load(houses), capsys.readouterr().err
    again = load(houses)
    assert (again.fingerprint, again.description, capsys.readouterr().err) == (
        first.fingerprint,
        first.description,
        told,
    )
    load(houses, folds=3, fold=1)
    assert len(parses) == 1
    next((tmp_path / "home" / "tables").iterdir()).write_bytes(b"torn")
    assert load(houses).fingerprint == first.fingerprint
    houses.write_bytes(SAVED["total"].replace(b"61.25", b"62.25"))
    assert load(houses).fingerprint != first.fingerprint
    assert len(parses) == 3


@pytest.mark.tensorflow
@pytest.mark.legacy
def test_labels_made_one_hot_a_batch_at_a_time_are_those_of_pandas(tmp_path, monkeypatch):
    monkeypatch.setattr(features, "DENSE_BYTES", 0)
    frame = pd.DataFrame({"town": [f"town{n % 10}" for n in range(50)], "price": np.arange(50) / 2})
    frame.to_csv(tmp_path / "t.csv", index=False)
    data = load(tmp_path / "t.csv", validation=0.0)
    assert sum(part.nbytes for part in data.train.columns[0].parts) == 50 * 4
    np.testing.assert_array_equal(
        data.train.sample(1)[0][0], pd.get_dummies(frame["town"]).iloc[data.train.order(0)[:8]]
    )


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
    np.testing.assert_allclose(changed.train.columns[0][changed.train.rows][:, 0].mean(), 0, atol=1e-6)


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


def test_a_file_of_many_blocks_reads_as_pandas_reads_it(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK", 256)
    path = write_table(tmp_path / "long.csv", house_rows(400))
    pd.read_csv(path).to_parquet(tmp_path / "long.parquet")
    assert learnt(load(path)) == learnt(load(tmp_path / "long.parquet"))
    path.write_text(path.read_text(encoding="utf-8").replace("\n390,", "\n390,x"), encoding="utf-8")
    with pytest.raises(BadInput, match="row 392, column area"):
        load(path)


def test_a_space_within_a_cell_of_spaced_columns_is_named(houses):
    houses.write_bytes(SAVED["aligned with spaces"].replace(b"Paris", b"Le Mans"))
    with pytest.raises(BadInput, match=r"row 4, has 7 cells, but the header has 6\. Put quotes"):
        load(houses)
