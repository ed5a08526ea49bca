"""`model=saved`: going on from an earlier run."""

import json

import numpy as np
import pytest
from data.samples import assembled, config_of, house_rows, write_images, write_reviews, write_table

from harness import train
from macml.runner.errors import BadInput
from macml.runner.records.job import Job
from macml.runner.records.run_folder import store_job

pytestmark = [pytest.mark.tensorflow, pytest.mark.legacy]


def as_a_run(folder, *overrides):
    """What training would leave, and the overrides that go on from it."""
    first = assembled(*overrides)
    folder.mkdir()
    store_job(folder, Job("train", config_of(*overrides), "first"))
    first.model.save(folder / "model.keras")
    (folder / "inputs.json").write_text(json.dumps(first.description))
    return first, ["model=saved", f"model.path={folder}"]


def examples(parts):
    """The inputs and targets of training and validation, by id."""
    found = {}
    for batches in (parts.train, parts.validation):
        batches.shuffle = False
        x, y = map(np.concatenate, zip(*batches.dataset(0).as_numpy_iterator(), strict=True))
        found |= {str(parts.ids[row]): (*x[at].ravel(), y[at]) for at, row in enumerate(batches.rows)}
    return found


def test_new_rows_get_the_first_runs_encoding_and_class_numbers(tmp_path):
    header, *rows = house_rows()
    table = [
        "data=table",
        f"data.path={write_table(tmp_path / 't.csv', [header, *rows])}",
        "data.target=town",
    ]
    first, saved = as_a_run(tmp_path / "run", *table, "train.linear_start=false")
    write_table(tmp_path / "t.csv", [header, *(row for row in rows[:25] if row[2] != "Köln")])
    second = assembled(*table, *saved)
    assert second.description["classes"] == ["Köln", "Paris", "Zürich"]
    assert examples(second).items() <= examples(first).items()

    write_table(
        tmp_path / "t.csv", [header, *([cell.replace("Köln", "Rome") for cell in row] for row in rows)]
    )
    with pytest.raises(BadInput, match=r"does not know: Rome, and lacks Köln.*model.new_head"):
        assembled(*table, *saved)
    write_table(tmp_path / "t.csv", [[cell.replace("area", "size") for cell in header], *rows])
    with pytest.raises(BadInput, match=r"takes the columns area, .* other columns are .*size"):
        assembled(*table, *saved)
    with pytest.raises(BadInput, match="Choose data=table"):
        assembled(*saved)


def test_text_keeps_its_vocabulary_and_length(tmp_path):
    text = ["data=text", f"data.path={write_reviews(tmp_path / 'r.csv')}", "data.target=verdict"]
    first, saved = as_a_run(tmp_path / "run", *text, "data.length=6", "model=mlp")
    write_reviews(tmp_path / "r.csv", 12)
    assert examples(assembled(*text, *saved)).items() <= examples(first).items()


def nested(file):
    import keras
    from keras import layers

    inputs = keras.Input((16, 16, 3))
    x = layers.Conv2D(4, 3, name="low")(inputs)
    x = layers.Conv2D(4, 3, name="high")(layers.BatchNormalization(name="norm")(x))
    base = keras.Model(inputs, layers.GlobalAveragePooling2D()(x))
    base.trainable = False
    keras.Sequential([keras.Input((16, 16, 3)), base, layers.Dense(2, name="head")]).save(file)
    return file


@pytest.mark.parametrize(
    ("trainable", "new_head", "learning"),
    [
        (None, False, "head"),
        (True, False, "head high low"),
        (2, False, "head high"),
        (99, False, "head high low"),
        (False, True, "output"),
        (2, True, "high output"),
    ],
)
def test_which_layers_learn(tmp_path, trainable, new_head, learning):
    from macml.runner.models import saved

    model = saved.build((16, 16, 3), 5, str(nested(tmp_path / "m.keras")), (), trainable, new_head)
    names = {
        (getattr(weight, "path", None) or weight.name).split("/")[-2] for weight in model.trainable_weights
    }
    assert (" ".join(sorted(names)), model.outputs[0].shape[-1]) == (learning, 5 if new_head else 2)


def test_a_model_that_cannot_learn_is_refused(tmp_path):
    saved = ["model=saved", f"model.path={nested(tmp_path / 'm.keras')}"]
    with pytest.raises(BadInput, match="Every layer of the model is frozen"):
        assembled(*saved, "model.trainable=false")
    with pytest.raises(BadInput, match="must be null, true, false or a count"):
        config_of(*saved, "model.trainable=some")


@pytest.mark.full
def test_two_stages_give_the_weights_of_plain_keras(tmp_path):
    import keras

    root, file = write_images(tmp_path / "pets"), nested(tmp_path / "m.keras")
    data = ["data=images", f"data.root={root}", "train.batch_size=4", "train.epochs=2", "model=saved"]
    first = train(tmp_path, *data, f"model.path={file}", "optimizer.learning_rate=1e-2", folder="first")
    second = train(
        tmp_path, *data, "model.path=first", "model.trainable=true", "optimizer.learning_rate=1e-3"
    )
    assert second.exit_status == 0, second.screen

    model, batches = keras.models.load_model(file), assembled(*data, f"model.path={file}").train
    before = model.get_weights()
    for rate in (1e-2, 1e-3):
        model.compile(
            keras.optimizers.Adam(rate), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        )
        for epoch in range(2):
            model.fit(batches.dataset(epoch), shuffle=False, verbose=0)
        model.layers[0].trainable = True
        model.layers[0].get_layer("norm").trainable = False
    ours = keras.models.load_model(second.folder / "model.keras")
    for left, right in zip(ours.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(left, right, atol=1e-6)
    assert np.abs(before[0] - ours.get_weights()[0]).max() > 1e-3

    logged = second.mlflow.get_run(second.summary["mlflow_run_id"])
    (taken,) = logged.inputs.model_inputs
    source = second.mlflow.get_logged_model(taken.model_id).source_run_id
    assert logged.data.tags["continues"] == source == first.summary["mlflow_run_id"]
