import numpy as np
import pytest
from data.samples import CASES, REQUEST, noise, write_reviews

from macml.configs.data_types import Arrays, Text
from macml.runner.codec.tokens import SPECIAL, Tokenizer, fit_vocabulary
from macml.runner.data import arrays, text
from macml.runner.data.disk import array_files
from macml.runner.errors import BadInput


def load(path, **keys):
    return arrays.load(Arrays(path=str(path), **keys), REQUEST)


def test_an_npz_brings_its_own_parts(tmp_path):
    y = np.array(["b", "a"] * 10)
    np.savez(tmp_path / "a.npz", X_train=noise(20, 3), y_train=y, X_test=noise(4, 3), y_test=y[:4])
    data = load(tmp_path / "a.npz")
    assert (data.train.examples, data.validation.examples, data.test.examples) == (16, 4, 4)
    assert data.test.columns[1].tolist() == [1, 0, 1, 0]


def test_a_large_array_stays_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(array_files, "IN_MEMORY_BYTES", 100)
    x = noise(50, 4).astype(">f8")
    np.savez_compressed(tmp_path / "a.npz", x=x, y=np.linspace(0, 1, 50))
    data = load(tmp_path / "a.npz")
    assert isinstance(data.train.columns[0], array_files.MappedArray)
    np.testing.assert_array_equal(data.train.columns[0][data.train.order(1)], x[data.train.order(1)])
    np.testing.assert_allclose(data.facts["statistics"]["mean"], x[data.train.rows].mean(axis=0))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"x": np.array([[1.0], [np.nan]]), "y": np.arange(2)}, "NaN or infinity in the example at index 1"),
        ({"x": np.ones((2, 1)), "y": np.array([1, np.nan])}, "NaN or infinite at index 1"),
        ({"x": np.ones((3, 1)), "y": np.arange(2)}, r"shape \(3, 1\) and the targets \(2,\)"),
        ({"x": np.array([{}, {}]), "y": np.arange(2)}, "pickled"),
        ({"a": np.ones(2)}, "holds a, but x and y"),
    ],
)
def test_bad_arrays_are_named(content, message, tmp_path):
    np.savez(tmp_path / "a.npz", **content)
    with pytest.raises(BadInput, match=message):
        load(tmp_path / "a.npz")


def test_the_vocabulary_comes_from_the_training_part(tmp_path):
    data = text.load(Text(path=str(write_reviews(tmp_path / "r.csv")), target="verdict"), REQUEST)
    numbered = {word for word in data.description["encoding"]["vocabulary"] if word.startswith("word")}
    assert numbered == {f"word{row}" for row in data.train.rows}


def test_text_can_come_from_class_folders(tmp_path):
    for name in ("ham", "spam"):
        (tmp_path / name).mkdir()
        for index in range(5):
            (tmp_path / name / f"{index}.TXT").write_text(f"Some {name}", encoding="utf-16")
    description = text.load(Text(path=str(tmp_path)), REQUEST).description
    assert description["encoding"]["vocabulary"] == [*SPECIAL, "some", "ham", "spam"]


def test_words_are_cut_into_known_pieces():
    tokenizer = Tokenizer([*SPECIAL, "cafe", "##s", "!"], length=7, lowercase=True)
    assert tokenizer.encode(["Cafés! tea", "! " * 9]).tolist() == [
        [2, 4, 5, 6, 1, 3, 0],
        [2, 6, 6, 6, 6, 6, 3],
    ]
    assert tokenizer.cut == 1


def test_a_hindi_word_keeps_its_vowel_signs():
    assert set(fit_vocabulary(["हिन्दी किताब, Café"], 99, True)[4:]) == {"हिन्दी", "किताब", ",", "cafe"}


def test_pounds_from_windows_are_read_as_western_text(capsys):
    data = text.load(Text(path=str(CASES / "latin1_pounds.csv"), target="kind"), REQUEST)
    assert "£" in data.description["encoding"]["vocabulary"]
    assert "as cp1252" in capsys.readouterr().err
