import numpy as np
import pandas as pd
import pytest
from data.samples import REQUEST, house_rows, noise, write_images, write_reviews, write_series, write_table

from macml.configs.data_types import Images, Series, Table, Text
from macml.runner.codec import outputs as prediction_output
from macml.runner.codec.inputs import encode
from macml.runner.data import images, series, table, text
from macml.runner.data.prediction_input import open_input
from macml.runner.errors import BadInput
from macml.runner.records.spreadsheet import as_text_cell

PICTURES = {"kind": "images", "inputs": {"shape": [16, 16, 3], "dtype": "float32"}}


def read(path, description):
    """All ids and inputs, after checking that a start in the middle gives exactly the rest."""
    source = open_input(path, description, batch_size=4)
    whole, rest = (list(source.batches(start)) for start in (0, 9))
    ids, x = [own for block, _ in whole for own in block], np.concatenate([x for _, x in whole])
    assert source.rows == len(ids) == len(x)
    assert {len(block) for block, _ in whole[:-1]} == {4}
    assert [own for block, _ in rest for own in block] == ids[9:]
    np.testing.assert_array_equal(np.concatenate([x for _, x in rest]), x[9:])
    return ids, x


def test_a_table_is_encoded_as_in_training(tmp_path):
    path = write_table(tmp_path / "houses.csv", house_rows())
    data = table.load(Table(path=str(path), target="price"), REQUEST)
    reordered = [[cell.replace(".", ",") for cell in row[4::-1]] for row in house_rows()]
    ids, x = read(write_table(tmp_path / "new.csv", reordered, ";"), data.description)
    assert ids == [str(number) for number in range(40)]
    np.testing.assert_array_equal(x, data.train.columns[0][:])
    frame = pd.read_csv(path)
    np.testing.assert_array_equal(encode(frame, data.description), x)
    np.testing.assert_array_equal(encode(frame.iloc[3].to_dict(), data.description), x[3:4])
    with pytest.raises(BadInput, match="inputs is town"):
        encode(frame.drop(columns="town"), data.description)


def test_each_full_window_of_a_series_gets_a_forecast(tmp_path):
    path = write_series(tmp_path / "rivers.csv")
    data = series.load(Series(path=str(path), target="flow", group="station", time="t", window=5), REQUEST)
    ids, x = read(path, data.description)
    assert ids == [str(row) for row in range(180)]
    assert open_input(path, data.description, 4).unanswered.tolist() == [True] * 12 + [False] * 168
    x = x[12:]
    np.testing.assert_array_equal(x[::3][:55], data.train.columns[0][np.arange(55)])
    np.testing.assert_array_equal(encode(pd.read_csv(path), data.description), x)
    np.testing.assert_array_equal(encode(pd.read_csv(path)[::-1], data.description), x[::-1])
    with pytest.raises(BadInput, match="have the same t"):
        encode(pd.read_csv(path).assign(station="s0"), data.description)


def test_text_is_encoded_as_in_training(tmp_path):
    path = write_reviews(tmp_path / "reviews.csv")
    data = text.load(Text(path=str(path), target="verdict"), REQUEST)
    lines = pd.read_csv(path)["review"].tolist()
    (tmp_path / "lines.txt").write_text("\n".join(lines))
    for x in (
        read(path, data.description)[1],
        read(tmp_path / "lines.txt", data.description)[1],
        encode(lines, data.description),
    ):
        np.testing.assert_array_equal(x, data.train.columns[0])


def test_images_are_encoded_as_in_training(tmp_path):
    root = write_images(tmp_path / "pets")
    pixels = images.load(Images(root=str(root)), REQUEST).train.columns[0]
    ids, x = read(root, PICTURES)
    assert ids[6] == "dog/0.png"
    np.testing.assert_allclose(x, pixels / 255, rtol=1e-6)
    np.save(tmp_path / "x.npy", pixels)
    np.testing.assert_array_equal(read(tmp_path / "x.npy", PICTURES)[1], x)
    np.testing.assert_array_equal(encode(root / "dog" / "0.png", PICTURES), x[6:7])
    np.testing.assert_array_equal(encode(pixels[6], PICTURES), x[6:7])


@pytest.mark.parametrize(
    ("raw", "message"),
    [(noise(2, 16, 16, 3) * 1.0, "floats from 0 to 1"), (noise(2, 8, 8, 3), "examples of shape")],
)
def test_unfit_arrays_are_refused(raw, message):
    with pytest.raises(BadInput, match=message):
        encode(raw, PICTURES)


@pytest.mark.parametrize(
    ("outputs", "meaning"),
    [
        ([[0, np.log(3)]], "logits"),
        ([[np.log(3)]], "logits"),
        ([[0.75]], "probabilities"),
        ([[0.25, 0.75]], "probabilities"),
    ],
)
def test_every_kind_of_classifier_gives_the_same_row(outputs, meaning):
    description = {"classes": ["-1", "=A1"], "outputs": meaning, "output_shape": [len(outputs[0])]}
    assert prediction_output.columns(description) == ["id", "class", "probability_-1", "probability_=A1"]
    [row] = prediction_output.rows(["@x"], np.array(outputs), description, as_text_cell)
    assert row == ["'@x", "'=A1", pytest.approx(0.25), pytest.approx(0.75)]
