"""A sweep's report while it runs, and its records in MLflow."""

import pytest

from macml.runner import BadInput

WAITS_FOR_THE_REPORT = """
import threading
while folder.name == "1" and './0/report.html' not in (
    (folder.parent / "report.html").read_text() if (folder.parent / "report.html").exists() else ""
):
    threading.Event().wait(0.05)
"""


def everything_in(run):
    client = run.mlflow
    return {
        one.info.run_name: (
            dict(one.info),
            one.data.tags,
            {name: len(client.get_metric_history(one.info.run_id, name)) for name in one.data.metrics},
        )
        for one in run.mlflow_runs()
    }


def test_the_report_exists_while_the_sweep_runs(sweep):
    run = sweep("-m", "optimizer.learning_rate=0.1,0.2", first=WAITS_FOR_THE_REPORT)
    assert (run.exit_status, run.trained) == (0, ["0", "1"])
    assert "still running" not in (run.folder / "report.html").read_text()


def test_names_differ_early_and_logging_again_changes_nothing(sweep):
    run = sweep("-m", "optimizer.learning_rate=0.1,0.2", mlflow=True)
    before = everything_in(run)
    assert sweep("log=sweep").exit_status == 0
    assert everything_in(run) == before

    run.folder.rename(run.cwd / "earlier")
    names = [
        one.info.run_name for one in sweep("-m", "optimizer.learning_rate=0.1,0.2", mlflow=True).mlflow_runs()
    ]
    assert len({name[:20] for name in names}) == 6
    assert all("sweep" in name for name in names)


def test_a_key_is_checked_against_each_swept_model(sweep):
    for models in ("cnn,resnet", "resnet,cnn"):
        with pytest.raises(BadInput, match="The keys of model=cnn are"):
            sweep("-m", f"model={models}", "model.depth=8")
    assert sweep("-m", "model=lstm,gru", "model.bidirectional=true").exit_status == 0
