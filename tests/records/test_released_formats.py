"""What a released format stored must open and resume in every later release. Never write `format-N/` again.

Each was made in a folder that no longer exists. `table`, `series` and `text` finished and wrote `*-predicted.csv`,
`script` was interrupted in the second fit call of `two_fits.py`, which prints `two_fits.out` under `python`, and
`run` and `prediction` were interrupted too.

In format 1, `run` had met a fault, `sweep` was interrupted in its second trial, and `home` has the remedy that the
first trial found. In format 2, `sweep` has pruned its first trial, and `function` was interrupted in the call that
`fit_function.py` makes.

Format 3 has the same kinds as format 2, and two more of `keeps_notes.py`, which imports `network.py`, appends a line
to `notes.txt` and prints `keeps_notes.out`. `script-with-notes` was interrupted after it had appended, and
`script-sweep` was interrupted in its second trial.
"""

import hashlib
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from harness import Run, contents, finish, results, resume, start
from macml.runner import machine
from macml.runner.records import remembered
from macml.runner.records.run_folder import read_events, stored_job
from macml.runner.records.story import Story

ONE, TWO, THREE = (Path(__file__).with_name(f"format-{number}") for number in (1, 2, 3))
UNBROKEN_LOSS = {
    ONE: {"run": 2.03658, "sweep/1": 1.36355},
    TWO: {"run": 2.17192, "sweep/0": 2.29912},
    THREE: {"run": 2.17192, "sweep/0": 2.29912},
}
"""Of the same jobs, run to their end on the CPU when the folders were made."""
INPUTS = {"table": "houses.csv", "series": "levels.csv", "text": "reviews.csv"}


def with_engine(attempts):
    """Format 1 had only the one."""
    return [{**attempt, "engine": "tensorflow"} for attempt in attempts]


def only(*folders):
    return pytest.mark.parametrize("stored", folders, ids=[folder.name for folder in folders])


@pytest.fixture(params=[ONE, TWO, THREE], ids=lambda folder: folder.name)
def stored(request):
    return request.param


@pytest.fixture
def project(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "project")


@pytest.mark.parametrize("name", ["run", "sweep/0", "sweep/1", *INPUTS, "script", "prediction"])
def test_every_event_is_read_and_gives_the_stored_summary(stored, name):
    events, then = list(read_events(stored / name)), json.loads((stored / name / "summary.json").read_text())
    assert len(events) == len((stored / name / "events.jsonl").read_text().splitlines())
    summary = Story(events).summary(name).to_json()
    assert {key: summary[key] for key in then} == then | {"attempts": with_engine(then["attempts"])}


@only(ONE)
def test_the_remembered_remedy_is_recalled_on_its_own_stack(project, monkeypatch):
    monkeypatch.setenv("MACML_HOME", str(project / "home"))
    monkeypatch.setattr(machine, "stack", lambda: Story(read_events(project / "run")).started.stack)
    recalled = remembered.recall(stored_job(project / "run"))
    assert [(lesson.kind, lesson.remedy) for lesson in recalled] == [("xla_unsupported", "xla_off")]


@pytest.mark.tensorflow
def test_the_run_resumes_to_the_end_of_an_unbroken_one(stored, project):
    stopped_at = Run(project, project / "run").summary["steps"]
    run = resume(project, "mlflow.enabled=true")
    assert (run.exit_status, run.attempts[-1]["first_step"]) == (0, stopped_at), run.screen
    assert run.summary["metrics"]["loss"] == pytest.approx(UNBROKEN_LOSS[stored]["run"], rel=1e-3)
    assert [step for step, _ in run.curve("val_loss")] == [45, 90, 135]


@pytest.mark.tensorflow
@only(ONE)
def test_the_sweep_resumes_only_its_unfinished_trial(project):
    sweep = resume(project, folder="sweep")
    assert (sweep.exit_status, [row["status"] for row in results(sweep.folder)]) == (0, ["finished"] * 2)
    assert Run(project, sweep.folder / "0").attempts == with_engine(Run(ONE, ONE / "sweep" / "0").attempts)
    trial = Run(project, sweep.folder / "1")
    assert trial.attempts[-1]["first_step"] > 0
    assert trial.summary["metrics"]["loss"] == pytest.approx(UNBROKEN_LOSS[ONE]["sweep/1"], rel=1e-3)
    assert [logged.info.status for logged in sweep.mlflow_runs()] == ["FINISHED"] * 3


@pytest.mark.tensorflow
@pytest.mark.full
@only(TWO, THREE)
def test_the_pruned_trial_goes_on_to_the_end_of_an_unpruned_one(stored, project):
    sweep = resume(project, "sweep.prune=false", folder="sweep")
    assert (sweep.exit_status, [row["status"] for row in results(sweep.folder)]) == (0, ["finished"] * 2)
    trial = Run(project, sweep.folder / "0")
    assert trial.attempts[-1]["first_step"] == 45
    assert trial.summary["metrics"]["loss"] == pytest.approx(UNBROKEN_LOSS[stored]["sweep/0"], rel=1e-3)


@pytest.mark.tensorflow
@pytest.mark.full
@only(TWO, THREE)
def test_the_function_goes_on_to_what_an_unbroken_call_returns(project):
    run = finish(start(project, "fit_function.py", "function", program="python"), project, "function")
    assert (run.exit_status, run.attempts[-1]["first_step"] > 0) == (0, True), run.screen
    assert printed_numbers(run)[-1] == pytest.approx(np.loadtxt(project / "fit_function.out"), rel=1e-3)


