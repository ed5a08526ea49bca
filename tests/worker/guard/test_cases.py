"""Every shape of work, on a sound GPU and on one that is wrong in silence. `python` on the CPU has the right numbers."""

import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import filelock
import pytest

from harness import macml_run

pytestmark = pytest.mark.tensorflow
full = pytest.mark.full

CASES = Path(__file__).with_name("cases")
METAL, RELU = {"metal": True}, {"wrong_relu": True}
# In this order in one process. The last ends it.
TOGETHER = """
first_layer_subclass direct_call early_thread brief_fault
no_weights eager_loop run_eagerly direct_strings_and_columns integer_output lookup_in_model text_layer_in_model
lookup_at_the_output python_metric rate_for_each_layer two_epsilons loss_for_each_output spell rejection_sampling os_exit
"""
if metadata.version("keras") < "3":  # The others are written for Keras 3.
    TOGETHER = "no_weights run_eagerly lookup_in_model text_layer_in_model python_metric spell rejection_sampling os_exit"
ALL_IN_ONE = """
import runpy, sys
for name in sys.argv[2:]:
    print("#", name, flush=True)
    runpy.run_path(f"{sys.argv[1]}/{name}.py")
"""


def numbers(text):
    return [float(number) for number in re.findall(r"-?\d+\.?\d*(?:e-\d+)?", text)]


def by_case(printed):
    return {name: numbers(text) for name, text in re.findall(r"# (\w+)\n([^#]*)", printed)}


@pytest.fixture
def right(tmp_path_factory, request):
    folder = tmp_path_factory.getbasetemp() / "cases-under-python"
    with filelock.FileLock(f"{folder}.lock"):
        if not (file := folder / "printed").exists():
            folder.mkdir(exist_ok=True)
            line = [sys.executable, "-c", ALL_IN_ONE, CASES, *TOGETHER.split()]
            file.write_bytes(subprocess.check_output(line, cwd=folder))
    return {
        name: pytest.approx(values, rel=2e-3, abs=1e-4) for name, values in by_case(file.read_text()).items()
    }


@pytest.mark.legacy
def test_on_a_sound_gpu_each_stays_there_and_is_verified(tmp_path, right):
    (tmp_path / "s.py").write_text(ALL_IN_ONE)
    run, printed = macml_run(
        tmp_path, "s.py", CASES, *TOGETHER.split(), faults=METAL | {"shared_epsilon": True}
    )
    assert (run.faults, run.final_plan[0], run.summary["verified"]) == ([], "gpu", True), run.screen
    assert by_case(printed) == right


@pytest.mark.parametrize(
    ("name", "faults", "words"),
    [
        pytest.param("eager_loop", RELU, "Moving Relu to the CPU"),
        pytest.param("spell", {"wrong_relu": {"step": 5, "until": 75}}, "Moving Relu to the CPU"),
        *(
            pytest.param(*row, marks=full)
            for row in [
                ("run_eagerly", {"wrong_gradient": True}, "in the op ReluGrad"),
                ("eager_loop", {"wrong_fused_update": True}, "in the op ResourceApplyAdam"),
                ("no_weights", RELU, "numbers are wrong"),
                ("direct_call", RELU, "Moving Relu to the CPU"),
                ("direct_strings_and_columns", RELU, "Moving Relu to the CPU"),
                ("lookup_in_model", RELU, "starting in layer dense"),
                ("text_layer_in_model", RELU, "starting in layer dense"),
                ("lookup_at_the_output", RELU, "starting in layer dense"),
                ("python_metric", RELU, "starting in layer dense"),
                ("os_exit", {"wrong_relu": {"relu": 10}}, "starting in layer dense"),
            ]
        ),
    ],
)
def test_on_a_wrong_gpu_each_ends_on_the_right_numbers(tmp_path, right, name, faults, words):
    run, printed = macml_run(tmp_path, CASES / f"{name}.py", faults=METAL | faults)
    assert (set(run.faults), run.summary["verified"]) == ({"wrong_result"}, True), run.screen
    assert words in " ".join(run.screen.split())
    assert numbers(printed)[-len(right[name].expected) :] == right[name]


@pytest.mark.parametrize("when", ["last_validation", pytest.param("short_batches", marks=full)])
def test_a_fault_that_touches_only_a_few_steps_is_caught(tmp_path, right, when):
    run, printed = macml_run(tmp_path, CASES / "brief_fault.py", faults=METAL, WRONG_ONLY_IN=when)
    assert (set(run.faults), run.summary["verified"]) == ({"wrong_result"}, True), run.screen
    assert numbers(printed) == right["brief_fault"]


def test_a_thread_that_is_older_than_tensorflow_computes_on_the_cpu(tmp_path):
    run, printed = macml_run(tmp_path, CASES / "early_thread.py", faults=METAL | RELU)
    assert (numbers(printed), run.summary["verified"]) == ([0, 7], True), run.screen


@full
@pytest.mark.parametrize(
    ("name", "mlx", "kinds"),
    [("integer_output", {"wrong_relu": 0}, ["wrong_result"]), ("loss_for_each_output", {}, [])],
)
def test_so_does_each_under_mlx(tmp_path, right, name, mlx, kinds):
    settings = ["mlflow.enabled=false", "fallback.start_with=[mlx]"]
    run, printed = macml_run(tmp_path, CASES / f"{name}.py", settings=settings, faults={"mlx": mlx})
    assert (run.faults, run.summary["verified"], numbers(printed)) == (kinds, True, right[name]), run.screen


@full
def test_a_second_trace_is_not_taken_for_a_slow_step(tmp_path):
    run, _ = macml_run(tmp_path, CASES / "short_batch_first.py", faults=METAL)
    assert (run.faults, run.final_plan[0], run.summary["verified"]) == ([], "gpu", True), run.screen


@full
def test_eager_dropout_that_is_stuck_is_drawn_on_the_cpu(tmp_path):
    (tmp_path / "s.py").write_text(
        "import keras, numpy as np\n"
        "dropout = keras.layers.Dropout(0.5)\n"
        "print(len({dropout(np.ones((1, 64)), training=True).numpy().tobytes() for _ in range(5)}))\n"
    )
    run, printed = macml_run(tmp_path, "s.py", faults=METAL | {"stuck_random": True})
    assert (printed, run.faults, run.final_plan[0]) == ("5\n", ["wrong_result"], "gpu"), run.screen
