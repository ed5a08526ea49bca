import pytest

from macml.runner.records.secrets import HIDDEN, Secrets


@pytest.mark.parametrize(
    "config",
    [
        {"argv": ["--api-key=hunter22"]},
        {"argv": ["--epochs", "3", "--password", "hunter22"]},
        {"argv": ["-H", "Authorization: Bearer hunter22"]},
        {"argv": ["--db=postgresql://me:hunter22@host/db"]},
        {"argv": ["+data.token='hunter22'"]},
        {"authToken": "hunter22"},
        {"wandb_key": "hunter22"},
        {"headers": {"Authorization": "Bearer hunter22"}},
        {"credentials": {"mine": "hunter22"}},
        {"sources": [{"url": "https://host/x?sig=hunter22"}]},
    ],
    ids=str,
)
def test_a_secret_is_hidden_in_its_place_and_in_any_text(config):
    secrets = Secrets(config)
    assert "hunter22" not in str(secrets.hide(config))
    assert secrets.hide("401 for hunter22.") == f"401 for {HIDDEN}."


def test_a_short_secret_is_hidden_only_beside_its_name():
    argv = ["--api-key=X", "--password", "Y", "--axis", "X"]
    secrets = Secrets({"argv": argv})
    assert secrets.hide(argv) == [f"--api-key={HIDDEN}", "--password", HIDDEN, "--axis", "X"]
    assert secrets.hide(" ".join(argv)) == f"--api-key={HIDDEN} --password {HIDDEN} --axis X"


def test_a_models_own_keys_and_tokens_stay():
    config = {
        "key_dim": 64,
        "max_tokens": 9,
        "pad_token": "<padding>",
        "label_key": "species",
        "monkey": "bonobo",
    }
    assert Secrets(config).hide(config) == config


def test_a_link_keeps_its_sort_order_and_loses_its_key():
    link = "http://host/#/runs?orderByKey=metrics.loss&apiKey="
    assert Secrets({}).hide(f"{link}hunter22") == link + HIDDEN
