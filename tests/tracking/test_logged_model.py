"""The logged model against `macml-predict`, in a process without macml and on a GPU that fuses wrongly."""

import base64
import json
import os
import pickle
import re
import shlex
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import mlflow
import nbformat
import numpy as np
import pandas as pd
import pytest
import requests
from data.samples import house_rows, write_images, write_table
from mlflow.utils.rest_utils import verify_rest_response
from PIL import Image

import device
from harness import TESTS, Run, finish, free_port, macml_run, results, serving, shown, start, train
from macml.configs.supervision import Mlflow
from macml.runner import launch
from macml.runner.tracking.loading_code import loading_lines

tensorflow, full = pytest.mark.tensorflow, pytest.mark.full
STORED = TESTS / "records" / "format-2"

LAYERS = """
import keras
from .sizes import FACTOR

class Scaled(keras.layers.Layer):
    def call(self, x):
        return x * FACTOR
"""
MODEL = """
import keras
from parts.layers import Scaled

def build(input_shape, num_outputs):
    layers = [keras.layers.Dense(16, "relu"), Scaled(), keras.layers.Dense(num_outputs)]
    return keras.Sequential([keras.Input(input_shape), *layers])
"""


def write_project(root):
    (root / "parts").mkdir()
    files = {"mine": MODEL, "parts/__init__": "", "parts/layers": LAYERS, "parts/sizes": "FACTOR = 3.0"}
    for name, source in files.items():
        (root / f"{name}.py").write_text(source)


def predicted(run, source):
    line = ("run=run", f"input={source}", "output=out.csv")
    done = finish(start(run.cwd, *line, program="macml-predict"), run.cwd)
    assert done.exit_status == 0, done.screen
    return pd.read_csv(run.cwd / "out.csv", dtype={"id": str, "class": str})


def logged_answers(run, *inputs):
    """One for each input, or the message that refuses it, and then one for the model's input example."""
    cwd = run.cwd / "elsewhere"
    cwd.mkdir()
    (cwd / "inputs.pickle").write_bytes(pickle.dumps(inputs))
    store, uri = f"sqlite:///{run.cwd}/mlflow.db", f"runs:/{run.summary['mlflow_run_id']}/model"
    env = os.environ | device.environment(cwd / "device-state", metal=True, bad_fusion=True)
    subprocess.run(
        [sys.executable, TESTS / "tracking/load_logged.py", store, uri], cwd=cwd, env=env, check=True
    )
    return pickle.loads((cwd / "answers.pickle").read_bytes())


def assert_same(answers, expected):
    pd.testing.assert_frame_equal(answers, expected, check_dtype=False, rtol=1e-4, atol=1e-5)


@tensorflow
@pytest.mark.legacy
def test_a_table_with_dates_labels_gaps_and_a_layer_of_ones_own(tmp_path):
    write_project(tmp_path)
    path = write_table(tmp_path / "houses.csv", house_rows())
    cells = pd.read_csv(path, dtype=str, keep_default_na=False)
    cells = cells.drop(columns="id", errors="ignore")
    cells["Id"] = [str(1000 - 3 * row) for row in range(len(cells))]
    cells["alley"] = np.resize(["NA", "paved", "gravel"], len(cells))
    cells.to_csv(path, index=False)
    job = [
        "data=table",
        "data.path=houses.csv",
        "data.target=garden",
        "model=custom",
        "model._target_=mine.build",
    ]
    run = train(tmp_path, *job, "train.epochs=2")
    assert "carries the definitions of Scaled" in run.screen, run.screen
    expected, frame = predicted(run, path), pd.read_csv(path)
    shutil.rmtree(tmp_path / "parts")

    typed, text, missing, wrong, encoded, example = logged_answers(
        run,
        frame.assign(sold=pd.to_datetime(frame["sold"])),
        pd.read_csv(path, dtype=str),
        frame.drop(columns="town"),
        frame.assign(area="large"),
        np.zeros((2, 13), np.float32),
    )
    assert expected["id"][0] == "1000"
    assert_same(typed, expected)
    assert_same(text, expected)
    assert ("inputs is town" in missing, "column area: 'large' is not a number" in wrong) == (True, True)
    assert "get_raw_model()" in encoded
    assert list(example.columns) == list(expected.columns)
    (file,) = tmp_path.glob("elsewhere/**/input_example.json")
    assert not {"Köln", "Zürich", "Paris"} & set(json.loads(file.read_text())["data"][0])


