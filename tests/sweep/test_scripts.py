"""`macml-run --sweep`. Scripts with no TensorFlow show what the sweep does, and a few with it show the numbers."""

import json
import signal
import subprocess
import sys

import nbformat
import pytest

from harness import Run, contents, environment, finish, results, start, wait_for
from macml.runner import BadInput, machine
from macml.runner.cli import run as macml_run
from macml.runner.cli import train

WRITES = """
import os, random, sys
RATE = 0.5
unused = 1
twice = 2 * RATE
found = os.path.exists("model.h5")
open("model.h5", "w").write(str(RATE))
log = open("log.txt", "a"); print(RATE, file=log)  # It is never closed.
lines, drawn, epochs = len(open("log.txt").readlines()), random.random(), 3
loss = twice + found + float(sys.argv[1] if sys.argv[1:] else 0)
"""


@pytest.fixture
def sweep(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.py").write_text(WRITES)
    (tmp_path / "log.txt").write_text("earlier\n")

    def run(*line, objective="loss", mlflow=False):
        settings = [
            f"--set=mlflow.enabled={mlflow}",
            *[f"--set=sweep.objective={objective}"] * bool(objective),
        ]
        status, screen = macml_run.run(["--out=sweep", *settings, *line]), capfd.readouterr()
        return Run(tmp_path, tmp_path / "sweep", status, screen.out + screen.err)

    return run


def column(run, *names):
    return [tuple(row[name] for name in names) for row in results(run.folder)]


@pytest.mark.parametrize(
    ("code", "arguments", "typed"),
    [
        ("import sys\ngot = sys.argv[1]", ["{release}"], ["2.1", "2.10", "1e-3", "[1.50,2]"]),
        ("release = '1.0'\ngot = release", [], ["2.1", "2.10", "true"]),
    ],
    ids=["an argument", "a string constant"],
)
def test_a_script_that_takes_text_gets_each_value_as_it_was_typed(sweep, tmp_path, code, arguments, typed):
    (tmp_path / "s.py").write_text(f"{code}\nopen('got.txt', 'w').write(got)\nloss = len(got)")
    run = sweep(f"--sweep=release={','.join(typed)}", "s.py", *arguments)
    got = {
        row["release"]: (run.folder / row["trial"] / "files/got.txt").read_text()
        for row in results(run.folder)
    }
    assert got == {value: value for value in typed}, run.screen


def test_each_trial_meets_the_same_disk_and_keeps_what_it_wrote(sweep, tmp_path):
    before = contents(tmp_path)
    run = sweep("--sweep=RATE=2,1", "--sweep=epochs=1,2", "s.py")
    assert column(run, "RATE", "epochs", "loss") == [
        ("1", "1", "2.0"),
        ("1", "2", "2.0"),
        ("2", "1", "4.0"),
        ("2", "2", "4.0"),
    ]
    assert contents(tmp_path) == before
    assert contents(run.folder / results(run.folder)[0]["trial"] / "files") == {
        "model.h5": b"1",
        "log.txt": b"earlier\n1\n",
    }
    assert "epochs changed no score" in run.screen and "RATE changed" not in run.screen
    assert (
        "--set mlflow.enabled=False --set sweep.objective=loss --sweep RATE=1 --sweep epochs=1 s.py"
        in run.screen
    )

    assert train.run(["resume=sweep", "sweep.objective=drawn", "RATE=3", "epochs=1"]) == 0
    assert (len(results(run.folder)), len(set(column(run, "drawn")))) == (5, 1)


EDITS_ITS_MODULES = """
import os, helper
RATE = 1
os.system("sed -i.orig s/1/5/ helpe?.py lat?.py")  # As the user would, while the sweep is going.
if RATE > 1: import late
loss = RATE * helper.WEIGHT * (late.WEIGHT if RATE > 1 else 1)
"""


def test_all_trials_run_the_version_that_the_sweep_began_with(sweep, tmp_path):
    (tmp_path / "s.py").write_text(EDITS_ITS_MODULES)
    for name in ("helper.py", "late.py"):
        (tmp_path / name).write_text("WEIGHT = 1")
    assert column(sweep("--sweep=RATE=1,2", "s.py"), "loss") == [("1.0",), ("2.0",)]
    (tmp_path / "s.py").write_text(EDITS_ITS_MODULES + "loss += 0.5")
    run = sweep("--sweep=RATE=3", "s.py")
    assert (column(run, "loss")[-1], "run the stored version" in " ".join(run.screen.split())) == (
        ("3.0",),
        True,
    )
    assert (run.folder / "2/source/late.py").read_text() == "WEIGHT = 1"
    run = sweep("--sweep=RATE=4", "--set=checkpoint.allow_changed_model=true", "s.py")
    assert column(run, "loss")[-1] == ("100.5",), run.screen


FETCHES = """
import os, random
RATE = 1
def fetch(name, byte=b"x"):
    os.makedirs(os.path.dirname(name), exist_ok=True); open(name, "wb").write(byte * 300_000); print("fetched", name)
if not os.path.exists("data/set.bin"): fetch("data/set.bin")
if not os.path.exists("drawn/set.bin"): fetch("drawn/set.bin", random.randbytes(1))
if not os.path.exists("cache/set.bin"): fetch("cache/set.bin", bytes([RATE]))
loss = open("cache/set.bin", "rb").read()[0]
"""


def test_only_a_download_that_no_swept_value_reaches_is_shared(sweep, tmp_path):
    (tmp_path / "s.py").write_text(FETCHES)
    run = sweep("--sweep=RATE=1,2", "s.py")
    assert column(run, "loss") == [("1.0",), ("2.0",)], run.screen
    assert [run.screen.count(f"fetched {name}") for name in ("data", "drawn", "cache")] == [1, 2, 2]
    assert [path.parent.name for path in tmp_path.glob("*/set.bin")] == ["data"]
    assert (run.folder / "0/files/drawn/set.bin").samefile(run.folder / "1/files/drawn/set.bin")


@pytest.mark.full
def test_no_trial_reads_the_rows_that_another_has_left_in_an_open_database(sweep, tmp_path):
    (tmp_path / "s.py").write_text(
        "import sqlite3\nVALUE = 1\ndb = sqlite3.connect('runs.db'); db.execute('pragma journal_mode=wal')\n"
        "db.execute('create table if not exists t (x)'); db.execute('insert into t values (?)', [VALUE])\n"
        "db.commit(); loss = db.execute('select sum(x) from t').fetchone()[0]"
    )
    assert column(sweep("--sweep=VALUE=1,2", "s.py"), "loss") == [("1.0",), ("2.0",)]
    assert not list(tmp_path.glob("runs.db*"))


@pytest.mark.full
@pytest.mark.tensorflow
def test_no_trial_reads_the_dataset_cache_of_another(sweep, tmp_path):
    (tmp_path / "s.py").write_text(
        "import tensorflow as tf\nVALUE = 1\n"
        "loss = list(tf.data.Dataset.from_tensors(VALUE).cache('set.cache').as_numpy_iterator())[0]"
    )
    assert column(sweep("--sweep=VALUE=1,2", "s.py"), "loss") == [("1.0",), ("2.0",)]
    assert not list(tmp_path.glob("set.cache*"))


def test_a_module_its_arguments_and_its_spawned_children(sweep, tmp_path):
    (tmp_path / "tool.py").write_text(
        "import multiprocessing, sys\nSIZE = (1, 1)\ndef area(): return SIZE[0] * SIZE[1]\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        loss = pool.apply(area) + float(sys.argv[1][4:])\n"
    )
    run = sweep("--sweep=SIZE=[2,3]", "--sweep=x=0.5,1e-2", "-m", "tool", "--x={x}")
    assert column(run, "x", "loss") == [("1e-2", "6.01"), ("0.5", "6.5")], run.screen


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (
            ["--sweep=RAT=1,2"],
            r"Did you mean RATE\? These would do: RATE, unused, epochs, learning_rate, batch_size",
        ),
        (["--sweep=again=1,2"], r"more than once \(lines 11, 12\)"),
        (["--sweep=batch_size=8,0.5"], "whole number"),
        (["--sweep=RATE"], "cannot be read"),
        (["--sweep=RATE=1,2", "--set=train.epochs=2"], "does not take train.epochs"),
        (["--sweep=RATE=1,2", "--set=device=cpu,gpu"], "one value"),
        (["--sweep=RATE=1,2", "--set=sweep.repeats=0"], "sweep.repeats must be"),
        (["--sweep=RATE=1,2", "--set=sweep.refit=true"], "cannot apply"),
        (["--sweep=RATE=1,2", "--set=sweep.prune=true", "--set=sweep.objective=twice"], "only at their end"),
    ],
)
def test_what_cannot_apply_is_refused_before_any_trial(sweep, tmp_path, line, words):
    (tmp_path / "s.py").write_text(WRITES + "again = 1\nagain = 2")
    with pytest.raises(BadInput, match=words):
        sweep(*line, "s.py")
    assert not (tmp_path / "sweep").exists()


