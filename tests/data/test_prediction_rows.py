"""A table that is read in pieces gives what it gives when it is read whole."""

import gzip

import numpy as np
import pandas as pd
import pytest
from data.samples import REQUEST, house_rows, write_reviews, write_table

from macml.configs.data_types import Table, Text
from macml.runner.data import table, text
from macml.runner.data.prediction_input import open_input
from macml.runner.data.tabular import table_file, text_file
from macml.runner.errors import BadInput
from macml.runner.worker.state import prediction_file

CLEAN = "".join(",".join(row[1:]) + "\n" for row in house_rows(90))
LATE = CLEAN.rindex("Paris")
STREAMED = {
    "plain": CLEAN.encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "an accent only at the end": (CLEAN[:LATE].replace("ö", "o").replace("ü", "u") + CLEAN[LATE:]).encode(
        "cp1252"
    ),
    "a title, gaps and a note": f"Sales\n\n{CLEAN}Source: the town hall\n\n".replace(
        "5\n6", "5\n\n6"
    ).encode(),
    "cells of several lines": CLEAN.replace("Paris", '"Paris\n""a, b""\n\nc"')
    .replace("Köln", "5'1\"")
    .encode(),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").encode(),
}
HELD_WHOLE = {
    "an order of dates that is shown late": pd.Series([CLEAN])
    .str.replace(r"2024-03-(\d\d)", r"\1/03/2024", regex=True)[0]
    .encode(),
    "a total": (CLEAN + "Total,,,,9\n").replace("Total,,,,9", "Total,Paris,true,2024-03-01,9").encode(),
}


@pytest.fixture
def houses(tmp_path):
    path = write_table(tmp_path / "houses.csv", house_rows())
    return table.load(Table(path=str(path), target="price"), REQUEST).description


def in_pieces(monkeypatch, only=True):
    monkeypatch.setattr(text_file, "PIECE_LETTERS", 400 if only else 100)
    monkeypatch.setattr(table_file, "PIECE_ROWS", 20)
    if only:
        monkeypatch.delattr(table_file.TableFile, "read")
        monkeypatch.delattr(text_file, "read_text")


def assert_the_same(path, description, monkeypatch, capsys, only=True):
    def seen():
        capsys.readouterr()
        source = open_input(path, description, 7)
        batches = [
            (ids, x[~source.unanswered[start + 7 * number :][:7]].tolist())
            for start in (0, 35)
            for number, (ids, x) in enumerate(source.batches(start))
        ]
        return batches, source.unanswered, source.truth, sorted(capsys.readouterr().err.splitlines())

    whole = seen()
    in_pieces(monkeypatch, only)
    np.testing.assert_equal(seen(), whole)
    return whole


@pytest.mark.parametrize("way", STREAMED | HELD_WHOLE)
def test_delimited_text(way, houses, tmp_path, monkeypatch, capsys):
    content = (STREAMED | HELD_WHOLE)[way]
    (tmp_path / "new.csv").write_bytes(content)
    _, unanswered, *_ = assert_the_same(tmp_path / "new.csv", houses, monkeypatch, capsys, way in STREAMED)
    assert (~unanswered).sum() == 90


@pytest.mark.parametrize(
    "save",
    [
        lambda frame, path: frame.to_parquet(path),
        lambda frame, path: frame.to_json(path, orient="records", lines=True),
    ],
    ids=["Parquet", "JSON Lines"],
)
def test_typed_formats(save, houses, tmp_path, monkeypatch, capsys):
    frame = pd.read_csv(write_table(tmp_path / "new.csv", house_rows(90)))
    save(frame, tmp_path / "new")
    truth = assert_the_same(tmp_path / "new", houses, monkeypatch, capsys)[2]
    np.testing.assert_array_equal(truth[:, 0], frame["price"])


def test_lines_of_text(tmp_path, monkeypatch, capsys):
    description = text.load(
        Text(path=str(write_reviews(tmp_path / "r.csv")), target="verdict"), REQUEST
    ).description
    (tmp_path / "new.txt").write_text("the film was great\n\ndull, dull\n" * 50)
    assert (
        assert_the_same(tmp_path / "new.txt", description, monkeypatch, capsys)[1].tolist() == [0, 1, 0] * 50
    )


@pytest.mark.parametrize(
    ("cell", "message"), [("x", "column area"), ("1,", "has 6 cells"), ('"', "has a stray")]
)
def test_a_bad_row_far_down_is_named_before_any_batch(cell, message, houses, tmp_path, monkeypatch):
    lines = CLEAN.splitlines(keepends=True)
    lines[79] = cell + lines[79]
    (tmp_path / "new.csv").write_text("".join(lines), encoding="utf-8")
    in_pieces(monkeypatch)
    with pytest.raises(BadInput, match=f"row 80, {message}"):
        open_input(tmp_path / "new.csv", houses, 7)


@pytest.mark.parametrize("name", ["out.csv", "out.npy"])
def test_scores_are_those_of_all_rows(name, houses, tmp_path, monkeypatch):
    monkeypatch.setattr(prediction_file, "_SCORED_CELLS", 16)
    source = open_input(path := write_table(tmp_path / "new.csv", house_rows(90)), houses, 90)
    output = prediction_file.PredictionFile(
        tmp_path, tmp_path / name, houses | {"output_shape": [1]}, {}, source
    )
    output.add(next(source.batches(0))[0], answers := np.arange(90.0)[:, None] * 40)
    output.publish()
    errors = pd.read_csv(path)["price"] - answers[:, 0]
    assert output.scores() == pytest.approx(
        {"scored_rows": 90, "mae": errors.abs().mean(), "rmse": (errors**2).mean() ** 0.5}
    )
