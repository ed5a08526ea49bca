import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from harness import job_from_overrides
from macml.runner.cli.train import run
from macml.runner.errors import BadInput
from macml.runner.jobs.overrides import with_overrides


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pictures").mkdir()
    (tmp_path / "my_model.py").write_text("import a_slow_library\ndef build(input_shape, num_outputs): ...\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train.epoch=3", "train.epoch is not a setting. Did you mean train.epochs?"),
        ("+train.epoch=3", "Did you mean train.epochs?"),
        ("epochs=3", "Did you mean train.epochs?"),
        ("optimizer.lr=3", "Did you mean optimizer.learning_rate?"),
        ("+experiment=resnet_cifr", "Did you mean resnet_cifar?"),
        ("optimizer=adan", "Did you mean adam?"),
        ("train.epochs=many", "must be a whole number, not many"),
        ("train.epochs=0", "must be at least 1"),
        ("optimizer.learning_rate=nan", "must be 0 or more"),
        ("device=gpus", "Did you mean gpu?"),
        ("model=resnet model.depth=21", "6n + 2"),
        ("data.validation=0.6 data.test=0.5", "nothing to train on"),
        ("fallback.start_with=[xla_of]", "Did you mean xla_off?"),
        ("+experiment=resnet_cifar data.root=picturs", "/pictures?"),
        ("data=table", "needs data.path=... data.target=..."),
        ("model=custom model._target_=my_modl.build", "Did you mean my_model?"),
        ("model=custom model._target_=my_model.bild", "Did you mean build?"),
        ("seed=${nothing}", "seed cannot be resolved"),
        ("-m train.epochs=1,0", "must be at least 1"),
        ("resume=nowhere", "does not exist"),
        ("--config-dir nowhere", "does not exist"),
    ],
)
def test_a_bad_config_is_a_sentence_and_leaves_nothing(arguments, message, tmp_path):
    with pytest.raises(BadInput) as caught:
        run(arguments.split())
    assert message in str(caught.value)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["my_model.py", "pictures"]


def test_a_bad_config_exits_2_before_any_heavy_import():
    command = [sys.executable, "-X", "importtime", "-m", "macml.runner.cli.train", "device=tpu"]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "hydra" in imported and not imported & {"tensorflow", "keras", "mlflow", "pandas", "sklearn"}


def test_a_users_experiment_is_found_and_checked(tmp_path):
    experiment = tmp_path / "mine" / "experiment" / "mine.yaml"
    experiment.parent.mkdir(parents=True)
    experiment.write_text("# @package _global_\ntrain: {epochs: 7}\n")
    assert job_from_overrides(["+experiment=mine"], "mine")[0].arguments["train"]["epochs"] == 7
    experiment.write_text("# @package _global_\nmodel: {unit: 7}\n")
    with pytest.raises(BadInput, match=r"Did you mean model\.units"):
        job_from_overrides(["+experiment=mine"], "mine")


def test_each_job_gets_a_folder_of_its_own(tmp_path):
    (job, first), (_, second) = job_from_overrides(["seed=3"]), job_from_overrides([])
    assert first != second and Path.cwd() == tmp_path
    assert job.name == "mlp on digits"
    assert sorted(path.name for path in first.iterdir()) == [".gitignore", ".hydra", "job.json"]
    with pytest.raises(BadInput, match="holds another run"):
        job_from_overrides([f"hydra.run.dir={first}"])
    (first / "job.json").touch()
    with pytest.raises(BadInput, match="holds another run"):
        job_from_overrides([f"hydra.run.dir={first}"])
    assert yaml.safe_load((first / ".hydra" / "overrides.yaml").read_text()) == ["seed=3"]


def test_paths_become_absolute(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "größe (1).csv").touch()
    job, _ = job_from_overrides(["data=table", "data.path=~/größe (1).csv", "data.target=price (EUR)"])
    assert job.arguments["data"]["path"] == str(tmp_path / "größe (1).csv")
    assert job.arguments["data"]["target"] == "price (EUR)"


def test_a_models_family_follows_its_code_and_not_its_sizes(tmp_path):
    def traits(width):
        return job_from_overrides(["model=custom", "model._target_=my_model.build", f"model.width={width}"])[
            0
        ].traits

    narrow, wide = traits(1), traits(2)
    assert narrow["family"] == wide["family"] and narrow["model"] != wide["model"]
    (tmp_path / "my_model.py").write_text("def build(input_shape, num_outputs): pass\n")
    assert traits(1)["family"] != narrow["family"]


def test_a_resumed_run_changes_only_what_leaves_the_maths_alone():
    job, _ = job_from_overrides(["train.epochs=3", "monitor.hang_seconds=5"])
    assert with_overrides(job, []) == job
    changed = with_overrides(job, ["train.epochs=9", "device=cpu", "fallback.race=false"])
    assert (changed.arguments["train"]["epochs"], changed.arguments["device"]) == (9, "cpu")
    assert (changed.settings.fallback.race, changed.settings.monitor.hang_seconds) == (False, 5)
    for override, message in {
        "seed=1": "cannot change",
        "train.epochs=x": "whole number",
        "device=x": "auto",
    }.items():
        with pytest.raises(BadInput, match=message):
            with_overrides(job, [override])


def test_help_and_cfg_only_print(capsys, tmp_path):
    assert run(["--help"]) == 0
    assert "resnet_cifar" in capsys.readouterr().out
    assert run(["--cfg", "job", "train.epochs=7"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["train"]["epochs"] == 7
    assert not (tmp_path / "outputs").exists()
