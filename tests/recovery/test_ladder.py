"""Each fault once, through the real command and the test device."""

from typing import NamedTuple

import pytest

from harness import custom, train

pytestmark = pytest.mark.tensorflow

QUIET = ["train.epochs=3", "mlflow.enabled=false", "fallback.race=false"]
NO_XLA = "fallback.start_with=[xla_off]"


class Row(NamedTuple):
    faults: dict
    overrides: list
    kinds: list
    device: str
    remedies: list


def row(name, *fields, marks=()):
    return pytest.param(Row(*fields), id=name, marks=marks)


legacy = pytest.mark.legacy
ROWS = [
    row("xla", {}, [], ["xla_unsupported"], "gpu", ["xla_off"]),
    row(
        "own xla",
        {},
        [*custom("own_xla"), "train.jit_compile=false"],
        ["xla_unsupported"],
        "gpu",
        ["xla_off"],
        marks=legacy,
    ),
    row(
        "optimizer",
        {"unfused_error": True},
        [NO_XLA, "optimizer=adamw"],
        ["optimizer"],
        "gpu",
        ["legacy_optimizer"],
    ),
    row(
        "crash at the first update",
        {"unfused_crash": True},
        [NO_XLA],
        ["native_crash"] * 2,
        "gpu",
        ["legacy_optimizer"],
        marks=legacy,
    ),
    row(
        "lasting crash",
        {"segfault": {"step": 30}},
        [NO_XLA, "checkpoint.every_seconds=0"],
        ["native_crash"] * 2,
        "cpu",
        ["cpu"],
        marks=legacy,
    ),
    row("plugin", {"load_error": True}, [], ["plugin_load"], "cpu", ["cpu"]),
    row("plugin aborts", {"load_abort": True}, [], ["plugin_load"], "cpu", ["cpu"], marks=pytest.mark.full),
    row("colocation", {}, [NO_XLA, *custom("embedding")], ["colocation"], "gpu", ["pin_to_cpu"]),
    row("cudnn", {}, [NO_XLA, *custom("lstm")], ["missing_kernel"], "gpu", ["cudnn_off"]),
    row(
        "addn",
        {"missing_addn": True},
        [NO_XLA, "model=custom", "model._target_=device.models.integer_sum"],
        ["missing_kernel"],
        "gpu",
        ["arithmetic_off"],
    ),
    row("shape", {"spurious_shape": True}, [NO_XLA], ["spurious_shape"], "gpu", ["pin_to_cpu"]),
    row("unknown", {"unknown_error": True}, [NO_XLA], ["unknown"], "cpu", ["cpu"]),
    row(
        "memory",
        {"oom": {"amount": 16}},
        [NO_XLA, "train.batch_size=32"],
        ["out_of_memory"],
        "gpu",
        ["micro_batch"],
    ),
    row(
        "hang",
        {"hang": {"step": 20, "times": 1}},
        [NO_XLA, "monitor.hang_seconds=8"],
        ["hang"],
        "gpu",
        ["retry"],
    ),
    row(
        "hang in augmentation",
        {"hang": {"relu": 60}},
        [NO_XLA, *custom("augmented"), "monitor.hang_seconds=8", "fallback.parity=false"],
        ["hang"],
        "gpu",
        ["pin_to_cpu"],
        marks=pytest.mark.full,
    ),
    row(
        "leak",
        {"leak": {"amount": 10, "times": 1}},
        [NO_XLA, "monitor.memory_limit_mb=1600"],
        ["leak"],
        "gpu",
        ["recycle"],
    ),
]


@pytest.mark.parametrize("case", ROWS)
def test_a_fault_is_named_and_gets_the_cheapest_remedy_that_works(tmp_path, case):
    run = train(tmp_path, *QUIET, *case.overrides, faults=case.faults)

    assert (run.exit_status, run.faults) == (0, case.kinds), run.screen
    device, remedies = run.final_plan
    given = ["xla_off"] if NO_XLA in case.overrides and device == "gpu" else []
    assert (device, remedies) == (case.device, given + case.remedies)
    assert run.summary["steps"] == run.events("FitStarted")[-1]["total_steps"]
    assert (run.folder / "model.keras").exists()
    if device == "gpu":
        assert run.kernel_calls["steps"] > 0
    if "legacy_optimizer" in remedies:
        assert run.kernel_calls["ResourceApplyAdam"] >= run.summary["steps"]
    if "hang" in case.kinds:
        assert "most recent call first" in (run.folder / "logs" / "attempt-1.log").read_text()
