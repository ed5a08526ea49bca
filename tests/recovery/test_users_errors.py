"""The user's own errors fail as the user's, with the cause last on the screen."""

import pytest

from harness import custom, train
from macml.runner.records import remembered

pytestmark = pytest.mark.tensorflow

QUIET = ["train.epochs=1", "mlflow.enabled=false", "fallback.start_with=[xla_off]"]


@pytest.mark.parametrize("debug", [False, pytest.param(True, marks=pytest.mark.full)])
def test_an_exception_is_the_users_at_once(tmp_path, debug):
    run = train(tmp_path, *QUIET, *custom("raises"), f"debug={debug}", faults={})
    assert (run.exit_status, run.faults, run.summary["status"]) == (1, ["user_error"], "failed")
    assert "building my model" in run.screen
    assert 'hostile_models.py", line' in run.screen
    assert "runner/worker" not in run.screen
    assert run.screen.strip().endswith("KeyError: 'my own mistake'")


def test_a_real_shape_error_comes_again_on_the_cpu(tmp_path):
    run = train(tmp_path, *QUIET, *custom("wrong_shapes"), faults={})
    assert (run.exit_status, set(run.faults), run.final_plan[0]) == (1, {"user_error"}, "cpu"), run.screen
    sentence, _, traceback = run.screen.partition("The CPU fails the same way")[2].partition("\n")
    assert "Incompatible shapes" in sentence
    assert "hostile_models.py" in traceback
    assert "Incompatible shapes" in "".join(traceback.strip().splitlines()[-2:])
    assert remembered.unexpired() == []


def test_a_loss_that_goes_nan_on_the_cpu_too_fails_with_its_step(tmp_path):
    run = train(tmp_path, *QUIET, *custom("goes_nan"), faults={})
    assert (run.exit_status, run.faults, run.final_plan[0]) == (1, ["user_error"] * 2, "cpu"), run.screen
    assert run.screen.strip().endswith("The loss is NaN at step 23.")
