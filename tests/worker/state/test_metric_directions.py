"""A metric's direction comes from the metric, whatever its output is called."""

import numpy as np
import pytest

from macml.runner.records.metric_names import lower_is_better


@pytest.mark.tensorflow
@pytest.mark.legacy
def test_the_names_of_outputs_and_metrics_do_not_mislead():
    import keras

    from macml.runner.worker.state.metric_directions import find_directions

    def power(truth, answers):
        return answers

    given = keras.Input((2,))
    model = keras.Model(
        given, [keras.layers.Dense(1, "sigmoid", name=n)(given) for n in ("error_type", "recall")]
    )
    first = ["accuracy", keras.metrics.AUC(name="error_area"), power]
    second = [keras.metrics.MeanAbsoluteError(name="accuracy_gap")]
    model.compile("sgd", ["binary_crossentropy", "mse"], metrics=[first, second])
    logs = model.evaluate(np.ones((2, 2)), [np.ones((2, 1))] * 2, verbose=0, return_dict=True)
    assert find_directions(model, [f"val_{name}" for name in logs]) == {
        "loss": "min",
        "error_type_loss": "min",
        "recall_loss": "min",
        "error_type_accuracy": "max",
        "error_type_error_area": "max",
        "recall_accuracy_gap": "min",
    }


@pytest.mark.parametrize(
    ("name", "is_lower"),
    [("val_error_type_accuracy", False), ("val_accuracy_head_loss", True), ("loss_dice", True)],
)
def test_a_name_alone_is_judged_by_its_end(name, is_lower):
    assert lower_is_better(name) == is_lower
