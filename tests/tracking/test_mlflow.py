"""MLflow as the supervisor feeds it, from scripted workers."""

import socket

import pytest

from macml.runner.tracking.mlflow import background

ON = {"mlflow": {"enabled": True}}
CRASH_THEN_FINISH = ("steps(25); save(); steps(10); os.abort()", "steps(15)")


def test_a_store_that_was_down_is_caught_up_later_and_a_replay_adds_nothing(supervise, tmp_path):
    with socket.socket() as nobody_listens:
        nobody_listens.bind(("127.0.0.1", 0))
        down = f"http://127.0.0.1:{nobody_listens.getsockname()[1]}"
        run = supervise(*CRASH_THEN_FINISH, mlflow={"tracking_uri": down})
    assert (run.exit_status, run.summary["mlflow_run_id"]) == (0, None)
    assert "To catch it up: macml-train log=run" in run.screen

    for _ in range(2):
        run = supervise(*CRASH_THEN_FINISH, resume=True, mlflow={"tracking_uri": "sqlite:///mlflow.db"})
        (logged,) = run.mlflow_runs()
        assert (len(run.attempts), logged.info.status) == (2, "FINISHED")
        assert run.curve("loss") == [(step, 1 / step) for step in (10, 20, 30, 40)]
    assert (logged.data.tags["faults"], logged.data.tags["remedies"]) == ("native_crash", "retry")
    assert "continuing from step 25" in logged.data.tags["mlflow.note.content"]


def test_a_store_that_never_answers_holds_up_nothing(supervise, monkeypatch):
    monkeypatch.setattr(background, "_PATIENCE_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        run = supervise("steps(30)", mlflow={"tracking_uri": f"http://127.0.0.1:{silent.getsockname()[1]}"})
    assert (run.exit_status, run.summary["steps"]) == (0, 30)
    assert "is behind" in run.screen


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("os._exit(3)", "FAILED"),
        ("heard('FitStarted'); os.kill(os.getppid(), signal.SIGTERM); obey()", "KILLED"),
    ],
)
def test_statuses_are_true(supervise, script, status):
    assert [run.info.status for run in supervise(script, **ON).mlflow_runs()] == [status]


def test_a_run_whose_supervisor_died_is_not_left_running(supervise):
    first = supervise("steps(1)", **ON)
    orphan = first.summary["mlflow_run_id"]
    first.mlflow.update_run(orphan, status="RUNNING")
    first.mlflow.set_tag(orphan, "macml.supervisor", f"{socket.gethostname()} 1 0")
    supervise("steps(1)", folder="later", **ON)
    assert first.mlflow.get_run(orphan).info.status == "KILLED"


def test_a_run_is_ended_by_its_own_machine_alone_in_whichever_experiment(tmp_path, monkeypatch):
    from macml.runner import machine
    from macml.runner.tracking.mlflow import owners, store

    client, first = store.open_experiment(f"sqlite:///{tmp_path}/mlflow.db", "first")
    client.create_experiment("later")
    runs = [
        client.create_run(first, tags={owners.SUPERVISOR_TAG: f"{host} 1 0"}).info.run_id
        for host in (machine.identity(), "0123456789ab")
    ]
    search = client.search_experiments
    monkeypatch.setattr(client, "search_experiments", lambda **page: search(max_results=1, **page))
    store.end_orphaned_runs(client)
    assert [client.get_run(run).info.status for run in runs] == ["KILLED", "RUNNING"]
    assert not owners.is_gone(f"{socket.gethostname()} 1 0", store_is_local=False)


def test_a_deleted_experiment_stays_deleted_and_the_run_is_logged(tmp_path, capsys):
    from macml.runner.tracking.mlflow import store

    uri = f"sqlite:///{tmp_path}/mlflow.db"
    client, deleted = store.open_experiment(uri, "macml")
    client.delete_experiment(deleted)
    (experiment,) = {store.open_experiment(uri, "macml")[1] for _ in range(2)}
    assert client.get_experiment(client.create_run(experiment).info.experiment_id).name == "macml-2"
    assert client.get_experiment(deleted).lifecycle_stage == "deleted"
    assert "logged to macml-2" in capsys.readouterr().err


def test_secrets_stay_out_and_odd_names_get_in(supervise, monkeypatch, tmp_path):
    monkeypatch.setenv("HUB_TOKEN", "from-the-environment")
    arguments = {"data": {"api_key": "from-the-config", "url": "https://me:in-a-uri@host/x", "top@5(%)": 1}}
    run = supervise("print(os.environ['HUB_TOKEN']); steps(1)", arguments=arguments, **ON)
    assert run.mlflow_runs()[0].data.params["data.top_5___"] == "1"
    stored = b"".join(path.read_bytes() for path in (tmp_path / "mlflow.db", *tmp_path.glob("mlruns/**/*.*")))
    assert b"https://host/x" in stored
    assert [
        secret for secret in (b"from-the-environment", b"from-the-config", b"in-a-uri") if secret in stored
    ] == []


# The tables are the installed release's, so a later one fails here only if it changes them.
@pytest.mark.parametrize(("version", "is_followed"), [("3.19.0", True), ("3.99.0", False)])
def test_a_moved_store_is_mended_only_in_tables_that_we_know(
    tmp_path, monkeypatch, capsys, version, is_followed
):
    from macml.runner.tracking.mlflow import store

    client, experiment = store.open_experiment(f"sqlite:///{tmp_path}/old/mlflow.db", "macml")
    run, model = client.create_run(experiment).info.run_id, client.create_logged_model(experiment).model_id
    client.log_text(run, "kept", "note.txt")
    (tmp_path / "old").rename(tmp_path / "new")
    monkeypatch.setattr(store.mlflow, "__version__", version)
    client, experiment = store.open_experiment(f"sqlite:///{tmp_path}/new/mlflow.db", "macml")
    places = (
        client.get_experiment(experiment).artifact_location,
        client.get_run(run).info.artifact_uri,
        client.get_logged_model(model).artifact_location,
    )
    assert ["/new/" in place for place in places] == [is_followed] * 3
    assert ("This project has moved" in capsys.readouterr().err) != is_followed
