"""No reading of the machine is worth a run."""

from unittest import mock

import psutil
import pytest

from macml.callbacks.measuring.footprint import default_limit_mb
from macml.callbacks.measuring.system import MachineLoad

ON_MACOS_27 = RuntimeError(
    "host_statistics64(HOST_VM_INFO64) syscall failed: (ipc/mig) array not large enough"
)


@pytest.mark.parametrize(
    "readings",
    [
        ["virtual_memory"],
        ["Process.cpu_times", "Process.status", "Process.children"],
        ["Process.create_time", "Process.__init__"],
    ],
    ids=lambda readings: readings[0],
)
def test_a_run_recovers_and_finishes_without_them(supervise, monkeypatch, readings):
    for name in readings:
        monkeypatch.setattr(f"psutil.{name}", mock.Mock(side_effect=ON_MACOS_27))
    run = supervise("steps(3); heard('StepsEnded'); os.abort()", "steps(3)")
    assert (run.exit_status, run.faults) == (0, ["native_crash"]), run.screen


def test_memory_is_still_sampled_when_the_systems_is_unknown(supervise, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", mock.Mock(side_effect=ON_MACOS_27))
    (sample, *_) = supervise("steps(3); heard('SystemSampled')").events("SystemSampled")
    assert (sample["memory_mb"] > 0, sample["system_memory_percent"]) == (True, None)


def test_the_callbacks_do_without_them(monkeypatch):
    limit = default_limit_mb()
    for name in ("virtual_memory", "cpu_times"):
        monkeypatch.setattr(psutil, name, mock.Mock(side_effect=ON_MACOS_27))
    assert (default_limit_mb(), MachineLoad().others(now=1.0)) == (limit, 0)