def test_a_killed_sweep_resumes_and_leaves_the_folder_as_it_found_it(sweep, tmp_path):
    wait = (
        "import time\nwhile RATE == 2 and not os.path.exists('sweep/go'): print('waiting'); time.sleep(0.05)"
    )
    (tmp_path / "s.py").write_text(WRITES + wait)
    before, line = contents(tmp_path), ["--sweep=RATE=1,2,3", "s.py"]
    settings = ["--out=sweep", "--set=mlflow.enabled=False", "--set=sweep.objective=loss"]
    process = start(tmp_path, *settings, *line, program="macml-run")
    wait_for(lambda: "waiting" in (tmp_path / "screen.txt").read_text())
    process.send_signal(signal.SIGKILL)
    finish(process, tmp_path)
    (tmp_path / "sweep/go").touch()
    run = sweep(*line)
    assert column(run, "loss", "attempts") == [("2.0", "1"), ("4.0", "2"), ("6.0", "1")]
    assert contents(tmp_path) == before


@pytest.mark.full
def test_trials_that_write_take_turns_and_a_search_works(sweep, tmp_path):
    (tmp_path / "s.py").write_text(
        WRITES + "import time; time.sleep(0.5); assert open('model.h5').read() == str(RATE)"
    )
    parallel = ["--set=hydra/launcher=joblib", "--set=hydra.launcher.n_jobs=2"]
    search = ["--set=hydra/sweeper=optuna", "--set=hydra.sweeper.n_trials=4", "--set=hydra.sweeper.n_jobs=4"]
    run = sweep(*parallel, *search, "--sweep=RATE=interval(0.0,1.0)", "s.py", mlflow=True)
    assert (run.exit_status, "take turns" in run.screen) == (0, True), run.screen
    assert [float(loss) / float(rate) for rate, loss in column(run, "RATE", "loss")] == [2.0] * 4
    children = [logged for logged in run.mlflow_runs() if "mlflow.parentRunId" in logged.data.tags]
    assert sorted(child.data.metrics["loss"] for child in children) == [
        float(loss) for (loss,) in column(run, "loss")
    ]


