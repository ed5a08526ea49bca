"""A setting that cannot be honoured is refused, or a line says that it is not used."""

import pytest

from macml.runner import BadInput, launch
from macml.runner.cli import train
from macml.runner.supervisor.unused_settings import describe_unused_settings


@pytest.fixture
def lines_for(tmp_path, monkeypatch, capfd):
    """Takes a command line as far as its launch, and returns all that it says of unused settings."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.delenv("KERAS_BACKEND", raising=False)
    (tmp_path / "t.csv").write_text("a,b\n1,2\n")

    def stop_at_the_launch(job, folder):
        print(*describe_unused_settings(job), sep="\n")
        raise SystemExit

    def run(*line):
        with pytest.raises(SystemExit):
            train.run(list(line))
        screen = capfd.readouterr()
        return [line for line in (screen.err + screen.out).splitlines() if "is not used" in line]

    monkeypatch.setattr(launch, "run", stop_at_the_launch)
    return run


TABLE = ["data=table", "data.path=t.csv", "data.target=b"]


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ([], None),
        ([*TABLE, "train.monitor=val_mae"], None),
        (["train.monitor=val_accuracy"], "train.monitor"),
        (["sweep.prune=true"], "sweep.prune"),
        (["hydra.job.chdir=true"], "hydra.job.chdir"),
        (["device=gpu", "fallback.start_with=[cpu]"], "cpu in fallback.start_with"),
        (["debug=true", "monitor.hang_seconds=5"], "monitor.hang_seconds"),
        (["train.linear_start=true"], "train.linear_start"),
        (["data.splitter=stratified"], "data.splitter"),
        ([*TABLE, "data.sheet=prices"], "data.sheet"),
    ],
)
def test_a_line_names_each_setting_that_has_no_effect(lines_for, line, named):
    assert [one.partition(" is not used")[0] for one in lines_for(*line)] == ([named] if named else [])


def test_another_back_end_is_named_wherever_it_was_chosen(lines_for, monkeypatch, tmp_path):
    (tmp_path / "keras.json").write_text('{"backend": "jax"}')
    assert "The back end jax in" in lines_for()[0]
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    assert lines_for()[0].startswith("KERAS_BACKEND=torch is not used")


def test_a_config_file_that_ours_would_hide_is_never_passed_over_in_silence(lines_for, tmp_path):
    lines_for("train.epochs=3", "hydra.run.dir=run")
    with pytest.raises(BadInput, match="resume=run"):
        train.run(["--config-path", "run/.hydra", "--config-name", "config"])
    (tmp_path / "mine/model").mkdir(parents=True)
    (tmp_path / "mine/model/cnn.yaml").write_text("filters: [1]")
    assert "cnn.yaml is not used" in lines_for("--config-dir", "mine", "model=cnn")[0]
    with pytest.raises(BadInput, match="no flags"):
        train.run(["resume=run", "--config-dir", "mine"])
