"""An error in our own code, as a release of Keras that drops an attribute would cause."""

import pytest

from harness import custom, train

pytestmark = pytest.mark.tensorflow

QUIET = ["train.epochs=1", "mlflow.enabled=false", "fallback.race=false"]


def test_the_run_goes_on_without_the_patch_that_failed(tmp_path):
    run = train(tmp_path, *QUIET, *custom("batch_norm_of_another_keras"))
    assert (run.exit_status, run.faults, run.final_plan) == (0, ["internal"], ("cpu", ["tuning_off"])), (
        run.screen
    )
    assert "macml-train's maintainers" in run.screen
    assert "fused_batch_norm.py" in (run.folder / "logs" / "attempt-1.log").read_text()


@pytest.mark.full
def test_where_nothing_helps_it_fails_as_ours_with_our_frames(tmp_path):
    run = train(tmp_path, *QUIET, *custom("batch_norm_of_another_keras"), "fallback.enabled=false")
    assert (run.exit_status, run.faults) == (1, ["internal"]), run.screen
    assert "not in yours" in run.screen
    assert "fused_batch_norm.py" in run.screen
