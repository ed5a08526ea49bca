"""A recovery proves that the fault happened, and then that nothing changed."""

import csv
import json
import zipfile

import numpy as np
import pytest

from harness import custom, macml_run, resume, train

pytestmark = pytest.mark.tensorflow

JOB = [
    *custom("everything_random"),
    "device=cpu",
    "train.epochs=6",
    "checkpoint.every_seconds=0.05",
    # No epoch after the first counts as better, so both callbacks act on what they have counted.
    "+callbacks.stop={_target_:keras.callbacks.EarlyStopping,patience:4,min_delta:9,restore_best_weights:true}",
    "+callbacks.slow={_target_:keras.callbacks.ReduceLROnPlateau,patience:2,min_delta:9}",
    "+callbacks.log={_target_:keras.callbacks.CSVLogger,filename:epochs.csv}",
]


def epochs_logged(run):
    with (run.cwd / "epochs.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.legacy
def test_kills_and_a_damaged_checkpoint_change_no_weight_and_no_point(tmp_path):
    # A step that calls Python keeps Keras's own BatchNorm, which rounds otherwise. So this one calls it too.
    unbroken = train(tmp_path / "unbroken", *JOB, "+model.kill_worker_at=[1000000]")
    assert unbroken.summary["steps"] == 5 * 45, unbroken.screen
    assert len({value for _, value in unbroken.curve("learning_rate")}) > 1

    cwd = tmp_path / "broken"
    killed = train(cwd, *JOB, "+model.kill_worker_at=[70]", "+model.kill_supervisor_at=[160]")
    assert (killed.exit_status, killed.faults, killed.summary["status"]) == (-9, ["native_crash"], "running")
    step = killed.events("CheckpointSaved")[-1]["step"]
    newest = next((killed.folder / "checkpoints").glob(f"fit-*{step}.npz"))
    newest.write_bytes(newest.read_bytes()[:-500])

    broken = resume(cwd)
    assert broken.exit_status == 0, broken.screen
    assert "is damaged" in broken.screen
    assert 0 < broken.attempts[-1]["first_step"] < step
    assert broken.weights_digest == unbroken.weights_digest
    assert broken.summary["metrics"] == unbroken.summary["metrics"]
    assert epochs_logged(broken) == epochs_logged(unbroken)
    for name in ("loss", "val_accuracy", "learning_rate"):
        assert broken.curve(name) == unbroken.curve(name)
    (logged,) = broken.mlflow_runs()
    assert logged.info.status == "FINISHED"
    assert {name: logged.data.metrics[name] for name in broken.summary["metrics"]} == broken.summary[
        "metrics"
    ]


def test_a_finished_run_trains_on_but_not_on_changed_data(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
    np.savez(tmp_path / "data.npz", x=x, y=(x[:, 0] > 0).astype("int32"))
    job = ["data=arrays", "data.path=data.npz", "train.epochs=1", "mlflow.enabled=false"]
    first = train(tmp_path, *job).summary["steps"]

    longer = resume(tmp_path, "train.epochs=2")
    assert (longer.attempts[-1]["first_step"], longer.summary["steps"]) == (first, 2 * first)
    with zipfile.ZipFile(longer.folder / "model.keras") as model:
        assert not json.loads(model.read("config.json")).get("compile_config")

    np.savez(tmp_path / "data.npz", x=x + 1, y=(x[:, 0] > 0).astype("int32"))
    summary = longer.summary
    refused = resume(tmp_path, "train.epochs=3")
    assert (refused.exit_status, refused.summary) == (2, summary)
    assert "The data has changed" in refused.screen
    assert refused.weights_digest == longer.weights_digest


SCRIPT = """
import keras, numpy as np
keras.utils.set_random_seed(0)
x = np.linspace(0, 1, 64)[:, None]
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(x, x, epochs=2, validation_data=(x, x), verbose=0)
"""


@pytest.mark.parametrize("kind", ["config", pytest.param("script", marks=pytest.mark.full)])
def test_an_epoch_whose_events_a_kill_has_lost_is_reported_from_its_checkpoint(tmp_path, kind):
    settings = ["device=cpu", "mlflow.enabled=false", "checkpoint.every_seconds=0"]
    if kind == "config":
        whole = train(tmp_path, "train.epochs=2", *settings)
    else:
        (tmp_path / "s.py").write_text(SCRIPT + "typo()")  # A finished run keeps no record of its steps.
        whole, _ = macml_run(tmp_path, "s.py", settings=settings)
        (tmp_path / "s.py").write_text(SCRIPT)
    ends = [(end["epoch"], end["step"], end["metrics"]) for end in whole.events("EpochEnded")]
    metrics, journal = whole.summary["metrics"], whole.folder / "events.jsonl"
    lines = journal.read_text().splitlines(keepends=True)
    lost = max(at for at, line in enumerate(lines) if json.loads(line)["event"] == "EpochEnded")
    journal.write_text("".join(lines[:lost]))
    assert whole.events("CheckpointSaved")[-1]["step"] == ends[-1][1]

    resumed = resume(tmp_path)
    assert [(end["epoch"], end["step"], end["metrics"]) for end in resumed.events("EpochEnded")] == ends
    assert (len(ends), resumed.exit_status, resumed.summary["metrics"]) == (2, 0, metrics)
