import pytest
import scripted_worker

from harness import Run
from macml.runner.cli import train
from macml.runner.supervisor import process

SCORED = """
steps(20)
rate, fold = config["optimizer"]["learning_rate"], config["data"]["fold"] or 0
scores.update(val_loss=abs(rate - 0.2) + fold / 100 + config["seed"] / 1000, val_accuracy=rate)
if config["train"]["score_test"]:
    scores.update(test_loss=0.5)
with open("trained.txt", "a") as file:
    print(folder.name, file=file)
"""


@pytest.fixture
def sweep(tmp_path, monkeypatch, capfd):
    """The real command over scripted workers. `first` runs in each before it trains."""
    monkeypatch.setattr(process, "_START", scripted_worker.START)
    monkeypatch.chdir(tmp_path)

    def run(*arguments, first="", script=SCORED, mlflow=False):
        monkeypatch.setenv("SCRIPT", first + script)
        (tmp_path / "trained.txt").write_text("")
        if not arguments[0].startswith(("resume=", "log=")):
            arguments = (*arguments, "hydra.sweep.dir=sweep", f"mlflow.enabled={mlflow}")
        status, screen = train.run(list(arguments)), capfd.readouterr()
        result = Run(tmp_path, tmp_path / "sweep", status, screen.out + screen.err)
        result.trained = (tmp_path / "trained.txt").read_text().split()
        return result

    return run