@pytest.mark.tensorflow
@pytest.mark.full
@only(ONE)
def test_the_finished_trial_predicts(project):
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    np.save(project / "x.npy", x / 16)
    done = finish(
        start(project, "run=sweep/0", "input=x.npy", "output=y.npy", program="macml-predict"), project
    )
    assert done.exit_status == 0, done.screen
    assert (np.load(project / "y.npy").argmax(axis=1) == y).mean() > 0.7


def printed_numbers(run):
    return np.array(re.findall(r"^(\d+) ([\d.]+)$", run.screen, re.MULTILINE), float)


def assert_same_rows(found, stored):
    pd.testing.assert_frame_equal(pd.read_csv(found), pd.read_csv(stored), rtol=1e-4)


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    "name", ["table", *(pytest.param(n, marks=pytest.mark.full) for n in ("series", "text"))]
)
def test_a_finished_run_predicts_what_it_did(project, name):
    arguments = f"run={name}", f"input={INPUTS[name]}", "output=now.csv"
    done = finish(start(project, *arguments, program="macml-predict"), project)
    assert done.exit_status == 0, done.screen
    assert_same_rows(project / "now.csv", project / f"{name}-predicted.csv")


@pytest.mark.tensorflow
@pytest.mark.full
@pytest.mark.parametrize("name", INPUTS)
def test_a_finished_run_trains_on(project, name):
    steps = Run(project, project / name).summary["steps"]
    run = resume(project, "train.epochs=3", folder=name)
    assert run.exit_status == 0, run.screen
    assert (run.attempts[-1]["first_step"], run.summary["steps"]) == (steps, steps * 3 // 2)


@pytest.mark.tensorflow
def test_the_script_goes_on_to_what_python_prints(project):
    stopped_at = Run(project, project / "script").summary["steps"]
    run = resume(project, folder="script")
    assert (run.exit_status, run.attempts[-1]["first_step"]) == (0, stopped_at), run.screen
    assert printed_numbers(run) == pytest.approx(np.loadtxt(project / "two_fits.out"), rel=1e-3)


def restore_the_time_of_the_notes(project):
    """A file is put back only while it is as the script left it, and Git keeps no times."""
    last = json.loads((project / "script-with-notes/.undo/changes.jsonl").read_text().splitlines()[-1])
    os.utime(project / "notes.txt", ns=(last["left"][2],) * 2)


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("addition", "first_step", "starts"),
    [("", 25, 1), pytest.param("\nprint('edited')", 0, 2, marks=pytest.mark.full)],
    ids=["resume", "rerun"],
)
@only(THREE)
def test_a_script_with_no_stored_source_goes_on_only_if_it_is_unchanged(
    project, addition, first_step, starts
):
    restore_the_time_of_the_notes(project)
    (project / "keeps_notes.py").write_text((THREE / "keeps_notes.py").read_text() + addition)
    run = resume(project, folder="script-with-notes")
    assert (run.exit_status, run.attempts[-1]["first_step"]) == (0, first_step), run.screen
    assert printed_numbers(run)[0] == pytest.approx(np.loadtxt(project / "keeps_notes.out"), rel=1e-3)
    assert (project / "notes.txt").read_text() == "from last week\n" + "started\n" * starts
    assert ("It trains from the start" in run.screen) == bool(addition)


@only(THREE)
def test_an_edit_stops_a_long_run_with_no_stored_source_and_changes_nothing(project):
    events = project / "script-with-notes/events.jsonl"
    events.write_text(re.sub(r'("count":\d+,"seconds":)[\d.e-]+', r"\g<1>600", events.read_text()))
    (project / "keeps_notes.py").write_text("edited = True")
    before = contents(project)
    run = resume(project, folder="script-with-notes")
    assert (run.exit_status, "To start over" in run.screen) == (2, True), run.screen
    assert contents(project) | {"script-with-notes/.lock": b""} == before | {"script-with-notes/.lock": b""}


@pytest.mark.tensorflow
@pytest.mark.full
@only(THREE)
def test_the_sweep_of_a_script_resumes_its_unfinished_trial(project):
    sweep = resume(project, folder="script-sweep")
    assert (sweep.exit_status, [row["status"] for row in results(sweep.folder)]) == (0, ["finished"] * 2), (
        sweep.screen
    )
    trial = Run(project, sweep.folder / "1")
    assert trial.attempts[-1]["first_step"] == 25
    assert trial.summary["metrics"]["loss"] == pytest.approx(
        np.loadtxt(project / "keeps_notes.out")[1], rel=1e-3
    )


@pytest.mark.tensorflow
@pytest.mark.full
def test_the_prediction_goes_on_at_its_row(project):
    # An input is known by its path and its time of writing, and a copy keeps neither.
    status = (project / "houses.csv").stat()
    key = hashlib.sha256(f"{project / 'houses.csv'}:{status.st_size}:{status.st_mtime_ns}".encode())
    latest = max((project / "prediction" / "checkpoints").iterdir())
    record = json.loads(np.load(latest)["record"].tobytes()) | {"fingerprint": key.hexdigest()[:24]}
    np.savez(latest, record=np.frombuffer(json.dumps(record).encode(), np.uint8))

    run = resume(project, folder="prediction")
    assert (run.exit_status, run.attempts[-1]["first_step"]) == (0, record["step"]), run.screen
    assert_same_rows(project / "resumed.csv", project / "table-predicted.csv")
