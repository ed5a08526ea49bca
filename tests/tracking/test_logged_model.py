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
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from data.samples import house_rows, write_images, write_table
from PIL import Image

import device
from harness import TESTS, finish, free_port, macml_run, serving, shown, start, train
from macml.runner.records.job import Job
from macml.runner.tracking.mlflow.own_code import own_code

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
    job = [
        "data=table",
        "data.path=houses.csv",
        "data.target=garden",
        "model=custom",
        "model._target_=mine.build",
    ]
    run = train(tmp_path, *job, "train.epochs=2")
    assert re.search(r"carries your code: .*parts/layers.py", run.screen), run.screen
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


SCRIPT = """
import keras, numpy as np
FACTOR = 2.0
x = np.random.default_rng(0).random((8, 3), "float32")

class Scaled(keras.layers.Layer):
    def call(self, x):
        return x * FACTOR

model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, "relu"), Scaled()])
model.compile("sgd", "mse")
model.fit(x, np.ones((8, 4)), verbose=0)
np.savez("arrays.npz", x=x, y=model.predict(x, verbose=0))
"""


@tensorflow
@full
def test_a_scripts_model_takes_and_gives_arrays(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    run, _ = macml_run(tmp_path, "script.py", settings=())
    with np.load(tmp_path / "arrays.npz") as arrays:
        np.testing.assert_allclose(logged_answers(run, arrays["x"])[0], arrays["y"], atol=1e-6)


def code_of(root, *objects, **arguments):
    with zipfile.ZipFile(root / "model.keras", "w") as archive:
        layers = [{"module": module, "class_name": name, "config": {}} for module, name in objects]
        archive.writestr("config.json", json.dumps(layers))
    job = Job("script" if "script" in arguments else "train", arguments, "a job", directory=str(root))
    return own_code(job, root / "model.keras")


@pytest.mark.parametrize(
    ("line", "is_carried"),
    [
        ('API_KEY = "abcdef123456"', False),
        ('import os; os.environ["HF_TOKEN"] = "abcdef123456"', False),
        ('URL = "https://me:abcdef123456@host/x"', False),
        ('TEXT = "from-the-environment"', False),
        ('import os; TOKEN = os.environ["HF_TOKEN"]', True),
        ('pad_token = "<padding>"; NAMES = ("query", "key", "values")', True),
    ],
)
def test_a_module_with_a_secret_is_left_out(tmp_path, monkeypatch, line, is_carried):
    monkeypatch.setenv("HUB_TOKEN", "from-the-environment")
    write_project(tmp_path)
    (tmp_path / "parts/sizes.py").write_text(f"import scipy.special\n{line}")
    code = code_of(tmp_path, ("parts.layers", "Scaled"), model={"_target_": "mine.build"})
    assert set(code.carried) == {"mine", "parts", "parts.layers", *["parts.sizes"] * is_carried}
    assert ("parts.sizes, which holds a secret" in " ".join(code.sentences)) != is_carried
    assert code.libraries == {"keras", "scipy"}


def test_stock_layers_need_no_code_and_a_scripts_work_is_never_carried(tmp_path):
    write_project(tmp_path)
    assert not code_of(tmp_path, ("keras.layers", "Dense"), model={"_target_": "mine.build"}).imports
    (script := tmp_path / "script.py").write_text(SCRIPT)
    (_, source) = code_of(tmp_path, (None, "Scaled"), script=str(script)).carried["script_layers"]
    assert (b"FACTOR = 2.0" in source, b"default_rng" in source) == (True, False)
    script.write_text(SCRIPT.replace("2.0", "read_it()"))
    code = code_of(tmp_path, (None, "Scaled"), script=str(script))
    assert (code.carried, code.undefined) == ({}, ["Scaled"])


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