def logged_again(cwd, name):
    """A run of an earlier release, and what that release's macml-predict made of its data."""
    shutil.copytree(STORED / name, cwd / "run")
    expected = pd.read_csv(STORED / f"{name}-predicted.csv", dtype={"id": str, "class": str})
    return finish(start(cwd, "log=run"), cwd), expected


@tensorflow
@full
def test_a_series(tmp_path):
    run, expected = logged_again(tmp_path, "series")
    answers, example = logged_answers(run, pd.read_csv(STORED / "levels.csv"))
    assert_same(answers, expected)
    assert example["level"].notna().tolist() == [False] * (len(example) - 1) + [True]


@tensorflow
@full
def test_text_and_that_a_model_of_the_former_kind_stays(tmp_path):
    run, expected = logged_again(tmp_path, "text")
    (old,) = run.mlflow.search_logged_models(["1"])
    run.mlflow.set_logged_model_tags(old.model_id, {"macml.exported": old.tags["macml.exported"].split()[0]})
    (kept := Path(old.artifact_location.removeprefix("file://")) / "MLmodel").write_text("as it was")
    finish(start(tmp_path, "log=run"), tmp_path)
    assert (len(run.mlflow.search_logged_models(["1"])), kept.read_text()) == (2, "as it was")

    frame = pd.read_csv(STORED / "reviews.csv")
    *answers, encoded, example = logged_answers(
        run, frame, frame["review"].tolist(), np.ones((2, 8), np.int32)
    )
    for each in answers:
        assert_same(each, expected)
    assert ("get_raw_model()" in encoded, len(example)) == (True, 1)


@tensorflow
@full
def test_images(tmp_path):
    files = sorted(write_images(tmp_path / "pets").rglob("*.png"))
    run = train(tmp_path, "data=images", "data.root=pets", "train.epochs=1")
    contents, pixels = [file.read_bytes() for file in files], np.stack([Image.open(file) for file in files])
    in_base64 = [base64.b64encode(content).decode() for content in contents]
    *answers, by_name, example = logged_answers(
        run, contents, in_base64, pixels, pixels.tolist(), [str(files[0])]
    )
    expected = predicted(run, "pets").drop(columns="id")
    for each in answers:
        assert_same(each.drop(columns="id"), expected)
    assert ("base64" in by_name, len(example)) == (True, 1)


SETTINGS = """
DB_PASS = "FAKEdbpass2222222"
OPTIONS = {"offset": 0.0, "api_key": "FAKEapikey7777777"}
SCALE = 1.0
def track():
    import wandb; wandb.login(key="FAKEwandb33333333")
"""
OWN_LAYERS = """
import keras, settings
class Scale(keras.layers.Layer):
    def call(self, x):
        from parts.sizes import FACTOR
        return x * settings.SCALE * FACTOR + settings.OPTIONS["offset"]
    def upload(self):
        print("FAKEunusedmethod8888")
"""
SCRIPT = """
import os, sys, keras, numpy as np, layers, settings
os.environ.update(line.strip().split("=") for line in open(".env"))
print("signed in with", os.environ["SERVICE_TOKEN"], file=sys.stderr)
SHIFT = 1.0
settings.SCALE, settings.OPTIONS["offset"] = 5.0, 0.5
x = np.random.default_rng(0).random((16, 3)) + 7654321
x[:, :2] -= 7654321
mean = x.mean(0).astype("float32")

def squashed(limit):
    def squash(x):
        return keras.ops.tanh(x) * limit
    return squash

class Centre(keras.layers.Layer):
    def call(self, rows):
        return (rows - mean)[:, : x.shape[1] - 1]

stack = [Centre(), keras.layers.Lambda(lambda rows: rows + SHIFT), layers.Scale(), keras.layers.Dense(4, squashed(3.0))]
model = keras.Sequential([keras.Input((3,)), *stack])
model.compile("sgd", "mse")
model.fit(x, np.ones((16, 4)), verbose=0)
np.savez("arrays.npz", x=x, y=model.predict(x, verbose=0))
SHIFT = -9.0
"""


