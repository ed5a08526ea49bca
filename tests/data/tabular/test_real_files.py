"""Files as people publish them. A key that a message advises goes through the shell's rules and Hydra's."""

import gzip
import re
import shlex
import shutil
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from data.samples import CASES, REQUEST, config_of, write_table
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import hamming_loss
from sklearn.multioutput import MultiOutputClassifier

from macml.configs import data_types
from macml.runner.codec.inputs import encode
from macml.runner.data import images, series, table, text
from macml.runner.data.prediction_input import open_input
from macml.runner.data.tabular import labelled_table, text_file
from macml.runner.errors import BadInput
from macml.runner.jobs.prediction_job import _reading_keys
from macml.runner.records.decoding import decode

SOURCES = {"table": table, "series": series, "text": text, "images": images}


def keys_of(kind, *overrides):
    return getattr(data_types, kind.title())(**config_of(f"data={kind}", *overrides)["data"])


def load(kind, path, target, **keys):
    config = getattr(data_types, kind.title())(path=str(CASES / path), target=target, **keys)
    return SOURCES[kind].load(config, REQUEST)


def kinds(data):
    return {step["name"]: step["kind"] for step in data.description["encoding"]["features"]}


def advised(message):
    return shlex.split(re.search(r"set ('?data\.missing=.*?\]'?( data\.\w+=true)?)\.", str(message))[1])


def column(tmp_path, cells, **keys):
    path = write_table(
        tmp_path / "t.tsv", [["c", "y"], *([cell, n / 7] for n, cell in enumerate(cells))], "\t"
    )
    return labelled_table.read(data_types.Table(path=str(path), target="y", **keys)).frame["c"].tolist()


@pytest.mark.parametrize(
    ("name", "encoding"), [("narrow_utf8.csv", "utf-8"), ("narrow_cp1252.csv", "cp1252")]
)
def test_a_narrow_table_reads_as_it_was_saved(name, encoding):
    content = (CASES / name).read_bytes()
    assert decode(content, name) == (content.decode(encoding), encoding)


@pytest.mark.parametrize("encoding", ["shift_jis", "utf-16-le"])
def test_an_encoding_that_would_be_a_guess_must_be_named(tmp_path, encoding):
    rows = [["town", "y"], *([["東京、北", "大阪"][n % 2], n / 7] for n in range(30))]
    path = write_table(tmp_path / "t.csv", rows, encoding=encoding)
    with pytest.raises(BadInput, match=r"data\.encoding"):
        load("table", path, "y")
    steps = load("table", path, "y", encoding=encoding).description["encoding"]["features"]
    assert set(steps[0]["categories"]) == {"東京、北", "大阪"}


@pytest.mark.parametrize(
    ("kind", "name", "target", "mark", "named"),
    [
        ("series", "minus_200.csv", "gas", "-200", ["gas"]),
        ("table", "minus_200.csv", "gas", "-200", ["gas"]),
        ("series", "stars_for_missing.csv", "spring", "***", ["summer", "autumn"]),
    ],
)
def test_a_mark_stops_the_run_once_and_the_advised_keys_work(kind, name, target, mark, named):
    with pytest.raises(BadInput) as refusal:
        load(kind, name, target)
    assert all(each in str(refusal.value) for each in named)
    keys = keys_of(kind, f"data.path={CASES / name}", f"data.target={target}", *advised(refusal.value))
    assert SOURCES[kind].load(keys, REQUEST).description["task"] == "regression"
    read = labelled_table.read(keys, keep_unanswered=True).frame
    np.testing.assert_allclose(read[named], pd.read_csv(CASES / name, na_values=[mark])[named])


def test_marks_hold_for_new_rows_and_a_prediction_may_name_more(tmp_path):
    description = load("table", "minus_200.csv", "heat", missing=["-200"], features=["gas"]).description
    gap = encode({"gas": [np.nan]}, description)
    np.testing.assert_array_equal(encode({"gas": [-200.0]}, description), gap)
    path = write_table(tmp_path / "new.csv", [["gas", "id"], ["n.d.", 1], ["-200,0", 2], ["1,5", 3]], ";")
    with pytest.raises(BadInput) as refusal:
        open_input(path, description, 2)
    _, x = next(open_input(path, description, 2, _reading_keys(advised(refusal.value))).batches(0))
    np.testing.assert_array_equal(x, [*gap, *gap])


