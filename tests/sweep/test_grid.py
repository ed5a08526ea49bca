import json
import shlex

import pytest

from harness import job_from_overrides, results, shown
from macml.runner import BadInput

RATES = "optimizer.learning_rate=0.1,0.2,0.4"


def failing(condition, message="'ValueError: no such model'", origin="python"):
    return f"if {condition}: fail({message}, {origin!r})\n"


def column(run, name):
    return [row[name] for row in results(run.folder)]


def test_a_failed_trial_stops_no_other_and_a_diverged_one_ranks_last(sweep):
    first = failing("config['optimizer']['learning_rate'] == 0.1", "'the loss is NaN at step 3'", "nan")
    first += failing("config['optimizer']['learning_rate'] == 0.3", "'=1+1 [bold]<script>'")
    run = sweep("-m", "optimizer.learning_rate=0.1,0.3,0.4,0.2", "device=cpu", first=first, mlflow=True)

    assert run.exit_status == 1
    assert column(run, "optimizer.learning_rate") == ["0.2", "0.4", "0.3", "0.1"]
    assert column(run, "status") == ["finished", "finished", "failed", "diverged"]
    assert column(run, "cause")[2] == "'=1+1 [bold]<script>."
    assert run.screen.index("[bold]<script>") < run.screen.index("[3/4]")
    assert "<script>" not in (run.folder / "report.html").read_text()

    runs = {logged.info.run_name: logged for logged in run.mlflow_runs()}
    parent = runs.pop("sweep: Sweep of mlp on digits")
    assert {logged.data.tags["mlflow.parentRunId"] for logged in runs.values()} == {parent.info.run_id}
    assert [name for name, logged in runs.items() if "best" in logged.data.tags] == [
        "3: learning_rate=0.2 (sweep)"
    ]
    assert (len(runs), parent.info.status, parent.data.metrics) == (4, "FAILED", {"best_val_loss": 0.0})

    again = shlex.split(run.screen.partition("Best again ")[2].partition("\n")[0])
    job, _ = job_from_overrides(again[1:])
    assert (job.arguments["optimizer"]["learning_rate"], job.settings.device) == (0.2, "cpu")


def test_one_error_in_every_trial_stops_the_sweep(sweep):
    run = sweep("-m", RATES, "seed=1,2", first=failing("True"))
    assert (run.exit_status, column(run, "status").count("not run")) == (1, 3)
    assert run.screen.strip().endswith("ValueError: no such model.")


def test_an_error_in_the_first_corner_of_the_grid_does_not(sweep):
    run = sweep("-m", "seed=1,2", RATES, first=failing("config['seed'] == 1"))
    assert sorted(column(run, "status")) == ["failed"] * 3 + ["finished"] * 3


def test_a_remedy_found_once_serves_the_later_trials(sweep):
    run = sweep("-m", RATES, first="if not plan.has('legacy_optimizer'): see('optimizer', in_update=True)")
    assert (run.exit_status, sorted(column(run, "faults"))) == (0, ["", "", "optimizer"])
    assert set(column(run, "remedies")) == {"legacy_optimizer"}


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["train.batch_size=8,0"], "In the trial train.batch_size=0: train.batch_size must be at least 1"),
        ([RATES, "sweep.objective=val_acuracy"], "Did you mean val_accuracy?"),
        (["seed=range(1000000000)"], "past the limit of 10,000"),
        (["optimizer.learning_rate=interval(0,1)"], "needs hydra/sweeper=optuna"),
        ([RATES, "hydra.sweep.subdir=same"], "two trials one folder"),
    ],
)
def test_the_whole_grid_is_checked_before_anything_is_written(sweep, tmp_path, overrides, words):
    with pytest.raises(BadInput, match=words):
        sweep("-m", *overrides)
    assert not (tmp_path / "sweep").exists()


def test_a_resume_skips_continues_reruns_and_grows(sweep):
    first = failing("config['optimizer']['learning_rate'] == 0.1")
    first += "if config['optimizer']['learning_rate'] == 0.4:\n"
    first += "    steps(5); heard('StepsEnded'); os.kill(os.getppid(), 15); obey()\n"
    run = sweep("-m", f"{RATES},0.5", first=first, mlflow=True)
    assert (run.exit_status, column(run, "status")) == (143, ["finished", "failed", "interrupted", "not run"])

    run = sweep("resume=sweep")
    assert (run.exit_status, run.trained) == (1, ["2", "3"])
    assert '"first_step": 5' in (run.folder / "2" / "summary.json").read_text()

    run = sweep("resume=sweep", "sweep.rerun_failed=true", "optimizer.learning_rate=0.2,0.6")
    assert (run.exit_status, run.trained, len(results(run.folder))) == (0, ["0", "4"], 5)

    # The old trials had this batch size without saying so.
    run = sweep("resume=sweep", "train.batch_size=32,64", "sweep.objective=val_accuracy")
    assert (run.trained, column(run, "optimizer.learning_rate")[:2]) == (["5", "6"], ["0.6", "0.6"])
    assert sorted(logged.info.status for logged in run.mlflow_runs()) == ["FINISHED"] * 8

    assert sweep("log=sweep", "mlflow.tracking_uri=other/mlflow.db").exit_status == 0
    run.cwd /= "other"
    assert sum("mlflow.parentRunId" in logged.data.tags for logged in run.mlflow_runs()) == 7


