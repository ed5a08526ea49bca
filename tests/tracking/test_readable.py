"""Numbers, closing lines, curves and reports as a person reads them. Most cases are events, with no training."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from data.samples import write_images
from scipy import stats
from sklearn import metrics
from tracking.test_report import BEGUN, SCRIPT, one_fit, words, write_answers

from harness import macml_run, train
from macml.callbacks import events as e
from macml.runner.data.prediction_input import open_input
from macml.runner.number_text import format_number
from macml.runner.records.job import Job
from macml.runner.records.ranking import Ranking, Sweep, Trial
from macml.runner.records.story import Story
from macml.runner.summary import Summary
from macml.runner.tracking import sentences
from macml.runner.tracking.curves import Curves
from macml.runner.tracking.report.run_report import write_report
from macml.runner.tracking.report.sweep_report import write_sweep_report
from macml.runner.tracking.terminal.closing import print_summary
from macml.runner.tracking.terminal.console import open_console
from macml.runner.worker.guard.step_reports import scalars

VAL_LOSSES = [30_000.0, 14_918.0, 20_000.0, 25_000.0]


def overfitting_run():
    """Of ten planned epochs it makes four, and exports the second."""
    yield from BEGUN
    yield e.FitStarted(0, 0, 100, 10, 10, 32)
    for epoch, val_loss in enumerate(VAL_LOSSES):
        yield e.EpochEnded(epoch, 10 * (epoch + 1), {"loss": 40_000 / 5**epoch, "val_loss": val_loss})
    yield e.FitEnded(40, {"loss": 7_000.0, "val_loss": VAL_LOSSES[1]})
    yield e.ModelExported()
    yield e.RunEnded("finished", 0)


def write_grid(folder):
    """Five candidates of three seeds each. Returns their ranking."""
    chance = np.random.default_rng(0)
    trials = []
    summaries = {}
    for number, (units, seed) in enumerate((units, seed) for units in range(1, 6) for seed in range(3)):
        scores = {
            "val_loss": units**2 / 50 + chance.uniform(0, 0.1),
            "val_accuracy": 1 / units,
            "val_precision": 0.5,
        }
        baselines = {
            "metric": "val_accuracy",
            "model": 1 / units,
            "trivial": {"name": "a guess", "score": 0.125},
        }
        trial = folder / str(number)
        trial.mkdir(parents=True)
        events = [
            e.AttemptStarted(1, "cpu", ()),
            *(e.EpochEnded(n, n + 1, {"val_loss": scores["val_loss"] + 1 / (n + 1)}) for n in range(3)),
            e.CheckpointSaved(4, 0.0, trusted=True),
        ]
        (trial / "events.jsonl").write_text("".join(e.encode(event) + "\n" for event in events))
        (trial / "report.html").touch()
        trials.append(Trial(trial.name, {"model.units": str(units)}, str(units), seed=seed))
        summaries[trial.name] = Summary(
            "finished", 0, 1, scores, None, 0, [], "", str(trial), baselines=baselines
        )
    ranking = Ranking(Sweep("key", "a grid", 0, "", {}, [], trials=trials), summaries)
    write_sweep_report(folder, ranking, "finished", None)
    return ranking


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (14918.3, "14,918"),
        (-2_500_000.0, "-2,500,000"),
        (999.97, "1,000"),
        (123.456, "123.5"),
        (0.98333, "0.9833"),
        (0.00001234, "0.00001234"),
        (1.5e-12, "1.5e-12"),
        (-0.0, "0"),
        (float("nan"), "NaN"),
    ],
)
def test_numbers_are_written_as_people_do(value, text):
    assert format_number(value) == text


def test_each_value_of_a_metric_gets_a_name():
    logs = {
        "f1": np.array([0.5, 1.0]),
        "grid": [[1, 2]],
        "one": np.ones(1),
        "note": "text",
        "ragged": [[1], []],
    }
    assert scalars(logs) == {"f1_0": 0.5, "f1_1": 1.0, "grid_0_0": 1.0, "grid_0_1": 2.0, "one": 1.0}


def test_the_closing_lines_name_the_early_stop_the_export_and_the_next_command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model.keras", "inputs.json"):
        (tmp_path / name).touch()
    events = list(overfitting_run())
    events.insert(2, e.PlanApplied("gpu", ("fusion_off",), {}, 2))
    print_summary(open_console(), Story(events), tmp_path, None)
    screen = capsys.readouterr().out
    assert "Stopped early, after epoch 4 of 10. The exported weights are those of epoch 2." in screen
    assert ("val_loss 14,918" in screen, "macml-predict run=." in screen, "import" in screen) == (
        True,
        True,
        False,
    )
    write_report(SCRIPT, tmp_path, events)
    assert "keras.models.load_model('model.keras')" in words((tmp_path / "report.html").read_text())


def test_a_later_command_adds_no_time_to_a_finished_run():
    events = [e.RunStarted("k", "job", {}, time=0), e.AttemptStarted(1, "cpu", (), time=0)]
    events += [e.AttemptEnded(1, 5, None, time=22), e.RunEnded("finished", 0, time=22)]
    events += [
        e.RunStarted("k", "job", {}, time=1700),
        e.Notice("Done.", time=1700),
        e.RunEnded("finished", 0),
    ]
    assert sentences.outcome_sentence(Story(events)).endswith("after 22 s.")


@pytest.mark.parametrize(
    ("options", "whole"),
    [({"keeps_best": True}, "all_epochs/val_loss"), ({"numbers_every_fit": True}, "fit_1/val_loss")],
)
def test_mlflows_curves_have_no_cliff_and_end_on_the_exported_weights(options, whole):
    curves = Curves(**options)
    points = [point for event in overfitting_run() for point in curves.add(event)]

    def curve(name):
        return [(point.step, point.value) for point in points if point.name == name]

    assert curve(whole) == list(zip([10, 20, 30, 40], VAL_LOSSES, strict=True))
    assert (curve("val_loss"), curve("loss")[-1]) == (curve(whole)[:2], (20, 7_000.0))


def test_a_report_covers_every_fit_call(tmp_path):
    write_report(
        SCRIPT, tmp_path, [*BEGUN, *one_fit(0, 0.1, 2), *one_fit(1, 0.1, 4), e.RunEnded("finished", 0)]
    )
    opening, first, second = (tmp_path / "report.html").read_text().split("<h2>Training in fit call")
    assert "The model of fit call 2 scores loss 0.5" in opening
    assert ("<svg" in first, "exported" in first, "exported: epoch 4" in second) == (True, False, True)


def test_a_sweeps_report_shows_the_spread_the_baselines_and_each_trial(tmp_path):
    ranking = write_grid(tmp_path)
    page = (tmp_path / "report.html").read_text()
    best, second = (list(candidate.scores.values()) for candidate in ranking.candidates[:2])
    low, high = stats.ttest_rel(second, best).confidence_interval()
    assert f"{(low + high) / 2:.3g} ± {(high - low) / 2:.3g}" in words(page)
    assert ("a guess 0.125" in words(page), "val_precision" in page) == (True, True)
    assert [(tmp_path / link).exists() for link in re.findall(r'<a [^>]*href="([^"]+)"', page)] == [True] * 15
    legend = dict(re.findall(r"color: var\((--\w+)\)\"></i>(\S+)", page))
    assert sorted(legend.values()) == [f"units={units}" for units in range(1, 6)]
    assert all(f"stroke: var({colour})" in page.partition("Learning curves")[2] for colour in legend)


def test_images_in_class_folders_are_labelled(tmp_path):
    write_images(tmp_path, classes=("cat", "dog", "unsorted"), each=1)
    description = {"kind": "images", "classes": ["dog", "cat"]}
    np.testing.assert_equal(open_input(tmp_path, description, 8).truth, [1, 0, np.nan])
    assert open_input(tmp_path / "unsorted", description, 8).truth is None


@pytest.mark.tensorflow
def test_a_regression_can_be_reviewed_in_its_own_terms(tmp_path):
    chance = np.random.default_rng(0)
    frame = pd.DataFrame({"area": chance.uniform(50, 200, 150), "town": chance.choice(["Aue", "Bonn"], 150)})
    frame["price"] = (3000 * frame["area"] + chance.normal(0, 30_000, 150)).round()
    (tmp_path / "t.csv").write_text("Houses\n\n" + frame.to_csv(index=False))
    job = ["data=table", "data.path=t.csv", "data.target=price", "train.epochs=3", "train.metrics=[rmse]"]
    run = train(tmp_path, *job)
    held_out = pd.read_csv(run.folder / "validation.csv")
    mean = frame["price"].drop(held_out["id"]).mean()
    trivial = metrics.root_mean_squared_error(held_out["true_price"], [mean] * len(held_out))
    assert run.summary["baselines"]["metric"] == "val_rmse", run.screen
    assert run.summary["baselines"]["trivial"]["score"] == pytest.approx(trivial, rel=1e-4)

    worst = held_out.loc[(held_out["price"] - held_out["true_price"]).abs().idxmax()]
    line = json.loads((run.folder / "review.json").read_text())["mistakes"][0]["line"]
    assert (tmp_path / "t.csv").read_text().splitlines()[line - 1].endswith(f",{worst['true_price']}")
    page = words((run.folder / "report.html").read_text())
    assert "It predicts price" in page
    assert f"line in the file true predicted error {line} {worst['true_price']:,.0f}" in page

    (logged,) = run.mlflow_runs()
    (model,) = run.mlflow.search_logged_models([logged.info.experiment_id])
    assert (logged.info.run_name, model.tags["run"]) == ("run: mlp on t.csv",) * 2
    assert {one.key: one.value for one in model.metrics} == run.summary["metrics"]
    assert (
        run.curve("val_loss")[-1]
        == run.curve("all_epochs/val_loss")[int(logged.data.tags["exported_epoch"]) - 1]
    )
    assert f"runs:/{logged.info.run_id}/model" in model.tags["mlflow.note.content"]
    (example,) = tmp_path.glob("mlruns/**/input_example.json")
    ((area, town),) = json.loads(example.read_text())["data"]
    assert (100 < area < 150, area in set(frame["area"]), town in ("aue", "bonn")) == (True, False, True)


@pytest.mark.tensorflow
@pytest.mark.full
def test_a_classifier_has_each_f1_score_and_baselines_in_its_own_metric(tmp_path):
    chance = np.random.default_rng(0)
    frame = pd.DataFrame({"id": [f"k{n}" for n in range(200)], "x": chance.normal(size=200)})
    frame["y"] = np.where(frame["x"] + chance.normal(size=200) > 0.5, "yes", "no")
    frame.to_csv(tmp_path / "t.csv", index=False)
    job = ["data=table", "data.path=t.csv", "data.target=y", "train.epochs=2", "mlflow.enabled=false"]
    run = train(tmp_path, *job, "train.metrics=[f1_score,auc]")
    held_out = pd.read_csv(run.folder / "validation.csv")
    f1 = metrics.f1_score(held_out["true_class"], held_out["class"], average=None)
    assert [run.summary["metrics"][f"val_f1_score_{n}"] for n in range(2)] == pytest.approx(f1, abs=1e-4)
    # A logistic regression on one column ranks the rows as that column does.
    auc = metrics.roc_auc_score(held_out["true_class"] == "yes", frame.set_index("id")["x"][held_out["id"]])
    assert run.summary["baselines"]["linear"]["score"] == pytest.approx(auc, abs=0.01)
    assert re.search(
        r"id true class taken for probability k\d+", words((run.folder / "report.html").read_text())
    )

    misspelt = train(tmp_path, *job, "train.metrics=[f1]", folder="other")
    assert (misspelt.exit_status, "no metric named f1. Did you mean f1_score?" in misspelt.screen) == (
        2,
        True,
    )


def test_a_failed_scripts_run_names_the_file_and_the_line(tmp_path):
    (tmp_path / "broken.py").write_text('import json\n\njson.loads("{")\n')
    (logged,) = macml_run(tmp_path, "broken.py", settings=())[0].mlflow_runs()
    assert "In broken.py, line 3: " in logged.data.tags["mlflow.note.content"]
    assert logged.data.tags["not_checked"] != "none"


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """A folder with a run whose confusion matrix is wide, and a grid."""
    folder = tmp_path_factory.mktemp("reports")
    classes = [f"class {n}" for n in range(18)]
    rows = [[name, name, 0.9] for name in classes]
    write_answers(folder / "run", {"classes": classes}, ["true_class", "class", "probability"], rows)
    write_report(Job("train", {}, "a job"), folder / "run", overfitting_run())
    write_grid(folder / "grid")
    return folder


MEASURE = """() => ({
    overflow: document.documentElement.scrollWidth - innerWidth,
    smallest: Math.min(...[...document.querySelectorAll("svg text")].filter(text => text.checkVisibility())
        .map(text => parseFloat(getComputedStyle(text).fontSize)
            * Math.hypot(text.getScreenCTM().a, text.getScreenCTM().b))),
    cut: [...document.querySelectorAll("svg text")].filter(text => {
        const box = text.getBoundingClientRect(), chart = text.ownerSVGElement.getBoundingClientRect();
        return box.left < chart.left - 1 || box.right > chart.right + 1;
    }).map(text => text.textContent),
    tables: [...document.querySelectorAll(".scroll")].map(box => [
        box.scrollWidth > box.clientWidth, getComputedStyle(box, "::before").display === "block"]),
})"""


@pytest.mark.full
@pytest.mark.parametrize("width", [390, 600])
def test_a_narrow_page_can_be_read(reports, width):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_viewport_size({"width": width, "height": 800})
        for name in ("run", "grid"):
            page.goto((reports / name / "report.html").as_uri())
            page.evaluate(
                "() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
            )
            found = page.evaluate(MEASURE)
            assert (found["overflow"], found["cut"]) == (0, [])
            assert 11 <= found["smallest"] < 20
            assert found["tables"] == [[True, True]], "Each has one table that scrolls, and says so."
