"""On the Metal-shaped device, which of Keras's common parts fail, and what cures them."""

import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import pytest

from harness import environment

pytestmark = [pytest.mark.tensorflow, pytest.mark.full, pytest.mark.legacy]
KERAS_3 = importlib.metadata.version("keras").startswith("3")
# Keras 2's legacy optimizers update an Embedding through sparse ops, which Metal lacks.
SPARSE = [f"legacy {name}" for name in ("Adam", "RMSprop", "Adagrad", "Adadelta", "Adamax", "Nadam", "Ftrl")]


def survey(folder, remedies, *cases):
    line = [sys.executable, Path(__file__).with_name("survey.py"), remedies, *cases]
    done = subprocess.run(line, env=environment(folder, {"metal": True}), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def test_nearly_all_take_a_step_under_the_remedies_that_a_run_starts_with(tmp_path):
    # Keras compiles a grouped convolution with XLA. The test device cannot show that cure: it borrows the
    # CPU's kernel, which has no gradient for groups.
    expected = {"Conv2D grouped": "xla_off"} | dict.fromkeys(
        [] if KERAS_3 else SPARSE, "pin_to_cpu:embedding"
    )
    assert survey(tmp_path, "fusion_off,gpu_tuning,precautions") == expected


def test_the_first_remedy_that_a_run_would_try_cures_most_of_the_rest(tmp_path):
    cases = ["MultiHeadAttention masked", "MultiHeadAttention masked and causal"] if KERAS_3 else SPARSE
    (remedy,) = set(survey(tmp_path, "fusion_off", *cases).values())
    assert remedy == ("folding_off" if KERAS_3 else "pin_to_cpu:embedding")
    # Metal lacks even the dense update of these two, so every layer with weights has to follow.
    left = {} if KERAS_3 else dict.fromkeys(["legacy Adamax", "legacy Ftrl"], "pin_to_cpu:dense")
    assert survey(tmp_path, f"fusion_off,{remedy}", *cases) == left
