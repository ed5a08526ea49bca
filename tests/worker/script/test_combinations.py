"""A few of the combinations that benchmarks/reruns.py runs by the hundred."""

import os

import pytest
from forking_python import ForkingPython
from rerun_combinations import SAME_MATHS, Combination, combination, outcome

pytestmark = pytest.mark.tensorflow
full = pytest.mark.full

# None of these makes a second run of `python` train on anything else than the first.
NO_FEEDBACK = ("cache", "tf.data cache", "skip what is done", "append", "config file", "environment variable")


@pytest.fixture(scope="module")
def python():
    server = ForkingPython(os.environ | SAME_MATHS)
    yield server
    server.close()


@pytest.mark.parametrize(
    "seed", [16, pytest.param(5, marks=full), pytest.param(22, marks=full), pytest.param(10, marks=full)]
)
def test_the_output_and_the_whole_folder_are_those_of_python(tmp_path, python, seed):
    assert outcome(combination(seed), tmp_path, python)[0] == "equal", (tmp_path / "screen.txt").read_text()


@pytest.mark.parametrize(
    ("event", "edit", "habits", "steps"),
    [
        ("own error", "after training", NO_FEEDBACK, 0),
        pytest.param("own error", "inside training", ("schedule",), 18, marks=full),
        pytest.param("own error", "before training", ("schedule",), 18, marks=full),
        pytest.param("own error", "module", ("callback in another module",), 18, marks=full),
        pytest.param("own error", "settings", ("environment variable",), 18, marks=full),
        pytest.param("kill", "none", ("memory-map", "SQLite", "load if it exists"), 9, marks=full),
    ],
)
def test_only_what_an_edit_can_have_changed_is_trained_again(tmp_path, python, event, edit, habits, steps):
    found = outcome(Combination(habits, event, edit), tmp_path, python)
    assert found == ("equal", steps), (tmp_path / "screen.txt").read_text()