PLOTS = """
import matplotlib; matplotlib.use('module://window')
import matplotlib.pyplot as plt
plt.plot([3, 2]); plt.show()"""


def notebook(path, *sources):
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))), path)


@pytest.mark.full
def test_no_figure_waits_for_a_click(sweep, tmp_path):
    (tmp_path / "window.py").write_text("raise SystemExit('a window was opened')")
    (tmp_path / "s.py").write_text(f"{PLOTS}\nplt.plot([1]); loss = 1")
    run = sweep("--sweep=loss=2", "s.py")
    assert sorted(contents(run.folder / "0/figures")) == ["figure-1.png", "figure-2.png"], run.screen


def test_a_notebook_keeps_its_outputs_figures_and_errors(sweep, tmp_path):
    progress = "print('1/2', end=''); print('\\b\\b\\b\\r2/2')\ntwice"
    notebook(tmp_path / "n.ipynb", "%%time\nn = 1\ntwice = 2 * n", progress, PLOTS, "loss = 1 / n", "'last'")
    run = sweep("--sweep=n=0,4", "n.ipynb")
    assert (run.exit_status, column(run, "n", "loss")) == (1, [("4", "0.25"), ("0", "")]), run.screen
    failed, finished = (nbformat.read(run.folder / trial / "n.ipynb", 4) for trial in "01")
    nbformat.validate(failed)
    printed, result = finished.cells[1].outputs
    assert (printed.text, result.data["text/plain"], result.execution_count) == ("2/2\n", "8", 2)
    assert "image/png" in failed.cells[2].outputs[0].data
    assert (failed.cells[3].outputs[0].ename, failed.cells[4].outputs) == ("ZeroDivisionError", [])
    assert (run.folder / "0/n.ipynb").stat().st_mode & 0o077 == 0


BEFORE = """
import keras, numpy as np, tensorflow as tf
keras.utils.set_random_seed(0)
x = np.random.normal(size=(128, 4)).astype("float32"); y = np.abs(x).sum(1)
def build(units=8):
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(units, "relu"), keras.layers.Dense(1)])
"""
FIT = """
model = build({units}); model.compile(keras.optimizers.Adam({rate}), "mse", jit_compile=False)
history = model.fit(x, y, batch_size={batch}, epochs={epochs}, validation_split=0.25, verbose=0)
print("score", history.history["val_loss"][-1])
"""
FOLDS = """
scores = []
for held in np.split(np.arange(128), 2):
    model = build(); model.compile(keras.optimizers.SGD(@), "mse", jit_compile=False)
    model.fit(np.delete(x, held, 0), np.delete(y, held), epochs=2, verbose=0)
    scores.append(model.evaluate(x[held], y[held], verbose=0))
mean_error = np.mean(scores); print("score", mean_error)
"""


