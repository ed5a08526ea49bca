import os

import pytest
import scripted_worker
from hypothesis import settings

from harness import Run
from macml.runner import launch
from macml.runner.records.job import Job, Settings
from macml.runner.supervisor import process

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)

settings.register_profile("seeded", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MACML_HOME", str(tmp_path_factory.mktemp("home")))


TRAITS = {"family": "mlp", "model": "mlp 64", "optimizer": "Adam", "data": "digits", "batch_size": "32"}


@pytest.fixture
def supervise(tmp_path, monkeypatch, capfd):
    """Run the real supervisor over scripted workers, one script for each attempt."""
    monkeypatch.setattr(process, "_START", scripted_worker.START)
    monkeypatch.chdir(tmp_path)

    def run(*scripts, folder="run", resume=False, traits=TRAITS, arguments=(), **config):
        settings = Settings.from_config({"mlflow": {"enabled": False}, **config})
        job = Job("scripted", {"scripts": scripts, **dict(arguments)}, "a script", settings, traits=traits)
        summary = launch.run(job, tmp_path / folder, resume=resume)
        screen = capfd.readouterr()
        return Run(tmp_path, tmp_path / folder, summary.exit_status, screen.out + screen.err)

    return run
