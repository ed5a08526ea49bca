import json
import signal
import subprocess
from pathlib import Path

import pytest

from harness import Run, command, environment, finish, macml_run, resume, start, wait_for

pytestmark = pytest.mark.tensorflow

SAMPLES = Path(__file__).parent / "samples"
CASES = Path(__file__).parents[1] / "calls" / "cases"
OTHER_LIBRARIES = Path(__file__).parents[4] / "build" / "other-libraries"
QUIET = ("mlflow.enabled=false",)


def test_a_restarted_script_ends_exactly_as_an_unbroken_one(tmp_path):
    script, settings = SAMPLES / "several_fits.py", ("seed=3", "checkpoint.every_seconds=0")
    unbroken, expected = macml_run(tmp_path / "unbroken", script, "--exit", settings=(*settings, *QUIET))
    assert unbroken.exit_status == 7, unbroken.screen
    assert json.loads(expected)["context"] == ["__main__", str(script), "one\n", "two\n"]

    run, printed = macml_run(tmp_path / "broken", script, "--die", settings=settings)
    assert (run.exit_status, run.faults) == (0, ["native_crash"]), run.screen
    assert [(event["fit"], event["first_step"]) for event in run.events("FitStarted")] == [
        (0, 0),
        (1, 0),
        (1, 40),
    ]
    assert json.loads(printed) == json.loads(expected)
    (logged,) = run.mlflow_runs()
    assert logged.data.metrics["loss"] == logged.data.metrics["fit_2/loss"] == run.summary["metrics"]["loss"]
    assert (run.folder / "model.keras").exists()


@pytest.mark.full
def test_a_script_that_does_not_repeat_itself_gets_no_old_weights(tmp_path):
    run, _ = macml_run(tmp_path, SAMPLES / "several_fits.py", "--die", "--other-data")
    assert (run.exit_status, "another model or other data" in run.screen) == (0, True), run.screen
    assert [(event["fit"], event["first_step"]) for event in run.events("FitStarted")] == [(0, 0), (1, 0)] * 2


def test_a_scripts_except_cannot_swallow_a_fault_and_its_own_mlflow_runs_end(tmp_path):
    script = tmp_path / "careless.py"
    script.write_text(
        "import keras, mlflow, numpy as np\n"
        "mlflow.set_experiment('mine'); mlflow.start_run(run_name='mine')\n"
        "model = keras.Sequential([keras.layers.Dense(1)]); model.compile('sgd', 'mse', jit_compile=True)\n"
        "try: mlflow.log_metric('loss', model.fit(np.ones((8, 2)), np.ones(8), verbose=0).history['loss'][0])\n"
        "except: print('swallowed')\n"
        "open('unclosed.txt', 'w').write('kept'); raise KeyError('mine')\n"
    )
    run, printed = macml_run(tmp_path, script, settings=(), faults={})
    assert (run.exit_status, run.faults, printed) == (1, ["xla_unsupported", "user_error"], ""), run.screen
    assert run.screen.strip().endswith("KeyError: 'mine'")
    assert (tmp_path / "unclosed.txt").read_text() == "kept"
    own = [logged for logged in run.mlflow_runs() if logged.info.run_name == "mine"]
    assert [(logged.info.status, list(logged.data.metrics)) for logged in own] == [
        ("FINISHED", ["loss"]),
        ("KILLED", []),
    ]


