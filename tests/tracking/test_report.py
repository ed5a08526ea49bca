"""What the report, the terminal and MLflow say of the model. Most cases are events and files, with no training."""

import csv
import html
import json
import re

import numpy as np
import pandas as pd
import pytest
from data.samples import write_images, write_reviews
from sklearn import metrics

from harness import finish, start, train
from macml.callbacks import events as e
from macml.runner.records.job import Job
from macml.runner.records.new_folders import clear_a_failed_start
from macml.runner.records.ranking import Ranking, Sweep, Trial
from macml.runner.records.run_folder import store_job
from macml.runner.records.story import Story, Summary
from macml.runner.tracking import sentences
from macml.runner.tracking.curves import Curves
from macml.runner.tracking.epochs import Learning
from macml.runner.tracking.parameters import of_command_line, parameters
from macml.runner.tracking.report.learning import learning_charts
from macml.runner.tracking.report.review import review_of
from macml.runner.tracking.report.run_report import write_report
from macml.runner.tracking.terminal.closing import print_summary
from macml.runner.tracking.terminal.console import open_console
from macml.runner.tracking.terminal.run_progress import Terminal, epoch_line

BEGUN = [e.RunStarted("key", "a job", {}), e.AttemptStarted(1, "gpu", ())]
SCRIPT = Job(
    "script", {"script": "s.py", "argv": ["--lr", "0.01", "--api-key", "abcdef123"], "seed": 77}, "s.py"
)


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def one_fit(fit, rate, epochs, first=0):
    yield e.FitStarted(fit, 10 * first, 10 * epochs, epochs, 10, 32, optimizer="Adam", learning_rate=rate)
    for epoch in range(first, epochs):
        step, logs = 10 * (epoch + 1), {"loss": (fit + 1) / (epoch + 1)}
        yield e.StepsEnded(step - 10, 10, 0.1, logs, fit, ((step, {"learning_rate": rate}),))
        yield e.EpochEnded(epoch, step, logs, fit)
    yield e.FitEnded(step, logs, fit)


@pytest.mark.parametrize(
    ("held_out", "exported", "said"),
    [
        (
            [3, 1, 1.5, 2],
            2,
            "best epoch was 2 of 4, the one exported, and after that it overfitted: val_loss rose by 100%",
        ),
        ([3, 1, 1.5, 2], 4, "The exported weights are those of epoch 4."),
        ([4, 3, 2, 1], 4, "still improving"),
        ([3, 1, 1.01, 1.02], 2, "levelled off"),
    ],
)
def test_the_sentence_about_the_epochs(held_out, exported, said):
    epochs = {epoch: {"loss": 1 / epoch, "val_loss": value} for epoch, value in enumerate(held_out, 1)}
    assert said in Learning(epochs, epochs[exported]).sentence


def test_a_loss_that_falls_a_millionfold_stays_in_its_chart():
    held_out = [2.0, *np.linspace(0.1, 0.2, 399)]
    epochs = {n: {"loss": 2 * 0.966**n, "val_loss": value} for n, value in enumerate(held_out, 1)}
    labels = re.findall(r">([^<>]+)</text>", learning_charts(Learning(epochs, epochs[2])))
    assert {"0.000001", "10", "log scale", "epoch", "exported: epoch 2"} <= set(labels)


def test_no_number_of_one_fit_call_is_shown_as_anothers():
    events = [*BEGUN, *one_fit(0, 1e-2, 2), *one_fit(1, 1e-4, 4), e.RunEnded("finished", 0)]
    curves = Curves(numbers_every_fit=True)
    points = [point for event in events for point in curves.add(event)]

    def curve(name):
        return [point.value for point in points if point.name == name]

    assert (curve("fit_1/learning_rate"), curve("fit_2/learning_rate")) == ([1e-2] * 2, [1e-4] * 4)
    assert (curve("learning_rate"), curve("epoch"), curve("loss")) == (
        [1e-4] * 4,
        [1, 2, 3, 4],
        curve("fit_2/loss"),
    )
    assert parameters(SCRIPT, Story(events)) == {
        "script": "s.py",
        "lr": "0.01",
        "api-key": "[hidden]",
        "optimizer": "Adam",
        "optimizer.learning_rate": 1e-4,
        "train.batch_size": 32,
        "train.epochs": 4,
    }


def test_each_argument_is_a_parameter():
    line = "data.csv --lr=1e-3 --shift -2 --sizes 8 16 --fast -v depth=3 -- last"
    assert of_command_line(line.split()) == {
        "argument_1": "data.csv",
        "lr": "1e-3",
        "shift": "-2",
        "sizes": "8 16",
        "fast": "true",
        "v": "depth=3",
        "argument_2": "last",
    }


