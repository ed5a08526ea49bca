"""Real MLX, on its CPU. The right answer is always TensorFlow's on the CPU."""

import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from harness import Run, environment, finish, macml_run, start, train, wait_for, workers_of
from macml.callbacks.measuring.footprint import footprint_mb
from macml.runner.tracking.terminal import doctor_page

pytestmark = pytest.mark.tensorflow
full = pytest.mark.full

HERE = Path(__file__).parent
UNDER_MLX = "fallback.start_with=[mlx]"
QUIET = ["mlflow.enabled=false", "fallback.race=false"]
EMPTY_CHECK_UP = {"stack": {}, "probes": [], "remembered": [], "problems": [], "healthy": True}


def job(model, epochs=3):
    return [
        "model=custom",
        f"model._target_=worker.backends.movable.{model}",
        "optimizer=sgd",
        f"train.epochs={epochs}",
    ]


def path_of(run):
    return [(one["device"], one["engine"], one["fault"] and one["fault"]["kind"]) for one in run.attempts]


def assert_ends_as_on_the_cpu(run, overrides):
    assert (run.exit_status, run.summary["verified"]) == (0, True), run.screen
    cpu = train(run.cwd / "cpu", *overrides, "device=cpu", "mlflow.enabled=false")
    for name in ("loss", "val_loss"):
        assert run.summary["metrics"][name] == pytest.approx(cpu.summary["metrics"][name], rel=1e-3)
    return cpu


@pytest.mark.parametrize("model", ["mlp", *(pytest.param(name, marks=full) for name in ("cnn", "lstm"))])
def test_a_run_moves_from_a_failing_gpu_to_mlx_and_on_to_the_cpu(tmp_path, model):
    # From a saved model, since a GPU draws other first weights than the CPU.
    first = train(tmp_path / "first", *job(model, 1), *QUIET, "device=cpu")
    saved = ["model=saved", f"model.path={first.folder / 'model.keras'}", "optimizer=sgd", "train.epochs=5"]
    settings = ["fallback.race=false", "fallback.start_with=[fusion_off]", "checkpoint.every_seconds=0.05"]
    run = train(
        tmp_path, *saved, *settings, faults={"metal": True, "segfault": {"step": 20}, "mlx": {"abort": 50}}
    )
    assert path_of(run) == [
        *[("gpu", "tensorflow", "native_crash")] * 2,
        ("gpu", "mlx", "command_buffer"),
        ("cpu", "tensorflow", None),
    ], run.screen
    assert 0 < run.attempts[2]["first_step"] < run.attempts[3]["first_step"] < run.summary["steps"]
    assert_ends_as_on_the_cpu(run, saved)
    assert len(run.mlflow_runs()) == 1


@full
@pytest.mark.parametrize(
    ("faults", "overrides", "kinds"),
    [
        ({"wrong_relu": 0}, [], ["wrong_result"]),
        ({"oom": 40}, ["checkpoint.every_seconds=1000"], ["out_of_memory"]),
        ({"hang": 40}, ["monitor.hang_seconds=3"], ["hang"] * 2),
    ],
    ids=["wrong relu", "out of memory", "hang"],
)
def test_a_fault_of_mlx_leads_on_to_the_cpu(tmp_path, faults, overrides, kinds):
    run = train(tmp_path, *job("mlp"), *QUIET, UNDER_MLX, *overrides, faults={"mlx": faults})
    assert (run.faults, run.final_plan) == (kinds, ("cpu", ["cpu"])), run.screen
    assert_ends_as_on_the_cpu(run, job("mlp"))


@full
def test_a_leak_in_the_child_is_a_leak_of_the_run(tmp_path):
    limit = "monitor.memory_limit_mb=1800"
    run = train(tmp_path, *job("mlp", 4), *QUIET, UNDER_MLX, limit, faults={"mlx": {"leak": 10}})
    assert set(run.faults) == {"leak"}, run.screen
    assert_ends_as_on_the_cpu(run, job("mlp", 4))


@full
def test_an_op_of_tensorflows_sends_the_model_to_the_cpu(tmp_path):
    run = train(tmp_path, *job("tensorflow_relu"), *QUIET, UNDER_MLX)
    assert path_of(run) == [("cpu", "mlx", "unportable"), ("cpu", "tensorflow", None)], run.screen
    assert "its Dense layer uses an op of TensorFlow" in run.screen
    assert assert_ends_as_on_the_cpu(run, job("tensorflow_relu")).weights_digest == run.weights_digest


@full
@pytest.mark.parametrize(
    ("case", "why"),
    [
        ("strings", "hold strings"),
        ("own step", "its own train_step"),
        ("tape", "GradientTape"),
        ("eager", "run eagerly"),
        ("variable", "not the model's"),
        ("draws", "tf.random"),
    ],
)
def test_a_script_that_cannot_move_says_why_and_runs_on_the_cpu(tmp_path, case, why):
    run, printed = macml_run(tmp_path, HERE / "obstacles.py", case, settings=[*QUIET, UNDER_MLX])
    assert (run.faults, run.final_plan, why in run.screen) == (["unportable"], ("cpu", ["cpu"]), True), (
        run.screen
    )
    plain = subprocess.check_output([sys.executable, HERE / "obstacles.py", case], text=True)
    assert float(printed) == pytest.approx(float(plain), rel=1e-5)


@full
def test_a_scripts_callbacks_see_and_change_the_true_state(tmp_path):
    run, printed = macml_run(tmp_path, HERE / "script.py", settings=[*QUIET, UNDER_MLX])
    assert (path_of(run), run.summary["verified"]) == ([("cpu", "mlx", None)], True), run.screen
    assert "cannot run under MLX" not in run.screen
    ours, plain = (
        json.loads(printed),
        json.loads(subprocess.check_output([sys.executable, HERE / "script.py"])),
    )
    assert ours.keys() == plain.keys()
    for name, values in plain.items():
        np.testing.assert_allclose(ours[name], values, rtol=1e-3, atol=1e-4, err_msg=name)