def test_folds_and_seeds_make_one_candidate_and_only_the_refit_sees_the_test_data(sweep):
    run = sweep("-m", "optimizer.learning_rate=0.1,0.2", "data.folds=2", "sweep.repeats=2", "data.test=0.1")
    rows = results(run.folder)
    assert [(row["rank"], row["fold"], row["seed"]) for row in rows[:4]] == [
        ("1", fold, seed) for seed in "01" for fold in "01"
    ]
    assert (float(rows[0]["mean"]), "test_loss" in rows[0]) == (pytest.approx(0.0055), False)
    assert "sweep.refit=true" in run.screen

    run = sweep("resume=sweep", "sweep.refit=true")
    assert (len(run.trained), column(run, "test_loss")) == (1, [""] * 8 + ["0.5"])
    assert "test_loss 0.5" in run.screen


def test_an_experiment_declares_a_sweep(sweep, tmp_path):
    (tmp_path / "series.csv").touch()
    table = ["data.path=series.csv", "data.target=y", "data.group=g", "data.folds=2"]
    run = sweep("+experiment=lstm_grid", *table, "model.units=4", "model.layers=1")
    assert (run.exit_status, sorted(column(run, "model.dropout"))) == (0, ["0.0", "0.0", "0.2", "0.2"])
    assert "tied with dropout=0.2" in run.screen
    assert "hydra.mode=RUN" in run.screen and "hydra.mode=RUN" in (run.folder / "report.html").read_text()


@pytest.mark.full
def test_optuna_searches_past_a_failure_and_resumes(sweep):
    search = [
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=4",
        "optimizer.learning_rate=interval(0.01,0.9)",
    ]
    run = sweep("-m", *search, "sweep.objective=val_accuracy", first=failing("folder.name == '1'"))
    assert (run.exit_status, run.trained) == (1, ["0", "2", "3"])
    assert column(run, "optimizer.learning_rate")[0] in (run.folder / "optimization_results.yaml").read_text()
    assert sweep("resume=sweep", "hydra.sweeper.n_trials=6").trained == ["4", "5"]


@pytest.mark.full
@pytest.mark.parametrize("section", ["", "Cross-validation", "Searching"])
def test_the_commands_in_the_manual_work(sweep, section):
    lines = shown("docs/sweeps.md", section)[:1]
    if not section:
        lines += shown("docs/sweeps.md", "Resuming") + shown("docs/reviewing.md")
    for line in lines:
        run = sweep(*shlex.split(line.replace("SWEEP_DIR", "sweep").replace("RUN_DIR", "sweep/0"))[1:])
        assert (run.exit_status, set(column(run, "status"))) == (0, {"finished"}), run.screen


@pytest.mark.full
def test_a_launcher_that_breaks_before_any_trial_is_a_failure_and_no_bad_input(sweep, monkeypatch):
    monkeypatch.setattr("joblib.Parallel.__call__", lambda *_: 1 / 0)
    run = sweep("-m", "optimizer.learning_rate=0.1,0.2", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    assert (run.exit_status, "The launcher failed" in run.screen) == (1, True)


def test_trials_that_saw_different_data_are_named_and_secrets_are_not(sweep):
    loads = "link.send(e.DataLoaded('digits', folder.name))"
    run = sweep("-m", "optimizer.learning_rate=0.1,0.2", "+optimizer.api_key=hunter22,hunter33", first=loads)
    assert "Trials 0 and 1 name the same data but saw different data" in run.screen
    assert "hunter" not in run.screen
    holders = [p for p in run.folder.rglob("*") if p.is_file() and b"hunter" in p.read_bytes()]
    assert holders
    assert [path for path in holders if path.stat().st_mode & path.parent.stat().st_mode & 0o77] == []


def test_a_refit_without_folds_trains_on_all_but_the_test_part(sweep):
    run = sweep("-m", "optimizer.learning_rate=0.1,0.2", "data.test=0.1", "sweep.refit=true")
    (refit,) = run.folder.glob("refit-*/job.json")
    data = json.loads(refit.read_text())["arguments"]["data"]
    assert (data["validation"], data["test"]) == (0.0, 0.1)


def test_a_trial_that_comes_back_from_a_cluster_always_has_the_checkpoint_that_its_events_name(
    tmp_path, monkeypatch
):
    from macml.runner.sweep import dask_launcher

    for name in ("old", "new"):
        (tmp_path / name / "checkpoints").mkdir(parents=True)
        (tmp_path / name / "checkpoints" / name).write_text("whole")
        (tmp_path / name / "events.jsonl").write_text(name)
    packed, folder, stock, seen = (
        dask_launcher._packed(tmp_path / "new"),
        tmp_path / "old",
        dask_launcher.replacing,
        [],
    )

    def look(*args, **options):
        seen.append((folder / "checkpoints" / (folder / "events.jsonl").read_text()).read_text())
        return stock(*args, **options)

    monkeypatch.setattr(dask_launcher, "replacing", look)
    dask_launcher._unpack(packed, folder)
    assert (seen, [path.name for path in (folder / "checkpoints").iterdir()]) == (["whole"] * 2, ["new"])