def test_a_crash_is_drawn_on_its_own_fit_call(tmp_path):
    fault = e.Fault(e.FaultKind.NATIVE_CRASH, "it died", 20, fit=1)
    broken = [*list(one_fit(1, 0.1, 4))[:5], e.AttemptEnded(1, 20, fault), e.AttemptStarted(2, "gpu", ())]
    events = [
        *BEGUN,
        *one_fit(0, 0.1, 2),
        *broken,
        *one_fit(1, 0.1, 4),
        *one_fit(2, 0.1, 3),
        e.RunEnded("finished", 0),
    ]
    write_report(SCRIPT, tmp_path, events)
    faults, rest = (tmp_path / "report.html").read_text().split("<h2>Training in fit call 1")
    assert ("Fit call 2" in faults, "at step 20 of fit call 2" in faults) == (True, True)
    assert ["stroke: var(--red)" in part for part in (faults, rest)] == [True, False]


def test_a_run_that_never_met_a_device_names_none():
    story = Story([*BEGUN, e.PlanApplied("gpu", (), {}, 2), e.RunEnded("failed", 1)])
    assert sentences.outcome_sentence(story).startswith("Failed at step 0, after")


def test_an_interrupt_with_no_checkpoint_offers_no_resume(tmp_path, capsys):
    store_job(tmp_path, SCRIPT)
    story = Story([*BEGUN, *list(one_fit(0, 0.1, 4))[:3], e.RunEnded("interrupted", 130)])
    print_summary(open_console(), story, tmp_path, None)
    screen = capsys.readouterr().out
    assert ("There is no checkpoint" in screen, "resume=" in screen) == (True, False)


def test_a_long_run_in_a_file_has_every_epoch_and_an_eta_now_and_then(capsys):
    terminal = Terminal(open_console(), Story())
    for event in (*BEGUN, *one_fit(0, 0.1, 400)):
        terminal(event)
    terminal.close()
    screen = capsys.readouterr().out
    assert (screen.count("Epoch "), 3 < screen.count("ETA") < 40) == (400, True)


def test_an_epochs_line_fits_80_columns():
    logs = dict.fromkeys(("accuracy", "loss", "val_accuracy", "val_loss"), 0.0001234)
    assert epoch_line(e.EpochEnded(99, 0, logs), 400, 80).splitlines() == [
        "Epoch 100/400  loss 0.0001234  accuracy 0.0001234  val_loss 0.0001234",
        "               val_accuracy 0.0001234",
    ]


@pytest.mark.parametrize(("steps", "is_cleared"), [(0, True), (10, False)])
def test_only_a_folder_with_no_work_in_it_is_used_again(tmp_path, steps, is_cleared):
    store_job(tmp_path, Job("train", {}, "a job"))
    events = [*BEGUN, e.AttemptEnded(1, steps, None), e.RunEnded("failed", 2)]
    (tmp_path / "events.jsonl").write_text("".join(e.encode(event) + "\n" for event in events))
    clear_a_failed_start(tmp_path)
    assert (tmp_path / "job.json").exists() != is_cleared


def write_answers(folder, description, header, rows):
    folder.mkdir(exist_ok=True)
    (folder / "inputs.json").write_text(json.dumps(description))
    review = {"format": 1, "split": "validation", "mistakes": [], "timeline": None, "importance": None}
    (folder / "review.json").write_text(json.dumps(review))
    with (folder / "validation.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["id", "fold", "seed", *header], *([n, "", 0, *row] for n, row in enumerate(rows))]
        )


def test_candidates_that_the_examples_cannot_tell_apart_are_tied(tmp_path):
    chance = np.random.default_rng(0)
    best = chance.uniform(0.3, 0.7, 48)
    right = {
        "best": best,
        "twin": best * 0.999,
        "noisy": chance.permutation(best) * 0.97,
        "worse": best * 0.7,
    }
    summaries = {}
    for name, each in right.items():
        header = ["true_class", "class", "probability_a", "probability_b"]
        write_answers(tmp_path / name, {"classes": ["a", "b"]}, header, [["a", "a", p, 1 - p] for p in each])
        scores = {"val_loss": -np.log(each).mean()}
        summaries[name] = Summary("finished", 0, 1, scores, None, 0, [], "", str(tmp_path / name))
    trials = [Trial(name, {"name": name}, name) for name in right]
    ranking = Ranking(Sweep("key", "a sweep", 0, "", {}, [], trials=trials), summaries)
    assert [one.name for one in ranking.tied_with_best()] == ["name=twin", "name=noisy"]
    assert ranking.winner.folder == "best"


