"""`macml` on the folders that released versions have stored, with no TensorFlow."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import macml.runner
from harness import TESTS, Run, contents
from macml.runner import BadInput
from macml.runner.api import notifying
from macml.runner.cli import manage, train
from macml.runner.cli import run as macml_run
from macml.runner.jobs.composition import open_hydra
from macml.runner.jobs.config_job import job_from_config, single_run_config
from macml.runner.records.run_folder import locked, stored_job, story_of

RECORDS = TESTS / "records"


@pytest.fixture
def project(tmp_path, monkeypatch):
    shutil.copytree(RECORDS / "format-3", tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for journal in tmp_path.rglob("events.jsonl"):
        journal.touch()  # A run writes it last.
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def macml_says(capfd):
    def run(*arguments):
        assert manage.run(list(map(str, arguments))) == 0
        return capfd.readouterr().out

    return run


def statuses(folder):
    return {os.path.relpath(run["folder"], folder): run["status"] for run in macml.runner.list_runs(folder)}


def test_every_format_is_listed_shown_and_compared_without_tensorflow_or_mlflow(tmp_path):
    before = contents(RECORDS)
    program = f"""
import sys, macml.runner
from macml.runner.cli.manage import run
folders = [one["folder"] for one in macml.runner.list_runs({str(RECORDS)!r})]
for line in [["list", {str(RECORDS)!r}], ["compare", *folders], *(["show", folder] for folder in folders)]: run(line)
assert not {{"tensorflow", "mlflow"}} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, contents(RECORDS)) == (0, before), done.stderr
    for listed in macml.runner.list_runs(RECORDS):
        folder = RECORDS / listed["folder"]
        assert listed["bytes"] == sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        if listed["kind"] == "run":
            stored = Run(folder, folder).summary
            assert (listed["status"], listed["metrics"]) == (stored["status"], stored["metrics"])


def cut_off_the_end(folder):
    lines = (folder / "events.jsonl").read_text().splitlines(keepends=True)
    (folder / "events.jsonl").write_text(
        "".join(line for line in lines if 'Ended"' not in line or "Steps" in line)
    )


def test_a_run_is_live_killed_or_damaged_as_its_folder_shows(project, macml_says):
    cut_off_the_end(project / "run")
    cut_off_the_end(project / "script-sweep/1")
    (project / "table/job.json").write_text("{")
    (project / "text/events.jsonl").write_text("not events")
    (project / "theirs").mkdir()
    (project / "theirs/job.json").write_text('{"queue": "gpu"}')
    (project / "link").symlink_to(project / "series")
    found = statuses(project)
    assert [found[name] for name in ("run", "script-sweep", "table", "text")] == ["killed"] * 2 + [
        "damaged"
    ] * 2
    assert not {"theirs", "link"} & found.keys()
    assert "Killed at step 32" in macml_says("show", "run")
    with locked(project / "run"):
        (live,) = json.loads(macml_says("list", "run", "--json"))
        assert (live["status"], live["progress"], live["seconds_left"] > 0) == ("running", 32 / 135, True)
        assert "24% done" in macml_says("list") and "24% done" in macml_says("show", "run")


@pytest.mark.parametrize(
    "line",
    [
        "list missing",
        "show missing",
        "show .",
        "compare run",
        "export run out",
        "export table text",
        "clean missing",
    ],
)
def test_a_wrong_folder_gets_one_line_and_changes_nothing(project, line):
    before = contents(project, ours=())
    with pytest.raises(BadInput, match=r"\A[^\n]+\Z"):
        manage.run(line.split())
    assert contents(project, ours=()) == before


def test_clean_deletes_only_what_it_has_announced_and_never_the_users_own(
    project, macml_says, tmp_path_factory
):
    outside = tmp_path_factory.mktemp("outside") / "fit-0-step-000000001.npz"
    outside.write_text("not ours to delete")
    for name in ("table", "sweep/1", "run"):
        (project / name / "checkpoints/fit-0-step-000000001.npz").write_text("older")
    (project / "sweep/0/checkpoints/mine.npz").write_text("the user's")
    (project / "series/checkpoints/fit-0-step-000000001.npz").symlink_to(outside)
    before = contents(project, ours=())
    announced = macml_says("clean")
    assert contents(project, ours=()) == before
    with locked(project / "table"):
        assert "it is running" in macml_says("clean", "table", "--yes")
    macml_says("clean", "--yes")
    gone = before.keys() - contents(project, ours=()).keys()
    older = {f"{name}/checkpoints/fit-0-step-000000001.npz" for name in ("table", "sweep/1")}
    of_the_loser = {name for name in before if name.startswith("sweep/0/checkpoints/fit-")}
    assert gone == older | of_the_loser and outside.exists()
    assert f"free {sum(len(before[name]) for name in gone):,} bytes" in announced