@pytest.mark.parametrize("debug", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_script_starts_before_a_new_store_is_made_but_cannot_open_it_half_made(tmp_path, debug):
    (tmp_path / "early.py").write_text(
        "import sqlite3\n"
        "print(*sqlite3.connect('mlflow.db').execute('select name from experiments').fetchone())\n"
    )
    run, printed = macml_run(tmp_path, "early.py", settings=[f"debug={debug}"])
    assert (run.exit_status, printed) == (0, "Default\n"), run.screen
    assert (run.events("AttemptStarted")[0]["time"] < run.events("Tracked")[0]["time"]) != debug
    assert not (run.folder / ".new-store").exists()


def test_a_predict_loop_outlives_a_leak(tmp_path):
    settings = (*QUIET, "monitor.memory_limit_mb=2000", "fallback.race=false")
    leak = {"leak": {"step": 244, "relu": 1, "amount": 75}}
    run, printed = macml_run(
        tmp_path, SAMPLES / "workloads.py", "predict_loop", settings=settings, faults=leak
    )
    assert (run.exit_status, set(run.faults), run.final_plan[0]) == (0, {"leak"}, "cpu"), run.screen
    assert float(printed.split()[-1]) > 0.85


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py"], "does not exist"),
        (["--set", "devise=cpu", __file__], "Did you mean device?"),
        ([], "name the"),
    ],
)
def test_a_bad_command_exits_2(tmp_path, arguments, words):
    done = subprocess.run([command("macml-run"), *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, words in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_ctrl_c_reaches_a_script_that_has_no_fit_call(tmp_path):
    run, printed = macml_run(tmp_path, CASES / "ctrl_c_save.py")
    assert (run.exit_status, printed) == (0, "RESULT saved on Ctrl-C\n")


@pytest.mark.full
def test_ctrl_c_leaves_fit_as_keyboard_interrupt_once_the_checkpoint_is_safe(tmp_path):
    (tmp_path / "s.py").write_text(
        "import glob, os, keras, numpy as np\n"
        "model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]); model.compile('sgd', 'mse')\n"
        "stop = keras.callbacks.LambdaCallback(\n"
        "    on_epoch_end=lambda *_: setattr(model, 'stop_training', os.path.exists('enough')))\n"
        "try: model.fit(np.ones((640, 2)), np.ones(640), epochs=10**6, verbose=0, callbacks=[stop])\n"
        "except KeyboardInterrupt: print('caught', max(glob.glob('run/checkpoints/*'))[-13:-4]); raise\n"
    )
    process = start(tmp_path, "--out=run", "--set=mlflow.enabled=false", "s.py", program="macml-run")
    wait_for(lambda: Run(tmp_path, tmp_path / "run").events("EpochEnded"))
    process.send_signal(signal.SIGINT)
    run = finish(process, tmp_path)
    assert (run.exit_status, f"caught {run.summary['steps']:09d}" in run.screen) == (130, True), run.screen
    (tmp_path / "enough").touch()
    assert resume(tmp_path).exit_status == 0


def test_a_module_runs_with_its_arguments_and_imports_what_it_likes(tmp_path):
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool" / "__main__.py").write_text(
        "import sys; print(__name__, sys.argv[1:], 'numpy' in sys.modules)"
    )
    run, printed = macml_run(tmp_path, "-m", "tool", "--out", "-m", "x")
    assert (run.exit_status, printed) == (0, "__main__ ['--out', '-m', 'x'] False\n"), run.screen


def test_a_notebook_runs_its_cells_and_its_magics(tmp_path):
    sources = [
        "%env MINE=set\n!echo shell",
        "import os\n%time found = os.environ['MINE']",
        "found * 2",
        "1 / 0",
        "'no'",
    ]
    cells = [
        {"cell_type": "markdown", "source": "# A title"},
        *({"cell_type": "code", "source": s} for s in sources),
    ]
    (tmp_path / "book.ipynb").write_text(json.dumps({"cells": cells}))
    run, printed = macml_run(tmp_path, "book.ipynb")
    assert ("shell" in printed, "'setset'" in printed, "'no'" in printed) == (True, True, False), run.screen
    assert (run.faults, run.screen.strip().endswith("ZeroDivisionError: division by zero")) == (
        ["user_error"],
        True,
    )


def with_other_libraries(cwd, faults=None):
    path = environment(cwd, faults)["PYTHONPATH"]
    assert OTHER_LIBRARIES.is_dir(), "make test-full installs tf-keras and JAX there"
    return f"{path}:{OTHER_LIBRARIES}"


@pytest.mark.full
def test_tf_keras_is_chosen_by_the_scripts_first_line_and_is_guarded(tmp_path):
    text = (CASES / "legacy_keras_env.py").read_text().replace("layers.Dense(1, ", "layers.Dense(1, 'relu', ")
    (tmp_path / "s.py").write_text(text.replace("tf.ones((8, 2))", "tf.random.normal((8, 2))"))
    faults = {"metal": True, "wrong_relu": True}
    run, printed = macml_run(
        tmp_path, "s.py", faults=faults, PYTHONPATH=with_other_libraries(tmp_path, faults)
    )
    assert printed.split()[1:] == [
        "tf_keras.src.engine.sequential",
        "tf_keras.src.layers.core.dense",
        "trained",
    ]
    assert (run.faults, run.final_plan[0], run.summary["verified"]) == (["wrong_result"], "gpu", True), (
        run.screen
    )


@pytest.mark.full
@pytest.mark.parametrize(
    ("backend", "asks_for_the_gpu", "device"),
    [
        ("jax", "os.environ['JAX_PLATFORMS'] = 'METAL'; import keras, jax", "jax.numpy.ones(2).devices()"),
        ("mlx", "import keras, mlx.core as mx; mx.set_default_device(mx.gpu)", "mx.default_device()"),
    ],
)
def test_on_the_cpu_another_back_end_cannot_ask_for_the_gpu(tmp_path, backend, asks_for_the_gpu, device):
    (tmp_path / "s.py").write_text(f"import os\n{asks_for_the_gpu}\nprint({device})")
    options = {
        "settings": ["mlflow.enabled=false", "device=cpu"],
        "faults": {"mlx": {}},
        "KERAS_BACKEND": backend,
    }
    run, printed = macml_run(tmp_path, "s.py", PYTHONPATH=with_other_libraries(tmp_path), **options)
    assert (run.exit_status, "cpu" in printed.lower()) == (0, True), run.screen + printed


@pytest.mark.full
def test_another_back_end_gets_restarts_and_runs_on_the_cpu(tmp_path):
    (tmp_path / "s.py").write_text(
        "import os; os.environ['KERAS_BACKEND'] = 'jax'\n"
        "import keras, numpy as np\n"
        "model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]); model.compile('sgd', 'mse')\n"
        "model.fit(np.ones((64, 2)), np.ones(64), epochs=3, verbose=0)\n"
        "if not os.path.exists('run/logs/attempt-3.log'): os.abort()\n"
        "print(keras.backend.backend())\n"
    )
    run, printed = macml_run(tmp_path, "s.py", PYTHONPATH=with_other_libraries(tmp_path))
    assert (printed, run.faults, run.summary["steps"]) == ("jax\n", ["unchecked", "native_crash"], 6), (
        run.screen
    )
    assert (run.summary["verified"], run.final_plan[0], "Keras runs on jax" in run.screen) == (
        True,
        "cpu",
        True,
    )