def fit(units=8, rate=0.01, batch=16, epochs=3):
    return FIT.format(units=units, rate=rate, batch=batch, epochs=epochs)


ARGPARSE = "import argparse; parser = argparse.ArgumentParser(); parser.add_argument('--lr', type=float)\n"
SHAPES = {  # The name, the script with @ for its value, the original value, and the swept ones.
    "only literals": ("learning_rate", fit(rate="@"), 0.01, [0.1]),
    "a literal batch size": ("batch_size", fit(batch="@"), 16, [8]),
    "argparse": ("lr", ARGPARSE + fit(rate="parser.parse_args().lr"), 0, [0.1]),
    "constants": ("HALF", "HALF = @; UNITS = 2 * HALF" + fit(units="UNITS"), 4, [2]),
    "a dict": ("params.lr", "params = {'lr': @}" + fit(rate="params['lr']"), 0.01, [0.1]),
    "its own folds": ("learning_rate", FOLDS, 0.01, [0.05]),
    "a notebook": ("EPOCHS", "EPOCHS = @" + fit(epochs="EPOCHS"), 3, [2]),
}


def under_python(cwd, source, *arguments):
    same_maths = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_NUM_INTRAOP_THREADS": str(machine.compute_threads())}
    line = [sys.executable, "-c", source, *arguments]
    done = subprocess.run(line, env=environment(cwd) | same_maths, capture_output=True, text=True, check=True)
    return float(done.stdout.split()[-1])


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(name, marks=pytest.mark.legacy if name == "only literals" else pytest.mark.full)
        for name in SHAPES
    ],
)
def test_a_trial_equals_the_file_edited_by_hand(sweep, tmp_path, shape):
    name, text, original, (value,) = SHAPES[shape]
    objective, arguments = "mean_error" * (shape == "its own folds"), ["--lr", "{lr}"] * (shape == "argparse")
    (tmp_path / "s.py").write_text(BEFORE + text.replace("@", str(original)))
    notebook(tmp_path / "n.ipynb", BEFORE, text.replace("@", str(original)))
    run = sweep(
        f"--sweep={name}={value}",
        "n.ipynb" if shape == "a notebook" else "s.py",
        *arguments,
        objective=objective,
    )
    right = under_python(
        tmp_path, BEFORE + text.replace("@", str(value)), *(word.format(lr=value) for word in arguments)
    )
    assert column(run, objective or "val_loss") == [(repr(right),)], run.screen


@pytest.mark.full
@pytest.mark.tensorflow
def test_pruning_and_faults_change_no_ranking(sweep, tmp_path):
    (tmp_path / "s.py").write_text(BEFORE + fit(epochs=6))
    line = [
        "--set=sweep.prune=true",
        "--set=fallback.race=false",
        "--sweep=learning_rate=1e-4,0.05,1e-2",
        "s.py",
    ]
    faults = {"abort": {"step": 9, "times": 1}, "wrong_relu": {"step": 20, "times": 1}}
    process = start(
        tmp_path, "--out=sweep", "--set=mlflow.enabled=false", *line, program="macml-run", faults=faults
    )
    run = finish(process, tmp_path, "sweep")
    assert column(run, "learning_rate", "status", "epochs") == [
        ("0.05", "finished", "6"),
        ("0.01", "pruned", "2"),
        ("0.0001", "pruned", "2"),
    ], run.screen
    assert {"native_crash", "wrong_result"} <= set(
        json.dumps(column(run, "faults")).replace('"', " ").split()
    )
    right = under_python(tmp_path, BEFORE + fit(rate=0.05, epochs=6))
    assert float(results(run.folder)[0]["val_loss"]) == pytest.approx(right, rel=1e-3)


@pytest.mark.full
@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("name", "cause"), [("learning_rate", "a schedule"), ("batch_size", "batched already")]
)
def test_a_built_in_name_with_no_effect_stops_the_sweep(sweep, tmp_path, name, cause):
    (tmp_path / "s.py").write_text(
        f"{BEFORE}rate = keras.optimizers.schedules.CosineDecay(0.1, 9)\n"
        "model = build(); model.compile(keras.optimizers.SGD(rate), 'mse')\n"
        "model.fit(tf.data.Dataset.from_tensor_slices((x, y)).batch(8))"
    )
    run = sweep(f"--sweep={name}=1,2", "s.py")
    assert (run.exit_status, cause in run.screen, column(run, "status")[1]) == (2, True, ("not run",)), (
        run.screen
    )
