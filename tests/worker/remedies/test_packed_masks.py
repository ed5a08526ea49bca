import json
import subprocess
import sys
from pathlib import Path

import pytest

from harness import macml_run
from macml.runner.policy.plan import Plan

SCRIPT = Path(__file__).with_name("masked_script.py")


@pytest.mark.tensorflow
def test_a_kernel_that_ignores_masks_gives_the_numbers_of_kerass_loop(tmp_path):
    run, printed = macml_run(tmp_path, SCRIPT, faults={"metal": True, "ignore_masks": True})
    assert (run.faults, run.final_plan[1][-1], run.summary["verified"]) == ([], "pack_masks", True), (
        run.screen
    )
    assert "Keras's is used" not in run.screen and run.kernel_calls["CudnnRNNBackpropV3"] >= 15
    plain = json.loads(subprocess.check_output([sys.executable, SCRIPT]))
    assert json.loads(printed) == pytest.approx(plain, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("remedy", ["cudnn_off", "gpu_tuning_off"])
def test_the_ladder_can_take_it_back(remedy):
    assert not Plan("gpu", ("gpu_tuning", "pack_masks")).adding(remedy).has("pack_masks")
