"""What a run has stored outlives a bad day. The real commands, over scripted workers."""

import json
import os
import resource
import shutil
import sqlite3
import subprocess
import sys

import pytest
import scripted_worker

from harness import Run, command
from macml.runner import launch, machine
from macml.runner.cli import run as run_command
from macml.runner.cli import train as train_command
from macml.runner.errors import BadInput
from macml.runner.records import checkpoint_files
from macml.runner.records.job import Job, Settings
from macml.runner.supervisor import process
from macml.runner.supervisor.interrupts import Interrupts

THREE_EPOCHS = """
for epoch in range(actor.step // 10, min(config["train"]["epochs"], int(os.environ.get("STOP_AFTER", 99)))):
    steps(10); link.send(e.EpochEnded(epoch, actor.step, {})); save()
"""
WHOLE_CHECKPOINT = """
import json, numpy as np
steps(10); save()
record = np.frombuffer(json.dumps({"cpu_alone": plan.device == "cpu"}).encode(), np.uint8)
np.savez(folder / "checkpoints" / f"fit-0-step-{actor.step:09d}.npz", record=record)
"""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def train(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(process, "_START", scripted_worker.START)
    monkeypatch.setenv("SCRIPT", THREE_EPOCHS)
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        new = [] if arguments[0].startswith("resume=") else ["hydra.run.dir=run", "mlflow.enabled=false"]
        status, screen = train_command.run([*new, *arguments]), capfd.readouterr()
        return Run(tmp_path, tmp_path / "run", status, " ".join((screen.out + screen.err).split()))

    return run


@pytest.mark.parametrize("name", ["summary.json", "model.keras", "report.html", "steps"])
def test_the_users_files_are_not_overwritten(tmp_path, name):
    import macml.runner

    (script := tmp_path / "s.py").write_text("")
    (out := tmp_path / "out").mkdir()
    (out / name).write_text("mine")
    with pytest.raises(BadInput, match=f"holds {name}"):
        run_command.run(["--out", str(out), str(script)])
    with pytest.raises(BadInput, match=f"holds {name}"):
        macml.runner.fit(lambda: None, [1], out=out)
    assert contents(out) == {out / name: b"mine"}


def test_a_summary_that_the_job_writes_itself_is_kept(supervise):
    run = supervise("""heard('FitStarted'); (folder / 'summary.json').write_text('{"mine": 1}'); steps(1)""")
    assert (run.exit_status, run.summary) == (0, {"mine": 1})


def test_secrets_stay_in_the_job_alone(supervise, tmp_path):
    script = "import sys; print(config['argv']); os.write(2, config['argv'][2].encode()); fail(str(config['argv']))"
    argv = ["--api-key=first-hidden", "--password", "second-hidden"]
    run = supervise(script, arguments={"argv": argv}, device="cpu", mlflow={"enabled": True})
    assert "--api-key=[hidden]" in run.screen
    assert "-hidden" not in run.screen
    assert run.mlflow_runs()[0].data.params["password"] == "[hidden]"
    holders = [
        path
        for path, content in contents(tmp_path).items()
        if b"t-hidden" in content or b"d-hidden" in content
    ]
    assert [(path.name, path.stat().st_mode & 0o77) for path in holders] == [("job.json", 0)]


def test_hydras_copy_of_the_config_is_private(train):
    assert (train("train.epochs=1").folder / ".hydra").stat().st_mode & 0o77 == 0


@pytest.mark.parametrize("cut", ["in a line", "between lines", "to nothing"])
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_journal_cut_short_costs_no_checkpoint(supervise, cut, device):
    run = supervise(WHOLE_CHECKPOINT + "os._exit(3)", device=device, fallback={"enabled": False})
    journal = run.folder / "events.jsonl"
    lengths = {"between lines": journal.read_text().index('{"event":"StepsEnded"'), "to nothing": 0}
    os.truncate(journal, lengths.get(cut, lengths["between lines"] + 9))
    run = supervise("steps(1)", resume=True, device=device)
    assert "cut short" in run.screen
    assert (run.attempts[-1]["first_step"], run.summary["steps"]) == (10, 11)
    assert run.summary["verified"] == (device == "cpu")


def test_an_unreported_checkpoint_is_kept_until_a_better_one_is_whole(supervise):
    look = "(folder / 'seen').write_text(' '.join(os.listdir(folder / 'checkpoints'))); steps(20)"
    run = supervise("steps(10); save(report=False); os.abort()", look)
    assert (run.folder / "seen").read_text() == "fit-0-step-000000010.npz.uncounted"
    assert [path.name for path in run.folder.glob("checkpoints/*")] == ["fit-0-step-000000020.npz"]


def test_a_damaged_job_is_named_and_costs_nothing_else(train):
    folder = train("train.epochs=1").folder
    os.truncate(folder / "job.json", 40)
    before = contents(folder)
    with pytest.raises(BadInput, match=r"job\.json cannot be read"):
        train("resume=run")
    assert contents(folder) == before


def test_a_deleted_folder_is_named_and_no_checkpoint_is_promised(supervise):
    run = supervise("steps(5); save(); heard('Committed'); import shutil; shutil.rmtree(folder); os.abort()")
    assert (run.exit_status, run.folder.exists()) == (1, False)
    assert "was deleted or moved" in run.screen
    assert "is whole" not in run.screen
    assert "resume=" not in run.screen


@pytest.mark.parametrize("most_bytes", [100, 100_000])
def test_a_new_run_on_a_full_disk_says_so_and_leaves_nothing(tmp_path, most_bytes):
    ended = subprocess.run(
        [command("macml-train"), "hydra.run.dir=run"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes)),
    )
    assert (ended.returncode, ended.stderr.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])
    assert "File too large. Make room" in ended.stderr


