"""Predictions under the same supervision as training."""

import csv

import numpy as np
import psutil
import pytest

import device
import macml.runner
from harness import environment, finish, start, train, wait_for

pytestmark = pytest.mark.tensorflow

ROWS = 4000


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run, an input, and the probabilities that the CPU gives it."""
    cwd = tmp_path_factory.mktemp("trained")
    run = train(cwd, "train.epochs=2", "mlflow.enabled=false")
    np.save(cwd / "x.npy", np.random.default_rng(0).random((ROWS, 8, 8, 1), "float32"))
    macml.runner.predict(run.folder, cwd / "x.npy", cwd / "cpu.npy", batch_size=8, overrides=["device=cpu"])
    return run.folder, cwd / "x.npy", np.load(cwd / "cpu.npy")


def predict(cwd, trained, output, *overrides, faults):
    folder, source, _ = trained
    arguments = [f"run={folder}", f"input={source}", f"output={output}", "batch_size=8", "hydra.run.dir=run"]
    return start(cwd, *arguments, *overrides, faults=faults, program="macml-predict")


def test_a_kill_loses_and_doubles_no_row(tmp_path, trained):
    every = "checkpoint.every_seconds=0"
    process = predict(tmp_path, trained, "out.csv", every, faults={"hang": {"relu": 300, "times": 1}})
    wait_for(lambda: any(int(path.stem[-9:]) > 50 for path in tmp_path.glob("run/checkpoints/fit-*.npz")))
    process.kill()
    process.wait()
    assert not (tmp_path / "out.csv").exists()

    run = finish(predict(tmp_path, trained, "out.csv", every, "device=cpu", faults={}), tmp_path)
    assert run.exit_status == 0, run.screen
    assert run.attempts[-1]["first_step"] > 0
    with (tmp_path / "out.csv").open() as file:
        header, *rows = csv.reader(file)
    assert header[:3] == ["id", "class", "probability_0"]
    assert [row[0] for row in rows] == [str(row) for row in range(ROWS)]
    np.testing.assert_allclose(np.array([row[2:] for row in rows], "float32"), trained[2], atol=1e-5)


def test_wrong_numbers_never_reach_the_output(tmp_path, trained):
    run = finish(predict(tmp_path, trained, "out.npy", faults={"bad_fusion": True}), tmp_path)
    assert (run.faults, run.final_plan) == (["wrong_result"], ("gpu", ["fusion_off"])), run.screen
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), trained[2], atol=1e-5)


def test_a_predictor_outlives_a_leak_of_75_mb_a_call(tmp_path, trained, monkeypatch, capfd):
    for name, value in environment(
        tmp_path, {"leak": {"relu": 1, "amount": 37.5}}
    ).items():  # Two Relus a call.
        monkeypatch.setenv(name, value)
    folder, source, expected = trained
    answers, peak = [], 0
    with macml.runner.Predictor(folder, ["monitor.memory_limit_mb=2000"]) as predictor:
        assert predictor.classes == list("0123456789")
        for batch in np.load(source).reshape(500, 8, 8, 8, 1):
            answers.append(predictor(batch))
            peak = max([peak, *map(megabytes, psutil.Process().children())])
        with pytest.raises(macml.runner.BadInput, match="shape"):
            predictor(np.zeros((2, 3)))
    assert "memory is leaking" in capfd.readouterr().err
    assert 1000 < peak < 2000
    np.testing.assert_allclose(np.concatenate(answers), expected, atol=1e-5)
    assert psutil.Process().children() == []


def test_no_wrong_answer_leaves_a_predictor_whose_gpu_turns_wrong(tmp_path, trained, monkeypatch):
    for name, value in environment(tmp_path, {"metal": True, "wrong_relu": {"relu": 40}}).items():
        monkeypatch.setenv(name, value)
    folder, source, expected = trained
    with macml.runner.Predictor(folder, ["fallback.race=false"]) as predictor:
        answers = [predictor(batch) for batch in np.load(source)[:480].reshape(60, 8, 8, 8, 1)]
    np.testing.assert_allclose(np.concatenate(answers), expected[:480], atol=1e-5)
    assert device.kernel_calls(tmp_path / "device-state")["Relu"] >= 40


def megabytes(process):
    try:
        return process.memory_info().rss / 2**20
    except psutil.NoSuchProcess:
        return 0


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [(["ouput=a.csv"], "Did you mean output?"), (["output=a.txt"], ".csv or an .npy"), ([], "needs output=")],
)
def test_a_bad_argument_exits_2_with_its_fix(tmp_path, arguments, hint):
    run = finish(start(tmp_path, "run=.", f"input={__file__}", *arguments, program="macml-predict"), tmp_path)
    assert (run.exit_status, hint in run.screen, "Traceback" in run.screen) == (2, True, False)


@pytest.mark.full
def test_wrong_rows_before_a_crash_are_not_taken_over_by_the_next_process(tmp_path, trained):
    faults = {"metal": True, "wrong_relu": {"relu": 200, "times": 1}, "abort": {"relu": 230, "times": 1}}
    run = finish(predict(tmp_path, trained, "out.npy", faults=faults), tmp_path)
    assert run.faults and run.summary["verified"], run.screen
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), trained[2], atol=1e-5)