def test_5000_classes_and_many_rows_make_a_small_page(tmp_path):
    chance, classes = np.random.default_rng(0), [f"c{n}" for n in range(5000)]
    rows = [
        [classes[a], classes[a if right else b], 0.5]
        for a, b, right in chance.integers(0, (5000, 5000, 3), (20_000, 3))
    ]
    write_answers(tmp_path / "wide", {"classes": classes}, ["true_class", "class", "probability"], rows)
    values = chance.normal(size=(50_000, 2))
    write_answers(tmp_path / "long", {"targets": ["y"]}, ["true_y", "y"], values)
    for folder in (tmp_path / "wide", tmp_path / "long"):
        write_report(Job("train", {}, "a job"), folder, [*BEGUN, e.RunEnded("finished", 0)])
        assert (folder / "report.html").stat().st_size < 400_000
    assert "The 20 worst of 5,000 classes" in (tmp_path / "wide/report.html").read_text()
    assert review_of(tmp_path / "long")["targets"][0]["r2"] == pytest.approx(metrics.r2_score(*values.T))


@pytest.mark.tensorflow
def test_the_figures_are_scikit_learns_on_the_answers_of_macml_predict(tmp_path):
    chance = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"noise": chance.normal(size=400), "colour": chance.choice(["red", "green", "blue"], 400)}
    )
    frame["sold"] = np.where((frame["colour"] == "red") ^ (chance.random(400) < 0.15), "yes", "no")
    frame.to_csv(tmp_path / "t.csv", index=False)
    job = ["data=table", "data.path=t.csv", "data.target=sold", "train.epochs=2", "mlflow.enabled=false"]
    sweep = finish(start(tmp_path, "-m", "hydra.sweep.dir=run", *job, "model.units=8"), tmp_path)
    assert re.search(r"Winner +run/0", sweep.screen), sweep.screen
    finish(start(tmp_path, "run=run", "input=t.csv", "output=out.csv", program="macml-predict"), tmp_path)

    held_out = pd.read_csv(sweep.folder / "0/validation.csv")
    predicted, truth = (
        pd.read_csv(tmp_path / "out.csv").iloc[held_out["id"]],
        frame["sold"].iloc[held_out["id"]],
    )
    assert list(held_out.columns) == ["id", "fold", "seed", "true_class", *predicted.columns[1:]]
    assert (len(held_out), held_out["true_class"].tolist()) == (80, truth.tolist())
    np.testing.assert_allclose(held_out["probability_yes"], predicted["probability_yes"], atol=1e-6)

    page = words((sweep.folder / "0/report.html").read_text())
    for name in ("no", "yes"):
        each = metrics.classification_report(truth, predicted["class"], output_dict=True)[name]
        assert f"{name} {each['precision']:.3f} {each['recall']:.3f} {each['support']:.0f}" in page
    assert f"ROC curve is {metrics.roc_auc_score(truth == 'yes', predicted['probability_yes']):.3f}" in page
    assert (
        f"precision is {metrics.average_precision_score(truth == 'yes', predicted['probability_yes']):.3f}"
        in page
    )
    review = json.loads((sweep.folder / "0/review.json").read_text())
    wrong = predicted[predicted["class"] != truth].filter(like="probability").max(axis=1)
    assert review["mistakes"][0]["id"] == str(wrong.idxmax())
    (first, second) = review["importance"]["columns"]
    assert (first[0], first[1] > 0.2, abs(second[1]) < 0.05) == ("colour", True, True)


@pytest.mark.tensorflow
@pytest.mark.full
@pytest.mark.parametrize(("kind", "mark"), [("images", "data:image/png"), ("text", "the film was")])
def test_the_users_examples_stay_in_the_run_folder(tmp_path, kind, mark):
    write_images(tmp_path / "pets", each=20), write_reviews(tmp_path / "r.csv")
    keys = ["data.root=pets"] if kind == "images" else ["data.path=r.csv", "data.target=verdict"]
    run = train(
        tmp_path, f"data={kind}", *keys, "model=mlp", "train.epochs=1", "optimizer.learning_rate=1e-9"
    )
    assert mark in (run.folder / "report.html").read_text()
    (sent,) = tmp_path.glob("mlruns/**/report.html")
    assert ("confident mistakes" in sent.read_text(), mark in sent.read_text()) == (True, False)
    assert [
        path for path in tmp_path.glob("mlruns/**/*") if path.name in ("validation.csv", "review.json")
    ] == []
