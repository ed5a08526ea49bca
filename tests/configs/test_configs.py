from pathlib import Path

import pytest
from data.samples import config_of

import macml.configs
from macml.runner.jobs.composition import compose, open_hydra, tidy

ROOT = Path(macml.configs.__file__).parent


@pytest.mark.parametrize(
    "option", sorted(f"{path.parent.name}={path.stem}" for path in ROOT.glob("*/*.yaml"))
)
def test_every_option_composes(option):
    group, name = option.split("=")
    with open_hydra() as hydra:
        config = compose(hydra, "config", [f"+{option}" if group == "experiment" else option])
    assert config.hydra.runtime.choices[group] == name


def test_the_data_picks_the_model_unless_told_otherwise():
    assert config_of("data=cifar100")["model"]["depth"] == 20
    assert "filters" in config_of("model=cnn", "data=cifar100")["model"]
    config = config_of("+experiment=resnet50_cifar100", "data=cifar10")
    assert (config["data"]["name"], config["model"]["name"]) == ("cifar10", "ResNet50")


@pytest.mark.parametrize(
    "name", ["weight(kg)", "Bob's", "size (m², net)", "[EUR] price", "range(km)", 'screen 5"']
)
def test_names_work_as_the_shell_passes_them(name, tmp_path):
    (path := tmp_path / "Bob's data (1).csv").touch()
    data = config_of("data=table", f"data.path={path}", f"data.target={name}", "data.decimal=,")["data"]
    assert (data["path"], data["target"], data["decimal"]) == (str(path), name, ",")


def test_such_names_work_in_lists_and_sweeps(tmp_path):
    keys = "data=table", f"data.path={tmp_path}", "data.target=y", "data.drop=[weight(kg),Bob's,cost [EUR],a]"
    assert config_of(*keys)["data"]["drop"] == ["weight(kg)", "Bob's", "cost [EUR]", "a"]
    assert tidy(["data.target=a(kg),b"]) == ["data.target='a(kg)',b"]
    plain = [
        "a=range(1,5)",
        "b=[1,2],[3]",
        "c={x:1,y:2}",
        "d='x, y'",
        "e=[[1,2],[3]]",
        "f=choice(a,b)",
        "g=[]",
        "h=1,2",
    ]
    assert tidy(plain) == plain
