"""Sweeps of real workers: killed, side by side, and on a cluster."""

import os
import signal

import numpy as np
import pandas as pd
import pytest

from harness import Run, finish, free_port, results, serving, start, train, wait_for
from macml.runner.machine import compute_threads

pytestmark = pytest.mark.tensorflow

GRID = ["-m", "optimizer.learning_rate=1e-3,1e-2", "device=cpu", "hydra.sweep.dir=run"]
METRICS = ("optimizer.learning_rate", "loss", "accuracy", "val_loss", "val_accuracy")


def metrics(run):
    return [[row[name] for name in METRICS] for row in results(run.folder)]


def test_a_sweep_that_is_pruned_killed_and_resumed_ends_on_the_same_bits(tmp_path):
    job = [*GRID, "train.epochs=30", "model.dropout=0.2", "train.keep=best", "checkpoint.every_seconds=0.05"]
    unbroken = finish(start(tmp_path / "unbroken", *job, "mlflow.enabled=false"), tmp_path / "unbroken")
    process = start(tmp_path, *job, "sweep.prune=true")
    wait_for(lambda: Run(tmp_path, tmp_path / "run" / "1").events("CheckpointSaved"))
    process.kill()
    process.wait()

    run = finish(start(tmp_path, "resume=run"), tmp_path)
    winner, loser = results(run.folder)
    assert (run.exit_status, winner["status"], loser["status"]) == (0, "finished", "pruned"), run.screen
    tenth = Run(tmp_path, unbroken.folder / loser["trial"]).events("EpochEnded")[9]["metrics"]
    assert float(loser["val_loss"]) == tenth["val_loss"]
    assert metrics(run)[0] in metrics(unbroken)

    run = finish(start(tmp_path, "resume=run", "sweep.prune=false"), tmp_path)
    assert metrics(run) == metrics(unbroken)
    for trial in "01":
        assert (
            Run(tmp_path, run.folder / trial).weights_digest
            == Run(tmp_path, unbroken.folder / trial).weights_digest
        )
    assert [logged.info.status for logged in run.mlflow_runs()] == ["FINISHED"] * 3


def test_cross_validation_leaves_the_winners_answer_for_each_row(tmp_path):
    from sklearn import datasets, metrics, model_selection

    iris = datasets.load_iris(as_frame=True)
    table = iris.data.assign(kind=iris.target_names[iris.target], id=[f"{row:04}" for row in range(150)])
    table.to_csv(tmp_path / "iris.csv", index=False)
    job = ["data=table", "data.path=iris.csv", "data.target=kind", "data.folds=2", "train.epochs=3"]
    run = finish(start(tmp_path, *job, *GRID[2:], "train.batch_size=16", "mlflow.enabled=false"), tmp_path)
    answers = pd.read_csv(run.folder / "out_of_fold.csv", dtype={"id": str})

    folds = model_selection.StratifiedKFold(2, shuffle=True, random_state=0).split(table, table["kind"])
    for row, (_, held_out) in zip(results(run.folder), folds, strict=True):
        own = answers[answers["fold"] == int(row["fold"])]
        assert (
            own[["id", "true_class"]].values.tolist() == table.loc[held_out, ["id", "kind"]].values.tolist()
        )
        loss = metrics.log_loss(own["true_class"], own.filter(like="probability_"))
        assert loss == pytest.approx(float(row["val_loss"]), rel=1e-3)


@pytest.mark.full
def test_four_parallel_trials_in_an_empty_folder_lose_no_metric(tmp_path):
    parallel = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=4", "seed=0,1", "train.epochs=4"]
    run = finish(start(tmp_path, *GRID, *parallel), tmp_path)
    assert (run.exit_status, len(run.mlflow_runs())) == (0, 5), run.screen
    trials = [Run(tmp_path, run.folder / name) for name in "0123"]
    assert max(t.events("RunStarted")[0]["time"] for t in trials) < min(
        t.events("RunEnded")[0]["time"] for t in trials
    )
    for trial in trials:
        assert [step for step, _ in trial.curve("loss")] == sorted({*range(10, 181, 10), 45, 90, 135})
        assert trial.curve("val_accuracy")[-1][1] == trial.summary["metrics"]["val_accuracy"]
        assert trial.events("PlanApplied")[0]["threads"] == max(1, compute_threads() // 4)


@pytest.mark.full
def test_parallel_trials_are_pruned(tmp_path):
    parallel = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "train.epochs=3", "sweep.prune=true"]
    run = finish(start(tmp_path, *GRID, *parallel), tmp_path)
    ends = [(row["status"], row["epochs"]) for row in results(run.folder)]
    assert (run.exit_status, ends) == (0, [("finished", "3"), ("pruned", "1")]), run.screen


@pytest.mark.full
def test_parallel_trials_save_when_the_driver_is_told_to_stop(tmp_path):
    parallel = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "seed=0,1", "train.epochs=100000"]
    process = start(tmp_path, *GRID, *parallel, "mlflow.enabled=false")
    wait_for(lambda: all(Run(tmp_path, tmp_path / "run" / name).events("StepsEnded") for name in "01"))
    process.terminate()
    run = finish(process, tmp_path)
    statuses = [row["status"] for row in results(run.folder)]
    assert (run.exit_status, statuses) == (143, ["interrupted"] * 2 + ["not run"] * 2), run.screen


