from pathlib import Path

import pytest
from data.samples import config_of

import macml.configs
from macml.runner.jobs.composition import compose, open_hydra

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