@pytest.mark.parametrize(
    ("odd", "others", "stops"),
    [
        ([-9999], range(40), True),
        ([-999.9] * 2, range(-20, 20), True),
        ([-99] * 4 + [-999], range(40), True),
        ([99999] * 9, range(40), False),
        ([-1] * 9, range(40), False),
        ([-200] * 9, range(-190, 200, 10), False),
        ([-200], range(40), False),
    ],
)
def test_only_what_is_plainly_a_mark_stops_a_run(tmp_path, odd, others, stops):
    cells = [*odd, *others]
    if stops:
        with pytest.raises(BadInput, match=rf"{odd[0]}.*'data\.missing=\[\]'"):
            column(tmp_path, cells)
    assert column(tmp_path, cells, missing=[] if stops else None) == cells


def test_a_bound_is_a_value_and_is_not_offered_as_a_mark():
    with pytest.raises(
        BadInput, match=r"'<1' is not a number. Write its value as a plain number\. If the column"
    ):
        load("table", "below_one.csv", "hits")


@pytest.mark.parametrize("mark", ["don't know", "-,-", '*"', "[x]", "no data"])
def test_any_mark_can_be_pasted(tmp_path, mark):
    cells = [n / 4 for n in range(30)]
    with pytest.raises(BadInput) as refusal:
        column(tmp_path, [*cells, mark])
    keys = keys_of("table", f"data.path={tmp_path}/t.tsv", "data.target=y", *advised(refusal.value))
    np.testing.assert_array_equal(labelled_table.read(keys).frame["c"], [*cells, np.nan])


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["18.64M", "838.75K", "950", "-1.2B"], [18.64e6, 838_750, 950, -1.2e9]),
        (["$5k", "$12k"], [5000, 12_000]),
        (["1,5M", "20K"], [1.5e6, 20_000]),
        (["12B", "3C", "7B"], None),
        (["1.5m", "2.5m"], [1.5, 2.5]),
        (["18.00.00", "9.30.00"], [18 * 3600, 9.5 * 3600]),
        (["13/01/1970 18.00.00"], [12.75 * 86_400]),
        (["13.01.70", "14.01.04"], [12 * 86_400, pd.Timestamp("2004-01-14").timestamp()]),
    ],
    ids=str,
)
def test_suffixes_and_times_with_dots(tmp_path, cells, values):
    assert column(tmp_path, cells) == (pytest.approx(values) if values else cells)


@pytest.mark.parametrize(
    ("kind", "name", "target", "changed", "before", "now"),
    [
        ("series", "thousands_suffix.csv", "close", "traded", None, "number"),
        ("series", "minus_200.csv", "heat", "hour", "label", "clock"),
        ("table", "counter_udi.csv", "broke", "UDI", "number", None),
    ],
)
def test_format_2_reads_its_columns_as_it_did(kind, name, target, changed, before, now):
    assert [kinds(load(kind, name, target, format=n, missing=[])).get(changed) for n in (2, 3)] == [
        before,
        now,
    ]


def test_a_counter_stays_if_nothing_else_is_left(tmp_path):
    path = write_table(tmp_path / "t.csv", [["step", "note", "y"], *([n, "", n / 7] for n in range(30))])
    assert kinds(load("table", path, "y")) == {"step": "number"}


def test_a_quote_in_a_file_that_never_quotes_is_a_character():
    lines = (CASES / "open_quote.tsv").read_text().splitlines()[1:]
    assert load("text", "open_quote.tsv", "good").texts == [line.partition("\t")[0] for line in lines]


@pytest.mark.parametrize("header", [[], [["a", "b"]]])
def test_the_last_column_is_minus_one(tmp_path, header):
    path = write_table(tmp_path / "t.csv", [*header, *([n / 4, [-1, 1][n % 2]] for n in range(30))])
    data = table.load(keys_of("table", f"data.path={path}", "data.target=-1"), REQUEST)
    assert (data.description["classes"], len(data.train.columns[1])) == (["-1", "1"], 30)


