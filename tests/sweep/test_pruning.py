"""Pruning and the time limit, over scripted workers whose loss is least at a rate of 0.2."""

import shlex
import time

import pytest

from harness import Run, results, shown
from macml.runner import BadInput

GRID = ("-m", "optimizer.learning_rate=0.5,0.2,0.4,0.3", "train.epochs=9", "device=cpu")
LEARNS = """
rate, fold = config["optimizer"]["learning_rate"], config["data"]["fold"] or 0
with open("trained.txt", "a") as file:
    print(f"{folder.name}:{step}", file=file)
epochs(config["train"]["epochs"], lambda epoch: round(abs(rate - 0.2) + fold / 100 + 9 / epoch, 4))
"""
SHOWN = ("optimizer.learning_rate", "status", "epochs", "val_loss")


def table(run, columns=SHOWN):
    return [" ".join(row[name] for name in columns) for row in results(run.folder)]


def test_only_the_better_go_on_and_a_resume_finishes_the_others(sweep):
    run = sweep(*GRID, "sweep.prune=true", script=LEARNS, mlflow=True)
    assert (run.exit_status, run.trained) == (0, ["0:0", "1:0", "2:0", "3:0", "1:10", "3:10", "1:30"]), (
        run.screen
    )
    assert table(run) == ["0.2 finished 9 1.0", "0.3 pruned 3 3.1", "0.4 pruned 1 9.2", "0.5 pruned 1 9.3"]
    assert run.screen.index("4 trials") < run.screen.index("[1/4]") < run.screen.index("the rest takes about")
    assert "sweep.prune=false" in run.screen

    report = (run.folder / "report.html").read_text()
    # The curves and the key's effect. With one survivor there are no leaders to compare.
    assert ("pruned after epoch 3, at 3.1" in report, report.count("<svg")) == (True, 2)
    logged = {one.info.run_name: (one.info.status, one.data.tags.get("status")) for one in run.mlflow_runs()}
    assert logged["3: learning_rate=0.3 (sweep)"] == ("FINISHED", "pruned")
    assert logged["sweep: Sweep of mlp on digits"][0] == "FINISHED"
    assert sweep("resume=sweep", script=LEARNS).trained == []

    run = sweep("resume=sweep", "sweep.prune=false", script=LEARNS)
    assert (run.exit_status, run.trained) == (0, ["0:10", "2:10", "3:30"])
    assert table(run) == [f"0.{2 + n} finished 9 1.{n}" for n in range(4)]
    assert [one.data.tags["status"] for one in run.mlflow_runs() if "status" in one.data.tags] == [
        "finished"
    ] * 4
    assert [step for step, _ in Run(run.cwd, run.folder / "0").curve("val_loss")] == [*range(10, 91, 10)]


def test_the_chart_of_leaders_names_those_apart_that_differ_only_in_their_last_key(sweep):
    grid = ["optimizer.learning_rate=0.2,0.3", "train.batch_size=32,64", "model.dropout=0.125,0.375"]
    run = sweep("-m", *grid, "train.epochs=1", "device=cpu", script=LEARNS)
    chart = (run.folder / "report.html").read_text().split("<svg")[1].split("</svg>")[0]
    assert (chart.count("dropout=0.125"), chart.count("dropout=0.375")) == (4, 4)


def test_a_candidate_is_pruned_with_all_its_folds_and_the_winner_is_refitted(sweep):
    grid = ["-m", "optimizer.learning_rate=0.4,0.2", "train.epochs=6", "data.folds=2", "data.test=0.1"]
    run = sweep(*grid, "sweep.prune=true", "sweep.refit=true", script=LEARNS)
    assert table(run, (*SHOWN[:3], "fold")) == [
        *("0.2 finished 6 0", "0.2 finished 6 1", "0.4 pruned 2 0", "0.4 pruned 2 1", "0.2 finished 6 ")
    ], run.screen


def test_when_the_leader_fails_later_the_next_best_goes_on(sweep):
    fails = "if step == 30 and folder.name == '1': fail('ValueError: late')\n"
    run = sweep(*GRID, "sweep.prune=true", first=fails, script=LEARNS)
    assert (run.exit_status, table(run)[0]) == (1, "0.3 finished 9 1.1"), run.screen


def test_the_time_limit_saves_and_ranks_and_a_resume_goes_on(sweep, tmp_path, monkeypatch):
    clock = time.time
    monkeypatch.setattr(time, "time", lambda: clock() + 3600 * (tmp_path / "morning").exists())
    late = "if (folder.name, step) == ('3', 10): heard('FitStarted'); open('morning', 'w').close(); obey()\n"
    run = sweep(*GRID, "sweep.prune=true", "sweep.max_hours=1", first=late, script=LEARNS)
    assert (run.exit_status, table(run)[0]) == (0, "0.2 paused 3 3.0"), run.screen
    assert "Stopped in time" in run.screen and "Leading so far: learning_rate=0.2" in run.screen

    run = sweep("resume=sweep", script=LEARNS)
    assert (run.exit_status, run.trained, table(run)[0]) == (0, ["3:10", "1:30"], "0.2 finished 9 1.0")


def test_the_time_limit_holds_for_a_single_trial_too(sweep):
    run = sweep("sweep.max_hours=0.0001", first="obey()\n")
    assert (run.exit_status, "Stopped in time" in run.screen) == (0, True), run.screen


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["sweep.prune=true", "data.test=0.1", "sweep.objective=test_loss"], "known only at their end"),
        (["sweep.max_hours=0"], "sweep.max_hours must be"),
    ],
)
def test_what_cannot_work_is_refused(sweep, tmp_path, overrides, words):
    with pytest.raises(BadInput, match=words):
        sweep(*GRID, *overrides)
    assert not (tmp_path / "sweep").exists()


@pytest.mark.full
def test_a_search_is_halved_batch_by_batch(sweep):
    search = [
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=12",
        "optimizer.learning_rate=interval(0.01,0.9)",
    ]
    run = sweep("-m", *search, "train.epochs=9", "sweep.prune=true", script=LEARNS)
    rows = results(run.folder)
    assert (run.exit_status, [row["status"] for row in rows]) == (0, ["finished"] * 2 + ["pruned"] * 10), (
        run.screen
    )
    rates = [float(row["optimizer.learning_rate"]) for row in rows]
    assert rates[0] == min(rates, key=lambda rate: abs(rate - 0.2))
    assert sweep("resume=sweep", script=LEARNS).trained == []

    run = sweep("resume=sweep", "sweep.prune=false", script=LEARNS)
    assert (len(run.trained), table(run, ["status"])) == (10, ["finished"] * 12)


@pytest.mark.full
def test_the_command_in_the_manual_works(sweep):
    run = sweep(*shlex.split(shown("docs/sweeps.md", "Pruning")[0])[1:], script=LEARNS)
    assert (run.exit_status, table(run, ["epochs"])) == (0, ["18", "6", "6"] + ["2"] * 6)