@pytest.mark.parametrize(
    ("stop_after", "epochs", "has_checkpoints", "refusal"),
    [
        (3, 2, True, "has reached epoch 3"),
        (2, 5, True, "ended this run in epoch 2"),
        (3, 5, False, "no checkpoint left"),
    ],
)
def test_epochs_that_cannot_be_had_are_refused(
    train, monkeypatch, stop_after, epochs, has_checkpoints, refusal
):
    monkeypatch.setenv("STOP_AFTER", str(stop_after))
    folder = train("train.epochs=3").folder
    checkpoint_files.discard(folder, lambda place: not has_checkpoints)
    before = contents(folder)
    with pytest.raises(BadInput, match=refusal):
        train("resume=run", f"train.epochs={epochs}")
    assert contents(folder) == before


def test_a_resume_announces_the_step_that_it_starts_from(train, monkeypatch):
    monkeypatch.setenv("SCRIPT", THREE_EPOCHS + "os._exit(3)")
    folder = train("train.epochs=1", "device=cpu").folder
    assert "from step 10. It now runs for up to 2 epochs" in train("resume=run", "train.epochs=2").screen
    assert json.loads((folder / "job.json").read_text())["arguments"]["train"]["epochs"] == 2
    shutil.rmtree(folder / "checkpoints")
    assert "There is no checkpoint to continue from" in train("resume=run").screen


def test_a_remedy_chosen_just_before_ctrl_c_is_kept(supervise, tmp_path):
    scripts, interrupts = ("steps(5); save(); see('wrong_result')", "steps(1)"), Interrupts()

    def interrupt(event):
        if type(event).__name__ == "PlanChanged":
            interrupts.signal = 2

    job = Job(
        "scripted", {"scripts": scripts}, "a script", Settings.from_config({"mlflow": {"enabled": False}})
    )
    stopped = launch.run(job, tmp_path / "run", view=launch.View(readers=[interrupt]), interrupts=interrupts)
    assert (stopped.status, len(stopped.attempts)) == ("interrupted", 1)
    run = supervise(*scripts, resume=True)
    assert run.attempts[-1]["start_with"] == run.events("PlanChanged")[0]["remedies"] != []


@pytest.mark.parametrize(("entry", "is_kept_awake"), [("predict", True), ("serve", False)])
def test_a_predictor_lets_the_machine_sleep(supervise, tmp_path, monkeypatch, entry, is_kept_awake):
    kept_awake, calls = machine.kept_awake, []
    monkeypatch.setattr(machine, "kept_awake", lambda: calls.append(1) or kept_awake())
    settings = Settings.from_config({"mlflow": {"enabled": False}})
    launch.run(Job(entry, {"scripts": ["steps(1)"]}, entry, settings), tmp_path / "run")
    assert bool(calls) == is_kept_awake


OPEN_A_STORE = """
import os, resource, sys, sqlalchemy
from macml.runner.tracking.mlflow import store

@sqlalchemy.event.listens_for(sqlalchemy.engine.Engine, "after_cursor_execute")
def kill_in_a_migration(connection, cursor, statement, *rest):
    if sys.argv[1] == "kill" and "CREATE TABLE _alembic_tmp" in statement:
        os._exit(9)

if sys.argv[1] == "fill":
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))
store.open_experiment("sqlite:///mlflow.db", "macml")
"""


@pytest.mark.parametrize(("mishap", "said"), [("kill", ""), ("fill", "could not be made")])
def test_a_store_appears_whole_or_not_at_all(supervise, tmp_path, mishap, said):
    ended = subprocess.run([sys.executable, "-Bc", OPEN_A_STORE, mishap], capture_output=True, text=True)
    assert ended.returncode == (9 if mishap == "kill" else 1)
    assert said in ended.stderr
    assert not (tmp_path / "mlflow.db").exists()
    run = supervise("steps(1)", mlflow={"enabled": True})
    assert [logged.info.status for logged in run.mlflow_runs()] == ["FINISHED"]
    assert not list(tmp_path.glob(".partial-*"))


@pytest.mark.parametrize("state", ["half made", "damaged"])
def test_a_broken_store_is_named_and_kept(supervise, tmp_path, state):
    if state == "damaged":
        (tmp_path / "mlflow.db").write_text("not a database" * 100)
    else:  # A migration that is stopped leaves its scratch table, on which the next one trips.
        sqlite3.connect("mlflow.db").executescript("CREATE TABLE _alembic_tmp_experiments (id)").close()
    run = supervise("steps(1)", mlflow={"enabled": True})
    assert (run.exit_status, (tmp_path / "mlflow.db").exists()) == (0, True)
    assert state in run.screen
    assert "Move it away" in run.screen