def write_script_project(root):
    write_project(root)
    files = {"settings.py": SETTINGS, "layers.py": OWN_LAYERS, "script.py": SCRIPT}
    for name, text in (files | {".env": "SERVICE_TOKEN=FAKEdotenv1111111"}).items():
        (root / name).write_text(text)


def all_that_mlflow_has(root):
    paths = [root / "mlflow.db", *(root / "mlruns").rglob("*")]
    return b"".join(path.read_bytes() for path in paths if path.is_file())


@tensorflow
def test_a_scripts_model_carries_the_values_of_training_and_nothing_else(tmp_path):
    write_script_project(tmp_path)
    run, _ = macml_run(tmp_path, "script.py", settings=())
    assert "carries the definitions of" in run.screen, run.screen
    with np.load(tmp_path / "arrays.npz") as arrays:
        x, y = arrays["x"], arrays["y"]
    shutil.rmtree(tmp_path / "parts")
    np.testing.assert_allclose(logged_answers(run, x)[0], y, atol=1e-5)
    stored = all_that_mlflow_has(tmp_path)
    assert b"signed in with [hidden]" in stored
    assert (re.findall(rb"FAKE\w+", stored), x[0].tobytes() in stored) == ([], False)


@tensorflow
@full
def test_a_notebooks_layer_has_its_swept_value_and_the_printed_code_loads_it(tmp_path):
    cells = [
        "import keras, numpy as np\nGAIN = 1.0",
        "class Gain(keras.layers.Layer):\n    def call(self, x): return x * GAIN",
        "model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer='ones'), Gain()])",
        "model.compile(keras.optimizers.SGD(0.0), 'mse'); model.fit(np.ones((4, 1)), np.ones(4), verbose=0)",
    ]
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
    nbformat.write(notebook, tmp_path / "n.ipynb")
    sweep, _ = macml_run(tmp_path, "--sweep=GAIN=5.0", "n.ipynb", settings=())
    trial = Run(tmp_path, sweep.folder / results(sweep.folder)[0]["trial"])
    assert logged_answers(trial, np.array([[2.0]]))[0].tolist() == [[10.0]]
    (exported,) = trial.events("ModelExported")
    lines = loading_lines(
        ["fusion_off"], str(trial.folder / "model.keras"), exported["details"]["definitions"]
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", f"{lines}\nprint(float(model(tf.ones((1, 1)))[0, 0]))"]
    )
    assert printed.split()[-1] == b"5.0"


@tensorflow
@full
@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return rows * self.__dict__.get('gain', 1.0)", "predicts differently"),
        ("return rows - x.mean(0)", "reads the training data"),
        ("api_key = 'FAKEinthelayer999'; return rows", "hold a secret"),
    ],
)
def test_a_model_that_cannot_be_carried_as_it_was_trained_is_not_logged(tmp_path, body, words):
    (tmp_path / "script.py").write_text(
        "import keras, numpy as np\nx = np.random.rand(16, 2).astype('float32')\n"
        f"class Own(keras.layers.Layer):\n    def call(self, rows): {body}\n"
        "model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), Own()]); model.layers[-1].gain = 3.0\n"
        "model.compile('sgd', 'mse'); model.fit(x, x, verbose=0)\n"
    )
    run, _ = macml_run(tmp_path, "script.py", settings=())
    assert (run.exit_status, run.mlflow.search_logged_models(["1"])) == (0, [])
    assert words in " ".join(run.screen.partition("The model is not logged")[2].split()), run.screen


@tensorflow
@full
def test_a_script_on_tf_keras_gets_a_model_that_asks_for_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS.parent / "build/other-libraries"), os.pathsep)
    (tmp_path / "script.py").write_text(
        "import tf_keras as keras, numpy as np\n"
        "dense = keras.layers.Dense(1, kernel_initializer='ones')\n"
        "model = keras.Sequential([keras.Input((1,)), dense, keras.layers.Lambda(lambda x: np.float32(2) * x)])\n"
        "model.compile(keras.optimizers.SGD(0.0), 'mse'); model.fit(np.ones((4, 1)), np.ones(4), verbose=0)\n"
    )
    run, _ = macml_run(tmp_path, "script.py", settings=())
    (requirements,) = tmp_path.glob("mlruns/**/requirements.txt")
    assert [line for line in requirements.read_text().split() if "keras" in line] == ["tf-keras==2.18.0"]
    assert logged_answers(run, np.array([[2.0]]))[0].tolist() == [[4.0]]