def test_a_table_named_txt_is_predicted_as_a_table(tmp_path):
    data = load("text", "table_named.txt", "good")
    source = open_input(CASES / "table_named.txt", data.description, 64)
    np.testing.assert_array_equal(next(source.batches(0))[1], data.train.columns[0])
    np.testing.assert_array_equal(source.truth, pd.read_csv(CASES / "table_named.txt", sep="\t")["good"])
    (tmp_path / "lines.txt").write_text("one remark only\nthis remark too\n")
    assert open_input(tmp_path / "lines.txt", data.description, 64).rows == 2


def test_reviews_beside_numbers_are_spoken_of(tmp_path, capsys):
    rows = [["the review", "stars", "y"], *([f"it was fine {n} times", n % 5, n % 2] for n in range(30))]
    load("table", path := write_table(tmp_path / "t.csv", rows), "y")
    source, key = shlex.split(re.search(r"set (data=text .*)\.", capsys.readouterr().err)[1])
    data = text.load(keys_of(source[5:], key, f"data.path={path}", "data.target=y"), REQUEST)
    assert data.texts[0] == "it was fine 0 times"
    assert "leaving out the columns stars" in capsys.readouterr().err


def test_a_limit_is_met_before_the_memory_is_spent(tmp_path, monkeypatch):
    monkeypatch.setattr(text_file, "LARGEST_UNPACKED", 32 << 20)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"1,2\n" * (10 << 20), 1))
    tracemalloc.start()
    with pytest.raises(BadInput, match="unpacks to over"):
        load("table", tmp_path / "t.csv.gz", 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20


def test_several_flags_are_labels_with_the_baselines_of_scikit_learn(tmp_path):
    names, frame = ["red", "round"], pd.read_csv(CASES / "several_flags.csv")
    data = load("table", "several_flags.csv", names)
    scores = data.baselines.scores("validation", data.baselines.fit_linear())
    seen, held = frame.iloc[data.train.rows], frame.iloc[data.validation.rows]
    theirs = MultiOutputClassifier(LogisticRegression()).fit(seen[["a", "b"]], seen[names])
    linear = 1 - hamming_loss(held[names], theirs.predict(held[["a", "b"]]))
    assert scores["linear"]["score"] == pytest.approx(linear, abs=0.03)
    assert scores["trivial"]["score"] == pytest.approx(
        (held[names] == seen[names].mode().iloc[0]).mean(axis=None)
    )
    frame.astype(dict.fromkeys(names, bool)).to_csv(tmp_path / "t.csv", index=False)
    assert load("table", tmp_path / "t.csv", names).fingerprint == data.fingerprint
    for keys in ({"format": 2}, {"task": "regression"}):
        assert load("table", "several_flags.csv", names, **keys).description["task"] == "regression"


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame,
        lambda frame: frame.assign(picture="pictures/" + frame["picture"] + ".PNG").iloc[::-1, ::-1],
        lambda frame: pd.get_dummies(frame, columns=["kind"], prefix="", prefix_sep="", dtype=int),
    ],
    ids=["stems", "paths", "a column for each class"],
)
def test_images_get_their_classes_from_a_table(tmp_path, change):
    root = shutil.copytree(CASES / "flat_images", tmp_path / "flat images")
    frame = pd.read_csv(root / "labels.csv")
    change(frame).to_csv(root / "labels.csv", index=False)
    with pytest.raises(BadInput) as refusal:
        images.load(data_types.Images(root=str(root)), REQUEST)
    keys = shlex.split(re.search(r"set (.*)\.", str(refusal.value))[1])
    data = images.load(keys_of("images", f"data.root={root}", *keys), REQUEST)
    pixels, labels = data.train.columns
    assert len(labels) == 8
    for picture, kind in frame.to_numpy():
        row = data.ids.index(str(path := root / "pictures" / f"{picture}.png"))
        assert data.description["classes"][labels[row]] == kind
        np.testing.assert_array_equal(pixels[np.array([row])][0], Image.open(path).convert("RGB"))
    (root / "pictures" / "p3.png").unlink()
    with pytest.raises(BadInput, match=r"row \d: .*p3.* is no image"):
        images.load(data_types.Images(root=str(root), labels=str(root / "labels.csv")), REQUEST)
