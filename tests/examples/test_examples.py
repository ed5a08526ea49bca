"""Runs the commands of examples/README.md, in a copy of each project."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from data.samples import write_reviews

from macml.runner.data.tokens import SPECIAL

pytestmark = [pytest.mark.tensorflow, pytest.mark.full]

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def enter(tmp_path, monkeypatch):
    return lambda name: monkeypatch.chdir(shutil.copytree(EXAMPLES / name, tmp_path / name))


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def train(command):
    python("-m", "macml.runner.cli.train", *command.split(), "hydra.run.dir=run", "mlflow.enabled=false")
    return json.loads(Path("run/summary.json").read_text())["metrics"]


def test_own_table(enter):
    enter("own_table")
    assert train("--config-dir configs +experiment=wine")["val_accuracy"] > 0.85


def test_own_images(enter):
    enter("own_images")
    python("make_images.py")
    assert train("data=images data.root=pictures data.channels=1 train.epochs=5")["val_accuracy"] > 0.9


def test_plain_script(enter):
    enter("plain_script")
    assert float(re.search(r"Held-out accuracy: (\S+)", python("train.py"))[1]) > 0.9


def test_pretrained_bert_with_a_tiny_checkpoint(enter):
    from safetensors import numpy as safetensors

    enter("pretrained_bert")
    vocabulary = [*SPECIAL, "great", "dull"]
    shapes = {
        f"embeddings.{name}_embeddings.weight": (rows, 8)
        for name, rows in [("word", 6), ("position", 64), ("token_type", 2)]
    }
    dense = ["attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"]
    for name in [*dense, "intermediate.dense", "output.dense"]:
        shapes |= {f"encoder.layer.0.{name}.weight": (8, 8), f"encoder.layer.0.{name}.bias": (8,)}
    weights = {
        name: np.random.default_rng(n).normal(0, 0.2, shape) for n, (name, shape) in enumerate(shapes.items())
    }
    for name in ("embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"):
        weights |= {f"{name}.LayerNorm.weight": np.ones(8), f"{name}.LayerNorm.bias": np.zeros(8)}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    Path("pretrained").mkdir()
    Path("pretrained/config.json").write_text(json.dumps({**sizes, "layer_norm_eps": 1e-12}))
    Path("pretrained/vocab.txt").write_text("\n".join(vocabulary))
    safetensors.save_file(weights, "pretrained/model.safetensors")
    write_reviews(Path("reviews.csv"), 200)
    command = "--config-dir configs +experiment=finetune data.path=reviews.csv data.target=verdict"
    assert train(f"{command} optimizer.learning_rate=0.03 train.epochs=8")["val_accuracy"] > 0.9
