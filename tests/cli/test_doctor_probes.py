import json
import re

import pytest

from harness import finish, start

pytestmark = pytest.mark.tensorflow


def test_a_healthy_device_gets_a_clean_bill(tmp_path):
    run = finish(start(tmp_path, program="macml-doctor", faults={"noise": True}), tmp_path)
    assert (run.exit_status, "Nothing is wrong." in run.screen) == (0, True), run.screen
    assert run.screen.count("agrees with the CPU") >= 6


@pytest.mark.full
@pytest.mark.legacy
def test_a_mac_with_only_the_known_faults_is_safe_under_macml(tmp_path):
    faults = {"metal": True, "bad_fusion": True, "ignore_masks": True}
    run = finish(start(tmp_path, program="macml-doctor", faults=faults), tmp_path)
    assert (run.exit_status, "safe under macml" in run.screen) == (0, True), run.screen
    assert re.search(r"GRU +\| ok +\| agrees with the CPU", run.screen)
    for probe, remedy in [("Dense with ReLU", "fusion_off"), ("LSTM with a mask", "cudnn_off")]:
        assert re.search(rf"{probe} +\| ok +\| agrees with the CPU", run.screen)
        assert re.search(rf"{probe}, without {remedy} +\| avoided: wrong_result", run.screen)


@pytest.mark.parametrize(
    ("faults", "named"),
    [
        ({"load_abort": True}, {"import tensorflow": "plugin_load"}),
        pytest.param(
            {"wrong_relu": True, "missing_addn": True, "oom": {"amount": 512}, "leak": True},
            {
                "Dense with ReLU": "wrong_result",
                "int64 sums": "missing_kernel",
                "a batch of 4,096": "out_of_memory",
            }
            | {"memory": "leak", "Adam": None},
            marks=pytest.mark.full,
        ),
    ],
)
def test_lasting_faults_are_named_by_the_probe_that_meets_them(tmp_path, faults, named):
    run = finish(start(tmp_path, "--json", program="macml-doctor", faults=faults), tmp_path)
    kinds = {probe["probe"]: probe["kind"] for probe in json.loads(run.screen)["probes"]}
    assert (run.exit_status, {name: kinds[name] for name in named}) == (1, named)