def refuse(status, body):
    def refusing(*args, **kwargs):
        response = requests.Response()
        response.status_code, response._content = status, body
        verify_rest_response(response, "/api/2.0/mlflow/logged-models")

    return refusing


def log_here(folder, monkeypatch, **failing):
    with monkeypatch.context() as patch:
        for name, refusal in failing.items():
            patch.setattr(mlflow.MlflowClient, name, refusal)
        return launch.log_again(folder / "run", Mlflow(tracking_uri=f"sqlite:///{folder}/mlflow.db"))


@pytest.fixture
def stored_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Run(tmp_path, Path(shutil.copytree(STORED / "table", tmp_path / "run")))


def test_a_model_can_be_registered_after_an_upload_that_failed(stored_run, monkeypatch):
    too_large = refuse(413, b"<html><body>Request Entity Too Large</body></html>")
    down = refuse(503, b"")
    problem = log_here(stored_run.cwd, monkeypatch, log_model_artifacts=too_large, delete_logged_model=down)
    assert ("413" in problem, "<" in problem) == (True, False)
    assert log_here(stored_run.cwd, monkeypatch) is None
    line = (
        f"import mlflow; mlflow.register_model('runs:/{stored_run.summary['mlflow_run_id']}/model', 'houses')"
    )
    subprocess.run([sys.executable, "-c", line], check=True)
    assert [str(model.status) for model in stored_run.mlflow.search_logged_models(["1"])] == ["READY"]


def test_a_server_of_mlflow_2_gets_the_model_as_an_artifact(stored_run, monkeypatch):
    unknown = refuse(404, b"<!doctype html>\n<html lang=en>\n<title>404 Not Found</title>")
    assert (
        log_here(stored_run.cwd, monkeypatch, search_logged_models=unknown, create_logged_model=unknown)
        is None
    )
    (file,) = stored_run.cwd.glob(f"mlruns/**/{stored_run.summary['mlflow_run_id']}/artifacts/model/MLmodel")
    assert "python_function" in mlflow.models.Model.load(str(file)).flavors


def refusal(port, row):
    body, headers = json.dumps({"dataframe_records": [row]}).encode(), {"Content-Type": "application/json"}
    with pytest.raises(urllib.error.HTTPError) as refused:
        urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{port}/invocations", body, headers))
    return json.load(refused.value)["message"].rpartition("Error:")[2]


@tensorflow
@full
def test_the_manual_with_a_server_that_has_only_the_models_requirements(tmp_path):
    page, cwd = (
        "docs/using-a-model.md",
        Path(shutil.copytree(TESTS.parent / "examples/own_table", tmp_path / "p")),
    )
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}

    def shell(line):
        return subprocess.run(
            line, shell=True, cwd=cwd, env=env, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    shell(*shown(page, "Load it"))
    (cwd / "shown.py").write_text(
        "\n".join(re.findall(r"```python\n(.*?)```", (TESTS.parent / page).read_text(), re.S))
    )
    shell("python shown.py")
    serve, curl = shown(page, "Serve it")

    uv = shutil.which("uv") or TESTS.parent / "build/uv/bin/uv"
    (requirements,) = cwd.glob("mlruns/**/requirements.txt")
    shell(
        f"{uv} venv -q --python {sys.executable} bare && {uv} pip install -q --python bare -r {requirements}"
    )
    port = free_port()
    _, *arguments = shlex.split(serve.replace("5002", str(port)))
    with serving(cwd, "/usr/bin/env", f"PATH={cwd}/bare/bin:{os.defpath}", "mlflow", *arguments, port=port):
        (answer,) = json.loads(shell(curl.replace("5002", str(port))))["predictions"]
        row = json.loads(shlex.split(curl)[-1])["dataframe_records"][0]
        assert "inputs is hue" in refusal(port, {name: cell for name, cell in row.items() if name != "hue"})
        assert "column hue: 'red' is not a number" in refusal(port, row | {"hue": "red"})
    pd.DataFrame([row]).to_csv(cwd / "row.csv", index=False)
    shell("macml-predict run=run input=row.csv output=out.csv")
    assert_same(pd.DataFrame([answer]), pd.read_csv(cwd / "out.csv", dtype={"id": str, "class": str}))
    shell(*shown(page, "Train it further"))