@full
def test_a_plugin_that_cannot_load_leaves_the_gpu_to_mlx_and_that_is_remembered(tmp_path):
    overrides = [*job("mlp"), *QUIET, "device=gpu", "train.metrics=[f1_score,auc]"]
    faults = {"load_error": True, "mlx": {}}
    run = train(tmp_path, *overrides, faults=faults)
    assert path_of(run) == [("gpu", "tensorflow", "plugin_load"), ("gpu", "mlx", None)], run.screen
    cpu = assert_ends_as_on_the_cpu(run, overrides)
    assert run.summary["metrics"] == pytest.approx(cpu.summary["metrics"], rel=2e-3)
    assert path_of(train(tmp_path, *overrides, faults=faults, folder="again")) == [("gpu", "mlx", None)]

    np.save(tmp_path / "x.npy", np.random.default_rng(0).random((40, 64), "float32"))
    tables = []
    for name, plan in (("mlx", UNDER_MLX), ("cpu", "device=cpu")):
        line = ["run=run", "input=x.npy", f"output={name}.csv", f"hydra.run.dir=by-{name}", plan]
        done = finish(start(tmp_path, *line, program="macml-predict"), tmp_path, f"by-{name}")
        assert [attempt["engine"] == "mlx" for attempt in done.attempts] == [name == "mlx"], done.screen
        tables.append(
            np.array(list(csv.reader((tmp_path / f"{name}.csv").read_text().splitlines()))[1:], float)
        )
    np.testing.assert_allclose(*tables, atol=1e-5)


@full
def test_where_the_maths_must_differ_the_run_is_checked_all_the_same_and_says_so(tmp_path):
    run = train(tmp_path, *job("random_embedding"), "optimizer=adam", *QUIET, UNDER_MLX)
    assert (path_of(run), run.summary["verified"]) == ([("cpu", "mlx", None)], True), run.screen
    assert "draw other numbers" in run.screen and "Adam squares an Embedding's gradient" in run.screen


@full
def test_the_child_dies_with_its_worker_even_if_it_cannot_notice(tmp_path):
    supervisor = start(tmp_path, "hydra.run.dir=run", *job("mlp", 100000), *QUIET, UNDER_MLX)
    wait_for(lambda: Run(tmp_path, tmp_path / "run").events("StepsEnded") or supervisor.poll() is not None)
    (child,) = workers_of(supervisor)[0].children()
    child.suspend()
    supervisor.kill()
    supervisor.wait()
    wait_for(lambda: footprint_mb(child.pid) is None)


@full
def test_a_signal_to_the_whole_group_saves_the_childs_state(tmp_path):
    supervisor = start(tmp_path, "hydra.run.dir=run", *job("mlp", 10**5), *QUIET, UNDER_MLX, process_group=0)
    wait_for(lambda: Run(tmp_path, tmp_path / "run").events("EpochEnded") or supervisor.poll() is not None)
    os.killpg(supervisor.pid, signal.SIGTERM)
    run = finish(supervisor, tmp_path)
    assert (run.exit_status, run.faults) == (143, []), run.screen
    assert run.events("CheckpointSaved")[-1]["step"] == run.summary["steps"]


@full
@pytest.mark.parametrize(
    ("mlx", "words", "end"),
    # An MLX whose very first sum aborts has no GPU, and is not raced.
    [({}, "; MLX takes", "cpu"), ({"abort": 3}, "MLX is out of the race", "cpu")],
)
def test_the_race_takes_all_three(tmp_path, mlx, words, end):
    faults = {"metal": True, "delay": {"amount": 30}, "mlx": {"slow": 0, **mlx}}
    process = start(tmp_path, "hydra.run.dir=run", *job("mlp", 10**5), "mlflow.enabled=false", faults=faults)
    wait_for(lambda: "to go." in (tmp_path / "screen.txt").read_text() or process.poll() is not None)
    process.terminate()
    run = finish(process, tmp_path)
    assert (run.faults, run.final_plan, words in run.screen) == (["slow"], (end, [end]), True), run.screen


@full
def test_mlx_that_is_slower_than_the_cpu_loses_its_own_race(tmp_path):
    line = ["hydra.run.dir=run", *job("mlp", 10**5), "mlflow.enabled=false", UNDER_MLX]
    process = start(tmp_path, *line, faults={"mlx": {"slow": 0}})
    wait_for(lambda: "to go." in (tmp_path / "screen.txt").read_text() or process.poll() is not None)
    process.terminate()
    run = finish(process, tmp_path)
    assert path_of(run) == [("gpu", "mlx", "slow"), ("cpu", "tensorflow", None)], run.screen


@full
def test_the_doctor_races_all_three(tmp_path):
    program = "import json; from macml.runner.api.probing import run_races; print(json.dumps(run_races()))"
    env = environment(tmp_path, {"metal": True, "mlx": {}})
    rows = json.loads(subprocess.check_output([sys.executable, "-c", program], env=env))
    assert "| a small MLP " in doctor_page.check_up({**EMPTY_CHECK_UP, "race": rows})
    assert len(rows) == 4 and all(rows[0][name] > 0 for name in ("cpu", "gpu", "mlx")), rows


def test_batches_of_many_lengths_fill_neither_the_cache_nor_the_limit_on_buffers():
    script = Path(__file__).with_name("varying_lengths.py")
    subprocess.run([sys.executable, script], env=os.environ | {"KERAS_BACKEND": "mlx"}, check=True)