@pytest.mark.full
def test_the_lstm_grid_runs_under_group_k_fold(tmp_path):
    wave = np.sin(np.arange(240) / 3)
    pd.DataFrame({"y": wave, "g": np.repeat(list("abcd"), 60)}).to_csv(tmp_path / "s.csv", index=False)
    one = ["model.units=4", "model.layers=1", "model.dropout=0.2", "data.folds=2", "train.epochs=1"]
    table = [
        "data.path=s.csv",
        "data.target=y",
        "data.group=g",
        "hydra.sweep.dir=run",
        "mlflow.enabled=false",
    ]
    run = finish(start(tmp_path, "+experiment=lstm_grid", *one, *table), tmp_path)
    assert [row["status"] for row in results(run.folder)] == ["finished"] * 2, run.screen
    answers = pd.read_csv(run.folder / "out_of_fold.csv")
    assert answers["true_y"].to_numpy() == pytest.approx(wave[answers["id"]], abs=1e-6)
    assert answers.groupby(answers["id"] // 60)["fold"].nunique().tolist() == [1] * 4


@pytest.mark.full
def test_a_cluster_finishes_the_sweep_after_losing_a_worker(tmp_path):
    import mlflow

    scheduler, tracking = free_port(), free_port()
    address, uri, local = (
        f"tcp://127.0.0.1:{scheduler}",
        f"http://127.0.0.1:{tracking}",
        ["--host", "127.0.0.1"],
    )
    worker = ["worker", address, *local, "--resources", "GPU=1", "--no-dashboard"]
    x = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
    for machine in ("driver", "lost", "kept"):
        (tmp_path / machine).mkdir()
        np.savez(tmp_path / machine / "data.npz", x=x, y=(x[:, 0] > 0).astype("int32"))
    with (
        serving(
            tmp_path / "store", "mlflow", "server", *local, "--port", tracking, "--workers", 1, port=tracking
        ),
        serving(
            tmp_path / "hub",
            "dask",
            "scheduler",
            *local,
            "--port",
            scheduler,
            "--no-dashboard",
            port=scheduler,
        ),
        serving(tmp_path / "lost", "dask", *worker) as lost,
        serving(tmp_path / "kept", "dask", *worker),
    ):
        client, cwd = mlflow.MlflowClient(uri), tmp_path / "driver"
        cluster = ["hydra/launcher=dask", f"hydra.launcher.address={address}", f"mlflow.tracking_uri={uri}"]
        process = start(cwd, *GRID, "data=arrays", "data.path=data.npz", "train.epochs=3", *cluster)

        def trials():
            experiment = client.get_experiment_by_name("macml")
            runs = client.search_runs([experiment.experiment_id]) if experiment else []
            return [logged for logged in runs if "macml.sweep" in logged.data.tags]

        wait_for(lambda: len(trials()) == 2 or process.poll() is not None)
        (cwd / "data.npz").unlink()  # So the workers can only be reading their own copies.
        os.killpg(lost.pid, signal.SIGKILL)
        run = finish(process, cwd)

        assert run.exit_status == 0, run.screen
        assert all((run.folder / trial / "model.keras").exists() for trial in "01")
        assert sorted(logged.info.status for logged in trials()) == ["FINISHED", "FINISHED", "KILLED"]
        finished = {logged.info.run_id for logged in trials() if logged.info.status == "FINISHED"}
        assert {row["mlflow_run_id"] for row in results(run.folder)} == finished

        job = [*GRID, "hydra.sweep.dir=halved", "train.epochs=3", "sweep.prune=true", *cluster]
        run = finish(start(cwd, *job), cwd, "halved")
        assert [row["status"] for row in results(run.folder)] == ["finished", "pruned"], run.screen
        survivor = Run(cwd, run.folder / results(run.folder)[0]["trial"])
        assert [attempt["first_step"] for attempt in survivor.attempts] == [0, 45]
        tags = [client.get_run(row["mlflow_run_id"]).data.tags["status"] for row in results(run.folder)]
        assert tags == ["finished", "pruned"]


@pytest.mark.parametrize(
    "faults", [None, pytest.param({"metal": True}, marks=pytest.mark.full)], ids=["cpu", "gpu"]
)
def test_trials_that_share_a_worker_end_on_the_bits_of_a_fresh_one(tmp_path, faults):
    job = ["train.epochs=1", "model.dropout=0.2", "mlflow.enabled=false"]
    sweep = finish(
        start(tmp_path, "-m", "hydra.sweep.dir=run", *job, "model.units=8,16", faults=faults), tmp_path
    )
    first, second = (Run(tmp_path, sweep.folder / name) for name in "01")
    assert (sweep.exit_status, first.events("JobEnded")[0]["stays"]) == (0, True), sweep.screen
    assert "TensorFlow binary" not in (second.folder / "logs" / "attempt-1.log").read_text()
    assert (second.folder / "report.html").exists() and second.summary["verified"]
    assert (
        second.weights_digest
        == train(tmp_path / "fresh", *job, "model.units=16", faults=faults).weights_digest
    )
