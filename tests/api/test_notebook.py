import subprocess
import sys
from pathlib import Path

import pytest

from harness import environment
from macml.runner import BadInput, fit, machine

CELLS = [
    """
import numpy as np
from tensorflow import keras
import macml.runner

x = np.random.default_rng(0).normal(size=(640, 4)).astype("float32")
y = (x[:, 0] > 0).astype("int32")

class Doubled(keras.layers.Layer):
    def call(self, x):
        return 2 * x

def build_model():
    model = keras.Sequential([Doubled(), keras.layers.Dense(8, "relu"), keras.layers.Dense(2, "softmax")])
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"], jit_compile=False)
    return model
""",
    """
model, history = macml.runner.fit(build_model, x, y, epochs=5, validation_data=(x, y), overrides=["mlflow.enabled=false"])
assert history.epoch == [0, 1, 2, 3, 4]
assert isinstance(model.layers[0], Doubled)
assert abs(model.evaluate(x, y, verbose=0)[0] - history.history["val_loss"][-1]) < 1e-5
print("accuracy above 0.9:", history.history["accuracy"][-1] > 0.9)
""",
    """
summary = macml.runner.train(["train.epochs=1", "device=cpu", "mlflow.enabled=false"])
np.save("digits.npy", np.zeros((3, 8, 8, 1), "float32"))
macml.runner.predict(summary.folder, "digits.npy", "out.npy", overrides=["device=cpu"])
print("predicted", np.load("out.npy").shape)
""",
]


@pytest.mark.full
@pytest.mark.tensorflow
def test_a_crash_ends_the_worker_and_never_the_kernel(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    env = environment(tmp_path, {"abort": {"step": 50, "times": 1}})
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=str(tmp_path), env=env)
    shown = "".join(output.get("text", "") for cell in notebook.cells for output in cell.outputs)
    assert "the worker crashed" in shown
    assert "accuracy above 0.9: True" in shown
    assert "predicted (3, 10)" in shown


def test_what_cannot_be_sent_to_a_worker_is_refused_with_the_way_out():
    with pytest.raises(BadInput, match="Pass a function that makes"):
        fit(lambda: None, (batch for batch in ()))


LIVE_MODELS = Path(__file__).with_name("live_models.py")
SAME_MATHS = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_NUM_INTRAOP_THREADS": str(machine.compute_threads())}


@pytest.mark.full
@pytest.mark.tensorflow
def test_two_calls_on_a_live_model_in_a_kernel_give_the_weights_of_plain_keras(tmp_path):
    import nbclient
    import nbformat

    cells = [nbformat.v4.new_code_cell(source) for source in (LIVE_MODELS.read_text(), "two_calls()")]
    notebook = nbformat.v4.new_notebook(cells=cells)
    nbclient.NotebookClient(notebook, timeout=600).execute(
        cwd=str(tmp_path), env=environment(tmp_path) | SAME_MATHS
    )
    assert "".join(output.get("text", "") for output in cells[1].outputs).count("Epoch 2/2") == 2


@pytest.mark.full
@pytest.mark.legacy
@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("case", "said"),
    [
        ("two_calls", "the weights of plain Keras"),
        ("frozen_parts", "the same layers train"),
        ("interrupted", "left at a step"),
        ("random_constants", "the same model"),
    ],
)
def test_the_caller_gets_the_model_that_was_trained(tmp_path, case, said):
    options = {
        "cwd": tmp_path,
        "env": environment(tmp_path) | SAME_MATHS,
        "capture_output": True,
        "text": True,
    }
    done = subprocess.run([sys.executable, LIVE_MODELS, case], **options)
    assert done.stdout.rstrip().endswith(said), done.stderr[-3000:]
