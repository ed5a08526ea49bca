"""The Mac-only code, against stand-ins that answer in the formats that Apple documents."""

import ctypes
import os
import struct
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from macml.callbacks import footprint
from macml.runner import machine


@pytest.fixture(autouse=True)
def on_a_mac(monkeypatch):
    for module in (footprint, machine):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="darwin", path=sys.path))
    monkeypatch.delenv("TF_NUM_INTRAOP_THREADS", raising=False)


def test_memory_is_the_phys_footprint_of_rusage_info_v0(monkeypatch):
    def proc_pid_rusage(pid, flavor, buffer):
        # The uuid; five counters; wired, resident and footprint; the times of start and exit.
        record = struct.pack("16s10Q", b"uuid", 1, 2, 3, 4, 5, 6, 300 << 20, 700 << 20, 9, 0)
        assert (flavor, ctypes.sizeof(buffer)) == (0, len(record))
        ctypes.memmove(buffer, record, len(record))
        return 0 if pid == 42 else -1

    monkeypatch.setattr(footprint, "_libproc", lambda: SimpleNamespace(proc_pid_rusage=proc_pid_rusage))
    assert (footprint.footprint_mb(42), footprint.footprint_mb(43)) == (700, None)


def test_threads_are_the_performance_cores_and_an_unknown_key_is_no_error(monkeypatch):
    def sysctl(line, **options):
        known = line[1:] == ["-n", "hw.perflevel0.physicalcpu"]
        return subprocess.CompletedProcess(
            line, int(not known), "10\n" * known, "sysctl: unknown oid" * (not known)
        )

    monkeypatch.setattr(subprocess, "run", sysctl)
    assert (machine.compute_threads(), machine.sysctl("sysctl.proc_translated")) == (10, None)


def test_caffeinate_lasts_as_long_as_the_run(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", popen := mock.Mock())
    with machine.kept_awake():
        assert popen.call_args.args[0] == ["/usr/bin/caffeinate", "-i", "-w", str(os.getpid())]
        assert popen.return_value.method_calls == []
    assert popen.return_value.method_calls == [mock.call.terminate(), mock.call.wait()]
