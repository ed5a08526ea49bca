"""What format 1 stored must open and resume in every later release. Never write `format-1/` again.

It was made on the test device, in a folder that no longer exists: a run that met a fault and was then
interrupted, a sweep that was interrupted in its second trial, and the remedy that the first trial found.
"""

import json
import shutil
from pathlib import Path

import pytest

from harness import Run, finish, results, resume, start
from macml.runner import machine
from macml.runner.story import Story
from macml.runner.supervisor import remembered
from macml.runner.supervisor.folder import read_events, stored_job

STORED = Path(__file__).with_name("format-1")
UNBROKEN_LOSS = {"run": 2.03658, "sweep/1": 1.36355}
"""Of the same jobs, run to their end on the CPU when the folders were made."""


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(STORED, tmp_path / "project")


@pytest.mark.parametrize("name", ["run", "sweep/0", "sweep/1"])
def test_every_event_is_read_and_gives_the_stored_summary(name):
    events, stored = (
        list(read_events(STORED / name)),
        json.loads((STORED / name / "summary.json").read_text()),
    )
    assert len(events) == len((STORED / name / "events.jsonl").read_text().splitlines())
    summary = Story(events).summary(name).to_json()
    assert {key: summary[key] for key in stored} == stored


def test_the_remembered_remedy_is_recalled_on_its_own_stack(project, monkeypatch):
    monkeypatch.setenv("MACML_HOME", str(project / "home"))
    monkeypatch.setattr(machine, "stack", lambda: Story(read_events(project / "run")).started.stack)
    recalled = remembered.recall(stored_job(project / "run"))
    assert [(lesson.kind, lesson.remedy) for lesson in recalled] == [("xla_unsupported", "xla_off")]


@pytest.mark.tensorflow
def test_the_run_resumes_to_the_end_of_an_unbroken_one(project):
    stopped_at = Run(project, project / "run").summary["steps"]
    run = resume(project)
    assert (run.exit_status, run.attempts[-1]["first_step"]) == (0, stopped_at), run.screen
    assert run.summary["metrics"]["loss"] == pytest.approx(UNBROKEN_LOSS["run"], rel=1e-3)
    assert [step for step, _ in run.curve("val_loss")] == [45, 90, 135]


@pytest.mark.tensorflow
def test_the_sweep_resumes_only_its_unfinished_trial(project):
    sweep = resume(project, folder="sweep")
    assert (sweep.exit_status, [row["status"] for row in results(sweep.folder)]) == (0, ["finished"] * 2)
    assert Run(project, sweep.folder / "0").attempts == Run(STORED, STORED / "sweep" / "0").attempts
    trial = Run(project, sweep.folder / "1")
    assert trial.attempts[-1]["first_step"] > 0
    assert trial.summary["metrics"]["loss"] == pytest.approx(UNBROKEN_LOSS["sweep/1"], rel=1e-3)
    assert [logged.info.status for logged in sweep.mlflow_runs()] == ["FINISHED"] * 3


@pytest.mark.tensorflow
@pytest.mark.full
def test_the_finished_trial_predicts(project):
    import numpy as np
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    np.save(project / "x.npy", x / 16)
    done = finish(
        start(project, "run=sweep/0", "input=x.npy", "output=y.npy", program="macml-predict"), project
    )
    assert done.exit_status == 0, done.screen
    assert (np.load(project / "y.npy").argmax(axis=1) == y).mean() > 0.7