@pytest.mark.full
@pytest.mark.tensorflow
def test_clean_spares_a_registered_model_and_one_whose_folder_is_gone(tmp_path, monkeypatch, macml_says):
    monkeypatch.chdir(tmp_path)
    overrides = ["optimizer.learning_rate=1e-2,1e-3,1e-4,1e-5", "train.epochs=2", "hydra.sweep.dir=sweep"]
    best, registered, replaced, lost = macml.runner.multirun(overrides)
    assert best.history["val_loss"][-1] == best.metrics["val_loss"] < registered.metrics["val_loss"]
    client = Run(tmp_path, tmp_path).mlflow
    (model,) = client.search_logged_models(["1"], f"source_run_id = '{registered.mlflow_run_id}'")
    client.create_registered_model("chosen")
    client.create_model_version("chosen", f"models:/{model.model_id}", model_id=model.model_id)
    os.utime(f"{replaced.folder}/model.keras", (2**32, 2**32))
    macml.runner.train(["train.epochs=1", "hydra.run.dir=single"])
    shutil.rmtree("single")
    macml_says("clean", "--yes")
    has_model = [
        (tmp_path / one.folder / "model.keras").exists() for one in (best, registered, replaced, lost)
    ]
    assert (has_model, len(list(tmp_path.glob("mlruns/**/model.keras")))) == ([True, True, True, False], 3)
    assert train.run(["log=sweep"]) == 0 and "nothing to delete" in macml_says("clean")


@pytest.mark.full
@pytest.mark.tensorflow
def test_an_exported_table_model_predicts_what_its_run_did(project, macml_says):
    import pandas as pd

    macml_says("export", "table", "handed")
    shutil.rmtree("table")
    macml.runner.predict("handed", "houses.csv", "now.csv")
    pd.testing.assert_frame_equal(pd.read_csv("now.csv"), pd.read_csv("table-predicted.csv"), rtol=1e-4)
    assert sorted(contents(project / "handed")) == ["README.md", "export.json", "inputs.json", "model.keras"]


def test_a_model_from_pytorch_is_exported_but_not_given_to_macml_predict(project, macml_says):
    journal = project / "table/events.jsonl"
    journal.write_text(journal.read_text().replace('"versions":{"tensorflow"', '"versions":{"torch"'))
    macml_says("export", "table", "handed")
    assert "KERAS_BACKEND=torch" in (project / "handed/README.md").read_text()
    with pytest.raises(BadInput, match="trained on PyTorch"):
        macml.runner.predict("handed", "houses.csv", "now.csv")


def job_like(*overrides):
    with open_hydra() as hydra:
        config = single_run_config(hydra, list(overrides))
        return job_from_config(config, config.hydra.runtime.choices)


def test_like_takes_a_stored_config_with_overrides(project):
    stored, job = (
        stored_job(project / "series"),
        job_like("like=series", "model.units=7", "optimizer=sgd", "seed=3"),
    )
    assert job.arguments["model"] == stored.arguments["model"] | {"units": 7}
    assert (job.name, job.arguments["data"], job.arguments["seed"]) == (
        stored.name,
        stored.arguments["data"],
        3,
    )
    assert job.arguments["optimizer"]["_target_"].endswith("SGD") and job.arguments["train"]["epochs"] == 2
    assert job_like("like=sweep").arguments["optimizer"]["learning_rate"] == 0.01


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["like=series", "model.unit=7"], "Did you mean model.units"),
        (["like=series", "train.epochs=many"], "whole number"),
        (["like=series", "model.units=1,2"], "one value"),
        (["like=script"], "macml-run two_fits.py"),
    ],
)
def test_like_refuses_what_cannot_be_a_run(project, overrides, words):
    with pytest.raises(BadInput, match=words):
        job_like(*overrides)


def test_the_notifier_runs_once_from_the_present_command_only(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.py").write_text("raise SystemExit(3)")
    told, folder = tmp_path / "told.txt", tmp_path / "a; touch $(echo b)"
    notify = '--set=notify.command=echo "$MACML_STATUS" "$MACML_FOLDER" >> told.txt; exit 9'
    assert macml_run.run([f"--out={folder}", "--set=mlflow.enabled=false", notify, "s.py"]) == 3
    assert "exit status 9" in capfd.readouterr().err
    assert not any(
        "told.txt" in path.read_text(errors="ignore") for path in folder.rglob("*") if path.is_file()
    )
    assert (train.run([f"resume={folder}"]), told.read_text()) == (3, f"failed {folder}\n")
    assert (folder / ".gitignore").read_text().splitlines()[-1] == "*"


def test_a_notifier_that_hangs_is_stopped(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(notifying, "TIME_LIMIT_SECONDS", 0.1)
    notifying.Notifier("sleep 600")("finished", tmp_path)
    assert "was stopped" in capfd.readouterr().err


def test_a_summary_has_the_history_and_shows_the_users_text_as_text(project):
    summary = story_of(project / "sweep/1").summary("<b>")
    epochs = Run(project, project / "sweep/1").events("EpochEnded")
    assert (
        summary.history["val_loss"] == [epoch["metrics"]["val_loss"] for epoch in epochs] and len(epochs) == 3
    )
    assert "&lt;b&gt;" in summary._repr_html_() and "val_loss" in summary._repr_html_()
