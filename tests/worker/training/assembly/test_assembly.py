import numpy as np
import pytest
from data.samples import assembled, house_rows, step, write_reviews, write_table

from macml.runner.codec import outputs as prediction_output
from macml.runner.errors import BadInput

pytestmark = pytest.mark.tensorflow

POINTS = ("data=custom", "data._target_=worker.training.assembly.own_code.points")


def own(name, *more):
    return ("model=custom", f"model._target_=worker.training.assembly.own_code.{name}", *more)


def own_data(name, *more):
    return ("data=custom", f"data._target_=worker.training.assembly.own_code.{name}", *more)


@pytest.mark.legacy
def test_one_config_gives_one_model():
    first, second, other = (assembled(*own("ending"), f"seed={seed}").model for seed in (1, 1, 2))
    assert [layer.name for layer in first.layers] == [layer.name for layer in second.layers]
    np.testing.assert_array_equal(first.get_weights()[0], second.get_weights()[0])
    assert (first.get_weights()[0] != other.get_weights()[0]).any()


@pytest.mark.legacy
@pytest.mark.parametrize(
    "overrides",
    [
        own("ending"),
        own("ending", "model.activation=softmax"),
        own("ending", "model.units=1"),
        own("ending", "model.units=1", "model.activation=sigmoid"),
        own("Subclassed"),
        own("ending", "loss=custom", "loss._target_=keras.losses.CategoricalCrossentropy"),
    ],
    ids=["logits", "softmax", "one logit", "sigmoid", "subclass", "one-hot loss"],
)
def test_loss_and_metrics_agree_with_scikit_learn_whatever_the_model_ends_in(overrides):
    from sklearn import metrics

    assembly = assembled(*POINTS, *overrides, "train.metrics=[accuracy,auc,recall]", "data.validation=0.5")
    x, y = (column[assembly.validation.rows] for column in assembly.validation.columns)
    p = prediction_output.as_array(assembly.model(x), assembly.description)[:, 1]
    logs = assembly.model.evaluate(assembly.validation.dataset(0), verbose=0, return_dict=True)
    assert logs == {
        "loss": pytest.approx(metrics.log_loss(y, p), rel=1e-4),
        "accuracy": pytest.approx(metrics.accuracy_score(y, p > 0.5)),
        "auc": pytest.approx(metrics.roc_auc_score(y, p), abs=0.02),
        "recall": pytest.approx(metrics.recall_score(y, p > 0.5)),
    }


@pytest.mark.legacy
@pytest.mark.parametrize(
    "overrides",
    [
        ("optimizer=adamw", "schedule=cosine", "loss.label_smoothing=0.1", "train.class_weight={3:2}"),
        ("optimizer=rmsprop", "schedule=piecewise", "train.precision=mixed_bfloat16", "model.dropout=0.1"),
        ("optimizer=sgd", "schedule=exponential", "data=diabetes", "loss=huber", "train.metrics=[rmse,mae]"),
        ("schedule=custom", "schedule._target_=keras.optimizers.schedules.PolynomialDecay", "optimizer=lion"),
        (*own_data("unlabelled"), *own("Autoencoder")),
        own_data("datasets", "train.class_weight={1:2}"),
        own_data("sequences", "data.classes=[a,b]"),
    ],
    ids=["adamw", "bfloat16", "regression", "own schedule", "train_step", "dataset", "generator"],
)
def test_it_trains(overrides):
    assert "loss" in step(assembled(*overrides), batches=2)


@pytest.mark.legacy
@pytest.mark.parametrize("as_list", [False, True])
def test_several_inputs_and_outputs(as_list):
    assembly = assembled(*own_data("two_by_two"), *own("two_headed", f"model.as_list={as_list}"))
    assert {"kind_accuracy", "size_mae"} <= set(step(assembly))
    outputs = assembly.model.predict_on_batch(assembly.train.sample(1)[0][0])
    first = prediction_output.rows(["x"] * 32, outputs, assembly.description)[0]
    row = dict(zip(prediction_output.columns(assembly.description), first, strict=True))
    assert row["kind_probability_high"] + row["kind_probability_low"] == pytest.approx(1)
    assert isinstance(row["size"], float)


def test_balanced_weights_give_each_class_half_of_training_and_spare_validation():
    assembly = assembled(*POINTS, "train.class_weight=balanced")
    _, y, weight = assembly.train.sample(1)[0]
    assert weight[y == 0].sum() == pytest.approx(16) == weight[y == 1].sum()
    assert len(assembly.validation.sample(1)[0]) == 2


@pytest.mark.legacy
@pytest.mark.parametrize("linear_start", [False, True])
def test_a_regression_answers_in_the_targets_units_and_can_be_trained_further(tmp_path, linear_start):
    table = ("data=table", f"data.path={write_table(tmp_path / 'h.csv', house_rows())}", "data.target=price")
    assembly = assembled(*table, f"train.linear_start={linear_start}")
    # The loss is a share of the prices' variance, of which a line explains nearly all.
    least, most = (0, 0.01) if linear_start else (0.3, 3)
    assert least < step(assembly)["loss"] < most
    x, y = assembly.train.sample(1)[0]
    assert np.mean(assembly.model(x)) == pytest.approx(y.mean(), rel=0.3)
    assembly.model.save(tmp_path / "m.keras")
    again = assembled(*table, "model=saved", f"model.path={tmp_path / 'm.keras'}")
    np.testing.assert_array_equal(again.model(x), assembly.model(x))


@pytest.mark.legacy
def test_the_transformer_ignores_padding_and_reloads_as_stock_layers(tmp_path):
    import keras

    assembly = assembled("data=text", f"data.path={write_reviews(tmp_path / 'r.csv')}", "data.target=verdict")
    x = assembly.train.sample(1)[0][0]
    before, embedding = assembly.model(x), assembly.model.get_layer("embedding")
    table = embedding.get_weights()[0]
    table[0] = np.arange(table.shape[1])
    embedding.set_weights([table])
    assembly.model.save(tmp_path / "m.keras")
    np.testing.assert_allclose(
        keras.models.load_model(tmp_path / "m.keras", compile=False)(x), before, atol=1e-5
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (own("ending", "model.unit=3"), "Did you mean units"),
        (own("ending", "model.units=3"), "but the data has 10 classes"),
        (("optimizer=custom", "optimizer._target_=keras.optimizers.Adamm"), "Did you mean Adam"),
        (("+optimizer.momentom=1",), "momentom"),
        (("train.metrics=[precission]",), "Did you mean precision"),
        (("train.class_weight={cat:2}",), "not a class"),
        (("callbacks=reduce_lr", "schedule=cosine"), "both set the learning rate"),
        (("callbacks=early_stopping", "data.validation=0"), "no validation data"),
        (("model=application", "model.name=Resnet_50"), "Did you mean ResNet50"),
        (("data=diabetes", "model=cnn"), "takes images"),
        (own_data("sequences"), "data.classes"),
        (("loss=none",), "nothing to minimise"),
    ],
)
def test_a_bad_choice_is_a_sentence(overrides, message):
    with pytest.raises(BadInput, match=message):
        assembled(*overrides)


def test_the_users_own_exception_is_not_wrapped():
    with pytest.raises(ZeroDivisionError) as caught:
        assembled(*own("failing"))
    assert caught.traceback[-1].name == "failing"
