"""Runs the commands of examples/README.md, in a copy of each project."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from data.samples import write_reviews

from harness import results, shown
from macml.runner.codec.tokens import SPECIAL

pytestmark = [pytest.mark.tensorflow, pytest.mark.full]

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def enter(tmp_path, monkeypatch):
    def commands_of(name):
        monkeypatch.chdir(shutil.copytree(EXAMPLES / name, tmp_path / name))
        return shown("examples/README.md", f"`{name}`")

    return commands_of


def shell(*lines):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    done = subprocess.run(" && ".join(lines), shell=True, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def accuracy():
    return json.loads(Path("run/summary.json").read_text())["metrics"]["val_accuracy"]


@pytest.mark.parametrize("name", ["own_table", "own_images", "two_stages"])
def test_it_trains_and_predicts(enter, name):
    shell(*enter(name))
    assert accuracy() > 0.85
    assert len(Path("predictions.csv").read_text().splitlines()) > 100


def test_sweep_a_script(enter):
    shell(*enter("sweep_a_script"))
    assert [row["lr"] for row in results(Path("grid"))] == ["1e-2", "1e-3"]
    assert float(results(Path("book"))[0]["accuracy"]) > 0.85
    assert Path("grid/0/files/best.keras").exists() and not Path("best.keras").exists()
    assert "image/png" in Path("book/1/digits.ipynb").read_text()


def test_plain_script(enter):
    assert float(re.search(r"Held-out accuracy: (\S+)", shell(*enter("plain_script")))[1]) > 0.9


def test_pretrained_bert_with_a_tiny_checkpoint(enter):
    from safetensors import numpy as safetensors

    *_, command = enter("pretrained_bert")  # The others download the real one.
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
    shell(f"{command} optimizer.learning_rate=0.03 train.epochs=8 hydra.run.dir=run")
    assert accuracy() > 0.9
