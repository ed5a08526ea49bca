import os
import runpy
import signal

import pytest
import scripted_worker
from hypothesis import settings

from harness import TESTS, Run
from macml.runner import launch, machine
from macml.runner.records.job import Job, Settings
from macml.runner.supervisor import process

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)

settings.register_profile("seeded", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # Under nohup every child would inherit an ignored SIGHUP. A handler is not inherited.
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)
    on_the_real_gpu = any("metal/checks.py" in argument for argument in config.args)
    on_the_test_device = "TEST_DEVICE_STATE" in os.environ  # It may itself pass for tensorflow-metal.
    if machine.installed("tensorflow-metal") and not (on_the_real_gpu or on_the_test_device):
        folder = TESTS / "without_metal"
        runpy.run_path(folder / "sitecustomize.py")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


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
