import json
import subprocess
from pathlib import Path

import pytest

from harness import PATIENCE_SECONDS, Run, command, environment

pytestmark = pytest.mark.tensorflow

SAMPLES = Path(__file__).parent / "samples"
QUIET = ("mlflow.enabled=false",)


def macml_run(cwd, script, *argv, settings=QUIET, faults=None):
    cwd.mkdir(exist_ok=True)
    line = [command("macml-run"), "--out", "run", *(f"--set={item}" for item in settings), str(script), *argv]
    options = {"cwd": cwd, "env": environment(cwd, faults), "timeout": PATIENCE_SECONDS}
    done = subprocess.run(line, input="one\ntwo\n", capture_output=True, text=True, **options)
    return Run(cwd, cwd / "run", done.returncode, done.stderr), done.stdout


@pytest.mark.legacy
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
    assert logged.data.metrics["loss"] == logged.data.metrics["fit_1/loss"] == run.summary["metrics"]["loss"]
    assert (run.folder / "model.keras").exists()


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


@pytest.mark.full
def test_a_call_that_cannot_be_checked_says_so(tmp_path):
    script = tmp_path / "unchecked.py"
    script.write_text(
        "import keras, numpy as np, tensorflow as tf\n"
        "noisy = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: tf.random.normal(tf.shape(x)))])\n"
        "noisy.compile(jit_compile=False); x = np.ones((4, 2), 'float32')\n"
        "noisy.predict(x, verbose=0); noisy.predict(((x,) for _ in range(3)), verbose=0)\n"
    )
    run, _ = macml_run(tmp_path, script, faults={})
    assert run.exit_status == 0, run.screen
    assert "draws random numbers" in run.screen and "on a generator are not checked" in run.screen
